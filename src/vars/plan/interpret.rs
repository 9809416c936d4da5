//! Runs a plan against a stopped thread. This is the reference for the engines that compile plans.

use super::ops::{Address, Arithmetic, Comparison, MAX_SCAN_BYTES, Op, Operand, Plan, Slot, TEMPS};
use crate::arch::{PAGE_BYTES, Reg};
use crate::base::LoadBias;
use crate::vars::value::capture::{self, ChunkKind, DIGEST_INCOMPLETE, Header};

/// Most strings are shorter than this. Each further read doubles what has been read.
const FIRST_STRING_READ: usize = 256;

/// The registers and memory of a stopped thread.
pub trait Machine {
    /// A general register, or the pc.
    fn register(&self, reg: Reg) -> u64;
    /// The low 16 bytes of a vector register, if the engine can read them.
    fn vector(&self, index: u8) -> Option<[u8; 16]>;
    fn thread_pointer(&self) -> u64;
    /// Fills all of `into`, or fails.
    fn read(&self, addr: u64, into: &mut [u8]) -> Option<()>;

    fn read_word(&self, addr: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        self.read(addr, &mut bytes)?;
        Some(u64::from_le_bytes(bytes))
    }

    /// The bytes before the first NUL, or `max` bytes if none comes sooner.
    fn read_string(&self, addr: u64, max: usize) -> Option<Vec<u8>> {
        let mut text = Vec::new();
        while text.len() < max {
            let start = text.len();
            let at = addr.wrapping_add(start as u64);
            let step = ((PAGE_BYTES - at % PAGE_BYTES) as usize)
                .min(max - start)
                .min(start.max(FIRST_STRING_READ));
            text.resize(start + step, 0);
            self.read(at, &mut text[start..])?;
            if let Some(nul) = memchr::memchr(0, &text[start..]) {
                text.truncate(start + nul);
                break;
            }
        }
        Some(text)
    }
}

impl Plan {
    /// Appends the plan's chunks to `out`. `inputs` are the values of `Operand::Input`.
    pub fn run(&self, machine: &dyn Machine, bias: LoadBias, inputs: &[u64], out: &mut Vec<u64>) {
        for slot in &self.slots {
            let start = out.len();
            SlotInterpreter {
                machine,
                bias,
                inputs,
                temps: [0; TEMPS as usize],
                start,
                out,
            }
            .slot(slot);
        }
    }
}

impl Arithmetic {
    pub fn apply(self, left: u64, right: u64) -> u64 {
        match self {
            Arithmetic::Add => left.wrapping_add(right),
            Arithmetic::Sub => left.wrapping_sub(right),
            Arithmetic::Mul => left.wrapping_mul(right),
            Arithmetic::DivUnsigned => left.checked_div(right).unwrap_or(0),
            Arithmetic::RemUnsigned => left.checked_rem(right).unwrap_or(left),
            Arithmetic::And => left & right,
            Arithmetic::Or => left | right,
            Arithmetic::Xor => left ^ right,
            Arithmetic::ShiftLeft => left << (right % 64),
            Arithmetic::ShiftRight => left >> (right % 64),
            Arithmetic::ShiftRightSigned => (left as i64 >> (right % 64)) as u64,
        }
    }
}

impl Comparison {
    pub fn holds(self, left: u64, right: u64) -> bool {
        match self {
            Comparison::Equal => left == right,
            Comparison::NotEqual => left != right,
            Comparison::Below => left < right,
            Comparison::AboveOrEqual => left >= right,
            Comparison::LessSigned => (left as i64) < right as i64,
            Comparison::GreaterOrEqualSigned => left as i64 >= right as i64,
        }
    }
}

struct SlotInterpreter<'a> {
    machine: &'a dyn Machine,
    bias: LoadBias,
    inputs: &'a [u64],
    temps: [u64; TEMPS as usize],
    /// Where this slot starts in `out`.
    start: usize,
    out: &'a mut Vec<u64>,
}

struct OpenLoop {
    body: std::ops::RangeInclusive<usize>,
    iterations_left: u16,
}

impl SlotInterpreter<'_> {
    fn slot(&mut self, slot: &Slot) {
        let mut loops: Vec<OpenLoop> = Vec::new();
        let mut at = 0;
        while let Some(op) = slot.ops.get(at) {
            at += 1;
            match *op {
                Op::Repeat { times } => {
                    loops.push(OpenLoop {
                        body: at..=slot.end_of_loop(at - 1),
                        iterations_left: times,
                    });
                }
                Op::EndRepeat => match loops.last_mut() {
                    Some(open) if open.iterations_left > 1 => {
                        open.iterations_left -= 1;
                        at = *open.body.start();
                    }
                    _ => drop(loops.pop()),
                },
                _ => {
                    if let Some(target) = self.op(op) {
                        at = target;
                        loops.retain(|open| open.body.contains(&at));
                    }
                }
            }
        }
    }

    /// Runs one op, and returns where it jumps, if it does.
    fn op(&mut self, op: &Op) -> Option<usize> {
        match *op {
            Op::Set { to, value } => self.temps[usize::from(to.0)] = self.value(value),
            Op::Compute {
                to,
                op,
                left,
                right,
            } => {
                self.temps[usize::from(to.0)] = op.apply(self.value(left), self.value(right));
            }
            Op::Load { to, from, size } => {
                let mut bytes = [0; 8];
                let read = self
                    .machine
                    .read(self.address(from), &mut bytes[..usize::from(size)]);
                self.temps[usize::from(to.0)] = read.map_or(0, |()| u64::from_le_bytes(bytes));
            }
            Op::ThreadPointer { to } => {
                self.temps[usize::from(to.0)] = self.machine.thread_pointer()
            }
            Op::Jump { to } => return Some(to.0 as usize),
            Op::JumpIf {
                when,
                left,
                right,
                to,
            } => {
                if when.holds(self.value(left), self.value(right)) {
                    return Some(to.0 as usize);
                }
            }
            Op::Repeat { .. } | Op::EndRepeat => {}
            Op::EmitValue(value) => {
                self.emit(ChunkKind::Value, 0, &self.value(value).to_le_bytes())
            }
            Op::EmitVector(index) => {
                let bytes = self.machine.vector(index);
                self.emit(
                    ChunkKind::Value,
                    0,
                    bytes.as_ref().map_or(&[], |bytes| &bytes[..]),
                );
            }
            Op::EmitBytes { from, len, max } => {
                let addr = self.address(from);
                match self.bytes(addr, self.value(len).min(u64::from(max))) {
                    Some(bytes) => self.emit(ChunkKind::Memory, addr, &bytes),
                    None => self.emit(ChunkKind::Unreadable, addr, &[]),
                }
            }
            Op::EmitString { from, max } => self.string(self.address(from), usize::from(max)),
            Op::EmitDigest { from, len } => {
                let (addr, len) = (self.address(from), self.value(len));
                let whole = if len <= MAX_SCAN_BYTES {
                    self.bytes(addr, len)
                } else {
                    None
                };
                self.digest(addr, whole);
            }
        }
        None
    }

    fn value(&self, operand: Operand) -> u64 {
        match operand {
            Operand::Const(value) => value,
            Operand::Reg(reg) => self.machine.register(reg),
            Operand::Temp(temp) => self.temps[usize::from(temp.0)],
            Operand::Module(addr) => addr.loaded_at(self.bias).0,
            Operand::Input(index) => self.inputs[usize::from(index)],
        }
    }

    fn address(&self, address: Address) -> u64 {
        self.value(address.base)
            .wrapping_add_signed(i64::from(address.offset))
    }

    fn bytes(&self, addr: u64, len: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len as usize];
        if len > 0 {
            self.machine.read(addr, &mut bytes)?;
        }
        Some(bytes)
    }

    fn string(&mut self, addr: u64, max: usize) {
        match self.machine.read_string(addr, max) {
            None => self.emit(ChunkKind::Unreadable, addr, &[]),
            Some(mut text) if text.len() < max => {
                text.push(0);
                self.emit(ChunkKind::Memory, addr, &text);
            }
            Some(head) => {
                self.emit(ChunkKind::Memory, addr, &head);
                let bound = MAX_SCAN_BYTES as usize;
                self.digest(
                    addr,
                    self.machine
                        .read_string(addr, bound)
                        .filter(|whole| whole.len() < bound),
                );
            }
        }
    }

    fn digest(&mut self, addr: u64, whole: Option<Vec<u8>>) {
        let words = whole.map_or([DIGEST_INCOMPLETE, 0], |bytes| {
            [bytes.len() as u64, capture::digest(&bytes)]
        });
        self.emit(
            ChunkKind::Digest,
            addr,
            words.map(u64::to_le_bytes).as_flattened(),
        );
    }

    fn emit(&mut self, kind: ChunkKind, addr: u64, data: &[u8]) {
        self.out
            .push(Header::new(kind, addr, data.len() as u16, self.out.len() == self.start).0);
        self.out.extend(capture::words_of(data));
    }
}

//! Plans, lowered to the flat code that the interpreter in the kernel runs.
//!
//! Compiling each plan to BPF would have the verifier walk every one, and it gives up at a million
//! instructions. So plans are data. Registers, temporaries, loop counters and the interpreter's own
//! state are all numbered cells, and every operand is a cell plus a constant, which leaves few
//! cases and no decoding.

use super::scratch::cell;
use super::trap::{PlannedSite, TrapAction, UprobeTrap};
use crate::arch::Reg;
use crate::vars::capture::{ChunkKind, Header};
use crate::vars::plan::{self, Address, Arithmetic, Comparison, Op, Operand, Plan, Slot};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

/// `a` and `b` are the values of the operands. The interpreter tests for the opcodes in this order,
/// so the common ones come first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Opcode {
    /// Ends a trap's code.
    Halt,
    /// Emits `extra`, which is a chunk's header, and `a`.
    Value,
    /// Emits up to `b` bytes at `a`. `extra` has the bound, and the header's top bit.
    Bytes,
    /// Sets the cell `to` to `a`.
    Set,
    /// Sets the cell `to` to the `b` bytes at `a`, or to 0 if they are unreadable.
    Load,
    /// Starts a hit with the tag `extra` and the frame `a`. With an odd tag, it calls the plan at
    /// `target`.
    Begin,
    /// Returns from a plan.
    Finish,
    /// Emits up to `b` bytes of the string at `a`, and jumps unless a digest must follow.
    String,
    /// `extra` is the comparison's position in `COMPARISONS`.
    JumpIf,
    /// `extra` is the operation's position in `ARITHMETIC`.
    Compute,
    /// Emits `extra` alone.
    Header,
    ThreadPointer,
    /// Adds to `LENGTH` until it is that of the string at `a`, or beyond the bound.
    Measure,
    /// Adds to `HASHED` and `HASH` until it can emit the digest of `b` bytes at `a`.
    Digest,
}

pub const COMPARISONS: [Comparison; 6] = [
    Comparison::Equal,
    Comparison::NotEqual,
    Comparison::Below,
    Comparison::AboveOrEqual,
    Comparison::LessSigned,
    Comparison::GreaterOrEqualSigned,
];

pub const ARITHMETIC: [Arithmetic; 11] = [
    Arithmetic::Add,
    Arithmetic::Sub,
    Arithmetic::And,
    Arithmetic::Or,
    Arithmetic::Xor,
    Arithmetic::Mul,
    Arithmetic::ShiftLeft,
    Arithmetic::ShiftRight,
    Arithmetic::ShiftRightSigned,
    Arithmetic::DivUnsigned,
    Arithmetic::RemUnsigned,
];

/// The offsets of an encoded instruction's fields.
pub mod field {
    pub const OPCODE: i32 = 0;
    pub const A_CELL: i32 = 1;
    pub const B_CELL: i32 = 2;
    pub const TO: i32 = 3;
    pub const TARGET: i32 = 4;
    pub const A: i32 = 8;
    pub const B: i32 = 16;
    pub const EXTRA: i32 = 24;
    pub const END: i32 = 32;
}

/// The value of a cell, plus a constant.
#[derive(Clone, Copy)]
struct CellOperand {
    cell: u8,
    addend: u64,
}

const fn cell_plus(cell: u8, addend: u64) -> CellOperand {
    CellOperand { cell, addend }
}

const fn constant(value: u64) -> CellOperand {
    cell_plus(cell::ZERO, value)
}

#[derive(Clone, Copy)]
struct CellInstruction {
    opcode: Opcode,
    to: u8,
    a: CellOperand,
    b: CellOperand,
    /// The index of an instruction.
    target: usize,
    extra: u64,
}

impl CellInstruction {
    /// With all other fields 0.
    fn new(opcode: Opcode) -> CellInstruction {
        CellInstruction {
            opcode,
            to: 0,
            a: constant(0),
            b: constant(0),
            target: 0,
            extra: 0,
        }
    }

    fn set(to: u8, value: CellOperand) -> CellInstruction {
        CellInstruction {
            to,
            a: value,
            ..CellInstruction::new(Opcode::Set)
        }
    }

    fn load(to: u8, from: CellOperand, bytes: u8) -> CellInstruction {
        CellInstruction {
            to,
            a: from,
            b: constant(bytes.into()),
            ..CellInstruction::new(Opcode::Load)
        }
    }

    fn jump_if(when: Comparison, a: CellOperand, b: CellOperand) -> CellInstruction {
        CellInstruction {
            a,
            b,
            extra: position(&COMPARISONS, when),
            ..CellInstruction::new(Opcode::JumpIf)
        }
    }

    /// Appends the fields in the order of `field`.
    fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.extend_from_slice(&[self.opcode as u8, self.a.cell, self.b.cell, self.to]);
        bytes.extend_from_slice(&byte_offset(self.target).to_le_bytes());
        for word in [self.a.addend, self.b.addend, self.extra] {
            bytes.extend_from_slice(&word.to_le_bytes());
        }
    }
}

fn position<T: PartialEq>(all: &[T], one: T) -> u64 {
    let index = all.iter().position(|other| *other == one);
    index.expect("the list is complete") as u64
}

/// Code that is too large for this is also too large for a map, which the kernel then refuses.
fn byte_offset(index: usize) -> u32 {
    u32::try_from(index * field::END as usize).unwrap_or(u32::MAX)
}

/// The code for all the traps of one module.
pub struct Bytecode {
    bytes: Vec<u8>,
    opcodes: BTreeSet<Opcode>,
}

impl Bytecode {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The opcodes that occur in it.
    pub fn opcodes(&self) -> &BTreeSet<Opcode> {
        &self.opcodes
    }
}

#[derive(Default)]
pub struct BytecodeBuilder<'p> {
    instructions: Vec<CellInstruction>,
    /// Where each plan starts. Neighbouring sites often have the same plan.
    plans: FxHashMap<&'p Plan, usize>,
}

impl<'p> BytecodeBuilder<'p> {
    /// Returns the offset at which the trap's code starts.
    pub fn add(&mut self, trap: &'p UprobeTrap) -> u32 {
        let bias = cell_plus(Reg::PC.0 as u8, trap.addr.0.wrapping_neg());
        let mut code = vec![CellInstruction::set(cell::BIAS, bias)];
        for action in &trap.actions {
            match action {
                TrapAction::Capture(site) => self.capture(site, &mut code),
                TrapAction::Hook(hook) => {
                    let kind = constant(hook.kind as u64);
                    code.push(CellInstruction::set(cell::RECORD_KIND, kind));
                }
            }
        }
        code.push(CellInstruction::new(Opcode::Halt));
        let start = self.instructions.len();
        self.instructions.extend(code);
        byte_offset(start)
    }

    pub fn build(self) -> Bytecode {
        let mut bytes = Vec::with_capacity(self.instructions.len() * field::END as usize);
        let mut opcodes = BTreeSet::new();
        for instruction in &self.instructions {
            instruction.encode(&mut bytes);
            opcodes.insert(instruction.opcode);
        }
        Bytecode { bytes, opcodes }
    }

    /// Appends the code for one hit to a trap's `code`.
    fn capture(&mut self, site: &'p PlannedSite, code: &mut Vec<CellInstruction>) {
        let mut frame = cell_plus(site.frame.reg.0 as u8, site.frame.offset as u64);
        if let Some(addend) = site.frame.after_load {
            // No plan is running, so the temporaries are free.
            code.push(CellInstruction::load(cell::FIRST_TEMP, frame, 8));
            frame = cell_plus(cell::FIRST_TEMP, addend as u64);
        }
        let captures = !site.plan.slots.is_empty();
        code.push(CellInstruction {
            a: frame,
            target: if captures { self.plan(&site.plan) } else { 0 },
            extra: site.armed.site.tag(captures).into(),
            ..CellInstruction::new(Opcode::Begin)
        });
    }

    /// Returns the index at which the plan's code starts.
    fn plan(&mut self, plan: &'p Plan) -> usize {
        *self.plans.entry(plan).or_insert_with(|| {
            let start = self.instructions.len();
            for slot in &plan.slots {
                lower_slot(slot, &mut self.instructions);
            }
            self.instructions.push(CellInstruction::new(Opcode::Finish));
            start
        })
    }
}

fn lower_slot(slot: &Slot, out: &mut Vec<CellInstruction>) {
    let mut lowering = SlotLowering {
        out,
        loops: Vec::new(),
        jumps: Vec::new(),
        opens_slot: true,
    };
    let mut starts = Vec::with_capacity(slot.ops.len());
    for op in &slot.ops {
        starts.push(lowering.out.len());
        lowering.op(*op);
    }
    let end = lowering.out.len();
    for (jump, label) in lowering.jumps {
        lowering.out[jump].target = starts.get(label.0 as usize).copied().unwrap_or(end);
    }
}

struct SlotLowering<'o> {
    out: &'o mut Vec<CellInstruction>,
    /// The index of the first instruction of each open loop's body.
    loops: Vec<usize>,
    /// The jumps whose targets are still to be filled in, by index.
    jumps: Vec<(usize, plan::Label)>,
    /// No chunk has been emitted yet.
    opens_slot: bool,
}

impl SlotLowering<'_> {
    fn op(&mut self, op: Op) {
        let zero = constant(0);
        match op {
            Op::Set { to, value } => self
                .out
                .push(CellInstruction::set(temp(to), operand(value))),
            Op::Compute {
                to,
                op,
                left,
                right,
            } => self.out.push(CellInstruction {
                to: temp(to),
                a: operand(left),
                b: operand(right),
                extra: position(&ARITHMETIC, op),
                ..CellInstruction::new(Opcode::Compute)
            }),
            Op::Load { to, from, size } => {
                self.out
                    .push(CellInstruction::load(temp(to), address(from), size));
            }
            Op::ThreadPointer { to } => self.out.push(CellInstruction {
                to: temp(to),
                ..CellInstruction::new(Opcode::ThreadPointer)
            }),
            Op::Jump { to } => self.jump_if(Comparison::Equal, zero, zero, to),
            Op::JumpIf {
                when,
                left,
                right,
                to,
            } => self.jump_if(when, operand(left), operand(right), to),
            Op::Repeat { times } => self.begin_loop(times),
            Op::EndRepeat => self.end_loop(),
            Op::EmitValue(value) => self.emit(Opcode::Value, operand(value), zero, value_header(8)),
            // The kernel has not saved the vector registers when it runs us, and BPF cannot name
            // them.
            Op::EmitVector(_) => self.emit(Opcode::Header, zero, zero, value_header(0)),
            Op::EmitBytes { from, len, max } => {
                self.emit(Opcode::Bytes, address(from), operand(len), max.into());
            }
            Op::EmitString { from, max } => self.string(address(from), max),
            Op::EmitDigest { from, len } => {
                self.emit(Opcode::Digest, address(from), operand(len), 0)
            }
        }
    }

    fn jump_if(&mut self, when: Comparison, a: CellOperand, b: CellOperand, to: plan::Label) {
        self.jumps.push((self.out.len(), to));
        self.out.push(CellInstruction::jump_if(when, a, b));
    }

    /// The counter of a loop that lies within those that are open.
    fn counter(&self) -> u8 {
        cell::FIRST_COUNTER + self.loops.len() as u8
    }

    fn begin_loop(&mut self, times: u16) {
        let times = constant(times.max(1).into());
        self.out.push(CellInstruction::set(self.counter(), times));
        self.loops.push(self.out.len());
    }

    fn end_loop(&mut self) {
        let Some(body) = self.loops.pop() else {
            return;
        };
        let counter = self.counter();
        let one_less = cell_plus(counter, 1u64.wrapping_neg());
        self.out.push(CellInstruction::set(counter, one_less));
        self.out.push(CellInstruction {
            target: body,
            ..CellInstruction::jump_if(Comparison::NotEqual, cell_plus(counter, 0), constant(0))
        });
    }

    /// Adds an instruction that emits a chunk.
    fn emit(&mut self, opcode: Opcode, a: CellOperand, b: CellOperand, extra: u64) {
        let opens_slot_bit = Header::new(ChunkKind::Value, 0, 0, self.opens_slot).0;
        self.opens_slot = false;
        self.out.push(CellInstruction {
            a,
            b,
            extra: extra | opens_slot_bit,
            ..CellInstruction::new(opcode)
        });
    }

    fn string(&mut self, from: CellOperand, max: u16) {
        let first = self.out.len();
        self.emit(Opcode::String, from, constant(max.into()), 0);
        self.out.push(CellInstruction {
            a: from,
            ..CellInstruction::new(Opcode::Measure)
        });
        self.emit(Opcode::Digest, from, cell_plus(cell::LENGTH, 0), 0);
        self.out[first].target = self.out.len();
    }
}

fn value_header(len: u16) -> u64 {
    Header::new(ChunkKind::Value, 0, len, false).0
}

fn temp(temp: plan::Temp) -> u8 {
    cell::FIRST_TEMP + temp.0
}

fn operand(operand: Operand) -> CellOperand {
    match operand {
        Operand::Const(value) => constant(value),
        Operand::Reg(reg) => cell_plus(reg.0 as u8, 0),
        Operand::Temp(number) => cell_plus(temp(number), 0),
        Operand::Module(addr) => cell_plus(cell::BIAS, addr.0),
        Operand::Input(_) => {
            unreachable!("only stopping sites have inputs, and this engine serves none")
        }
    }
}

fn address(address: Address) -> CellOperand {
    let base = operand(address.base);
    cell_plus(
        base.cell,
        base.addend.wrapping_add_signed(address.offset.into()),
    )
}

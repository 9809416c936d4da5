//! Plans, lowered to the flat code that the interpreter in the kernel runs.
//!
//! Compiling each plan to BPF would have the verifier walk every one, and it gives up at a million instructions. So
//! plans are data. Registers, temporaries, loop counters and the interpreter's own state are all numbered cells, and
//! every operand is a cell plus a constant, which leaves few cases and no decoding.

use super::placement::{Stop, Trap};
use crate::arch::Reg;
use crate::vars::capture::{ChunkKind, Header};
use crate::vars::plan::{
    self, Address, Arithmetic, Comparison, MAX_NESTING, Op, Plan, Slot, TEMPS,
};
use rustc_hash::FxHashMap;

/// The indices of cells. The general registers and the pc come first, under their DWARF numbers.
pub mod cell {
    pub const COUNT: u8 = 64;
    pub const TEMPS: u8 = 17;
    pub const TURNS: u8 = TEMPS + super::TEMPS;
    pub const ZERO: u8 = TURNS + super::MAX_NESTING as u8;
    pub const BIAS: u8 = ZERO + 1;
    /// The offset of the next instruction.
    pub const NEXT: u8 = ZERO + 2;
    /// Where `Finish` goes on.
    pub const RETURN: u8 = ZERO + 3;
    /// The bytes emitted so far.
    pub const CURSOR: u8 = ZERO + 4;
    /// Where the current capture's length belongs.
    pub const MARK: u8 = ZERO + 5;
    pub const HITS: u8 = ZERO + 6;
    /// Not zero at the dynamic loader's hook.
    pub const REMAPPED: u8 = ZERO + 7;
    pub const HALTED: u8 = ZERO + 8;
    /// A string's length, as far as it has been measured.
    pub const LENGTH: u8 = ZERO + 9;
    pub const HASHED: u8 = ZERO + 10;
    pub const HASH: u8 = ZERO + 11;
}

/// `a` and `b` are the operands' values.
#[derive(Clone, Copy, PartialEq)]
pub enum Opcode {
    /// Emits `extra`, which is a chunk's header, and `a`.
    Value,
    /// Emits up to `b` bytes at `a`. `extra` has the bound, and the header's top bit.
    Bytes,
    Set,
    /// Reads `b` bytes at `a`. A fault jumps.
    Load,
    /// Starts a hit with the tag `extra` and the frame `a`. With an odd tag, it calls the plan at `target`.
    Begin,
    /// Returns from a plan.
    Finish,
    Halt,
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

pub const COMPARISONS: [Comparison; 6] = {
    use Comparison::*;
    [
        Equal,
        NotEqual,
        Below,
        AboveOrEqual,
        LessSigned,
        GreaterOrEqualSigned,
    ]
};
pub const ARITHMETIC: [Arithmetic; 11] = {
    use Arithmetic::*;
    [
        Add,
        Sub,
        And,
        Or,
        Xor,
        Mul,
        ShiftLeft,
        ShiftRight,
        ShiftRightSigned,
        DivUnsigned,
        RemUnsigned,
    ]
};

/// The offsets of an instruction's fields.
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

#[derive(Clone, Copy)]
struct Operand(u8, u64);

const fn constant(value: u64) -> Operand {
    Operand(cell::ZERO, value)
}

#[derive(Clone, Copy)]
struct Instruction {
    opcode: Opcode,
    to: u8,
    a: Operand,
    b: Operand,
    /// The index of an instruction.
    target: usize,
    extra: u64,
}

const BLANK: Instruction = Instruction {
    opcode: Opcode::Halt,
    to: 0,
    a: constant(0),
    b: constant(0),
    target: 0,
    extra: 0,
};

fn set(to: u8, a: Operand) -> Instruction {
    Instruction {
        opcode: Opcode::Set,
        to,
        a,
        ..BLANK
    }
}

fn jump_if(when: Comparison, a: Operand, b: Operand) -> Instruction {
    Instruction {
        opcode: Opcode::JumpIf,
        a,
        b,
        extra: position(&COMPARISONS, when),
        ..BLANK
    }
}

fn position<T: PartialEq>(all: &[T], one: T) -> u64 {
    all.iter()
        .position(|other| *other == one)
        .expect("the list is complete") as u64
}

/// The code for all the traps of one module.
#[derive(Default)]
pub struct Bytecode<'p> {
    instructions: Vec<Instruction>,
    plans: FxHashMap<&'p Plan, usize>,
}

impl<'p> Bytecode<'p> {
    /// Returns the offset at which the trap's code starts.
    pub fn add(&mut self, trap: &'p Trap) -> u32 {
        let hits: Vec<Instruction> = trap.stops.iter().map(|stop| self.stop(stop)).collect();
        let start = self.instructions.len();
        self.instructions.push(set(
            cell::BIAS,
            Operand(Reg::PC.0 as u8, trap.addr.0.wrapping_neg()),
        ));
        self.instructions.extend(hits);
        self.instructions.push(BLANK);
        offset(start)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(offset(self.instructions.len()) as usize);
        for &Instruction {
            opcode,
            to,
            a,
            b,
            target,
            extra,
        } in &self.instructions
        {
            bytes.extend_from_slice(&[opcode as u8, a.0, b.0, to]);
            bytes.extend_from_slice(&offset(target).to_le_bytes());
            bytes.extend_from_slice(
                [a.1.to_le_bytes(), b.1.to_le_bytes(), extra.to_le_bytes()].as_flattened(),
            );
        }
        bytes
    }

    fn stop(&mut self, stop: &'p Stop) -> Instruction {
        let Stop::Site(site) = stop else {
            return set(cell::REMAPPED, constant(1));
        };
        let captures = !site.plan.slots.is_empty();
        let target = if captures { self.plan(&site.plan) } else { 0 };
        let a = Operand(site.frame.reg.0 as u8, site.frame.offset as u64);
        Instruction {
            opcode: Opcode::Begin,
            a,
            target,
            extra: site.armed.site.tag(captures).into(),
            ..BLANK
        }
    }

    fn plan(&mut self, plan: &'p Plan) -> usize {
        *self.plans.entry(plan).or_insert_with(|| {
            let start = self.instructions.len();
            plan.slots
                .iter()
                .for_each(|slot| lower_slot(slot, &mut self.instructions));
            self.instructions.push(Instruction {
                opcode: Opcode::Finish,
                ..BLANK
            });
            start
        })
    }
}

fn offset(index: usize) -> u32 {
    u32::try_from(index * field::END as usize).unwrap_or(u32::MAX)
}

fn lower_slot(slot: &Slot, out: &mut Vec<Instruction>) {
    let mut lowering = Lowering {
        out,
        loops: Vec::new(),
        jumps: Vec::new(),
        opens_slot: true,
    };
    let mut starts = Vec::with_capacity(slot.ops.len() + 1);
    for op in &slot.ops {
        starts.push(lowering.out.len());
        lowering.op(*op);
    }
    let end = lowering.out.len();
    for (at, label) in lowering.jumps {
        lowering.out[at].target = starts.get(label.0 as usize).copied().unwrap_or(end);
    }
}

struct Lowering<'o> {
    out: &'o mut Vec<Instruction>,
    /// The first instruction of each open loop's body.
    loops: Vec<usize>,
    jumps: Vec<(usize, plan::Label)>,
    opens_slot: bool,
}

impl Lowering<'_> {
    fn op(&mut self, op: Op) {
        let temp = |temp: plan::Temp| cell::TEMPS + temp.0;
        match op {
            Op::Set { to, value } => self.out.push(set(temp(to), operand(value))),
            Op::Compute {
                to,
                op,
                left,
                right,
            } => {
                let (a, b, extra) = (operand(left), operand(right), position(&ARITHMETIC, op));
                self.out.push(Instruction {
                    opcode: Opcode::Compute,
                    to: temp(to),
                    a,
                    b,
                    extra,
                    ..BLANK
                });
            }
            Op::Load { to, from, size } => {
                let (a, b, target) = (address(from), constant(size.into()), self.out.len() + 1);
                self.branch(
                    Instruction {
                        opcode: Opcode::Load,
                        to: temp(to),
                        a,
                        b,
                        target,
                        extra: 0,
                    },
                    None,
                );
            }
            Op::ThreadPointer { to } => self.out.push(Instruction {
                opcode: Opcode::ThreadPointer,
                to: temp(to),
                ..BLANK
            }),
            Op::Jump { to } => self.branch(
                jump_if(Comparison::Equal, constant(0), constant(0)),
                Some(to),
            ),
            Op::JumpIf {
                when,
                left,
                right,
                to,
            } => self.branch(jump_if(when, operand(left), operand(right)), Some(to)),
            Op::Repeat { times } => {
                self.out
                    .push(set(self.turns(), constant(times.max(1).into())));
                self.loops.push(self.out.len());
            }
            Op::EndRepeat => {
                let Some(target) = self.loops.pop() else {
                    return;
                };
                self.out
                    .push(set(self.turns(), Operand(self.turns(), u64::MAX)));
                self.out.push(Instruction {
                    target,
                    ..jump_if(Comparison::NotEqual, Operand(self.turns(), 0), constant(0))
                });
            }
            Op::EmitValue(value) => {
                self.emit(Opcode::Value, operand(value), constant(0), value_header(8))
            }
            // The kernel has not saved the vector registers when it runs us, and BPF cannot name them.
            Op::EmitVector(_) => {
                self.emit(Opcode::Header, constant(0), constant(0), value_header(0))
            }
            Op::EmitBytes { from, len, max } => {
                self.emit(Opcode::Bytes, address(from), operand(len), max.into())
            }
            Op::EmitString { from, max } => self.string(address(from), max),
            Op::EmitDigest { from, len } => self.digest(address(from), operand(len)),
        }
    }

    fn turns(&self) -> u8 {
        cell::TURNS + self.loops.len() as u8
    }

    fn branch(&mut self, instruction: Instruction, to: Option<plan::Label>) {
        self.jumps.extend(to.map(|label| (self.out.len(), label)));
        self.out.push(instruction);
    }

    fn emit(&mut self, opcode: Opcode, a: Operand, b: Operand, extra: u64) {
        let opens = Header::new(ChunkKind::Value, 0, 0, std::mem::take(&mut self.opens_slot));
        self.out.push(Instruction {
            opcode,
            a,
            b,
            extra: extra | opens.0,
            ..BLANK
        });
    }

    fn string(&mut self, from: Operand, max: u16) {
        let head = self.out.len();
        self.emit(Opcode::String, from, constant(max.into()), 0);
        self.out.push(Instruction {
            opcode: Opcode::Measure,
            a: from,
            ..BLANK
        });
        self.digest(from, Operand(cell::LENGTH, 0));
        self.out[head].target = self.out.len();
    }

    fn digest(&mut self, from: Operand, len: Operand) {
        self.emit(Opcode::Digest, from, len, 0);
    }
}

fn value_header(len: u16) -> u64 {
    Header::new(ChunkKind::Value, 0, len, false).0
}

fn operand(operand: plan::Operand) -> Operand {
    match operand {
        plan::Operand::Const(value) => constant(value),
        plan::Operand::Reg(reg) => Operand(reg.0 as u8, 0),
        plan::Operand::Temp(temp) => Operand(cell::TEMPS + temp.0, 0),
        plan::Operand::Module(addr) => Operand(cell::BIAS, addr.0),
        plan::Operand::Input(_) => {
            unreachable!("only stopping sites have inputs, and this engine serves none")
        }
    }
}

fn address(address: Address) -> Operand {
    let Operand(cell, value) = operand(address.base);
    Operand(cell, value.wrapping_add_signed(address.offset.into()))
}

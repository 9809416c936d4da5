//! Capture plans: what an engine copies out of the target at a site.
//!
//! A plan is worked out once from DWARF and run at every hit: interpreted, as machine code or as BPF.
//! It computes no values. It only fetches the registers and memory that the decoder will ask for, as
//! chunks that carry their own addresses (see `capture`), so a capture is read without its plan.
//!
//! Every plan ends: jumps go forwards, and the only way back is a loop with a constant bound. A read
//! that faults is a result like any other, and the target never learns of it.

use crate::arch::Reg;
use crate::base::LinkAddr;

/// Temporaries that a slot may use. Each must be written before it is read.
pub const TEMPS: u8 = 16;
/// Loops that may be open at once.
pub const MAX_NESTING: usize = 4;
/// The most that a plan may emit at one hit, by `Plan::max_bytes`.
pub const MAX_CAPTURE_BYTES: usize = 128 << 10;
/// How far a long string is read for its length and hash.
pub const MAX_SCAN_BYTES: u64 = 2 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Plan {
    pub slots: Vec<Slot>,
}

/// The program for one variable or expression.
///
/// Every path through it emits at least one chunk, and the first op that emits is unconditional: no jump passes it,
/// and it is in no loop. Its chunk opens the slot.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Slot {
    /// Equal for the same variable at different sites, so that a trace can store only its changes.
    pub key: u64,
    pub ops: Vec<Op>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Temp(pub u8);

/// The index of an op in its slot; the number of ops means the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    Const(u64),
    /// A general register, as it is at the site.
    Reg(Reg),
    Temp(Temp),
    /// Where this address of the site's module was loaded.
    Module(LinkAddr),
    /// A value from a script's state. Only interpreted plans have these.
    Input(u8),
}

/// `base + offset`, wrapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub base: Operand,
    pub offset: i32,
}

impl Address {
    pub fn at(base: impl Into<Operand>) -> Address {
        Address {
            base: base.into(),
            offset: 0,
        }
    }

    /// `None` if the offset would not fit.
    pub fn plus(self, bytes: u64) -> Option<Address> {
        Some(Address {
            offset: self.offset.checked_add(i32::try_from(bytes as i64).ok()?)?,
            ..self
        })
    }
}

impl From<Temp> for Operand {
    fn from(temp: Temp) -> Operand {
        Operand::Temp(temp)
    }
}

impl From<u64> for Operand {
    fn from(value: u64) -> Operand {
        Operand::Const(value)
    }
}

/// All wrap. Shift counts are taken modulo 64. Dividing by zero gives 0, and the remainder is then the dividend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arithmetic {
    Add,
    Sub,
    Mul,
    DivUnsigned,
    RemUnsigned,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    ShiftRightSigned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Comparison {
    Equal,
    NotEqual,
    Below,
    AboveOrEqual,
    LessSigned,
    GreaterOrEqualSigned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Set {
        to: Temp,
        value: Operand,
    },
    Compute {
        to: Temp,
        op: Arithmetic,
        left: Operand,
        right: Operand,
    },
    /// Reads 1, 2, 4 or 8 bytes, zero-extended. A fault sets `to` to 0.
    Load {
        to: Temp,
        from: Address,
        size: u8,
    },
    /// The base of the thread's local storage.
    ThreadPointer {
        to: Temp,
    },
    Jump {
        to: Label,
    },
    JumpIf {
        when: Comparison,
        left: Operand,
        right: Operand,
        to: Label,
    },
    /// Runs the ops up to the matching `EndRepeat` this many times, at least once. A jump may leave a loop, or go
    /// to its `EndRepeat`, but never enters one.
    Repeat {
        times: u16,
    },
    EndRepeat,
    /// Emits a `Value` chunk of 8 bytes.
    EmitValue(Operand),
    /// Emits a `Value` chunk with the 16 bytes of this vector register, or an empty one if the engine cannot read it.
    EmitVector(u8),
    /// Emits a `Memory` chunk of the lesser of `len` and `max` bytes, or `Unreadable` if any of them is.
    EmitBytes {
        from: Address,
        len: Operand,
        max: u16,
    },
    /// Emits a `Memory` chunk up to and with the first NUL, or `Unreadable`. `max` is a multiple of 8. If there is
    /// no NUL in `max` bytes, the chunk has those, and a `Digest` of the whole string follows.
    EmitString {
        from: Address,
        max: u16,
    },
    /// Emits a `Digest` of `len` bytes.
    EmitDigest {
        from: Address,
        len: Operand,
    },
}

impl Op {
    pub fn emits(&self) -> bool {
        self.max_bytes() > 0
    }

    /// The most that one run of the op emits.
    pub fn max_bytes(&self) -> usize {
        const HEADER: usize = 8;
        const DIGEST: usize = HEADER + 16;
        match *self {
            Op::EmitValue(_) => HEADER + 8,
            Op::EmitVector(_) => HEADER + 16,
            Op::EmitBytes { max, .. } => HEADER + usize::from(max).next_multiple_of(8),
            Op::EmitString { max, .. } => HEADER + usize::from(max) + DIGEST,
            Op::EmitDigest { .. } => DIGEST,
            _ => 0,
        }
    }
}

impl Slot {
    /// The most that one run of the slot emits.
    pub fn max_bytes(&self) -> usize {
        let mut iterations = vec![1usize];
        let mut total = 0usize;
        for op in &self.ops {
            let current = iterations.last().copied().unwrap_or(1);
            match op {
                Op::Repeat { times } => {
                    iterations.push(current.saturating_mul(usize::from(*times)))
                }
                Op::EndRepeat => drop(iterations.pop()),
                _ => total = total.saturating_add(current.saturating_mul(op.max_bytes())),
            }
        }
        total
    }

    /// The index of the `EndRepeat` that closes the `Repeat` at `start`.
    pub fn end_of_loop(&self, start: usize) -> usize {
        let mut depth = 0;
        for (index, op) in self.ops.iter().enumerate().skip(start) {
            match op {
                Op::Repeat { .. } => depth += 1,
                Op::EndRepeat => depth -= 1,
                _ => {}
            }
            if depth == 0 {
                return index;
            }
        }
        self.ops.len()
    }
}

impl Plan {
    /// Adds a slot unless an equal one is there, and returns its index.
    pub fn add(&mut self, slot: Slot) -> usize {
        if let Some(index) = self.slots.iter().position(|known| *known == slot) {
            return index;
        }
        self.slots.push(slot);
        self.slots.len() - 1
    }

    /// The most that the plan emits at one hit.
    pub fn max_bytes(&self) -> usize {
        self.slots
            .iter()
            .map(Slot::max_bytes)
            .fold(0, usize::saturating_add)
    }
}

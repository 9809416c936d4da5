//! The way back from any address in our code to the original program.

use crate::arch::Reg;
use crate::attach::engine::rewrite::area;
use crate::attach::engine::rewrite::area::Area;
use crate::attach::sys::ptrace::Registers;

/// What must be undone to get the program's own state back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Undo {
    /// Bit `n`: the register with DWARF number `n` is in the area's `SAVED`.
    pub saved: u16,
    /// The flags are in the area's `FLAGS`.
    pub flags: bool,
    /// A return address has been pushed for a call that has not been made.
    pub pushed: bool,
}

/// Where a thread is, in the program's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    /// The original instruction that runs next.
    pub pc: u64,
    /// Its site, if it has one, has been recorded, and must not be again.
    pub fired: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Meaning {
    /// The program's own instruction, or its equivalent. A fault here is the program's.
    Program(Position, Undo),
    Stub(Position, Undo),
    /// The stamping routine, called from the stub at the area's `RETURN`. `saved` once it uses `rdx` and `rcx`.
    Stamping {
        saved: bool,
    },
}

/// A meaning that holds from `addr` to the next landmark.
#[derive(Clone, Copy, Debug)]
pub struct Landmark {
    pub addr: u64,
    pub meaning: Meaning,
}

/// What is known about a piece of code that we put into the target.
#[derive(Debug, Default)]
pub struct Code {
    pub range: std::ops::Range<u64>,
    /// In rising order.
    pub landmarks: Vec<Landmark>,
    /// Instructions of plans that may fault, in rising order, each with where to go on if it does.
    pub recoveries: Vec<(u64, u64)>,
}

impl Code {
    fn meaning(&self, addr: u64) -> Option<Meaning> {
        let index = self
            .landmarks
            .partition_point(|landmark| landmark.addr <= addr)
            .checked_sub(1)?;
        self.range
            .contains(&addr)
            .then(|| self.landmarks[index].meaning)
    }

    /// Whether the instruction at `addr` exists only for our sake.
    pub fn is_stub(&self, addr: u64) -> bool {
        matches!(
            self.meaning(addr),
            Some(Meaning::Stub(..) | Meaning::Stamping { .. })
        )
    }

    pub fn recovery(&self, addr: u64) -> Option<u64> {
        let index = self
            .recoveries
            .binary_search_by_key(&addr, |(at, _)| *at)
            .ok()?;
        Some(self.recoveries[index].1)
    }

    /// Turns the registers of a thread that is in this code into the program's own.
    pub fn roll_back(&self, registers: &mut Registers, area: Option<&Area>) -> Option<Position> {
        let (position, undo) = match self.meaning(registers.rip)? {
            Meaning::Program(position, undo) | Meaning::Stub(position, undo) => (position, undo),
            Meaning::Stamping { saved } => {
                let area = area?;
                if saved {
                    (registers.rdx, registers.rcx) =
                        (area.get(area::STAMP_SAVED), area.get(area::STAMP_SAVED + 8));
                }
                let Meaning::Stub(position, undo) = self.meaning(area.get(area::RETURN))? else {
                    return None;
                };
                (position, undo)
            }
        };
        for reg in (0..16).filter(|number| undo.saved >> number & 1 == 1) {
            *general(registers, Reg(reg)) = area?.get(area::SAVED + i32::from(reg) * 8);
        }
        if undo.flags {
            const BY_LAHF: u64 = 0xd5;
            const OVERFLOW: u64 = 1 << 11;
            let ax = area?.get(area::FLAGS);
            registers.eflags = (registers.eflags & !(BY_LAHF | OVERFLOW))
                | (ax >> 8 & BY_LAHF)
                | ((ax & 1) * OVERFLOW);
        }
        registers.rsp = registers.rsp.wrapping_add(if undo.pushed { 8 } else { 0 });
        registers.rip = position.pc;
        Some(position)
    }
}

/// Stubs borrow no other registers than these.
fn general(registers: &mut Registers, reg: Reg) -> &mut u64 {
    match reg {
        Reg::RAX => &mut registers.rax,
        Reg::RDX => &mut registers.rdx,
        Reg::RCX => &mut registers.rcx,
        Reg::RSI => &mut registers.rsi,
        Reg::RDI => &mut registers.rdi,
        Reg::R8 => &mut registers.r8,
        _ => unreachable!("a stub borrowed {reg:?}"),
    }
}

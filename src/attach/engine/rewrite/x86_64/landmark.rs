//! The way back from any address in our code to the original program.

use crate::arch::Reg;
use crate::attach::engine::rewrite::area::Area;
use crate::attach::engine::rewrite::function::ProgramPoint;
use crate::attach::engine::rewrite::layout::{
    RETURN_ADDRESS, SAVED_FLAGS, SAVED_REGISTERS, SUBROUTINE_SAVED, element,
};
use crate::attach::sys::ptrace::Registers;
use std::ops::Range;

/// The bits of `rflags` that `lahf` copies to `ah`: sign, zero, adjust, parity and carry.
const FLAGS_IN_AH: u64 = 0xd5;
const OVERFLOW_FLAG: u64 = 1 << 11;

/// What must be undone to get the program's own state back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Undo {
    /// Bit `n` is set if the register with DWARF number `n` is in the area's `SAVED_REGISTERS`.
    pub saved: u16,
    /// The flags are in the area's `SAVED_FLAGS`, as `lahf` and `seto` leave them in `ax`.
    pub flags: bool,
    /// A return address has been pushed for a call that has not been made.
    pub pushed: bool,
}

impl Undo {
    /// The state is the program's own.
    pub const NOTHING: Undo = Undo {
        saved: 0,
        flags: false,
        pushed: false,
    };

    pub fn saved_registers(self) -> impl Iterator<Item = Reg> {
        (0..Reg::GENERAL_COUNT as u16)
            .filter(move |number| self.saved & (1 << number) != 0)
            .map(Reg)
    }
}

/// What a stretch of our code stands for.
#[derive(Clone, Copy, Debug)]
pub enum Meaning {
    /// The program's own instruction, or its equivalent. A fault here is the program's.
    Program(ProgramPoint, Undo),
    /// Code that exists only for our sake.
    Stub(ProgramPoint, Undo),
    /// A subroutine of the stubs. It stands for what the area's `RETURN_ADDRESS` stands for.
    Subroutine {
        /// It has put `rdx` and `rcx` in the area's `SUBROUTINE_SAVED`, and uses them.
        has_saved: bool,
    },
}

/// A meaning that holds from `addr` to the next landmark.
#[derive(Clone, Copy, Debug)]
pub struct Landmark {
    pub addr: u64,
    pub meaning: Meaning,
}

/// An instruction of a plan that may fault, and where the thread goes on if it does.
#[derive(Clone, Copy, Debug)]
pub struct Recovery {
    pub fault_at: u64,
    pub resume_at: u64,
}

/// What is known about a piece of code that we put into the target.
#[derive(Debug)]
pub struct CodeMap {
    pub range: Range<u64>,
    /// In rising order.
    landmarks: Vec<Landmark>,
    /// In rising order of the instructions that may fault.
    recoveries: Vec<Recovery>,
    /// The instruction at which a stub faults on purpose, rather than read guarded memory.
    guard_stop: Option<u64>,
}

impl CodeMap {
    pub(super) fn new(
        range: Range<u64>,
        landmarks: Vec<Landmark>,
        recoveries: Vec<Recovery>,
        guard_stop: Option<u64>,
    ) -> CodeMap {
        let code = CodeMap {
            range,
            landmarks,
            recoveries,
            guard_stop,
        };
        debug_assert!(
            code.meaning(code.range.start).is_some(),
            "every address must have a landmark"
        );
        debug_assert!(code.landmarks.is_sorted_by(|a, b| a.addr < b.addr));
        debug_assert!(code.recoveries.is_sorted_by(|a, b| a.fault_at < b.fault_at));
        debug_assert!(
            code.recoveries.iter().all(|recovery| {
                code.is_stub(recovery.fault_at) && code.is_stub(recovery.resume_at)
            }),
            "a fault of the program's own must not be recovered from"
        );
        code
    }

    fn landmark(&self, addr: u64) -> Option<&Landmark> {
        if !self.range.contains(&addr) {
            return None;
        }
        let passed = self
            .landmarks
            .partition_point(|landmark| landmark.addr <= addr);
        self.landmarks[..passed].last()
    }

    fn meaning(&self, addr: u64) -> Option<Meaning> {
        Some(self.landmark(addr)?.meaning)
    }

    /// Whether the instruction at `addr` exists only for our sake.
    pub fn is_stub(&self, addr: u64) -> bool {
        matches!(
            self.meaning(addr),
            Some(Meaning::Stub(..) | Meaning::Subroutine { .. })
        )
    }

    /// Where a thread goes on if the instruction at `addr`, which reads for a plan, has faulted.
    pub fn recovery(&self, addr: u64) -> Option<u64> {
        let index = self
            .recoveries
            .binary_search_by_key(&addr, |recovery| recovery.fault_at)
            .ok()?;
        Some(self.recoveries[index].resume_at)
    }

    /// Whether a fault at `addr` means that a stub has met guarded memory, and has given up.
    pub fn is_guard_stop(&self, addr: u64) -> bool {
        self.guard_stop == Some(addr)
    }

    /// For a thread that was between two of the program's instructions, and has come to `addr` by a
    /// single step: whether that step ran the program's instruction, rather than one of ours.
    pub fn ends_program_step(&self, addr: u64) -> bool {
        match self.landmark(addr) {
            Some(&Landmark {
                addr: start,
                meaning: Meaning::Program(_, undo) | Meaning::Stub(_, undo),
            }) => start == addr && undo == Undo::NOTHING,
            _ => false,
        }
    }

    /// Turns the registers of a thread that is in this code into the program's own.
    ///
    /// `area` is the thread's. One that has none cannot have got past the start of a stub, where
    /// nothing is to be undone.
    pub fn roll_back(
        &self,
        registers: &mut Registers,
        area: Option<&Area>,
    ) -> Option<ProgramPoint> {
        let (point, undo) = match self.meaning(registers.rip)? {
            Meaning::Program(point, undo) | Meaning::Stub(point, undo) => (point, undo),
            Meaning::Subroutine { has_saved } => {
                let area = area?;
                if has_saved {
                    registers.rdx = area.get(element(SUBROUTINE_SAVED, 0));
                    registers.rcx = area.get(element(SUBROUTINE_SAVED, 1));
                }
                // The target can write to its area, so this address may be anything.
                let Meaning::Stub(point, undo) = self.meaning(area.get(RETURN_ADDRESS))? else {
                    return None;
                };
                (point, undo)
            }
        };
        for reg in undo.saved_registers() {
            *borrowed_register(registers, reg) = area?.get(element(SAVED_REGISTERS, reg.0.into()));
        }
        if undo.flags {
            let [al, ah, ..] = area?.get(SAVED_FLAGS).to_le_bytes();
            registers.eflags &= !(FLAGS_IN_AH | OVERFLOW_FLAG);
            registers.eflags |= u64::from(ah) & FLAGS_IN_AH;
            if al != 0 {
                registers.eflags |= OVERFLOW_FLAG;
            }
        }
        if undo.pushed {
            registers.rsp = registers.rsp.wrapping_add(8);
        }
        registers.rip = point.pc;
        Some(point)
    }
}

/// Stubs borrow no other registers than these.
fn borrowed_register(registers: &mut Registers, reg: Reg) -> &mut u64 {
    match reg {
        Reg::RAX => &mut registers.rax,
        Reg::RDX => &mut registers.rdx,
        Reg::RCX => &mut registers.rcx,
        Reg::RSI => &mut registers.rsi,
        Reg::RDI => &mut registers.rdi,
        Reg::R8 => &mut registers.r8,
        Reg::R9 => &mut registers.r9,
        _ => unreachable!("a stub borrowed {reg:?}"),
    }
}

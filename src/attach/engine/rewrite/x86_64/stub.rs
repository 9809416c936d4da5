//! The code in front of a site, which appends one hit to the thread's buffer.
//!
//! A stub saves the registers that it borrows, and the flags if the program may still read them. It
//! then takes a stamp if it must, writes its hit and its changes as `trace::shadow` describes, moves the
//! cursor past them, and restores what it saved.

use super::asm::{Assembler, Emitted, emit, gs};
use super::borrow::{register, restore, save_flags, save_registers, saved};
use super::guard::GuardRoutine;
use super::landmark::Meaning;
use super::plan;
use super::stamp::StampRoutine;
use crate::arch::Reg;
use crate::attach::engine::rewrite::function::{CopyOptions, CopySite, ProgramPoint};
use crate::attach::engine::rewrite::layout::CURSOR;
use iced_x86::code_asm::*;

/// The tag and the frame.
const HIT_BYTES: i32 = 8;

/// What the code around a site requires of its stub.
#[derive(Clone, Copy)]
pub struct StubNeeds {
    /// The program may read the flags before it has written them all again.
    pub flags_live: bool,
    /// The stub looks at the clock. One look for each straight run of code keeps threads in order.
    pub checks_clock: bool,
}

/// Emits the stubs of one function, and the subroutines that they share.
pub struct StubWriter {
    options: CopyOptions,
    pub stamp: StampRoutine,
    guard: GuardRoutine,
}

impl StubWriter {
    pub fn new(asm: &mut Assembler, options: CopyOptions) -> StubWriter {
        StubWriter {
            options,
            stamp: StampRoutine::new(asm, options.clock),
            guard: GuardRoutine::new(asm),
        }
    }

    pub fn emit(&self, asm: &mut Assembler, site: &CopySite, needs: StubNeeds) -> Emitted {
        let arrival = ProgramPoint::before_site(site.pc);
        let has_capture = !site.plan.slots.is_empty();
        let borrowed = plan::registers_used(&site.plan);
        let mut undo = save_registers(asm, arrival, borrowed)?;
        let changes_flags = has_capture || needs.checks_clock;
        if needs.flags_live && changes_flags {
            undo = save_flags(asm, arrival, undo)?;
        }
        if needs.checks_clock {
            self.stamp.call_if_needed(asm)?;
        }

        write_hit(asm, site)?;
        plan::compile(asm, site, self.options.bias, self.guard)?;
        // This one store makes the records count.
        emit!(asm; mov(gs(CURSOR), rdi));
        asm.mark(Meaning::Stub(ProgramPoint::after_site(site.pc), undo));
        restore(asm, undo)
    }

    /// Emits the stubs' cold code and subroutines.
    pub fn finish(self, asm: &mut Assembler) -> Emitted {
        asm.emit_cold()?;
        self.stamp.emit(asm)?;
        self.guard.emit(asm)
    }
}

/// Writes the record of the hit at the cursor, and leaves `rdi` past it. It changes no flags.
fn write_hit(asm: &mut Assembler, site: &CopySite) -> Emitted {
    // Of the borrowed registers, only `rax` may have changed yet.
    if site.cfa.reg == Reg::RAX {
        emit!(asm; mov(rax, saved(Reg::RAX)));
    }
    let frame = register(site.cfa.reg) + site.cfa.offset as i32;
    match site.cfa.after_load {
        None => emit!(asm; lea(eax, frame)),
        Some(addend) => emit!(asm; mov(rax, qword_ptr(frame)); lea(eax, rax + addend as i32)),
    }
    emit!(asm;
        mov(rdi, gs(CURSOR));
        mov(dword_ptr(rdi), site.site.tag(false));
        mov(dword_ptr(rdi + 4), eax);
        lea(rdi, rdi + HIT_BYTES);
    );
    Ok(())
}

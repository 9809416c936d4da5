//! The code in front of a site, which appends one record to the thread's buffer.
//!
//! A stub saves the registers that it borrows, and the flags if the program may still read them. It
//! then takes a stamp if it must, writes a record as `trace::raw` describes, moves the cursor past
//! it, and restores what it saved.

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

/// A record without a capture is one word: the tag and the frame.
const BARE_RECORD_BYTES: i32 = 8;
/// In one with a capture, that word is followed by the capture's length.
const RECORD_HEAD_BYTES: i32 = 16;
const BORROWED_WITHOUT_PLAN: [Reg; 2] = [Reg::RAX, Reg::RDI];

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
        let borrowed: &[Reg] = if has_capture {
            &plan::BORROWED
        } else {
            &BORROWED_WITHOUT_PLAN
        };
        let mut undo = save_registers(asm, arrival, borrowed)?;
        let changes_flags = has_capture || needs.checks_clock;
        if needs.flags_live && changes_flags {
            undo = save_flags(asm, arrival, undo)?;
        }
        if needs.checks_clock {
            self.stamp.call_if_needed(asm)?;
        }

        open_record(asm, site, has_capture)?;
        if has_capture {
            plan::compile(asm, site, self.options.bias, self.guard, RECORD_HEAD_BYTES)?;
            write_capture_length(asm)?;
        } else {
            emit!(asm; lea(rdi, rdi + BARE_RECORD_BYTES));
        }
        // This one store makes the record count.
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

/// Writes the first word of a record at the cursor, which it leaves in `rdi`. It changes no flags.
fn open_record(asm: &mut Assembler, site: &CopySite, has_capture: bool) -> Emitted {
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
        mov(dword_ptr(rdi), site.site.tag(has_capture));
        mov(dword_ptr(rdi + 4), eax);
    );
    Ok(())
}

/// Fills in the second word of the record that ends at `rdi`.
fn write_capture_length(asm: &mut Assembler) -> Emitted {
    emit!(asm;
        mov(rax, gs(CURSOR));
        lea(rcx, rdi - RECORD_HEAD_BYTES);
        sub(rcx, rax);
        mov(qword_ptr(rax + 8), rcx);
    );
    Ok(())
}

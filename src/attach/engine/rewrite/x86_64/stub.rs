//! The code in front of a site, which appends one record to the thread's buffer.
//!
//! A stub saves the registers that it borrows, and the flags if the program may still read them. Its first
//! instruction touches the area, so a thread that has none yet faults before anything has changed.

use super::asm::{Asm, Emitted, Label, emit, gs};
use super::landmark::{Meaning, Position, Undo};
use super::plan::{self, BORROWED};
use crate::arch::Reg;
use crate::attach::engine::rewrite::area;
use crate::attach::engine::rewrite::area::{
    CURSOR, FLAGS, RETURN, SAVED, SEEN, STAMP_SAVED, STAMPS,
};
use crate::base::LoadBias;
use crate::dwarf::CfaRule;
use crate::trace::raw::{STAMP, SiteId};
use crate::vars::plan::Plan;
use iced_x86::ConditionCode;
use iced_x86::code_asm::*;

pub struct Stub<'p> {
    pub pc: u64,
    pub site: SiteId,
    pub plan: &'p Plan,
    pub cfa: CfaRule,
    pub bias: LoadBias,
    pub flags_live: bool,
    /// Whether it looks at the clock. One look for each straight run of code keeps threads in order.
    pub checks_clock: bool,
}

/// Code that seldom runs, kept out of the way behind the function.
pub type Cold = Vec<Box<dyn FnOnce(&mut Asm) -> Emitted>>;

/// What the stubs of one function share.
pub struct Stubs {
    clock: u64,
    stamping: Label,
    pub cold: Cold,
}

pub fn register(reg: Reg) -> AsmRegister64 {
    [
        rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15,
    ][usize::from(reg.0)]
}

pub fn saved(reg: Reg) -> AsmMemoryOperand {
    gs(SAVED + i32::from(reg.0) * 8)
}

/// Saves `borrowed`, and returns how to undo their use.
pub fn save(asm: &mut Asm, position: Position, borrowed: &[Reg]) -> Emitted<Undo> {
    asm.mark(Meaning::Stub(position, Undo::default()));
    for &reg in borrowed {
        emit!(asm; mov(saved(reg), register(reg)));
    }
    let undo = Undo {
        saved: borrowed.iter().fold(0, |bits, reg| bits | 1 << reg.0),
        ..Undo::default()
    };
    asm.mark(Meaning::Stub(position, undo));
    Ok(undo)
}

/// Uses `rax`.
pub fn save_flags(asm: &mut Asm, position: Position, undo: Undo) -> Emitted<Undo> {
    emit!(asm; lahf(); seto(al); mov(gs(FLAGS), rax));
    let undo = Undo {
        flags: true,
        ..undo
    };
    asm.mark(Meaning::Stub(position, undo));
    Ok(undo)
}

pub fn restore(asm: &mut Asm, undo: Undo) -> Emitted {
    if undo.flags {
        // The addition overflows exactly if `seto` stored a 1.
        emit!(asm; mov(rax, gs(FLAGS)); add(al, 0x7f); sahf());
    }
    for reg in (0..16)
        .filter(|number| undo.saved >> number & 1 == 1)
        .map(Reg)
    {
        emit!(asm; mov(register(reg), saved(reg)));
    }
    Ok(())
}

impl Stubs {
    pub fn new(asm: &mut Asm, clock: u64) -> Stubs {
        Stubs {
            clock,
            stamping: asm.label(),
            cold: Vec::new(),
        }
    }

    pub fn emit(&mut self, asm: &mut Asm, stub: &Stub) -> Emitted {
        let before = Position {
            pc: stub.pc,
            fired: false,
        };
        let captures = !stub.plan.slots.is_empty();
        let mut undo = save(
            asm,
            before,
            if captures {
                &BORROWED
            } else {
                &[Reg::RAX, Reg::RDI]
            },
        )?;
        if stub.flags_live && (captures || stub.checks_clock) {
            undo = save_flags(asm, before, undo)?;
        }
        if stub.checks_clock {
            self.check_clock(asm, Meaning::Stub(before, undo))?;
        }
        if captures {
            self.record_with_capture(asm, stub, Meaning::Stub(before, undo))?;
        } else {
            open_record(asm, stub, false)?;
            emit!(asm; lea(rdi, rdi + 8); mov(gs(CURSOR), rdi));
        }
        asm.mark(Meaning::Stub(
            Position {
                fired: true,
                ..before
            },
            undo,
        ));
        restore(asm, undo)
    }

    fn check_clock(&mut self, asm: &mut Asm, meaning: Meaning) -> Emitted {
        let (moved, stamping) = (asm.label(), self.stamping);
        emit!(asm; mov(rax, qword_ptr(self.clock)); cmp(rax, gs(SEEN)));
        asm.jump_if(ConditionCode::ne, moved);
        let back = asm.label_here();
        self.cold.push(Box::new(move |asm| {
            asm.bind(moved);
            asm.mark(meaning);
            asm.load_address(rax, back);
            emit!(asm; mov(gs(RETURN), rax));
            asm.jump(stamping);
            Ok(())
        }));
        Ok(())
    }

    fn record_with_capture(&mut self, asm: &mut Asm, stub: &Stub, meaning: Meaning) -> Emitted {
        open_record(asm, stub, true)?;
        plan::compile(asm, &mut self.cold, stub, meaning, 16)?;
        emit!(asm;
            mov(rax, gs(CURSOR));
            lea(rcx, rdi - 16);
            sub(rcx, rax);
            mov(qword_ptr(rax + 8), rcx);
            mov(gs(CURSOR), rdi);
        );
        Ok(())
    }

    /// Emits the cold code, and the routine that takes a stamp as `area` describes.
    pub fn finish(self, asm: &mut Asm) -> Emitted {
        for cold in self.cold {
            cold(asm)?;
        }
        let publish = asm.label();
        asm.bind(self.stamping);
        asm.mark(Meaning::Stamping { saved: false });
        emit!(asm; mov(gs(STAMP_SAVED), rdx); mov(gs(STAMP_SAVED + 8), rcx));
        asm.mark(Meaning::Stamping { saved: true });
        let again = asm.label_here();
        emit!(asm; lfence(); rdtsc(); shl(rdx, 32); or(rdx, rax); mov(rcx, self.clock); mov(rax, qword_ptr(rcx)));
        emit!(asm; test(rax, rax));
        asm.jump_if(ConditionCode::ne, publish);
        let write = asm.label_here();
        emit!(asm;
            mov(rax, gs(CURSOR));
            mov(dword_ptr(rax), STAMP);
            mov(qword_ptr(rax + 8), rdx);
            add(rax, 16);
            mov(gs(CURSOR), rax);
            mov(gs(SEEN), rdx);
            inc(gs(STAMPS));
            mov(rdx, gs(STAMP_SAVED));
            mov(rcx, gs(STAMP_SAVED + 8));
            jmp(gs(RETURN));
        );
        asm.bind(publish);
        emit!(asm; add(rax, area::STAMP_STEP); cmp(rdx, rax); cmovb(rdx, rax); sub(rax, area::STAMP_STEP));
        asm.builder.lock().cmpxchg(qword_ptr(rcx), rdx)?;
        asm.encode_built()?;
        asm.jump_if(ConditionCode::ne, again);
        asm.jump(write);
        Ok(())
    }
}

/// Starts a record at the cursor, which it leaves in `rdi`. It changes no flags.
fn open_record(asm: &mut Asm, stub: &Stub, has_capture: bool) -> Emitted {
    // Of the borrowed registers, only `rax` may have changed yet.
    if stub.cfa.reg == Reg::RAX {
        emit!(asm; mov(rax, saved(Reg::RAX)));
    }
    emit!(asm;
        lea(eax, register(stub.cfa.reg) + stub.cfa.offset as i32);
        mov(rdi, gs(CURSOR));
        mov(dword_ptr(rdi), stub.site.tag(has_capture));
        mov(dword_ptr(rdi + 4), eax);
    );
    Ok(())
}

//! The code that keeps a plan from reading guarded memory, which `target::guarded` defines.
//!
//! The usual path is one comparison with the area's `ORDINARY_LIMIT`. In a process without guarded
//! memory, only null and wild pointers fail it. Any other address that does is looked up in the
//! area's list of guarded ranges, and then in its table of pages that are known to be safe. If that
//! leaves a doubt, the stub faults on purpose, and the supervisor runs the plan in its place.

use super::asm::{Assembler, CodeLabel, Emitted, emit, gs};
use crate::arch::{PAGE_BYTES, USER_ADDRESS_END};
use crate::attach::engine::rewrite::layout::{
    GUARDED_RANGES, ORDINARY_LIMIT, READ_END, READ_START, SAFE_PAGES, WORD_BYTES,
};
use iced_x86::ConditionCode;
use iced_x86::code_asm::*;

pub const PAGE_BITS: u32 = PAGE_BYTES.ilog2();
const USER_ADDRESS_BITS: u32 = USER_ADDRESS_END.next_power_of_two().ilog2();

/// The most that a read at `rsi` can cover. It is never empty.
#[derive(Clone, Copy)]
pub enum ReadExtent {
    Bytes(u16),
    LengthInRdx,
    /// A page's worth of bytes, from the offset in `rcx` on.
    PageFromRcx,
}

/// The subroutine that looks an address up, which the stubs of one function share.
#[derive(Clone, Copy)]
pub struct GuardRoutine {
    entry: CodeLabel,
}

impl GuardRoutine {
    pub fn new(asm: &mut Assembler) -> GuardRoutine {
        GuardRoutine { entry: asm.label() }
    }

    /// Emits the check before a read at `rsi`. It goes to `unreadable` for an address in the null
    /// page or beyond user space. It uses `rax`.
    pub fn check(self, asm: &mut Assembler, extent: ReadExtent, unreadable: CodeLabel) -> Emitted {
        let may_read = asm.label();
        let in_doubt = asm.cold(move |asm| {
            emit!(asm; shr(rax, USER_ADDRESS_BITS));
            asm.jump_if(ConditionCode::ne, unreadable);
            let (start, end) = match extent {
                ReadExtent::Bytes(len) => (rsi + 0, rsi + i32::from(len)),
                ReadExtent::LengthInRdx => (rsi + 0, rsi + rdx),
                ReadExtent::PageFromRcx => (rsi + rcx, rsi + rcx + PAGE_BYTES as i32),
            };
            emit!(asm; lea(rax, start); mov(gs(READ_START), rax));
            emit!(asm; lea(rax, end); mov(gs(READ_END), rax));
            asm.call_subroutine(self.entry, may_read)
        });
        // The subtraction wraps an address in the null page around to the top.
        emit!(asm; lea(rax, rsi - PAGE_BYTES as i32); cmp(rax, gs(ORDINARY_LIMIT)));
        asm.jump_if(ConditionCode::ae, in_doubt);
        asm.bind(may_read);
        Ok(())
    }

    /// Emits the routine itself.
    pub fn emit(self, asm: &mut Assembler) -> Emitted {
        let is_safe = asm.label();
        let give_up = asm.label();
        asm.enter_subroutine(self.entry)?;
        emit!(asm; cmp(gs(ORDINARY_LIMIT), 0));
        asm.jump_if(ConditionCode::e, give_up);

        // rax and rdx are the first and last address of the read, and rcx goes through the ranges.
        emit!(asm; mov(rax, gs(READ_START)); mov(rdx, gs(READ_END)); dec(rdx));
        emit!(asm; mov(ecx, GUARDED_RANGES));
        let next_range = asm.label_here();
        emit!(asm; cmp(rdx, qword_ptr(rcx).gs()));
        asm.jump_if(ConditionCode::b, is_safe);
        emit!(asm; add(ecx, 2 * WORD_BYTES); cmp(rax, qword_ptr(rcx - WORD_BYTES).gs()));
        asm.jump_if(ConditionCode::ae, next_range);

        // The read overlaps a range, so each of its pages must be known.
        emit!(asm; shr(rax, PAGE_BITS); shr(rdx, PAGE_BITS));
        let next_page = asm.label_here();
        emit!(asm; movzx(ecx, al); cmp(rax, qword_ptr(rcx * WORD_BYTES + SAFE_PAGES).gs()));
        asm.jump_if(ConditionCode::ne, give_up);
        emit!(asm; inc(rax); cmp(rax, rdx));
        asm.jump_if(ConditionCode::be, next_page);
        asm.bind(is_safe);
        asm.return_from_subroutine()?;

        // User code may not halt, so this raises SIGSEGV.
        asm.bind(give_up);
        asm.mark_guard_stop();
        emit!(asm; hlt());
        Ok(())
    }
}

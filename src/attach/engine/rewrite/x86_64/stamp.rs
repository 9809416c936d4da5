//! The code by which stubs keep time, as `shared_clock` describes it.

use super::asm::{Assembler, CodeLabel, Emitted, emit, gs};
use crate::attach::engine::rewrite::layout::{CURSOR, LAST_STAMP, STAMP_COUNT};
use crate::attach::engine::rewrite::shared_clock::STAMP_STEP;
use crate::trace::raw::STAMP;
use iced_x86::ConditionCode;
use iced_x86::code_asm::*;

/// A word with the tag, and one with the ticks.
const STAMP_RECORD_BYTES: i32 = 16;

/// The subroutine that takes a stamp, which the stubs of one function share.
pub struct StampRoutine {
    /// The address of the clock word.
    clock: u64,
    entry: CodeLabel,
}

impl StampRoutine {
    pub fn new(asm: &mut Assembler, clock: u64) -> StampRoutine {
        StampRoutine {
            clock,
            entry: asm.label(),
        }
    }

    /// Emits a look at the clock, which calls the routine if anyone else has recorded since this
    /// thread last did. It uses `rax` and the flags.
    pub fn call_if_needed(&self, asm: &mut Assembler) -> Emitted {
        let entry = self.entry;
        let back = asm.label();
        let call = asm.cold(move |asm| asm.call_subroutine(entry, back));
        emit!(asm; mov(rax, qword_ptr(self.clock)); cmp(rax, gs(LAST_STAMP)));
        asm.jump_if(ConditionCode::ne, call);
        asm.bind(back);
        Ok(())
    }

    /// Emits the routine itself.
    pub fn emit(self, asm: &mut Assembler) -> Emitted {
        asm.enter_subroutine(self.entry)?;

        // The new stamp goes to rdx, and the clock's value to rax. A clock of zero is left alone.
        let read_time = asm.label_here();
        let publish = asm.label();
        emit!(asm; lfence(); rdtsc(); shl(rdx, 32); or(rdx, rax));
        emit!(asm; mov(rcx, self.clock); mov(rax, qword_ptr(rcx)); test(rax, rax));
        asm.jump_if(ConditionCode::ne, publish);

        let write_record = asm.label_here();
        emit!(asm;
            mov(rax, gs(CURSOR));
            mov(dword_ptr(rax), STAMP);
            mov(qword_ptr(rax + 8), rdx);
            add(rax, STAMP_RECORD_BYTES);
            mov(gs(CURSOR), rax);
            mov(gs(LAST_STAMP), rdx);
            inc(gs(STAMP_COUNT));
        );
        asm.return_from_subroutine()?;

        // The stamp is made at least a step later than the clock, and replaces it unless another
        // thread has done so meanwhile.
        asm.bind(publish);
        emit!(asm; add(rax, STAMP_STEP); cmp(rdx, rax); cmovb(rdx, rax); sub(rax, STAMP_STEP));
        asm.builder.lock().cmpxchg(qword_ptr(rcx), rdx)?;
        asm.encode_built()?;
        asm.jump_if(ConditionCode::ne, read_time);
        asm.jump(write_record);
        Ok(())
    }
}

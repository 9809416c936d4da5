//! The two stubs around a `syscall` instruction, which `call_log` describes.
//!
//! Both do nothing unless the supervisor has given the thread permits.

use super::asm::{Assembler, CodeLabel, Emitted, emit, gs};
use super::borrow::{restore, save_flags, save_registers, saved};
use super::stamp::StampRoutine;
use crate::arch::Reg;
use crate::attach::engine::rewrite::call_log::ALLOW;
use crate::attach::engine::rewrite::function::ProgramPoint;
use crate::attach::engine::rewrite::layout::{
    CURSOR, ENTRY_CURSOR, ENTRY_DATA, ENTRY_PERMIT, ENTRY_RESULT, ENTRY_STAMP, LAST_STAMP,
    LOG_CURSOR, LOG_END, PENDING_ENTRY, PENDING_RETURN, PERMIT_BYTES, PERMIT_DATA_MASK,
    PERMIT_DESCRIPTOR, PERMIT_MAX_BYTES, PERMIT_NUMBER, PERMITS, PERMITS_LENGTH, SELECTOR,
    SELECTOR_AFTER_CALL, WORD_BYTES,
};
use crate::attach::engine::rewrite::shared_clock::NO_STAMP;
use iced_x86::ConditionCode;
use iced_x86::code_asm::*;

/// The word of the area at the offset in a register, and some more.
fn in_area(offset: AsmRegister64, more: i32) -> AsmMemoryOperand {
    qword_ptr(offset + more).gs()
}

/// Lets the call through if it has a permit, and its entry would fit. The program goes on at `return_to`.
pub fn before_call(asm: &mut Assembler, point: ProgramPoint, return_to: u64) -> Emitted {
    let undo = save_registers(asm, point, &[Reg::RAX, Reg::RCX])?;
    let undo = save_flags(asm, point, undo)?;
    let done = asm.label();

    // rcx goes through the permits, from the last to the first. A descriptor has 32 bits.
    emit!(asm; mov(rax, saved(Reg::RAX)); mov(rcx, gs(PERMITS_LENGTH)));
    let next_permit = asm.label_here();
    emit!(asm; sub(rcx, PERMIT_BYTES));
    asm.jump_if(ConditionCode::b, done);
    emit!(asm; cmp(rax, in_area(rcx, PERMITS + PERMIT_NUMBER)));
    asm.jump_if(ConditionCode::ne, next_permit);
    emit!(asm; cmp(edi, dword_ptr(rcx + PERMITS + PERMIT_DESCRIPTOR).gs()));
    asm.jump_if(ConditionCode::ne, next_permit);
    emit!(asm; cmp(rdx, in_area(rcx, PERMITS + PERMIT_MAX_BYTES)));
    asm.jump_if(ConditionCode::a, done);

    emit!(asm;
        mov(rax, rdx);
        and(rax, in_area(rcx, PERMITS + PERMIT_DATA_MASK));
        add(rax, gs(LOG_CURSOR));
        cmp(rax, LOG_END as i32 - ENTRY_DATA);
    );
    asm.jump_if(ConditionCode::a, done);

    emit!(asm;
        mov(rax, return_to);
        mov(gs(PENDING_RETURN), rax);
        mov(rax, gs(LOG_CURSOR));
        mov(in_area(rax, ENTRY_PERMIT), rcx);
        mov(gs(PENDING_ENTRY), rax);
        mov(gs(SELECTOR), ALLOW as i32);
    );
    asm.bind(done);
    restore(asm, undo)
}

/// Appends the entry of a call that was let through. The program goes on at `pc`.
pub fn after_call(asm: &mut Assembler, pc: u64, stamp: &StampRoutine) -> Emitted {
    let point = ProgramPoint::before_site(pc);
    let undo = save_registers(asm, point, &[Reg::RAX, Reg::RCX, Reg::RDX, Reg::RDI])?;
    let undo = save_flags(asm, point, undo)?;
    let done = asm.label();
    let failed = asm.cold(move |asm| {
        // User code may not halt. The supervisor finds the call pending, and sends the thread on.
        asm.on_fault(done);
        emit!(asm; hlt());
        Ok(())
    });

    emit!(asm;
        mov(rax, gs(SELECTOR_AFTER_CALL));
        mov(gs(SELECTOR), rax);
        mov(rdi, gs(LOG_CURSOR));
        cmp(rdi, gs(PENDING_ENTRY));
    );
    asm.jump_if(ConditionCode::ne, done);
    emit!(asm; cmp(saved(Reg::RAX), 0));
    asm.jump_if(ConditionCode::l, failed);

    emit!(asm; mov(gs(LAST_STAMP), NO_STAMP as i32));
    stamp.call_if_needed(asm)?;
    emit!(asm;
        mov(rax, gs(CURSOR));
        mov(in_area(rdi, ENTRY_CURSOR), rax);
        mov(rax, gs(LAST_STAMP));
        mov(in_area(rdi, ENTRY_STAMP), rax);
        mov(rdx, saved(Reg::RAX));
        mov(in_area(rdi, ENTRY_RESULT), rdx);
        mov(rax, in_area(rdi, ENTRY_PERMIT));
        and(rdx, in_area(rax, PERMITS + PERMIT_DATA_MASK));
        cmp(rdx, saved(Reg::RDX));
    );
    // No call moves more than it was asked to, and only for so much is there room.
    asm.jump_if(ConditionCode::a, failed);
    copy_data(asm, done)?;
    // This one store makes the entry count, and ends its being pending.
    emit!(asm;
        lea(rax, rdi + rdx + ENTRY_DATA + (WORD_BYTES - 1));
        and(rax, -WORD_BYTES);
        mov(gs(LOG_CURSOR), rax);
    );
    asm.bind(done);
    restore(asm, undo)
}

/// Copies the `rdx` bytes at `rsi` into the entry at the offset `rdi`, and reads none beyond them.
fn copy_data(asm: &mut Assembler, unreadable: CodeLabel) -> Emitted {
    let (bytes, copied) = (asm.label(), asm.label());
    emit!(asm; xor(ecx, ecx));
    let next_word = asm.label_here();
    emit!(asm; lea(rax, rcx + WORD_BYTES); cmp(rax, rdx));
    asm.jump_if(ConditionCode::a, bytes);
    asm.on_fault(unreadable);
    emit!(asm;
        mov(rax, qword_ptr(rsi + rcx));
        mov(qword_ptr(rdi + rcx + ENTRY_DATA).gs(), rax);
        add(rcx, WORD_BYTES);
    );
    asm.jump(next_word);

    asm.bind(bytes);
    emit!(asm; cmp(rcx, rdx));
    asm.jump_if(ConditionCode::ae, copied);
    asm.on_fault(unreadable);
    emit!(asm; mov(al, byte_ptr(rsi + rcx)); mov(byte_ptr(rdi + rcx + ENTRY_DATA).gs(), al); inc(rcx));
    asm.jump(bytes);
    asm.bind(copied);
    Ok(())
}

//! Borrowing registers and flags from the program, and giving them back.
//!
//! The first instruction stores to the area's sentinel. So a thread that has no area yet, or whose
//! `%gs` the program has changed, faults before anything else has happened.

use super::asm::{Assembler, Emitted, emit, gs};
use super::landmark::{Meaning, Undo};
use crate::arch::{PAGE_BYTES, Reg};
use crate::attach::engine::rewrite::function::ProgramPoint;
use crate::attach::engine::rewrite::layout::{
    SAVED_FLAGS, SAVED_REGISTERS, SENTINEL_DISTANCE, element,
};
use iced_x86::code_asm::*;

/// The general registers, by their DWARF numbers.
const GENERAL: [AsmRegister64; Reg::GENERAL_COUNT] = [
    rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15,
];

/// The offset from `%gs` of the sentinel's last byte. The processor delays a load that follows a
/// store to the same offset in another page, and no word that stubs often load has this one.
const SENTINEL_BYTE: u64 = (PAGE_BYTES - 1).wrapping_sub(SENTINEL_DISTANCE);

/// A general register, as iced names it.
pub fn register(reg: Reg) -> AsmRegister64 {
    GENERAL[usize::from(reg.0)]
}

/// Where the program's value of a borrowed register is.
pub fn saved(reg: Reg) -> AsmMemoryOperand {
    gs(element(SAVED_REGISTERS, reg.0.into()))
}

/// Starts code of ours at `point` by saving the registers, and returns how to undo their use.
pub fn save_registers(asm: &mut Assembler, point: ProgramPoint, borrowed: &[Reg]) -> Emitted<Undo> {
    let mut undo = Undo::NOTHING;
    asm.mark(Meaning::Stub(point, undo));
    emit!(asm; mov(byte_ptr(SENTINEL_BYTE).gs(), al));
    for &reg in borrowed {
        emit!(asm; mov(saved(reg), register(reg)));
        undo.saved |= 1 << reg.0;
    }
    asm.mark(Meaning::Stub(point, undo));
    Ok(undo)
}

/// Saves the flags as well. This uses `rax`, since `pushf` would touch the stack.
pub fn save_flags(asm: &mut Assembler, point: ProgramPoint, undo: Undo) -> Emitted<Undo> {
    debug_assert!(undo.saved_registers().any(|reg| reg == Reg::RAX));
    emit!(asm; lahf(); seto(al); mov(gs(SAVED_FLAGS), rax));
    let undo = Undo {
        flags: true,
        ..undo
    };
    asm.mark(Meaning::Stub(point, undo));
    Ok(undo)
}

/// Gives back all that `undo` lists. The saved values stay, so this can be interrupted anywhere.
pub fn restore(asm: &mut Assembler, undo: Undo) -> Emitted {
    if undo.flags {
        // The addition overflows exactly if `seto` stored a 1.
        emit!(asm; mov(rax, gs(SAVED_FLAGS)); add(al, 0x7f); sahf());
    }
    for reg in undo.saved_registers() {
        emit!(asm; mov(register(reg), saved(reg)));
    }
    Ok(())
}

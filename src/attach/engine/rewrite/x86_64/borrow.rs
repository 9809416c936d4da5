//! Borrowing registers and flags from the program, and giving them back.
//!
//! The first instruction touches the area, so a thread that has none yet faults before anything has
//! changed.

use super::asm::{Assembler, Emitted, emit, gs};
use super::landmark::{Meaning, Undo};
use crate::arch::Reg;
use crate::attach::engine::rewrite::function::ProgramPoint;
use crate::attach::engine::rewrite::layout::{SAVED_FLAGS, SAVED_REGISTERS, element};
use iced_x86::code_asm::*;

/// The general registers, by their DWARF numbers.
const GENERAL: [AsmRegister64; Reg::GENERAL_COUNT] = [
    rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15,
];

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

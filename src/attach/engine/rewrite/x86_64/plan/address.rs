//! Working out an address, and deciding whether to read it.
//!
//! A read that faults costs a stop, and uninitialised pointers are common. So a pointer is first
//! checked against the null page, the end of user space, and the pages that have faulted before. The
//! same check keeps it away from guarded memory. The thread's own frame needs neither.

use super::compiler::PlanCompiler;
use crate::arch::Reg;
use crate::attach::engine::rewrite::layout::{BAD_PAGES, WORD_BYTES};
use crate::attach::engine::rewrite::x86_64::asm::{CodeLabel, Emitted, emit};
use crate::attach::engine::rewrite::x86_64::guard::{PAGE_BITS, ReadExtent};
use crate::vars::plan::{Address, Operand};
use iced_x86::ConditionCode;
use iced_x86::code_asm::*;

/// Puts the address into `rsi`.
pub fn compute(compiler: &mut PlanCompiler, address: Address) -> Emitted {
    let base = compiler.operand(address.base, rsi)?;
    if base != rsi || address.offset != 0 {
        emit!(compiler.asm; lea(rsi, base + address.offset));
    }
    Ok(())
}

/// Comes before a read at the address, which is in `rsi`, and goes to `unreadable` if that is known
/// to be so. It uses `rax` and `rcx`.
pub fn check(
    compiler: &mut PlanCompiler,
    address: Address,
    extent: ReadExtent,
    unreadable: CodeLabel,
) -> Emitted {
    if let Operand::Reg(reg) = address.base
        && (reg == Reg::RSP || reg == compiler.site.cfa.reg)
    {
        return Ok(());
    }
    let asm = &mut *compiler.asm;
    compiler.guard.check(asm, extent, unreadable)?;
    // A module's own variables are always mapped.
    if let Operand::Module(_) = address.base {
        return Ok(());
    }
    emit!(asm;
        mov(rax, rsi);
        shr(rax, PAGE_BITS);
        movzx(ecx, al);
        cmp(rax, qword_ptr(rcx * WORD_BYTES + BAD_PAGES).gs());
    );
    asm.jump_if(ConditionCode::e, unreadable);
    Ok(())
}

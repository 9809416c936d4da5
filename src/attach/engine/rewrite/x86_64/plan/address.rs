//! Working out an address, and deciding whether to read it.
//!
//! A read that faults costs a stop, and uninitialised pointers are common. So a pointer is first
//! checked against the null page, the end of user space, and the pages that have faulted before.

use super::compiler::PlanCompiler;
use crate::arch::{PAGE_BYTES, Reg};
use crate::attach::engine::rewrite::layout::{BAD_PAGES, WORD_BYTES};
use crate::attach::engine::rewrite::x86_64::asm::{CodeLabel, Emitted, emit};
use crate::vars::plan::{Address, Operand};
use iced_x86::ConditionCode;
use iced_x86::code_asm::*;

/// Linux gives a process no higher address unless it asks for one.
const USER_ADDRESS_BITS: u32 = 47;
const PAGE_BITS: u32 = PAGE_BYTES.ilog2();

/// Puts the address into `rsi`.
pub fn compute(compiler: &mut PlanCompiler, address: Address) -> Emitted {
    let base = compiler.operand(address.base, rsi)?;
    if base != rsi || address.offset != 0 {
        emit!(compiler.asm; lea(rsi, base + address.offset));
    }
    Ok(())
}

/// Goes to `unreadable` if the address, which is in `rsi`, is known to be so. It uses `rax` and
/// `rcx`.
pub fn check(compiler: &mut PlanCompiler, address: Address, unreadable: CodeLabel) -> Emitted {
    let is_always_mapped = match address.base {
        Operand::Reg(reg) => reg == Reg::RSP || reg == compiler.site.cfa.reg,
        Operand::Module(_) => true,
        _ => false,
    };
    if is_always_mapped {
        return Ok(());
    }
    let asm = &mut *compiler.asm;
    // The subtraction wraps an address in the null page around to the top.
    emit!(asm; lea(rax, rsi - PAGE_BYTES as i32); shr(rax, USER_ADDRESS_BITS));
    asm.jump_if(ConditionCode::ne, unreadable);
    emit!(asm;
        mov(rax, rsi);
        shr(rax, PAGE_BITS);
        movzx(ecx, al);
        cmp(rax, qword_ptr(rcx * WORD_BYTES + BAD_PAGES).gs());
    );
    asm.jump_if(ConditionCode::e, unreadable);
    Ok(())
}

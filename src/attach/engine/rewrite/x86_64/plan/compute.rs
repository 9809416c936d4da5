//! The ops that work on registers and temporaries.

use super::chunk::HEADER_BYTES;
use super::compiler::{PlanCompiler, temporary};
use crate::arch::Reg;
use crate::attach::engine::rewrite::layout::{SCRATCH, WORD_BYTES};
use crate::attach::engine::rewrite::x86_64::asm::{Assembler, Emitted, emit, gs};
use crate::vars::plan::{Arithmetic, Comparison, Operand, Temp};
use iced_x86::ConditionCode;
use iced_x86::code_asm::*;

const VECTORS: [AsmRegisterXmm; Reg::VECTOR_COUNT as usize] = [
    xmm0, xmm1, xmm2, xmm3, xmm4, xmm5, xmm6, xmm7, xmm8, xmm9, xmm10, xmm11, xmm12, xmm13, xmm14,
    xmm15,
];
const VALUE_BYTES: u16 = 8;
const VECTOR_BYTES: u16 = 16;

pub fn set(compiler: &mut PlanCompiler, to: Temp, value: Operand) -> Emitted {
    let value = compiler.operand(value, rax)?;
    emit!(compiler.asm; mov(temporary(to), value));
    Ok(())
}

pub fn arithmetic(
    compiler: &mut PlanCompiler,
    to: Temp,
    op: Arithmetic,
    left: Operand,
    right: Operand,
) -> Emitted {
    compiler.operand_into(left, rax)?;
    compiler.operand_into(right, rcx)?;
    let asm = &mut *compiler.asm;
    let mut result = rax;
    match op {
        Arithmetic::Add => emit!(asm; add(rax, rcx)),
        Arithmetic::Sub => emit!(asm; sub(rax, rcx)),
        Arithmetic::Mul => emit!(asm; imul_2(rax, rcx)),
        Arithmetic::And => emit!(asm; and(rax, rcx)),
        Arithmetic::Or => emit!(asm; or(rax, rcx)),
        Arithmetic::Xor => emit!(asm; xor(rax, rcx)),
        Arithmetic::ShiftLeft => emit!(asm; shl(rax, cl)),
        Arithmetic::ShiftRight => emit!(asm; shr(rax, cl)),
        Arithmetic::ShiftRightSigned => emit!(asm; sar(rax, cl)),
        Arithmetic::DivUnsigned => divide(asm)?,
        Arithmetic::RemUnsigned => {
            divide(asm)?;
            result = rdx;
        }
    }
    emit!(asm; mov(temporary(to), result));
    Ok(())
}

/// Divides `rax` by `rcx`, leaving the quotient in `rax` and the remainder in `rdx`.
fn divide(asm: &mut Assembler) -> Emitted {
    let done = asm.label();
    // For a divisor of zero this is the result: a quotient of 0, and the dividend as the remainder.
    emit!(asm; mov(rdx, rax); xor(eax, eax); test(rcx, rcx));
    asm.jump_if(ConditionCode::e, done);
    emit!(asm; xchg(rax, rdx); div(rcx));
    asm.bind(done);
    Ok(())
}

/// Compares the operands, and returns the condition under which the comparison holds.
pub fn compare(
    compiler: &mut PlanCompiler,
    comparison: Comparison,
    left: Operand,
    right: Operand,
) -> Emitted<ConditionCode> {
    let left = compiler.operand(left, rax)?;
    let right = compiler.operand(right, rcx)?;
    emit!(compiler.asm; cmp(left, right));
    Ok(match comparison {
        Comparison::Equal => ConditionCode::e,
        Comparison::NotEqual => ConditionCode::ne,
        Comparison::Below => ConditionCode::b,
        Comparison::AboveOrEqual => ConditionCode::ae,
        Comparison::LessSigned => ConditionCode::l,
        Comparison::GreaterOrEqualSigned => ConditionCode::ge,
    })
}

/// The ABI has the first word of a thread's block point at itself. Before the loader has set up a
/// block, reading that word faults, and the result is 0.
pub fn thread_pointer(compiler: &mut PlanCompiler, to: Temp) -> Emitted {
    let asm = &mut *compiler.asm;
    let done = asm.label();
    emit!(asm; xor(eax, eax));
    asm.on_fault(done);
    emit!(asm; mov(rax, qword_ptr(0).fs()));
    asm.bind(done);
    emit!(asm; mov(temporary(to), rax));
    Ok(())
}

pub fn emit_value(compiler: &mut PlanCompiler, value: Operand) -> Emitted {
    let chunk = compiler.next_chunk(HEADER_BYTES + i32::from(VALUE_BYTES));
    if !compiler.cell.holds_one_value() {
        chunk.value_header(compiler.asm, VALUE_BYTES)?;
    }
    let value = compiler.operand(value, rax)?;
    chunk.data().put(compiler.asm, value)
}

pub fn emit_vector(compiler: &mut PlanCompiler, index: u8) -> Emitted {
    let chunk = compiler.next_chunk(HEADER_BYTES + i32::from(VECTOR_BYTES));
    let asm = &mut *compiler.asm;
    chunk.value_header(asm, VECTOR_BYTES)?;
    emit!(asm; movups(xmmword_ptr(SCRATCH as u64).gs(), VECTORS[usize::from(index)]));
    for offset in [0, WORD_BYTES] {
        emit!(asm; mov(rax, gs(SCRATCH + offset)));
        chunk.data().plus(offset).put(asm, rax)?;
    }
    Ok(())
}

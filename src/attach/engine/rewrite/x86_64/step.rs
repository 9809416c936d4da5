//! The code in front of every instruction when steps are recorded. It appends the instruction's
//! address and the registers that it is about to read, as `trace::raw` describes.
//!
//! It changes no flags, so it needs only one register, for the cursor.

use super::asm::{Assembler, Emitted, emit, gs};
use super::borrow::{register, restore, save_registers};
use super::landmark::Meaning;
use crate::arch::Reg;
use crate::arch::operations::{RecordedWord, recorded_words};
use crate::attach::engine::rewrite::function::ProgramPoint;
use crate::attach::engine::rewrite::layout::{CURSOR, WORD_BYTES};
use crate::attach::engine::rewrite::refusal::Unmovable;
use crate::trace::raw::step_head;
use iced_x86::code_asm::*;
use iced_x86::{Code, ConditionCode, EncodingKind, Instruction, MemoryOperand, Mnemonic, Register};

/// Those that `landmark` can give back. No instruction reads all of them.
const CURSOR_REGISTERS: [Reg; 6] = [Reg::RAX, Reg::RCX, Reg::RDX, Reg::RSI, Reg::RDI, Reg::R8];
/// The opcode of `seto`. Those of the other conditions follow it.
const SET_IF: [u8; 2] = [0x0f, 0x90];

/// Whether the instruction does nothing, and so is no step.
pub fn is_idle(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Endbr64)
}

pub fn emit_step(asm: &mut Assembler, instruction: &Instruction) -> Emitted {
    let words = recorded_words(instruction);
    let is_free = |reg: &Reg| !words.contains(&RecordedWord::General(register(*reg).into()));
    let borrowed = CURSOR_REGISTERS
        .into_iter()
        .find(is_free)
        .ok_or(Unmovable::Instruction)?;
    let cursor = register(borrowed);
    let pc = instruction.ip();
    let head = step_head(pc, words.len());

    let undo = save_registers(asm, ProgramPoint::before_site(pc), &[borrowed])?;
    emit!(asm;
        mov(cursor, gs(CURSOR));
        mov(dword_ptr(cursor), head as u32);
        mov(dword_ptr(cursor + 4), (head >> 32) as u32);
    );
    let mut offset = WORD_BYTES;
    for &word in &words {
        store_word(asm, instruction, word, cursor, offset)?;
        offset += WORD_BYTES;
    }
    // The last store makes the record count.
    emit!(asm; lea(cursor, cursor + offset); mov(gs(CURSOR), cursor));
    asm.mark(Meaning::Stub(ProgramPoint::after_site(pc), undo));
    restore(asm, undo)
}

fn store_word(
    asm: &mut Assembler,
    instruction: &Instruction,
    word: RecordedWord,
    cursor: AsmRegister64,
    offset: i32,
) -> Emitted {
    let place = MemoryOperand::with_base_displ(cursor.into(), offset.into());
    let (code, source) = match word {
        RecordedWord::General(source) => (Code::Mov_rm64_r64, source),
        // Processors are slow to change between the two encodings.
        RecordedWord::Scalar(source) if instruction.encoding() == EncodingKind::Legacy => {
            (Code::Movq_xmmm64_xmm, source)
        }
        RecordedWord::Scalar(source) => (Code::VEX_Vmovq_xmmm64_xmm, source),
        // Only processors with masks for single bytes have masks of 64 bits.
        RecordedWord::Mask(source) if instruction.memory_size().element_size() <= 2 => {
            (Code::VEX_Kmovq_m64_kr, source)
        }
        RecordedWord::Mask(source) => {
            emit!(asm; mov(qword_ptr(cursor + offset), 0));
            (Code::VEX_Kmovw_m16_kr, source)
        }
        RecordedWord::Condition(condition) => {
            emit!(asm; mov(qword_ptr(cursor + offset), 0));
            set_if(asm, condition, cursor.into(), offset);
            return Ok(());
        }
    };
    asm.instruction(&Instruction::with2(code, place, source)?)
}

/// Emits `setcc byte [base + offset]`, for an offset below 128.
fn set_if(asm: &mut Assembler, condition: ConditionCode, base: Register, offset: i32) {
    const REX_B: u8 = 0x41;
    const WITH_BYTE_OFFSET: u8 = 0x40;
    let number = base.number() as u8;
    if number >= 8 {
        asm.raw(&[REX_B]);
    }
    // iced numbers the conditions from 1, in the processor's order.
    let opcode = SET_IF[1] + (condition as u8 - 1);
    asm.raw(&[
        SET_IF[0],
        opcode,
        WITH_BYTE_OFFSET | (number % 8),
        offset as u8,
    ]);
}

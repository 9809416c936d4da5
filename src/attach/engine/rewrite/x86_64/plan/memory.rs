//! The ops that read memory of a given length. None reads a byte beyond that length, which might
//! lie in an unreadable page.

use super::address;
use super::chunk::{DIGEST_CHUNK_BYTES, HEADER_BYTES, abandon_digest, hash_word};
use super::compiler::{PlanCompiler, temporary};
use crate::attach::engine::rewrite::x86_64::asm::{Assembler, CodeLabel, Emitted, emit};
use crate::attach::engine::rewrite::x86_64::guard::ReadExtent;
use crate::vars::capture::ChunkKind;
use crate::vars::plan::{Address, MAX_SCAN_BYTES, Operand, Temp};
use iced_x86::ConditionCode;
use iced_x86::code_asm::*;

/// Up to this many words are compared without a loop. That covers the scalars and small structs, and each word
/// takes some 60 bytes of code.
const UNROLLED_WORDS: i32 = 6;

/// Reads 1, 2, 4 or 8 bytes into `rax`, or goes to `failed`.
pub fn read(asm: &mut Assembler, from: AsmMemoryOperand, size: i32, failed: CodeLabel) -> Emitted {
    debug_assert!(matches!(size, 1 | 2 | 4 | 8));
    asm.on_fault(failed);
    match size {
        1 => emit!(asm; movzx(eax, byte_ptr(from))),
        2 => emit!(asm; movzx(eax, word_ptr(from))),
        4 => emit!(asm; mov(eax, dword_ptr(from))),
        _ => emit!(asm; mov(rax, qword_ptr(from))),
    }
    Ok(())
}

pub fn load(compiler: &mut PlanCompiler, to: Temp, from: Address, size: u8) -> Emitted {
    let done = compiler.asm.label();
    let failed = compiler.asm.cold(move |asm| {
        emit!(asm; mov(temporary(to), 0));
        asm.jump(done);
        Ok(())
    });
    address::compute(compiler, from)?;
    address::check(compiler, from, ReadExtent::Bytes(size.into()), failed)?;
    read(compiler.asm, rsi + 0, size.into(), failed)?;
    emit!(compiler.asm; mov(temporary(to), rax));
    compiler.asm.bind(done);
    Ok(())
}

pub fn emit_bytes(compiler: &mut PlanCompiler, from: Address, len: Operand, max: u16) -> Emitted {
    match len {
        Operand::Const(len @ 1..) if len <= u64::from(max) => {
            copy_known_length(compiler, from, len as u16)
        }
        _ => copy_in_loop(compiler, from, len, max),
    }
}

fn copy_known_length(compiler: &mut PlanCompiler, from: Address, len: u16) -> Emitted {
    let chunk_bytes = HEADER_BYTES + i32::from(len.next_multiple_of(8));
    let chunk = compiler.next_chunk(chunk_bytes);
    let done = compiler.asm.label();
    let failed = chunk.unreadable(compiler.asm, chunk_bytes, done);
    address::compute(compiler, from)?;
    address::check(compiler, from, ReadExtent::Bytes(len), failed)?;

    let asm = &mut *compiler.asm;
    chunk.header(asm, ChunkKind::Memory, len)?;
    let in_whole_words = i32::from(len) / 8 * 8;
    if in_whole_words <= 8 * UNROLLED_WORDS {
        for offset in (0..in_whole_words).step_by(8) {
            read(asm, rsi + offset, 8, failed)?;
            chunk.data().plus(offset).put(asm, rax)?;
        }
    } else {
        // Two words in each iteration, since a processor takes one branch in a cycle at most.
        let in_pairs = in_whole_words / 16 * 16;
        emit!(asm; xor(ecx, ecx));
        let next_pair = asm.label_here();
        for offset in [0, 8] {
            read(asm, rsi + rcx + offset, 8, failed)?;
            chunk.data().plus(offset).plus_rcx().put(asm, rax)?;
        }
        emit!(asm; add(ecx, 16); cmp(ecx, in_pairs));
        asm.jump_if(ConditionCode::b, next_pair);
        if in_pairs < in_whole_words {
            read(asm, rsi + in_pairs, 8, failed)?;
            chunk.data().plus(in_pairs).put(asm, rax)?;
        }
    }
    if in_whole_words < i32::from(len) {
        read_known_part(asm, in_whole_words, i32::from(len) - in_whole_words, failed)?;
        chunk.data().plus(in_whole_words).put(asm, rax)?;
    }
    asm.bind(done);
    Ok(())
}

/// Reads fewer than 8 bytes at `offset` from `rsi` into `rax`, padded with zeros. It uses `rdx`.
fn read_known_part(asm: &mut Assembler, offset: i32, len: i32, failed: CodeLabel) -> Emitted {
    let mut have = 0;
    while have < len {
        let piece = 1 << (len - have).ilog2();
        if have > 0 {
            emit!(asm; mov(rdx, rax));
        }
        read(asm, rsi + offset + have, piece, failed)?;
        if have > 0 {
            emit!(asm; shl(rax, 8 * have); or(rax, rdx));
        }
        have += piece;
    }
    Ok(())
}

fn copy_in_loop(compiler: &mut PlanCompiler, from: Address, len: Operand, max: u16) -> Emitted {
    let chunk = compiler.next_chunk(HEADER_BYTES);
    let done = compiler.asm.label();
    let failed = chunk.unreadable(compiler.asm, HEADER_BYTES, done);
    compiler.operand_into(len, rdx)?;
    emit!(compiler.asm; mov(eax, u32::from(max)); cmp(rdx, rax); cmova(rdx, rax));
    address::compute(compiler, from)?;
    for_each_word(compiler, from, failed, |asm| {
        chunk.data().plus_rcx().put(asm, rax)
    })?;
    chunk.close_memory(compiler.asm)?;
    compiler.asm.bind(done);
    Ok(())
}

pub fn emit_digest(compiler: &mut PlanCompiler, from: Address, len: Operand) -> Emitted {
    let chunk = compiler.next_chunk(DIGEST_CHUNK_BYTES);
    let done = compiler.asm.label();
    let failed = compiler.asm.cold(move |asm| abandon_digest(asm, done));
    compiler.operand_into(len, rdx)?;
    address::compute(compiler, from)?;
    emit!(compiler.asm; xor(r8d, r8d); cmp(rdx, MAX_SCAN_BYTES as i32));
    compiler.asm.jump_if(ConditionCode::a, failed);
    for_each_word(compiler, from, failed, hash_word)?;
    compiler.asm.bind(done);
    chunk.digest(compiler.asm)
}

/// Emits a loop over the `rdx` bytes at `rsi`, in which `body` finds each word in `rax` and its
/// offset in `rcx`. The last word is padded with zeros. It leaves in `rcx` the length rounded up to
/// words.
fn for_each_word(
    compiler: &mut PlanCompiler,
    from: Address,
    failed: CodeLabel,
    body: impl FnOnce(&mut Assembler) -> Emitted,
) -> Emitted {
    let loop_test = compiler.asm.label();
    let have_word = compiler.asm.label();
    let partial_word = compiler
        .asm
        .cold(move |asm| read_partial_word(asm, have_word, failed));
    // No bytes at all can be read from any address.
    emit!(compiler.asm; mov(rcx, rdx); test(rdx, rdx));
    compiler.asm.jump_if(ConditionCode::e, loop_test);
    address::check(compiler, from, ReadExtent::LengthInRdx, failed)?;

    let asm = &mut *compiler.asm;
    emit!(asm; xor(ecx, ecx));
    let next_word = asm.label_here();
    emit!(asm; lea(rax, rcx + 8); cmp(rax, rdx));
    asm.jump_if(ConditionCode::a, partial_word);
    read(asm, rsi + rcx, 8, failed)?;
    asm.bind(have_word);
    body(asm)?;
    emit!(asm; add(rcx, 8));
    asm.bind(loop_test);
    emit!(asm; cmp(rcx, rdx));
    asm.jump_if(ConditionCode::b, next_word);
    Ok(())
}

/// Reads the bytes that follow the last whole word into `rax`, from the end backwards, so that `rcx`
/// arrives at that word's offset again.
fn read_partial_word(asm: &mut Assembler, have_word: CodeLabel, failed: CodeLabel) -> Emitted {
    emit!(asm; xor(eax, eax); mov(rcx, rdx));
    let next_byte = asm.label_here();
    emit!(asm; shl(rax, 8); dec(rcx));
    asm.on_fault(failed);
    emit!(asm; mov(al, byte_ptr(rsi + rcx)); test(cl, 7));
    asm.jump_if(ConditionCode::ne, next_byte);
    asm.jump(have_word);
    Ok(())
}

//! Reading a C string, a word at a time.
//!
//! The last word may reach past the NUL into an unreadable page. Its fault is recovered from by
//! reading that word again in single bytes.

use super::address;
use super::chunk::{ChunkStart, DIGEST_CHUNK_BYTES, HEADER_BYTES, abandon_digest, hash_word};
use super::compiler::PlanCompiler;
use super::memory::read;
use crate::arch::PAGE_BYTES;
use crate::attach::engine::rewrite::layout::{HIGH_BITS, LOW_BITS, SCRATCH};
use crate::attach::engine::rewrite::x86_64::asm::{Assembler, CodeLabel, Emitted, emit, gs};
use crate::attach::engine::rewrite::x86_64::guard::{GuardRoutine, ReadExtent};
use crate::vars::capture::ChunkKind;
use crate::vars::plan::{Address, MAX_SCAN_BYTES};
use iced_x86::ConditionCode;
use iced_x86::code_asm::*;

pub fn emit_string(compiler: &mut PlanCompiler, from: Address, max: u16) -> Emitted {
    debug_assert!(max > 0 && max.is_multiple_of(8));
    let chunk = compiler.next_chunk(HEADER_BYTES);
    let done = compiler.asm.label();
    let failed = chunk.unreadable(compiler.asm, HEADER_BYTES, done);
    let guard = compiler.guard;
    let too_long = compiler
        .asm
        .cold(move |asm| close_long_string(asm, guard, chunk, max, done));
    address::compute(compiler, from)?;
    address::check(compiler, from, ReadExtent::Bytes(max), failed)?;

    let asm = &mut *compiler.asm;
    let word_in_chunk = chunk.data().plus_rcx();
    let may_have_nul = asm.label();
    emit!(asm; xor(ecx, ecx); mov(r8, gs(LOW_BITS)); neg(r8));
    let next_word = asm.label_here();
    read_word(asm, failed)?;
    // Only a NUL and the bytes above 0x80 have their high bit set after this subtraction.
    emit!(asm; lea(rdx, rax + r8); test(gs(HIGH_BITS), rdx));
    asm.jump_if(ConditionCode::ne, may_have_nul);
    let has_no_nul = asm.label_here();
    word_in_chunk.put(asm, rax)?;
    emit!(asm; add(ecx, 8); cmp(ecx, u32::from(max)));
    asm.jump_if(ConditionCode::b, next_word);
    asm.jump(too_long);

    asm.bind(may_have_nul);
    find_nul(asm)?;
    asm.jump_if(ConditionCode::e, has_no_nul);
    cut_at_nul(asm)?;
    word_in_chunk.put(asm, rax)?;
    // The chunk's length counts the NUL.
    emit!(asm; lea(edx, rcx + rdx + 1); add(ecx, 8));
    chunk.close_memory(asm)?;
    asm.bind(done);
    Ok(())
}

/// For a string without a NUL in its first `max` bytes, which have been copied: closes their chunk,
/// and adds a digest of the whole string.
fn close_long_string(
    asm: &mut Assembler,
    guard: GuardRoutine,
    chunk: ChunkStart,
    max: u16,
    done: CodeLabel,
) -> Emitted {
    chunk.header(asm, ChunkKind::Memory, max)?;
    emit!(asm; add(r9, HEADER_BYTES + i32::from(max)));
    let digest = ChunkStart {
        opens_slot: false,
        ..chunk
    };
    digest_string(asm, guard, digest)?;
    // The code at `done` has allowed for one header.
    emit!(asm; add(r9, DIGEST_CHUNK_BYTES - HEADER_BYTES));
    asm.jump(done);
    Ok(())
}

/// Writes the `Digest` chunk of the string at `rsi`. Its length is not known beforehand, so it is
/// checked for guarded memory a page's worth at a time.
fn digest_string(asm: &mut Assembler, guard: GuardRoutine, chunk: ChunkStart) -> Emitted {
    let found_nul = asm.label();
    let failed = asm.label();
    let done = asm.label();
    emit!(asm; xor(ecx, ecx); xor(r8d, r8d));
    let next_page = asm.label_here();
    guard.check(asm, ReadExtent::PageFromRcx, failed)?;
    let next_word = asm.label_here();
    read_word(asm, failed)?;
    emit!(asm; mov(rdx, rax); sub(rdx, gs(LOW_BITS)));
    find_nul(asm)?;
    asm.jump_if(ConditionCode::ne, found_nul);
    hash_word(asm)?;
    emit!(asm; add(ecx, 8); test(ecx, PAGE_BYTES as u32 - 1));
    asm.jump_if(ConditionCode::ne, next_word);
    emit!(asm; cmp(ecx, MAX_SCAN_BYTES as u32));
    asm.jump_if(ConditionCode::b, next_page);
    asm.bind(failed);
    abandon_digest(asm, done)?;

    asm.bind(found_nul);
    emit!(asm; mov(gs(SCRATCH), r8));
    cut_at_nul(asm)?;
    emit!(asm; mov(r8, gs(SCRATCH)); add(edx, ecx); test(rax, rax));
    // A last word that starts with the NUL is no part of the string.
    asm.jump_if(ConditionCode::e, done);
    hash_word(asm)?;
    asm.bind(done);
    chunk.digest(asm)
}

/// Reads the string's word at offset `rcx` into `rax`.
fn read_word(asm: &mut Assembler, failed: CodeLabel) -> Emitted {
    let have_word = asm.label();
    let by_bytes = asm.cold(move |asm| read_word_by_bytes(asm, have_word, failed));
    read(asm, rsi + rcx, 8, by_bytes)?;
    asm.bind(have_word);
    Ok(())
}

/// Expects the word less `LOW_BITS` in `rdx`. It sets the zero flag if the word has no NUL, and otherwise leaves the
/// lowest set bit of `rdx` at the top of that byte.
fn find_nul(asm: &mut Assembler) -> Emitted {
    // This is `(word - LOW_BITS) & !word & HIGH_BITS`, without a third register.
    emit!(asm; or(rdx, rax); xor(rdx, rax); and(rdx, gs(HIGH_BITS)));
    Ok(())
}

/// After `find_nul` has found one: clears what follows the NUL in `rax`, and leaves the NUL's index in `rdx`. It
/// uses `r8`.
fn cut_at_nul(asm: &mut Assembler) -> Emitted {
    emit!(asm; lea(r8, rdx - 1); xor(r8, rdx); and(rax, r8); bsf(rdx, rdx); shr(edx, 3));
    Ok(())
}

/// For a word that reaches into unreadable memory, before which the string may still end.
fn read_word_by_bytes(asm: &mut Assembler, have_word: CodeLabel, failed: CodeLabel) -> Emitted {
    // First `rdx` goes forwards to the NUL.
    let loop_test = asm.label();
    emit!(asm; mov(rdx, rcx); xor(eax, eax));
    let search = asm.label_here();
    asm.on_fault(failed);
    emit!(asm; cmp(byte_ptr(rsi + rdx), 0));
    asm.jump_if(ConditionCode::e, loop_test);
    emit!(asm; inc(rdx); test(dl, 7));
    asm.jump_if(ConditionCode::ne, search);
    asm.jump(failed);

    // Then it goes back, and the bytes are shifted into `rax`.
    let previous_byte = asm.label_here();
    emit!(asm; shl(rax, 8); dec(rdx));
    asm.on_fault(failed);
    emit!(asm; mov(al, byte_ptr(rsi + rdx)));
    asm.bind(loop_test);
    emit!(asm; cmp(rdx, rcx));
    asm.jump_if(ConditionCode::a, previous_byte);
    asm.jump(have_word);
    Ok(())
}

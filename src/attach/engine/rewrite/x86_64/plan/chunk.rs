//! Writing the headers of chunks, and digests, as `vars::capture` lays them out.

use super::cell::CellWord;
use crate::attach::engine::rewrite::layout::MULTIPLIER;
use crate::attach::engine::rewrite::x86_64::asm::{Assembler, CodeLabel, Emitted, emit, gs};
use crate::vars::capture::{ChunkKind, DIGEST_INCOMPLETE, DIGEST_ROTATION, Header};
use iced_x86::code_asm::*;

pub const HEADER_BYTES: i32 = 8;
/// The data of a digest is a length and a hash.
const DIGEST_DATA_BYTES: u16 = 16;
pub const DIGEST_CHUNK_BYTES: i32 = HEADER_BYTES + DIGEST_DATA_BYTES as i32;
/// A header's low bits are an address.
const ADDRESS_BITS: u32 = 48;

/// Where a chunk goes.
#[derive(Clone, Copy)]
pub struct ChunkStart {
    pub header: CellWord,
    pub opens_slot: bool,
}

impl ChunkStart {
    /// The first word of the chunk's data.
    pub fn data(self) -> CellWord {
        self.header.plus(HEADER_BYTES)
    }

    /// The bits of a header that lie above the address.
    fn top_of_header(self, kind: ChunkKind, len: u16) -> i32 {
        (Header::new(kind, 0, len, self.opens_slot).0 >> ADDRESS_BITS) as i32
    }

    /// Puts the header of a `Value` chunk, which has no address. It uses `rax`.
    pub fn value_header(self, asm: &mut Assembler, len: u16) -> Emitted {
        let header = Header::new(ChunkKind::Value, 0, len, self.opens_slot);
        emit!(asm; mov(rax, header.0));
        self.header.put(asm, rax)
    }

    /// Puts the header of a chunk about the address in `rsi`. It uses `rax`.
    pub fn header(self, asm: &mut Assembler, kind: ChunkKind, len: u16) -> Emitted {
        shift_address_up(asm)?;
        self.finish_header(asm, kind, len)
    }

    /// Puts the header of a `Memory` chunk whose length is in `rdx`, and moves `r9` by the same
    /// length rounded up to words, which is in `rcx`.
    pub fn close_memory(self, asm: &mut Assembler) -> Emitted {
        shift_address_up(asm)?;
        emit!(asm; or(rax, rdx));
        self.finish_header(asm, ChunkKind::Memory, 0)?;
        emit!(asm; add(r9, rcx));
        Ok(())
    }

    fn finish_header(self, asm: &mut Assembler, kind: ChunkKind, len: u16) -> Emitted {
        emit!(asm; or(rax, self.top_of_header(kind, len)); rol(rax, ADDRESS_BITS));
        self.header.put(asm, rax)
    }

    /// Returns the label of cold code that puts an `Unreadable` chunk here and goes to `done`. It
    /// gives back the rest of the `fixed_bytes` that were set aside.
    pub fn unreadable(self, asm: &mut Assembler, fixed_bytes: i32, done: CodeLabel) -> CodeLabel {
        asm.cold(move |asm| {
            self.header(asm, ChunkKind::Unreadable, 0)?;
            emit!(asm; add(r9, HEADER_BYTES - fixed_bytes));
            asm.jump(done);
            Ok(())
        })
    }

    /// Puts a `Digest` chunk of the length in `rdx` and the hash in `r8`.
    pub fn digest(self, asm: &mut Assembler) -> Emitted {
        self.header(asm, ChunkKind::Digest, DIGEST_DATA_BYTES)?;
        self.data().put(asm, rdx)?;
        self.data().plus(8).put(asm, r8)
    }
}

/// Puts the address bits of `rsi` at the top of `rax`. The rest of a header goes below them, and a rotation then
/// puts both in their places.
fn shift_address_up(asm: &mut Assembler) -> Emitted {
    emit!(asm; imul_3(rax, rsi, 1i32 << (u64::BITS - ADDRESS_BITS)));
    Ok(())
}

/// Adds the word in `rax` to the hash in `r8`.
pub fn hash_word(asm: &mut Assembler) -> Emitted {
    emit!(asm; xor(r8, rax); imul_2(r8, gs(MULTIPLIER)); rol(r8, DIGEST_ROTATION));
    Ok(())
}

/// Sets `rdx` and `r8` to the digest of data whose end was not reached, and goes to `done`.
pub fn abandon_digest(asm: &mut Assembler, done: CodeLabel) -> Emitted {
    emit!(asm; mov(rdx, DIGEST_INCOMPLETE); xor(r8d, r8d));
    asm.jump(done);
    Ok(())
}

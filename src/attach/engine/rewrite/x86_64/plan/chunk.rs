//! Writing the headers of chunks, and digests, as `vars::capture` lays them out.

use crate::attach::engine::rewrite::layout::MULTIPLIER;
use crate::attach::engine::rewrite::x86_64::asm::{Assembler, CodeLabel, Emitted, emit, gs};
use crate::vars::capture::{ChunkKind, DIGEST_INCOMPLETE, DIGEST_ROTATION, Header};
use iced_x86::code_asm::*;

pub const HEADER_BYTES: i32 = 8;
/// The data of a digest is a length and a hash.
const DIGEST_DATA_BYTES: u16 = 16;
pub const DIGEST_CHUNK_BYTES: i32 = HEADER_BYTES + DIGEST_DATA_BYTES as i32;
/// A header's first six bytes are an address. The other two are stored over the top of that.
const ADDRESS_BYTES: i32 = 6;

/// Where a chunk goes.
#[derive(Clone, Copy)]
pub struct ChunkStart {
    /// From `rdi`.
    pub offset: i32,
    pub opens_slot: bool,
}

impl ChunkStart {
    /// The offset of the chunk's data from `rdi`.
    pub fn data(self) -> i32 {
        self.offset + HEADER_BYTES
    }

    /// The two bytes of a header that follow the address.
    fn top_of_header(self, kind: ChunkKind, len: u16) -> u32 {
        (Header::new(kind, 0, len, self.opens_slot).0 >> (8 * ADDRESS_BYTES)) as u32
    }

    /// Writes the header of a `Value` chunk, which has no address. It uses `rax`.
    pub fn value_header(self, asm: &mut Assembler, len: u16) -> Emitted {
        let header = Header::new(ChunkKind::Value, 0, len, self.opens_slot);
        emit!(asm; mov(rax, header.0); mov(qword_ptr(rdi + self.offset), rax));
        Ok(())
    }

    /// Writes the header of a chunk about the address in `rsi`.
    pub fn header(self, asm: &mut Assembler, kind: ChunkKind, len: u16) -> Emitted {
        emit!(asm;
            mov(qword_ptr(rdi + self.offset), rsi);
            mov(word_ptr(rdi + self.offset + ADDRESS_BYTES), self.top_of_header(kind, len));
        );
        Ok(())
    }

    /// Writes the header of a `Memory` chunk whose length is in `rdx`, and moves `rdi` by the same
    /// length rounded up to words, which is in `rcx`.
    pub fn close_memory(self, asm: &mut Assembler) -> Emitted {
        emit!(asm;
            or(edx, self.top_of_header(ChunkKind::Memory, 0));
            mov(qword_ptr(rdi + self.offset), rsi);
            mov(word_ptr(rdi + self.offset + ADDRESS_BYTES), dx);
            add(rdi, rcx);
        );
        Ok(())
    }

    /// Returns the label of cold code that writes an `Unreadable` chunk here and goes to `done`. It
    /// gives back the rest of the `fixed_bytes` that were set aside.
    pub fn unreadable(self, asm: &mut Assembler, fixed_bytes: i32, done: CodeLabel) -> CodeLabel {
        asm.cold(move |asm| {
            self.header(asm, ChunkKind::Unreadable, 0)?;
            emit!(asm; add(rdi, HEADER_BYTES - fixed_bytes));
            asm.jump(done);
            Ok(())
        })
    }

    /// Where the hash of a `Digest` chunk goes.
    pub fn digest_hash(self) -> AsmMemoryOperand {
        qword_ptr(rdi + self.data() + 8)
    }

    /// Writes a `Digest` chunk of the length in `rdx` and the hash in `r8`.
    pub fn digest(self, asm: &mut Assembler) -> Emitted {
        self.header(asm, ChunkKind::Digest, DIGEST_DATA_BYTES)?;
        emit!(asm; mov(qword_ptr(rdi + self.data()), rdx); mov(self.digest_hash(), r8));
        Ok(())
    }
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

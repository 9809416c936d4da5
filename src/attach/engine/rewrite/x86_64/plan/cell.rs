//! Putting a word into a slot's cell, as `trace::shadow` describes it.
//!
//! The usual path is one comparison. Cold code records the change at `rdi`, and only then makes it, so that the
//! supervisor can find all that an abandoned stub has done to the shadow.

use crate::attach::engine::rewrite::layout::{SHADOW_START, WORD_BYTES};
use crate::attach::engine::rewrite::x86_64::asm::{Assembler, Emitted, emit, gs};
use crate::trace::shadow::{CHANGE_BYTES, Cell, change_tag};
use iced_x86::ConditionCode;
use iced_x86::code_asm::*;

/// What is added to a word's offset when the code runs.
#[derive(Clone, Copy, PartialEq)]
enum AddedOffset {
    Nothing,
    R9,
    R9AndRcx,
}

/// A word of a cell.
#[derive(Clone, Copy)]
pub struct CellWord {
    cell: Cell,
    /// In bytes, from the start of the cell.
    offset: i32,
    added: AddedOffset,
}

impl CellWord {
    /// The length of the slot.
    pub fn length(cell: Cell) -> CellWord {
        CellWord {
            cell,
            offset: Cell::LENGTH_WORD as i32 * WORD_BYTES,
            added: AddedOffset::Nothing,
        }
    }

    /// The word that lies `r9` and `lag` bytes into the slot's chunks. A cell that holds one value has no use for `r9`.
    pub fn in_chunks(cell: Cell, lag: i32) -> CellWord {
        let added = if cell.holds_one_value() {
            AddedOffset::Nothing
        } else {
            AddedOffset::R9
        };
        CellWord {
            cell,
            offset: Cell::FIRST_CHUNK_WORD as i32 * WORD_BYTES + lag,
            added,
        }
    }

    pub fn plus(self, bytes: i32) -> CellWord {
        CellWord {
            offset: self.offset + bytes,
            ..self
        }
    }

    pub fn plus_rcx(self) -> CellWord {
        debug_assert!(self.added == AddedOffset::R9);
        CellWord {
            added: AddedOffset::R9AndRcx,
            ..self
        }
    }

    fn in_shadow(self) -> AsmMemoryOperand {
        let offset = SHADOW_START as i32 + self.cell.start as i32 * WORD_BYTES + self.offset;
        match self.added {
            AddedOffset::Nothing => gs(offset),
            AddedOffset::R9 => qword_ptr(r9 + offset).gs(),
            AddedOffset::R9AndRcx => qword_ptr(r9 + rcx + offset).gs(),
        }
    }

    /// Gives the word this value. It changes only the flags and `rdi`.
    pub fn put(self, asm: &mut Assembler, value: AsmRegister64) -> Emitted {
        let done = asm.label();
        let differs = asm.cold(move |asm| {
            emit!(asm;
                mov(qword_ptr(rdi + WORD_BYTES), value);
                mov(dword_ptr(rdi + 4), self.cell.start);
                mov(dword_ptr(rdi), change_tag(self.offset));
            );
            if self.added != AddedOffset::Nothing {
                emit!(asm; add(dword_ptr(rdi), r9d));
            }
            if self.added == AddedOffset::R9AndRcx {
                emit!(asm; add(dword_ptr(rdi), ecx));
            }
            emit!(asm; mov(self.in_shadow(), value); add(rdi, CHANGE_BYTES));
            asm.jump(done);
            Ok(())
        });
        emit!(asm; cmp(self.in_shadow(), value));
        asm.jump_if(ConditionCode::ne, differs);
        asm.bind(done);
        Ok(())
    }
}

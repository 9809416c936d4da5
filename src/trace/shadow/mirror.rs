//! Our copy of one thread's shadow, as it was at the record that is being read.

use super::layout::{Cell, ShadowLayout};
use crate::vars::capture::{ChunkKind, Header};
use std::ops::Range;

/// The word of a cell in which its reader can leave a mark.
const MARK_WORD: usize = 0;

#[derive(Default)]
pub struct Mirror {
    words: Vec<u64>,
}

impl Mirror {
    /// Takes in the cells that have been given out since the last call. In the shadow they start as zeros.
    pub(super) fn grow(&mut self, layout: &ShadowLayout) {
        let known = self.words.len();
        if known == layout.words() {
            return;
        }
        self.words.resize(layout.words(), 0);
        for cell in layout.value_cells_from(known) {
            let start = cell.start as usize;
            self.words[start + Cell::LENGTH_WORD] = 16;
            self.words[start + Cell::FIRST_CHUNK_WORD] =
                Header::new(ChunkKind::Value, 0, 8, true).0;
        }
    }

    pub fn cells(&mut self) -> MirrorCells<'_> {
        MirrorCells(&mut self.words)
    }
}

/// The words of a mirror. A loop that holds this keeps their address in a register.
pub struct MirrorCells<'a>(&'a mut [u64]);

impl MirrorCells<'_> {
    pub fn reborrow(&mut self) -> MirrorCells<'_> {
        MirrorCells(self.0)
    }

    /// Sets a word of the cell that begins at `start`, and takes its mark away. `None` means that there is no
    /// such word.
    #[inline]
    pub fn set(&mut self, start: usize, word: usize, value: u64) -> Option<()> {
        *self.0.get_mut(start + word)? = value;
        self.0[start + MARK_WORD] = 0;
        Some(())
    }

    #[inline(always)]
    fn chunks(&self, cell: Cell) -> Range<usize> {
        let start = cell.start as usize;
        // The length comes from the target.
        let len = (self.0[start + Cell::LENGTH_WORD] / 8).min(cell.capacity.into());
        start + Cell::FIRST_CHUNK_WORD..start + Cell::FIRST_CHUNK_WORD + len as usize
    }

    /// The chunks that are in a cell.
    #[inline(always)]
    pub fn slot(&self, cell: Cell) -> &[u64] {
        &self.0[self.chunks(cell)]
    }

    /// Changing the chunks through this leaves the cell's mark.
    #[inline(always)]
    pub fn slot_mut(&mut self, cell: Cell) -> &mut [u64] {
        let chunks = self.chunks(cell);
        &mut self.0[chunks]
    }

    /// What was last given to `set_mark`, or 0 if a word of the cell has been `set` since.
    #[inline(always)]
    pub fn mark(&self, cell: Cell) -> u64 {
        self.0[cell.start as usize + MARK_WORD]
    }

    #[inline(always)]
    pub fn set_mark(&mut self, cell: Cell, mark: u64) {
        self.0[cell.start as usize + MARK_WORD] = mark;
    }
}

//! Our copy of one thread's shadow, as it was at the record that is being read.

use super::layout::{Cell, SHADOW_BYTES, ShadowLayout};
use crate::vars::capture::{ChunkKind, Header};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

/// The word of a cell in which its reader can leave a mark.
const MARK_WORD: usize = 0;

/// The new value of a word of the cell that begins at `start`.
pub struct CellChange {
    pub(super) start: usize,
    pub(super) word: usize,
    pub(super) value: u64,
}

pub struct Mirror {
    /// Empty until a stub has a cell. Only the pages that are used take memory.
    words: Vec<u64>,
    /// How many of the cells that hold one value have been given their length and header.
    value_cells: usize,
    identity: u64,
    /// Some changes were never applied, so it is wrong from now on.
    pub is_lost: bool,
}

impl Default for Mirror {
    fn default() -> Mirror {
        static MIRRORS: AtomicU64 = AtomicU64::new(0);
        Mirror {
            words: Vec::new(),
            value_cells: 0,
            identity: MIRRORS.fetch_add(1, Ordering::Relaxed),
            is_lost: false,
        }
    }
}

impl Mirror {
    /// Takes in the cells that have been given out since the last call. In the shadow they start as zeros.
    pub(super) fn grow(&mut self, layout: &ShadowLayout) {
        if self.words.is_empty() && layout.has_cells() {
            self.words = vec![0; SHADOW_BYTES / 8];
        }
        for cell in &layout.value_cells()[self.value_cells..] {
            let start = cell.start as usize;
            self.words[start + Cell::LENGTH_WORD] = 16;
            self.words[start + Cell::FIRST_CHUNK_WORD] =
                Header::new(ChunkKind::Value, 0, 8, true).0;
            self.value_cells += 1;
        }
    }

    /// Unlike that of any other mirror.
    pub fn identity(&self) -> u64 {
        self.identity
    }

    /// Applies changes that belong to no hit.
    pub fn mend(&mut self, changes: &[CellChange], layout: &ShadowLayout) {
        self.grow(layout);
        for &CellChange { start, word, value } in changes {
            if self.words[start + word] != value {
                self.cells().set(start, word, value);
            }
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

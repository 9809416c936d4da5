//! A hit's slots, as their differences from the last slots with the same keys.
//!
//! First comes a bit for each slot, eight to a byte. Each byte is followed by those of its slots that have changed.

use super::bytes::ByteWriter;
use crate::trace::shadow::Cell;
use crate::vars::capture::{self, Header};
use crate::vars::plan::MAX_CAPTURE_BYTES;

pub const MAX_CAPTURE_WORDS: usize = MAX_CAPTURE_BYTES / 8;

/// The last slot that was written with some key.
#[derive(Default)]
pub struct PreviousSlot {
    block: u64,
    words: Vec<u64>,
    /// A bit for each word that is a chunk's header; 0 if there are more words than bits.
    headers: u64,
    /// If it was written from a mirror, its cell there. `block` is then 0.
    cell: Option<Cell>,
}

impl PreviousSlot {
    /// If the first slot of `capture` has the same chunks as this one, and this one was written to
    /// `block`: a bit for each word that differs. That is nearly always so, and finding it out this
    /// way spares a walk from header to header.
    #[inline(always)]
    fn same_chunks(&self, block: u64, capture: &[u64]) -> Option<u64> {
        let (slot, after) = capture.split_at_checked(self.words.len())?;
        let ends_there = match after.first() {
            Some(&next) => Header(next).opens_slot() && !slot.is_empty(),
            None => true,
        };
        if self.block != block || !ends_there {
            return None;
        }
        self.compare(slot)
    }

    /// A bit for each word of `slot` that differs, if it has the same chunks as this one.
    #[inline(always)]
    fn compare(&self, slot: &[u64]) -> Option<u64> {
        let differing = match (slot, &self.words[..]) {
            ([a, b], [c, d]) => u64::from(a != c) | u64::from(b != d) << 1,
            (new, old) if new == old => return Some(0),
            _ if self.headers == 0 => return None,
            (new, old) => new
                .iter()
                .zip(old)
                .rev()
                .fold(0, |bits, (new, old)| 2 * bits + u64::from(new != old)),
        };
        if differing & self.headers != 0 {
            return None;
        }
        Some(differing)
    }

    /// Writes a slot, whatever its chunks. Returns how many bytes that took.
    #[inline(never)]
    fn replace(&mut self, block: u64, slot: &[u64], bytes: &mut [u8]) -> usize {
        let fresh = std::mem::replace(&mut self.block, block) != block;
        let mut out = ByteWriter { bytes, len: 0 };
        out.slot((!fresh).then_some(&self.words), slot);
        self.words.clear();
        self.words.extend_from_slice(slot);
        self.find_headers();
        out.len
    }

    fn find_headers(&mut self) {
        self.headers = 0;
        if self.words.len() <= u64::BITS as usize {
            for chunk in capture::chunks(&self.words) {
                self.headers |= 1 << chunk.index;
            }
        }
    }
}

/// The last slot of every key.
#[derive(Default)]
pub struct PreviousSlots {
    pub by_key: Vec<PreviousSlot>,
    /// Counts the times that all marks in mirrors have become void. `mirrored` has the rules.
    pub era: u64,
    /// Holds a cell's slot as it was before its changes.
    pub scratch: Vec<u64>,
}

impl PreviousSlots {
    /// Notes that the key's last slot is in this cell of a mirror, and returns the cell that had it before.
    pub fn move_to_mirror(&mut self, key: u32, cell: Cell) -> Option<Cell> {
        let previous = &mut self.by_key[key as usize];
        previous.block = 0;
        previous.cell.replace(cell)
    }

    /// Writes the slots of a whole capture to `block`. Returns the words in those that have changed.
    #[inline(always)]
    pub fn write_capture(
        &mut self,
        out: &mut ByteWriter,
        keys: &[u32],
        block: u64,
        capture: &[u64],
    ) -> usize {
        let mut rest = &capture[..capture.len().min(MAX_CAPTURE_WORDS)];
        let (mut words, mut mask_at) = (0, 0);
        for (position, &key) in keys.iter().enumerate() {
            if position % 8 == 0 {
                mask_at = out.len;
                out.byte(0);
            }
            let previous = &mut self.by_key[key as usize];
            match previous.same_chunks(block, rest) {
                Some(0) => {
                    rest = &rest[previous.words.len()..];
                    continue;
                }
                Some(differing) => {
                    let slot = &rest[..previous.words.len()];
                    out.patch(&mut previous.words, slot, differing);
                }
                None => {
                    let slot = capture::slots(rest).next().unwrap_or_default();
                    out.len += previous.replace(block, slot, &mut out.bytes[out.len..]);
                    if previous.cell.take().is_some() {
                        self.era += 1;
                    }
                }
            }
            rest = &rest[previous.words.len()..];
            words += previous.words.len();
            out.bytes[mask_at] |= 1 << (position % 8);
        }
        words
    }
}

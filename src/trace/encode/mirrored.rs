//! A hit's slots, from a stub's changes. The bytes have the form that `slots` describes.
//!
//! Mostly the last slot that was written with a key is still in its cell of the mirror. Each change is then one
//! edit, and a slot without changes needs no look at its words. A cell says that it has its key's last slot by a
//! *mark*, which is made of that key and the current *era*. The mark goes when the key is written from another cell,
//! and when anything else changes the cell. A new era voids all marks. One begins with each turn to another block or mirror, and
//! when a whole capture is written with a key that a cell had.

use super::bytes::{ByteWriter, EDITS_END};
use super::slots::PreviousSlots;
use crate::trace::shadow::{Cell, MirrorCells, next_change, next_changed_cell};

/// A slot of a site that has a stub.
#[derive(Clone, Copy)]
pub struct MirroredSlot {
    /// The number of its key.
    key: u32,
    cell: Cell,
    /// Its bit in the byte that says which slots have changed.
    bit: u8,
}

impl MirroredSlot {
    /// `position` counts the slots of its site.
    pub fn new(position: usize, key: u32, cell: Cell) -> MirroredSlot {
        let bit = 1 << (position % 8);
        MirroredSlot { key, cell, bit }
    }
}

/// Writes slots from one mirror to one block.
pub struct MirrorReader<'a> {
    mirror: MirrorCells<'a>,
    previous: &'a mut PreviousSlots,
    /// The mark of the key 0.
    first_mark: u64,
    /// How many words the slots have that were written as changed.
    pub changed_words: usize,
}

impl<'a> MirrorReader<'a> {
    pub fn new(mirror: MirrorCells<'a>, previous: &'a mut PreviousSlots) -> MirrorReader<'a> {
        MirrorReader {
            mirror,
            first_mark: previous.era << u32::BITS,
            previous,
            changed_words: 0,
        }
    }

    /// Writes a hit's slots, and takes their changes off `words`.
    #[inline(always)]
    pub fn write_slots(
        &mut self,
        out: &mut ByteWriter,
        slots: &[MirroredSlot],
        words: &mut &[u64],
    ) {
        let mut mask_at = 0;
        let mut changing = next_changed_cell(words);
        for slot in slots {
            if slot.bit == 1 {
                mask_at = out.len;
                out.byte(0);
            }
            let mark = self.first_mark + u64::from(slot.key);
            let is_marked = self.mirror.mark(slot.cell) == mark;
            if is_marked && changing != slot.cell.start {
                continue;
            }
            if is_marked && self.write_edits(out, slot.cell, words) {
                out.bytes[mask_at] |= slot.bit;
            } else {
                let bytes = &mut out.bytes[out.len..];
                let written = write_whole(
                    bytes,
                    self.mirror.reborrow(),
                    self.previous,
                    slot,
                    mark,
                    words,
                );
                *words = &words[written.words_read..];
                if written.bytes > 0 {
                    out.len += written.bytes;
                    out.bytes[mask_at] |= slot.bit;
                    self.changed_words += self.mirror.slot(slot.cell).len();
                }
            }
            changing = next_changed_cell(words);
        }
    }

    /// Writes each of the cell's changes as an edit. If they alter its length, or are not in rising order, it does
    /// nothing and returns false.
    #[inline(always)]
    fn write_edits(&mut self, out: &mut ByteWriter, cell: Cell, words: &mut &[u64]) -> bool {
        let slot = self.mirror.slot_mut(cell);
        let mut ahead = *words;
        let Some((first, value)) = next_change(&mut ahead, cell) else {
            return false;
        };
        let mut at = first.wrapping_sub(Cell::FIRST_CHUNK_WORD);
        let mut rest = ahead;
        let mut last = at;
        while let Some((word, _)) = next_change(&mut ahead, cell) {
            let later = word.wrapping_sub(Cell::FIRST_CHUNK_WORD);
            if later <= last || later >= slot.len() {
                return false;
            }
            last = later;
        }
        let len = slot.len();
        let Some(word) = slot.get_mut(at) else {
            return false;
        };

        out.varint((len as u64) << 1);
        out.edit(at, std::mem::replace(word, value), value);
        while at < last
            && let Some((word, value)) = next_change(&mut rest, cell)
        {
            let later = word.wrapping_sub(Cell::FIRST_CHUNK_WORD);
            // The target may have written to its buffer since the loop above.
            let Some(word) = slot.get_mut(later).filter(|_| later > at) else {
                break;
            };
            out.edit(later - at - 1, std::mem::replace(word, value), value);
            at = later;
        }
        out.byte(EDITS_END);
        *words = ahead;
        self.changed_words += len;
        true
    }
}

struct WrittenSlot {
    /// 0 if nothing differs.
    bytes: usize,
    words_read: usize,
}

/// Applies the cell's changes at the start of `words`, and compares the whole slot with its key's last.
#[inline(never)]
fn write_whole(
    bytes: &mut [u8],
    mut mirror: MirrorCells,
    previous: &mut PreviousSlots,
    slot: &MirroredSlot,
    mark: u64,
    words: &[u64],
) -> WrittenSlot {
    let last_cell = previous
        .move_to_mirror(slot.key, slot.cell)
        .filter(|&cell| mirror.mark(cell) == mark);
    if last_cell == Some(slot.cell) {
        previous.scratch.clear();
        previous.scratch.extend_from_slice(mirror.slot(slot.cell));
    }
    let mut rest = words;
    while let Some((word, value)) = next_change(&mut rest, slot.cell) {
        mirror.set(slot.cell.start as usize, word, value);
    }
    if let Some(cell) = last_cell {
        mirror.set_mark(cell, 0);
    }
    mirror.set_mark(slot.cell, mark);

    let before = match last_cell {
        Some(cell) if cell == slot.cell => Some(&previous.scratch[..]),
        Some(cell) => Some(mirror.slot(cell)),
        None => None,
    };
    let mut out = ByteWriter { bytes, len: 0 };
    let differs = out.slot(before, mirror.slot(slot.cell));
    WrittenSlot {
        bytes: if differs { out.len } else { 0 },
        words_read: words.len() - rest.len(),
    }
}

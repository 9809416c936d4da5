//! Turns the bytes of a block of events into arrays, in which a stream can start anywhere.
//!
//! This is the inverse of `encode`. The bytes come from a file, so every length and index in them
//! is checked, and a block with any damage is refused whole.

use super::damage::Damage;
use super::encode::{
    BLOCK_BYTES, BLOCK_WORDS, EDIT_SPAN, EDITS_END, EDITS_SKIP, FACT, FAR, MAX_CAPTURE_WORDS, MOVE,
    NEAR_BACK, NEAR_LIMIT, NOTE, STAMP,
};
use super::note::Note;
use super::raw::SiteId;
use super::unknown::{self, PassedOver};
use crate::arch::prefetch_after;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// Twice the most that a writer puts in a block.
pub const MAX_EVENT_BYTES: usize = 1 << 20;
/// An unchanged word takes no room in the file, so a small block could ask for any amount of
/// memory.
const MAX_WORDS: usize = 4 * BLOCK_WORDS;
/// An unchanged slot takes one bit, and a writer's largest block has twice `BLOCK_BYTES`.
const MAX_SLOTS: usize = 8 * 2 * BLOCK_BYTES;

/// One record of a block.
#[derive(Clone, Copy)]
pub enum BlockRecord {
    Hit {
        site: SiteId,
        frame: u32,
    },
    /// An index into `DecodedBlock::others`.
    Other(usize),
}

/// A `BlockRecord` in one word, since a block has up to a million.
#[derive(Clone, Copy)]
struct PackedRecord {
    site: u32,
    frame_or_index: u32,
}

impl PackedRecord {
    const NO_SITE: u32 = u32::MAX;
}

/// A record that is not a hit.
pub enum OtherRecord {
    Stamp { nanos: u64 },
    Note(Box<Note>),
    Fact,
}

/// A range of `DecodedBlock::words`. A slot that has not changed shares the range of the last one.
#[derive(Clone, Copy, Default)]
pub struct SlotRef {
    start: u32,
    len: u16,
    pub changed: bool,
}

impl SlotRef {
    #[inline]
    pub fn range(self) -> Range<usize> {
        self.start as usize..self.start as usize + usize::from(self.len)
    }
}

#[derive(Default)]
pub struct DecodedBlock {
    records: Vec<PackedRecord>,
    /// Those of the first hit, then those of the second, and so on.
    pub slots: Vec<SlotRef>,
    pub words: Vec<u64>,
    pub others: Vec<OtherRecord>,
}

/// The slot keys of each site, numbered from 0 so that they can index a table.
#[derive(Default)]
pub struct SlotKeys {
    numbers: FxHashMap<u64, u32>,
    by_site: Vec<Box<[u32]>>,
}

impl SlotKeys {
    pub fn add_site(&mut self, keys: &[u64]) {
        let mut numbers = Vec::with_capacity(keys.len());
        for &key in keys {
            let next = self.numbers.len() as u32;
            numbers.push(*self.numbers.entry(key).or_insert(next));
        }
        self.by_site.push(numbers.into());
    }
}

/// `nanos` is the task's time at the start of the block.
pub fn decode(
    bytes: &[u8],
    mut nanos: u64,
    keys: &SlotKeys,
    passed_over: &PassedOver,
) -> Result<DecodedBlock, Damage> {
    let mut input = ByteCursor(bytes);
    let mut block = DecodedBlock {
        records: Vec::with_capacity(bytes.len()),
        ..DecodedBlock::default()
    };
    if !keys.numbers.is_empty() {
        // About what real blocks come to. Growing to it would copy megabytes.
        block.slots.reserve(bytes.len());
        block.words.reserve(2 * bytes.len());
    }
    let mut previous_slots = vec![SlotRef::default(); keys.numbers.len()];
    let (mut site, mut frame) = (0u32, 0u32);
    while let Ok(tag) = input.byte() {
        match tag {
            ..NEAR_LIMIT => site = site.wrapping_add(u32::from(tag)).wrapping_sub(NEAR_BACK),
            MOVE => {
                let [a, b, c, low, high] = input.array()?;
                site = u32::from_le_bytes([a, b, c, 0]);
                frame = frame.wrapping_add_signed(i16::from_le_bytes([low, high]).into());
            }
            FAR => {
                site = u32::from_le_bytes(input.array()?);
                frame = u32::from_le_bytes(input.array()?);
            }
            _ => {
                block.records.push(PackedRecord {
                    site: PackedRecord::NO_SITE,
                    frame_or_index: block.others.len() as u32,
                });
                let other = read_other(tag, &mut input, &mut nanos, passed_over)?;
                block.others.push(other);
                continue;
            }
        }
        block.records.push(PackedRecord {
            site,
            frame_or_index: frame,
        });
        let Some(site_keys) = keys.by_site.get(site as usize) else {
            return Err(Damage::UndefinedSite(site));
        };
        if !site_keys.is_empty() {
            block.read_capture(&mut input, site_keys, &mut previous_slots)?;
        }
    }
    Ok(block)
}

fn read_other(
    tag: u8,
    input: &mut ByteCursor,
    nanos: &mut u64,
    passed_over: &PassedOver,
) -> Result<OtherRecord, Damage> {
    match tag {
        STAMP => {
            let elapsed = input.varint()?;
            *nanos = nanos.checked_add(elapsed).ok_or(Damage::TimeOverflow)?;
            Ok(OtherRecord::Stamp { nanos: *nanos })
        }
        NOTE => {
            let len = input.varint()?;
            let note = unknown::read_note(input.take(len as usize)?, passed_over);
            Ok(OtherRecord::Note(Box::new(note)))
        }
        FACT => Ok(OtherRecord::Fact),
        _ => Err(Damage::UnknownRecord(tag)),
    }
}

impl DecodedBlock {
    /// `None` past the last record.
    #[inline]
    pub fn record(&self, index: usize) -> Option<BlockRecord> {
        let packed = self.records.get(index)?;
        if packed.site == PackedRecord::NO_SITE {
            return Some(BlockRecord::Other(packed.frame_or_index as usize));
        }
        Some(BlockRecord::Hit {
            site: SiteId(packed.site),
            frame: packed.frame_or_index,
        })
    }

    /// For a reader that has come to this record and this slot.
    #[inline(always)]
    pub fn prefetch_after(&self, record: usize, slot: usize) {
        prefetch_after(&self.records, record);
        prefetch_after(&self.slots, slot);
    }

    /// Roughly the memory that it takes.
    pub fn bytes(&self) -> usize {
        8 * (self.records.len() + self.slots.len() + self.words.len()) + 64 * self.others.len()
    }

    /// Reads the slots of one hit. `previous` has the last slot with each key.
    #[inline]
    fn read_capture(
        &mut self,
        input: &mut ByteCursor,
        keys: &[u32],
        previous: &mut [SlotRef],
    ) -> Result<(), Damage> {
        for group in keys.chunks(8) {
            let changed_bits = input.byte()?;
            for (bit, &key) in group.iter().enumerate() {
                let previous = &mut previous[key as usize];
                let changed = (changed_bits >> bit) & 1 == 1;
                if changed {
                    *previous = self.read_slot(input, *previous)?;
                }
                self.slots.push(SlotRef {
                    changed,
                    ..*previous
                });
            }
        }
        if self.slots.len() > MAX_SLOTS {
            return Err(Damage::OversizedCapture);
        }
        Ok(())
    }

    /// Appends a copy of the previous slot to `words`, and applies the edits to it.
    #[inline]
    fn read_slot(&mut self, input: &mut ByteCursor, previous: SlotRef) -> Result<SlotRef, Damage> {
        let head = input.varint()?;
        let len = (head >> 1) as usize;
        let starts_from_zeros = head & 1 == 1;
        let start = self.words.len();
        if len > MAX_CAPTURE_WORDS || start + len > MAX_WORDS {
            return Err(Damage::OversizedCapture);
        }
        if !starts_from_zeros {
            let range = previous.range();
            if range.len() == 2 {
                // A number in a register, which is not worth a call to `memcpy`.
                let words = [self.words[range.start], self.words[range.start + 1]];
                self.words.extend(words);
            } else {
                self.words.extend_from_within(range);
            }
        }
        if self.words.len() != start + len {
            self.words.resize(start + len, 0);
        }
        let mut at = start;
        loop {
            match input.byte()? {
                EDITS_END => break,
                EDITS_SKIP => at += EDIT_SPAN,
                edit => {
                    at += usize::from(edit >> 3);
                    let zigzag = input.number(usize::from(edit & 7) + 1)?;
                    let word = self.words.get_mut(at).ok_or(Damage::EditOutsideSlot)?;
                    *word = word.wrapping_add((zigzag >> 1) ^ (zigzag & 1).wrapping_neg());
                    at += 1;
                }
            }
        }
        Ok(SlotRef {
            start: start as u32,
            len: len as u16,
            changed: true,
        })
    }
}

/// The bytes of a block that have not been read yet.
struct ByteCursor<'a>(&'a [u8]);

impl<'a> ByteCursor<'a> {
    #[inline]
    fn byte(&mut self) -> Result<u8, Damage> {
        let byte = self.0.split_off_first();
        byte.copied().ok_or(Damage::TruncatedRecord)
    }

    #[inline]
    fn take(&mut self, len: usize) -> Result<&'a [u8], Damage> {
        self.0.split_off(..len).ok_or(Damage::TruncatedRecord)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], Damage> {
        let (array, rest) = self.0.split_first_chunk().ok_or(Damage::TruncatedRecord)?;
        self.0 = rest;
        Ok(*array)
    }

    /// A little-endian number of 1 to 8 bytes.
    #[inline]
    fn number(&mut self, len: usize) -> Result<u64, Damage> {
        // Loading a whole word and masking it is faster than copying a varying number of bytes.
        if let Some(&word) = self.0.first_chunk() {
            self.take(len)?;
            return Ok(u64::from_le_bytes(word) & (u64::MAX >> (64 - 8 * len)));
        }
        let mut word = [0; 8];
        word[..len].copy_from_slice(self.take(len)?);
        Ok(u64::from_le_bytes(word))
    }

    /// An unsigned LEB128 number.
    #[inline]
    fn varint(&mut self) -> Result<u64, Damage> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(Damage::OversizedNumber)
    }
}

//! The bytes of a block of events, as arrays that a stream can start anywhere in.

use super::encode::*;
use super::note::Note;
use super::raw::SiteId;
use rustc_hash::FxHashMap;

/// Twice the most that a writer puts in a block.
pub const MAX_EVENT_BYTES: usize = 1 << 20;
const MAX_WORDS: usize = 4 * BLOCK_WORDS;
const MAX_SLOTS: usize = 8 * 2 * BLOCK_BYTES;

/// One record, in a word.
#[derive(Clone, Copy)]
pub struct Op {
    site: u32,
    /// In other records than hits, the index into `Decoded::others`.
    frame: u32,
}

pub enum Other {
    Stamp { nanos: u64 },
    Note(Box<Note>),
    Fact,
}

impl Op {
    const NO_SITE: u32 = u32::MAX;

    /// The site and the frame of a hit, or else the index of the record among the others.
    #[inline]
    pub fn hit(self) -> Result<(SiteId, u32), usize> {
        if self.site == Op::NO_SITE {
            Err(self.frame as usize)
        } else {
            Ok((SiteId(self.site), self.frame))
        }
    }
}

/// A range of `Decoded::words`, which unchanged slots share.
#[derive(Clone, Copy, Default)]
pub struct SlotRef {
    start: u32,
    len: u16,
    pub changed: bool,
}

impl SlotRef {
    #[inline]
    pub fn range(self) -> std::ops::Range<usize> {
        self.start as usize..self.start as usize + usize::from(self.len)
    }
}

#[derive(Default)]
pub struct Decoded {
    pub ops: Vec<Op>,
    /// Those of each hit in turn.
    pub slots: Vec<SlotRef>,
    pub words: Vec<u64>,
    pub others: Vec<Other>,
}

/// The slot keys of each site, numbered from 0 so that they can index a table.
#[derive(Default)]
pub struct Keys {
    numbers: FxHashMap<u64, u32>,
    by_site: Vec<Box<[u32]>>,
}

impl Keys {
    pub fn add_site(&mut self, keys: &[u64]) {
        let numbers = keys.iter().map(|&key| {
            let next = self.numbers.len() as u32;
            *self.numbers.entry(key).or_insert(next)
        });
        self.by_site.push(numbers.collect());
    }
}

/// `None` if the bytes are not a block of this trace.
pub fn decode(bytes: &[u8], mut nanos: u64, keys: &Keys) -> Option<Decoded> {
    let mut input = Input(bytes);
    let mut decoded = Decoded {
        ops: Vec::with_capacity(bytes.len()),
        ..Decoded::default()
    };
    if !keys.numbers.is_empty() {
        // About what real blocks come to. Growing to it would copy megabytes.
        decoded.slots.reserve(bytes.len());
        decoded.words.reserve(2 * bytes.len());
    }
    let mut previous = vec![SlotRef::default(); keys.numbers.len()];
    let (mut site, mut frame) = (0u32, 0u32);
    while let Some(tag) = input.byte() {
        match tag {
            ..NEAR_LIMIT => site = site.wrapping_add(u32::from(tag)).wrapping_sub(NEAR_BACK),
            MOVE => {
                let [a, b, c, low, high] = input.array()?;
                site = u32::from_le_bytes([a, b, c, 0]);
                frame = frame.wrapping_add_signed(i16::from_le_bytes([low, high]).into());
            }
            FAR => {
                (site, frame) = (
                    u32::from_le_bytes(input.array()?),
                    u32::from_le_bytes(input.array()?),
                )
            }
            _ => {
                decoded.ops.push(Op {
                    site: Op::NO_SITE,
                    frame: decoded.others.len() as u32,
                });
                decoded.others.push(other(tag, &mut input, &mut nanos)?);
                continue;
            }
        }
        decoded.ops.push(Op { site, frame });
        let slots = keys.by_site.get(site as usize)?;
        if !slots.is_empty() {
            decoded.capture(&mut input, slots, &mut previous)?;
        }
    }
    Some(decoded)
}

fn other(tag: u8, input: &mut Input, nanos: &mut u64) -> Option<Other> {
    match tag {
        STAMP => {
            *nanos = nanos.checked_add(input.varint()?)?;
            Some(Other::Stamp { nanos: *nanos })
        }
        NOTE => {
            let len = input.varint()?;
            let unknown = |_| Note::Gap {
                lost: 0,
                reason: "a note that this release cannot read".into(),
            };
            Some(Other::Note(Box::new(
                serde_json::from_slice(input.take(len as usize)?).unwrap_or_else(unknown),
            )))
        }
        FACT => Some(Other::Fact),
        _ => None,
    }
}

impl Decoded {
    /// Roughly the memory that it takes.
    pub fn bytes(&self) -> usize {
        8 * (self.ops.len() + self.slots.len() + self.words.len()) + 64 * self.others.len()
    }

    #[inline]
    fn capture(&mut self, input: &mut Input, keys: &[u32], previous: &mut [SlotRef]) -> Option<()> {
        for group in keys.chunks(8) {
            let mask = input.byte()?;
            for (bit, &key) in group.iter().enumerate() {
                let previous = &mut previous[key as usize];
                let changed = mask >> bit & 1 == 1;
                if changed {
                    *previous = self.slot(input, *previous)?;
                }
                self.slots.push(SlotRef {
                    changed,
                    ..*previous
                });
            }
        }
        (self.slots.len() <= MAX_SLOTS).then_some(())
    }

    #[inline]
    fn slot(&mut self, input: &mut Input, previous: SlotRef) -> Option<SlotRef> {
        let head = input.varint()?;
        let (len, fresh, start) = ((head >> 1) as usize, head & 1 == 1, self.words.len());
        if len > MAX_CAPTURE_WORDS || start + len > MAX_WORDS {
            return None;
        }
        match previous.range() {
            _ if fresh => {}
            // A number in a register, which is not worth a call to `memcpy`.
            range if range.len() == 2 => self
                .words
                .extend([self.words[range.start], self.words[range.start + 1]]),
            range => self.words.extend_from_within(range),
        }
        if self.words.len() != start + len {
            self.words.resize(start + len, 0);
        }
        let mut at = start;
        loop {
            match input.byte()? {
                EDITS_END => {
                    return Some(SlotRef {
                        start: start as u32,
                        len: len as u16,
                        changed: true,
                    });
                }
                EDITS_SKIP => at += EDIT_SPAN,
                edit => {
                    at += usize::from(edit >> 3);
                    let zigzag = input.number(usize::from(edit & 7) + 1)?;
                    let word = self.words.get_mut(at)?;
                    *word = word.wrapping_add(zigzag >> 1 ^ (zigzag & 1).wrapping_neg());
                    at += 1;
                }
            }
        }
    }
}

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    #[inline]
    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    #[inline]
    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    #[inline]
    fn number(&mut self, len: usize) -> Option<u64> {
        let whole = self
            .0
            .first_chunk()
            .map(|&word| u64::from_le_bytes(word) & u64::MAX >> (64 - 8 * len));
        let bytes = self.take(len)?;
        Some(whole.unwrap_or_else(|| {
            bytes
                .iter()
                .rev()
                .fold(0, |number, &byte| number << 8 | u64::from(byte))
        }))
    }

    #[inline]
    fn varint(&mut self) -> Option<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    }
}

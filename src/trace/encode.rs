//! Hits and stamps as the bytes of a block of events. `decode` is the inverse.
//!
//! This runs once a hit while the target fills its next buffer, so it does little: a site is a step
//! from the one before, and a slot is the words that differ from the last slot with its key.
//! Repeated paths are left to zstd, on another thread.
//!
//! The previous slots are one table for all tasks, so that memory does not grow with their number.
//! Each entry names the block that it was last written to, and in any other block the slot is
//! written afresh.

use super::raw::{Batch, Record, SiteId};
use super::site::Site;
use super::tally::{EventTally, TalliedSites};
use crate::vars::capture;
use crate::vars::capture::Header;
use crate::vars::plan::MAX_CAPTURE_BYTES;
use rustc_hash::FxHashMap;

/// A byte below this is a hit in the same frame, at the site that many steps on, less `NEAR_BACK`.
pub const NEAR_LIMIT: u8 = 0xf0;
pub const NEAR_BACK: u32 = 0x78;
/// A hit: the site in 3 bytes, and the change of frame in 2, signed.
pub const MOVE: u8 = 0xf0;
/// A hit: the site and the frame in 4 bytes each.
pub const FAR: u8 = 0xf1;
/// The nanoseconds that have passed, as a varint.
pub const STAMP: u8 = 0xf2;
/// A varint, and that many bytes of JSON.
pub const NOTE: u8 = 0xf3;
/// The place of the task's next `Fact`.
pub const FACT: u8 = 0xf4;

/// An edit's first byte has the words to pass over in its top five bits, up to this many less one.
pub const EDIT_SPAN: usize = 31;
pub const EDITS_END: u8 = 0xf8;
/// Passes over `EDIT_SPAN` words.
pub const EDITS_SKIP: u8 = 0xf9;

pub const MAX_CAPTURE_WORDS: usize = MAX_CAPTURE_BYTES / 8;
/// A block is closed once it has this many bytes, or its changed slots this many words.
pub const BLOCK_BYTES: usize = 256 << 10;
pub const BLOCK_WORDS: usize = 512 << 10;
/// Nine bytes for each word, and five for each slot.
const MAX_HIT_BYTES: usize = 16 * MAX_CAPTURE_WORDS;

/// An entry of `Encoder::routes` is a site's number with these flags, or `UNDEFINED`, which has
/// both.
const HAS_SLOTS: u32 = 1 << 31;
const DIVERTED: u32 = 1 << 30;
const UNDEFINED: u32 = u32::MAX;

/// A hit as an engine gave it.
#[derive(Clone, Copy)]
pub struct RawHit<'a> {
    pub site: SiteId,
    pub frame: u32,
    pub capture: &'a [u64],
}

/// A block of events that is being written.
#[derive(Default)]
pub struct BlockDraft {
    /// Unlike that of any other block, and not 0.
    pub identity: u64,
    pub bytes: Vec<u8>,
    pub hits: u64,
    pub nanos: u64,
    pub words: usize,
    last: LastHit,
}

/// Each hit is written as its difference from this one.
#[derive(Clone, Copy, Default)]
struct LastHit {
    site: u32,
    frame: u32,
}

impl BlockDraft {
    pub fn new(identity: u64, nanos: u64) -> BlockDraft {
        BlockDraft {
            identity,
            nanos,
            ..BlockDraft::default()
        }
    }

    pub fn is_full(&self, limit: usize) -> bool {
        self.bytes.len() >= limit || self.words >= BLOCK_WORDS
    }

    /// Time never runs backwards within a task.
    pub fn stamp(&mut self, nanos: u64) {
        if nanos > self.nanos {
            self.tagged(STAMP, nanos - self.nanos);
            self.nanos = nanos;
        }
    }

    /// Writes a tag and a varint.
    pub fn tagged(&mut self, tag: u8, number: u64) {
        let mut bytes = [0; 11];
        let mut out = ByteWriter {
            bytes: &mut bytes,
            len: 0,
        };
        out.byte(tag);
        out.varint(number);
        let len = out.len;
        self.bytes.extend_from_slice(&bytes[..len]);
    }
}

/// The last slot that was written with some key.
#[derive(Default)]
struct PreviousSlot {
    block: u64,
    words: Vec<u64>,
    /// A bit for each word that is a chunk's header; 0 if there are more words than bits.
    headers: u64,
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

    fn find_headers(&mut self) {
        self.headers = 0;
        if self.words.len() <= u64::BITS as usize {
            for chunk in capture::chunks(&self.words) {
                self.headers |= 1 << chunk.index;
            }
        }
    }
}

pub struct Encoder {
    /// By the engine's site id.
    routes: Vec<u32>,
    /// By site number: the index into `previous` of each slot.
    slots: Vec<Box<[u32]>>,
    keys: FxHashMap<u64, u32>,
    previous: Vec<PreviousSlot>,
    scratch: Box<[u8]>,
    pub tallied: TalliedSites,
    /// Whether hits are told to the tally, which only checkpoints need.
    pub is_tallying: bool,
}

impl Encoder {
    pub fn new() -> Encoder {
        let scratch = vec![0; BLOCK_BYTES + MAX_HIT_BYTES].into();
        Encoder {
            routes: Vec::new(),
            slots: Vec::new(),
            keys: FxHashMap::default(),
            previous: Vec::new(),
            scratch,
            tallied: TalliedSites::default(),
            is_tallying: true,
        }
    }

    /// Gives a site the next number. The hits of a `diverted` one are handed back by `run`, as if
    /// it had none.
    pub fn define(&mut self, id: SiteId, site: &Site, diverted: bool) {
        self.tallied.add(id, site);
        let (index, keys) = (id.0 as usize, &site.slots);
        if self.routes.len() <= index {
            self.routes.resize(index + 1, UNDEFINED);
        }
        let mut route = self.slots.len() as u32;
        if !keys.is_empty() {
            route |= HAS_SLOTS;
        }
        if diverted {
            route |= DIVERTED;
        }
        self.routes[index] = route;
        let mut slots = Vec::new();
        for &key in keys.iter().take(MAX_CAPTURE_WORDS) {
            let next = self.keys.len() as u32;
            slots.push(*self.keys.entry(key).or_insert(next));
        }
        self.slots.push(slots.into());
        self.previous
            .resize_with(self.keys.len(), PreviousSlot::default);
    }

    /// The number by which a trace knows a defined site.
    pub fn number(&self, site: SiteId) -> u32 {
        self.routes[site.0 as usize] & !(HAS_SLOTS | DIVERTED)
    }

    pub fn is_defined(&self, site: SiteId) -> bool {
        self.routes
            .get(site.0 as usize)
            .is_some_and(|&route| route != UNDEFINED)
    }

    /// Encodes records until the batch ends, the block is full, or a hit's site is undefined or
    /// diverted. Returns that hit, of which nothing has been written.
    pub fn run<'a>(
        &mut self,
        draft: &mut BlockDraft,
        tally: &mut EventTally,
        limit: usize,
        batch: &mut Batch<'a>,
    ) -> Option<RawHit<'a>> {
        let room = limit.saturating_sub(draft.bytes.len());
        let mut out = ByteWriter {
            bytes: &mut self.scratch,
            len: 0,
        };
        // Local copies stay in registers.
        let mut records = *batch;
        let mut last = draft.last;
        let mut hits = 0;
        let mut refused = None;
        loop {
            let (words, routes) = (&mut records.words, &self.routes);
            hits += if self.is_tallying {
                let count = |number, frame| tally.hit(&self.tallied, number, frame);
                out.plain_hits(words, routes, &mut last, room, count)
            } else {
                out.plain_hits(words, routes, &mut last, room, |_, _| {})
            };
            if out.len >= room {
                break;
            }
            match records.next() {
                Some(Record::Hit {
                    site,
                    frame,
                    capture,
                }) => {
                    let route = self
                        .routes
                        .get(site.0 as usize)
                        .copied()
                        .unwrap_or(UNDEFINED);
                    if route & DIVERTED != 0 {
                        refused = Some(RawHit {
                            site,
                            frame,
                            capture,
                        });
                        break;
                    }
                    let number = route & !HAS_SLOTS;
                    out.hit(&mut last, number, frame);
                    if self.is_tallying {
                        tally.hit(&self.tallied, number, frame);
                    }
                    hits += 1;
                    if route & HAS_SLOTS != 0 {
                        let slots = &self.slots[number as usize];
                        draft.words +=
                            out.capture(slots, &mut self.previous, draft.identity, capture);
                        if draft.words >= BLOCK_WORDS {
                            break;
                        }
                    }
                }
                Some(Record::Stamp { nanos }) if nanos > draft.nanos => {
                    out.byte(STAMP);
                    out.varint(nanos - draft.nanos);
                    draft.nanos = nanos;
                }
                Some(Record::Stamp { .. }) => {}
                None => break,
            }
        }
        draft.bytes.extend_from_slice(&out.bytes[..out.len]);
        draft.last = last;
        draft.hits += hits;
        *batch = records;
        refused
    }

    /// Encodes one hit of a defined site, diverted or not.
    pub fn one(&mut self, draft: &mut BlockDraft, tally: &mut EventTally, hit: RawHit) {
        let number = self.number(hit.site);
        if self.is_tallying {
            tally.hit(&self.tallied, number, hit.frame);
        }
        let mut out = ByteWriter {
            bytes: &mut self.scratch,
            len: 0,
        };
        out.hit(&mut draft.last, number, hit.frame);
        draft.words += out.capture(
            &self.slots[number as usize],
            &mut self.previous,
            draft.identity,
            hit.capture,
        );
        draft.bytes.extend_from_slice(&out.bytes[..out.len]);
        draft.hits += 1;
    }
}

struct ByteWriter<'a> {
    bytes: &'a mut [u8],
    len: usize,
}

impl ByteWriter<'_> {
    #[inline(always)]
    fn byte(&mut self, byte: u8) {
        self.bytes[self.len] = byte;
        self.len += 1;
    }

    /// Writes a whole word and keeps `len` bytes of it, which needs no branch.
    #[inline(always)]
    fn low_bytes(&mut self, word: u64, len: usize) {
        self.bytes[self.len..self.len + 8].copy_from_slice(&word.to_le_bytes());
        self.len += len;
    }

    #[inline(always)]
    fn varint(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.byte(number as u8 | 0x80);
            number >>= 7;
        }
        self.byte(number as u8);
    }

    #[inline(always)]
    fn hit(&mut self, last: &mut LastHit, site: u32, frame: u32) {
        let step = site.wrapping_sub(last.site).wrapping_add(NEAR_BACK);
        let shift = frame.wrapping_sub(last.frame);
        *last = LastHit { site, frame };
        if shift == 0 && step < u32::from(NEAR_LIMIT) {
            self.byte(step as u8);
        } else if site >> 24 == 0 && shift.wrapping_add(0x8000) <= 0xffff {
            self.low_bytes(
                u64::from(MOVE) | u64::from(site) << 8 | u64::from(shift) << 32,
                6,
            );
        } else {
            self.byte(FAR);
            self.low_bytes(u64::from(site) | u64::from(frame) << 32, 8);
        }
    }

    /// Writes the hits at the start of `words` that have no capture, and returns their number. Most
    /// of a trace without values passes through here, in a loop small enough to keep its state in
    /// registers. `tell` is given the number and the frame of each.
    #[inline(always)]
    fn plain_hits(
        &mut self,
        words: &mut &[u64],
        routes: &[u32],
        last: &mut LastHit,
        room: usize,
        tell: impl FnMut(u32, u32),
    ) -> u64 {
        if words.first().is_none_or(|word| word & 1 == 1) {
            return 0;
        }
        let fitting = words.len().min(room.saturating_sub(self.len).div_ceil(9));
        let (count, len) = plain_run(
            &words[..fitting],
            routes,
            last,
            &mut self.bytes[self.len..],
            tell,
        );
        self.len += len;
        *words = &words[count..];
        count as u64
    }

    /// Writes a bit for each slot, eight to a byte, each byte followed by those of its slots that
    /// have changed. Returns the words in the changed slots.
    #[inline(always)]
    fn capture(
        &mut self,
        slots: &[u32],
        previous: &mut [PreviousSlot],
        block: u64,
        capture: &[u64],
    ) -> usize {
        let mut rest = &capture[..capture.len().min(MAX_CAPTURE_WORDS)];
        let (mut words, mut mask_at) = (0, 0);
        for (position, &index) in slots.iter().enumerate() {
            if position % 8 == 0 {
                mask_at = self.len;
                self.byte(0);
            }
            let previous = &mut previous[index as usize];
            match previous.same_chunks(block, rest) {
                Some(0) => {
                    rest = &rest[previous.words.len()..];
                    continue;
                }
                Some(differing) => {
                    let (slot, after) = rest.split_at(previous.words.len());
                    self.patch(&mut previous.words, slot, differing);
                    rest = after;
                }
                None => {
                    self.len += reshape(previous, block, rest, &mut self.bytes[self.len..]);
                    rest = &rest[previous.words.len()..];
                }
            }
            words += previous.words.len();
            self.bytes[mask_at] |= 1 << (position % 8);
        }
        words
    }

    /// Writes a slot that is as long as `old`, and differs from it in the words whose bits are set.
    #[inline(always)]
    fn patch(&mut self, old: &mut [u64], new: &[u64], mut differing: u64) {
        self.varint((new.len() as u64) << 1);
        let mut next = 0;
        while differing != 0 {
            let at = differing.trailing_zeros() as usize;
            self.edit(at - next, &mut old[at], new[at]);
            next = at + 1;
            differing &= differing - 1;
        }
        self.byte(EDITS_END);
    }

    #[inline(always)]
    /// Writes the change of one word, which lies `passed` words after the last edit.
    fn edit(&mut self, mut passed: usize, old: &mut u64, new: u64) {
        while passed >= EDIT_SPAN {
            self.byte(EDITS_SKIP);
            passed -= EDIT_SPAN;
        }
        let change = new.wrapping_sub(std::mem::replace(old, new)) as i64;
        let zigzag = (change << 1 ^ change >> 63) as u64;
        let last_byte = (zigzag | 1).ilog2() as usize / 8;
        self.byte((passed << 3 | last_byte) as u8);
        self.low_bytes(zigzag, last_byte + 1);
    }
}

/// The loop of `plain_hits`. Returns how many hits it wrote, and how many bytes.
#[inline(never)]
fn plain_run(
    words: &[u64],
    routes: &[u32],
    last: &mut LastHit,
    bytes: &mut [u8],
    mut tell: impl FnMut(u32, u32),
) -> (usize, usize) {
    let mut out = ByteWriter { bytes, len: 0 };
    let mut latest = *last;
    let mut count = 0;
    for &word in words {
        // An odd tag becomes an index beyond any table.
        let route = routes.get((word as u32).rotate_right(1) as usize);
        let Some(&site) = route.filter(|&&route| route < DIVERTED) else {
            break;
        };
        let frame = (word >> 32) as u32;
        out.hit(&mut latest, site, frame);
        tell(site, frame);
        count += 1;
    }
    *last = latest;
    (count, out.len)
}

/// Writes the first slot of `capture`, whatever its chunks. Returns how many bytes that took.
#[inline(never)]
fn reshape(previous: &mut PreviousSlot, block: u64, capture: &[u64], bytes: &mut [u8]) -> usize {
    let slot = capture::slots(capture).next().unwrap_or_default();
    let fresh = std::mem::replace(&mut previous.block, block) != block;
    if fresh {
        previous.words.clear();
    }
    previous.words.resize(slot.len(), 0);
    let mut out = ByteWriter { bytes, len: 0 };
    out.varint((slot.len() as u64) << 1 | u64::from(fresh));
    let mut next = 0;
    for (at, (old, &new)) in previous.words.iter_mut().zip(slot).enumerate() {
        if *old != new {
            out.edit(at - next, old, new);
            next = at + 1;
        }
    }
    out.byte(EDITS_END);
    previous.find_headers();
    out.len
}

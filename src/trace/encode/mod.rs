//! Hits and stamps as the bytes of a block of events. `decode` is the inverse.
//!
//! This runs once a hit while the target fills its next buffer, so it does little: a site is a step
//! from the one before, and a slot is the words that differ from the last slot with its key.
//! Repeated paths are left to zstd, on another thread.
//!
//! The previous slots are one table for all tasks, so that memory does not grow with their number.
//! Each entry names the block that it was last written to, and in any other block the slot is
//! written afresh.
//!
//! | File | Its job |
//! |---|---|
//! | `bytes` | the bytes of hits, stamps and edits |
//! | `plain` | runs of hits without a capture |
//! | `slots` | the slots of a whole capture |
//! | `mirrored` | the slots of a stub's hit, from its changes |

mod bytes;
mod mirrored;
mod plain;
mod slots;
#[cfg(test)]
mod tests;

pub use bytes::{
    EDIT_SPAN, EDITS_END, EDITS_SKIP, FACT, FAR, MOVE, NEAR_BACK, NEAR_LIMIT, NOTE, STAMP,
};
pub use slots::MAX_CAPTURE_WORDS;

use super::raw::{self, Batch, Record, SiteId};
use super::shadow::ChangeBatch;
use super::site::Site;
use super::tally::{EventTally, TalliedSites};
use bytes::{ByteWriter, LastHit};
use mirrored::{MirrorReader, MirroredSlot};
use plain::{DIVERTED, HAS_SLOTS, UNDEFINED, write_plain_hits};
use rustc_hash::FxHashMap;
use slots::{PreviousSlot, PreviousSlots};

/// A block is closed once it has this many bytes, or its changed slots this many words.
pub const BLOCK_BYTES: usize = 256 << 10;
pub const BLOCK_WORDS: usize = 512 << 10;
/// A word takes at most nine bytes, and now and then one to pass over others.
const MAX_WORD_BYTES: usize = 10;
/// The most that a hit or a slot takes besides its words, with those that `ByteWriter` writes past its end.
const MAX_FRAMING_BYTES: usize = 32;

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

/// All that is needed for a hit of a site that has a stub.
struct StubSite {
    number: u32,
    slots: Box<[MirroredSlot]>,
}

pub struct Encoder {
    /// By the engine's site id.
    routes: Vec<u32>,
    /// By site number: the index into `previous` of each slot.
    slots: Vec<Box<[u32]>>,
    /// By the engine's site id, once a stub's hit of the site has been met.
    stubs: Vec<Option<StubSite>>,
    /// The identities of the block that a stub's hit was last written to, and of the mirror that it came from.
    last_turn: (u64, u64),
    keys: FxHashMap<u64, u32>,
    previous: PreviousSlots,
    /// Has room for a whole block, and then for the largest hit that can come.
    scratch: Vec<u8>,
    pub tallied: TalliedSites,
}

impl Encoder {
    pub fn new() -> Encoder {
        Encoder {
            routes: Vec::new(),
            slots: Vec::new(),
            stubs: Vec::new(),
            last_turn: (0, 0),
            keys: FxHashMap::default(),
            previous: PreviousSlots::default(),
            scratch: vec![0; BLOCK_BYTES + MAX_FRAMING_BYTES],
            tallied: TalliedSites::default(),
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
            .by_key
            .resize_with(self.keys.len(), PreviousSlot::default);
    }

    /// The number by which a trace knows a defined site.
    pub fn number(&self, site: SiteId) -> u32 {
        self.routes[site.0 as usize] & !(HAS_SLOTS | DIVERTED)
    }

    pub fn is_defined(&self, site: SiteId) -> bool {
        self.route(site) != UNDEFINED
    }

    /// Encodes records until the batch ends, the block is full, or a hit's site is undefined or
    /// diverted. Returns that hit, of which nothing has been written.
    pub fn run<'a>(
        &mut self,
        draft: &mut BlockDraft,
        mut tally: Option<&mut EventTally>,
        limit: usize,
        batch: &mut Batch<'a>,
    ) -> Option<RawHit<'a>> {
        while !draft.is_full(limit) {
            self.plain_hits(draft, tally.as_deref_mut(), limit, &mut batch.words);
            match batch.next()? {
                Record::Stamp { nanos } => draft.stamp(nanos),
                Record::Hit {
                    site,
                    frame,
                    capture,
                } => {
                    let hit = RawHit {
                        site,
                        frame,
                        capture,
                    };
                    if self.route(site) & DIVERTED != 0 {
                        return Some(hit);
                    }
                    self.one(draft, tally.as_deref_mut(), hit);
                }
            }
        }
        None
    }

    /// As `run`, for the records of stubs. A hit that it cannot write is left at the start of the batch.
    pub fn run_changes(
        &mut self,
        draft: &mut BlockDraft,
        mut tally: Option<&mut EventTally>,
        limit: usize,
        batch: &mut ChangeBatch,
    ) {
        let turn = (draft.identity, batch.mirror.identity());
        if std::mem::replace(&mut self.last_turn, turn) != turn {
            self.previous.era += 1;
        }
        loop {
            match tally.as_deref_mut() {
                Some(tally) => self.known_stubs::<true>(draft, Some(tally), limit, batch),
                None => self.known_stubs::<false>(draft, None, limit, batch),
            }
            if draft.is_full(limit) || !self.meet_stub(batch) {
                return;
            }
        }
    }

    /// Gives the site of the batch's next hit an entry in `stubs`. Returns whether it could.
    fn meet_stub(&mut self, batch: &ChangeBatch) -> bool {
        let Some(site) = batch
            .next_site()
            .filter(|&site| self.route(site) & DIVERTED == 0)
        else {
            return false;
        };
        let number = self.number(site);
        let (keys, cells) = (&self.slots[number as usize], batch.layout.cells(site));
        if keys.len() != cells.len() {
            return false;
        }
        let mut slots = Vec::with_capacity(keys.len());
        for (&key, &cell) in keys.iter().zip(cells) {
            slots.push(MirroredSlot::new(slots.len(), key, cell));
        }
        // A target that writes over its buffer can claim that every cell is full.
        self.make_room(cells.len(), cells.iter().map(|cell| cell.capacity()).sum());
        self.stubs.resize_with(self.routes.len(), || None);
        let slots = slots.into();
        self.stubs[site.0 as usize] = Some(StubSite { number, slots });
        true
    }

    /// Sees to it that a hit with so many slots and words fits in `scratch`.
    fn make_room(&mut self, slots: usize, words: usize) {
        let needed = BLOCK_BYTES + (1 + slots) * MAX_FRAMING_BYTES + words * MAX_WORD_BYTES;
        if self.scratch.len() < needed {
            self.scratch.resize(needed, 0);
        }
    }

    /// Encodes stamps, and the hits of the sites that are in `stubs`. Nearly all of a long trace passes through here.
    #[inline(never)]
    fn known_stubs<const HAS_TALLY: bool>(
        &mut self,
        draft: &mut BlockDraft,
        mut tally: Option<&mut EventTally>,
        limit: usize,
        batch: &mut ChangeBatch,
    ) {
        let room = limit.saturating_sub(draft.bytes.len());
        let room_for_words = BLOCK_WORDS.saturating_sub(draft.words);
        let mut out = ByteWriter {
            bytes: &mut self.scratch,
            len: 0,
        };
        let mut reader = MirrorReader::new(batch.mirror.cells(), &mut self.previous);
        // Local copies stay in registers.
        let (mut words, mut last, mut hits) = (batch.words, draft.last, 0);
        while out.len < room && reader.changed_words < room_for_words {
            let Some((&head, rest)) = words.split_first() else {
                break;
            };
            // An odd tag becomes an index beyond any table.
            let Some(Some(site)) = self.stubs.get((head as u32).rotate_right(1) as usize) else {
                let Some((&ticks, rest)) = rest.split_first().filter(|_| head as u32 == raw::STAMP)
                else {
                    break;
                };
                out.stamp(&mut draft.nanos, batch.timebase.nanos(ticks));
                words = rest;
                continue;
            };
            let frame = (head >> 32) as u32;
            words = rest;
            hits += 1;
            out.hit(&mut last, site.number, frame);
            reader.write_slots(&mut out, &site.slots, &mut words);
            if HAS_TALLY && let Some(tally) = &mut tally {
                tally.hit(&self.tallied, site.number, frame);
            }
            if !HAS_TALLY && site.slots.is_empty() {
                hits += write_plain_hits(
                    &mut out,
                    &mut words,
                    &self.routes,
                    &mut last,
                    room,
                    |_, _| {},
                );
            }
        }
        draft.words += reader.changed_words;
        batch.words = words;
        draft.bytes.extend_from_slice(&out.bytes[..out.len]);
        draft.last = last;
        draft.hits += hits;
    }

    fn route(&self, site: SiteId) -> u32 {
        self.routes
            .get(site.0 as usize)
            .copied()
            .unwrap_or(UNDEFINED)
    }

    /// Encodes the hits at the start of `words` that have no capture.
    fn plain_hits(
        &mut self,
        draft: &mut BlockDraft,
        tally: Option<&mut EventTally>,
        limit: usize,
        words: &mut &[u64],
    ) {
        let room = limit.saturating_sub(draft.bytes.len());
        let mut out = ByteWriter {
            bytes: &mut self.scratch,
            len: 0,
        };
        let (routes, last) = (&self.routes, &mut draft.last);
        draft.hits += match tally {
            Some(tally) => {
                let count = |number, frame| tally.hit(&self.tallied, number, frame);
                write_plain_hits(&mut out, words, routes, last, room, count)
            }
            None => write_plain_hits(&mut out, words, routes, last, room, |_, _| {}),
        };
        draft.bytes.extend_from_slice(&out.bytes[..out.len]);
    }

    /// Encodes one hit of a defined site, diverted or not.
    pub fn one(&mut self, draft: &mut BlockDraft, tally: Option<&mut EventTally>, hit: RawHit) {
        let number = self.number(hit.site);
        if let Some(tally) = tally {
            tally.hit(&self.tallied, number, hit.frame);
        }
        self.make_room(self.slots[number as usize].len(), hit.capture.len());
        let mut out = ByteWriter {
            bytes: &mut self.scratch,
            len: 0,
        };
        out.hit(&mut draft.last, number, hit.frame);
        let keys = &self.slots[number as usize];
        draft.words += self
            .previous
            .write_capture(&mut out, keys, draft.identity, hit.capture);
        draft.bytes.extend_from_slice(&out.bytes[..out.len]);
        draft.hits += 1;
    }
}

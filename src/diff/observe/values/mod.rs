//! Compares the variables at events that pair.
//!
//! Only the moment at which a value *comes* to differ is a finding. A probe fires before its statement, so that
//! moment is blamed on the statement before it in the same frame. What differs already when a local comes into scope
//! is whatever the stack held, and is set aside until one run or the other changes it.
//!
//! Values are decoded only when raw words differ in more than addresses, and differently from the last event. A
//! variable that differs anew at every event, such as a running checksum, is decoded for a while; after that, only when
//! a byte differs that has not differed before.

mod describe;
mod judge;
mod leaves;
mod pairing;
mod space;

pub use describe::names_secret;
pub use judge::{Clues, Writer};
pub use leaves::{Leaf, Leaves, common_prefix, number, text};
pub use space::Spaces;

use crate::diff::align::{BAD, Event, GOOD, Walker};
use crate::diff::ledger::{EntryId, Ledger};
use crate::diff::noise::Runs;
use crate::diff::report::model::Noise;
use crate::trace::{Hit, Probe};
use crate::vars::{Data, Role, Value};
use judge::Judge;
use pairing::{Paired, Pairings};
use rustc_hash::FxBuildHasher;
use space::{Likeness, Words};
use std::hash::BuildHasher;

/// How often a variable is decoded before the bytes that have differed so far are taken as explained.
const PATIENCE: u32 = 200;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Found(Option<EntryId>),
    Noise(Noise),
}

/// A part of a variable that differs.
struct Known {
    path: String,
    name: String,
    data: [Data; 2],
    status: Status,
}

/// A variable that differs, in a frame that has not returned.
struct Open<'t> {
    id: usize,
    name: &'t str,
    /// Of the words that differ.
    digest: u64,
    /// `None` if it is unset and has not been decoded.
    parts: Option<Vec<Known>>,
}

#[derive(Clone, Copy)]
struct Frame {
    serial: u64,
    /// Where its variables start in `Tracker::open`.
    open: usize,
    /// Variables declared on this line or later have been watched from their start.
    watched_from: u32,
    /// The row of its first statement, and the row after that of its last.
    began: u64,
    since: u64,
}

#[derive(Default)]
struct History {
    decoded: u32,
    /// By word, the bytes that have differed and been judged.
    judged: Vec<u64>,
    was_found: bool,
    showed_addresses: bool,
}

#[derive(Default)]
pub struct Tracker<'t> {
    pairings: Pairings<'t>,
    frames: Vec<Frame>,
    open: Vec<Open<'t>>,
    /// By variable.
    histories: Vec<History>,
    /// By variable, the versions of its slots when they were last found alike.
    alike: Vec<[u64; 2]>,
    serial: u64,
    /// Changes of a value in which only addresses differed.
    pub addresses: u64,
}

/// Where a comparison is.
pub struct Here<'a, 't> {
    pub walkers: &'a [Walker<'t>; 2],
    pub events: [Event<'t>; 2],
    pub runs: &'a Runs<'t>,
}

impl<'t> Tracker<'t> {
    pub fn begin_tasks(&mut self) {
        self.close_frames(0);
        self.alike.clear();
    }

    #[inline]
    pub fn close_frames(&mut self, kept: usize) {
        if let Some(frame) = self.frames.get(kept) {
            self.open.truncate(frame.open);
            self.frames.truncate(kept);
        }
    }

    #[inline]
    pub fn step(
        &mut self,
        here: &Here<'_, 't>,
        spaces: &mut Spaces<'t>,
        clues: &mut Clues<'t>,
        ledger: &mut Ledger,
    ) {
        let event = here.events[GOOD];
        if self.frames.len() != event.depth || event.kept != event.depth {
            self.enter(event, ledger.position.row);
        }
        let frame = self.frames[event.depth - 1];
        let index = self.pairings.index([event.spot, here.events[BAD].spot]);
        let (good, bad) = (here.walkers[GOOD].hit(), here.walkers[BAD].hit());
        for at in 0..self.pairings.all[index].variables.len() {
            let Paired {
                id,
                slots,
                always_decode,
                ..
            } = self.pairings.all[index].variables[at];
            let versions = [good.version(slots[GOOD]), bad.version(slots[BAD])];
            if self.alike.get(id) != Some(&versions) {
                let likeness = spaces.likeness(good.words(slots[GOOD]), bad.words(slots[BAD]));
                self.addresses += u64::from(likeness == Likeness::Addresses);
                let is_shown =
                    likeness == Likeness::Addresses && ledger.options.looks_at_addresses();
                if likeness == Likeness::Different || is_shown || always_decode {
                    self.examine((index, at), likeness, here, spaces, clues, ledger);
                    continue;
                }
                if self.alike.len() <= id {
                    self.alike.resize(id + 1, [0; 2]);
                }
                self.alike[id] = versions;
            }
            if self.open.len() > frame.open {
                self.heal(id, frame, ledger);
            }
        }
        self.pairings.all[index].last_frame = frame.serial;
        self.frames[event.depth - 1].since = ledger.position.row + 1;
    }

    #[inline]
    fn enter(&mut self, event: Event, row: u64) {
        self.close_frames(event.kept);
        let Probe {
            line,
            function_line,
            inlined_into,
            ..
        } = event.spot.probe;
        let is_start = event.spot.site.entry
            || !inlined_into.is_empty()
            || *line <= function_line.saturating_add(2);
        while self.frames.len() < event.depth {
            self.serial += 1;
            let watched_from = if is_start || self.frames.len() < event.kept {
                0
            } else {
                *line
            };
            self.frames.push(Frame {
                serial: self.serial,
                open: self.open.len(),
                watched_from,
                began: row,
                since: row,
            });
        }
    }

    fn find(&self, id: usize, frame: Frame) -> Option<usize> {
        self.open[frame.open..]
            .iter()
            .position(|open| open.id == id)
            .map(|at| frame.open + at)
    }

    fn heal(&mut self, id: usize, frame: Frame, ledger: &mut Ledger) {
        if let Some(at) = self.find(id, frame) {
            self.open
                .swap_remove(at)
                .parts
                .iter()
                .flatten()
                .for_each(|part| part.heal(ledger));
        }
    }

    /// `variable` is the index of a pairing, and of a variable in it.
    #[inline(never)]
    fn examine(
        &mut self,
        variable: (usize, usize),
        likeness: Likeness,
        here: &Here<'_, 't>,
        spaces: &Spaces<'t>,
        clues: &mut Clues<'t>,
        ledger: &mut Ledger,
    ) {
        let paired = self.pairings.all[variable.0].variables[variable.1];
        let frame = self.frames[self.frames.len() - 1];
        if self.histories.len() <= paired.id {
            self.histories.resize_with(paired.id + 1, History::default);
        }
        if likeness == Likeness::Addresses && !ledger.options.no_mask {
            self.heal(paired.id, frame, ledger);
            if !std::mem::replace(&mut self.histories[paired.id].showed_addresses, true) {
                show_addresses(&paired, here, ledger);
            }
            return;
        }
        let hits = here.walkers.each_ref().map(Walker::hit);
        let words = spaces.differing(
            paired.words(&hits, GOOD),
            paired.words(&hits, BAD),
            !ledger.options.no_mask,
        );
        let (digest, at) = (digest(&words), self.find(paired.id, frame));
        let history = &self.histories[paired.id];
        if at.is_some_and(|at| self.open[at].digest == digest) {
            return;
        }
        let is_new = at.is_none() && !self.pairings.was_seen(paired.id, frame.serial);
        let is_unset = is_unset(&paired, here, frame, is_new);
        let parts = match history.decoded >= PATIENCE {
            true if is_unset => {
                ledger.count(Noise::Unset, 1);
                None
            }
            true if history.explains(&words) => return,
            _ => {
                let before = at.map(|at| self.open[at].parts.take());
                let variables = &self.pairings.all[variable.0].variables;
                let (frames, open) = (&self.frames[..], &self.open[..]);
                let judge = Judge {
                    here,
                    spaces,
                    frames,
                    open,
                    variables,
                    paired,
                    words: &words,
                    is_new,
                    is_unset,
                };
                let parts = judge.parts(before, clues, ledger);
                self.histories[paired.id].learn(&words, &parts);
                Some(parts)
            }
        };
        let open = Open {
            id: paired.id,
            name: &paired.variables[GOOD].name,
            digest,
            parts,
        };
        match at {
            Some(at) => self.open[at] = open,
            None => self.open.push(open),
        }
    }

    /// How a variable of the innermost frame differs, if it does in more than addresses.
    pub fn status(&self, name: &str) -> Option<Status> {
        let open = self.open[self.frames.last()?.open..]
            .iter()
            .find(|open| open.name == name)?;
        let Some(parts) = &open.parts else {
            return Some(Status::Noise(Noise::Unset));
        };
        parts
            .iter()
            .find(|part| matches!(part.status, Status::Found(_)))
            .or(parts.first())
            .map(|part| part.status)
    }
}

impl Known {
    fn entry(&self) -> Option<EntryId> {
        if let Status::Found(id) = self.status {
            id
        } else {
            None
        }
    }

    fn heal(&self, ledger: &mut Ledger) {
        if let Some(id) = self.entry() {
            ledger.entries[id].sharing.healed += 1;
        }
    }
}

impl Paired<'_> {
    fn words<'a>(&self, hits: &[Hit<'a>; 2], side: usize) -> &'a [u64] {
        hits[side].words(self.slots[side])
    }

    fn values(&self, here: &Here) -> [Value; 2] {
        [GOOD, BAD].map(|side| {
            self.variables[side].value(here.runs.types[side], &here.walkers[side].hit())
        })
    }
}

fn digest(words: &Words) -> u64 {
    let differing = words.others.iter().map(|&(index, [good, bad])| {
        let mask = differing_bytes([good, bad]);
        FxBuildHasher.hash_one((index, good & mask, bad & mask))
    });
    differing.fold(u64::from(words.reshaped), |digest, word| {
        digest.rotate_left(7) ^ word
    })
}

/// All ones in each byte that differs.
fn differing_bytes([good, bad]: [u64; 2]) -> u64 {
    u64::from_le_bytes(
        (good ^ bad)
            .to_le_bytes()
            .map(|byte| if byte == 0 { 0 } else { 0xff }),
    )
}

/// Whether the variable is a local whose memory cannot have been set yet.
fn is_unset(paired: &Paired, here: &Here, frame: Frame, is_new: bool) -> bool {
    let (variable, event) = (paired.variables[GOOD], here.events[GOOD]);
    let probe = event.spot.probe;
    if variable.role != Role::Local
        || !paired
            .variables
            .iter()
            .any(|variable| variable.is_in_memory())
    {
        return false;
    }
    let previous = here.walkers[GOOD]
        .stack
        .get(event.depth - 1)
        .copied()
        .flatten()
        .filter(|_| event.kept == event.depth);
    let has_passed = probe.line > variable.line
        || probe.line == variable.line
            && previous.is_some_and(|previous| previous.probe.line >= variable.line);
    // In these languages a variable's scope starts after its first value is stored.
    let is_born_set = probe.file.ends_with(".rs") || probe.file.ends_with(".go");
    if is_born_set {
        !has_passed && is_new
    } else {
        !has_passed || is_new && (frame.watched_from <= variable.line || variable.line == 0)
    }
}

fn show_addresses(paired: &Paired, here: &Here, ledger: &mut Ledger) {
    let values = paired.values(here);
    let leaves = Leaves::of(&paired.variables[GOOD].name, values.each_ref());
    if let Some(leaf) = leaves.found.first() {
        ledger.exemplify(
            Noise::Pointer,
            Some(here.events[GOOD].spot),
            Some(&leaf.path),
            || describe::shown(leaf, here.walkers),
        );
    }
}

impl History {
    fn learn(&mut self, words: &Words, parts: &[Known]) {
        self.decoded = self.decoded.saturating_add(1);
        self.was_found |= parts
            .iter()
            .any(|part| matches!(part.status, Status::Found(_)));
        // What is unset now may be set, and differ in earnest, later.
        let is_passing =
            |part: &Known| matches!(part.status, Status::Noise(Noise::Unset | Noise::FreshHeap));
        if !parts.iter().any(is_passing) || self.decoded > 100 * PATIENCE {
            for &(index, pair) in &words.others {
                self.judged.resize(self.judged.len().max(index + 1), 0);
                self.judged[index] |= differing_bytes(pair);
            }
        }
    }

    fn explains(&self, words: &Words) -> bool {
        let may_be_failure =
            |pair: &[u64; 2]| pair.iter().any(|&word| word == 0 || word as i32 == -1);
        words.others.iter().all(|(index, pair)| {
            let is_judged = self
                .judged
                .get(*index)
                .is_some_and(|judged| differing_bytes(*pair) & !judged == 0);
            is_judged && (self.was_found || !may_be_failure(pair) || self.decoded > 100 * PATIENCE)
        })
    }
}

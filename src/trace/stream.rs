//! One task's hits and notes, in order, with its stack.
//!
//! A stream holds one decoded block. Its place is two indices into that and its stack, so a clone is a
//! cheap way to look ahead.
//!
//! Blocks may be missing: dropped under `--last`, or past the point where the file was cut. The facts that they held
//! still come out in order, with a `Note::Gap` wherever hits are missing between them.

use super::decode::{Decoded, Other, SlotRef};
use super::frames::{FrameChange, Frames, LiveFrame, SiteShape};
use super::note::{Birth, Note};
use super::raw::{SiteId, TaskId};
use super::reader::{RecordedTask, Trace};
use super::site::{Probe, Site};
use crate::vars::Captured;
use rustc_hash::FxHashMap;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::Scope;
use std::{ops::Range, sync::Arc};

/// Where a frame's entry slot lies among those of the stack. Empty if it has none.
#[derive(Clone, Debug, Default)]
pub struct EntrySlot(Range<u32>);

/// Entry values are a few registers.
const MAX_ENTRY_WORDS: usize = 64;

/// What a stream needs of a site at each hit, kept apart from the rest to stay in the cache.
#[derive(Clone, Copy)]
pub(super) struct Brief {
    shape: SiteShape,
    slots: u32,
    entry_slot: Option<u32>,
}

impl Brief {
    pub fn of(site: &Site) -> Brief {
        let entry_slot = site
            .entry_slot
            .filter(|&index| index < site.slots.len())
            .map(|index| index as u32);
        Brief {
            shape: site.shape(),
            slots: site.slots.len() as u32,
            entry_slot,
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct Stack {
    frames: Frames<EntrySlot>,
    entry_words: Vec<u64>,
}

#[derive(Clone, Default)]
struct Position {
    /// How many of the task's stored blocks have been entered.
    blocks: usize,
    /// The serial that follows that of the last one entered or passed over.
    serial: u32,
    op: usize,
    slot: usize,
    facts: usize,
    execs: usize,
    hits: u64,
    nanos: u64,
    /// The last note was a gap, which covers whatever else is missing here.
    in_gap: bool,
    stack: Stack,
}

#[derive(Clone)]
pub struct Stream<'t> {
    trace: &'t Trace,
    task: &'t RecordedTask,
    block: Arc<Decoded>,
    at: Position,
    /// The last gap that the file only implies.
    gap: Option<Note>,
    ahead: Ahead,
}

/// The task's blocks in order, from a thread that decodes them. A clone decodes its own.
#[derive(Default)]
struct Ahead(Option<Receiver<Option<Decoded>>>);

impl Clone for Ahead {
    fn clone(&self) -> Ahead {
        Ahead(None)
    }
}

pub enum StreamItem<'a> {
    Hit(Hit<'a>),
    Note(&'a Note),
}

/// One hit. It gives an event for each of its `probes`, and as `Captured` the values of their variables.
#[derive(Clone, Copy)]
pub struct Hit<'a> {
    pub id: SiteId,
    pub site: &'a Site,
    pub step: FrameChange,
    slots: &'a [SlotRef],
    stream: &'a Stream<'a>,
}

/// What `Stream::advance` came to, free of borrows.
#[derive(Clone, Copy)]
pub(super) enum Found {
    Hit(SiteId, FrameChange),
    Note(usize),
    Fact(usize),
    Gap,
}

impl Trace {
    /// A forked child's stream starts with its parent's frames. The first such stream of a parent reads that parent.
    pub fn stream<'t>(&'t self, task: &'t RecordedTask) -> Stream<'t> {
        let forked_from =
            |child: &&RecordedTask| self.task(child.parent.filter(|_| child.birth == Birth::Fork)?);
        let ancestors = std::iter::successors(forked_from(&task), forked_from);
        let unread: Vec<&RecordedTask> = ancestors
            .take_while(|ancestor| ancestor.forks.get().is_none())
            .collect();
        for ancestor in unread.into_iter().rev() {
            ancestor
                .forks
                .get_or_init(|| self.stream(ancestor).stacks_at_forks());
        }
        let inherited =
            forked_from(&task).and_then(|parent| parent.forks.get()?.get(&task.id).cloned());
        let at = Position {
            stack: inherited.unwrap_or_default(),
            ..Position::default()
        };
        Stream {
            trace: self,
            task,
            block: Arc::default(),
            at,
            gap: None,
            ahead: Ahead::default(),
        }
    }
}

impl<'t> Stream<'t> {
    #[inline]
    pub fn next(&mut self) -> Option<StreamItem<'_>> {
        let found = self.advance()?;
        Some(self.item(found))
    }

    /// Takes the next item only if it is a hit of this block, outside any signal handler. `hit_at` gives the rest.
    #[inline(always)]
    pub fn next_plain_hit(&mut self) -> Option<(SiteId, FrameChange)> {
        let (site, frame) = self
            .block
            .ops
            .get(self.at.op)?
            .hit()
            .ok()
            .filter(|_| self.frames().handlers() == 0)?;
        if let Found::Hit(id, step) = self.hit(site, frame) {
            Some((id, step))
        } else {
            None
        }
    }

    /// Has another thread decode the blocks to come. The stream must be dropped before the scope ends.
    pub fn read_ahead<'s>(&mut self, scope: &'s Scope<'s, '_>)
    where
        't: 's,
    {
        let (trace, blocks) = (self.trace, &self.task.blocks[self.at.blocks..]);
        let (sender, receiver) = sync_channel(1);
        let decode = move || {
            blocks
                .iter()
                .try_for_each(|stored| sender.send(trace.decode(stored)).ok())
        };
        if blocks.len() > 2
            && std::thread::Builder::new()
                .spawn_scoped(scope, decode)
                .is_ok()
        {
            self.ahead = Ahead(Some(receiver));
        }
    }

    pub fn task(&self) -> &'t RecordedTask {
        self.task
    }

    /// The time of the latest item.
    pub fn nanos(&self) -> u64 {
        self.at.nanos
    }

    /// The hits so far, with those that are known to be missing.
    pub fn hits(&self) -> u64 {
        self.at.hits
    }

    /// The stack at the latest item.
    pub fn frames(&self) -> &Frames<EntrySlot> {
        &self.at.stack.frames
    }

    pub(super) fn block_bytes(&self) -> usize {
        self.block.bytes()
    }

    /// Frees the block. Nothing but `nanos` may be asked before `reload`.
    pub(super) fn unload(&mut self) {
        self.block = Arc::default();
    }

    pub(super) fn reload(&mut self) {
        let stored = self
            .at
            .blocks
            .checked_sub(1)
            .and_then(|index| self.task.blocks.get(index));
        self.block = Arc::new(
            stored
                .and_then(|stored| self.trace.decode(stored))
                .unwrap_or_default(),
        );
    }

    /// The symbol around an address of the process, and the offset into it.
    pub fn symbol(&self, addr: u64) -> Option<(&'t str, u64)> {
        self.trace
            .images
            .symbol(*self.task.images.get(self.at.execs)?, self.at.nanos, addr)
    }

    #[inline]
    pub(super) fn advance(&mut self) -> Option<Found> {
        match self.block.ops.get(self.at.op).map(|op| op.hit()) {
            Some(Ok((site, frame))) => Some(self.hit(site, frame)),
            _ => self.advance_slowly(),
        }
    }

    /// The latest item again, which must have been the hit with this site and step.
    #[inline]
    pub fn hit_at(&self, id: SiteId, step: FrameChange) -> Hit<'_> {
        let site = self.trace.site(id);
        let slots = &self.block.slots[self.at.slot - site.slots.len()..self.at.slot];
        Hit {
            id,
            site,
            step,
            slots,
            stream: self,
        }
    }

    #[inline]
    pub(super) fn item(&self, found: Found) -> StreamItem<'_> {
        match found {
            Found::Hit(id, step) => StreamItem::Hit(self.hit_at(id, step)),
            Found::Note(index) => match &self.block.others[index] {
                Other::Note(note) => StreamItem::Note(note),
                _ => unreachable!("the record was a note when it was found"),
            },
            Found::Fact(index) => StreamItem::Note(&self.task.facts[index].note),
            Found::Gap => StreamItem::Note(
                self.gap
                    .as_ref()
                    .expect("a gap is stored before it is found"),
            ),
        }
    }

    #[inline(always)]
    fn hit(&mut self, id: SiteId, frame: u32) -> Found {
        let (site, at) = (&self.trace.briefs[id.0 as usize], &mut self.at);
        let step = at.stack.frames.step(id, site.shape, frame);
        if step.opened {
            let words = site
                .entry_slot
                .map(|index| &self.block.words[self.block.slots[at.slot + index as usize].range()]);
            at.stack
                .keep_entry_slot(words.filter(|words| words.len() <= MAX_ENTRY_WORDS));
        }
        at.op += 1;
        at.slot += site.slots as usize;
        at.hits = at.hits.wrapping_add(1);
        at.in_gap = false;
        Found::Hit(id, step)
    }

    fn advance_slowly(&mut self) -> Option<Found> {
        loop {
            let found = match self.block.ops.get(self.at.op).map(|op| op.hit()) {
                Some(Ok((site, frame))) => Some(self.hit(site, frame)),
                Some(Err(index)) => self.other(index),
                None => match self.between_blocks() {
                    None if self.at.blocks == self.task.blocks.len() => {
                        return self.after_last_block();
                    }
                    None => self.enter_block(),
                    found => found,
                },
            };
            if found.is_some() {
                return found;
            }
        }
    }

    fn other(&mut self, index: usize) -> Option<Found> {
        self.at.op += 1;
        match &self.block.others[index] {
            &Other::Stamp { nanos } => {
                self.at.nanos = self.at.nanos.max(nanos);
                None
            }
            Other::Note(note) => {
                self.at.stack.frames.note(note);
                self.at.in_gap = matches!(**note, Note::Gap { .. });
                Some(Found::Note(index))
            }
            Other::Fact => (self.at.facts < self.task.facts.len()).then(|| self.fact()),
        }
    }

    fn fact(&mut self) -> Found {
        let at = &mut self.at;
        let fact = &self.task.facts[at.facts];
        at.facts += 1;
        at.execs += usize::from(matches!(fact.note, Note::Exec { .. }));
        at.nanos = at.nanos.max(fact.nanos);
        at.stack.frames.note(&fact.note);
        Found::Fact(at.facts - 1)
    }

    /// What the missing blocks before the next stored one leave behind: their facts, and gaps.
    fn between_blocks(&mut self) -> Option<Found> {
        let next = self
            .task
            .blocks
            .get(self.at.blocks)
            .map(|stored| stored.header.origin);
        let fact = self
            .task
            .facts
            .get(self.at.facts)
            .filter(|fact| next.is_none_or(|next| fact.block < next.serial));
        let (hits, serial) = match (fact, next) {
            (Some(fact), _) if fact.hits <= self.at.hits => return Some(self.fact()),
            (Some(fact), _) => (fact.hits, self.at.serial),
            (None, Some(next)) if next.serial > self.at.serial => (next.hits, next.serial),
            _ => return None,
        };
        let lost = hits.saturating_sub(self.at.hits);
        (self.at.hits, self.at.serial) = (hits, serial);
        let cut = self.trace.cut().filter(|_| next.is_none());
        Some(self.imply_gap(lost, cut.unwrap_or("--last kept only the end of the run")))
    }

    /// Returns a gap if the block cannot be read.
    fn enter_block(&mut self) -> Option<Found> {
        let stored = &self.task.blocks[self.at.blocks];
        let (at, origin) = (&mut self.at, stored.header.origin);
        (at.blocks, at.op, at.slot) = (at.blocks + 1, 0, 0);
        (at.serial, at.hits, at.nanos) = (
            origin.serial.saturating_add(1),
            origin.hits,
            at.nanos.max(origin.nanos),
        );
        let ready = self.ahead.0.as_ref().and_then(|blocks| blocks.recv().ok());
        let decoded = ready.unwrap_or_else(|| self.trace.decode(stored));
        let damaged = decoded.is_none();
        self.block = Arc::new(decoded.unwrap_or_default());
        damaged.then(|| self.damaged())
    }

    pub(super) fn damaged(&mut self) -> Found {
        self.imply_gap(0, "a block of the file is damaged")
    }

    fn after_last_block(&mut self) -> Option<Found> {
        let cut = self
            .trace
            .cut()
            .filter(|_| self.task.ending().is_none() && !self.at.in_gap)?;
        Some(self.imply_gap(0, cut))
    }

    fn imply_gap(&mut self, lost: u64, reason: &str) -> Found {
        self.at.stack.frames.note(self.gap.insert(Note::Gap {
            lost,
            reason: reason.into(),
        }));
        self.at.in_gap = true;
        Found::Gap
    }

    fn stacks_at_forks(mut self) -> FxHashMap<TaskId, Stack> {
        let trace = self.trace;
        let forked = |note: &Note| match *note {
            Note::Spawn { child } => trace
                .task(child)
                .filter(|child| child.birth == Birth::Fork)
                .map(|child| child.id),
            _ => None,
        };
        let mut remaining = self
            .task
            .facts
            .iter()
            .filter_map(|fact| forked(&fact.note))
            .count();
        let mut stacks = FxHashMap::default();
        while remaining > 0
            && let Some(found) = self.advance()
        {
            if let Found::Fact(index) = found
                && let Some(child) = forked(&self.task.facts[index].note)
            {
                stacks.insert(child, self.at.stack.clone());
                remaining -= 1;
            }
        }
        stacks
    }
}

impl Stack {
    /// For the frame that has just been opened.
    #[inline]
    fn keep_entry_slot(&mut self, words: Option<&[u64]>) {
        let start = self
            .frames
            .stack()
            .iter()
            .nth_back(1)
            .map_or(0, |caller| caller.data.0.end);
        if let Some(words) = words {
            self.entry_words.truncate(start as usize);
            self.entry_words.extend_from_slice(words);
        }
        if let Some(slot) = self.frames.data_mut() {
            *slot = EntrySlot(start..start + words.map_or(0, |words| words.len() as u32));
        }
    }
}

impl<'a> Hit<'a> {
    /// The probes that fire, in order, each with its index in `Site::probes`.
    #[inline]
    pub fn probes(&self) -> impl Iterator<Item = (usize, &'a Probe)> + use<'a> {
        let previous = self.step.previous;
        self.site
            .probes
            .iter()
            .enumerate()
            .filter(move |(_, probe)| probe.fires_after(previous))
    }

    /// False only if the slot equals the last one in this stream with the same key. It is also true, now and then,
    /// of one that has not changed: each block starts afresh.
    #[inline]
    pub fn changed(&self, slot: usize) -> bool {
        self.slots.get(slot).is_some_and(|slot| slot.changed)
    }

    /// Slots of one stream that have the same version have the same words.
    #[inline]
    pub fn version(&self, slot: usize) -> u64 {
        (self.stream.at.blocks as u64) << 32
            | self
                .slots
                .get(slot)
                .map_or(0, |slot| slot.range().start as u64 + 1)
    }

    /// The words of a slot, for as long as the hit lives.
    #[inline]
    pub fn words(&self, slot: usize) -> &'a [u64] {
        self.slots
            .get(slot)
            .map_or(&[], |slot| &self.stream.block.words[slot.range()])
    }

    /// Outermost first; the last is the frame of the hit.
    pub fn stack(&self) -> &'a [LiveFrame<EntrySlot>] {
        self.stream.frames().stack()
    }

    /// For its time, its task and its signal handlers.
    pub fn stream(&self) -> &'a Stream<'a> {
        self.stream
    }
}

impl Captured for Hit<'_> {
    fn slot(&self, index: usize) -> &[u64] {
        self.words(index)
    }

    fn entry_slot(&self) -> Option<&[u64]> {
        let Range { start, end } = self.stack().last()?.data.0;
        self.stream
            .at
            .stack
            .entry_words
            .get(start as usize..end as usize)
            .filter(|words| !words.is_empty())
    }

    fn symbol(&self, addr: u64) -> Option<(&str, u64)> {
        self.stream.symbol(addr)
    }
}

//! One task's hits and notes, in order, with its stack.
//!
//! A stream holds one decoded block, which its clones share. The rest of its state is a few indexes
//! and its frames, so a clone is a cheap way to look ahead.
//!
//! Blocks may be missing: dropped under `--last`, or past the point where the file was cut. The
//! facts that they held still come out in order, with a `Note::Gap` wherever hits are missing
//! between them.

use super::block::Fact;
use super::checkpoint::Checkpoint;
use super::damage::Damage;
use super::decode::{BlockRecord, DecodedBlock, OtherRecord, SlotRef};
use super::frames::{FrameChange, Frames, LiveFrame};
use super::note::{Birth, Note};
use super::position::{EventPosition, FrameStart, SiteSet, is_event};
use super::raw::{SiteId, TaskId};
use super::reader::Trace;
use super::site::{Probe, Site};
use super::tasks::{EntryValues, RecordedFrame, RecordedTask, StoredBlock};
use crate::arch::prefetch_after;
use crate::vars::Captured;
use rustc_hash::FxHashMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::Scope;

/// Entry values are a few registers. A longer slot is damage, and is not kept for each frame.
const MAX_ENTRY_WORDS: usize = 64;
/// With fewer blocks than this, a thread that decodes them costs more than it saves.
const MIN_BLOCKS_TO_READ_AHEAD: usize = 3;

/// How far a stream has come.
#[derive(Clone, Default)]
struct StreamPosition {
    /// How many of the task's stored blocks have been entered.
    blocks: usize,
    /// The serial that the next block has, if none is missing.
    serial: u32,
    /// The next record and the next slot of the current block.
    record: usize,
    slot: usize,
    /// How many facts, and how many execs among them, have been handed out.
    facts: usize,
    execs: usize,
    hits: u64,
    /// The events so far, and those before the latest item.
    events: u64,
    earlier_events: u64,
    nanos: u64,
    /// The last note was a gap, which covers whatever else is missing here.
    in_gap: bool,
}

#[derive(Clone)]
pub struct Stream<'t> {
    trace: &'t Trace,
    task: &'t RecordedTask,
    block: Arc<DecodedBlock>,
    at: StreamPosition,
    frames: Frames<RecordedFrame>,
    /// The last gap that the file only implies, by a block that is missing or damaged.
    implied_gap: Option<Note>,
    read_ahead: ReadAhead,
}

/// The task's blocks in order, from a thread that decodes them. A clone that looks ahead mostly
/// finds the next of them in the trace's cache.
#[derive(Default)]
struct ReadAhead(Option<Receiver<Result<Arc<DecodedBlock>, Damage>>>);

impl Clone for ReadAhead {
    fn clone(&self) -> ReadAhead {
        ReadAhead(None)
    }
}

pub enum StreamItem<'a> {
    Hit(Hit<'a>),
    Note(&'a Note),
}

/// One hit. It gives an event for each of its `probes`, and as `Captured` their variables' values.
#[derive(Clone, Copy)]
pub struct Hit<'a> {
    pub id: SiteId,
    pub site: &'a Site,
    pub step: FrameChange,
    slots: &'a [SlotRef],
    stream: &'a Stream<'a>,
}

/// Names the item that a stream has come to without borrowing it. `Stream::item` gives the item.
#[derive(Clone, Copy)]
pub(super) enum ItemRef {
    Hit(SiteId, FrameChange),
    /// An index into the block's other records.
    Note(usize),
    /// An index into the task's facts.
    Fact(usize),
    ImpliedGap,
}

impl Trace {
    /// A forked child's stream starts with its parent's frames. To learn those, the first such
    /// stream reads the parent up to its last fork.
    pub fn stream<'t>(&'t self, task: &'t RecordedTask) -> Stream<'t> {
        // The ancestors are read oldest first, since recursion could overflow our own stack.
        let mut unread = Vec::new();
        let mut child = task;
        while let Some(parent) = self.forked_from(child)
            && parent.forks.get().is_none()
        {
            unread.push(parent);
            child = parent;
        }
        for ancestor in unread.into_iter().rev() {
            let read = || self.stream(ancestor).frames_at_forks();
            ancestor.forks.get_or_init(read);
        }
        let inherited = self
            .forked_from(task)
            .and_then(|parent| parent.forks.get()?.get(&task.id));
        self.stream_with(
            task,
            StreamPosition::default(),
            inherited.cloned().unwrap_or_default(),
        )
    }

    /// A stream that goes on from one of the task's checkpoints, or without one from its start.
    pub(super) fn stream_from<'t>(
        &'t self,
        task: &'t RecordedTask,
        checkpoint: Option<&Checkpoint>,
    ) -> Stream<'t> {
        let Some(checkpoint) = checkpoint else {
            return self.stream(task);
        };
        let facts = task
            .facts
            .partition_point(|fact| fact.block <= checkpoint.block);
        let is_exec = |fact: &&Fact| matches!(fact.note, Note::Exec { .. });
        let is_behind = |stored: &StoredBlock| stored.header.origin.serial <= checkpoint.block;
        let at = StreamPosition {
            blocks: task.blocks.partition_point(is_behind),
            serial: checkpoint.block.saturating_add(1),
            record: 0,
            slot: 0,
            facts,
            execs: task.facts[..facts].iter().filter(is_exec).count(),
            hits: checkpoint.hits,
            events: checkpoint.events,
            earlier_events: checkpoint.events,
            nanos: checkpoint.nanos,
            in_gap: checkpoint.in_gap,
        };
        let frames = checkpoint.frames.map(|&history| RecordedFrame {
            history,
            entry: EntryValues::Unread(Arc::default()),
        });
        self.stream_with(task, at, frames)
    }

    fn stream_with<'t>(
        &'t self,
        task: &'t RecordedTask,
        at: StreamPosition,
        frames: Frames<RecordedFrame>,
    ) -> Stream<'t> {
        Stream {
            trace: self,
            task,
            block: Arc::default(),
            at,
            frames,
            implied_gap: None,
            read_ahead: ReadAhead::default(),
        }
    }

    fn follow_note(&self, note: &Note, frames: &mut Frames<RecordedFrame>) {
        let shape_of = |site: SiteId| Some(self.sites().get(site.0 as usize)?.shape());
        frames.follow_note(note, shape_of);
    }

    /// Reads the slot with the entry values of the frame that starts here, if it has one.
    fn entry_values(&self, start: FrameStart) -> Option<Box<[u64]>> {
        let blocks = &self.task(start.task)?.blocks;
        let after = blocks.partition_point(|it| it.header.origin.hits <= start.hits_before);
        let stored = blocks[..after].last()?;
        let block = self.block(stored).ok()?;
        let mut hits_to_pass = start.hits_before.checked_sub(stored.header.origin.hits)?;
        let mut slot = 0;
        for record in (0..).map_while(|index| block.record(index)) {
            let BlockRecord::Hit { site, .. } = record else {
                continue;
            };
            let site = self.summary(site);
            if hits_to_pass == 0 {
                let words = block.slots[slot + site.entry_slot? as usize].range();
                return Some(block.words[words].into());
            }
            hits_to_pass -= 1;
            slot += site.slots as usize;
        }
        None
    }

    fn forked_from(&self, child: &RecordedTask) -> Option<&RecordedTask> {
        match child.birth {
            Birth::Fork => self.task(child.parent?),
            _ => None,
        }
    }
}

impl<'t> Stream<'t> {
    #[inline]
    pub fn next(&mut self) -> Option<StreamItem<'_>> {
        let item = self.advance()?;
        Some(self.item(item))
    }

    /// A faster `next` for the usual case. It takes the next item only if that is a hit in the
    /// current block, outside any signal handler. `hit_at` gives the rest of the hit.
    #[inline(always)]
    pub fn next_plain_hit(&mut self) -> Option<(SiteId, FrameChange)> {
        match self.block.record(self.at.record)? {
            BlockRecord::Hit { site, frame } if self.frames.handlers() == 0 => {
                Some((site, self.take_hit(site, frame)))
            }
            _ => None,
        }
    }

    /// Has another thread decode the blocks to come. The stream must be dropped before the scope
    /// ends, or that thread waits for ever.
    pub fn read_ahead<'s>(&mut self, scope: &'s Scope<'s, '_>)
    where
        't: 's,
    {
        let trace = self.trace;
        let blocks = &self.task.blocks[self.at.blocks..];
        if blocks.len() < MIN_BLOCKS_TO_READ_AHEAD {
            return;
        }
        let (sender, receiver) = sync_channel(1);
        let decode_all = move || {
            for stored in blocks {
                if sender.send(trace.block(stored)).is_err() {
                    return;
                }
            }
        };
        // If there is no thread to be had, the stream decodes its own blocks.
        let thread = std::thread::Builder::new().spawn_scoped(scope, decode_all);
        if thread.is_ok() {
            self.read_ahead = ReadAhead(Some(receiver));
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

    pub fn trace(&self) -> &'t Trace {
        self.trace
    }

    /// How many events the task has had, with those of the latest item.
    #[inline]
    pub fn events(&self) -> u64 {
        self.at.events
    }

    /// The position of the latest item's first event. If it has none, that of the next event to come,
    /// but for its time.
    #[inline]
    pub fn position(&self) -> EventPosition {
        EventPosition {
            task: self.task.id,
            index: self.at.earlier_events,
            nanos: self.at.nanos,
        }
    }

    /// The serial of the block that has just been read to its end, if that is so.
    pub(super) fn finished_block(&mut self) -> Option<u32> {
        while let Some(BlockRecord::Other(index)) = self.block.record(self.at.record)
            && matches!(self.block.others[index], OtherRecord::Stamp { .. })
        {
            self.take_other(index);
        }
        let is_at_end = self.at.record > 0 && self.block.record(self.at.record).is_none();
        let stored = self.task.blocks[..self.at.blocks].last()?;
        is_at_end.then_some(stored.header.origin.serial)
    }

    /// `block` must be what `finished_block` has just given.
    pub(super) fn checkpoint(&self, block: u32, sites: SiteSet) -> Checkpoint {
        Checkpoint {
            task: self.task.id,
            block,
            hits: self.at.hits,
            events: self.at.events,
            nanos: self.at.nanos,
            in_gap: self.at.in_gap,
            sites,
            frames: self.frames.map(|frame| frame.history),
        }
    }

    /// The stack at the latest item.
    pub fn frames(&self) -> &Frames<RecordedFrame> {
        &self.frames
    }

    /// The symbol around an address of the process, and the offset into it.
    pub fn symbol(&self, addr: u64) -> Option<(&'t str, u64)> {
        let image = *self.task.images.get(self.at.execs)?;
        self.trace.images().symbol(image, self.at.nanos, addr)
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

    pub(super) fn block_bytes(&self) -> usize {
        self.block.bytes()
    }

    /// Frees the block. Nothing but `nanos` may be asked before `reload`.
    pub(super) fn unload(&mut self) {
        self.block = Arc::default();
    }

    /// Decodes the current block again. If that fails, returns the gap that takes its place.
    pub(super) fn reload(&mut self) -> Option<ItemRef> {
        let stored = self.task.blocks.get(self.at.blocks.checked_sub(1)?)?;
        self.set_block(self.trace.block(stored))
    }

    #[inline]
    pub(super) fn advance(&mut self) -> Option<ItemRef> {
        match self.block.record(self.at.record) {
            Some(BlockRecord::Hit { site, frame }) => {
                Some(ItemRef::Hit(site, self.take_hit(site, frame)))
            }
            _ => self.advance_slowly(),
        }
    }

    /// `item` must be what `advance` returned last.
    #[inline]
    pub(super) fn item(&self, item: ItemRef) -> StreamItem<'_> {
        match item {
            ItemRef::Hit(id, step) => StreamItem::Hit(self.hit_at(id, step)),
            ItemRef::Note(index) => match &self.block.others[index] {
                OtherRecord::Note(note) => StreamItem::Note(note),
                _ => unreachable!("the record was a note when it was found"),
            },
            ItemRef::Fact(index) => StreamItem::Note(&self.task.facts[index].note),
            ItemRef::ImpliedGap => {
                let gap = self.implied_gap.as_ref();
                StreamItem::Note(gap.expect("a gap is stored before it is handed out"))
            }
        }
    }

    #[inline(always)]
    fn take_hit(&mut self, id: SiteId, frame: u32) -> FrameChange {
        let site = self.trace.summary(id);
        let step = self.frames.step(id, site.shape, frame);
        let mut events = u64::from(site.probes);
        if site.has_guards {
            let probes = self.trace.site(id).probes.iter();
            events = probes.filter(|it| it.fires_after(step.previous)).count() as u64;
        }
        let here = FrameStart {
            task: self.task.id,
            hits_before: self.at.hits,
            events_before: self.at.events,
        };
        if let Some(frame) = self.frames.data_mut() {
            frame.history.follow(here, id, step, events);
        }
        self.count_events(events);
        if step.opened
            && let Some(index) = site.entry_slot
        {
            self.keep_entry_values(self.block.slots[self.at.slot + index as usize]);
        }
        self.at.record += 1;
        self.at.slot += site.slots as usize;
        self.block.prefetch_after(self.at.record, self.at.slot);
        self.at.hits = self.at.hits.wrapping_add(1);
        self.at.in_gap = false;
        step
    }

    #[inline(always)]
    fn count_events(&mut self, events: u64) {
        self.at.earlier_events = self.at.events;
        self.at.events = self.at.events.wrapping_add(events);
    }

    fn keep_entry_values(&mut self, slot: SlotRef) {
        let words = &self.block.words[slot.range()];
        if (1..=MAX_ENTRY_WORDS).contains(&words.len())
            && let Some(frame) = self.frames.data_mut()
        {
            frame.entry = EntryValues::Known(words.into());
        }
    }

    fn advance_slowly(&mut self) -> Option<ItemRef> {
        loop {
            let item = match self.block.record(self.at.record) {
                Some(BlockRecord::Hit { site, frame }) => {
                    Some(ItemRef::Hit(site, self.take_hit(site, frame)))
                }
                Some(BlockRecord::Other(index)) => self.take_other(index),
                None => match self.between_blocks() {
                    Some(item) => Some(item),
                    None if self.at.blocks < self.task.blocks.len() => self.enter_block(),
                    None => return self.after_last_block(),
                },
            };
            if item.is_some() {
                return item;
            }
        }
    }

    fn take_other(&mut self, index: usize) -> Option<ItemRef> {
        self.at.record += 1;
        match &self.block.others[index] {
            &OtherRecord::Stamp { nanos } => {
                self.at.nanos = self.at.nanos.max(nanos);
                None
            }
            OtherRecord::Note(note) => {
                self.trace.follow_note(note, &mut self.frames);
                self.at.in_gap = matches!(**note, Note::Gap { .. });
                let events = is_event(note).into();
                self.count_events(events);
                Some(ItemRef::Note(index))
            }
            OtherRecord::Fact => self.take_fact(),
        }
    }

    fn take_fact(&mut self) -> Option<ItemRef> {
        let index = self.at.facts;
        let fact = self.task.facts.get(index)?;
        self.at.facts += 1;
        if matches!(fact.note, Note::Exec { .. }) {
            self.at.execs += 1;
        }
        self.at.nanos = self.at.nanos.max(fact.nanos);
        self.trace.follow_note(&fact.note, &mut self.frames);
        self.count_events(is_event(&fact.note).into());
        Some(ItemRef::Fact(index))
    }

    /// What the missing blocks before the next stored one leave behind: their facts, and gaps.
    fn between_blocks(&mut self) -> Option<ItemRef> {
        let next_block = self.task.blocks.get(self.at.blocks);
        let next_origin = next_block.map(|stored| stored.header.origin);
        let hits_after_gap = if let Some(fact) = self.task.facts.get(self.at.facts)
            && next_origin.is_none_or(|next| fact.block < next.serial)
        {
            if fact.hits <= self.at.hits {
                return self.take_fact();
            }
            fact.hits
        } else {
            let next = next_origin.filter(|next| next.serial > self.at.serial)?;
            self.at.serial = next.serial;
            next.hits
        };
        let lost = hits_after_gap.saturating_sub(self.at.hits);
        self.at.hits = hits_after_gap;
        let reason = match self.trace.cut() {
            Some(cut) if next_block.is_none() => cut,
            _ => "--last kept only the end of the run",
        };
        Some(self.imply_gap(lost, reason.to_owned()))
    }

    /// Returns a gap if the block cannot be read.
    fn enter_block(&mut self) -> Option<ItemRef> {
        let stored = &self.task.blocks[self.at.blocks];
        let origin = stored.header.origin;
        self.at.blocks += 1;
        self.at.serial = origin.serial.saturating_add(1);
        self.at.record = 0;
        self.at.slot = 0;
        self.at.hits = origin.hits;
        self.at.nanos = self.at.nanos.max(origin.nanos);
        let decoded = match self.read_ahead.0.as_ref().map(Receiver::recv) {
            Some(Ok(decoded)) => decoded,
            _ => self.trace.block(stored),
        };
        self.set_block(decoded)
    }

    /// A damaged block is taken as an empty one, and the gap that stands for it is returned.
    fn set_block(&mut self, decoded: Result<Arc<DecodedBlock>, Damage>) -> Option<ItemRef> {
        match decoded {
            Ok(block) => {
                self.block = block;
                None
            }
            Err(damage) => {
                self.block = Arc::default();
                Some(self.imply_gap(0, format!("a block of the file is damaged: {damage}")))
            }
        }
    }

    /// A task that was not seen to end has a gap at the end of a trace that was cut.
    fn after_last_block(&mut self) -> Option<ItemRef> {
        if self.task.ending().is_some() || self.at.in_gap {
            return None;
        }
        let cut = self.trace.cut()?;
        Some(self.imply_gap(0, cut.to_owned()))
    }

    fn imply_gap(&mut self, lost: u64, reason: String) -> ItemRef {
        let gap = self.implied_gap.insert(Note::Gap { lost, reason });
        self.frames.note(gap);
        self.at.in_gap = true;
        self.count_events(1);
        ItemRef::ImpliedGap
    }

    /// Reads the task as far as is needed to know the frames that each child starts with.
    fn frames_at_forks(mut self) -> FxHashMap<TaskId, Frames<RecordedFrame>> {
        let (trace, task) = (self.trace, self.task);
        let mut inherited = FxHashMap::default();
        for (index, fact) in task.facts.iter().enumerate() {
            let Note::Spawn { child } = fact.note else {
                continue;
            };
            if trace.task(child).is_none_or(|it| it.birth != Birth::Fork) {
                continue;
            }
            let before = task.checkpoints.partition_point(|it| it.block < fact.block);
            let nearest = task.checkpoints[..before].last();
            if nearest.is_some_and(|it| it.block >= self.at.serial) {
                self = trace.stream_from(task, nearest);
            }
            while self.at.facts <= index && self.advance().is_some() {}
            inherited.insert(child, self.frames.clone());
        }
        inherited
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

    /// The position of the event of the probe with this index in `Site::probes`.
    #[inline]
    pub fn position_of(&self, probe: usize) -> EventPosition {
        let mut position = self.stream.position();
        let earlier = self.probes().take_while(|&(index, _)| index < probe);
        position.index = position.index.wrapping_add(earlier.count() as u64);
        position
    }

    /// What tells its frame from all others.
    pub fn frame_start(&self) -> Option<FrameStart> {
        self.stack().last()?.data.history.start
    }

    /// False only if the slot equals the last one in this stream with the same key. It is also
    /// true, now and then, of one that has not changed: each block starts afresh.
    #[inline]
    pub fn changed(&self, slot: usize) -> bool {
        self.slots.get(slot).is_some_and(|slot| slot.changed)
    }

    /// Slots of one stream that have the same version have the same words.
    #[inline]
    pub fn version(&self, slot: usize) -> u64 {
        let within_block = match self.slots.get(slot) {
            Some(slot) => slot.range().start as u64 + 1,
            None => 0,
        };
        ((self.stream.at.blocks as u64) << 32) | within_block
    }

    /// The words of a slot, for as long as the hit lives.
    #[inline]
    pub fn words(&self, slot: usize) -> &'a [u64] {
        let Some(slot) = self.slots.get(slot) else {
            return &[];
        };
        let words = &self.stream.block.words;
        prefetch_after(words, slot.range().end);
        &words[slot.range()]
    }

    /// Outermost first; the last is the frame of the hit.
    pub fn stack(&self) -> &'a [LiveFrame<RecordedFrame>] {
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
        match &self.stack().last()?.data.entry {
            EntryValues::Absent => None,
            EntryValues::Known(words) => Some(words),
            EntryValues::Unread(words) => words
                .get_or_init(|| self.stream.trace.entry_values(self.frame_start()?))
                .as_deref(),
        }
    }

    fn symbol(&self, addr: u64) -> Option<(&str, u64)> {
        self.stream.symbol(addr)
    }
}

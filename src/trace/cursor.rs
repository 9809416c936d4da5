//! Moves among the events of one task, forwards and backwards.
//!
//! Blocks can only be read forwards. So going back starts again at a checkpoint, and a search backwards
//! takes the stretches between checkpoints from the last to the first, and reads each forwards.

use super::index::Checkpoints;
use super::note::Note;
use super::position::{EventPosition, SiteSet};
use super::raw::SiteId;
use super::reader::Trace;
use super::site::{Probe, ProbeKind, Site};
use super::stream::{Hit, ItemRef, Stream, StreamItem};
use super::tasks::RecordedTask;
use crate::vars::{Role, Variable};
use std::ops::Range;

/// One event, for as long as its stream stands at it.
#[derive(Clone, Copy)]
pub struct Event<'a> {
    pub position: EventPosition,
    pub stream: &'a Stream<'a>,
    pub kind: EventKind<'a>,
}

#[derive(Clone, Copy)]
pub enum EventKind<'a> {
    Probe(FiredProbe<'a>),
    /// An input, a tracepoint or a gap.
    Note(&'a Note),
}

#[derive(Clone, Copy)]
pub struct FiredProbe<'a> {
    pub hit: Hit<'a>,
    /// Its place in `Site::probes`.
    pub index: usize,
    pub probe: &'a Probe,
}

impl FiredProbe<'_> {
    /// How many functions are running, this one and inlined ones included.
    pub fn depth(&self) -> usize {
        self.hit.step.depth + self.probe.inlined_into.len()
    }

    /// Whether the variable's memory still holds whatever was there before: it is ahead of the prologue or of its
    /// declaration.
    pub fn is_unset(&self, variable: &Variable) -> bool {
        if !variable.is_in_memory()
            || variable.role == Role::Static
            || self.probe.language.is_some()
        {
            return false;
        }
        if self.hit.site.entry && self.probe.kind == ProbeKind::Statement {
            return true;
        }
        // The head of a loop declares its variable, and is passed again.
        let trace = self.hit.stream().trace();
        let previous = self
            .hit
            .step
            .previous
            .and_then(|site| trace.site(site).probes.last());
        let has_run_line = previous.is_some_and(|previous| previous.line >= variable.line);
        let line = self.probe.line;
        variable.role == Role::Local
            && (variable.line > line || (variable.line == line && !has_run_line))
    }
}

impl<'a> Hit<'a> {
    /// The same as `probes`.
    #[inline]
    pub fn fired(&self) -> impl Iterator<Item = FiredProbe<'a>> + use<'a> {
        let hit = *self;
        self.probes()
            .map(move |(index, probe)| FiredProbe { hit, index, probe })
    }
}

impl<'a> Event<'a> {
    pub fn fired(&self) -> Option<FiredProbe<'a>> {
        match self.kind {
            EventKind::Probe(fired) => Some(fired),
            EventKind::Note(_) => None,
        }
    }
}

/// What is looked for among a task's events.
pub struct EventSearch<'s> {
    /// The indexes to look at.
    pub within: Range<u64>,
    /// Stretches that have none of these sites are passed over.
    pub sites: SiteSet,
    /// It is asked before each stretch. Once it holds, nothing is found.
    pub is_cancelled: &'s dyn Fn() -> bool,
}

impl EventSearch<'_> {
    pub fn new(within: Range<u64>, sites: SiteSet) -> EventSearch<'static> {
        EventSearch {
            within,
            sites,
            is_cancelled: &|| false,
        }
    }
}

pub struct Cursor<'t> {
    trace: &'t Trace,
    task: &'t RecordedTask,
    /// With the item that it has read last.
    reader: Option<(Stream<'t>, ItemRef)>,
}

impl Trace {
    pub fn cursor<'t>(&'t self, task: &'t RecordedTask) -> Cursor<'t> {
        Cursor {
            trace: self,
            task,
            reader: None,
        }
    }

    /// The sites that have a probe which passes.
    pub fn sites_where(&self, passes: impl Fn(&Site, &Probe) -> bool) -> SiteSet {
        let mut set = SiteSet::default();
        for (number, site) in (0..).zip(self.sites()) {
            if site.probes.iter().any(|probe| passes(site, probe)) {
                set.insert(SiteId(number));
            }
        }
        set
    }
}

impl<'t> Cursor<'t> {
    /// `None` if the task has no event with this index.
    pub fn seek(&mut self, index: u64) -> Option<Event<'_>> {
        let nearest = self.checkpoints().last_that(|it| it.events <= index);
        self.reader.take_if(|(stream, _)| {
            stream.position().index > index || nearest.is_some_and(|it| it.events > stream.events())
        });
        if self.reader.is_none() {
            let mut stream = self.trace.stream_from(self.task, nearest);
            let item = stream.advance()?;
            self.reader = Some((stream, item));
        }
        self.read_on_to(index)
    }

    /// For an index that is not before the item at hand.
    #[inline]
    fn read_on_to(&mut self, index: u64) -> Option<Event<'_>> {
        while let Some((stream, item)) = &mut self.reader
            && stream.events() <= index
        {
            match stream.advance() {
                Some(next) => *item = next,
                None => self.reader = None,
            }
        }
        let (stream, item) = self.reader.as_ref()?;
        let first = stream.position();
        let kind = match stream.item(*item) {
            StreamItem::Hit(hit) => {
                EventKind::Probe(hit.fired().nth(index.checked_sub(first.index)? as usize)?)
            }
            StreamItem::Note(note) => EventKind::Note(note),
        };
        Some(Event {
            position: EventPosition { index, ..first },
            stream,
            kind,
        })
    }

    /// The first event that passes. `passes` is shown them in order.
    pub fn first(
        &mut self,
        search: &EventSearch,
        mut passes: impl FnMut(&Event) -> bool,
    ) -> Option<EventPosition> {
        for stretch in self.stretches(search) {
            if (search.is_cancelled)() {
                return None;
            }
            self.seek(stretch.start)?;
            for index in stretch {
                let event = self.read_on_to(index)?;
                if passes(&event) {
                    return Some(event.position);
                }
            }
        }
        None
    }

    /// The last event that passes.
    pub fn last(
        &mut self,
        search: &EventSearch,
        mut passes: impl FnMut(&Event) -> bool,
    ) -> Option<EventPosition> {
        for stretch in self.stretches(search).into_iter().rev() {
            if (search.is_cancelled)() {
                return None;
            }
            let mut found = None;
            self.seek(stretch.start)?;
            for index in stretch {
                let event = self.read_on_to(index)?;
                if passes(&event) {
                    found = Some(event.position);
                }
            }
            if found.is_some() {
                return found;
            }
        }
        None
    }

    fn checkpoints(&self) -> Checkpoints<'t> {
        self.trace.checkpoints(self.task)
    }

    /// The parts of the searched range that lie between two checkpoints and may have one of its sites.
    fn stretches(&self, search: &EventSearch) -> Vec<Range<u64>> {
        let checkpoints = self.checkpoints();
        let end = search.within.end.min(self.trace.events_of(self.task));
        let mut start = search.within.start;
        let mut next = checkpoints.count_while(|it| it.events <= start);
        let mut stretches = Vec::new();
        while start < end {
            let checkpoint = checkpoints.get(next);
            let stretch = start..checkpoint.map_or(end, |it| it.events.min(end));
            start = stretch.end.max(start);
            next += 1;
            if !stretch.is_empty() && checkpoint.is_none_or(|it| search.sites.meets(&it.sites)) {
                stretches.push(stretch);
            }
        }
        stretches
    }
}

//! Counts a task's events and follows its stack while its hits are written, to make checkpoints.
//!
//! It must come to just what a `Stream` would on reading the same hits. A test holds the two together.

use super::checkpoint::{self, Checkpoint};
use super::frames::{Frames, SiteShape};
use super::note::Note;
use super::position::{FrameHistory, FrameStart, LatestEvent, SiteSet, is_event};
use super::raw::{SiteId, TaskId};
use super::site::Site;
use crate::base::LinkAddr;

/// What counting needs of a site at each hit.
#[derive(Clone, Copy)]
struct TalliedSite {
    shape: SiteShape,
    /// How many of its probes always fire.
    sure_events: u32,
    has_guards: bool,
    /// A hit here in the top frame leaves no trace of the frame's hit before it.
    is_plain: bool,
}

/// The sites that have been defined, by their numbers in the trace.
#[derive(Default)]
pub struct TalliedSites {
    sites: Vec<TalliedSite>,
    /// The `quiet_after` of each probe that has one. Those name sites by the recorder's ids.
    guards: Vec<Vec<Vec<SiteId>>>,
    ids: Vec<SiteId>,
}

impl TalliedSites {
    pub fn add(&mut self, id: SiteId, site: &Site) {
        let mut guards = Vec::new();
        for probe in &site.probes {
            if !probe.quiet_after.is_empty() {
                guards.push(probe.quiet_after.clone());
            }
        }
        let shape = site.shape();
        self.sites.push(TalliedSite {
            shape,
            sure_events: (site.probes.len() - guards.len()) as u32,
            has_guards: !guards.is_empty(),
            is_plain: !site.probes.is_empty() && guards.is_empty() && !shape.entry && shape.watched,
        });
        self.guards.push(guards);
        self.ids.push(id);
    }

    /// How many of a site's guarded probes fire after the `previous` watched site of their frame.
    fn guarded_events(&self, site: SiteId, previous: Option<SiteId>) -> u64 {
        let previous = previous.map(|previous| self.ids[previous.0 as usize]);
        let fires = |guard: &&Vec<SiteId>| previous.is_none_or(|id| !guard.contains(&id));
        self.guards[site.0 as usize].iter().filter(fires).count() as u64
    }
}

pub struct EventTally {
    pub frames: Frames<FrameHistory>,
    /// The address and the function of the frame of the last hit, unless a note has come since.
    top: Option<(u32, LinkAddr)>,
    /// The last hit, if it was plain and `frames` has not been told of it. Of a run of those only the last matters.
    untold: Option<SiteId>,
    /// The task, and its hits and events so far.
    so_far: FrameStart,
    /// The sum of those two at the last checkpoint.
    at_checkpoint: u64,
    /// `hits_before` at the last gap, until another note comes.
    gap_at: Option<u64>,
    /// A `SiteSet` with a byte for each bit, since storing a byte is faster than changing a bit.
    is_hit: Box<[bool; SiteSet::BITS]>,
}

impl EventTally {
    pub fn new(task: TaskId) -> EventTally {
        EventTally {
            frames: Frames::default(),
            top: None,
            untold: None,
            so_far: FrameStart {
                task,
                hits_before: 0,
                events_before: 0,
            },
            at_checkpoint: 0,
            gap_at: None,
            is_hit: Box::new([false; SiteSet::BITS]),
        }
    }

    /// `number` is that of the site in the trace.
    #[inline(always)]
    pub fn hit(&mut self, sites: &TalliedSites, number: u32, frame: u32) {
        let (id, site) = (SiteId(number), &sites.sites[number as usize]);
        self.is_hit[number as usize % SiteSet::BITS] = true;
        if site.is_plain && self.top == Some((frame, site.shape.body)) {
            self.untold = Some(id);
            self.so_far.hits_before += 1;
            self.so_far.events_before += u64::from(site.sure_events);
        } else {
            self.other_hit(sites, id, frame);
        }
    }

    #[inline(never)]
    fn other_hit(&mut self, sites: &TalliedSites, id: SiteId, frame: u32) {
        self.tell_frames(sites);
        let site = &sites.sites[id.0 as usize];
        let step = self.frames.step(id, site.shape, frame);
        let mut events = u64::from(site.sure_events);
        if site.has_guards {
            events += sites.guarded_events(id, step.previous);
        }
        if let Some(history) = self.frames.data_mut() {
            history.follow(self.so_far, id, step, events);
        }
        self.so_far.hits_before += 1;
        self.so_far.events_before += events;
        self.top = Some((frame, site.shape.body));
    }

    #[inline(always)]
    fn tell_frames(&mut self, sites: &TalliedSites) {
        if let Some(site) = self.untold.take()
            && let Some(history) = self.frames.stay(site, sites.sites[site.0 as usize].shape)
        {
            history.latest = Some(LatestEvent {
                task: self.so_far.task,
                index: self.so_far.events_before - 1,
                site,
            });
        }
    }

    /// `is_fact` says that it is stored among the definitions.
    pub fn note(&mut self, sites: &TalliedSites, note: &Note, is_fact: bool) {
        self.tell_frames(sites);
        self.top = None;
        let shape_of = |site: SiteId| Some(sites.sites.get(site.0 as usize)?.shape);
        self.frames.follow_note(note, shape_of);
        self.so_far.events_before += u64::from(is_event(note));
        if !is_fact {
            self.gap_at = matches!(note, Note::Gap { .. }).then_some(self.so_far.hits_before);
        }
        // Nothing is read from the stack of a task that has ended.
        if matches!(note, Note::End { .. }) {
            self.frames = Frames::default();
        }
    }

    pub fn is_due(&self) -> bool {
        let FrameStart {
            hits_before,
            events_before,
            ..
        } = self.so_far;
        let distance = hits_before + events_before - self.at_checkpoint;
        checkpoint::is_due(distance, self.frames.count())
    }

    /// The checkpoint after the block with this serial, which has ended at `nanos`.
    pub fn checkpoint(&mut self, tallied: &TalliedSites, block: u32, nanos: u64) -> Checkpoint {
        self.tell_frames(tallied);
        let mut sites = SiteSet::default();
        for (bit, is_hit) in (0..).zip(self.is_hit.iter_mut()) {
            if std::mem::take(is_hit) {
                sites.insert(SiteId(bit));
            }
        }
        let (hits, events) = (self.so_far.hits_before, self.so_far.events_before);
        self.at_checkpoint = hits + events;
        Checkpoint {
            task: self.so_far.task,
            block,
            hits,
            events,
            nanos,
            in_gap: self.gap_at == Some(hits),
            sites,
            frames: self.frames.clone(),
        }
    }
}

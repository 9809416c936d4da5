//! The last value of a variable that the optimiser has since dropped.
//!
//! An optimised program keeps a variable only while it needs it, so at most lines most variables are
//! `?`. An earlier event of the same call often had the value. That is what the variable was then: a
//! line that assigned to it may have been optimised away since, so it is always marked as the last one
//! seen, and never given as the present value.
//!
//! A reader that goes through the events in order shows each to `observe`. For what came before the
//! first of those, the task is searched backwards, once for each variable of each frame.

use super::cursor::{Event, EventSearch, FiredProbe};
use super::position::FrameStart;
use super::raw::{SiteId, TaskId};
use super::reader::Trace;
use super::site::Probe;
use crate::vars::{Captured, Data, Value, Variable};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use std::hash::BuildHasher;

/// The same for a variable at all probes of its function, or of one inlined instance of that.
type VariableKey = u64;

fn key_of(probe: &Probe, variable: &Variable) -> VariableKey {
    FxBuildHasher.hash_one((
        &probe.function,
        &probe.inlined_into,
        &variable.name,
        variable.line,
    ))
}

/// What one event captured of one variable.
struct Sighting<'t> {
    probe: &'t Probe,
    variable: &'t Variable,
    words: Vec<u64>,
}

#[derive(Default)]
struct FrameSightings<'t> {
    start: Option<FrameStart>,
    /// `None` for a variable that has been searched for in vain.
    by_variable: FxHashMap<VariableKey, Option<Sighting<'t>>>,
    /// The deepest that any of those is inlined.
    inlined: usize,
}

struct TaskSightings<'t> {
    /// The index of the first event that was observed.
    since: u64,
    /// Outermost first.
    frames: Vec<FrameSightings<'t>>,
}

pub struct LastSeen<'t> {
    trace: &'t Trace,
    /// Without this, only what has been observed counts.
    pub searches: bool,
    /// The variables that some probe of interest lacks. Only those are remembered.
    dropped: FxHashSet<VariableKey>,
    /// By site and probe, those of them that it has.
    present: FxHashMap<(SiteId, usize), Vec<(VariableKey, &'t Variable)>>,
    tasks: FxHashMap<TaskId, TaskSightings<'t>>,
}

impl<'t> LastSeen<'t> {
    /// `is_of_interest` says at which probes `value` will be asked.
    pub fn new(trace: &'t Trace, is_of_interest: impl Fn(&Probe) -> bool) -> LastSeen<'t> {
        let mut dropped = FxHashSet::default();
        for probe in trace.sites().iter().flat_map(|site| &site.probes) {
            if is_of_interest(probe) {
                let absent = probe.variables.iter().filter(|it| it.is_optimised_out());
                dropped.extend(absent.map(|variable| key_of(probe, variable)));
            }
        }
        LastSeen {
            dropped,
            ..LastSeen::by_searching(trace)
        }
    }

    /// For a reader that observes nothing, and only asks.
    pub fn by_searching(trace: &'t Trace) -> LastSeen<'t> {
        LastSeen {
            trace,
            searches: true,
            dropped: FxHashSet::default(),
            present: FxHashMap::default(),
            tasks: FxHashMap::default(),
        }
    }

    /// To be called when some events are left unobserved.
    pub fn forget_all(&mut self) {
        self.tasks.clear();
    }

    /// To be called when the task has ended.
    pub fn forget(&mut self, task: TaskId) {
        self.tasks.remove(&task);
    }

    pub fn observe(&mut self, fired: &FiredProbe) {
        if self.dropped.is_empty() {
            return;
        }
        let probe = &self.trace.site(fired.hit.id).probes[fired.index];
        let present = self
            .present
            .entry((fired.hit.id, fired.index))
            .or_insert_with(|| {
                let present = probe.variables.iter().filter(|it| !it.is_optimised_out());
                let keyed = present.map(|variable| (key_of(probe, variable), variable));
                keyed
                    .filter(|(key, _)| self.dropped.contains(key))
                    .collect()
            });
        let frame = task_of(&mut self.tasks, fired).frame_of(fired);
        // An inlined function's call has ended once a line outside it runs.
        if frame.inlined > probe.inlined_into.len() {
            frame.inlined = probe.inlined_into.len();
            for sighting in frame.by_variable.values_mut() {
                sighting.take_if(|it| it.probe.inlined_into.len() > frame.inlined);
            }
        }
        for &(key, variable) in present.iter() {
            let sighting = frame.by_variable.entry(key).or_default();
            let mut words = sighting.take().map(|it| it.words).unwrap_or_default();
            words.clear();
            words.extend_from_slice(words_of(fired, variable));
            *sighting = Some(Sighting {
                probe,
                variable,
                words,
            });
            frame.inlined = probe.inlined_into.len();
        }
    }

    /// The last value of a variable of the event's probe, if that is optimised out here and was seen
    /// earlier in the call.
    pub fn value(&mut self, fired: &FiredProbe, variable: &Variable) -> Option<Value> {
        if !variable.is_optimised_out() {
            return None;
        }
        let trace = self.trace;
        let key = key_of(fired.probe, variable);
        let task = task_of(&mut self.tasks, fired);
        let since = if self.searches { task.since } else { 0 };
        let frame = task.frame_of(fired);
        let search = || search_back(trace, fired, key, since);
        let sighting = frame
            .by_variable
            .entry(key)
            .or_insert_with(search)
            .as_ref()?;
        frame.inlined = frame.inlined.max(sighting.probe.inlined_into.len());
        let value = sighting
            .variable
            .value(trace.types(), &Recalled { sighting, fired });
        (!matches!(value.data, Data::Absent(_))).then_some(value)
    }
}

fn task_of<'a, 't>(
    tasks: &'a mut FxHashMap<TaskId, TaskSightings<'t>>,
    fired: &FiredProbe,
) -> &'a mut TaskSightings<'t> {
    let id = fired.hit.stream().task().id;
    tasks.entry(id).or_insert_with(|| TaskSightings {
        since: fired.hit.position_of(fired.index).index,
        frames: Vec::new(),
    })
}

impl<'t> TaskSightings<'t> {
    fn frame_of(&mut self, fired: &FiredProbe) -> &mut FrameSightings<'t> {
        let depth = fired.hit.step.depth;
        self.frames.resize_with(depth, FrameSightings::default);
        let frame = &mut self.frames[depth - 1];
        let start = fired.hit.frame_start();
        // A goroutine's frames have no start once it has changed threads, and so cannot be told apart.
        if frame.start != start || start.is_none() {
            *frame = FrameSightings {
                start,
                ..FrameSightings::default()
            };
        }
        frame
    }
}

fn words_of<'a>(fired: &FiredProbe<'a>, variable: &Variable) -> &'a [u64] {
    variable.slot().map_or(&[], |slot| fired.hit.words(slot))
}

/// Looks at the events of the same call before `since`.
fn search_back<'t>(
    trace: &'t Trace,
    fired: &FiredProbe,
    key: VariableKey,
    since: u64,
) -> Option<Sighting<'t>> {
    let start = fired.hit.frame_start()?;
    let task = trace.task(fired.hit.stream().task().id)?;
    let first = if start.task == task.id {
        start.events_before
    } else {
        0
    };
    if first >= since {
        return None;
    }
    let inlined = fired.probe.inlined_into.len();
    let present_in = |probe: &'t Probe| {
        let mut variables = probe.variables.iter();
        variables.find(|it| !it.is_optimised_out() && key_of(probe, it) == key)
    };
    // The search ends at an event that has the variable, or that lies outside its inlined function.
    let mut ends = FxHashSet::default();
    for (number, site) in (0..).zip(trace.sites()) {
        for (index, probe) in site.probes.iter().enumerate() {
            let is_end = || probe.inlined_into.len() < inlined || present_in(probe).is_some();
            if site.body == fired.hit.site.body && is_end() {
                ends.insert((SiteId(number), index));
            }
        }
    }
    let search = EventSearch::new(first..since, ends.iter().map(|&(site, _)| site).collect());
    let is_end = |event: &Event| {
        event.fired().is_some_and(|it| {
            it.hit.frame_start() == Some(start) && ends.contains(&(it.hit.id, it.index))
        })
    };
    let mut cursor = trace.cursor(task);
    let found = cursor.last(&search, is_end)?;
    let found = cursor.seek(found.index)?.fired()?;
    let probe = &trace.site(found.hit.id).probes[found.index];
    let variable = present_in(probe)?;
    Some(Sighting {
        probe,
        variable,
        words: words_of(&found, variable).to_vec(),
    })
}

/// A sighting as a capture. The entry values and the symbols are the same throughout a call.
struct Recalled<'a> {
    sighting: &'a Sighting<'a>,
    fired: &'a FiredProbe<'a>,
}

impl Captured for Recalled<'_> {
    fn slot(&self, _: usize) -> &[u64] {
        &self.sighting.words
    }

    fn entry_slot(&self) -> Option<&[u64]> {
        self.fired.hit.entry_slot()
    }

    fn symbol(&self, addr: u64) -> Option<(&str, u64)> {
        self.fired.hit.symbol(addr)
    }
}

//! Finds the events at which calls begin, and counts the calls of each function.
//!
//! A real call begins at the first event of its frame. An inlined one leaves no frame. It begins when a
//! frame comes from outside the inlined instance to the line at which the run first entered it. The
//! optimiser also mixes an instance's other lines with its caller's, and those begin no call, unless
//! the frame has not been in the instance yet.

use super::cursor::FiredProbe;
use super::position::FrameStart;
use super::raw::{SiteId, TaskId};
use super::reader::Trace;
use super::site::{Probe, Site};
use crate::base::LinkAddr;
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// Stands for one inlined instance of a function.
type InstanceId = usize;

/// One of the functions that a probe lies in.
struct Level<'t> {
    function: &'t str,
    /// Of the probe, or of the call that leads to it.
    line: u32,
    /// `None` for the machine function.
    instance: Option<InstanceId>,
}

#[derive(Default)]
struct FrameCalls {
    start: Option<FrameStart>,
    /// The instances around its last event, and all that it has been in.
    current: Vec<InstanceId>,
    entered: Vec<InstanceId>,
}

#[derive(Clone, Copy)]
pub struct Call<'t> {
    pub function: &'t str,
    /// Counts the calls of the function in all tasks, from 1.
    pub ordinal: u64,
    /// How many of the functions around the event lie outside this one, within its frame.
    pub level: usize,
    /// The event lies in this function itself, and not in one that is inlined into it.
    pub is_innermost: bool,
}

#[derive(PartialEq, Eq, Hash)]
struct InstanceName<'t> {
    module: &'t str,
    body: LinkAddr,
    function: &'t str,
    callers: &'t [(Arc<str>, u32)],
}

pub struct CallCounter<'t> {
    trace: &'t Trace,
    /// By site and probe, outermost first.
    levels: Vec<Vec<Vec<Level<'t>>>>,
    /// By instance, the line at which the run first entered it.
    first_lines: Vec<u32>,
    tasks: FxHashMap<TaskId, Vec<FrameCalls>>,
    counts: FxHashMap<&'t str, u64>,
    begun: Vec<Call<'t>>,
}

impl<'t> CallCounter<'t> {
    pub fn new(trace: &'t Trace) -> CallCounter<'t> {
        let mut instances = FxHashMap::default();
        let mut first_lines = Vec::new();
        let mut levels = Vec::new();
        // Sites are numbered in the order of their first hits.
        for site in trace.sites() {
            let of_probe = |probe| levels_of(site, probe, &mut instances, &mut first_lines);
            levels.push(site.probes.iter().map(of_probe).collect());
        }
        CallCounter {
            trace,
            levels,
            first_lines,
            tasks: FxHashMap::default(),
            counts: FxHashMap::default(),
            begun: Vec::new(),
        }
    }

    /// To be given every event of every task, in time order. Returns the calls that begin at this one,
    /// outermost first.
    pub fn follow(&mut self, fired: &FiredProbe) -> &[Call<'t>] {
        let position = fired.hit.position_of(fired.index);
        let frames = self.tasks.entry(position.task).or_default();
        let depth = fired.hit.step.depth;
        frames.resize_with(depth, FrameCalls::default);
        let frame = &mut frames[depth - 1];
        let start = fired.hit.frame_start();
        let levels = &self.levels[fired.hit.id.0 as usize][fired.index];
        let is_other_frame = frame.start != start;
        // A frame that is inherited or resumed has had its first event already.
        let is_new_frame = is_other_frame
            && !fired.hit.step.has_resumed()
            && start.is_some_and(|start| start.task == position.task);
        if is_other_frame {
            frame.start = start;
            frame.current.clear();
            frame.entered.clear();
        }
        self.begun.clear();
        for (index, level) in levels.iter().enumerate() {
            let begins = match level.instance {
                None => is_new_frame,
                Some(_) if is_other_frame && !is_new_frame => false,
                Some(id) if frame.current.contains(&id) => false,
                Some(id) => !frame.entered.contains(&id) || self.first_lines[id] == level.line,
            };
            if let Some(id) = level.instance.filter(|id| !frame.entered.contains(id)) {
                frame.entered.push(id);
            }
            if begins {
                let count = self.counts.entry(level.function).or_default();
                *count += 1;
                self.begun.push(Call {
                    function: level.function,
                    ordinal: *count,
                    level: index,
                    is_innermost: index + 1 == levels.len(),
                });
            }
        }
        frame.current.clear();
        frame
            .current
            .extend(levels.iter().filter_map(|it| it.instance));
        &self.begun
    }

    /// To be called when the task has ended.
    pub fn forget(&mut self, task: TaskId) {
        self.tasks.remove(&task);
    }

    /// Whether two probes lie in the same function or instance at this level.
    pub fn share_level(&self, probes: [(SiteId, usize); 2], level: usize) -> bool {
        let [first, second] = probes.map(|(site, probe)| {
            let levels = &self.levels[site.0 as usize][probe];
            levels
                .get(level)
                .map(|it| (it.instance, self.trace.site(site).body))
        });
        first.is_some() && first == second
    }
}

fn levels_of<'t>(
    site: &'t Site,
    probe: &'t Probe,
    instances: &mut FxHashMap<InstanceName<'t>, InstanceId>,
    first_lines: &mut Vec<u32>,
) -> Vec<Level<'t>> {
    let mut levels: Vec<Level> = Vec::new();
    for outer in (0..=probe.inlined_into.len()).rev() {
        let (function, line) = match outer.checked_sub(1) {
            Some(index) => (&*probe.inlined_into[index].0, probe.inlined_into[index].1),
            None => (&*probe.function, probe.line),
        };
        // gcc splits a function in two, and then inlines one part into the other.
        if levels.last().is_some_and(|last| last.function == function) {
            continue;
        }
        let callers = &probe.inlined_into[outer..];
        let mut instance = None;
        if !callers.is_empty() {
            let name = InstanceName {
                module: &site.module,
                body: site.body,
                function,
                callers,
            };
            instance = Some(*instances.entry(name).or_insert_with(|| {
                first_lines.push(line);
                first_lines.len() - 1
            }));
        }
        levels.push(Level {
            function,
            line,
            instance,
        });
    }
    levels
}

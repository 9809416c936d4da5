//! Finds the event that a move leads to.
//!
//! Steps stay in their thread, as in a debugger. A search for a line, a text or the change of a global
//! looks in all threads, and takes the event that is nearest in time.

use super::run::Run;
use crate::base::base_name;
use crate::show::{FilePattern, describe_note, path_within};
use crate::trace::{
    Event, EventKind, EventPosition, EventSearch, Probe, RecordedTask, Site, SiteSet, StreamItem,
    Trace,
};
use crate::vars::{Data, Variable};

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Forwards,
    Backwards,
}

pub struct Mover<'a, 't> {
    pub run: &'a Run<'t>,
    pub direction: Direction,
    pub is_cancelled: &'a dyn Fn() -> bool,
}

impl<'t> Mover<'_, 't> {
    pub fn step(&self) -> Option<EventPosition> {
        let index = match self.direction {
            Direction::Forwards => self.run.position.index + 1,
            Direction::Backwards => self.run.position.index.checked_sub(1)?,
        };
        Some(self.run.trace.cursor(self.run.task).seek(index)?.position)
    }

    /// The next statement of the chosen frame, or of a caller once that has ended.
    pub fn step_over(&self) -> Option<EventPosition> {
        self.to_depth(self.depth())
    }

    /// Forwards, the caller's next statement. Backwards, the one that made the call.
    pub fn step_out(&self) -> Option<EventPosition> {
        self.to_depth(self.depth().checked_sub(1)?)
    }

    fn depth(&self) -> usize {
        let of_frame = || self.run.frame().map_or(usize::MAX, |frame| frame.depth);
        self.run
            .frame_event
            .as_ref()
            .map_or_else(of_frame, |event| event.depth)
    }

    fn to_depth(&self, depth: usize) -> Option<EventPosition> {
        let passes = |event: &Event| event.fired().is_some_and(|it| it.depth() <= depth);
        self.in_task(self.run.task, SiteSet::ALL, &passes)
    }

    pub fn hit_of(&self, line: &FilePattern) -> Option<EventPosition> {
        let sites = self.run.trace.sites_where(|_, probe| line.accepts(probe));
        let passes = |event: &Event| event.fired().is_some_and(|it| line.accepts(it.probe));
        self.in_any(self.run.trace.tasks().iter(), sites, &passes)
    }

    /// The text may be in a function's name, a place, a source line, a `name=value` or an input.
    pub fn text(&self, wanted: &str) -> Option<EventPosition> {
        let trace = self.run.trace;
        let is_in_code = |probe: &Probe| {
            probe.function.contains(wanted)
                || format!("{}:{}", base_name(&probe.file), probe.line).contains(wanted)
                || probe
                    .text
                    .as_ref()
                    .is_some_and(|text| text.contains(wanted))
        };
        let of_site = |site: &Site| site.probes.iter().map(is_in_code).collect();
        let in_code: Vec<Vec<bool>> = trace.sites().iter().map(of_site).collect();
        let passes = |event: &Event| match event.kind {
            EventKind::Note(note) => {
                describe_note(event.stream, note).is_some_and(|it| it.contains(wanted))
            }
            EventKind::Probe(fired) => {
                in_code[fired.hit.id.0 as usize][fired.index]
                    || fired.probe.variables_and_globals().any(|variable| {
                        let value = variable.value(trace.types(), &fired.hit);
                        format!("{}={value}", variable.name).contains(wanted)
                    })
            }
        };
        self.in_any(trace.tasks().iter(), SiteSet::ALL, &passes)
    }

    /// Backwards, the statement that gave a variable of the chosen frame its value: the last at which it
    /// had another. Forwards, the first event at which it has another. `name` may be a path.
    pub fn change_of(&self, name: &str) -> Result<Option<EventPosition>, String> {
        let (run, trace) = (self.run, self.run.trace);
        let unknown = || format!("`{name}` has no value here");
        let frame = run.frame_event.as_ref().ok_or_else(unknown)?;
        let mut variables = frame.probe.variables_and_globals().zip(&run.variables);
        let (declared, row) = variables
            .find(|(it, row)| row.name == name || path_within(name, it).is_some())
            .ok_or_else(unknown)?;
        let path = path_within(name, declared).unwrap_or_default();
        let now = row
            .last_seen
            .as_ref()
            .unwrap_or(&row.value)
            .part(path)
            .ok_or_else(unknown)?;
        let now = now.value.to_string();
        let is_same = |probe: &Probe, variable: &Variable| {
            variable.name == declared.name
                && variable.line == declared.line
                && (row.is_static || probe.function == frame.probe.function)
        };
        let sites = trace
            .sites_where(|_, probe| probe.variables_and_globals().any(|it| is_same(probe, it)));
        let passes = |event: &Event| {
            let fired = event
                .fired()
                .filter(|it| row.is_static || it.hit.frame_start() == frame.start);
            fired.is_some_and(|fired| {
                let variable = fired
                    .probe
                    .variables_and_globals()
                    .find(|it| is_same(fired.probe, it));
                let whole = variable.map(|it| it.value(trace.types(), &fired.hit));
                let part = whole.as_ref().and_then(|whole| whole.part(path));
                part.is_some_and(|it| {
                    !matches!(it.value.data, Data::Absent(_)) && it.value.to_string() != now
                })
            })
        };
        if row.is_static {
            return Ok(self.in_any(trace.process_of(run.task), sites, &passes));
        }
        Ok(self.in_task(run.task, sites, &passes))
    }

    /// The event of the next thread that has any, at about the same time.
    pub fn other_thread(&self) -> Option<EventPosition> {
        let trace = self.run.trace;
        let own = trace
            .tasks()
            .iter()
            .position(|task| task.id == self.run.task.id)?;
        let mut others: Vec<&RecordedTask> = trace.tasks()[own + 1..]
            .iter()
            .chain(&trace.tasks()[..own])
            .collect();
        if self.direction == Direction::Backwards {
            others.reverse();
        }
        let task = others.into_iter().find(|task| trace.events_of(task) > 0)?;
        let index = trace.events_by(task, self.run.position).saturating_sub(1);
        Some(trace.cursor(task).seek(index)?.position)
    }

    fn in_any(
        &self,
        tasks: impl Iterator<Item = &'t RecordedTask>,
        sites: SiteSet,
        passes: &dyn Fn(&Event) -> bool,
    ) -> Option<EventPosition> {
        let found = tasks
            .enumerate()
            .filter_map(|(order, task)| Some((order, self.in_task(task, sites, passes)?)));
        let moment = |(order, found): &(usize, EventPosition)| (found.nanos, *order);
        let nearest = match self.direction {
            Direction::Forwards => found.min_by_key(moment),
            Direction::Backwards => found.max_by_key(moment),
        };
        // A search that was cancelled may have missed a nearer one.
        nearest
            .map(|(_, found)| found)
            .filter(|_| !(self.is_cancelled)())
    }

    fn in_task(
        &self,
        task: &RecordedTask,
        sites: SiteSet,
        passes: &dyn Fn(&Event) -> bool,
    ) -> Option<EventPosition> {
        let (trace, here) = (self.run.trace, self.run.position);
        let (before, after) = if task.id == here.task {
            (here.index, here.index + 1)
        } else {
            let earlier = trace.events_by(task, here);
            (earlier, earlier)
        };
        let search = |within| EventSearch {
            within,
            sites,
            is_cancelled: self.is_cancelled,
        };
        match self.direction {
            Direction::Forwards => trace.cursor(task).first(&search(after..u64::MAX), passes),
            Direction::Backwards => trace.cursor(task).last(&search(0..before), passes),
        }
    }
}

/// The first event of traced code, since the loader's inputs come before it. Without any, the first event.
pub fn first_statement(trace: &Trace) -> Option<EventPosition> {
    let mut merged = trace.merged(trace.tasks());
    while !trace.sites().is_empty()
        && let Some((stream, item)) = merged.next()
    {
        if matches!(item, StreamItem::Hit(hit) if hit.probes().next().is_some()) {
            return Some(stream.position());
        }
    }
    trace.position_of(1)
}

//! The frames at one event.
//!
//! A frame is shown by its own last event: in a caller, the statement that made the call, with the
//! values that it had as that began.

use super::filter::probes_of;
use crate::trace::raw::TaskId;
use crate::trace::{Event, EventSearch, FrameStart, Probe, Site, Trace};

#[derive(Clone, Copy)]
pub struct StackFrame<'t> {
    pub site: &'t Site,
    pub function: &'t str,
    pub file: &'t str,
    pub line: u32,
    /// How many functions are running, up to this one.
    pub depth: usize,
    /// The probe of the machine frame's last event.
    probe: &'t Probe,
    /// How many of the functions around that are inlined into this one.
    inner_functions: usize,
    start: Option<FrameStart>,
    /// The task and the index of that event.
    latest: Option<(TaskId, u64)>,
}

/// Innermost first.
pub fn frames_at<'t>(trace: &'t Trace, event: &Event) -> Vec<StackFrame<'t>> {
    let stack = event.stream.frames().stack();
    let mut frames: Vec<StackFrame> = Vec::new();
    for (index, frame) in stack.iter().enumerate() {
        let history = frame.data.history;
        let fired = event.fired().filter(|_| index + 1 == stack.len());
        let site = trace.site(history.latest.map_or(frame.site, |latest| latest.site));
        let (probe, latest) = match fired {
            Some(fired) => (
                site.probes.get(fired.index),
                Some((event.position.task, event.position.index)),
            ),
            None if frame.returned => continue,
            None => (
                site.probes.last(),
                history.latest.map(|it| (it.task, it.index)),
            ),
        };
        let Some(probe) = probe else {
            continue;
        };
        for inner_functions in (0..=probe.inlined_into.len()).rev() {
            let (function, file, line) = match inner_functions.checked_sub(1) {
                None => (&*probe.function, &*probe.file, probe.line),
                Some(caller) => {
                    let (function, line) = &probe.inlined_into[caller];
                    (&**function, "", *line)
                }
            };
            frames.push(StackFrame {
                site,
                function,
                file,
                line,
                depth: frames.len() + 1,
                probe,
                inner_functions,
                start: history.start,
                latest,
            });
        }
    }
    frames.reverse();
    frames
}

impl<'t> StackFrame<'t> {
    /// A trace has the line of an inlined call, but its file only if the caller has run a line of its own.
    pub fn with_file(mut self, trace: &'t Trace) -> StackFrame<'t> {
        if self.is_inlining() {
            let own = probes_of(trace).find(|probe| self.is_own_probe(probe));
            self.file = own.map_or("", |probe| &probe.file);
        }
        self
    }

    /// Whether the function that it calls is inlined into it.
    pub fn is_inlining(&self) -> bool {
        self.inner_functions > 0
    }

    /// The task and the index of its last event. `None` if that is not at its present line, as when the
    /// optimiser has left nothing of the statement around an inlined call.
    pub fn event(&self, trace: &Trace) -> Option<(TaskId, u64)> {
        let (task, latest) = self.latest?;
        if !self.is_inlining() {
            return self.latest;
        }
        let first = self
            .start
            .filter(|it| it.task == task)
            .map_or(0, |it| it.events_before);
        let sites = trace
            .sites_where(|site, probe| site.body == self.site.body && self.is_own_probe(probe));
        let mut line = 0;
        let found = trace.cursor(trace.task(task)?).last(
            &EventSearch::new(first..latest, sites),
            |event| {
                let own = event
                    .fired()
                    .filter(|it| it.hit.frame_start() == self.start && self.is_own_probe(it.probe));
                line = own.map_or(line, |it| it.probe.line);
                own.is_some()
            },
        )?;
        (line == self.line).then_some((task, found.index))
    }

    fn is_own_probe(&self, probe: &Probe) -> bool {
        *probe.function == *self.function
            && probe.inlined_into[..] == self.probe.inlined_into[self.inner_functions..]
    }
}

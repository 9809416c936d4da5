//! Which events are shown.

use super::error::Error;
use crate::base::base_name;
use crate::matcher::{Glob, names_function, nearest_names};
use crate::trace::raw::{SiteId, TaskId};
use crate::trace::{Hit, Merged, Probe, RecordedTask, Stream, Trace};
use rustc_hash::FxHashSet;
use std::collections::BTreeSet;
use std::ops::RangeInclusive;

/// Enough to choose from, and few enough for one line.
const MAX_SUGGESTIONS: usize = 8;

/// `FILE`, `FILE:LINE` or `FILE:FIRST-LAST`
pub struct FilePattern {
    pub glob: Glob,
    pub lines: Option<RangeInclusive<u32>>,
}

impl FilePattern {
    pub fn new(text: &str) -> FilePattern {
        let with_lines = || {
            let (file, lines) = text.rsplit_once(':')?;
            let (first, last) = lines.split_once('-').unwrap_or((lines, lines));
            Some((file, Some(first.parse().ok()?..=last.parse().ok()?)))
        };
        let (file, lines) = with_lines().unwrap_or((text, None));
        FilePattern {
            lines,
            ..FilePattern::whole(file)
        }
    }

    pub fn whole(file: &str) -> FilePattern {
        FilePattern {
            glob: Glob::new(file),
            lines: None,
        }
    }

    pub fn has_line(&self, line: u32) -> bool {
        self.lines
            .as_ref()
            .is_none_or(|lines| lines.contains(&line))
    }

    pub fn accepts(&self, probe: &Probe) -> bool {
        self.has_line(probe.line) && self.glob.matches_path(&probe.file)
    }

    /// Why no event of the trace is at this place, if none is.
    pub fn explain_no_match(&self, trace: &Trace) -> Option<String> {
        let glob = &self.glob;
        let in_file = probes_of(trace).filter(|probe| glob.matches_path(&probe.file));
        let lines: BTreeSet<u32> = in_file.map(|probe| probe.line).collect();
        if lines.is_empty() {
            let files = probes_of(trace).map(|probe| base_name(&probe.file));
            return Some(format!(
                "no line of a file `{glob}` ran{}",
                suggest(glob.as_str(), files)
            ));
        }
        let wanted = self.lines.clone()?;
        if lines.iter().any(|line| wanted.contains(line)) {
            return None;
        }
        let before = lines.range(..wanted.start()).next_back();
        let nearest = before.into_iter().chain(lines.range(wanted.end()..).next());
        let nearest: Vec<String> = nearest.map(u32::to_string).collect();
        Some(format!(
            "line {} of {glob} has no event; the nearest that ran: {}",
            wanted.start(),
            nearest.join(" and ")
        ))
    }
}

pub fn probes_of(trace: &Trace) -> impl Iterator<Item = &Probe> {
    trace.sites().iter().flat_map(|site| &site.probes)
}

/// The end of a message that says that `wanted` is not among these names.
pub fn suggest<'a>(wanted: &str, names: impl Iterator<Item = &'a str>) -> String {
    let names: BTreeSet<&str> = names.collect();
    let near = nearest_names(wanted, names.iter().copied());
    if !near.is_empty() {
        return format!("; did you mean {}?", near.join(", "));
    }
    let listed: Vec<&str> = names.iter().copied().take(MAX_SUGGESTIONS).collect();
    match names.len() {
        0 => String::new(),
        count if count == listed.len() => format!("; the trace has {}", listed.join(", ")),
        count => format!(
            "; the trace has {} and {} more",
            listed.join(", "),
            count - listed.len()
        ),
    }
}

/// The filters of the command line. An empty list lets everything pass.
#[derive(Default)]
pub struct EventFilter {
    pub pids: Vec<i32>,
    pub threads: Vec<i32>,
    pub functions: Vec<Glob>,
    pub files: Vec<FilePattern>,
    /// These are kept as they were written, since a trace and a log count time differently.
    pub since: Option<String>,
    pub until: Option<String>,
}

/// An `EventFilter`, worked out once for each task and each probe of one trace.
pub struct TraceFilter<'t> {
    pub tasks: Vec<&'t RecordedTask>,
    task_ids: FxHashSet<TaskId>,
    trace: &'t Trace,
    nanos: RangeInclusive<u64>,
    /// Whether each probe of each site passes, or `None` if they all do.
    probes: Option<Vec<Vec<bool>>>,
}

/// One probe of one site.
#[derive(Clone, Copy)]
pub struct ProbeIndex {
    pub site: SiteId,
    pub probe: usize,
}

impl EventFilter {
    /// Fails if `since` or `until` is not a length of time.
    pub fn for_trace<'t>(&self, trace: &'t Trace) -> Result<TraceFilter<'t>, Error> {
        let is_among = |ids: &[i32], id| ids.is_empty() || ids.contains(&id);
        let mut tasks = Vec::new();
        for task in trace.tasks() {
            if is_among(&self.pids, task.pid) && is_among(&self.threads, task.tid) {
                tasks.push(task);
            }
        }
        let task_ids = tasks.iter().map(|task| task.id).collect();
        let mut probes = None;
        if !self.functions.is_empty() || !self.files.is_empty() {
            let mut by_site = Vec::new();
            for site in trace.sites() {
                by_site.push(
                    site.probes
                        .iter()
                        .map(|probe| self.accepts(probe))
                        .collect(),
                );
            }
            probes = Some(by_site);
        }
        let nanos = self.period(parse_nanos, u64::MAX)?;
        Ok(TraceFilter {
            tasks,
            task_ids,
            trace,
            nanos,
            probes,
        })
    }

    /// From `since` to `until`, as `parse` reads them. Without them it is from 0 to `latest`.
    pub fn period<T: Default>(
        &self,
        parse: impl Fn(&str) -> Option<T>,
        latest: T,
    ) -> Result<RangeInclusive<T>, Error> {
        let parse_or = |text: &Option<String>, default| match text {
            Some(text) => parse(text).ok_or_else(|| Error::Time(text.clone())),
            None => Ok(default),
        };
        Ok(parse_or(&self.since, T::default())?..=parse_or(&self.until, latest)?)
    }

    pub fn is_empty(&self) -> bool {
        self.pids.is_empty()
            && self.threads.is_empty()
            && self.functions.is_empty()
            && self.files.is_empty()
            && self.since.is_none()
            && self.until.is_none()
    }

    /// A sentence for each value of a flag that matches nothing in the trace.
    pub fn explain_no_match(&self, trace: &Trace) -> Vec<String> {
        let mut sentences = Vec::new();
        let pids: Vec<i32> = trace.tasks().iter().map(|task| task.pid).collect();
        let tids: Vec<i32> = trace.tasks().iter().map(|task| task.tid).collect();
        for (noun, wanted, known) in [
            ("process", &self.pids, pids),
            ("thread", &self.threads, tids),
        ] {
            for id in wanted.iter().filter(|id| !known.contains(id)) {
                let known: Vec<String> = known.iter().map(i32::to_string).collect();
                let others = suggest("", known.iter().map(String::as_str));
                sentences.push(format!("there is no {noun} {id}{others}"));
            }
        }
        for glob in &self.functions {
            let functions = || probes_of(trace).map(|probe| &*probe.function);
            if !functions().any(|function| names_function(glob, function)) {
                let others = suggest(glob.as_str(), functions());
                sentences.push(format!("no function `{glob}` ran{others}"));
            }
        }
        sentences.extend(
            self.files
                .iter()
                .filter_map(|it| it.explain_no_match(trace)),
        );
        sentences
    }

    pub fn accepts(&self, probe: &Probe) -> bool {
        let in_function = |glob: &Glob| names_function(glob, &probe.function);
        let in_file = |pattern: &FilePattern| pattern.accepts(probe);
        (self.functions.is_empty() || self.functions.iter().any(in_function))
            && (self.files.is_empty() || self.files.iter().any(in_file))
    }
}

impl<'t> TraceFilter<'t> {
    /// The hits and notes of the tasks that pass, in time order.
    pub fn merged(&self) -> Merged<'t> {
        self.trace.merged(self.tasks.iter().copied())
    }

    /// How many hits those tasks have, for a progress bar.
    pub fn known_hits(&self) -> u64 {
        let by_task = self.tasks.iter().map(|task| task.known_hits());
        by_task.fold(0, u64::saturating_add)
    }

    #[inline]
    pub fn has_task(&self, task: &RecordedTask) -> bool {
        self.tasks.len() == self.trace.tasks().len() || self.task_ids.contains(&task.id)
    }

    /// Whether the stream's latest item lies in the period that is shown.
    pub fn is_in_period(&self, stream: &Stream) -> bool {
        self.nanos.contains(&stream.nanos())
    }

    pub fn is_after_period(&self, stream: &Stream) -> bool {
        stream.nanos() > *self.nanos.end()
    }

    /// The probes that fire at the hit and pass, whatever its time, with their indices in its site.
    #[inline]
    pub fn probes<'h>(&self, hit: &Hit<'h>) -> impl Iterator<Item = (usize, &'h Probe)> {
        let site = hit.id;
        hit.probes()
            .filter(move |&(probe, _)| self.accepts(ProbeIndex { site, probe }))
    }

    #[inline]
    pub fn accepts(&self, index: ProbeIndex) -> bool {
        match &self.probes {
            Some(by_site) => by_site[index.site.0 as usize][index.probe],
            None => true,
        }
    }

    /// An input passes if the statement that asked for it does.
    pub fn accepts_input(&self, stream: &Stream) -> bool {
        if self.probes.is_none() {
            return true;
        }
        self.running_statement(stream)
            .is_some_and(|index| self.accepts(index))
    }

    /// The innermost traced statement that is running.
    pub fn running_statement(&self, stream: &Stream) -> Option<ProbeIndex> {
        for frame in stream.frames().stack().iter().rev() {
            let probes = &self.trace.site(frame.site).probes;
            if !frame.returned && !probes.is_empty() {
                return Some(ProbeIndex {
                    site: frame.site,
                    probe: probes.len() - 1,
                });
            }
        }
        None
    }
}

/// `1.5`, `1.5s`, `20ms`, `7us` or `300ns`, in nanoseconds.
fn parse_nanos(text: &str) -> Option<u64> {
    let unit_start = text.find(char::is_alphabetic).unwrap_or(text.len());
    let (number, unit) = text.split_at(unit_start);
    let unit_nanos = match unit {
        "" | "s" => 1e9,
        "ms" => 1e6,
        "us" | "µs" => 1e3,
        "ns" => 1.0,
        _ => return None,
    };
    let number: f64 = number.trim().parse().ok()?;
    if number < 0.0 {
        return None;
    }
    Some((number * unit_nanos).round() as u64)
}

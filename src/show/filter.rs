//! Which events are shown.

use super::error::Error;
use crate::matcher::Glob;
use crate::trace::raw::SiteId;
use crate::trace::{Hit, Merged, Probe, RecordedTask, Stream, Trace};
use std::ops::RangeInclusive;

/// The filters of the command line. An empty list lets everything pass.
#[derive(Default)]
pub struct EventFilter {
    pub pids: Vec<i32>,
    pub threads: Vec<i32>,
    pub functions: Vec<Glob>,
    pub files: Vec<Glob>,
    /// These are kept as they were written, since a trace and a log count time differently.
    pub since: Option<String>,
    pub until: Option<String>,
}

/// An `EventFilter`, worked out once for each task and each probe of one trace.
pub struct TraceFilter<'t> {
    pub tasks: Vec<&'t RecordedTask>,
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

    fn accepts(&self, probe: &Probe) -> bool {
        let in_function = |glob: &Glob| glob.matches_function(&probe.function);
        let in_file = |glob: &Glob| glob.matches_path(&probe.file);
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

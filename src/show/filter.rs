//! Which events are shown.

use super::Error;
use crate::matcher::Glob;
use crate::trace::raw::SiteId;
use crate::trace::{Hit, Merged, Probe, Stream, Task, Trace};
use std::ops::RangeInclusive;

/// An empty list lets everything pass.
#[derive(Default)]
pub struct Filter {
    pub pids: Vec<i32>,
    pub threads: Vec<i32>,
    pub functions: Vec<Glob>,
    pub files: Vec<Glob>,
    /// As written, since a trace and a log count time differently.
    pub since: Option<String>,
    pub until: Option<String>,
}

/// A `Filter`, worked out for each probe of one trace.
pub struct Sieve<'t> {
    pub tasks: Vec<&'t Task>,
    trace: &'t Trace,
    nanos: RangeInclusive<u64>,
    /// By site and probe; `None` if all pass.
    probes: Option<Vec<Vec<bool>>>,
}

impl Filter {
    pub fn for_trace<'t>(&self, trace: &'t Trace) -> Result<Sieve<'t>, Error> {
        let among = |ids: &[i32], id| ids.is_empty() || ids.contains(&id);
        let tasks = trace
            .tasks()
            .iter()
            .filter(|task| among(&self.pids, task.pid) && among(&self.threads, task.tid));
        let by_site = || {
            trace
                .sites()
                .iter()
                .map(|site| site.probes.iter().map(|it| self.takes(it)).collect())
                .collect()
        };
        let probes = (!self.functions.is_empty() || !self.files.is_empty()).then(by_site);
        Ok(Sieve {
            tasks: tasks.collect(),
            trace,
            nanos: self.period(duration, u64::MAX)?,
            probes,
        })
    }

    pub fn period<T: Default>(
        &self,
        parse: impl Fn(&str) -> Option<T>,
        end: T,
    ) -> Result<RangeInclusive<T>, Error> {
        let bound = |text: &Option<String>| {
            text.as_ref()
                .map(|it| parse(it).ok_or_else(|| Error::Time(it.clone())))
                .transpose()
        };
        Ok(bound(&self.since)?.unwrap_or_default()..=bound(&self.until)?.unwrap_or(end))
    }

    fn takes(&self, probe: &Probe) -> bool {
        (self.functions.is_empty()
            || self
                .functions
                .iter()
                .any(|glob| glob.matches_function(&probe.function)))
            && (self.files.is_empty()
                || self.files.iter().any(|glob| glob.matches_path(&probe.file)))
    }
}

impl<'t> Sieve<'t> {
    pub fn merged(&self) -> Merged<'t> {
        self.trace.merged(self.tasks.iter().copied())
    }

    pub fn is_in_time(&self, stream: &Stream) -> bool {
        self.nanos.contains(&stream.nanos())
    }

    pub fn is_past(&self, stream: &Stream) -> bool {
        stream.nanos() > *self.nanos.end()
    }

    /// The probes that fire at the hit and pass, whatever its time.
    #[inline]
    pub fn probes<'h>(&self, hit: &Hit<'h>) -> impl Iterator<Item = (usize, &'h Probe)> {
        let site = hit.id;
        hit.probes()
            .filter(move |&(index, _)| self.takes(site, index))
    }

    #[inline]
    pub fn takes(&self, site: SiteId, probe: usize) -> bool {
        self.probes
            .as_ref()
            .is_none_or(|probes| probes[site.0 as usize][probe])
    }

    /// An input passes if the statement that asked for it does.
    pub fn takes_input(&self, stream: &Stream) -> bool {
        self.probes.is_none()
            || self
                .asker(stream)
                .is_some_and(|(site, probe)| self.takes(site, probe))
    }

    /// The innermost traced statement that is running: its site, and its index there.
    pub fn asker(&self, stream: &Stream) -> Option<(SiteId, usize)> {
        let mut running = stream
            .frames()
            .stack()
            .iter()
            .rev()
            .filter(|frame| !frame.returned);
        running.find_map(|frame| {
            Some((
                frame.site,
                self.trace.site(frame.site).probes.len().checked_sub(1)?,
            ))
        })
    }
}

/// `1.5`, `1.5s`, `20ms`, `7us` or `300ns`, in nanoseconds.
fn duration(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let scale = match unit {
        "" | "s" => 1e9,
        "ms" => 1e6,
        "us" | "µs" => 1e3,
        "ns" => 1.0,
        _ => return None,
    };
    number
        .trim()
        .parse::<f64>()
        .ok()
        .filter(|&number| number >= 0.0)
        .map(|number| (number * scale).round() as u64)
}

//! What a trace holds, in figures.

use super::filter::TraceFilter;
use super::progress::progress_bar;
use crate::base::{escaped, print_json};
use crate::trace::note::Note;
use crate::trace::{RecordedTask, StreamItem, Trace};
use indicatif::ProgressBar;
use rayon::prelude::*;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

/// Moving the progress bar for every hit would cost more than counting it.
const HITS_PER_PROGRESS_STEP: u64 = 1 << 22;
/// With fewer steps than this, the counting is over too soon for a bar to help.
const MIN_PROGRESS_STEPS: u64 = 8;

#[derive(Clone, Copy, Default, Serialize)]
struct EventCounts {
    events: u64,
    inputs: u64,
    gaps: u64,
    /// The hits that are known to be missing in those gaps.
    lost: u64,
    duration_ns: u64,
}

impl EventCounts {
    /// The counts of two tasks together.
    fn merge(self, other: EventCounts) -> EventCounts {
        EventCounts {
            events: self.events + other.events,
            inputs: self.inputs + other.inputs,
            gaps: self.gaps + other.gaps,
            lost: self.lost.saturating_add(other.lost),
            duration_ns: self.duration_ns.max(other.duration_ns),
        }
    }
}

/// Its fields are the keys of `show --summary --json`.
#[derive(Serialize)]
struct Summary<'t> {
    #[serde(flatten)]
    counts: EventCounts,
    processes: usize,
    threads: usize,
    engines: &'t [String],
    complete: bool,
    cut: Option<&'t str>,
    sites: usize,
    modules: BTreeSet<&'t str>,
    fallbacks: &'t BTreeMap<String, u64>,
    skipped: &'t BTreeMap<String, u64>,
    warnings: &'t [String],
    /// The paths of the files whose contents are in the trace.
    kept_files: Vec<String>,
}

pub fn write(
    trace: &Trace,
    filter: &TraceFilter,
    json: bool,
    out: &mut dyn Write,
) -> io::Result<()> {
    let service = trace.service();
    let probed_sites = || trace.sites().iter().filter(|site| !site.probes.is_empty());
    let processes: BTreeSet<_> = filter.tasks.iter().map(|task| task.process).collect();
    let kept_files = trace.kept_files().into_iter();
    let summary = Summary {
        counts: count_all(trace, filter),
        processes: processes.len(),
        threads: filter.tasks.len(),
        engines: &service.engines,
        complete: trace.cut().is_none(),
        cut: trace.cut(),
        sites: probed_sites().count(),
        modules: probed_sites().map(|site| &*site.module).collect(),
        fallbacks: &service.fallbacks,
        skipped: &service.skipped,
        warnings: &service.warnings,
        kept_files: kept_files.map(|file| file.path.to_string()).collect(),
    };
    if json {
        print_json(out, &summary)
    } else {
        write_table(&summary, &filter.tasks, out)
    }
}

fn count_all(trace: &Trace, filter: &TraceFilter) -> EventCounts {
    let total = filter.known_hits();
    let bar = if total > MIN_PROGRESS_STEPS * HITS_PER_PROGRESS_STEP {
        progress_bar("counting", Some(total))
    } else {
        ProgressBar::hidden()
    };
    let by_task = filter
        .tasks
        .par_iter()
        .map(|task| count_task(trace, task, filter, &bar));
    by_task.reduce(EventCounts::default, EventCounts::merge)
}

fn count_task(
    trace: &Trace,
    task: &RecordedTask,
    filter: &TraceFilter,
    bar: &ProgressBar,
) -> EventCounts {
    let mut stream = trace.stream(task);
    let mut counts = EventCounts::default();
    while let Some(item) = stream.next() {
        match item {
            StreamItem::Hit(hit) => {
                if filter.is_in_period(hit.stream()) {
                    counts.events += filter.probes(&hit).count() as u64;
                }
                if hit.stream().hits() % HITS_PER_PROGRESS_STEP == HITS_PER_PROGRESS_STEP - 1 {
                    bar.inc(HITS_PER_PROGRESS_STEP);
                }
            }
            StreamItem::Note(&Note::Gap { lost, .. }) => {
                if filter.is_in_period(&stream) {
                    counts.gaps += 1;
                    counts.lost = counts.lost.saturating_add(lost);
                }
            }
            StreamItem::Note(Note::Input(_)) => {
                if filter.is_in_period(&stream) && filter.accepts_input(&stream) {
                    counts.inputs += 1;
                }
            }
            StreamItem::Note(_) => {}
        }
    }
    counts.duration_ns = stream.nanos();
    counts
}

fn write_table(summary: &Summary, tasks: &[&RecordedTask], out: &mut dyn Write) -> io::Result<()> {
    let mut row = |label: &str, text: &str| writeln!(out, "{label:10} {}", escaped(text));
    let counts = summary.counts;
    row("events", &counts.events.to_string())?;
    row("inputs", &counts.inputs.to_string())?;
    match counts.gaps {
        0 => row("lost", "0")?,
        gaps => row("lost", &format!("{} or more, in {gaps} gaps", counts.lost))?,
    }
    row("processes", &summary.processes.to_string())?;
    row("threads", &summary.threads.to_string())?;
    row(
        "duration",
        &format!("{:.6} s", counts.duration_ns as f64 / 1e9),
    )?;
    row("engines", &summary.engines.join(", "))?;
    match summary.cut {
        Some(why) => row("complete", &format!("no, it was cut short: {why}"))?,
        None => row("complete", "yes")?,
    }
    row("sites hit", &summary.sites.to_string())?;
    for module in &summary.modules {
        row("module", module)?;
    }
    for path in &summary.kept_files {
        row("kept file", path)?;
    }
    for (reason, count) in summary.fallbacks {
        row("on traps", &format!("{count} sites: {reason}"))?;
    }
    for (reason, count) in summary.skipped {
        row("not probed", &format!("{count} sites: {reason}"))?;
    }
    for warning in summary.warnings {
        for (index, line) in warning.lines().enumerate() {
            row(if index == 0 { "warning" } else { "" }, line)?;
        }
    }
    for task in tasks {
        let is_main_thread = task.process == task.id;
        if is_main_thread {
            let ending = match task.ending() {
                Some(ending) => ending.to_string(),
                None => "end unknown".into(),
            };
            row(
                "process",
                &format!("{} {}, {ending}", task.pid, task.last_name()),
            )?;
        }
    }
    Ok(())
}

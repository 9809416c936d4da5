//! What a trace holds, in figures.

use super::{filter::Sieve, progress};
use crate::base::escaped;
use crate::trace::note::Note;
use crate::trace::{Item, Task, Trace};
use rayon::prelude::*;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

/// Hits between two steps of the progress bar.
const STRIDE: u64 = 1 << 22;

#[derive(Clone, Copy, Default, Serialize)]
struct Counts {
    events: u64,
    inputs: u64,
    gaps: u64,
    lost: u64,
    duration_ns: u64,
}

#[derive(Serialize)]
struct Summary<'t> {
    #[serde(flatten)]
    counts: Counts,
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
}

pub fn write(trace: &Trace, sieve: &Sieve, json: bool, out: &mut dyn Write) -> io::Result<()> {
    let service = trace.service();
    let probed = || trace.sites().iter().filter(|site| !site.probes.is_empty());
    let summary = Summary {
        counts: count_all(trace, sieve),
        processes: sieve
            .tasks
            .iter()
            .map(|task| task.process)
            .collect::<BTreeSet<_>>()
            .len(),
        threads: sieve.tasks.len(),
        engines: &service.engines,
        complete: trace.cut().is_none(),
        cut: trace.cut(),
        sites: probed().count(),
        modules: probed().map(|site| &*site.module).collect(),
        fallbacks: &service.fallbacks,
        skipped: &service.skipped,
        warnings: &service.warnings,
    };
    if json {
        return writeln!(out, "{}", serde_json::to_string(&summary)?);
    }
    rows(&summary, sieve)
        .iter()
        .try_for_each(|(label, text)| writeln!(out, "{label:10} {}", escaped(text)))
}

fn count_all(trace: &Trace, sieve: &Sieve) -> Counts {
    let total = sieve
        .tasks
        .iter()
        .map(|task| task.known_hits())
        .fold(0, u64::saturating_add);
    let bar = (total > 8 * STRIDE).then(|| progress("counting", Some(total)));
    let step = || bar.iter().for_each(|bar| bar.inc(STRIDE));
    sieve
        .tasks
        .par_iter()
        .map(|task| count(trace, task, sieve, step))
        .reduce(Counts::default, |a, b| Counts {
            events: a.events + b.events,
            inputs: a.inputs + b.inputs,
            gaps: a.gaps + b.gaps,
            lost: a.lost.saturating_add(b.lost),
            duration_ns: a.duration_ns.max(b.duration_ns),
        })
}

fn count(trace: &Trace, task: &Task, sieve: &Sieve, step: impl Fn()) -> Counts {
    let (mut stream, mut counts) = (trace.stream(task), Counts::default());
    while let Some(item) = stream.next() {
        let (events, is_input, lost) = match item {
            Item::Hit(hit) => (sieve.probes(&hit).count() as u64, false, None),
            Item::Note(&Note::Gap { lost, .. }) => (0, false, Some(lost)),
            Item::Note(note) => (0, matches!(note, Note::Input(_)), None),
        };
        if sieve.is_in_time(&stream) {
            counts.events += events;
            counts.inputs += u64::from(is_input && sieve.takes_input(&stream));
            counts.gaps += u64::from(lost.is_some());
            counts.lost = counts.lost.saturating_add(lost.unwrap_or(0));
        }
        if stream.hits() % STRIDE == STRIDE - 1 {
            step();
        }
    }
    Counts {
        duration_ns: stream.nanos(),
        ..counts
    }
}

fn rows(summary: &Summary, sieve: &Sieve) -> Vec<(&'static str, String)> {
    let Counts {
        events,
        inputs,
        gaps,
        lost,
        duration_ns,
    } = summary.counts;
    let mut rows = vec![
        ("events", events.to_string()),
        ("inputs", inputs.to_string()),
        (
            "lost",
            if gaps == 0 {
                "0".into()
            } else {
                format!("{lost} or more, in {gaps} gaps")
            },
        ),
        ("processes", summary.processes.to_string()),
        ("threads", summary.threads.to_string()),
        ("duration", format!("{:.6} s", duration_ns as f64 / 1e9)),
        ("engines", summary.engines.join(", ")),
        (
            "complete",
            summary
                .cut
                .map_or("yes".into(), |why| format!("no, it was cut short: {why}")),
        ),
        ("sites hit", summary.sites.to_string()),
    ];
    rows.extend(
        summary
            .modules
            .iter()
            .map(|&module| ("module", module.into())),
    );
    for (label, reasons) in [
        ("on traps", summary.fallbacks),
        ("not probed", summary.skipped),
    ] {
        rows.extend(
            reasons
                .iter()
                .map(|(reason, count)| (label, format!("{count} sites: {reason}"))),
        );
    }
    rows.extend(
        summary
            .warnings
            .iter()
            .map(|warning| ("warning", warning.replace('\n', " "))),
    );
    rows.extend(
        sieve
            .tasks
            .iter()
            .filter(|task| task.process == task.id)
            .map(|task| ("process", process(task))),
    );
    rows
}

fn process(task: &Task) -> String {
    let ending = task
        .ending()
        .map_or("end unknown".into(), |ending| ending.to_string());
    format!("{} {}, {ending}", task.pid, task.last_name())
}

//! What limits a comparison, and where to look when it finds nothing.

use crate::base::{Side, base_name, escaped};
use crate::diff::align::KeyedTraces;
use crate::diff::comparer::TraceComparison;
use crate::diff::report::model::Report;
use crate::trace::Trace;
use crate::trace::note::Note;
use crate::vars::Depth;
use std::collections::BTreeSet;

/// As many names as fit on a line.
const MAX_LIBRARIES: usize = 6;

/// One sentence for each thing that makes the comparison incomplete or approximate.
pub fn caveats(keyed: &KeyedTraces, comparison: &TraceComparison) -> Vec<String> {
    let traces = keyed.traces();
    let mut caveats = Vec::new();
    for side in Side::BOTH {
        if let Some(cut) = traces[side].cut() {
            caveats.push(format!(
                "the {} trace is incomplete: {}",
                side.name(),
                escaped(cut)
            ));
        }
        for omission in traces[side].omissions() {
            caveats.push(format!("the {} trace {omission}", side.name()));
        }
    }
    if comparison.unknown_events > 0 {
        caveats.push(format!(
            "gaps hide part of the runs: {} events could not be compared, and count as unknown",
            comparison.unknown_events
        ));
    }
    let mut add = |caveat: &str| caveats.push(caveat.to_owned());
    let recordings = traces.map(Trace::recording);
    if recordings.good.vars != recordings.bad.vars {
        add("the traces were recorded with different --vars, so only what both hold was compared");
    } else if recordings.good.selection != recordings.bad.selection {
        add(
            "the traces were recorded with different selections, so code may seem to run in only one",
        );
    }
    if keyed.builds.is_approximate {
        add(
            "the builds differ and their source was not at hand, so the pairing of lines is approximate",
        );
    }
    if comparison.ledger.is_full {
        add("the runs differ in too many places to keep, so the ranking is approximate");
    }
    if comparison.has_dropped_inputs {
        add("one run made so many more requests that not all were compared");
    }
    caveats
}

/// The lines that ran in the bad build and are not in the good one, each as `file:line`.
pub fn edited_lines(keyed: &KeyedTraces) -> Vec<String> {
    let mut places = BTreeSet::new();
    for probe in keyed.sides.bad.probes() {
        if probe.is_edited && !probe.is_left_out {
            places.insert((base_name(&probe.file), probe.line));
        }
    }
    let shown = |(file, line): &(&str, u32)| format!("{}:{line}", escaped(file));
    places.iter().map(shown).collect()
}

/// What to try when something differs, but no finding stands in traced code.
pub fn look_next(report: &Report, bad: &Trace) -> Vec<String> {
    let differs =
        report.good.ending != report.bad.ending || !report.context.is_empty() || report.diverged;
    let is_placed = report
        .findings
        .iter()
        .any(|finding| finding.location.is_some());
    if is_placed || !differs {
        return Vec::new();
    }
    let mut advice = Vec::new();
    let mut add = |text: &str| advice.push(text.to_owned());
    if report.diverged {
        add("nothing differs in the traced code: untraced code asked for these inputs");
    }
    let recording = bad.recording();
    let narrows = |word: &String| {
        ["--file", "--function", "--exclude", "--probe"]
            .iter()
            .any(|flag| word.starts_with(flag))
    };
    if recording.selection.iter().any(narrows) {
        add(
            "trace again without --file, --function, --exclude or --probe, to see the rest of the program",
        );
    }
    match recording.vars {
        None => {
            add("trace again with values (--vars flat): the runs may take one path with other data")
        }
        Some(Depth::Deep) => {}
        Some(_) => add("trace again with --vars deep, to compare what lies behind more pointers"),
    }
    let untraced = untraced_libraries(bad);
    if let Some(first) = untraced.first() {
        add(&format!(
            "look in the libraries that were not traced: {} (add --lib '{first}')",
            untraced.join(", ")
        ));
    }
    advice
}

/// By name, but with the C library last, as it is the least likely to be at fault.
fn untraced_libraries(trace: &Trace) -> Vec<String> {
    let traced: BTreeSet<&str> = trace
        .sites()
        .iter()
        .map(|site| base_name(&site.module))
        .collect();
    let loaded = trace
        .tasks()
        .iter()
        .flat_map(|task| &task.facts)
        .filter_map(|fact| match &fact.note {
            Note::Load { path, .. } => Some(base_name(path)),
            _ => None,
        });
    let libraries: BTreeSet<&str> = loaded
        .filter(|name| name.starts_with("lib") && !traced.contains(name))
        .collect();
    let mut libraries: Vec<&str> = libraries.into_iter().collect();
    libraries.sort_by_key(|name| name.starts_with("libc.so"));
    libraries
        .into_iter()
        .take(MAX_LIBRARIES)
        .map(escaped)
        .collect()
}

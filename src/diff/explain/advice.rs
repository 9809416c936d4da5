//! What limits a comparison, and where to look when it finds nothing.

use crate::base::base_name;
use crate::base::escaped;
use crate::diff::align::{BAD, GOOD, Keyed};
use crate::diff::comparer::Comparer;
use crate::diff::report::model::Report;
use crate::trace::Trace;
use crate::trace::note::Note;
use std::collections::BTreeSet;

const RUN: [&str; 2] = ["good", "bad"];
const MAX_LIBRARIES: usize = 6;

pub fn caveats(keyed: &Keyed, comparer: &Comparer) -> Vec<String> {
    let traces = keyed.sides.each_ref().map(|spots| spots.trace);
    let cut = |side: usize| {
        Some(format!(
            "the {} trace is incomplete: {}",
            RUN[side],
            escaped(traces[side].cut()?)
        ))
    };
    let [good, bad] = traces.map(Trace::recording);
    let gaps = || {
        format!(
            "gaps hide part of the runs: {} events could not be compared, and count as unknown",
            comparer.unknown
        )
    };
    let if_so = |holds: bool, text: &str| holds.then(|| text.to_owned());
    let caveats = [
        cut(GOOD),
        cut(BAD),
        (comparer.unknown > 0).then(gaps),
        if_so(
            good.selection != bad.selection && good.vars == bad.vars,
            "the traces were recorded with different selections, so code may seem to run in only one",
        ),
        if_so(
            good.vars != bad.vars,
            "the traces were recorded with different --vars, so only what both hold was compared",
        ),
        if_so(
            keyed.builds.approximate,
            "the builds differ and their source was not at hand, so the pairing of lines is approximate",
        ),
        if_so(
            comparer.ledger.is_full,
            "the runs differ in too many places to keep, so the ranking is approximate",
        ),
        if_so(
            comparer.inputs.overflowed,
            "one run made so many more requests that not all were compared",
        ),
    ];
    let mut caveats: Vec<String> = caveats.into_iter().flatten().collect();
    for side in [GOOD, BAD] {
        for omission in traces[side].omissions() {
            caveats.push(format!("the {} trace {omission}", RUN[side]));
        }
    }
    caveats
}

/// Nothing, if a finding stands in traced code.
pub fn look_next(report: &Report, traces: [&Trace; 2]) -> Vec<String> {
    let has_clue =
        report.good.ending != report.bad.ending || !report.context.is_empty() || report.diverged;
    if report
        .findings
        .iter()
        .any(|finding| finding.location.is_some())
        || !has_clue
    {
        return Vec::new();
    }
    let mut advice = Vec::new();
    if report.diverged {
        advice.push(
            "nothing differs in the traced code: untraced code asked for these inputs".to_owned(),
        );
    }
    let recording = traces[BAD].recording();
    if recording.selection.iter().any(|word| {
        ["--file", "--function", "--probe"]
            .iter()
            .any(|flag| word.starts_with(flag))
    }) {
        advice.push(
            "trace again without --file, --function or --probe, to see the rest of the program"
                .into(),
        );
    }
    match recording.vars {
        None => advice.push(
            "trace again with values (--vars flat): the runs may take one path with other data"
                .into(),
        ),
        Some(crate::vars::Depth::Deep) => {}
        Some(_) => advice
            .push("trace again with --vars deep, to compare what lies behind more pointers".into()),
    }
    let untraced = untraced_libraries(traces[BAD]);
    if let Some(first) = untraced.first() {
        advice.push(format!(
            "look in the libraries that were not traced: {} (add --lib '{first}')",
            untraced.join(", ")
        ));
    }
    advice
}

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

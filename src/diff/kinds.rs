//! Compares the passing runs of one command with its failing ones.
//!
//! Any two runs of a flaky command differ in much that is chance. A difference *separates* the kinds if
//! every failing run has it against a passing one, every passing run has it against a failing one, and the
//! runs of at least one kind agree on it among themselves. So a total that is always 2000 in a passing run
//! and anything else in a failing one separates them, and a random number does not.

use super::align::{KeyedTraces, pair_tasks};
use super::compare::{Lessons, all_differences, report_on};
use super::comparer::Onlookers;
use super::explain::events::cite_events;
use super::finding::FindingKey;
use super::lost_update::{Accesses, Overlap, OverlapKey, UpdateSurvey};
use super::options::Options;
use super::report::model::{
    Finding, FindingKind, FindingRole, InterleavedStep, LostUpdate, Report, SourceLocation,
};
use super::report::secrets::hidden;
use crate::base::{Pair, Side, escaped};
use crate::trace::{EventPosition, Trace};
use rayon::prelude::*;
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;

/// Each kind has at least one run. Also returns the index of the failing run that the findings refer to;
/// of the passing ones it is the first.
pub fn compare_kinds(runs: Pair<&[Trace]>, options: &Options) -> (Report, usize) {
    let accesses = runs.map(|traces| traces.iter().map(Accesses::of).collect::<Vec<_>>());
    let lost = lost_update(runs, &accesses);
    let shown = lost.as_ref().map_or(0, |it| it.run);
    let traces = Pair::new(&runs.good[0], &runs.bad[shown]);
    let lessons = separating_differences(runs, traces, options);
    let mut report = report_on(traces, &lessons, options, Onlookers::default());
    if let Some(lost) = lost {
        add_lost_update(
            &mut report,
            &lost,
            traces,
            runs.map(<[Trace]>::len),
            options,
        );
    }
    (report, shown)
}

/// Every other run is compared with both of the runs that are `shown`.
fn separating_differences(runs: Pair<&[Trace]>, shown: Pair<&Trace>, options: &Options) -> Lessons {
    // Each pair, with the kind that both of its runs are of, if they are of one.
    let mut pairs = vec![(shown, None)];
    for side in Side::BOTH {
        for other in runs[side]
            .iter()
            .filter(|it| !std::ptr::eq(*it, shown[side]))
        {
            pairs.push((Pair::seen_from(side, other, shown[side.other()]), None));
            pairs.push((Pair::new(shown[side], other), Some(side)));
        }
    }
    let compare = |(traces, kind)| {
        let comparison = all_differences(traces, options);
        let drafts = comparison.ledger.findings.into_iter();
        let keys: FxHashSet<FindingKey> = drafts.map(|draft| draft.key).collect();
        (keys, kind, comparison.is_stopped)
    };
    let compared: Vec<_> = pairs.into_par_iter().map(compare).collect();
    let mut separating = compared[0].0.clone();
    separating.retain(|key| {
        let of_kind = |wanted| compared.iter().filter(move |(_, kind, _)| *kind == wanted);
        // A kind with one run agrees with itself on everything, which says nothing.
        let is_steady = |side: Side| {
            (runs[side].len() > 1 || runs[side.other()].len() == 1)
                && of_kind(Some(side)).all(|(keys, ..)| !keys.contains(key))
        };
        of_kind(None).all(|(keys, ..)| keys.contains(key)) && Side::BOTH.into_iter().any(is_steady)
    });
    Lessons {
        separating: Some(separating),
        is_unfinished: compared.iter().any(|&(.., is_stopped)| is_stopped),
        ..Lessons::default()
    }
}

struct FoundUpdate<'t> {
    overlap: Overlap<'t>,
    /// The first failing run that has it, and how many do.
    run: usize,
    runs: usize,
}

/// The lost update that the most failing runs have, and no passing one.
fn lost_update<'t>(
    runs: Pair<&'t [Trace]>,
    accesses: &'t Pair<Vec<Accesses>>,
) -> Option<FoundUpdate<'t>> {
    let surveys = Pair::of(|side| {
        let both = runs[side].par_iter().zip(&accesses[side]);
        both.map(|(trace, accesses)| UpdateSurvey::of(trace, accesses))
            .collect::<Vec<_>>()
    });
    let steps = surveys.good[0].usual_steps();
    let mut found = BTreeMap::<OverlapKey, FoundUpdate>::new();
    for (run, survey) in surveys.bad.into_iter().enumerate() {
        for (key, overlap) in survey.into_lost(&steps) {
            found
                .entry(key)
                .or_insert(FoundUpdate {
                    overlap,
                    run,
                    runs: 0,
                })
                .runs += 1;
        }
    }
    for survey in surveys.good {
        let harmless = survey.into_lost(&steps);
        found.retain(|key, _| !harmless.contains_key(key));
    }
    let commonest = found.into_values().max_by_key(|it| it.runs)?;
    // One that few failing runs have is not what makes them fail.
    (2 * commonest.runs > runs.bad.len()).then_some(commonest)
}

fn add_lost_update(
    report: &mut Report,
    found: &FoundUpdate,
    traces: Pair<&Trace>,
    counts: Pair<usize>,
    options: &Options,
) {
    let Overlap { lost, replacing } = &found.overlap;
    let variable = escaped(replacing.write.name);
    let shown =
        |value: &String| match !options.show_secrets && report.secrets.cover(&variable, value) {
            true => hidden(value.clone()),
            false => value.clone(),
        };
    let mut accesses = Vec::new();
    for (update, outcome) in [
        (lost, "this update is lost"),
        (replacing, "over the other thread's update"),
    ] {
        let value = shown(&update.read.value);
        if update.read.position == update.write.position {
            accesses.push((
                &update.write,
                format!("reads {value} and writes: {outcome}"),
            ));
        } else {
            accesses.push((&update.read, format!("reads {value}")));
            accesses.push((&update.write, format!("writes: {outcome}")));
        }
    }
    accesses.sort_by_key(|(access, _)| access.began());
    let keyed = KeyedTraces::new(traces);
    let pairs = pair_tasks(&keyed);
    let label_of = |position: EventPosition| {
        let pair = pairs
            .iter()
            .find(|it| it.tasks.bad.is_some_and(|task| task.id == position.task));
        pair.map(|it| it.label.clone()).unwrap_or_default()
    };
    let positions: Vec<EventPosition> = accesses.iter().map(|(it, _)| it.position).collect();
    let mut steps = Vec::new();
    for ((access, action), event) in accesses.into_iter().zip(traces.bad.numbers(&positions)) {
        steps.push(InterleavedStep {
            task: label_of(access.position),
            tid: traces
                .bad
                .task(access.position.task)
                .map_or(0, |task| task.tid),
            location: SourceLocation::of(access.site, access.probe),
            action,
            event,
        });
    }

    let write = &replacing.write;
    let finding = Finding {
        variable: Some(variable.clone()),
        good: "updated by one thread at a time".to_owned(),
        bad: format!(
            "updated by two threads from {}",
            shown(&replacing.read.value)
        ),
        detail: Some(format!(
            "an update is lost here in {} of {} failing runs, and in none of {} passing ones",
            found.runs, counts.bad, counts.good
        )),
        stack: write.probe.functions().into_iter().map(escaped).collect(),
        task: label_of(write.position),
        roles: vec![FindingRole::Origin],
        events: Pair::new(None, Some(write.position)),
        ..Finding::new(
            FindingKind::Value,
            Some(SourceLocation::of(write.site, write.probe)),
        )
    };
    for other in &mut report.findings {
        other.roles.retain(|&role| role != FindingRole::Origin);
    }
    report.insert_findings(0, vec![finding]);
    report.chain.insert(0, 0);
    report.diverged = true;
    report.look_next.clear();
    report.lost_update = Some(LostUpdate {
        variable,
        failing_runs: found.runs,
        steps,
    });
    cite_events(report, traces);
    leave_out_of_chain_what_precedes_origin(report);
}

/// The other findings were ranked before the lost update was known, and only what comes after it can
/// follow from it.
fn leave_out_of_chain_what_precedes_origin(report: &mut Report) {
    let origin = report.findings[0].bad_event;
    for (index, finding) in report.findings.iter_mut().enumerate() {
        if finding.bad_event.is_some() && finding.bad_event < origin {
            finding.roles.clear();
            report.chain.retain(|&link| link != index);
        }
    }
}

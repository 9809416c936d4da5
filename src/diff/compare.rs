//! A whole comparison, from two traces to a report.

use super::align::{Alignment, KeyedTraces, TaskPair, pair_tasks};
use super::comparer::{Comparer, Onlookers, TraceComparison};
use super::explain::events::cite_events;
use super::explain::uncaught::uncaught_errors;
use super::explain::{advice, rank};
use super::finding::FindingKey;
use super::ledger::LedgerContents;
use super::noise::calibration::Instability;
use super::noise::review;
use super::observe::{crash, flow};
use super::options::Options;
use super::report::model::{Report, RunSummary};
use super::report::secrets::{LearntSecrets, hidden};
use super::row::AlignedRow;
use crate::base::{Pair, Side};
use crate::trace::Trace;
use crate::trace::context::ContextItem;
use rayon::prelude::*;
use rustc_hash::FxHashSet;
use std::ops::ControlFlow;

/// A report lists no more. Nobody reads that far, and the JSON stays small.
const MAX_FINDINGS: usize = 1000;

/// What further runs have taught.
#[derive(Default)]
pub(super) struct Lessons {
    pub instability: Instability,
    /// If set, no other difference is a finding.
    pub separating: Option<FxHashSet<FindingKey>>,
    /// The bound in the options has stopped a comparison of them.
    pub is_unfinished: bool,
}

/// Compares a good run with a bad one. The further runs only teach what is noise.
pub fn compare(
    good: &Trace,
    bad: &Trace,
    also_good: &[Trace],
    also_bad: &[Trace],
    options: &Options,
) -> Report {
    let mut like_runs = Vec::new();
    like_runs.extend(also_good.iter().map(|other| Pair::new(good, other)));
    like_runs.extend(also_bad.iter().map(|other| Pair::new(bad, other)));
    let calibrations: Vec<TraceComparison> = like_runs
        .into_par_iter()
        .map(|traces| all_differences(traces, options))
        .collect();
    let mut lessons = Lessons::default();
    for calibration in calibrations {
        lessons.is_unfinished |= calibration.is_stopped;
        let findings = calibration.ledger.findings;
        tracing::debug!("{} differences between like runs", findings.len());
        for finding in findings {
            lessons.instability.learn(finding);
        }
    }
    report_on(
        Pair::new(good, bad),
        &lessons,
        options,
        Onlookers::default(),
    )
}

/// As `compare` without further runs, and also says which events pair.
pub fn align(traces: Pair<&Trace>, options: &Options) -> (Report, Alignment) {
    let mut alignment = Alignment::default();
    let onlookers = Onlookers {
        alignment: Some(&mut alignment),
        ..Onlookers::default()
    };
    (
        report_on(traces, &Lessons::default(), options, onlookers),
        alignment,
    )
}

pub(super) fn report_on<'a>(
    traces: Pair<&Trace>,
    lessons: &'a Lessons,
    options: &'a Options,
    onlookers: Onlookers<'a>,
) -> Report {
    let keyed = keyed(traces, options);
    let pairs = pair_tasks(&keyed);
    let comparison = Comparer::run(
        &keyed,
        &pairs,
        options,
        Some(&lessons.instability),
        onlookers,
    );
    let mut caveats = advice::caveats(&keyed, &comparison);
    let mut ledger = comparison.ledger;
    if let Some(keys) = &lessons.separating {
        let removed = review::keep_only(&mut ledger.findings, keys);
        ledger.set_findings_aside(removed, options);
    }
    tracing::debug!(
        "{} findings; set aside: {:?}",
        ledger.findings.len(),
        ledger.set_aside
    );

    let crash = crash::find_crash(traces.bad, &pairs, options.calls.as_ref());
    let mut ranked = rank::rank(
        &ledger.findings,
        &ledger.context.entries,
        options.cause.as_ref(),
        crash.as_ref().map(|crash| crash.task.as_str()),
        options.calls.is_some(),
    );
    if ranked.findings.len() > MAX_FINDINGS {
        caveats.push(format!(
            "only the first {MAX_FINDINGS} of {} findings are listed",
            ranked.findings.len()
        ));
        ranked.truncate(MAX_FINDINGS);
    }
    let secrets = Some(&ledger.context.secrets).filter(|_| !options.show_secrets);
    let runs = match &options.calls {
        None => {
            let endings = endings(&pairs);
            Pair::of(|side| RunSummary {
                events: comparison.events[side],
                ending: endings[side].clone(),
                errors: uncaught_errors(traces[side], secrets),
            })
        }
        Some(_) => comparison.events.map(|events| RunSummary {
            events,
            ..RunSummary::default()
        }),
    };
    let mut report = Report {
        chain: ranked.chain(),
        crash,
        cause: ranked.cause,
        findings: ranked.findings,
        good: runs.good,
        bad: runs.bad,
        caveats,
        edited_lines: advice::edited_lines(&keyed),
        is_unfinished: lessons.is_unfinished || comparison.is_stopped,
        ..Report::default()
    };
    report.diverged = !report.findings.is_empty() || report.differing_endings().is_some();
    add_rest_of(ledger, &mut report, options);
    report.look_next = advice::look_next(&report, traces.bad);
    cite_events(&mut report, traces);
    report
}

/// Adds all of a ledger but its findings to a report, and hides the secrets in the whole.
fn add_rest_of(mut ledger: LedgerContents, report: &mut Report, options: &Options) {
    report.set_aside = ledger.set_aside;
    report.noise = ledger.examples;
    report.noise.sort_by_key(|example| example.rule);
    // The bad run's failures say most. Runs that agree may well look at other temporary files.
    if report.diverged {
        report.one_sided = ledger.one_sided;
    }
    report
        .one_sided
        .sort_by_key(|call| (call.run != Side::Bad.name(), call.result == "ok"));
    if !options.show_secrets {
        ledger.context.hide_secrets();
        let (given, learnt) = (&ledger.context.secrets, ledger.learnt_secrets.get_mut());
        for (name, value) in report.crash.iter_mut().flat_map(|crash| &mut crash.vars) {
            if given.cover(name, value) {
                learnt.learn(name, value);
                *value = hidden(std::mem::take(value));
            }
        }
        report.hide(given.and_learnt(learnt));
    }
    // The cause comes first, and then what the program read.
    report.context = ledger.context.entries;
    // Two workers of one server each have descriptors of their own.
    if options.calls.is_some() {
        let is_descriptor = |item: &ContextItem| matches!(item, ContextItem::Descriptor(_));
        report
            .context
            .retain(|entry| entry.read || !is_descriptor(&entry.item));
    }
    report.context.sort_by_key(|entry| {
        let cause = report.cause.as_ref();
        let is_cause = cause.is_some_and(|cause| rank::is_part_of(&entry.item, cause));
        (!is_cause, !entry.read)
    });
    let items = report.context.iter_mut().map(|entry| &mut entry.item);
    for item in items.chain(report.cause.as_mut().map(|cause| &mut cause.item)) {
        if let ContextItem::File(path) = item {
            *path = report.secrets.hide(path);
        }
    }
}

/// What is known after a `walk`.
pub struct Walked {
    /// Of each pair of tasks.
    pub labels: Vec<String>,
    /// What the rows have hidden for its name.
    pub learnt_secrets: LearntSecrets,
}

/// Shows `visit` every row of each pair of tasks. A break skips the rest of the pair.
pub fn walk(
    traces: Pair<&Trace>,
    options: &Options,
    visit: &mut dyn FnMut(&AlignedRow) -> ControlFlow<()>,
) -> Walked {
    let keyed = keyed(traces, options);
    let pairs = pair_tasks(&keyed);
    let instability = Instability::default();
    let onlookers = Onlookers {
        row_visitor: Some(visit),
        ..Onlookers::default()
    };
    let comparison = Comparer::run(&keyed, &pairs, options, Some(&instability), onlookers);
    Walked {
        labels: pairs.into_iter().map(|pair| pair.label).collect(),
        learnt_secrets: comparison.ledger.learnt_secrets.into_inner(),
    }
}

/// Compares two runs with only the rules of noise, and takes each copy of a difference for another.
pub(super) fn all_differences(traces: Pair<&Trace>, options: &Options) -> TraceComparison {
    let options = Options {
        bound: options.bound,
        scope: options.scope.clone(),
        ..Options::default()
    };
    let keyed = keyed(traces, &options);
    Comparer::run(
        &keyed,
        &pair_tasks(&keyed),
        &options,
        None,
        Onlookers::default(),
    )
}

fn keyed<'t>(traces: Pair<&'t Trace>, options: &Options) -> KeyedTraces<'t> {
    KeyedTraces::new(traces).narrowed(&options.scope, options.calls.as_ref())
}

/// Of the processes that no traced one started, the first that end differently, or else the first.
/// How a child ended is its parent's input.
fn endings(pairs: &[TaskPair]) -> Pair<Option<String>> {
    let mut first = None;
    for pair in pairs.iter().filter(|pair| pair.parent.is_none()) {
        let endings = pair.tasks.map(|task| task.and_then(flow::ending));
        if endings.all(Option::is_some) && endings.good != endings.bad {
            return endings;
        }
        first.get_or_insert(endings);
    }
    first.unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diff::options::TimeBound;
    use crate::trace::context::{Input, InputCall};
    use crate::trace::note::{Birth, Ending, Note};
    use crate::trace::{Site, Synthetic};
    use std::time::Duration;

    fn looping(iterations: u32, finish: impl FnOnce(&mut Synthetic)) -> Trace {
        let mut run = Synthetic::new();
        let site = run.site(Synthetic::statement("main", 1, 2));
        for _ in 0..iterations {
            run.hit(Synthetic::MAIN, site, 1, &[]);
        }
        finish(&mut run);
        run.finish()
    }

    #[test]
    fn time_or_an_interrupt_stops_a_comparison_and_it_says_so() {
        let trace = looping(5000, |run| run.exit(Synthetic::MAIN, 0));
        let bounds = [
            Some(TimeBound {
                time: Duration::ZERO,
                is_interrupted: || false,
            }),
            Some(TimeBound {
                time: Duration::MAX,
                is_interrupted: || true,
            }),
            None,
        ];
        for bound in bounds {
            let report = compare(
                &trace,
                &trace,
                &[],
                &[],
                &Options {
                    bound,
                    ..Options::default()
                },
            );
            assert_eq!(
                [report.is_unfinished, report.good.events < 5000],
                [bound.is_some(); 2]
            );
        }
    }

    #[test]
    fn what_one_run_does_after_we_detached_from_the_other_is_no_finding() {
        let good = looping(10, |run| {
            run.note(
                Synthetic::MAIN,
                Note::End {
                    how: Ending::Detached,
                    last: true,
                },
            )
        });
        let bad = looping(20, |run| {
            let refused = Input {
                call: InputCall::Connect,
                errno: Some(libc::ECONNREFUSED),
                ..Input::default()
            };
            run.note(Synthetic::MAIN, Note::Input(refused));
            let child = run.begin(Some(Synthetic::MAIN), Birth::Fork, 2);
            run.exit(child, 0);
            run.exit(Synthetic::MAIN, 0);
        });
        let report = compare(&good, &bad, &[], &[], &Options::default());
        assert!(!report.diverged, "{report:#?}");
    }

    #[test]
    fn the_last_of_a_long_line_of_forks_is_compared() {
        let [good, bad] = [1, 2].map(|branch| {
            let mut trace = Synthetic::new();
            let last = (200..5000).fold(Synthetic::MAIN, |parent, pid| {
                trace.begin(Some(parent), Birth::Fork, pid)
            });
            let sites = [2, 3, 4].map(|line| {
                trace.site(Site {
                    build_id: Some("one".into()),
                    ..Synthetic::statement("main", 1, line)
                })
            });
            for at in [0, branch] {
                trace.hit(last, sites[at], 1, &[]);
            }
            trace.exit(last, 0);
            trace.finish()
        });
        assert!(compare(&good, &bad, &[], &[], &Options::default()).diverged);
    }
}

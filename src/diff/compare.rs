//! A whole comparison, from two traces to a report.

use super::align::{KeyedTraces, TaskPair, pair_tasks};
use super::comparer::{Comparer, TraceComparison};
use super::explain::uncaught::uncaught_errors;
use super::explain::{advice, rank};
use super::noise::calibration::Instability;
use super::observe::{crash, flow};
use super::options::{Options, TimeBound};
use super::report::model::{Report, RunSummary};
use super::row::AlignedRow;
use crate::base::{Pair, Side};
use crate::trace::Trace;
use rayon::prelude::*;
use std::ops::ControlFlow;

/// A report lists no more. Nobody reads that far, and the JSON stays small.
const MAX_FINDINGS: usize = 1000;

/// Compares a good run with a bad one. The further runs only teach what is noise.
pub fn compare(
    good: &Trace,
    bad: &Trace,
    also_good: &[Trace],
    also_bad: &[Trace],
    options: &Options,
) -> Report {
    let traces = Pair::new(good, bad);
    let mut like_runs = Vec::new();
    like_runs.extend(also_good.iter().map(|other| Pair::new(good, other)));
    like_runs.extend(also_bad.iter().map(|other| Pair::new(bad, other)));
    let calibrations: Vec<TraceComparison> = like_runs
        .into_par_iter()
        .map(|traces| compare_like_runs(traces, options.bound))
        .collect();
    let mut instability = Instability::default();
    let mut is_unfinished = false;
    for calibration in calibrations {
        is_unfinished |= calibration.is_stopped;
        tracing::debug!(
            "{} differences between like runs",
            calibration.ledger.findings.len()
        );
        for finding in calibration.ledger.findings {
            instability.learn(finding);
        }
    }

    let keyed = KeyedTraces::new(traces);
    let pairs = pair_tasks(&keyed);
    let comparison = Comparer::run(&keyed, &pairs, options, Some(&instability), None);
    let mut caveats = advice::caveats(&keyed, &comparison);
    let mut ledger = comparison.ledger;
    tracing::debug!(
        "{} findings; set aside: {:?}",
        ledger.findings.len(),
        ledger.set_aside
    );

    let mut ranked = rank::rank(
        &ledger.findings,
        &ledger.context.entries,
        options.cause.as_ref(),
    );
    if ranked.findings.len() > MAX_FINDINGS {
        caveats.push(format!(
            "only the first {MAX_FINDINGS} of {} findings are listed",
            ranked.findings.len()
        ));
        ranked.truncate(MAX_FINDINGS);
    }
    let secrets = (!options.show_secrets).then_some(&ledger.context.secrets);
    let crash = crash::find_crash(bad, &pairs, secrets);
    if !options.show_secrets {
        ledger.context.hide_secrets();
    }
    let secrets = Some(&ledger.context.secrets).filter(|_| !options.show_secrets);
    let errors = traces.map(|trace| uncaught_errors(trace, secrets));
    // The cause comes first, and then what the program read.
    let mut context = ledger.context.entries;
    context.sort_by_key(|entry| {
        let cause = ranked.cause.as_ref();
        let is_cause = cause.is_some_and(|cause| rank::is_part_of(&entry.item, cause));
        (!is_cause, !entry.read)
    });
    ledger.examples.sort_by_key(|example| example.rule);
    let endings = endings(&pairs);
    let runs = Pair::of(|side| RunSummary {
        events: comparison.events[side],
        ending: endings[side].clone(),
        errors: errors[side].clone(),
    });
    let mut report = Report {
        chain: ranked.chain(),
        crash,
        one_sided: ledger.one_sided,
        cause: ranked.cause,
        findings: ranked.findings,
        context,
        set_aside: ledger.set_aside,
        noise: ledger.examples,
        good: runs.good,
        bad: runs.bad,
        caveats,
        is_unfinished: is_unfinished || comparison.is_stopped,
        ..Report::default()
    };
    report.diverged = !report.findings.is_empty() || report.differing_endings().is_some();
    // The bad run's failures say most. Runs that agree may well look at other temporary files.
    report.one_sided.retain(|_| report.diverged);
    report
        .one_sided
        .sort_by_key(|call| (call.run != Side::Bad.name(), call.result == "ok"));
    report.look_next = advice::look_next(&report, bad);
    report
}

/// Shows `visit` every row of each pair of tasks, and returns the labels of the pairs. A break
/// skips the rest of the pair.
pub fn walk(
    good: &Trace,
    bad: &Trace,
    options: &Options,
    visit: &mut dyn FnMut(&AlignedRow) -> ControlFlow<()>,
) -> Vec<String> {
    let keyed = KeyedTraces::new(Pair::new(good, bad));
    let pairs = pair_tasks(&keyed);
    Comparer::run(
        &keyed,
        &pairs,
        options,
        Some(&Instability::default()),
        Some(visit),
    );
    pairs.into_iter().map(|pair| pair.label).collect()
}

/// Compares two runs of one side, so that whatever is found can be learnt as noise.
fn compare_like_runs(traces: Pair<&Trace>, bound: Option<TimeBound>) -> TraceComparison {
    let keyed = KeyedTraces::new(traces);
    let options = Options {
        bound,
        ..Options::default()
    };
    Comparer::run(&keyed, &pair_tasks(&keyed), &options, None, None)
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

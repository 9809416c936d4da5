//! Comparing two runs: alignment, noise, ranking and reports.
//!
//! `align` pairs the events of two traces in one pass, and `comparer` looks at each pair: at its `values`, at the
//! `flow` where the runs part, and at the `inputs` between them. What the rules of `noise` and the `calibration` runs
//! do not explain goes into the `ledger`, each finding with the earlier ones that it may follow from. `rank` makes a
//! story of those. Memory grows with the code that ran, never with the length of the runs.

mod align;
mod comparer;
mod context;
mod explain;
mod ledger;
mod noise;
mod observe;
mod report;
mod source;
mod walk;

pub use report::html;
pub use report::model::*;
pub use report::secrets::{HIDDEN, Secrets};
pub use report::text::render;
pub use walk::{AlignedRow, ComparedVariable, RowEvent, ValueVerdict, walk};

pub use {
    AlignedRow as Row, ComparedVariable as Compared, RowEvent as Step, RowPosition as Position,
    SourceLocation as Location, TimeBound as Bound, ValueVerdict as Verdict,
};

use crate::trace::Trace;
use align::{BAD, GOOD, Keyed, Pair, pair_tasks};
use comparer::Comparer;
use explain::{advice, rank};
use noise::calibration::Unstable;
use observe::flow;
use rayon::prelude::*;
use std::time::Duration;

/// A report lists no more.
const MAX_FINDINGS: usize = 1000;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// What is known or suspected of the cause. Without it, the report names the difference that the origin shows.
    pub cause: Option<Cause>,
    pub show_noise: bool,
    pub show_secrets: bool,
    /// Set nothing aside but locals that have no value yet.
    pub no_mask: bool,
    pub bound: Option<TimeBound>,
}

/// When a pass over two traces stops short of their ends. Only with one does a report depend on the machine.
#[derive(Clone, Copy, Debug)]
pub struct TimeBound {
    pub time: Duration,
    pub is_interrupted: fn() -> bool,
}

impl Options {
    fn looks_at_addresses(&self) -> bool {
        self.show_noise || self.no_mask
    }
}

/// The further runs only teach what is noise.
pub fn compare(
    good: &Trace,
    bad: &Trace,
    also_good: &[Trace],
    also_bad: &[Trace],
    options: &Options,
) -> Report {
    let like_runs: Vec<_> = also_good
        .iter()
        .map(|it| [good, it])
        .chain(also_bad.iter().map(|it| [bad, it]))
        .collect();
    let lessons: Vec<_> = like_runs
        .into_par_iter()
        .map(|traces| unstable_between(traces, options.bound))
        .collect();
    let lessons_are_unfinished = lessons.iter().any(|&(_, is_stopped)| is_stopped);
    let mut unstable = Unstable::default();
    lessons
        .into_iter()
        .flat_map(|(entries, _)| entries)
        .for_each(|entry| unstable.learn(entry));
    let keyed = Keyed::new([good, bad]);
    let pairs = pair_tasks(&keyed);
    let comparer = Comparer::run(&keyed, &pairs, options, Some(&unstable), None);
    let mut caveats = advice::caveats(&keyed, &comparer);
    let endings = endings(&pairs);
    let [good_run, bad_run] = [GOOD, BAD].map(|side| RunSummary {
        events: comparer.events[side],
        ending: endings[side].clone(),
    });
    let is_unfinished = comparer.is_stopped || lessons_are_unfinished;
    let mut ledger = comparer.ledger;
    let mut ranked = rank::rank(
        &ledger.entries,
        &ledger.circumstances.entries,
        options.cause.as_ref(),
    );
    if ranked.findings.len() > MAX_FINDINGS {
        caveats.push(format!(
            "only the first {MAX_FINDINGS} of {} findings are listed",
            ranked.findings.len()
        ));
        ranked.truncate(MAX_FINDINGS);
    }
    if !options.show_secrets {
        ledger.circumstances.hide_secrets();
    }
    let mut context = ledger.circumstances.entries;
    let cause = ranked.cause;
    context.sort_by_key(|it| {
        (
            !cause
                .as_ref()
                .is_some_and(|cause| rank::is_part_of(&it.difference, cause)),
            !it.read,
        )
    });
    ledger.examples.sort_by_key(|example| example.rule);
    let mut report = Report {
        cause,
        findings: ranked.findings,
        context,
        set_aside: ledger.set_aside,
        noise: ledger.examples,
        good: good_run,
        bad: bad_run,
        caveats,
        is_unfinished,
        ..Report::default()
    };
    report.diverged = !report.findings.is_empty() || report.differing_endings().is_some();
    report.look_next = advice::look_next(&report, [good, bad]);
    report
}

/// Also returns whether the bound stopped it.
fn unstable_between(traces: [&Trace; 2], bound: Option<TimeBound>) -> (Vec<ledger::Entry>, bool) {
    let (keyed, options) = (
        Keyed::new(traces),
        Options {
            bound,
            ..Options::default()
        },
    );
    let comparer = Comparer::run(&keyed, &pair_tasks(&keyed), &options, None, None);
    (comparer.ledger.entries, comparer.is_stopped)
}

/// Of the processes that no traced one started, the first that end differently, or else the first. How a child ended
/// is its parent's input.
fn endings(pairs: &[Pair]) -> [Option<String>; 2] {
    let roots = pairs.iter().filter(|pair| pair.parent.is_none());
    let endings = roots.map(|pair| pair.tasks.map(|task| task.and_then(flow::ending)));
    endings
        .min_by_key(|[good, bad]| good.is_none() || bad.is_none() || good == bad)
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::note::{Birth, Ending, Note};
    use crate::trace::{Site, Synthetic, context::Input};

    fn looping(turns: u32, finish: impl FnOnce(&mut Synthetic)) -> Trace {
        let mut run = Synthetic::new();
        let site = run.site(Synthetic::statement("main", 1, 2));
        (0..turns).for_each(|_| run.hit(Synthetic::MAIN, site, 1, &[]));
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
    fn what_one_run_does_after_the_other_was_let_go_is_no_finding() {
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
                call: crate::trace::context::InputCall::Connect,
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
            [0, branch]
                .into_iter()
                .for_each(|at| trace.hit(last, sites[at], 1, &[]));
            trace.exit(last, 0);
            trace.finish()
        });
        assert!(compare(&good, &bad, &[], &[], &Options::default()).diverged);
    }
}

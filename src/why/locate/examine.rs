//! Traces the statements of two launches, and compares them.
//!
//! Values everywhere would cost minutes, so unless the user has named places there are two passes:
//! all code without values, and then what `focus` picks from that, with values.

use super::focus;
use crate::base::{Pair, Side, remark};
use crate::diff::{self, Cause, Finding, Report};
use crate::record::{Selection, Vars, WhoseLines};
use crate::trace::Trace;
use crate::trace::context::ContextItem;
use crate::why::error::Error;
use crate::why::proof::Proof;
use crate::why::prove::judge::{RunJudge, alternating_sides};
use crate::why::run::rerun::{Coverage, Launch, Rerun, RunStatus};
use crate::why::run::runner::Rerunner;
use crate::why::run::watch;
use std::time::{Duration, Instant};

/// How often a flaky side is run to get one run that goes its way. If it goes that way half of the
/// time, this fails one time in 64.
const FLAKY_ATTEMPTS: usize = 6;
/// If two traced runs of each side take this long, the usual third teaches too little about noise
/// to be worth the wait.
const SLOW_RUNS: Duration = Duration::from_secs(8);
/// The runtime libraries that act on a process's context, as `getopt` and the locale do. The usual
/// selection leaves them out.
const DECIDING_RUNTIMES: [&str; 2] = ["libc.so", "libstdc++.so"];
const LOADER: &str = "ld-*";

pub struct Examination<'a, 'o> {
    pub runner: &'a mut Rerunner<'o>,
    pub launches: &'a Pair<Launch>,
    pub cause: Option<Cause>,
    /// Tells whether a traced run went as its side should, if the sides differ from outside.
    pub judge: Option<&'a RunJudge>,
    pub proof: &'a mut Proof,
}

pub struct Examined {
    pub coverage: Coverage,
    /// The first of each side is the one to which the findings refer.
    traces: Pair<Vec<Trace>>,
    pub report: Report,
    bound: Option<diff::TimeBound>,
}

#[derive(Default)]
struct TracedRuns {
    /// Each side has at least one.
    traces: Pair<Vec<Trace>>,
    /// A side whose first run did not go its way.
    untypical: Option<Side>,
}

impl Examination<'_, '_> {
    /// The places that the user named, or else those at which a pass without values shows the runs
    /// to part.
    pub fn choose_coverage(&mut self) -> Result<Coverage, Error> {
        let options = self.runner.options;
        let mut selection = options.selection.clone();
        if !selection.names_places() {
            let wide = self.trace_once(&self.all_code())?;
            let cause = self.cause.clone();
            let traces = Pair::of(|side| &wide[side][0]);
            selection = Selection {
                vars: selection.vars,
                exact_time: selection.exact_time,
                lines: WhoseLines::Native,
                ..focus::choose(traces, cause.as_ref(), || self.report(&wide))
            };
            if !selection.names_places() {
                tracing::debug!("no statement ran, so there is nothing to trace with values");
                return Ok(Coverage::Outside);
            }
            let flags = selection.as_flags().join(" ");
            tracing::debug!(flags, "chose the code to trace with values");
            if options.verbose {
                remark(format_args!("tracing with {flags}"));
            }
        }
        Ok(Coverage::Statements {
            selection,
            allow_empty: false,
        })
    }

    fn all_code(&self) -> Coverage {
        let mut libraries = Vec::from(DECIDING_RUNTIMES.map(String::from));
        // The loader runs long, and differs with any change of path. So it is left out unless the
        // cause is one of its own variables.
        if let Some(cause) = &self.cause
            && matches!(&cause.item, ContextItem::Variable(name) if name.starts_with(b"LD_"))
        {
            libraries.push(LOADER.to_owned());
        }
        Coverage::Statements {
            selection: Selection {
                libraries,
                vars: Vars::None,
                ..Selection::default()
            },
            allow_empty: true,
        }
    }

    /// Traces each side as often as the user asked, and compares them.
    pub fn compare(&mut self, coverage: &Coverage) -> Result<Examined, Error> {
        let TracedRuns { traces, untypical } = self.record(coverage, self.runner.options.runs)?;
        let mut report = self.report(&traces);
        if let Some(side) = untypical {
            report.caveats.push(format!(
                "with its statements traced, the {} run did not go as it does without",
                side.name()
            ));
        }
        Ok(Examined {
            coverage: coverage.clone(),
            traces,
            report,
            bound: self.runner.options.diff.bound,
        })
    }

    /// One trace of each side.
    pub(super) fn trace_once(&mut self, coverage: &Coverage) -> Result<Pair<Vec<Trace>>, Error> {
        Ok(self.record(coverage, 1)?.traces)
    }

    pub(super) fn report(&mut self, traces: &Pair<Vec<Trace>>) -> Report {
        let Pair { good, bad } = traces;
        let options = self.runner.options.diff_with(self.cause.clone());
        let report = diff::compare(&good[0], &bad[0], &good[1..], &bad[1..], &options);
        tracing::debug!(findings = report.findings.len(), "compared the traces");
        self.proof.say_if_unfinished(&report);
        report
    }

    fn record(&mut self, coverage: &Coverage, runs_a_side: usize) -> Result<TracedRuns, Error> {
        let mut recorded = TracedRuns::default();
        let start = Instant::now();
        let is_about_personality = self.launches.any(|it| it.changes.personality.is_some());
        for (runs_so_far, side) in alternating_sides(runs_a_side).enumerate() {
            let is_third_round = runs_a_side == 3 && runs_so_far == 4;
            if is_third_round && start.elapsed() > SLOW_RUNS {
                tracing::debug!("traced runs are slow, so the third of each side is left out");
                break;
            }
            // Further runs show what depends on addresses. With one run a side, addresses are kept
            // from changing instead.
            let launch = Launch {
                fixed_addresses: runs_a_side == 1 && !is_about_personality,
                ..self.launches[side].clone()
            };
            let run = self.run_until_typical(side, &launch, coverage)?;
            if run.observed.status == RunStatus::LetGo || run.trace.cut().is_some() {
                self.proof.say_cut(side, watch::hits(&run.trace));
            }
            if !self.is_typical(&run, side) {
                tracing::debug!(
                    side = side.name(),
                    "the traced run did not go its side's way"
                );
                if !recorded.traces[side].is_empty() {
                    continue;
                }
                recorded.untypical = Some(side);
            }
            recorded.traces[side].push(run.trace);
        }
        Ok(recorded)
    }

    /// Tries again only if the failure is flaky. The last attempt is returned however it went.
    fn run_until_typical(
        &mut self,
        side: Side,
        launch: &Launch,
        coverage: &Coverage,
    ) -> Result<Rerun, Error> {
        let mut run = self.runner.run(launch, coverage)?;
        for _ in 1..FLAKY_ATTEMPTS {
            if !self.proof.flaky || self.is_typical(&run, side) {
                break;
            }
            run = self.runner.run(launch, coverage)?;
        }
        Ok(run)
    }

    /// A run that was let go cannot be judged, and is taken to have gone its side's way.
    fn is_typical(&self, run: &Rerun, side: Side) -> bool {
        run.observed.status == RunStatus::LetGo
            || self
                .judge
                .is_none_or(|judge| judge.side_of(&run.observed) == Some(side))
    }
}

impl Examined {
    /// For runs that look alike from outside: a run is bad if it parts from the good ones as
    /// `finding` says. `None` if it could not be compared to its end.
    pub fn side_of(&self, run: &Rerun, finding: &Finding) -> Option<Side> {
        let good = &self.traces.good;
        let options = diff::Options {
            bound: self.bound,
            ..Default::default()
        };
        let report = diff::compare(&good[0], &run.trace, &good[1..], &[], &options);
        if report
            .findings
            .iter()
            .any(|found| is_same_finding(found, finding))
        {
            Some(Side::Bad)
        } else if report.is_unfinished {
            None
        } else {
            Some(Side::Good)
        }
    }

    /// The two traces to which the findings refer.
    pub fn first_traces(&self) -> Pair<&Trace> {
        self.traces.each_ref().map(|all| &all[0])
    }

    /// The report, and the two traces to which it refers.
    pub fn into_parts(self) -> (Report, Pair<Trace>) {
        (self.report, self.traces.map(|mut all| all.swap_remove(0)))
    }
}

/// Whether two comparisons have found the same thing at the same line, whatever the values.
pub fn is_same_finding(a: &Finding, b: &Finding) -> bool {
    let [line_a, line_b] = [a, b].map(|it| it.location.as_ref().map(|at| (&at.function, at.line)));
    a.kind == b.kind && a.variable == b.variable && line_a == line_b
}

//! Traces the statements of two launches, and compares them.
//!
//! Values everywhere would cost minutes, so unless the user has named places there are two passes: all code without
//! values, and then what `focus` picks from that, with them.

use super::focus;
use crate::base::Bytes;
use crate::diff::{self, Cause, Finding, Report};
use crate::record::Vars;
use crate::trace::Trace;
use crate::trace::context::Kind;
use crate::why::proof::Proof;
use crate::why::run::runner::{Launch, Run, Runner, Status, Tracing};
use crate::why::run::watch;
use crate::why::{Error, Pair, Side};
use std::time::{Duration, Instant};

/// Tries at a run that goes its side's way, when the failure is flaky.
const ATTEMPTS: usize = 6;
/// If two traced runs a side take this long, the usual third teaches too little about noise to be worth the wait.
const SLOW_RUNS: Duration = Duration::from_secs(8);

pub struct Examination<'a, 'o> {
    pub runner: &'a mut Runner<'o>,
    pub launches: &'a Pair<Launch>,
    pub cause: Option<Cause>,
    /// Whether a run went as its side should.
    pub is_typical: &'a dyn Fn(&Run, Side) -> bool,
    pub proof: &'a mut Proof,
}

pub struct Examined {
    pub tracing: Tracing,
    /// The first of each side is the one to which the findings refer.
    pub traces: Pair<Vec<Trace>>,
    pub report: Report,
    bound: Option<diff::Bound>,
}

impl Examination<'_, '_> {
    /// The places that the user named, or else those at which a pass without values shows the runs to part.
    pub fn choose(&mut self) -> Result<Tracing, Error> {
        let selection = &self.runner.options.selection;
        let mut flags = selection.words();
        if flags.is_empty() {
            let (wide, _) = self.record(&self.everything(), 1)?;
            let cause = self.cause.clone();
            flags = focus::choose(&Pair::of(|side| &wide[side][0]), cause.as_ref(), || {
                self.report(&wide)
            });
            if flags.is_empty() {
                return Ok(Tracing::Outside);
            }
            if self.runner.options.verbose {
                crate::base::remark(format_args!(
                    "tracing with {}",
                    Bytes::from(flags.join(" "))
                ));
            }
        }
        flags.extend(selection.exact_time.then(|| "--time=exact".to_owned()));
        Ok(Tracing::Statements(flags, selection.vars))
    }

    /// The loader is left out unless the cause is its business: it runs long, and differs with any change of path.
    fn everything(&self) -> Tracing {
        let is_for_loader = self.cause.as_ref().is_some_and(|cause| {
            cause.item.kind() == Kind::Env && cause.item.name().starts_with("LD_")
        });
        let flags = ["--lib=libc.so", "--lib=libstdc++.so", "--allow-empty"];
        let flags = flags
            .into_iter()
            .chain(is_for_loader.then_some("--lib=ld-*"));
        Tracing::Statements(flags.map(String::from).collect(), Vars::None)
    }

    pub fn compare(&mut self, tracing: &Tracing, runs_a_side: usize) -> Result<Examined, Error> {
        let (traces, stray) = self.record(tracing, runs_a_side)?;
        let mut report = self.report(&traces);
        if let Some(side) = stray.map(Side::name) {
            report.caveats.push(format!(
                "with its statements traced, the {side} run did not go as it does without"
            ));
        }
        Ok(Examined {
            tracing: tracing.clone(),
            traces,
            report,
            bound: self.runner.options.diff.bound,
        })
    }

    fn report(&mut self, Pair { good, bad }: &Pair<Vec<Trace>>) -> Report {
        let options = diff::Options {
            cause: self.cause.clone(),
            ..self.runner.options.diff.clone()
        };
        let report = diff::compare(&good[0], &bad[0], &good[1..], &bad[1..], &options);
        self.proof.say_if_unfinished(&report);
        report
    }

    /// Also returns a side whose first run did not go its way.
    ///
    /// Further runs show what depends on addresses. With one run a side, addresses are kept from changing instead.
    fn record(
        &mut self,
        tracing: &Tracing,
        runs_a_side: usize,
    ) -> Result<(Pair<Vec<Trace>>, Option<Side>), Error> {
        let (mut traces, mut stray) = (Pair::<Vec<Trace>>::default(), None);
        let start = Instant::now();
        for (turn, side) in Side::turns(runs_a_side).enumerate() {
            if turn == 4 && runs_a_side == 3 && start.elapsed() > SLOW_RUNS {
                break;
            }
            let launch = Launch {
                fixed_addresses: runs_a_side == 1,
                ..self.launches[side].clone()
            };
            let (run, is_typical) = self.run(side, &launch, tracing)?;
            if run.status == Status::LetGo || run.trace.cut().is_some() {
                self.proof.say_cut(side, watch::hits(&run.trace));
            }
            match (is_typical, traces[side].is_empty()) {
                (false, false) => continue,
                (false, true) => stray = Some(side),
                (true, _) => {}
            }
            traces[side].push(run.trace);
        }
        Ok((traces, stray))
    }

    fn run(
        &mut self,
        side: Side,
        launch: &Launch,
        tracing: &Tracing,
    ) -> Result<(Run, bool), Error> {
        let mut attempts_left = if self.proof.flaky { ATTEMPTS } else { 1 };
        loop {
            let run = self.runner.run(launch, tracing)?;
            let is_typical = run.status == Status::LetGo || (self.is_typical)(&run, side);
            attempts_left -= 1;
            if is_typical || attempts_left == 0 {
                return Ok((run, is_typical));
            }
        }
    }
}

impl Examined {
    /// For runs that look alike from outside: a run is bad if it parts from the good ones as `finding` says.
    pub fn side_of(&self, run: &Run, finding: &Finding) -> Option<Side> {
        let good = &self.traces.good;
        let report = diff::compare(
            &good[0],
            &run.trace,
            &good[1..],
            &[],
            &diff::Options {
                bound: self.bound,
                ..Default::default()
            },
        );
        let parts = report.findings.iter().any(|found| is_same(found, finding));
        if parts {
            Some(Side::Bad)
        } else {
            (!report.is_unfinished).then_some(Side::Good)
        }
    }

    pub fn into_parts(mut self) -> (Report, Pair<Trace>) {
        (
            self.report,
            Pair::of(|side| self.traces[side].swap_remove(0)),
        )
    }
}

pub fn is_same(a: &Finding, b: &Finding) -> bool {
    let place = |finding: &Finding| {
        finding
            .location
            .as_ref()
            .map(|at| (at.function.clone(), at.line))
    };
    a.kind == b.kind && a.variable == b.variable && place(a) == place(b)
}

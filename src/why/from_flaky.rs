//! `why` on one command that sometimes fails.
//!
//! A failure that comes by chance cannot be asked for again, so every run is traced, with its values and
//! with exact times. The runs are then sorted by how they went, and the two kinds are compared. Nothing is
//! changed in any run, and so nothing is proved.

use super::answer::Answer;
use super::error::Error;
use super::options::WhyOptions;
use super::proof::{FlakyRuns, NO_STATEMENTS, Proof, distinctive_output};
use super::prove::judge::samples;
use super::run::rerun::{Coverage, Launch, Rerun, RunStatus};
use super::run::runner::Rerunner;
use crate::base::{Pair, Side, escaped, remark};
use crate::diff::{self, Report};
use crate::record::Selection;
use crate::trace::Trace;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::time::Instant;

/// A branch that goes either way by chance separates five runs from five others one time in 512.
const RUNS_OF_EACH_KIND: usize = 5;

/// The runs so far.
#[derive(Default)]
struct Gathered {
    /// The first few of each kind.
    kept: Pair<Vec<Rerun>>,
    counts: Pair<usize>,
    /// Why there are no more.
    bound: Option<Error>,
}

pub fn from_flaky(command: &OsStr, options: &WhyOptions) -> Result<Answer, Error> {
    remark(format_args!(
        "running the command until it has both passed and failed (at most {} runs, {} s)",
        options.max_runs,
        options.max_time.as_secs_f64()
    ));
    let mut runner = Rerunner::new(options)?;
    let gathered = gather(&mut runner, command)?;
    let mut proof = describe(&gathered, options);
    proof.runs = runner.runs;
    runner.progress.begin_step("comparing the runs");
    let mut traces = gathered.kept.map(|runs| {
        runs.into_iter()
            .map(|run| run.trace)
            .collect::<Vec<Trace>>()
    });
    if let Some(side) = Side::BOTH.into_iter().find(|&side| traces[side].is_empty()) {
        // The page and `--keep` need two runs, and there is only one kind.
        let only = traces[side.other()].swap_remove(0);
        let copy = only.reopened().map_err(Error::io("read a trace again"))?;
        return Ok(Answer {
            report: Report::default(),
            proof,
            traces: Pair::new(only, copy),
        });
    }
    let (mut report, shown) =
        diff::compare_kinds(traces.each_ref().map(Vec::as_slice), &options.diff);
    proof.say_if_unfinished(&report);
    report.diverged = true;
    let traces = Pair::new(traces.good.swap_remove(0), traces.bad.swap_remove(shown));
    if traces.bad.sites().is_empty() {
        report.look_next = vec![NO_STATEMENTS.to_owned()];
    }
    let warnings = traces.bad.service().warnings.iter();
    report
        .caveats
        .extend(warnings.map(|warning| escaped(warning)));
    Ok(Answer {
        report,
        proof,
        traces,
    })
}

fn gather(runner: &mut Rerunner, command: &OsStr) -> Result<Gathered, Error> {
    let options = runner.options;
    let launch = Launch {
        name: options.name.clone(),
        has_own_seed: true,
        ..Launch::shell(command)
    };
    let coverage = Coverage::Statements {
        selection: Selection {
            exact_time: true,
            ..options.selection.clone()
        },
        allow_empty: !options.selection.names_places(),
    };
    runner
        .progress
        .begin_step("gathering passing and failing runs");
    let wanted = options.runs.max(RUNS_OF_EACH_KIND);
    let start = Instant::now();
    let mut gathered = Gathered::default();
    while gathered.kept.any(|runs| runs.len() < wanted) {
        // Once there is something to compare, the rest of the time is left for that.
        if gathered.counts.all(|&count| count > 0) && start.elapsed() > options.max_time / 2 {
            gathered.bound = Some(Error::TooLong(options.max_time));
            break;
        }
        let run = match runner.run(&launch, &coverage) {
            Ok(run) if run.observed.status == RunStatus::LetGo => Err(Error::TooLongToJudge),
            other => other,
        };
        let run = match run {
            Ok(run) => run,
            Err(error)
                if gathered.counts.any(|&count| count > 0)
                    && (error.is_out_of_budget() || matches!(error, Error::TooLongToJudge)) =>
            {
                gathered.bound = Some(error);
                break;
            }
            Err(error) => return Err(error),
        };
        let passed = run
            .observed
            .passed_check
            .unwrap_or(run.observed.status == RunStatus::Exited(0));
        let side = if passed { Side::Good } else { Side::Bad };
        gathered.counts[side] += 1;
        if gathered.kept[side].len() < wanted {
            gathered.kept[side].push(run);
        }
    }
    Ok(gathered)
}

fn describe(gathered: &Gathered, options: &WhyOptions) -> Proof {
    let Gathered {
        kept,
        counts,
        bound,
    } = gathered;
    let all = counts.good + counts.bad;
    let mut proof = Proof::default();
    proof.flaky = counts.all(|&count| count > 0);
    proof.reproduced = counts.bad > 0;
    proof.judged_by = Some(if options.check.is_some() {
        "check"
    } else {
        "exit status"
    });
    proof.flaky_runs = Some(FlakyRuns {
        passed: counts.good,
        failed: counts.bad,
    });
    let texts = Pair::of(|side| {
        let statuses: BTreeSet<RunStatus> =
            kept[side].iter().map(|run| run.observed.status).collect();
        let mut parts = vec![format!("{} of {all} runs", counts[side])];
        parts.extend(statuses.iter().map(RunStatus::to_string));
        if proof.flaky {
            parts.extend(distinctive_output(
                &samples(kept),
                side,
                options.diff.show_secrets,
            ));
        }
        parts.join("; ")
    });
    (proof.good, proof.bad) = (Some(texts.good), Some(texts.bad));
    if proof.flaky {
        proof.say(format!(
            "none: {} passing runs were compared with {} failing ones, and nothing was changed in them",
            kept.good.len(),
            kept.bad.len()
        ));
    } else if counts.good > 0 && options.check.is_none() {
        proof.say("every run exited with status 0; if a failing one shows only in its output, say so with --check");
    }
    if !proof.flaky {
        proof.say("tracing changes the timing of a run; trace less with --file or --function to change it less");
    }
    match bound {
        Some(error) if proof.flaky => proof.say_bound(format!(
            "with so few runs, a finding may be chance: {error}"
        )),
        Some(error) => proof.say_bound(error.to_string()),
        None => {}
    }
    proof
}

//! `why` on two shell lines.

use super::locate::examine::{Examination, Examined};
use super::proof::{BY_DIVERGENCE, Proof, cause, secrets};
use super::prove::hybrid::Sides;
use super::prove::judge::{Judge, Outlook, sample};
use super::prove::search::{Conclusion, Experiment};
use super::prove::suspect::suspect;
use super::prove::target;
use super::run::runner::{Launch, Run, Runner, Status, Tracing};
use super::run::survey::Program;
use super::{Answer, Error, Options, Pair, Side, reproduce};
use crate::base::Bytes;
use crate::base::remark;
use crate::diff::{self, Cause, ContextEntry, Report};
use crate::trace::Trace;
use crate::trace::context::{Difference, Kind};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

/// How many of a line's programs are tried as the target.
const MAX_TARGETS: usize = 3;

/// What is known with one program as the target.
struct Inquiry {
    sides: Sides,
    /// Of the lines as they stand, with no statement traced.
    runs: Pair<Vec<Run>>,
    judge: Option<Judge>,
    conclusion: Option<Conclusion>,
    proof: Proof,
}

pub fn from_lines(lines: &Pair<OsString>, options: &Options) -> Result<Answer, Error> {
    let (runs, seconds) = (options.max_runs, options.max_time.as_secs_f64());
    remark(format_args!(
        "running both commands repeatedly, some with a changed context (at most {runs} runs, {seconds} s)"
    ));
    let mut runner = Runner::new(options)?;
    let mut targets = targets(&mut runner, lines)?.into_iter();
    let mut inquiry = Inquiry::open(
        &mut runner,
        targets.next().expect("there is always a target"),
    )?;
    if matches!(
        inquiry.conclusion,
        Some(Conclusion::Elsewhere(_) | Conclusion::Unclear)
    ) && inquiry.suspect().is_none()
    {
        let mut others = targets.filter_map(|launches| Inquiry::open(&mut runner, launches).ok());
        inquiry = others
            .find(|other| matches!(other.conclusion, Some(Conclusion::Proved(_))))
            .unwrap_or(inquiry);
    }
    inquiry.explain(&mut runner, &lines.bad)
}

/// The launches to try, at least one pair.
fn targets(runner: &mut Runner, lines: &Pair<OsString>) -> Result<Vec<Pair<Launch>>, Error> {
    let whole = Pair::of(|side| Launch::shell(&lines[side]));
    let named = |name: &dyn Fn(Side) -> OsString| {
        Pair::of(|side| Launch {
            name: Some(name(side)),
            ..whole[side].clone()
        })
    };
    if let Some(name) = &runner.options.name {
        return Ok(vec![named(&|_| name.clone())]);
    }
    let runs = Pair::try_of(|side| run_plain(runner, &whole, side))?;
    let mut pairs = target::candidates(&Pair::of(|side| &runs[side].survey), |program| {
        !is_our_shell(program, &whole)
    });
    let mut seen = std::collections::HashSet::new();
    pairs.retain(|pair| seen.insert(pair.bad.name()));
    let launches: Vec<_> = pairs
        .iter()
        .take(MAX_TARGETS)
        .map(|pair| named(&|side| pair[side].name().into()))
        .collect();
    Ok(if launches.is_empty() {
        vec![whole]
    } else {
        launches
    })
}

fn is_our_shell(program: &Program, launches: &Pair<Launch>) -> bool {
    let arguments = || program.context.arguments.iter().map(Bytes::as_os_str);
    Side::turns(1).any(|side| arguments().eq(&launches[side].command))
}

fn run_plain(runner: &mut Runner, launches: &Pair<Launch>, side: Side) -> Result<Run, Error> {
    let run = runner.run_plain(&launches[side], side)?;
    match &launches[side].name {
        Some(name) if run.survey.programs.is_empty() => Err(no_target(side, name, &run)),
        _ => Ok(run),
    }
}

fn no_target(side: Side, name: &OsStr, run: &Run) -> Error {
    let complaint = run.output[1]
        .split(|&byte| byte == b'\n')
        .find(|line| !line.is_empty());
    let said = complaint
        .map(|line| format!(" and said \"{}\"", Bytes::from(line)))
        .unwrap_or_default();
    let hint = format!(
        "it gave {}{said}. Correct the command, or --name",
        run.status
    );
    Error::NoTarget {
        side: side.name(),
        name: Bytes::from(name.to_owned()).to_string(),
        hint,
    }
}

impl Inquiry {
    /// Runs both lines, and searches for the cause if they differ from outside.
    fn open(runner: &mut Runner, launches: Pair<Launch>) -> Result<Inquiry, Error> {
        let runs = sample(runner.options.runs, |side| {
            run_plain(runner, &launches, side)
        })?;
        let sides = sides(launches, &runs);
        let mut proof = Proof::default();
        let judge = match Judge::learn(&runs) {
            Outlook::Differs(judge) => Some(judge),
            Outlook::Flaky(judge) => {
                proof.say_flaky();
                Some(judge)
            }
            Outlook::Alike => None,
        };
        proof.describe(&runs, judge.as_ref(), runner.options.diff.show_secrets);
        if !matches!(judge, Some(Judge::Check)) && runner.options.check.is_some() {
            proof.say(
                "the check does not pass the good runs and fail the bad ones, so it was not used",
            );
        }
        let mut conclusion = None;
        if let Some(judge) = judge.as_ref().filter(|_| !proof.flaky) {
            let mut experiment = Experiment {
                runner,
                sides: &sides,
                tracing: Tracing::Outside,
                judge: &|run| judge.side_of(run),
            };
            conclusion = proof.conclude(experiment.search(&runs.bad[0].survey))?;
        }
        Ok(Inquiry {
            sides,
            runs,
            judge,
            conclusion,
            proof,
        })
    }

    fn suspect(&self) -> Option<Difference> {
        let unmoved = match self.conclusion.as_ref()? {
            Conclusion::Elsewhere(unmoved) => unmoved,
            Conclusion::Unclear => &Pair::default(),
            Conclusion::Proved(_) | Conclusion::Unsteady => return None,
        };
        let surveys = Pair::of(|side| {
            self.runs[side]
                .iter()
                .chain(&unmoved[side])
                .map(|run| &run.survey)
                .collect()
        });
        suspect(&surveys, &self.sides.contexts)
    }

    fn cause(&self) -> Option<Cause> {
        match &self.conclusion {
            Some(Conclusion::Proved(proved)) => Some(cause(&proved.differences, true)),
            _ => self.suspect().map(|difference| cause(&[difference], false)),
        }
    }

    fn explain(mut self, runner: &mut Runner, bad_line: &OsStr) -> Result<Answer, Error> {
        // Runs that look alike from outside must be traced before there can be a search.
        let first = if self.judge.is_none() {
            self.examine(runner, None)?
        } else {
            None
        };
        let has_news = match &first {
            Some(first) => self.search_by_divergence(runner, first)?,
            None => self.judge.is_some(),
        };
        if let Some(Conclusion::Proved(proved)) = &self.conclusion {
            let whole = secrets(&self.runs, runner.options.diff.show_secrets)
                .hide(bad_line.as_bytes())
                .to_string();
            self.proof.reproduce =
                reproduce::line(runner, &self.sides, proved, self.judge.as_ref())?.or(Some(whole));
            remark(format_args!(
                "the cause is {}; looking for the line",
                cause(&proved.differences, true).phrase()
            ));
        }
        let tracing = first.as_ref().map(|first| first.tracing.clone());
        let examined = if has_news {
            self.examine(runner, tracing)?.or(first)
        } else {
            first
        };
        let (cause, suspect) = (self.cause(), self.suspect());
        let outside = self.compare_outside(runner.options, cause.clone());
        let (mut report, traces) = match examined {
            Some(examined) => examined.into_parts(),
            None => (
                outside.clone(),
                Pair::of(|side| self.runs[side].swap_remove(0).trace),
            ),
        };
        // The untraced runs were seen to their ends.
        if report.findings.is_empty() && self.proof.bounded && self.judge.is_some() {
            report.findings = outside.findings;
        }
        report.good.ending = report.good.ending.or(outside.good.ending);
        report.bad.ending = report.bad.ending.or(outside.bad.ending);
        // The traced runs may have differed in the cause alone, but the user's did not.
        report.context = outside.context;
        add_to_context(&mut report, suspect);
        report.cause = cause;
        report.diverged |= self.judge.is_some();
        if self
            .runs
            .bad
            .iter()
            .any(|run| run.status == Status::TimedOut)
        {
            report.caveats.push(
                "the bad run did not end in time, so it was killed; --timeout gives it longer"
                    .into(),
            );
        }
        if self.proof.bounded {
            report.look_next.clear();
        } else if !report.look_next.is_empty() && runner.options.selection.words().is_empty() {
            report.look_next = vec![advice(&traces.bad).to_owned()];
        }
        self.proof.runs = runner.runs;
        Ok(Answer {
            report,
            proof: self.proof,
            traces,
        })
    }

    /// `None` if the runs or the time ran out, or if tracing failed through no mistake of the user's.
    fn examine(
        &mut self,
        runner: &mut Runner,
        tracing: Option<Tracing>,
    ) -> Result<Option<Examined>, Error> {
        let launches = match &self.conclusion {
            Some(Conclusion::Proved(proved)) => &proved.pair,
            // The bad side's variables are known to be innocent, so the good side gets them too.
            Some(Conclusion::Elsewhere(unmoved)) if !unmoved.good.is_empty() => {
                let mut variables = self.sides.swappable();
                variables.retain(|difference| difference.kind == Kind::Env);
                let good = self.sides.launch(
                    Side::Good,
                    &self.sides.hybrid(Side::Good, &variables),
                    &mut runner.streams,
                )?;
                &Pair {
                    good,
                    bad: self.sides.launches.bad.clone(),
                }
            }
            _ => &self.sides.launches,
        };
        let (runs, is_our_choice) = (
            runner.options.runs,
            runner.options.selection.words().is_empty(),
        );
        let is_typical = |run: &Run, side| {
            self.judge
                .as_ref()
                .is_none_or(|judge| judge.side_of(run) == Some(side))
        };
        let cause = self.cause();
        let mut examination = Examination {
            runner,
            launches,
            cause,
            is_typical: &is_typical,
            proof: &mut self.proof,
        };
        match tracing
            .map_or_else(|| examination.choose(), Ok)
            .and_then(|tracing| examination.compare(&tracing, runs))
        {
            Ok(examined) => Ok(Some(examined)),
            Err(error @ Error::Interrupted) => Err(error),
            Err(error @ Error::Record(_)) if !is_our_choice => Err(error),
            Err(error) if error.is_out_of_budget() => {
                self.proof
                    .say_bound(format!("the tracing of statements was cut short: {error}"));
                Ok(None)
            }
            Err(error) => {
                self.proof
                    .say(format!("statements could not be traced: {error}"));
                Ok(None)
            }
        }
    }

    /// Returns whether it found a cause.
    fn search_by_divergence(
        &mut self,
        runner: &mut Runner,
        examined: &Examined,
    ) -> Result<bool, Error> {
        let Some(finding) = examined.report.findings.first() else {
            return Ok(false);
        };
        self.proof.judged_by = Some(BY_DIVERGENCE);
        let judge = |run: &Run| examined.side_of(run, finding);
        let mut experiment = Experiment {
            runner,
            sides: &self.sides,
            tracing: examined.tracing.clone(),
            judge: &judge,
        };
        self.conclusion = self
            .proof
            .conclude(experiment.search(&self.runs.bad[0].survey))?;
        Ok(self.cause().is_some())
    }

    fn compare_outside(&self, options: &Options, cause: Option<Cause>) -> Report {
        let (good, bad) = (&self.runs.good[0].trace, &self.runs.bad[0].trace);
        diff::compare(
            good,
            bad,
            &[],
            &[],
            &diff::Options {
                cause,
                ..options.diff.clone()
            },
        )
    }
}

/// The comparison's own advice is about the selection, which the user did not make.
fn advice(trace: &Trace) -> &'static str {
    if trace.sites().is_empty() {
        "no statement was traced: build the program with -g, or install its debug package"
    } else {
        "the code that was chosen for tracing shows nothing; name other code with --lib, --file or --function"
    }
}

fn sides(launches: Pair<Launch>, runs: &Pair<Vec<Run>>) -> Sides {
    let surveys = Pair::of(|side| &runs[side][0].survey);
    let is_target = |program: &Program| {
        let is_named = |side| {
            launches[side]
                .name
                .as_ref()
                .is_some_and(|name| program.goes_by(name))
        };
        Side::turns(1).any(is_named) && !is_our_shell(program, &launches)
    };
    let pair = target::candidates(&surveys, is_target).into_iter().next();
    // Where only our own shell ran, the lines themselves are all that differs, and there is nothing to swap.
    let contexts = pair.map_or_else(Pair::default, |pair| {
        Pair::of(|side| pair[side].context.clone())
    });
    Sides {
        launches,
        contexts,
        recorded: false,
    }
}

/// A file that is named as the cause leads the list of what differs.
pub fn add_to_context(report: &mut Report, suspect: Option<Difference>) {
    let is_new = |new: &Difference| !report.context.iter().any(|known| known.item == new.item());
    if let Some(difference) = suspect.filter(is_new) {
        report.context.insert(
            0,
            ContextEntry {
                item: difference.item(),
                good: difference.good,
                bad: difference.bad,
                read: true,
                numbers: Default::default(),
            },
        );
    }
}

//! `why` on two shell commands.
//!
//! Each re-run runs one of the two commands whole. Only what enters one program in it, the target,
//! and the descendants of that, is changed.

use super::answer::Answer;
use super::commands::UserCommands;
use super::differences::describe::excerpt;
use super::error::Error;
use super::locate::examine::{Examination, Examined};
use super::locate::follow::{SymptomFollower, selection_along};
use super::locate::scripts::{self, ExaminedScripts};
use super::options::WhyOptions;
use super::proof::{BY_DIVERGENCE, NO_OWN_LINES, NO_STATEMENTS, Proof, secrets};
use super::prove::closest::bring_inputs_together;
use super::prove::hybrid::Sides;
use super::prove::judge::{RunJudge, Separation, Sign, sample, samples};
use super::prove::search::{Conclusion, Proved, search};
use super::prove::trials::Trials;
use super::repro;
use super::run::rerun::{Coverage, Launch, Rerun, RunStatus};
use super::run::runner::Rerunner;
use super::run::survey::StartedProgram;
use super::verdict::Verdicts;
use crate::base::{Bytes, Pair, Side, escaped, remark};
use crate::diff::{self, Cause, DependenceChain, Finding, Report};
use crate::record::{Selection, WhoseLines};
use crate::trace::Trace;
use crate::trace::context::ContextKind;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

/// Runs both commands, proves the cause if it can, and finds the line at which it acts.
pub fn from_commands(commands: &Pair<OsString>, options: &WhyOptions) -> Result<Answer, Error> {
    remark(format_args!(
        "running both commands repeatedly, some with a changed context (at most {} runs, {} s)",
        options.max_runs,
        options.max_time.as_secs_f64()
    ));
    let mut runner = Rerunner::new(options)?;
    let commands = UserCommands::survey(&mut runner, commands)?;
    let mut targets = commands.targets(options).into_iter();
    let first = targets.next().unwrap_or_else(|| commands.launches.clone());
    let mut investigation = Investigation::start(&mut runner, &commands, first)?;
    if investigation.may_have_wrong_target() {
        for launches in targets {
            match Investigation::start(&mut runner, &commands, launches) {
                Ok(other) if other.proved().is_some() => {
                    investigation = other;
                    break;
                }
                Err(Error::Interrupted) => return Err(Error::Interrupted),
                // The first investigation still has its answer.
                Ok(_) | Err(_) => {}
            }
        }
    }
    investigation.explain(&mut runner)
}

/// Runs a side as it stands. It is an error if its target is not among the programs that it starts.
fn run_to_target(runner: &mut Rerunner, launch: &Launch, side: Side) -> Result<Rerun, Error> {
    let keeping_files = Launch {
        keeps_files: true,
        ..launch.clone()
    };
    let run = runner.run_plain(&keeping_files, side)?;
    let Some(name) = &launch.name else {
        return Ok(run);
    };
    if !run.observed.survey.programs.is_empty() {
        return Ok(run);
    }
    // A program that was there but could not be traced, such as a set-user-id one, has a warning.
    if let Some(warning) = run.trace.service().warnings.first() {
        return Err(Error::Record(warning.clone()));
    }
    let mut complaints = run.observed.output.stderr.split(|&byte| byte == b'\n');
    let said = match complaints.find(|line| !line.is_empty()) {
        Some(line) => format!(" and said \"{}\"", Bytes::from(line)),
        None => String::new(),
    };
    Err(Error::NoTarget {
        side: side.name(),
        name: Bytes::from(name.clone()).to_string(),
        hint: format!(
            "it gave {}{said}. Correct the command, or --name",
            run.observed.status
        ),
    })
}

/// What is known with one program as the target.
struct Investigation<'c> {
    commands: &'c UserCommands<'c>,
    sides: Sides,
    /// Of the commands as they stand, with no statement traced.
    runs: Pair<Vec<Rerun>>,
    /// `None` if the runs look alike from outside.
    judge: Option<RunJudge>,
    conclusion: Option<Conclusion>,
    proof: Proof,
    show_secrets: bool,
}

impl<'c> Investigation<'c> {
    /// Runs both commands, and searches for the cause if they differ from outside.
    fn start(
        runner: &mut Rerunner,
        commands: &'c UserCommands,
        launches: Pair<Launch>,
    ) -> Result<Investigation<'c>, Error> {
        let options = runner.options;
        runner.progress.begin_step("running both commands");
        let runs = sample(options.runs, |side| {
            run_to_target(runner, &launches[side], side)
        })?;
        let sides = commands.sides(launches, &runs);
        let mut proof = Proof::default();
        let judge = match RunJudge::learn(&samples(&runs)) {
            Separation::Differ(judge) => Some(judge),
            Separation::Flaky(judge) => {
                proof.say_flaky();
                Some(judge)
            }
            Separation::Alike => None,
        };
        proof.describe(&samples(&runs), judge.as_ref(), options.diff.show_secrets);
        proof.reproduced = judge.is_some();
        if options.check.is_some()
            && !judge
                .as_ref()
                .is_some_and(|it| matches!(it.sign, Sign::Check))
        {
            proof.say(
                "the check does not pass the good runs and fail the bad ones, so it was not used",
            );
        }
        let mut conclusion = None;
        if let Some(judge) = &judge
            && !proof.flaky
        {
            let side_of = |run: &Rerun| judge.side_of(&run.observed);
            let mut trials = Trials::new(runner, &sides, Coverage::Outside, &side_of);
            conclusion = proof.conclude(search(&mut trials), &trials)?;
        }
        Ok(Investigation {
            show_secrets: options.diff.show_secrets,
            commands,
            sides,
            runs,
            judge,
            conclusion,
            proof,
        })
    }

    fn proved(&self) -> Option<&Proved> {
        match &self.conclusion {
            Some(Conclusion::Proved(proved)) => Some(proved),
            _ => None,
        }
    }

    fn may_have_wrong_target(&self) -> bool {
        matches!(self.conclusion, Some(Conclusion::NotFound(_)))
    }

    fn with_verdicts<T>(&self, work: impl FnOnce(Verdicts) -> T) -> T {
        let bad_survey = &self.runs.bad[0].observed.survey;
        let has_program = !bad_survey.programs.is_empty();
        work(Verdicts {
            bad_survey,
            target: if has_program {
                bad_survey.name_of(0)
            } else {
                Default::default()
            },
            secrets: secrets(&samples(&self.runs), self.show_secrets).as_ref(),
        })
    }

    /// What may be the cause, if a search has come to its end without one.
    fn suspects(&self) -> Vec<Cause> {
        let Some(Conclusion::NotFound(explored)) = &self.conclusion else {
            return Vec::new();
        };
        self.with_verdicts(|it| it.suspects(&self.sides.suspects, Some(explored)))
    }

    fn cause(&self) -> Option<Cause> {
        let proved = self.proved()?;
        Some(self.with_verdicts(|verdicts| verdicts.confirmed(proved)))
    }

    /// Traces statements to find the line, and makes the report.
    fn explain(mut self, runner: &mut Rerunner) -> Result<Answer, Error> {
        // Runs that look alike from outside must be traced before there can be a search.
        let mut examined = None;
        let mut chain = None;
        let mut script_report = None;
        let mut needs_tracing = self.judge.is_some();
        if self.judge.is_none() {
            examined = match self.examine_scripts(runner)? {
                Some(scripts) => Some(scripts.examined),
                None => self.examine(runner, None)?,
            };
            if let Some(examined) = &examined {
                self.search_by_divergence(runner, examined)?;
                needs_tracing = self.proved().is_some();
            }
        }
        needs_tracing &= !runner.options.cause_only;
        if let Some(proved) = self.proved() {
            self.proof.reproduce = Some(self.repro(runner, proved)?);
        }
        if needs_tracing {
            if let Some(cause) = self.cause().as_ref().map(Cause::phrase) {
                let text = format_args!("the cause is {cause}; looking for the line");
                runner.progress.remark(text);
            }
            self.bring_inputs_together(runner)?;
            match self.examine_scripts(runner)? {
                Some(scripts) if scripts.needs_native => {
                    script_report = Some(scripts.examined.report);
                    examined = None;
                }
                Some(scripts) => {
                    examined = Some(scripts.examined);
                    needs_tracing = false;
                }
                None => {}
            }
        }
        if needs_tracing {
            let mut coverage = examined.as_ref().map(|it| it.coverage.clone());
            chain = self.follow_symptom(runner)?;
            if let Some(chain) = &chain {
                coverage = Some(Coverage::Statements {
                    selection: Selection {
                        vars: runner.options.selection.vars,
                        exact_time: runner.options.selection.exact_time,
                        lines: WhoseLines::Native,
                        ..selection_along(chain)
                    },
                    allow_empty: true,
                });
            }
            examined = self.examine(runner, coverage)?.or(examined);
        }
        self.proof.runs = runner.runs;
        let secrets = secrets(&samples(&self.runs), self.show_secrets);
        let mut answer = self.into_answer(examined, runner.options);
        let mut native_findings = 1;
        if let Some(chain) = chain {
            native_findings += usize::from(chain.library_line.is_some());
            diff::put_chain_first(&mut answer.report, chain, secrets.as_ref());
            diff::cite_events(&mut answer.report, answer.traces.each_ref());
        }
        if let Some(report) = script_report {
            scripts::add_after_native(&mut answer.report, native_findings, report);
        }
        let origin = answer.report.findings.first();
        let is_telling = |it: &Finding| {
            it.location
                .as_ref()
                .is_some_and(|place| place.language.is_some() || it.follows.is_some())
        };
        if origin.is_some_and(|it| !is_telling(it))
            && answer.report.look_next.is_empty()
            && !runner.modules.may_have_own_lines()
        {
            answer.report.look_next.push(NO_OWN_LINES.to_owned());
        }
        let warnings = runner.warnings.iter().map(|warning| escaped(warning));
        answer.report.caveats.extend(warnings);
        Ok(answer)
    }

    /// A short command if one can be composed, and otherwise the user's own bad one.
    fn repro(&self, runner: &mut Rerunner, proved: &Proved) -> Result<String, Error> {
        if let Some(short) = self.short_repro(runner, proved)? {
            return Ok(short);
        }
        let secrets = secrets(&samples(&self.runs), self.show_secrets).unwrap_or_default();
        Ok(repro::users_command(
            &secrets.hide(self.commands.texts.bad.as_bytes()),
        ))
    }

    fn short_repro(&self, runner: &mut Rerunner, proved: &Proved) -> Result<Option<String>, Error> {
        if !repro::ends_as_its_target(&self.runs.bad[0].observed) {
            return Ok(None);
        }
        let extra_run;
        let whole_good = match &self.commands.surveys {
            Some(surveys) => &surveys.good,
            None => match runner.run(&self.commands.launches.good, &Coverage::Outside) {
                Ok(run) => {
                    extra_run = run;
                    &extra_run.observed.survey
                }
                Err(Error::Interrupted) => return Err(Error::Interrupted),
                // The cause is proved, and the user's own command will do.
                Err(_) => return Ok(None),
            },
        };
        let is_target = |it: &StartedProgram| self.commands.is_target(it, &self.sides.launches);
        let Some(shell) = repro::shell_that_only_starts(whole_good, is_target) else {
            tracing::debug!("the good command does more than start its target");
            return Ok(None);
        };
        repro::good_with_cause(runner, &self.sides, proved, shell, self.judge.as_ref())
    }

    fn into_answer(mut self, examined: Option<Examined>, options: &WhyOptions) -> Answer {
        let cause = self.cause();
        if self.proved().is_none() {
            self.proof.suspects = self.suspects();
        }
        let timed_out = self
            .runs
            .bad
            .iter()
            .any(|it| it.observed.status == RunStatus::TimedOut);
        let plain = Pair::of(|side| self.runs[side].swap_remove(0).trace);
        let outside = diff::compare(
            &plain.good,
            &plain.bad,
            &[],
            &[],
            &options.diff_with(cause.clone()),
        );
        let (mut report, traces) = match examined {
            Some(examined) => examined.into_parts(),
            None => (outside.clone(), plain),
        };

        // The untraced runs were seen to their ends.
        if report.findings.is_empty() && self.proof.bounded && self.judge.is_some() {
            report.findings = outside.findings;
            report.chain = outside.chain;
        }
        report.good.ending = report.good.ending.or(outside.good.ending);
        report.bad.ending = report.bad.ending.or(outside.bad.ending);
        // The traced runs may have differed in the cause alone, but the user's did not.
        report.context = outside.context;
        report.crash = report.crash.or(outside.crash);
        report.cause = cause.or_else(|| self.proof.only_suspect());
        report.diverged |= self.judge.is_some();
        if timed_out {
            let caveat =
                "the bad run did not end in time, so it was killed; --timeout gives it longer";
            report.caveats.push(caveat.into());
        }
        if self.proof.bounded {
            report.look_next.clear();
        } else if options.cause_only {
            report.findings.clear();
            report.chain.clear();
            report.look_next.clear();
        } else if !options.selection.names_places() {
            replace_advice(&mut report, &traces.bad);
        }
        // An edit may change only a value that no variable holds, as that of a `return`.
        if self.judge.is_some() && report.findings.is_empty() && !report.edited_lines.is_empty() {
            let lines = excerpt(report.edited_lines.join(", "));
            report.look_next = vec![format!("look at the edited lines that ran: {lines}")];
        }
        Answer {
            report,
            proof: self.proof,
            traces,
        }
    }

    /// The two launches that differ in as little as is known not to matter.
    fn closest_launches(&self, runner: &mut Rerunner) -> Result<Pair<Launch>, Error> {
        let mut launches = self.sides.launches.clone();
        match &self.conclusion {
            Some(Conclusion::Proved(proved)) => launches = proved.launches.clone(),
            // The bad side's variables that are known to be innocent go to the good side too.
            Some(Conclusion::NotFound(explored)) => {
                let mut variables = explored.good.harmless.clone();
                variables.retain(|it| it.difference.item().kind() == ContextKind::Env);
                let hybrid = self.sides.hybrid(Side::Good, &variables, &runner.store)?;
                launches.good = self.sides.launch(&hybrid, &mut runner.streams)?;
            }
            _ => {}
        }
        Ok(launches)
    }

    /// `None` if the runs have no script, or if its lines do not show where they part.
    fn examine_scripts(&mut self, runner: &mut Rerunner) -> Result<Option<ExaminedScripts>, Error> {
        let surveys = self.runs.each_ref().map(|runs| &runs[0].observed.survey);
        let interpreters = scripts::interpreters(runner.options, surveys);
        if interpreters.is_empty() {
            return Ok(None);
        }
        runner.progress.begin_step("tracing the script's lines");
        let mut examination = Examination {
            launches: &self.closest_launches(runner)?,
            runner,
            cause: self.cause(),
            judge: self.judge.as_ref(),
            proof: &mut self.proof,
        };
        match scripts::examine(&mut examination, &interpreters) {
            Err(Error::Interrupted) => Err(Error::Interrupted),
            // Native code is tried next, and says what is wrong if it fails too.
            Err(_) => Ok(None),
            found => found,
        }
    }

    fn bring_inputs_together(&mut self, runner: &mut Rerunner) -> Result<(), Error> {
        let (Some(Conclusion::Proved(proved)), Some(judge)) = (&mut self.conclusion, &self.judge)
        else {
            return Ok(());
        };
        let side_of = |run: &Rerun| judge.side_of(&run.observed);
        bring_inputs_together(
            &mut Trials::new(runner, &self.sides, Coverage::Outside, &side_of),
            proved,
        )
    }

    /// There is no chain unless both runs come to an end, and differ from outside.
    fn follow_symptom(&mut self, runner: &mut Rerunner) -> Result<Option<DependenceChain>, Error> {
        let has_end = |run: &Rerun| run.observed.status != RunStatus::TimedOut;
        let is_possible = !self.proof.flaky && self.runs.all(|runs| runs.iter().all(has_end));
        let Some(judge) = self.judge.as_ref().filter(|_| is_possible) else {
            return Ok(None);
        };
        let side_of = |run: &Rerun| judge.side_of(&run.observed);
        let cause = self.proved().map(Proved::items).unwrap_or_default();
        // Each command may put the source of its build in place, and a hybrid has only one side's.
        let launches = match self.proved() {
            Some(proved) if proved.is_about_program() => self.sides.launches.clone(),
            _ => self.closest_launches(runner)?,
        };
        let mut follower = SymptomFollower {
            launches: &launches,
            runner,
            sides: &self.sides,
            side_of: &side_of,
            proof: &mut self.proof,
        };
        follower.follow(&cause)
    }

    /// Traces and compares the two sides, choosing the statements unless `coverage` has them.
    /// `None` if the runs or the time ran out, or if tracing failed through no mistake of the user's.
    fn examine(
        &mut self,
        runner: &mut Rerunner,
        coverage: Option<Coverage>,
    ) -> Result<Option<Examined>, Error> {
        runner.progress.begin_step("tracing statements");
        let is_users_selection = runner.options.selection.names_places();
        let mut examination = Examination {
            launches: &self.closest_launches(runner)?,
            runner,
            cause: self.cause(),
            judge: self.judge.as_ref(),
            proof: &mut self.proof,
        };
        let coverage = match coverage {
            Some(coverage) => Ok(coverage),
            None => examination.choose_coverage(),
        };
        match coverage.and_then(|coverage| examination.compare(&coverage)) {
            Ok(examined) => return Ok(Some(examined)),
            Err(Error::Interrupted) => return Err(Error::Interrupted),
            Err(error @ Error::Record(_)) if is_users_selection => return Err(error),
            Err(error) if error.is_out_of_budget() => {
                self.proof
                    .say_bound(format!("the tracing of statements was cut short: {error}"));
            }
            Err(error) => self
                .proof
                .say(format!("statements could not be traced: {error}")),
        }
        Ok(None)
    }

    fn search_by_divergence(
        &mut self,
        runner: &mut Rerunner,
        examined: &Examined,
    ) -> Result<(), Error> {
        let Some(finding) = examined.report.findings.first() else {
            return Ok(());
        };
        self.proof.judged_by = Some(BY_DIVERGENCE);
        self.proof.reproduced = true;
        let side_of = |run: &Rerun| examined.side_of(run, finding);
        let mut trials = Trials::new(runner, &self.sides, examined.coverage.clone(), &side_of);
        self.conclusion = self.proof.conclude(search(&mut trials), &trials)?;
        Ok(())
    }
}

/// The comparison's own advice is about the selection, which the user did not make.
fn replace_advice(report: &mut Report, bad: &Trace) {
    if report.look_next.is_empty() {
        return;
    }
    let advice = if bad.sites().is_empty() {
        NO_STATEMENTS
    } else {
        "the code that was chosen for tracing shows nothing; \
         name other code with --lib, --file or --function"
    };
    report.look_next = vec![advice.to_owned()];
}

//! `why` on two traces: runs the recorded program again, in the recorded contexts.
//!
//! What the traces ask to run is shown first, and is run only as far as `trust` allows.
//!
//! A daemon's output often goes nowhere, and a user's to a terminal, which would make any two such
//! runs differ in what we see of them. So both first write into our pipes. Only if they then look
//! alike do they get descriptors of the recorded kinds, and are judged by their status or by the
//! recorded divergence.

use super::answer::{Answer, add_to_context, confirmed_cause, suspected_cause};
use super::error::Error;
use super::locate::examine::{Examination, is_same_finding};
use super::options::WhyOptions;
use super::proof::{BY_DIVERGENCE, Proof};
use super::prove::hybrid::{ContextSource, Sides};
use super::prove::judge::{RunJudge, Separation, sample};
use super::prove::mixing::{MixingRules, TargetTree, ids_of_hybrids};
use super::prove::search::{Conclusion, Experiment};
use super::prove::suspect::{differing_filter, suspect};
use super::prove::target;
use super::repro::{self, BashCommand};
use super::run::rerun::{Coverage, Launch, Rerun};
use super::run::runner::Rerunner;
use super::run::survey::{StartedProgram, TraceSurvey};
use super::trust::{self, TraceOrigin};
use crate::attach::context::capture;
use crate::base::{Pair, Side, remark};
use crate::diff::{self, Finding};
use crate::record::Selection;
use crate::trace::Trace;
use crate::trace::context::{Context, Descriptor, FileKind};
use crate::trace::note::Ending;
use std::path::PathBuf;

/// Compares two traces, and looks for the cause by running their programs again.
pub fn from_traces(paths: &Pair<PathBuf>, options: &WhyOptions) -> Result<Answer, Error> {
    let (good, good_origin) = trust::open_trace(&paths.good)?;
    let (bad, bad_origin) = trust::open_trace(&paths.bad)?;
    let traces = Pair { good, bad };
    let surveys = traces.each_ref().map(TraceSurvey::of);
    let programs = choose_programs(&surveys, paths, options)?;
    let compare = |cause| {
        diff::compare(
            &traces.good,
            &traces.bad,
            &[],
            &[],
            &options.diff_with(cause),
        )
    };
    let mut report = compare(None);

    let mut proof = Proof::default();
    let mut conclusion = None;
    let origins = Pair::new(good_origin, bad_origin);
    if let Some(contexts) = contexts_to_run(programs, &origins, options, &mut proof) {
        let mut reruns = TraceReruns {
            runner: Rerunner::new(options)?,
            programs,
            surveys: &surveys,
            proof: &mut proof,
        };
        let searched = reruns.search(contexts, report.findings.first(), coverage_of(&traces.bad));
        proof.runs = reruns.runner.runs;
        // The comparison of the traces stands, whatever becomes of the re-runs.
        match searched {
            Ok(found) => conclusion = found,
            Err(Error::Interrupted) => return Err(Error::Interrupted),
            Err(error) => proof.say_given_up(&error),
        }
    }

    let recorded = programs.map(|program| program.context.clone());
    let mut suspected = None;
    match conclusion {
        Some(Conclusion::Proved(proved)) => {
            report = compare(Some(confirmed_cause(&proved.differences)));
        }
        _ if proof.flaky => report.cause = None,
        // With no experiment to go by, the comparison's own guess stands. But it cannot see that a
        // filter is behind a failed call.
        None | Some(Conclusion::Unsafe) => suspected = differing_filter(&recorded),
        Some(_) => {
            report.cause = None;
            suspected = suspect(&surveys.each_ref().map(|survey| vec![survey]), &recorded);
        }
    }
    if let Some(difference) = suspected
        && report.diverged
    {
        report = compare(Some(suspected_cause(&difference)));
        add_to_context(&mut report, &difference);
    }
    proof.say_if_unfinished(&report);
    report.diverged |= proof.judged_by.is_some();
    Ok(Answer {
        report,
        proof,
        traces,
    })
}

fn choose_programs<'s>(
    surveys: &'s Pair<TraceSurvey>,
    paths: &Pair<PathBuf>,
    options: &WhyOptions,
) -> Result<Pair<&'s StartedProgram>, Error> {
    let no_context = |side: Side| Error::NoContext {
        path: paths[side].clone(),
    };
    let name = options.name.as_ref();
    for side in Side::BOTH {
        let programs = &surveys[side].programs;
        if programs.is_empty() {
            return Err(no_context(side));
        }
        if let Some(name) = name
            && !programs.iter().any(|program| program.goes_by(name))
        {
            return Err(Error::NoTarget {
                side: side.name(),
                name: name.display().to_string(),
                hint: format!(
                    "`stepdiff show --summary {}` tells what it ran",
                    paths[side].display()
                ),
            });
        }
    }
    let is_eligible = |program: &StartedProgram| name.is_none_or(|name| program.goes_by(name));
    let pairs = target::candidates(surveys.each_ref(), is_eligible);
    let best = pairs
        .into_iter()
        .next()
        .ok_or_else(|| no_context(Side::Bad))?;
    tracing::debug!(good = ?best.good.name(), bad = ?best.bad.name(), "chose the target");
    Ok(best)
}

/// Tells the user what will be run. `None` if nothing will, and then `proof` says why.
fn contexts_to_run(
    programs: Pair<&StartedProgram>,
    origins: &Pair<TraceOrigin>,
    options: &WhyOptions,
    proof: &mut Proof,
) -> Option<Pair<Context>> {
    let ours = capture(std::process::id() as i32);
    let runnable = Pair::try_of(|it| trust::runnable_context(programs[it], &origins[it], &ours));
    // Without hybrids there would be nothing to learn from re-runs.
    let mixable = runnable.and_then(|contexts| {
        ids_of_hybrids(contexts.each_ref())?;
        Ok(contexts)
    });
    let contexts = match mixable {
        Ok(contexts) => contexts,
        Err(reason) => {
            proof.say(format!("none: nothing was run, since {reason}"));
            return None;
        }
    };
    for side in Side::BOTH {
        announce(&contexts[side], &origins[side], options);
    }
    if options.dry_run {
        proof.say("none: nothing was run, since --dry-run was given");
        return None;
    }
    remark(format_args!(
        "re-running these, and mixtures of the two (at most {} runs, {} s)",
        options.max_runs,
        options.max_time.as_secs_f64()
    ));
    Some(contexts)
}

fn announce(context: &Context, origin: &TraceOrigin, options: &WhyOptions) {
    let variables = context.variables();
    let mut shown: Vec<&[u8]> = variables.keys().copied().collect();
    if !options.dry_run && !options.verbose {
        // The loader's variables choose code to run, as the command does.
        shown.retain(|name| name.starts_with(b"LD_"));
    }
    let unshown = match variables.len() - shown.len() {
        0 => String::new(),
        count => format!(" with {count} variables (--dry-run lists them)"),
    };
    remark(format_args!(
        "{} asks to run, as user {}{unshown}: {}",
        origin.path.display(),
        context.ids.as_ref().map_or(0, |ids| ids.euid),
        BashCommand::describe(context, &shown, options.diff.show_secrets)
    ));
}

/// What was traced when the trace was recorded.
fn coverage_of(trace: &Trace) -> Coverage {
    if trace.sites().is_empty() {
        return Coverage::Outside;
    }
    Coverage::Statements {
        selection: Selection {
            exact_time: false,
            ..Selection::of_recording(trace.recording())
        },
        allow_empty: false,
    }
}

struct TraceReruns<'a, 'o> {
    runner: Rerunner<'o>,
    programs: Pair<&'a StartedProgram>,
    surveys: &'a Pair<TraceSurvey>,
    proof: &'a mut Proof,
}

impl TraceReruns<'_, '_> {
    /// `finding` is the first of the recorded traces, which were made with `coverage`. Returns
    /// `None` if there was no search, or it was cut short.
    fn search(
        &mut self,
        contexts: Pair<Context>,
        finding: Option<&Finding>,
        coverage: Coverage,
    ) -> Result<Option<Conclusion>, Error> {
        let show_secrets = self.runner.options.diff.show_secrets;

        tracing::debug!("running both with their output in our pipes");
        let piped = self.sides(contexts.each_ref().map(with_piped_output));
        let runs = self.run_both(&piped)?;
        match RunJudge::learn(&runs) {
            Separation::Flaky(judge) => {
                self.proof.say_flaky();
                self.proof.describe(&runs, Some(&judge), show_secrets);
                return Ok(None);
            }
            Separation::Differ(judge) if self.is_faithful(&runs) => {
                return self.search_from_outside(&piped, &runs, &judge);
            }
            _ => self.proof.describe(&runs, None, show_secrets),
        }

        // The output now differs by where it goes, so only the check and the status can count.
        tracing::debug!("running both with descriptors of the recorded kinds");
        let recorded = self.sides(contexts);
        let runs = self.run_both(&recorded)?;
        match RunJudge::learn(&runs) {
            Separation::Differ(judge @ (RunJudge::Check | RunJudge::Status(_)))
                if self.is_faithful(&runs) =>
            {
                return self.search_from_outside(&recorded, &runs, &judge);
            }
            _ => self.proof.describe(&runs, None, show_secrets),
        }

        match finding {
            Some(finding) => self.search_by_divergence(&recorded, finding, coverage),
            None => Ok(None),
        }
    }

    fn search_from_outside(
        &mut self,
        sides: &Sides,
        runs: &Pair<Vec<Rerun>>,
        judge: &RunJudge,
    ) -> Result<Option<Conclusion>, Error> {
        self.proof
            .describe(runs, Some(judge), self.runner.options.diff.show_secrets);
        let side_of = |run: &Rerun| judge.side_of(&run.observed);
        self.experiment(sides, Coverage::Outside, &side_of, Some(judge))
    }

    fn search_by_divergence(
        &mut self,
        sides: &Sides,
        finding: &Finding,
        coverage: Coverage,
    ) -> Result<Option<Conclusion>, Error> {
        tracing::debug!("tracing both, to see whether they part as the recorded runs did");
        let launches = self.launches(sides)?;
        let mut examination = Examination {
            runner: &mut self.runner,
            launches: &launches,
            cause: None,
            judge: None,
            proof: self.proof,
        };
        let examined = examination.compare(&coverage)?;
        if !examined
            .report
            .findings
            .iter()
            .any(|found| is_same_finding(found, finding))
        {
            self.proof
                .say("none: run again in their recorded contexts, the two do not part as they did");
            return Ok(Some(Conclusion::Elsewhere(Pair::default())));
        }
        self.proof.judged_by = Some(BY_DIVERGENCE);
        self.experiment(sides, coverage, &|run| examined.side_of(run, finding), None)
    }

    /// `outside_judge` is the judge behind `side_of`, if that needs no statements.
    fn experiment(
        &mut self,
        sides: &Sides,
        coverage: Coverage,
        side_of: &dyn Fn(&Rerun) -> Option<Side>,
        outside_judge: Option<&RunJudge>,
    ) -> Result<Option<Conclusion>, Error> {
        let mut experiment = Experiment {
            runner: &mut self.runner,
            sides,
            coverage,
            judge: side_of,
        };
        let searched = experiment.search(&self.surveys.bad);
        let conclusion = self
            .proof
            .conclude(searched, sides.experiments_left_out())?;
        if let Some(Conclusion::Proved(proved)) = &conclusion {
            let shell = repro::our_shell();
            let show_secrets = self.runner.options.diff.show_secrets;
            let cause = &proved.differences;
            let short =
                repro::good_with_cause(&mut self.runner, sides, proved, &shell, outside_judge)?;
            self.proof.reproduce = short.or_else(|| {
                repro::compose(
                    &sides.contexts.bad,
                    &shell,
                    cause,
                    sides.source,
                    show_secrets,
                )
            });
        }
        Ok(conclusion)
    }

    fn sides(&self, contexts: Pair<Context>) -> Sides {
        // Each re-run starts in our own confinement, which `trust` has found to be enough. What is
        // left to compare is what the targets add to it.
        let targets = Pair::of(|side| Context {
            confinement: None,
            ..contexts[side].clone()
        });
        let trees = Pair::of(|side| {
            let program = self.programs[side];
            let mut others = self.surveys[side].tree(|it| std::ptr::eq(it, program));
            others.retain(|other| other.is_set_apart_from(&program.context));
            TargetTree {
                target: &targets[side],
                others,
                starter: program.context.confinement.as_ref(),
            }
        });
        Sides {
            launches: Pair::of(|side| Launch {
                command: vec![contexts[side].program.clone()],
                ..Launch::default()
            }),
            rules: MixingRules::new(&trees),
            contexts,
            source: ContextSource::Traces,
        }
    }

    fn launches(&mut self, sides: &Sides) -> Result<Pair<Launch>, Error> {
        Pair::try_of(|side| sides.launch(side, &sides.contexts[side], &mut self.runner.streams))
    }

    fn run_both(&mut self, sides: &Sides) -> Result<Pair<Vec<Rerun>>, Error> {
        let launches = self.launches(sides)?;
        sample(self.runner.options.runs, |side| {
            self.runner.run_plain(&launches[side], side)
        })
    }

    /// If the recorded runs ended differently, so must the re-runs, or they show some other
    /// difference. The user's check overrides that.
    fn is_faithful(&self, runs: &Pair<Vec<Rerun>>) -> bool {
        let endings = self
            .programs
            .map(|it| it.ending.filter(|&how| how != Ending::Detached));
        let are_known_to_differ = endings.transpose().is_some_and(|it| it.good != it.bad);
        let first = Pair::of(|side| &runs[side][0].observed);
        !are_known_to_differ
            || first.good.status != first.bad.status
            || first.good.passed_check.is_some()
    }
}

fn with_piped_output(context: &Context) -> Context {
    let mut context = context.clone();
    for number in [libc::STDOUT_FILENO, libc::STDERR_FILENO] {
        let pipe = Descriptor {
            number,
            kind: FileKind::Pipe,
            flags: libc::O_WRONLY,
            ..Descriptor::default()
        };
        context.set_descriptor(number, Some(pipe));
    }
    context
}

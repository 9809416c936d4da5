//! `why` on two traces: runs the recorded programs again, where that is possible and allowed.
//!
//! The differences are those between the recordings, since the machine may have changed since, or be
//! another. What the traces ask to run is shown first, and is run only as far as `trust` allows. A
//! side that cannot be run here, or that no longer goes its way, is judged by its recording, and
//! only gives its values to the other.

use super::answer::Answer;
use super::differences::{self, Difference, FileRole};
use super::error::Error;
use super::options::WhyOptions;
use super::proof::{Proof, secrets};
use super::prove::give::carries_data;
use super::prove::mixing::ids_of_hybrids;
use super::prove::search::{Conclusion, in_order_of_suspicion};
use super::prove::target;
use super::recorded::{RecordedRun, TraceReruns};
use super::repro::BashCommand;
use super::run::runner::Rerunner;
use super::run::survey::{StartedProgram, TraceSurvey};
use super::trust::{self, TraceOrigin, TrustedRun};
use super::verdict::Verdicts;
use crate::attach::context::capture;
use crate::base::{Bytes, Pair, Side, escaped, remark};
use crate::diff;
use crate::trace::context::Context;
use std::path::PathBuf;

/// Compares two traces, and looks for the cause by running their programs again.
pub fn from_traces(paths: &Pair<PathBuf>, options: &WhyOptions) -> Result<Answer, Error> {
    let (good, good_origin) = trust::open_trace(&paths.good)?;
    let (bad, bad_origin) = trust::open_trace(&paths.bad)?;
    let (traces, origins) = (Pair { good, bad }, Pair::new(good_origin, bad_origin));
    let surveys = traces.each_ref().map(TraceSurvey::of);
    let targets = choose_targets(&surveys, paths, options)?;
    let mut recordings = Pair::of(|side| RecordedRun::new(&traces[side], targets[side], side));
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

    // A program that lists its folder sees the traces that are written there.
    let ours: Vec<Bytes> = (paths
        .iter()
        .flat_map(|it| it.canonicalize())
        .map(Bytes::from))
    .collect();
    let contexts = recordings.each_ref().map(|it| it.target().context.clone());
    let of_runs = recordings.each_ref().map(|it| vec![&it.observed.survey]);
    let differences = differences::find(&of_runs, &contexts, &ours);

    let mut proof = Proof::default();
    let show_secrets = options.diff.show_secrets;
    proof.describe_recorded(
        &recordings.each_ref().map(|it| vec![&it.observed]),
        show_secrets,
    );
    let mut searched = None;
    let mut chain = None;
    let mut warnings = Vec::new();
    if let Some(runs) = runs_to_make(&recordings, &origins, &differences, options, &mut proof) {
        let mut reruns = TraceReruns {
            runner: Rerunner::new(options)?,
            recordings: &mut recordings,
            runs,
            ignored: &ours,
            proof: &mut proof,
            chain: None,
        };
        let result = reruns.search(report.findings.first());
        chain = reruns.chain.take();
        warnings.extend(reruns.runner.warnings.iter().map(|it| escaped(it)));
        proof.runs = reruns.runner.runs;
        // The comparison of the traces stands, whatever becomes of the re-runs.
        match result {
            Ok(found) => searched = found,
            Err(Error::Interrupted) => return Err(Error::Interrupted),
            Err(error) => proof.say_given_up(&error),
        }
    }

    let secrets = secrets(
        &recordings.each_ref().map(|it| vec![&it.observed]),
        show_secrets,
    );
    let bad_survey = &recordings.bad.observed.survey;
    let verdicts = Verdicts {
        bad_survey,
        target: bad_survey.name_of(0),
        secrets: secrets.as_ref(),
    };
    report.diverged |= proof.judged_by.is_some();
    report.cause = None;
    match &searched {
        Some((Conclusion::Proved(proved), _)) => report = compare(Some(verdicts.confirmed(proved))),
        _ if proof.flaky || !report.diverged => {}
        Some((Conclusion::NotFound(explored), all)) => {
            proof.suspects = verdicts.suspects(all, Some(explored));
        }
        _ => {
            let all = in_order_of_suspicion(differences, bad_survey);
            proof.suspects = verdicts.suspects(&all, None);
        }
    }
    if let Some(chain) = chain {
        diff::put_chain_first(&mut report, chain, secrets.as_ref());
    }
    report.cause = report.cause.or_else(|| proof.only_suspect());
    proof.say_if_unfinished(&report);
    report.diverged |= proof.judged_by.is_some();
    report.caveats.extend(warnings);
    if options.cause_only {
        report.findings.clear();
        report.chain.clear();
        report.look_next.clear();
    }
    drop(recordings);
    Ok(Answer {
        report,
        proof,
        traces,
    })
}

/// The index of each side's target among its programs.
fn choose_targets(
    surveys: &Pair<TraceSurvey>,
    paths: &Pair<PathBuf>,
    options: &WhyOptions,
) -> Result<Pair<usize>, Error> {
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
    let best = pairs.first().ok_or_else(|| no_context(Side::Bad))?;
    tracing::debug!(good = ?best.good.name(), bad = ?best.bad.name(), "chose the target");
    Ok(Pair::of(|side| {
        let mut programs = surveys[side].programs.iter();
        let index = programs.position(|it| std::ptr::eq(it, best[side]));
        index.expect("a candidate is one of the survey's programs")
    }))
}

/// Tells the user what will be run. `None` if nothing will, and then `proof` says why.
fn runs_to_make(
    recordings: &Pair<RecordedRun>,
    origins: &Pair<TraceOrigin>,
    differences: &[Difference],
    options: &WhyOptions,
    proof: &mut Proof,
) -> Option<Pair<TrustedRun>> {
    let ours = capture(std::process::id() as i32);
    let trusted =
        Pair::try_of(|it| trust::trusted_run(recordings[it].target(), &origins[it], &ours));
    // Without hybrids there would be nothing to learn from re-runs.
    let usable = trusted.and_then(|runs| {
        ids_of_hybrids(runs.each_ref().map(|run| &run.context))?;
        match (&runs.good.obstacle, &runs.bad.obstacle) {
            (Some(obstacle), Some(_)) => Err(format!(
                "{obstacle}; run this where one of the two ran, or give both commands with --good \
                 and --bad"
            )),
            _ => Ok(runs),
        }
    });
    let runs = match usable {
        Ok(runs) => runs,
        Err(reason) => {
            proof.say(format!("none: nothing was run, since {reason}"));
            return None;
        }
    };
    for side in Side::BOTH {
        announce(&runs[side], &origins[side], options);
        announce_code(differences, side, &origins[side]);
    }
    if options.dry_run {
        proof.say("none: nothing was run, since --dry-run was given");
        return None;
    }
    remark(format_args!(
        "re-running, also with mixtures of the two (at most {} runs, {} s)",
        options.max_runs,
        options.max_time.as_secs_f64()
    ));
    Some(runs)
}

fn announce(run: &TrustedRun, origin: &TraceOrigin, options: &WhyOptions) {
    let context: &Context = &run.context;
    let variables = context.variables();
    let mut shown: Vec<&[u8]> = variables.keys().copied().collect();
    if !options.dry_run && !options.verbose {
        // The loader's variables choose code to run, as the command does.
        shown.retain(|name| name.starts_with(b"LD_"));
    }
    let unshown = match variables.len() - shown.len() {
        0 => String::new(),
        1 => " with one variable (--dry-run shows it)".to_owned(),
        count => format!(" with {count} variables (--dry-run lists them)"),
    };
    let role = match run.obstacle {
        None => "asks to run",
        Some(_) => "cannot be run here, and only lends its values; it ran",
    };
    remark(format_args!(
        "{} {role}, as user {}{unshown}: {}",
        origin.path.display(),
        context.ids.as_ref().map_or(0, |ids| ids.euid),
        BashCommand::describe(context, &shown, options.diff.show_secrets)
    ));
}

/// A file from a trace may be code, and is announced as a command is.
fn announce_code(differences: &[Difference], side: Side, origin: &TraceOrigin) {
    let mut code = Vec::new();
    let mut others = 0;
    for difference in differences.iter().filter(|it| carries_data(it, side)) {
        let Difference::File(file) = difference else {
            continue;
        };
        let mode = file.states[side].as_ref().and_then(|state| state.mode);
        if file.role != FileRole::Data || mode.is_some_and(|mode| mode & libc::S_IXUSR != 0) {
            code.push(file.paths[side].to_string());
        } else {
            others += 1;
        }
    }
    code.sort();
    code.dedup();
    let path = origin.path.display();
    if others > 0 {
        remark(format_args!("re-runs may read {others} files from {path}"));
    }
    if !code.is_empty() {
        let code = code.join(", ");
        remark(format_args!("re-runs may run code from {path}: {code}"));
    }
}

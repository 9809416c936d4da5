//! One recording from start to end.

use super::error::Error;
use super::options::{RecordOptions, StepWork};
use super::preflight::{self, Prospect};
use super::recorder::{FinishedRecorder, Recorder, RecorderCounts};
use super::selection::WhoseLines;
use super::selector::Selector;
use super::spool::Spool;
use super::steps::{StepForcer, StepRecorder};
use super::tracepoints::TracepointRecorder;
use super::unmatched;
use crate::attach;
use crate::base::{Bytes, create_output, remark};
use crate::dwarf::Loader;
use crate::probe::Engine;
use crate::trace::Trailer;
use crate::trace::note::Ending;
use indexmap::IndexSet;

/// A shell reports a command that a signal killed with this status plus the signal's number.
const KILLED: u8 = 128;

pub struct Recorded {
    /// The warnings are in its `service`.
    pub outcome: attach::TraceOutcome,
    /// Or steps, if those were recorded.
    pub hits: u64,
    /// The size of the file.
    pub bytes: u64,
    /// How many processes were traced.
    pub processes: usize,
    /// The paths whose contents were kept.
    pub kept_files: Vec<Bytes>,
    /// Why recording stopped before the target did.
    pub cut: Option<String>,
    /// What makes the recording a failure, though the target has run and the trace is kept.
    pub failure: Option<Error>,
}

impl Recorded {
    /// Waits for a command that was let go before its end, and returns the status with which
    /// `record` exits.
    pub fn await_exit_status(mut self) -> u8 {
        self.outcome.await_command();
        if let Some(error) = self.failure {
            return error.exit_status();
        }
        match (self.outcome.command, self.outcome.interrupted) {
            (Some(Ending::Exited(status)), _) => status as u8,
            (Some(Ending::Killed(signal)), _) => KILLED + signal as u8,
            (Some(Ending::Detached), Some(signal)) => KILLED + signal as u8,
            (Some(Ending::Detached), None) | (None, _) => 0,
        }
    }
}

/// Traces the target into the output file. Must run under `attach::in_back_process`.
pub fn record(options: &RecordOptions, loader: &Loader) -> Result<Recorded, Error> {
    record_another(options, loader, &mut IndexSet::new())
}

/// As `record`, with a loader that earlier recordings may have used. A module gives each of its warnings
/// only once, so those are handed on in `module_warnings`.
pub(super) fn record_another(
    options: &RecordOptions,
    loader: &Loader,
    module_warnings: &mut IndexSet<String>,
) -> Result<Recorded, Error> {
    let unwritable = |source| Error::Output {
        path: options.output.clone(),
        source,
    };
    let tracepoints = TracepointRecorder::new(&options.selection)?;
    let mut selector = Selector::new(&options.selection, loader)?;
    let prospect = preflight::check(options, &mut selector, loader);
    tracing::debug!(?prospect, "judged the selection before the start");
    match prospect {
        _ if options.allow_empty => {}
        Prospect::Fine => {}
        Prospect::Doubtful(error) => remark(format_args!("warning: {error}")),
        Prospect::Hopeless(error) => return Err(error),
    }
    loader.go_offline();

    let file = create_output(&options.output).map_err(unwritable)?;
    let patience = options.attach.target.patience(attach::stop_requested);
    let spool = Spool::start(file, options.limit, patience).map_err(unwritable)?;
    let mut recorder = Recorder::new(options, selector, tracepoints, spool);
    let mut steps = None;
    let traced = match &options.steps {
        None => attach::trace(&options.attach, loader, &mut recorder),
        Some(StepWork::Force(step)) => attach::trace(
            &options.attach,
            loader,
            &mut StepForcer::new(*step, &mut recorder),
        ),
        Some(StepWork::Record(request)) => {
            let mut step_recorder = StepRecorder::new(request, &mut recorder);
            let traced = attach::trace(&options.attach, loader, &mut step_recorder);
            steps = Some(step_recorder.finish().map_err(|source| Error::Output {
                path: request.output.as_path().to_owned(),
                source,
            })?);
            traced
        }
    };
    let FinishedRecorder {
        spool,
        selector,
        counts,
        scripts,
        tracepoints,
        kept_files,
    } = recorder.finish();
    tracing::debug!(?counts, "the tracing has ended");
    let mut outcome = match traced {
        Ok(outcome) => outcome,
        Err(error) => {
            // The error that matters is the first, so those of writing and removing are dropped.
            spool.finish(Trailer {
                cut: Some(error.to_string()),
                ..Trailer::default()
            });
            let is_plain_file = options
                .output
                .symlink_metadata()
                .is_ok_and(|it| it.is_file());
            if counts.processes == 0 && is_plain_file {
                let _ = std::fs::remove_file(&options.output);
            }
            return Err(error.into());
        }
    };

    let mut failure = None;
    // The selector knows only of native code, so it cannot judge a selection that scripts have met.
    let has_native_code = selector.rules.iter().any(|rule| !rule.modules.is_empty());
    let is_for_scripts = scripts.has_traced_function || scripts.has_met_script && !has_native_code;
    let judges_selection = !options.allow_empty && !is_for_scripts;
    if judges_selection {
        failure = refusal(&counts, &selector, &outcome)
            .or_else(|| unmatched::nothing_selected(&selector));
    }
    let warnings = &mut outcome.service.warnings;
    // A run that was caught may not come again, and its context and inputs are enough for `why`.
    if let Some(Error::NoDebugInfo(error)) = &failure {
        warnings.push(format!(
            "the trace has context and inputs, but no lines: {error}"
        ));
        failure = None;
    }
    if failure.is_none() && judges_selection {
        warnings.extend(
            unmatched::unused_flags(&selector)
                .iter()
                .map(Error::to_string),
        );
    }
    if judges_selection && !scripts.has_met_script {
        for pattern in selector.excluded.iter().filter(|it| !it.is_used) {
            warnings.push(format!(
                "--exclude '{}' names no function and no source file that would have been traced",
                pattern.glob
            ));
        }
    }
    if selector.rules.is_empty() {
        // The earlier ones are about lines, and no line was traced.
        warnings.extend(selector.warnings());
    } else {
        module_warnings.extend(selector.warnings());
        warnings.extend(module_warnings.iter().cloned());
    }
    warnings.extend(scripts.warnings);
    warnings.extend(tracepoints.into_warnings());
    if options.selection.lines == WhoseLines::Script && options.attach.engine == Engine::Uprobe {
        let warning = "the uprobe engine cannot trace a script's lines; leave --engine out";
        warnings.push(warning.to_owned());
    }
    let written = spool.finish(Trailer {
        service: outcome.service.clone(),
        cut: None,
    });
    Ok(Recorded {
        outcome,
        hits: steps.unwrap_or(counts.hits),
        bytes: written.bytes,
        processes: counts.processes,
        kept_files,
        cut: written.cut,
        failure: written.error.map(unwritable).or(failure),
    })
}

/// The error if there are no events because the engine could not get any. A run that merely reached
/// no selected line has none either, and is no failure.
fn refusal(
    counts: &RecorderCounts,
    selector: &Selector,
    outcome: &attach::TraceOutcome,
) -> Option<Error> {
    let service = &outcome.service;
    if counts.hits > 0 {
        return None;
    }
    if counts.selected_sites > 0 {
        if service.skipped.values().sum::<u64>() >= counts.selected_sites as u64 {
            return Some(Error::Refused(service.skipped.keys().cloned().collect()));
        }
        let reason = counts.first_gap.clone()?;
        return Some(Error::Refused(vec![reason]));
    }
    // The user may have given up on a wait, and the warnings may be about that wait.
    if selector.has_met_program() || (counts.processes == 0 && outcome.interrupted.is_some()) {
        return None;
    }
    let mut reasons = service.warnings.clone();
    if reasons.is_empty() {
        reasons.extend(counts.first_gap.clone());
    }
    if !reasons.is_empty() {
        Some(Error::Refused(reasons))
    } else if counts.processes > 0 {
        Some(Error::ProgramNotMapped)
    } else {
        None
    }
}

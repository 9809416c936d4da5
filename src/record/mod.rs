//! Records one run into a trace file.

mod getenv;
mod preflight;
mod progress;
mod recorder;
mod selection;
mod selector;
mod spool;

pub use selection::{Selection, Vars};

use crate::dwarf::{self, Loader};
use crate::trace::{Limit, Trailer};
use crate::{attach, matcher};
use recorder::Recorder;
use selector::Selector;
use spool::Spool;
use std::{io, path::PathBuf};

/// Hours of a busy program's lines, or minutes with their values, and little of a disk.
pub const DEFAULT_LIMIT: Limit = Limit::First(2 << 30);

pub struct Options {
    pub attach: attach::Options,
    pub selection: Selection,
    pub output: PathBuf,
    pub limit: Limit,
    /// The target is let go once there are more.
    pub max_hits: u64,
    /// Record `getenv` and system calls.
    pub inputs: bool,
    /// A selection that matches nothing is no error: context and inputs are recorded all the same.
    pub allow_empty: bool,
    /// Show progress, if stderr is a terminal.
    pub progress: bool,
}

pub struct Recorded {
    pub outcome: attach::Outcome,
    pub hits: u64,
    /// The size of the file.
    pub bytes: u64,
    /// How many processes were traced.
    pub processes: usize,
    /// Why recording stopped before the target did.
    pub cut: Option<String>,
    /// What makes the recording a failure, though the target has run and the trace is kept.
    pub failure: Option<Error>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("--probe {text}: {source}")]
    Point {
        text: String,
        source: matcher::PointError,
    },
    #[error(
        "--probe {0}: record takes statements, functions and marks; run other probe points in a script, with -e"
    )]
    NotCode(String),
    #[error(transparent)]
    NoMatch(dwarf::Error),
    #[error("{0}\nThe C and C++ runtimes are searched only on request, as with --lib libc.")]
    NotInUsual(Box<Error>),
    #[error("{0}\nTo record only its context and inputs, add --allow-empty.")]
    NoDebugInfo(dwarf::Error),
    #[error("{flag} {pattern} names no file that the target maps; it has {}", seen.join(", "))]
    NotMapped {
        flag: &'static str,
        pattern: String,
        seen: Vec<String>,
    },
    #[error("cannot write {}: {source}", path.display())]
    Output { path: PathBuf, source: io::Error },
    #[error(transparent)]
    Attach(#[from] attach::Error),
}

impl Error {
    pub fn exit_status(&self) -> u8 {
        match self {
            Error::Attach(error) => error.exit_status(),
            _ => 125,
        }
    }
}

/// Must run under `attach::in_back_process`. Warnings are in the outcome's `service`.
pub fn record(options: &Options, loader: &Loader) -> Result<Recorded, Error> {
    let unwritable = |source| Error::Output {
        path: options.output.clone(),
        source,
    };
    let mut selector = Selector::new(&options.selection, loader)?;
    match preflight::check(&options.attach.target, &mut selector, loader) {
        _ if options.allow_empty => {}
        preflight::Verdict::Fine => {}
        preflight::Verdict::Doubtful(error) => {
            crate::base::remark(format_args!("warning: {error}"))
        }
        preflight::Verdict::Hopeless(error) => return Err(error),
    }
    loader.go_offline();

    let file = crate::base::create_output(&options.output).map_err(unwritable)?;
    let patience = options.attach.target.patience(attach::stop_requested);
    let spool =
        Spool::start(file, options.limit, patience, options.progress).map_err(unwritable)?;
    let mut recorder = Recorder::new(options, selector, spool);
    let traced = attach::trace(&options.attach, loader, &mut recorder);
    let recorder::Parts {
        spool,
        selector,
        hits,
        processes,
    } = recorder.finish();
    let mut outcome = match traced {
        Ok(outcome) => outcome,
        Err(error) => {
            drop(spool.finish(Trailer {
                cut: Some(error.to_string()),
                ..Trailer::default()
            }));
            if processes == 0
                && options
                    .output
                    .symlink_metadata()
                    .is_ok_and(|file| file.is_file())
            {
                // The error that matters is the first.
                let _ = std::fs::remove_file(&options.output);
            }
            return Err(error.into());
        }
    };

    let mut failure = selector.verdict().filter(|_| !options.allow_empty);
    let warnings = &mut outcome.service.warnings;
    // A run that was caught may not come again, and its context and inputs are enough for `why`.
    if let Some(Error::NoDebugInfo(error)) =
        failure.take_if(|error| matches!(error, Error::NoDebugInfo(_)))
    {
        warnings.push(format!(
            "the trace has context and inputs, but no lines: {error}"
        ));
    }
    if failure.is_none() && !options.allow_empty {
        warnings.extend(selector.unused().iter().map(Error::to_string));
    }
    warnings.extend(selector.warnings());
    let written = spool.finish(Trailer {
        service: outcome.service.clone(),
        cut: None,
    });
    let failure = written.error.map(unwritable).or(failure);
    Ok(Recorded {
        outcome,
        hits,
        bytes: written.bytes,
        processes,
        cut: written.cut,
        failure,
    })
}

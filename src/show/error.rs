//! Why a trace or a log cannot be shown.

use crate::trace;
use std::{io, path::PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Trace(#[from] trace::Error),
    #[error("cannot read {}: {source}", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("cannot write {}: {source}", path.display())]
    Export { path: PathBuf, source: io::Error },
    #[error("--perfetto {} would write over a trace; choose another name", .0.display())]
    ExportIsTrace(PathBuf),
    #[error("cannot write the output: {0}")]
    Output(#[from] io::Error),
    #[error(
        "cannot use a temporary file to sort: {0}; set TMPDIR to a folder with room for the log"
    )]
    Scratch(io::Error),
    #[error("{}:{line}: {reason}", path.display())]
    Rule {
        path: PathBuf,
        line: usize,
        reason: String,
    },
    #[error(
        "{} has no timestamps of a known form; say where they are with --stamp REGEX",
        path.display()
    )]
    NoStamps { path: PathBuf },
    #[error(
        "{0:?} is not a time; for a trace write the likes of 1.5s or 20ms, and for a log what its \
         lines have"
    )]
    Time(String),
    #[error("there is no event {number}; those of this trace are numbered from 1 to {count}")]
    NoEvent { number: u64, count: u64 },
    #[error("the trace has no events; `stepdiff show --summary` may tell why")]
    NoEvents,
}

//! Why a recording fails.

use crate::base::exit::OUR_FAILURE;
use crate::{attach, dwarf, matcher};
use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Tracepoint(String),
    #[error("--probe {text}: {source}")]
    Point {
        text: String,
        source: matcher::PointError,
    },
    #[error(
        "--probe {0}: record takes statements, functions and marks; \
         run other probe points in a script, with -e"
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
    #[error(
        "nothing could be traced: the program's code is not mapped from a file that we can read, \
         as when it has been moved to anonymous memory for huge pages.\n\
         To record only its context and inputs, add --allow-empty."
    )]
    ProgramNotMapped,
    /// The engine's reasons, which say what to do about them.
    #[error("nothing could be traced: {}", .0.join("; "))]
    Refused(Vec<String>),
    #[error("cannot write {}: {source}", path.display())]
    Output { path: PathBuf, source: io::Error },
    #[error(transparent)]
    Attach(#[from] attach::Error),
}

impl Error {
    pub fn exit_status(&self) -> u8 {
        match self {
            Error::Attach(error) => error.exit_status(),
            _ => OUR_FAILURE,
        }
    }
}

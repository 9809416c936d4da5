//! What can keep `why` from an answer.

use crate::trace::{self, context::ContentId};
use std::io;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action}: {source}")]
    Io {
        action: &'static str,
        source: io::Error,
    },
    #[error("cannot read {}: {source}", path.display())]
    Open { path: PathBuf, source: io::Error },
    #[error(transparent)]
    Trace(#[from] trace::Error),
    /// What the recorder replied.
    #[error("{0}")]
    Record(String),
    #[error("the {side} command started no process named {name}; {hint}")]
    NoTarget {
        side: &'static str,
        name: String,
        hint: String,
    },
    #[error(
        "{} does not say how its process was started; record it again, or use `stepdiff diff`",
        path.display()
    )]
    NoContext { path: PathBuf },
    #[error(
        "the {0} trace claims over {limit} of kept files, which is more than `record --files` \
         keeps; record it again",
        limit = indicatif::HumanBytes(ContentId::MAX_TOTAL_BYTES)
    )]
    TooManyKeptBytes(&'static str),
    #[error("the limit of {0} runs was reached; raise --max-runs")]
    TooManyRuns(usize),
    #[error("the limit of {} s in all was reached; raise --max-time", .0.as_secs_f64())]
    TooLong(Duration),
    #[error("the good command did not end within {} s; raise --timeout", .0.as_secs_f64())]
    GoodHangs(Duration),
    #[error("a run's time was up while debug info was still being read; raise --timeout")]
    SlowStart,
    #[error(
        "a run was too long to trace to its end, so it is not known whether it passed; trace less with \
         --file or --function, or raise --max-hits and --max-time"
    )]
    TooLongToJudge,
    #[error("interrupted")]
    Interrupted,
}

impl Error {
    /// For `map_err`. `action` completes "cannot …".
    pub(super) fn io(action: &'static str) -> impl Fn(io::Error) -> Error {
        move |source| Error::Io { action, source }
    }

    /// Whether a bound on the runs or the time was reached. What was found until then still holds.
    pub(super) fn is_out_of_budget(&self) -> bool {
        matches!(
            self,
            Error::TooManyRuns(_) | Error::TooLong(_) | Error::SlowStart
        )
    }
}

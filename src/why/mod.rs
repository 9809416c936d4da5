//! Finds the difference in context that makes a run go wrong, and proves it by running the program again.
//!
//! 1. Each side runs a few times with no statement traced (`runner`), which is cheap and needs no debug info. That
//!    gives the contexts, and a way to tell a good run from a bad one (`judge`).
//! 2. Hybrids of the two contexts are run (`hybrid`) until the fewest differences are left that still make the good
//!    side go bad (`shrink`). The result is tried again, against a placebo, and in reverse (`search`).
//! 3. Only then are statements traced (`examine`), in two runs that differ in nothing but the cause.
//!
//! The cause is proved before it is explained because the proof rests on nothing that the tracer infers, and because
//! it takes every innocent difference out of the traces. Files and libraries cannot be swapped, so a cause among
//! those is named from the program's inputs, and is not called confirmed (`suspect`).
//!
//! Only the last step grows with the length of a run, so it has bounds of its own (`watch`, `longest_step`). Reaching
//! one leaves the explanation partial, and never costs the cause.

pub mod demo;
mod from_commands;
mod from_traces;
mod locate;
mod proof;
mod prove;
mod reproduce;
mod run;

pub use from_commands::from_lines;
pub use from_traces::from_traces;
pub use proof::Proof;

use crate::diff::{self, Report};
use crate::record::Selection;
use crate::trace::{self, Trace};
use std::{ffi::OsString, io, path::PathBuf, time::Duration};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action}: {source}")]
    Io {
        action: &'static str,
        source: io::Error,
    },
    #[error(transparent)]
    Trace(#[from] trace::Error),
    /// What `record` said.
    #[error("{0}")]
    Record(String),
    #[error("the {side} command started no process named {name}; {hint}")]
    NoTarget {
        side: &'static str,
        name: String,
        hint: String,
    },
    #[error("{} does not say how its process was started; record it again, or use `stepdiff diff`", path.display())]
    NoContext { path: PathBuf },
    #[error("the limit of {0} runs was reached; raise --max-runs")]
    TooManyRuns(usize),
    #[error("the limit of {} s in all was reached; raise --max-time", .0.as_secs_f64())]
    TooLong(Duration),
    #[error("the good command did not end within {} s; raise --timeout", .0.as_secs_f64())]
    GoodHangs(Duration),
    #[error("a run's time was up while debug info was still being read; raise --timeout")]
    SlowStart,
    #[error("interrupted")]
    Interrupted,
}

impl Error {
    fn io(action: &'static str) -> impl Fn(io::Error) -> Error {
        move |source| Error::Io { action, source }
    }

    fn is_out_of_budget(&self) -> bool {
        matches!(
            self,
            Error::TooManyRuns(_) | Error::TooLong(_) | Error::SlowStart
        )
    }
}

pub struct Options {
    /// The process whose context is compared and changed.
    pub name: Option<OsString>,
    /// If it names no places, we choose them.
    pub selection: Selection,
    /// Further flags for `record`, wherever statements are traced.
    pub record_flags: Vec<OsString>,
    /// A shell line that succeeds after a good run.
    pub check: Option<OsString>,
    /// How often each side runs before anything is concluded.
    pub runs: usize,
    pub max_runs: usize,
    /// For one run. With none, it follows from how long the good side takes.
    pub timeout: Option<Duration>,
    pub max_time: Duration,
    /// In one run that is traced with values.
    pub max_hits: u64,
    /// Show what two traces would have run, and run nothing.
    pub dry_run: bool,
    pub verbose: bool,
    pub diff: diff::Options,
}

/// How long tracing may prolong one run, and how long one pass over two traces may take. An explanation has about ten
/// such steps, and leaves the rest of the time to the proof.
pub fn longest_step(max_time: Duration) -> Duration {
    (max_time / 20).max(Duration::from_secs(5))
}

pub struct Answer {
    pub report: Report,
    pub proof: Proof,
    /// The two traces to which the findings refer.
    pub traces: Pair<Trace>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Good,
    Bad,
}

impl Side {
    fn other(self) -> Side {
        if self == Side::Good {
            Side::Bad
        } else {
            Side::Good
        }
    }

    fn name(self) -> &'static str {
        if self == Side::Good { "good" } else { "bad" }
    }

    /// Good, bad, bad, good, good, bad… Neither a clock nor a fault that comes every other run can follow that.
    fn turns(runs_a_side: usize) -> impl Iterator<Item = Side> {
        [Side::Good, Side::Bad, Side::Bad, Side::Good]
            .into_iter()
            .cycle()
            .take(2 * runs_a_side)
    }
}

/// One thing for each side.
#[derive(Clone, Debug, Default)]
pub struct Pair<T> {
    pub good: T,
    pub bad: T,
}

impl<T> Pair<T> {
    fn of(mut make: impl FnMut(Side) -> T) -> Pair<T> {
        Pair {
            good: make(Side::Good),
            bad: make(Side::Bad),
        }
    }

    fn try_of<E>(mut make: impl FnMut(Side) -> Result<T, E>) -> Result<Pair<T>, E> {
        Ok(Pair {
            good: make(Side::Good)?,
            bad: make(Side::Bad)?,
        })
    }
}

impl<T> std::ops::Index<Side> for Pair<T> {
    type Output = T;

    fn index(&self, side: Side) -> &T {
        if side == Side::Good {
            &self.good
        } else {
            &self.bad
        }
    }
}

impl<T> std::ops::IndexMut<Side> for Pair<T> {
    fn index_mut(&mut self, side: Side) -> &mut T {
        if side == Side::Good {
            &mut self.good
        } else {
            &mut self.bad
        }
    }
}

//! What the user asks of `why`.

use crate::diff;
use crate::record::{RecorderSettings, Selection};
use std::ffi::OsString;
use std::time::Duration;

pub struct WhyOptions {
    /// The process whose context is compared and changed.
    pub name: Option<OsString>,
    /// If it names no places, we choose them.
    pub selection: Selection,
    /// For the runs in which statements are traced.
    pub recorder: RecorderSettings,
    /// A shell command that succeeds after a good run.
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
    /// Prove the cause, and look for no line.
    pub cause_only: bool,
    pub verbose: bool,
    pub diff: diff::Options,
}

impl WhyOptions {
    /// The options for a comparison in which this is known or suspected of the cause.
    pub(super) fn diff_with(&self, cause: Option<diff::Cause>) -> diff::Options {
        diff::Options {
            cause,
            ..self.diff.clone()
        }
    }
}

/// How much longer a run may take when it is traced, and how long one pass over two traces may
/// take. An explanation has about ten such steps, so this leaves half of the time to the proof.
pub fn longest_step(max_time: Duration) -> Duration {
    const SHORTEST: Duration = Duration::from_secs(5);
    (max_time / 20).max(SHORTEST)
}

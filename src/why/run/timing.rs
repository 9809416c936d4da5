//! How long a run may take, as learnt from the runs before it.

use super::rerun::{Coverage, RunStatus};
use std::time::Duration;

/// Until a run has ended and shown how long they take.
pub const FIRST_TIMEOUT: Duration = Duration::from_secs(60);
/// A quick program can be held up for seconds on a busy machine.
const LEAST_TIMEOUT: Duration = Duration::from_secs(5);
/// Once one run has hung, many more will, and each costs its whole time-out.
const LEAST_TIMEOUT_AFTER_HANG: Duration = Duration::from_secs(1);
/// A run that takes this many times as long as the longest so far is taken to hang.
const HANG_FACTOR: u32 = 10;

pub struct RunTimes {
    /// The user's `--timeout`.
    fixed_timeout: Option<Duration>,
    /// How long each run took that came to an end.
    finished: Vec<(Coverage, Duration)>,
    has_hung: bool,
}

impl RunTimes {
    pub fn new(fixed_timeout: Option<Duration>) -> RunTimes {
        RunTimes {
            fixed_timeout,
            finished: Vec::new(),
            has_hung: false,
        }
    }

    pub fn learn(&mut self, coverage: &Coverage, status: RunStatus, time: Duration) {
        match status {
            RunStatus::Exited(_) => self.finished.push((coverage.clone(), time)),
            RunStatus::TimedOut => self.has_hung = true,
            RunStatus::LetGo => {}
        }
    }

    /// The longest that a run with this coverage has taken.
    pub fn longest(&self, coverage: &Coverage) -> Option<Duration> {
        let alike = self.finished.iter().filter(|(other, _)| other == coverage);
        alike.map(|&(_, time)| time).max()
    }

    pub fn timeout(&self, coverage: &Coverage) -> Duration {
        let untraced = self
            .fixed_timeout
            .or(self.learnt_timeout(&Coverage::Outside))
            .unwrap_or(FIRST_TIMEOUT);
        if *coverage == Coverage::Outside {
            return untraced;
        }
        // A forced step may well make a run go on for ever.
        if matches!(coverage, Coverage::Forced(_)) {
            return 2 * untraced;
        }
        if self.has_hung
            && let Some(longest) = self.longest(coverage)
        {
            // Most of a traced run's time goes on arming its sites, which is the same on both sides.
            return untraced + 2 * longest;
        }
        let learnt = self.learnt_timeout(coverage).unwrap_or_default();
        untraced.max(FIRST_TIMEOUT).max(learnt)
    }

    fn learnt_timeout(&self, coverage: &Coverage) -> Option<Duration> {
        let least = if self.has_hung {
            LEAST_TIMEOUT_AFTER_HANG
        } else {
            LEAST_TIMEOUT
        };
        Some(least.max(HANG_FACTOR * self.longest(coverage)?))
    }
}

//! Tells when a recorder should stop before it would by itself.
//!
//! **A slow run.** The recorder bounds its own hits, but under traps even those can take too long.
//! The time that it needs to read debug info is no reason to stop, so a run goes on at least until
//! its trace has a hit.
//!
//! **A daemon.** The recorder follows a command's descendants to their ends, but a run is over when
//! its command is.

use crate::base::procfs;
use crate::trace::{RecordedTask, Trace};
use std::path::Path;
use std::time::{Duration, Instant};

/// Most runs are over before the first check.
const LEAST_PAUSE: Duration = Duration::from_millis(250);
/// A check reads the whole trace. The pause after it is at least this many times as long, so that
/// checking takes little of a core.
const PAUSE_PER_CHECK: u32 = 4;
/// How long we wait after the command has ended, in case a child is still at work.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReasonToLetGo {
    Slow,
    CommandEnded,
}

pub struct RecorderWatch<'p> {
    trace: &'p Path,
    /// How long statements may be traced, if any are.
    tracing_limit: Option<Duration>,
    start: Instant,
    next_check: Instant,
    /// When the command was first seen to have ended.
    command_ended: Option<Instant>,
}

impl RecorderWatch<'_> {
    pub fn new(trace: &Path, tracing_limit: Option<Duration>) -> RecorderWatch<'_> {
        let start = Instant::now();
        RecorderWatch {
            trace,
            tracing_limit,
            start,
            next_check: start + LEAST_PAUSE,
            command_ended: None,
        }
    }

    /// May be called as often as is convenient. `recorder` is the pid of its front process.
    pub fn reason_to_stop(&mut self, recorder: i32) -> Option<ReasonToLetGo> {
        let now = Instant::now();
        if now < self.next_check {
            return None;
        }
        let reason = self.check(recorder);
        self.next_check = Instant::now() + LEAST_PAUSE.max(PAUSE_PER_CHECK * now.elapsed());
        reason
    }

    fn check(&mut self, recorder: i32) -> Option<ReasonToLetGo> {
        // Until the command has started there is no trace, or no task in it.
        if has_no_command(recorder) {
            let trace = Trace::open(self.trace).ok()?;
            if trace.tasks().iter().any(|task| task.ending().is_none()) {
                let ended = self.command_ended.get_or_insert_with(Instant::now);
                if ended.elapsed() >= LINGER {
                    return Some(ReasonToLetGo::CommandEnded);
                }
            }
        } else if self.start.elapsed() >= self.tracing_limit? {
            let trace = Trace::open(self.trace).ok()?;
            if hits(&trace) > 0 {
                return Some(ReasonToLetGo::Slow);
            }
        }
        None
    }
}

/// How many hits a trace holds.
pub fn hits(trace: &Trace) -> u64 {
    trace.tasks().iter().map(RecordedTask::known_hits).sum()
}

/// The command is the child of the recorder's back process. Some kernels do not list children, and
/// there this is never true.
fn has_no_command(front: i32) -> bool {
    let children = |pid: i32| {
        let list = procfs::path(pid, &format!("task/{pid}/children"));
        std::fs::read_to_string(list).ok()
    };
    let back = children(front).and_then(|list| list.trim().parse().ok());
    back.and_then(children).is_some_and(|list| list.is_empty())
}

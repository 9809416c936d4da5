//! Tells when `record` should stop before it would by itself.
//!
//! **A slow run.** `record` bounds its own hits, but under traps even those can take too long. The time that it needs
//! to read debug info is no reason to stop, so a run goes on at least until its trace has a hit.
//!
//! **A daemon.** `record` follows a command's descendants to their ends, but a run is over when its command is.

use crate::trace::{Task, Trace};
use std::path::Path;
use std::time::{Duration, Instant};

/// Most runs are over before the first look.
const LEAST_PAUSE: Duration = Duration::from_millis(250);
/// A pause is at least this many times as long as the last look.
const PAUSE_TO_LOOK: u32 = 4;
/// For what a command has left running to finish its work.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Reason {
    Slow,
    CommandEnded,
}

pub struct Watch<'p> {
    trace: &'p Path,
    /// How long statements may be traced.
    patience: Option<Duration>,
    start: Instant,
    next_look: Instant,
    /// When the command was first seen to have ended.
    ended: Option<Instant>,
}

impl Watch<'_> {
    pub fn new(trace: &Path, patience: Option<Duration>) -> Watch<'_> {
        let start = Instant::now();
        Watch {
            trace,
            patience,
            start,
            next_look: start + LEAST_PAUSE,
            ended: None,
        }
    }

    /// `record` is the pid of its front process.
    pub fn reason_to_stop(&mut self, record: u32) -> Option<Reason> {
        let now = Instant::now();
        if now < self.next_look {
            return None;
        }
        let reason = self.look(record);
        self.next_look = Instant::now() + LEAST_PAUSE.max(PAUSE_TO_LOOK * now.elapsed());
        reason
    }

    fn look(&mut self, record: u32) -> Option<Reason> {
        let has_no_command = has_no_command(record);
        if !has_no_command
            && self
                .patience
                .is_none_or(|patience| self.start.elapsed() < patience)
        {
            return None;
        }
        // Until the command has started there is no file, or no task in it.
        let trace = Trace::open(self.trace).ok()?;
        if has_no_command && trace.tasks().iter().any(|task| task.ending().is_none()) {
            return (self.ended.get_or_insert_with(Instant::now).elapsed() >= LINGER)
                .then_some(Reason::CommandEnded);
        }
        (!has_no_command && hits(&trace) > 0).then_some(Reason::Slow)
    }
}

pub fn hits(trace: &Trace) -> u64 {
    trace.tasks().iter().map(Task::known_hits).sum()
}

/// The command is the child of the back process. Some kernels do not list children, and there this is never true.
fn has_no_command(front: u32) -> bool {
    let children =
        |pid: &str| std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).ok();
    children(&front.to_string())
        .and_then(|back| children(back.trim()))
        .is_some_and(|list| list.is_empty())
}

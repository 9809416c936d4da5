//! Tells when enough of a run has been recorded.
//!
//! All that follows a recording takes time in proportion to its hits, and the size of a trace says nothing of those: a
//! hot loop packs a billion into a few megabytes. So the trace is opened as it grows, which reads no events.

use crate::trace::{Task, Trace};
use std::path::Path;
use std::time::{Duration, Instant};

/// Most runs are over before the first look.
const LEAST_PAUSE: Duration = Duration::from_millis(250);
/// Looking takes no more than one part in this many of the time.
const PAUSE_TO_LOOK: u32 = 10;

pub struct Watch<'p> {
    trace: &'p Path,
    max_hits: u64,
    deadline: Instant,
    next_look: Instant,
}

impl Watch<'_> {
    pub fn new(trace: &Path, max_hits: u64, max_time: Duration) -> Watch<'_> {
        let now = Instant::now();
        Watch { trace, max_hits, deadline: now + max_time, next_look: now + LEAST_PAUSE }
    }

    pub fn has_enough(&mut self) -> bool {
        let now = Instant::now();
        if now < self.next_look {
            return false;
        }
        // Until the sites are armed there may be no file.
        let hits = Trace::open(self.trace).map_or(0, |trace| hits(&trace));
        self.next_look = Instant::now() + LEAST_PAUSE.max(PAUSE_TO_LOOK * now.elapsed());
        hits > self.max_hits || hits > 0 && now >= self.deadline
    }
}

pub fn hits(trace: &Trace) -> u64 {
    trace.tasks().iter().map(Task::known_hits).sum()
}

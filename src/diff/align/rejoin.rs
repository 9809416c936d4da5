//! Finds where two runs that have diverged meet again.
//!
//! They rejoin at the first statement that both reach in a frame they already shared, in the same
//! iteration of each loop around it. That is the branch's post-dominator, found by running instead
//! of from the graph. Calls that one statement makes, or that untraced code makes, rejoin at the
//! first function that both enter. Only the first visit to a statement can be the post-dominator,
//! so the search remembers no more than the shared functions have statements, however long it runs.
//!
//! The side that is deeper in the shared frames reads on, as the other can meet nothing until it
//! has caught up. Otherwise they alternate, so the search reads about as far ahead as the runs stay
//! apart.

use super::keys::ProbeKey;
use super::walker::{TaskWalker, WalkerAt};
use crate::base::{Pair, Side};
use rustc_hash::{FxHashMap, FxHasher};
use std::hash::{Hash, Hasher};

/// Clearing a table takes time in proportion to its capacity. So it is cut back to this, lest one
/// long search slow all that follow.
const KEPT_CAPACITY: usize = 64;

/// How the runs go on from where they diverge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Divergence {
    /// The events that each runs alone.
    pub lengths: Pair<u64>,
    pub rejoining: Rejoining,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejoining {
    Rejoins,
    /// One run has whole iterations of a loop that the other lacks, and the rest pair by content.
    AfterInsertion,
    Never,
    /// A gap comes first.
    Unknown,
}

/// A place where the runs could rejoin: a statement of a shared frame, or a call made from one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct RejoinPoint {
    /// How many frames have returned since the runs diverged.
    returned: usize,
    key: ProbeKey,
    arrival: Arrival,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Arrival {
    InSharedFrame,
    CalledBy(ProbeKey),
    CalledByUntracedCode,
}

/// One run's first visit to a rejoin point.
#[derive(Clone, Copy)]
struct FirstVisit {
    /// See `LookAhead::iterations_digest`.
    iterations: u64,
    events_before: u64,
}

/// Keeps its table from one search to the next.
#[derive(Default)]
pub struct RejoinSearch {
    visits: FxHashMap<RejoinPoint, Pair<Option<FirstVisit>>>,
}

impl RejoinSearch {
    pub fn find(&mut self, walkers: &Pair<TaskWalker>) -> Divergence {
        self.visits.clear();
        self.visits.shrink_to(KEPT_CAPACITY);
        let mut readers = walkers.each_ref().map(LookAhead::new);
        while let Some(side) = next_to_read(&readers) {
            let Some((point, visit)) = readers[side].next_point() else {
                continue;
            };
            let visits = self.visits.entry(point).or_default();
            if visits[side].is_some() {
                continue;
            }
            if let Some(other) = visits[side.other()]
                && other.iterations == visit.iterations
            {
                return Divergence {
                    lengths: Pair::seen_from(side, visit.events_before, other.events_before),
                    rejoining: Rejoining::Rejoins,
                };
            }
            visits[side] = Some(visit);
        }
        let at_gap = Pair::of(|side| matches!(readers[side].walker.at, WalkerAt::Gap(_)));
        let lengths = Pair::of(|side| {
            // They may have rejoined within the other's gap, so only one event is surely unpaired.
            if at_gap[side.other()] && !at_gap[side] {
                readers[side].events.min(1)
            } else {
                readers[side].events
            }
        });
        let rejoining = if at_gap.good || at_gap.bad {
            Rejoining::Unknown
        } else {
            Rejoining::Never
        };
        Divergence { lengths, rejoining }
    }
}

/// `None` once both have come to a gap or to their end.
fn next_to_read(readers: &Pair<LookAhead>) -> Option<Side> {
    // Breaking the last tie by line, and not by side, gives the same result when the runs are
    // swapped.
    let progress = |reader: &LookAhead| (reader.returned_frames(), reader.points);
    let next_line = |reader: &LookAhead| reader.walker.event().map(|event| event.probe.line);
    let Pair { good, bad } = readers;
    let is_bad_behind = match (good.is_done, bad.is_done) {
        (true, true) => return None,
        (false, false) if progress(bad) == progress(good) => next_line(bad) < next_line(good),
        (false, false) => progress(bad) < progress(good),
        _ => good.is_done,
    };
    Some(if is_bad_behind { Side::Bad } else { Side::Good })
}

/// Reads one run onwards from the divergence.
struct LookAhead<'t> {
    walker: TaskWalker<'t>,
    /// The number of frames at the divergence, and how many of those have not returned yet.
    first_depth: usize,
    shared_frames: usize,
    /// The events that it has read, and the rejoin points since a shared frame last returned.
    events: u64,
    points: u64,
    is_done: bool,
}

impl<'t> LookAhead<'t> {
    fn new(walker: &TaskWalker<'t>) -> LookAhead<'t> {
        let mut walker = walker.clone();
        for running in &mut walker.loops {
            running.iterations = 0;
        }
        let depth = walker.stack.len();
        LookAhead {
            walker,
            first_depth: depth,
            shared_frames: depth,
            events: 0,
            points: 0,
            is_done: false,
        }
    }

    fn returned_frames(&self) -> usize {
        self.first_depth - self.shared_frames
    }

    fn next_point(&mut self) -> Option<(RejoinPoint, FirstVisit)> {
        let event = loop {
            let Some(event) = self.walker.event() else {
                self.is_done = true;
                return None;
            };
            self.walker.skip();
            self.events += 1;
            if event.kept <= self.shared_frames {
                break event;
            }
        };
        if event.kept < self.shared_frames {
            self.shared_frames = event.kept;
            self.points = 0;
        } else {
            self.points += 1;
        }
        let arrival = if event.depth <= self.shared_frames {
            Arrival::InSharedFrame
        } else if let Some(caller) = self.walker.statement_at(self.shared_frames) {
            Arrival::CalledBy(caller.key)
        } else {
            Arrival::CalledByUntracedCode
        };
        let point = RejoinPoint {
            returned: self.returned_frames(),
            key: event.probe.key,
            arrival,
        };
        let visit = FirstVisit {
            iterations: self.iterations_digest(),
            events_before: self.events - 1,
        };
        Some((point, visit))
    }

    /// A digest of how often each loop of the innermost shared frame has gone back since the
    /// divergence.
    fn iterations_digest(&self) -> u64 {
        let loops = &self.walker.loops;
        // Only a call that has just begun can lie above that frame, so its loops are at the end, or nearly.
        let outer = loops
            .iter()
            .rposition(|running| running.depth < self.shared_frames);
        let mut hasher = FxHasher::default();
        for (nesting, running) in loops[outer.map_or(0, |last| last + 1)..].iter().enumerate() {
            if running.depth != self.shared_frames {
                break;
            }
            if running.iterations > 0 {
                (nesting, running.iterations).hash(&mut hasher);
            }
        }
        hasher.finish()
    }
}

//! Finds where two runs that have parted meet again.
//!
//! They meet at the first statement that both reach in a frame they already shared, in the same turn of each loop
//! around it: the branch's post-dominator, found by running instead of from the graph. Calls that one statement makes,
//! or that untraced code makes, meet at the first function that both enter. Only the first visit to a statement can be
//! the post-dominator, so the search remembers no more than the shared functions have statements, however long it runs.
//!
//! The side that is deeper in the shared frames reads on, as the other can meet nothing until it has caught up.
//! Otherwise they take turns, so the search reads about as far ahead as the runs stay apart.

use super::spots::Key;
use super::walker::{At, Walker};
use super::{BAD, GOOD};
use rustc_hash::{FxHashMap, FxHasher};
use std::hash::{Hash, Hasher};

/// How the runs go on from where they parted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parting {
    /// The events that each runs alone.
    pub lengths: [u64; 2],
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Meet,
    /// One run has whole turns of a loop that the other lacks, and the rest pair by content.
    Slip,
    /// They never meet again.
    Apart,
    /// A gap comes first.
    Unknown,
}

/// A statement of a shared frame, or a call made from one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Stop {
    /// How many frames have returned since the runs parted.
    returned: usize,
    key: Key,
    /// For a call, the statement that makes it, if that is traced.
    caller: Option<Option<Key>>,
}

struct Scout<'t> {
    walker: Walker<'t>,
    depth: usize,
    /// The shared frames that are left.
    level: usize,
    passed: u64,
    stops: u64,
    done: bool,
}

/// Keeps its tables from one search to the next.
#[derive(Default)]
pub struct Search {
    /// The loop turns at the first visit to each stop, and the events before it.
    seen: [FxHashMap<Stop, (u64, u64)>; 2],
}

impl Search {
    pub fn rejoin(&mut self, walkers: &[Walker; 2]) -> Parting {
        for seen in &mut self.seen {
            seen.clear();
            // Clearing takes time in proportion to capacity, so one long search must not slow all that follow.
            seen.shrink_to(32);
        }
        let mut scouts = walkers.each_ref().map(Scout::new);
        while let Some(side) = whose_turn(&scouts) {
            let Some((stop, turns, passed)) = scouts[side].next_stop() else {
                continue;
            };
            if self.seen[side].contains_key(&stop) {
                continue;
            }
            if let Some(&(_, theirs)) = self.seen[1 - side]
                .get(&stop)
                .filter(|(theirs, _)| *theirs == turns)
            {
                let lengths = if side == GOOD {
                    [passed, theirs]
                } else {
                    [theirs, passed]
                };
                return Parting {
                    lengths,
                    outcome: Outcome::Meet,
                };
            }
            self.seen[side].insert(stop, (turns, passed));
        }
        // If a gap stopped one, they may have met within it, and only the other's first step is surely its own.
        let at_gap = scouts
            .each_ref()
            .map(|scout| matches!(scout.walker.at, At::Gap(_)));
        let surely_alone = |side: usize| {
            scouts[side]
                .passed
                .min(if at_gap[1 - side] { 1 } else { u64::MAX })
        };
        let lengths = [GOOD, BAD].map(|side| {
            if at_gap[side] {
                scouts[side].passed
            } else {
                surely_alone(side)
            }
        });
        Parting {
            lengths,
            outcome: if at_gap.contains(&true) {
                Outcome::Unknown
            } else {
                Outcome::Apart
            },
        }
    }
}

fn whose_turn(scouts: &[Scout; 2]) -> Option<usize> {
    let order = |side: usize| {
        let scout = &scouts[side];
        // Breaking the last tie by line, not by side, makes the result the same when the runs are swapped.
        (
            scout.depth - scout.level,
            scout.stops,
            scout.walker.event().map(|event| event.spot.probe.line),
        )
    };
    [GOOD, BAD]
        .into_iter()
        .filter(|&side| !scouts[side].done)
        .min_by_key(|&side| order(side))
}

impl<'t> Scout<'t> {
    fn new(walker: &Walker<'t>) -> Scout<'t> {
        let mut walker = walker.clone();
        walker.loops.iter_mut().for_each(|turns| turns.count = 0);
        let depth = walker.stack.len();
        Scout {
            walker,
            depth,
            level: depth,
            passed: 0,
            stops: 0,
            done: false,
        }
    }

    fn next_stop(&mut self) -> Option<(Stop, u64, u64)> {
        loop {
            let At::Event(event) = self.walker.at else {
                self.done = true;
                return None;
            };
            self.walker.skip();
            self.passed += 1;
            if event.kept > self.level {
                continue;
            }
            self.stops = if event.kept < self.level {
                0
            } else {
                self.stops + 1
            };
            self.level = event.kept;
            let caller = (event.depth > self.level)
                .then(|| self.walker.callers(self.level).next().map(|it| it.key));
            let stop = Stop {
                returned: self.depth - self.level,
                key: event.spot.key,
                caller,
            };
            return Some((stop, self.turns(), self.passed - 1));
        }
    }

    /// A digest of how often the loops of the innermost shared frame have gone back since the runs parted.
    fn turns(&self) -> u64 {
        let loops = &self.walker.loops;
        let own = &loops[loops.partition_point(|turns| turns.depth < self.level)..];
        let mut hasher = FxHasher::default();
        for (nesting, turns) in own
            .iter()
            .take_while(|turns| turns.depth == self.level)
            .enumerate()
        {
            if turns.count > 0 {
                (nesting, turns.count).hash(&mut hasher);
            }
        }
        hasher.finish()
    }
}

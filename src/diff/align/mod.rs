//! Pairs the events of two runs.
//!
//! A flat sequence diff would match a line in turn 3 of a loop with the same line in turn 900, or at another depth of
//! recursion, and every variable compared there would be a false difference. Here two events pair only if they are the
//! same statement, reached through the same calls, in the same turn of each loop.
//!
//! Nearly all events of two runs do pair, so both streams are read once, in lock-step, and nothing is kept but their
//! stacks. Structure is consulted only when they part, to find where they meet again. Pairs never cross, and no
//! decision depends on a clock, so the same traces give the same result on every machine.

mod builds;
mod gaps;
#[cfg(test)]
mod generated;
mod rejoin;
mod slip;
mod spots;
mod tasks;
mod walker;

pub use rejoin::{Outcome, Parting};
pub use spots::{Key, Keyed, Spot, number};
pub use tasks::{Pair, execs, is_thread, pair_tasks};
pub use walker::{Asked, At, Event, Lane, Walker};

use rejoin::Search;
use rustc_hash::FxHashMap;

/// Indexes of the arrays that hold one thing for each run.
pub const GOOD: usize = 0;
pub const BAD: usize = 1;

/// Looking for a slipped loop reads thousands of events, so it is given up after this many failures: at one statement,
/// and in one task.
const SLIP_FAILURES: (u32, usize) = (2, 64);

/// Is told of every event of two tasks, in order.
pub trait Visitor<'t> {
    /// The walkers are at events that pair.
    fn both(&mut self, walkers: &[Walker<'t>; 2]);
    /// The walkers are at the first events that do not. Those of the good run follow, then those of the bad.
    fn part(&mut self, walkers: &[Walker<'t>; 2], parting: Parting);
    /// One walker is at an event that has no counterpart, or if it is `unknown`, whose counterpart may be in a gap.
    fn alone(&mut self, walkers: &[Walker<'t>; 2], side: usize, unknown: bool);
    /// A stretch begins about which nothing can be said.
    fn gap(&mut self, walkers: &[Walker<'t>; 2]);
    fn asked(&mut self, side: usize, asked: Asked<'t>);
    fn is_done(&self) -> bool {
        false
    }
}

pub struct Aligner<'t> {
    pub walkers: [Walker<'t>; 2],
    search: Search,
    asked: Vec<Asked<'t>>,
    slip_failures: FxHashMap<Option<Key>, u32>,
    /// Calls and returns were lost in it, so the two stacks need no longer move alike.
    has_crossed_gap: bool,
}

impl<'t> Aligner<'t> {
    pub fn new(walkers: [Walker<'t>; 2]) -> Aligner<'t> {
        Aligner {
            walkers,
            search: Search::default(),
            asked: Vec::new(),
            slip_failures: FxHashMap::default(),
            has_crossed_gap: false,
        }
    }

    pub fn run(&mut self, visitor: &mut impl Visitor<'t>) {
        self.advance(GOOD, visitor);
        self.advance(BAD, visitor);
        let mut skew = Some(0);
        while !visitor.is_done() {
            let meets = in_step(&self.walkers)
                || self.has_crossed_gap && at_same_statement(&self.walkers)
                || match [self.walkers[GOOD].at, self.walkers[BAD].at] {
                    [At::End, At::End] => return,
                    [At::Gap(_), _] | [_, At::Gap(_)] => self.cross_gap(skew.take(), visitor),
                    _ => {
                        skew = None;
                        self.part(visitor)
                    }
                };
            if meets {
                visitor.both(&self.walkers);
                skew = Some(
                    self.walkers[GOOD]
                        .hits()
                        .wrapping_sub(self.walkers[BAD].hits()),
                );
                self.advance(GOOD, visitor);
                self.advance(BAD, visitor);
            }
        }
    }

    #[inline(always)]
    fn advance(&mut self, side: usize, visitor: &mut impl Visitor<'t>) {
        self.walkers[side].advance(Some(&mut self.asked));
        if !self.asked.is_empty() {
            self.hand_over(side, visitor);
        }
    }

    #[cold]
    fn hand_over(&mut self, side: usize, visitor: &mut impl Visitor<'t>) {
        self.asked
            .drain(..)
            .for_each(|asked| visitor.asked(side, asked));
    }

    /// Returns whether the runs meet again.
    #[inline(never)]
    fn part(&mut self, visitor: &mut impl Visitor<'t>) -> bool {
        let parting = self
            .slip()
            .unwrap_or_else(|| self.search.rejoin(&self.walkers));
        visitor.part(&self.walkers, parting);
        self.pass(parting.lengths, false, visitor);
        matches!(parting.outcome, Outcome::Meet | Outcome::Slip)
    }

    fn slip(&mut self) -> Option<Parting> {
        let walker = &self.walkers[GOOD];
        if walker.loops.is_empty() || self.slip_failures.len() >= SLIP_FAILURES.1 {
            return None;
        }
        let failures = self
            .slip_failures
            .entry(walker.callers(usize::MAX).next().map(|spot| spot.key))
            .or_default();
        if *failures >= SLIP_FAILURES.0 {
            return None;
        }
        let found = slip::find(&self.walkers, &mut self.search);
        *failures += u32::from(found.is_none());
        found
    }

    #[cold]
    fn cross_gap(&mut self, skew: Option<u64>, visitor: &mut impl Visitor<'t>) -> bool {
        visitor.gap(&self.walkers);
        self.has_crossed_gap = true;
        let lengths = gaps::resume(&self.walkers, skew);
        self.pass(lengths.unwrap_or([u64::MAX; 2]), true, visitor);
        lengths.is_some()
    }

    fn pass(&mut self, lengths: [u64; 2], unknown: bool, visitor: &mut impl Visitor<'t>) {
        for side in [GOOD, BAD] {
            for _ in 0..lengths[side] {
                match self.walkers[side].at {
                    _ if visitor.is_done() => return,
                    At::Event(_) => visitor.alone(&self.walkers, side, unknown),
                    At::Gap(_) => {}
                    At::End => break,
                }
                self.advance(side, visitor);
            }
        }
    }
}

/// Whether both are at the same statement, having left and entered as many frames to get there.
#[inline]
fn in_step([good, bad]: &[Walker; 2]) -> bool {
    let (At::Event(a), At::Event(b)) = (good.at, bad.at) else {
        return false;
    };
    a.spot.key == b.spot.key
        && a.depth - a.kept == b.depth - b.kept
        && good.stack.len() - a.kept == bad.stack.len() - b.kept
}

fn at_same_statement([good, bad]: &[Walker; 2]) -> bool {
    good.event()
        .zip(bad.event())
        .is_some_and(|(good, bad)| good.spot.key == bad.spot.key)
}

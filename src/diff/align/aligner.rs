//! Moves the walkers of two tasks in lock-step, and tells a visitor of each event.

use super::keys::ProbeKey;
use super::rejoin::{Divergence, RejoinSearch, Rejoining};
use super::walker::{PlacedInput, TaskWalker, WalkerAt, in_step};
use super::{gaps, insertion};
use crate::base::{Pair, Side};
use rustc_hash::FxHashMap;

/// Looking for inserted iterations reads thousands of events. So it is given up at a statement
/// where it has failed this often, and altogether once it has been tried at this many statements of
/// a task.
const MAX_FAILURES_AT_STATEMENT: u32 = 2;
const MAX_STATEMENTS_TRIED: usize = 64;

/// Is told of every event of two tasks, in order.
pub trait AlignmentVisitor<'t> {
    /// The walkers are at events that pair.
    fn paired(&mut self, walkers: &Pair<TaskWalker<'t>>);
    /// The walkers are at the first events that do not pair. `unpaired` is then called for those of
    /// the good run, and after that for those of the bad.
    fn diverged(&mut self, walkers: &Pair<TaskWalker<'t>>, divergence: Divergence);
    /// One walker is at an event that has no counterpart, or if `is_unknown`, one whose counterpart
    /// may be in a gap.
    fn unpaired(&mut self, walkers: &Pair<TaskWalker<'t>>, side: Side, is_unknown: bool);
    /// A stretch begins about which nothing can be said.
    fn gap(&mut self, walkers: &Pair<TaskWalker<'t>>);
    /// One run has asked for something, just before its walker's next event.
    fn input(&mut self, side: Side, input: PlacedInput<'t>);
    /// Once this holds, the alignment stops.
    fn is_done(&self) -> bool {
        false
    }
}

pub struct Aligner<'t> {
    pub walkers: Pair<TaskWalker<'t>>,
    /// If this is false, the iterations of a loop always pair by position.
    pub looks_for_insertions: bool,
    search: RejoinSearch,
    /// The inputs that a walker has just passed.
    inputs: Vec<PlacedInput<'t>>,
    /// By the good run's last statement, how often no inserted iterations were found there.
    insertion_failures: FxHashMap<Option<ProbeKey>, u32>,
    /// Calls and returns were lost in a gap, so the two stacks need no longer move alike.
    has_crossed_gap: bool,
}

impl<'t> Aligner<'t> {
    pub fn new(walkers: Pair<TaskWalker<'t>>) -> Aligner<'t> {
        Aligner {
            walkers,
            looks_for_insertions: true,
            search: RejoinSearch::default(),
            inputs: Vec::new(),
            insertion_failures: FxHashMap::default(),
            has_crossed_gap: false,
        }
    }

    /// Reads both tasks to their ends, or until the visitor is done.
    pub fn run(&mut self, visitor: &mut impl AlignmentVisitor<'t>) {
        self.advance(Side::Good, visitor);
        self.advance(Side::Bad, visitor);
        // How many more hits the good run has had than the bad, while the last events paired.
        let mut skew = Some(0);
        while !visitor.is_done() {
            let is_paired = in_step(&self.walkers)
                || (self.has_crossed_gap && at_same_statement(&self.walkers));
            if !is_paired {
                let have_rejoined = match (self.walkers.good.at, self.walkers.bad.at) {
                    (WalkerAt::End, WalkerAt::End) => return,
                    (WalkerAt::Gap(_), _) | (_, WalkerAt::Gap(_)) => self.cross_gap(skew, visitor),
                    _ => self.cross_divergence(visitor),
                };
                if !have_rejoined {
                    skew = None;
                    continue;
                }
            }
            visitor.paired(&self.walkers);
            let Pair { good, bad } = &self.walkers;
            skew = Some(good.hits().wrapping_sub(bad.hits()));
            self.advance(Side::Good, visitor);
            self.advance(Side::Bad, visitor);
        }
    }

    #[inline(always)]
    fn advance(&mut self, side: Side, visitor: &mut impl AlignmentVisitor<'t>) {
        self.walkers[side].advance(Some(&mut self.inputs));
        if !self.inputs.is_empty() {
            self.hand_over_inputs(side, visitor);
        }
    }

    #[cold]
    fn hand_over_inputs(&mut self, side: Side, visitor: &mut impl AlignmentVisitor<'t>) {
        for input in self.inputs.drain(..) {
            visitor.input(side, input);
        }
    }

    /// Returns whether the runs rejoin.
    #[inline(never)]
    fn cross_divergence(&mut self, visitor: &mut impl AlignmentVisitor<'t>) -> bool {
        let divergence = match self.find_insertion() {
            Some(divergence) => divergence,
            None => self.search.find(&self.walkers),
        };
        tracing::trace!("the runs diverge: {divergence:?}");
        visitor.diverged(&self.walkers, divergence);
        self.pass_unpaired(divergence.lengths, false, visitor);
        matches!(
            divergence.rejoining,
            Rejoining::Rejoins | Rejoining::AfterInsertion
        )
    }

    fn find_insertion(&mut self) -> Option<Divergence> {
        let good = &self.walkers.good;
        if !self.looks_for_insertions
            || good.loops.is_empty()
            || self.insertion_failures.len() >= MAX_STATEMENTS_TRIED
        {
            return None;
        }
        let statement = good.statement_at(usize::MAX).map(|probe| probe.key);
        let failures = self.insertion_failures.entry(statement).or_default();
        if *failures >= MAX_FAILURES_AT_STATEMENT {
            return None;
        }
        let found = insertion::find(&self.walkers, &mut self.search);
        if found.is_none() {
            *failures += 1;
        }
        found
    }

    /// Returns whether the runs rejoin.
    #[cold]
    fn cross_gap(&mut self, skew: Option<u64>, visitor: &mut impl AlignmentVisitor<'t>) -> bool {
        visitor.gap(&self.walkers);
        self.has_crossed_gap = true;
        let lengths = gaps::resume(&self.walkers, skew);
        tracing::debug!("after a gap, the runs must pass {lengths:?} events to rejoin");
        let to_the_end = Pair::new(u64::MAX, u64::MAX);
        self.pass_unpaired(lengths.unwrap_or(to_the_end), true, visitor);
        lengths.is_some()
    }

    fn pass_unpaired(
        &mut self,
        lengths: Pair<u64>,
        is_unknown: bool,
        visitor: &mut impl AlignmentVisitor<'t>,
    ) {
        for side in Side::BOTH {
            for _ in 0..lengths[side] {
                if visitor.is_done() {
                    return;
                }
                match self.walkers[side].at {
                    WalkerAt::Event(_) => visitor.unpaired(&self.walkers, side, is_unknown),
                    WalkerAt::Gap(_) => {}
                    WalkerAt::End => break,
                }
                self.advance(side, visitor);
            }
        }
    }
}

fn at_same_statement(walkers: &Pair<TaskWalker>) -> bool {
    match (walkers.good.event(), walkers.bad.event()) {
        (Some(good), Some(bad)) => good.probe.key == bad.probe.key,
        _ => false,
    }
}

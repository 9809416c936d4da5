//! Notices that one run has iterations of a loop that the other lacks, as when a record is inserted
//! into the input.
//!
//! Paired by position, every later iteration would differ. Position is still the rule, since
//! iterations that look alike would otherwise pair with distant ones. It gives way only on strong
//! evidence: after the extra iterations the runs stay in step until the loop ends or for a long
//! time, while by position they would diverge again and again.

use super::rejoin::{Divergence, RejoinSearch, Rejoining};
use super::walker::{TaskWalker, in_step};
use crate::base::{Pair, Side};

/// These bound the cost of one search: how many events the extra iterations may have, and how many
/// possible ends of them are tried.
const MAX_SKIPPED: u64 = 20_000;
const MAX_CANDIDATES: usize = 16;
/// Runs that stay in step for this many events have proved the pairing.
const EVENTS_TO_PROVE: u64 = 2_000;
/// How often pairing by position must fail in a stretch where the other pairing does not.
const MIN_DIVERGENCES: usize = 4;

/// Iterations that only one run has.
struct Insertion {
    events: u64,
    /// For how many events the runs stay in step afterwards.
    in_step_for: u64,
}

pub fn find(walkers: &Pair<TaskWalker>, search: &mut RejoinSearch) -> Option<Divergence> {
    if !diverges_repeatedly(walkers.clone(), EVENTS_TO_PROVE, search) {
        return None;
    }
    let found = Pair::of(|side| extra_iterations(walkers, side));
    let (side, insertion) = match (found.good, found.bad) {
        (Some(insertion), None) => (Side::Good, insertion),
        (None, Some(insertion)) => (Side::Bad, insertion),
        // In a periodic loop either run could have the extra ones, and position is as good a guess.
        _ => return None,
    };
    if !diverges_repeatedly(walkers.clone(), insertion.in_step_for, search) {
        return None;
    }
    Some(Divergence {
        lengths: Pair::seen_from(side, insertion.events, 0),
        rejoining: Rejoining::AfterInsertion,
    })
}

/// Reads ahead on `side` until it comes to where the other run is, and stays in step from there.
fn extra_iterations(walkers: &Pair<TaskWalker>, side: Side) -> Option<Insertion> {
    let other = &walkers[side.other()];
    let wanted = other.event()?;
    let mut ahead = walkers[side].clone();
    let mut lasting_frames = ahead.stack.len();
    let mut candidates = 0;
    for skipped in 1..=MAX_SKIPPED {
        lasting_frames = lasting_frames.min(ahead.event()?.kept);
        ahead.skip();
        let event = ahead.event()?;
        if (event.probe.key, event.depth, event.kept)
            != (wanted.probe.key, wanted.depth, wanted.kept)
        {
            continue;
        }
        let own_callers = ahead.callers(event.kept).map(|probe| probe.key);
        if !own_callers.eq(other.callers(wanted.kept).map(|probe| probe.key)) {
            continue;
        }
        // The extra iterations are those of the outermost loop that has gone back in the meantime.
        let mut loops = walkers[side].loops.iter().zip(&ahead.loops);
        let loop_index = loops
            .position(|(then, now)| then.head == now.head && then.iterations < now.iterations)?;
        if ahead.loops[loop_index].depth > lasting_frames {
            return None;
        }
        if let Some(in_step_for) = stays_in_step(ahead.clone(), other.clone(), loop_index) {
            return Some(Insertion {
                events: skipped,
                in_step_for,
            });
        }
        candidates += 1;
        if candidates == MAX_CANDIDATES {
            break;
        }
    }
    None
}

/// For how many events two walkers stay in step, if that is long enough or takes the first of them
/// out of the loop with this index.
fn stays_in_step<'t>(
    ahead: TaskWalker<'t>,
    other: TaskWalker<'t>,
    loop_index: usize,
) -> Option<u64> {
    // Being in step is symmetric, so it does not matter which of them is the good run.
    let mut walkers = Pair::new(ahead, other);
    for events in 1..EVENTS_TO_PROVE {
        walkers.good.skip();
        walkers.bad.skip();
        let have_ended = walkers.all(|walker| walker.event().is_none());
        if have_ended || walkers.good.loops.len() <= loop_index {
            return Some(events);
        }
        if !in_step(&walkers) {
            return None;
        }
    }
    Some(EVENTS_TO_PROVE)
}

/// Whether pairing by position fails several times within so many pairs of events.
fn diverges_repeatedly(
    mut walkers: Pair<TaskWalker>,
    pairs: u64,
    search: &mut RejoinSearch,
) -> bool {
    let mut divergences = 0;
    for _ in 0..pairs {
        if !in_step(&walkers) {
            let divergence = search.find(&walkers);
            if divergence.rejoining != Rejoining::Rejoins {
                return false;
            }
            divergences += 1;
            if divergences == MIN_DIVERGENCES {
                return true;
            }
            for side in Side::BOTH {
                for _ in 0..divergence.lengths[side] {
                    walkers[side].skip();
                }
            }
        }
        walkers.good.skip();
        walkers.bad.skip();
    }
    false
}

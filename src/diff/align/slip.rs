//! Notices that one run has turns of a loop that the other lacks, as when a record is inserted into the input.
//!
//! Paired by position, every later turn would differ. Position is still the rule, since turns that look alike would
//! otherwise pair with distant ones. It gives way only on strong evidence: after the extra turns the runs stay in step
//! until the loop ends or for a long time, while by position they would part again and again.

use super::rejoin::{Outcome, Parting, Search};
use super::walker::Walker;
use super::{BAD, GOOD, in_step};

/// How far ahead extra turns are looked for, and how many are tried.
const MAX_SKIPPED: u64 = 20_000;
const MAX_CANDIDATES: usize = 16;
/// Runs that stay in step for this many events have proved the pairing.
const PROOF: u64 = 2_000;
/// How often position must fail where content does not.
const PARTINGS: usize = 4;

pub fn find(walkers: &[Walker; 2], search: &mut Search) -> Option<Parting> {
    if walkers[GOOD].loops.is_empty() || !parts_repeatedly(walkers.clone(), PROOF, search) {
        return None;
    }
    let [good, bad] = [GOOD, BAD].map(|side| extra_turns(walkers, side));
    let (lengths, span) = match (good, bad) {
        (Some((skipped, span)), None) => ([skipped, 0], span),
        (None, Some((skipped, span))) => ([0, skipped], span),
        // Either run could have the extra turns if the loop is periodic, and then position is as good a guess.
        _ => return None,
    };
    parts_repeatedly(walkers.clone(), span, search).then_some(Parting {
        lengths,
        outcome: Outcome::Slip,
    })
}

/// The events that `side` must skip to come to where the other run is, and how long they then stay in step.
fn extra_turns(walkers: &[Walker; 2], side: usize) -> Option<(u64, u64)> {
    let (other, mut scout) = (&walkers[1 - side], walkers[side].clone());
    let wanted = other.event()?;
    let (mut level, mut candidates) = (scout.stack.len(), 0);
    for skipped in 1..=MAX_SKIPPED {
        level = level.min(scout.event()?.kept);
        scout.skip();
        let event = scout.event()?;
        let same_callers = || {
            scout
                .callers(event.kept)
                .map(|it| it.key)
                .eq(other.callers(wanted.kept).map(|it| it.key))
        };
        if (event.spot.key, event.depth, event.kept) == (wanted.spot.key, wanted.depth, wanted.kept)
            && same_callers()
        {
            // The outermost loop that has gone round since the runs parted is the one that slipped.
            let mut loops = walkers[side].loops.iter().zip(&scout.loops);
            let slipped =
                loops.position(|(then, now)| then.head == now.head && then.count < now.count)?;
            if scout.loops[slipped].depth > level {
                return None;
            }
            if let Some(span) = stays_in_step([scout.clone(), other.clone()], slipped) {
                return Some((skipped, span));
            }
            candidates += 1;
            if candidates == MAX_CANDIDATES {
                break;
            }
        }
    }
    None
}

/// For how many events, if that is long enough or takes them out of the loop with this index.
fn stays_in_step(mut walkers: [Walker; 2], slipped: usize) -> Option<u64> {
    for span in 1..PROOF {
        walkers.iter_mut().for_each(Walker::skip);
        let has_ended = walkers.iter().all(|walker| walker.event().is_none());
        if has_ended || walkers[GOOD].loops.len() <= slipped {
            return Some(span);
        }
        if !in_step(&walkers) {
            return None;
        }
    }
    Some(PROOF)
}

/// Whether pairing by position fails several times in about `span` events.
fn parts_repeatedly(mut walkers: [Walker; 2], span: u64, search: &mut Search) -> bool {
    let (mut passed, mut partings) = (0, 0);
    while passed < span && partings < PARTINGS {
        if !in_step(&walkers) {
            let Parting {
                lengths,
                outcome: Outcome::Meet,
            } = search.rejoin(&walkers)
            else {
                return false;
            };
            for (walker, length) in walkers.iter_mut().zip(lengths) {
                (0..length).for_each(|_| walker.skip());
            }
            partings += 1;
        }
        walkers.iter_mut().for_each(Walker::skip);
        passed += 1;
    }
    partings == PARTINGS
}

//! Finds a safe place to go on from after a gap.
//!
//! If the number of missing hits is known, the other run is moved on by as many, and the two go on
//! from there if they then stand at the same statement. Otherwise nobody knows which iteration of a
//! loop either is in, and pairing two that merely look alike would invent differences. So they go
//! on at the first statement that both reach outside any loop.

use super::keys::ProbeKey;
use super::walker::{TaskWalker, WalkerAt};
use crate::base::{Pair, Side};
use rustc_hash::FxHashMap;

/// Just after a gap a line may fire that would have stayed quiet, so the first events need not
/// agree.
const MAX_MISSES: u32 = 8;

/// How many events and gaps each run must pass, or `None` if they never surely rejoin. `skew` is
/// how many more hits the good run had than the bad when they were last in step.
pub fn resume(walkers: &Pair<TaskWalker>, skew: Option<u64>) -> Option<Pair<u64>> {
    if let Some(skew) = skew
        && let Some(lengths) = by_count(walkers.clone(), skew)
    {
        return Some(lengths);
    }
    outside_loops(walkers.clone())
}

fn by_count(mut walkers: Pair<TaskWalker>, skew: u64) -> Option<Pair<u64>> {
    use WalkerAt::{End, Event, Gap};
    let mut passed = Pair::new(0, 0);
    let mut misses = 0;
    loop {
        let difference = walkers.good.hits().wrapping_sub(walkers.bad.hits());
        let lead_of_good = difference.wrapping_sub(skew) as i64;
        let behind = match (walkers.good.at, walkers.bad.at) {
            (Gap(0) | End, _) | (_, Gap(0) | End) => return None,
            (Gap(_), _) => Side::Good,
            (_, Gap(_)) => Side::Bad,
            (Event(good), Event(bad)) => {
                if lead_of_good == 0 && good.probe.key == bad.probe.key {
                    return Some(passed);
                }
                if misses == MAX_MISSES {
                    return None;
                }
                if lead_of_good == 0 {
                    misses += 1;
                }
                if lead_of_good < 0 {
                    Side::Good
                } else {
                    Side::Bad
                }
            }
        };
        walkers[behind].skip();
        passed[behind] += 1;
    }
}

fn outside_loops(walkers: Pair<TaskWalker>) -> Option<Pair<u64>> {
    let visits = walkers.map(single_visits);
    let mut in_both = Vec::new();
    for (key, &good) in &visits.good {
        if let (Some(good), Some(&Some(bad))) = (good, visits.bad.get(key)) {
            in_both.push(Pair::new(good, bad));
        }
    }
    let distance = |passed: &Pair<u64>| (passed.good + passed.bad, passed.good.min(passed.bad));
    in_both.into_iter().min_by_key(distance)
}

/// For each statement in the rest of a task, how many events and gaps come before it. That is
/// `None` for one that is in a loop or is reached twice, since the other run's visit could be any
/// of those.
fn single_visits(mut walker: TaskWalker) -> FxHashMap<ProbeKey, Option<u64>> {
    let mut visits = FxHashMap::default();
    let mut passed = 0;
    while !matches!(walker.at, WalkerAt::End) {
        let event = walker.event();
        walker.skip();
        if let Some(event) = event {
            let is_single = walker.loops.is_empty() && !visits.contains_key(&event.probe.key);
            visits.insert(event.probe.key, if is_single { Some(passed) } else { None });
        }
        passed += 1;
    }
    visits
}

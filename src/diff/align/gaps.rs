//! Finds a safe place to go on from after a gap.
//!
//! If the number of missing hits is known, the other run is moved on by as many, and the two go on from there if they
//! then stand at the same statement. Otherwise nobody knows which turn of a loop either is in, and pairing two that
//! merely look alike would invent differences. So they go on at the first statement that both reach outside any loop.

use super::spots::Key;
use super::walker::{At, Walker};
use super::{BAD, GOOD};
use rustc_hash::FxHashMap;

/// Just after a gap a line may fire that would have stayed quiet, so the first events need not agree.
const MAX_MISSES: u32 = 8;

/// How many events and gaps each run must pass, or `None` if they never surely meet. `skew` is how many hits the good
/// run had more than the bad when they were last in step.
pub fn resume(walkers: &[Walker; 2], skew: Option<u64>) -> Option<[u64; 2]> {
    skew.and_then(|skew| by_count(walkers.clone(), skew))
        .or_else(|| outside_loops(walkers.clone()))
}

fn by_count(mut walkers: [Walker; 2], skew: u64) -> Option<[u64; 2]> {
    let (mut passed, mut misses) = ([0; 2], 0);
    loop {
        let lead = walkers[GOOD]
            .hits()
            .wrapping_sub(walkers[BAD].hits())
            .wrapping_sub(skew) as i64;
        let side = match (walkers[GOOD].at, walkers[BAD].at) {
            (At::Gap(0) | At::End, _) | (_, At::Gap(0) | At::End) => return None,
            (At::Gap(_), _) => GOOD,
            (_, At::Gap(_)) => BAD,
            (At::Event(good), At::Event(bad)) if lead == 0 && good.spot.key == bad.spot.key => {
                return Some(passed);
            }
            _ if misses == MAX_MISSES => return None,
            _ if lead < 0 => GOOD,
            _ => BAD,
        };
        misses += u32::from(lead == 0 && walkers.iter().all(|walker| walker.event().is_some()));
        walkers[side].skip();
        passed[side] += 1;
    }
}

/// A statement that the run without the gap reaches twice could be either visit, so it is no place to meet.
fn outside_loops(mut walkers: [Walker; 2]) -> Option<[u64; 2]> {
    let [good, bad] = walkers.each_mut().map(|walker| {
        let mut visits = FxHashMap::<Key, Option<u64>>::default();
        for passed in 0.. {
            match walker.at {
                At::End => break,
                At::Gap(_) => walker.skip(),
                At::Event(event) => {
                    walker.skip();
                    let once = walker.loops.is_empty().then_some(passed);
                    visits
                        .entry(event.spot.key)
                        .and_modify(|visit| *visit = None)
                        .or_insert(once);
                }
            }
        }
        visits
    });
    let both = good
        .iter()
        .filter_map(|(key, &passed)| Some([passed?, (*bad.get(key)?)?]));
    both.min_by_key(|&[good, bad]| (good + bad, good.min(bad)))
}

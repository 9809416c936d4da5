//! Shrinks a set of differences to one in which each is needed.
//!
//! This is delta debugging by bisection, in the form known as QuickXplain. It takes about
//! `2k log(n/k)` trials to find `k` among `n`. Of several sets that would do, it finds the one that
//! lies earliest, so likely suspects go first.

/// All the subsets of a result are tried if it has no more items than this, which takes 30 trials.
const MOST_CHECKED_ITEMS: usize = 5;

/// A subset of `items` for which `suffices` holds, and from which nothing can be left out.
/// `suffices` must hold for all of `items`, and must not hold for the empty set.
pub fn shrink<T: Clone, E>(
    items: &[T],
    suffices: &mut impl FnMut(&[T]) -> Result<bool, E>,
) -> Result<Vec<T>, E> {
    let found = needed(&[], items, suffices)?;
    if found.len() > MOST_CHECKED_ITEMS {
        return Ok(found);
    }
    // Bisection takes it that more items never do less. But half of `-z relro` breaks a command line
    // that both words or neither leave whole, so a few items may be there only for each other's sake.
    let mut subsets = Vec::from_iter(1..(1u32 << found.len()) - 1);
    subsets.sort_by_key(|subset| subset.count_ones());
    for subset in subsets {
        let mut part = Vec::new();
        for (index, item) in found.iter().enumerate() {
            if subset & (1 << index) != 0 {
                part.push(item.clone());
            }
        }
        if suffices(&part)? {
            return Ok(part);
        }
    }
    Ok(found)
}

/// Like `shrink`, but `suffices` may give up with `None`. The result is then the smallest set that has
/// sufficed.
pub fn shrink_within_budget<T: Clone, E>(
    items: &[T],
    suffices: &mut impl FnMut(&[T]) -> Result<Option<bool>, E>,
) -> Result<Vec<T>, E> {
    let mut smallest = items.to_vec();
    let shrunk = shrink(items, &mut |part| {
        let does_suffice = suffices(part).map_err(Some)?.ok_or(None)?;
        if does_suffice && part.len() < smallest.len() {
            smallest = part.to_vec();
        }
        Ok(does_suffice)
    });
    match shrunk {
        Ok(found) => Ok(found),
        Err(None) => Ok(smallest),
        Err(Some(error)) => Err(error),
    }
}

/// Like `shrink`, but it only ever takes neighbours out of a set that suffices. That takes more trials,
/// and also works where half of the items do something else than all or none of them.
pub fn shrink_by_removal<T: Clone, E>(
    items: &[T],
    suffices: &mut impl FnMut(&[T]) -> Result<bool, E>,
) -> Result<Vec<T>, E> {
    let mut kept = items.to_vec();
    let mut size = items.len().next_power_of_two() / 2;
    while size > 0 {
        // Items that belong together may start at an odd place, as after a heading.
        for first in [0, 1] {
            let len_before = kept.len();
            let mut start = first;
            while start < kept.len() {
                let mut rest = kept.clone();
                rest.drain(start..kept.len().min(start + size));
                if !rest.is_empty() && suffices(&rest)? {
                    kept = rest;
                } else {
                    start += size;
                }
            }
            if kept.len() < len_before || size == 1 {
                break;
            }
        }
        size /= 2;
    }
    Ok(kept)
}

/// Those of `items` that must be added to `kept` for it to suffice. It is known that `kept` alone
/// does not, and that it does with all of `items`.
fn needed<T: Clone, E>(
    kept: &[T],
    items: &[T],
    suffices: &mut impl FnMut(&[T]) -> Result<bool, E>,
) -> Result<Vec<T>, E> {
    if items.len() <= 1 {
        return Ok(items.to_vec());
    }
    let (early, late) = items.split_at(items.len() / 2);
    let with_early = [kept, early].concat();
    if suffices(&with_early)? {
        return needed(kept, early, suffices);
    }
    let from_late = needed(&with_early, late, suffices)?;
    let with_late = [kept, &from_late].concat();
    let from_early = if suffices(&with_late)? {
        Vec::new()
    } else {
        needed(&with_late, early, suffices)?
    };
    Ok([from_early, from_late].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is found among 60 items, and in how many trials.
    fn search(suffices: impl Fn(&[usize]) -> bool) -> (Vec<usize>, usize) {
        let mut trials = 0;
        let found = shrink(&Vec::from_iter(0..60), &mut |items| {
            trials += 1;
            Ok::<_, ()>(suffices(items))
        });
        (found.unwrap(), trials)
    }

    #[test]
    fn any_one_or_two_among_sixty_are_found_in_few_trials() {
        for first in 0..60 {
            let (found, trials) = search(|items| items.contains(&first));
            assert!(found == [first] && trials <= 12, "{found:?} in {trials}");
            for second in first + 1..60 {
                let (found, trials) =
                    search(|items| items.contains(&first) && items.contains(&second));
                assert!(
                    found == [first, second] && trials <= 24,
                    "{found:?} in {trials}"
                );
            }
        }
    }

    #[test]
    fn two_items_that_only_work_together_are_both_left_out() {
        let suffices = |it: &[usize]| it.contains(&28) && it.contains(&29) == it.contains(&30);
        assert_eq!(search(suffices).0, [28]);
    }

    #[test]
    fn pairs_that_must_stay_together_are_removed_together() {
        for first in [0, 1] {
            let are_whole = |it: &[usize]| {
                let mut pairs = (first..59).step_by(2);
                pairs.all(|one| it.contains(&one) == it.contains(&(one + 1)))
            };
            let mut suffices =
                |it: &[usize]| Ok::<_, ()>(are_whole(it) && it.contains(&(40 + first)));
            let found = shrink_by_removal(&Vec::from_iter(0..60), &mut suffices);
            assert_eq!(found.unwrap(), [40 + first, 41 + first]);
        }
    }

    #[test]
    fn a_search_that_runs_out_of_trials_stops_at_once() {
        let mut trials = 0;
        let found = shrink_within_budget(&Vec::from_iter(0..64), &mut |items| {
            trials += 1;
            Ok::<_, ()>((trials <= 2).then(|| items.contains(&3)))
        });
        assert_eq!((found.unwrap().len(), trials), (16, 3));
    }

    #[test]
    fn of_two_that_each_suffice_the_earlier_is_found() {
        assert_eq!(
            search(|items| items.contains(&41) || items.contains(&17)).0,
            [17]
        );
    }
}

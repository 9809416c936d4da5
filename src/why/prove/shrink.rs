//! Shrinks a set of differences to one in which each is needed.
//!
//! This is delta debugging by bisection, in the form known as QuickXplain. It takes about
//! `2k log(n/k)` trials to find `k` among `n`. Of several sets that would do, it finds the one that
//! lies earliest, so likely suspects go first.

/// A subset of `items` for which `suffices` holds, and from which nothing can be left out.
/// `suffices` must hold for all of `items`, and must not hold for the empty set.
pub fn shrink<T: Clone, E>(
    items: &[T],
    suffices: &mut impl FnMut(&[T]) -> Result<bool, E>,
) -> Result<Vec<T>, E> {
    needed(&[], items, suffices)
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
                    found == [first, second] && trials <= 22,
                    "{found:?} in {trials}"
                );
            }
        }
    }

    #[test]
    fn of_two_that_each_suffice_the_earlier_is_found() {
        assert_eq!(
            search(|items| items.contains(&41) || items.contains(&17)).0,
            [17]
        );
    }
}

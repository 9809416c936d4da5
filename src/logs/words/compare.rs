//! Finds the words that differ between two logs.

use super::distinct;
use super::flags::WordFlags;
use super::log::{Log, MAX_DISTINCT_WORDS};
use super::mask::Masks;
use super::split::LogWords;
use crate::diff::Noise;
use similar::{Algorithm, DiffOp, DiffTag};
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

/// After this, Myers's algorithm settles for a longer list of changes than the shortest. Only long
/// texts that have next to nothing in common get that far.
const DEADLINE: Duration = Duration::from_secs(8);

/// The words of each text, by index, that stand where the other has different ones or none.
pub struct WordChange {
    pub good: Range<usize>,
    pub bad: Range<usize>,
}

pub struct WordComparison<'a> {
    pub(super) good: LogWords<'a>,
    pub(super) bad: LogWords<'a>,
    pub(super) changes: Vec<WordChange>,
    /// For each rule, how many words would differ without its mask.
    pub(super) set_aside: BTreeMap<Noise, u64>,
    /// The list of changes may be longer than it need be.
    is_coarse: bool,
}

pub fn compare<'a>(good: &'a Log, bad: &'a Log, flags: &WordFlags) -> WordComparison<'a> {
    let masks = Masks::learn(good, bad, flags);
    let split = |log| LogWords::split(log, &masks, flags.ignore_case);
    let (mut good, mut bad) = rayon::join(|| split(good), || split(bad));
    let fits = distinct::reduce(&mut good.keys, &mut bad.keys, MAX_DISTINCT_WORDS);
    let window = if fits {
        usize::MAX
    } else {
        MAX_DISTINCT_WORDS / 2
    };
    let (ops, is_coarse) = edit_script(&good.keys, &bad.keys, window);

    let mut changes: Vec<WordChange> = Vec::new();
    let mut set_aside = BTreeMap::new();
    let mut good_end = 0;
    let mut bad_end = 0;
    for op in ops {
        let good_words = good_end..good_end + op.old_range().len();
        let bad_words = bad_end..bad_end + op.new_range().len();
        good_end = good_words.end;
        bad_end = bad_words.end;
        if op.tag() == DiffTag::Equal {
            for (in_good, in_bad) in good_words.zip(bad_words) {
                if let Some(rule) = good.masked[in_good]
                    && good.word(in_good) != bad.word(in_bad)
                {
                    *set_aside.entry(rule).or_default() += 1;
                }
            }
        } else if let Some(last) = changes.last_mut()
            && last.good.end == good_words.start
        {
            last.good.end = good_end;
            last.bad.end = bad_end;
        } else {
            changes.push(WordChange {
                good: good_words,
                bad: bad_words,
            });
        }
    }
    let changes = join_neighbours(changes, &good.keys, &bad.keys);
    WordComparison {
        good,
        bad,
        changes,
        set_aside,
        is_coarse,
    }
}

/// The edits from one text to the other, of which only the lengths count, and whether the search for
/// the shortest was given up. At most `window` words of each are compared at once. Each part ends with
/// its last equal words, since those after them may pair with words of the next.
fn edit_script(mut good: &[u64], mut bad: &[u64], window: usize) -> (Vec<DiffOp>, bool) {
    let mut all_ops = Vec::new();
    let mut is_coarse = false;
    let mut deadline = Instant::now() + DEADLINE;
    while !good.is_empty() || !bad.is_empty() {
        let parts = [good, bad].map(|keys| &keys[..keys.len().min(window)]);
        let mut ops = similar::capture_diff_slices_deadline(
            Algorithm::Myers,
            parts[0],
            parts[1],
            Some(deadline),
        );
        if Instant::now() >= deadline {
            is_coarse = true;
        } else {
            deadline = Instant::now() + DEADLINE;
        }
        if good.len().max(bad.len()) > window {
            // Equal words only near its start would move the window too little.
            let is_far_in = |op: &DiffOp| op.old_range().end.max(op.new_range().end) > window / 2;
            match ops
                .iter()
                .rposition(|op| op.tag() == DiffTag::Equal && is_far_in(op))
            {
                Some(last) => ops.truncate(last + 1),
                None => is_coarse |= !good.is_empty() && !bad.is_empty(),
            }
        }
        for op in ops {
            good = &good[op.old_range().len()..];
            bad = &bad[op.new_range().len()..];
            all_ops.push(op);
        }
    }
    (all_ops, is_coarse)
}

/// Words that repeat let an insertion or a deletion stand in several places. Like `wdiff`, we move
/// it next to another change if it can get there: `[-x-] {+of the+} of`, and not
/// `[-x-] of {+the of+}`.
fn join_neighbours(changes: Vec<WordChange>, good: &[u64], bad: &[u64]) -> Vec<WordChange> {
    let mut joined: Vec<WordChange> = Vec::new();
    for change in changes {
        let Some(last) = joined.last_mut() else {
            joined.push(change);
            continue;
        };
        let common_words = change.good.start - last.good.end;
        if change.can_move_back(common_words, good, bad) {
            last.good.end = change.good.end - common_words;
            last.bad.end = change.bad.end - common_words;
        } else if last.can_move_forward(common_words, good, bad) {
            last.good = last.good.start + common_words..change.good.end;
            last.bad = last.bad.start + common_words..change.bad.end;
        } else {
            joined.push(change);
        }
    }
    joined
}

impl WordChange {
    /// For an insertion or a deletion: the keys of the text that has the words, and their range.
    fn only_side<'k>(&self, good: &'k [u64], bad: &'k [u64]) -> Option<(&'k [u64], &Range<usize>)> {
        if self.good.is_empty() {
            Some((bad, &self.bad))
        } else if self.bad.is_empty() {
            Some((good, &self.good))
        } else {
            None
        }
    }

    /// Whether it would give the same text if it stood so many words earlier.
    fn can_move_back(&self, distance: usize, good: &[u64], bad: &[u64]) -> bool {
        let Some((keys, words)) = self.only_side(good, bad) else {
            return false;
        };
        keys[words.start - distance..words.start] == keys[words.end - distance..words.end]
    }

    fn can_move_forward(&self, distance: usize, good: &[u64], bad: &[u64]) -> bool {
        let Some((keys, words)) = self.only_side(good, bad) else {
            return false;
        };
        keys[words.start..words.start + distance] == keys[words.end..words.end + distance]
    }
}

impl WordComparison<'_> {
    pub fn differs(&self) -> bool {
        !self.changes.is_empty()
    }

    /// What the reader must know about the result, if anything.
    pub fn caveat(&self) -> Option<&'static str> {
        if !self.is_coarse {
            return None;
        }
        Some("the texts have so little in common that some equal words are shown as changed")
    }
}

#[test]
fn texts_that_are_compared_in_parts_have_the_same_changes() {
    let good: Vec<u64> = (0..1000).collect();
    let mut bad = good.clone();
    bad.splice(95..105, [5000, 5001]);
    bad.insert(600, 5002);
    let changed = |window| {
        let (ops, is_coarse) = edit_script(&good, &bad, window);
        let changes = ops.iter().filter(|op| op.tag() != DiffTag::Equal);
        let lengths: Vec<_> = changes
            .map(|op| (op.old_range().len(), op.new_range().len()))
            .collect();
        (lengths, is_coarse)
    };
    assert_eq!(changed(100), (vec![(10, 2), (0, 1)], false));
    assert_eq!(changed(100), changed(usize::MAX));
}

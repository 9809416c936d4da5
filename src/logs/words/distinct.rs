//! Keeps down the number of distinct keys, on which the memory of a comparison depends.
//!
//! A word that the other text lacks can pair with nothing, so all such words of one text may share
//! a key. That covers times and counters, which are most of the distinct words in a log. A table of
//! bits tells which they are. Where it errs, a word merely keeps its own key.

use rustc_hash::FxHashSet;

/// 64 MiB, in which the longest text sets one bit in 32.
const TABLE_BITS: u64 = 1 << 29;

/// The keys of the words that only one text has. Real keys are hashes, and are these by no chance
/// that matters.
const ONLY_IN_GOOD: u64 = 0;
const ONLY_IN_BAD: u64 = 1;

/// Merges keys if there may be too many, and says whether no more than `limit` distinct ones are
/// left.
pub fn reduce(good: &mut [u64], bad: &mut [u64], limit: usize) -> bool {
    if good.len() + bad.len() <= limit {
        return true;
    }
    merge_unshared(good, bad, ONLY_IN_GOOD);
    merge_unshared(bad, good, ONLY_IN_BAD);
    let mut seen = FxHashSet::default();
    for &key in good.iter().chain(&*bad) {
        seen.insert(key);
        if seen.len() > limit {
            return false;
        }
    }
    true
}

/// Replaces with `merged` each of `keys` that is certainly not among `others`.
fn merge_unshared(keys: &mut [u64], others: &[u64], merged: u64) {
    let byte_of = |key: u64| (key % TABLE_BITS / 8) as usize;
    let bit_of = |key: u64| 1u8 << (key % 8);
    let mut table = vec![0u8; (TABLE_BITS / 8) as usize];
    for &key in others {
        table[byte_of(key)] |= bit_of(key);
    }
    for key in keys {
        if table[byte_of(*key)] & bit_of(*key) == 0 {
            *key = merged;
        }
    }
}

#[test]
fn only_words_that_both_texts_have_count_towards_the_limit() {
    let mut good = [10, 11, 12, 13, 10];
    let mut bad = [20, 12, 21, 10, 22];
    assert!(reduce(&mut good, &mut bad, 4));
    assert_eq!(good, [10, 0, 12, 0, 10]);
    assert_eq!(bad, [1, 12, 1, 10, 1]);
    assert!(!reduce(&mut good, &mut bad, 3));
}

//! Keeps down the number of distinct keys, on which the memory of a comparison depends.
//!
//! A word that the other text lacks can pair with nothing, so all such words of one text may share a key. That covers
//! times and counters, which are most of the distinct words in a log. A table of bits tells which they are; where it
//! errs, a word merely keeps its own key.

use rustc_hash::FxHashSet;

/// 64 MiB, in which the longest text sets one bit in 32.
const TABLE_BITS: u64 = 1 << 29;

/// Returns whether no more than `limit` distinct keys are left. Keys are hashes, so none is 0 or 1 by chance.
pub fn reduce([good, bad]: [&mut [u64]; 2], limit: usize) -> bool {
    if good.len() + bad.len() <= limit {
        return true;
    }
    merge_unshared(good, bad, 0);
    merge_unshared(bad, good, 1);
    let mut seen = FxHashSet::default();
    good.iter()
        .chain(&*bad)
        .filter(|&&key| seen.insert(key))
        .nth(limit)
        .is_none()
}

fn merge_unshared(keys: &mut [u64], others: &[u64], merged: u64) {
    let position = |key: u64| ((key % TABLE_BITS / 8) as usize, 1u8 << (key % 8));
    let mut table = vec![0u8; (TABLE_BITS / 8) as usize];
    others
        .iter()
        .map(|&key| position(key))
        .for_each(|(byte, bit)| table[byte] |= bit);
    for key in keys {
        let (byte, bit) = position(*key);
        if table[byte] & bit == 0 {
            *key = merged;
        }
    }
}

#[test]
fn only_words_that_both_texts_have_count_towards_the_limit() {
    let (mut good, mut bad) = ([10, 11, 12, 13, 10], [20, 12, 21, 10, 22]);
    assert!(reduce([&mut good, &mut bad], 4));
    assert_eq!((good, bad), ([10, 0, 12, 0, 10], [1, 12, 1, 10, 1]));
    assert!(!reduce([&mut good, &mut bad], 3));
}

//! The word view: two texts compared word by word, and printed as `wdiff` prints them.
//!
//! A word is a run of characters without white space. Words are compared by a key in which pids and
//! addresses are masked, but printed as they stand, so a mask can only ever remove a difference.

mod compare;
mod distinct;
mod flags;
mod log;
mod mask;
mod print;
mod report;
mod split;
mod traces;

pub use compare::compare;
pub use flags::WordFlags;
pub use log::{Log, LogError};
pub use traces::logs_of;

/// Compares the two halves of `data`, and the first with itself.
#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let (good, bad) = data.split_at(data.len() / 2);
    let good = Log::read("good", good).expect("it is short");
    let bad = Log::read("bad", bad).expect("it is short");
    let flags = WordFlags::default();
    let with_itself = compare(&good, &good, &flags);
    assert!(!with_itself.differs());
    let comparison = compare(&good, &bad, &flags);
    comparison
        .write(&mut Vec::new(), &flags)
        .expect("a vector takes any write");
    assert_eq!(
        comparison.report().findings.is_empty(),
        !comparison.differs()
    );
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn piece() -> impl Strategy<Value = Vec<u8>> {
        let known: &[&[u8]] = &[
            b"\n",
            b" ",
            b"\r\n",
            b"\x1b[",
            b"\x1b]",
            b"31m",
            b"pid=",
            b"4711",
            b"0x7ffd12345678",
            b"\xff\xfe",
            b"\xc3",
        ];
        prop_oneof![
            prop::sample::select(known).prop_map(<[u8]>::to_vec),
            prop::collection::vec(any::<u8>(), 0..4)
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_bytes_can_be_compared(pieces in prop::collection::vec(piece(), 0..60)) {
            super::fuzz(&pieces.concat());
        }
    }
}

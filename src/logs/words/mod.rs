//! The word view: two texts compared word by word, and printed as `wdiff` prints them.
//!
//! A word is a run of characters without white space. Words are compared by a key in which pids and addresses are
//! masked, but printed as they stand, so a mask can only ever remove a difference.

mod flags;
mod log;
mod mask;
mod print;
mod traces;
mod variety;

pub use flags::Flags;
pub use log::{Log, LogError};
pub use traces::logs_of;

use crate::diff::{Finding, FindingKind, Location, Noise, Position, Report};
use mask::{Masks, Words};
use similar::{Algorithm, DiffTag};
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

/// Only long texts that have next to nothing in common get this far.
const DEADLINE: Duration = Duration::from_secs(8);
const MAX_FINDINGS: usize = 1000;

/// The words of each text, by index, that stand where the other has others or none.
struct Change {
    good: Range<usize>,
    bad: Range<usize>,
}

pub struct Comparison<'a> {
    good: Words<'a>,
    bad: Words<'a>,
    changes: Vec<Change>,
    set_aside: BTreeMap<Noise, u64>,
    is_coarse: bool,
}

pub fn compare<'a>(good: &'a Log, bad: &'a Log, flags: &Flags) -> Result<Comparison<'a>, LogError> {
    let masks = Masks::learn([good, bad], flags);
    let (mut good, mut bad) = rayon::join(|| masks.split(good), || masks.split(bad));
    if !variety::reduce([&mut good.keys, &mut bad.keys], log::MAX_DISTINCT_WORDS) {
        return Err(LogError::TooVaried {
            names: [&good, &bad].map(|words| words.log.name.clone()),
        });
    }
    let deadline = Instant::now() + DEADLINE;
    let ops = similar::capture_diff_slices_deadline(
        Algorithm::Myers,
        &good.keys,
        &bad.keys,
        Some(deadline),
    );
    let is_coarse = Instant::now() >= deadline;
    let (mut changes, mut set_aside) = (Vec::<Change>::new(), BTreeMap::new());
    let (mut at_good, mut at_bad) = (0, 0);
    for op in ops {
        let change = Change {
            good: at_good..at_good + op.old_range().len(),
            bad: at_bad..at_bad + op.new_range().len(),
        };
        (at_good, at_bad) = (change.good.end, change.bad.end);
        match changes.last_mut() {
            _ if op.tag() == DiffTag::Equal => {
                let unequal = change
                    .good
                    .zip(change.bad)
                    .filter(|&(a, b)| good.word(a) != bad.word(b));
                unequal
                    .filter_map(|(a, _)| good.masked[a])
                    .for_each(|rule| *set_aside.entry(rule).or_default() += 1);
            }
            Some(last) if last.good.end == change.good.start => {
                (last.good.end, last.bad.end) = (at_good, at_bad)
            }
            _ => changes.push(change),
        }
    }
    let changes = joined(changes, &good.keys, &bad.keys);
    Ok(Comparison {
        good,
        bad,
        changes,
        set_aside,
        is_coarse,
    })
}

/// Words that repeat let an insertion or a deletion stand in several places. Like `wdiff`, we put it next to another
/// change if it can get there: `[-x-] {+of the+} of`, and not `[-x-] of {+the of+}`.
fn joined(changes: Vec<Change>, good: &[u64], bad: &[u64]) -> Vec<Change> {
    // The keys and the words of a change that has words on one side only.
    let one_sided = |change: &Change| match (change.good.is_empty(), change.bad.is_empty()) {
        (true, _) => Some((bad, change.bad.clone())),
        (_, true) => Some((good, change.good.clone())),
        _ => None,
    };
    let mut joined = Vec::<Change>::new();
    for change in changes {
        let Some(last) = joined.last_mut() else {
            joined.push(change);
            continue;
        };
        let gap = change.good.start - last.good.end;
        if one_sided(&change)
            .is_some_and(|(keys, at)| keys[at.start - gap..at.start] == keys[at.end - gap..at.end])
        {
            (last.good.end, last.bad.end) = (change.good.end - gap, change.bad.end - gap);
        } else if one_sided(last)
            .is_some_and(|(keys, at)| keys[at.start..][..gap] == keys[at.end..][..gap])
        {
            *last = Change {
                good: last.good.start + gap..change.good.end,
                bad: last.bad.start + gap..change.bad.end,
            };
        } else {
            joined.push(change);
        }
    }
    joined
}

impl Comparison<'_> {
    pub fn differs(&self) -> bool {
        !self.changes.is_empty()
    }

    /// What the reader must know about the result.
    pub fn caveat(&self) -> Option<&'static str> {
        self.is_coarse.then_some(
            "the texts have so little in common that some equal words are shown as changed",
        )
    }

    /// The changes in order, as findings at lines of the good text.
    pub fn report(&self) -> Report {
        let mut caveats: Vec<String> = self.caveat().into_iter().map(String::from).collect();
        if self.changes.len() > MAX_FINDINGS {
            caveats.push(format!(
                "only the first {MAX_FINDINGS} of {} changes are listed",
                self.changes.len()
            ));
        }
        let (mut good_line, mut bad_line) = (self.good.line_counter(), self.bad.line_counter());
        let findings = self
            .changes
            .iter()
            .take(MAX_FINDINGS)
            .map(|change| Finding {
                kind: if change.good.is_empty() || change.bad.is_empty() {
                    FindingKind::Flow
                } else {
                    FindingKind::Value
                },
                location: Some(Location {
                    file: self.good.log.name.clone(),
                    line: good_line(change.good.start),
                    ..Location::default()
                }),
                bad_line: Some(bad_line(change.bad.start)),
                variable: None,
                good: self.good.stretch(change.good.clone()).to_owned(),
                bad: self.bad.stretch(change.bad.clone()).to_owned(),
                detail: None,
                stack: Vec::new(),
                task: String::new(),
                count: 1,
                roles: Vec::new(),
                follows: None,
                position: Position::default(),
            });
        let findings = findings.collect();
        Report {
            diverged: self.differs(),
            findings,
            set_aside: self.set_aside.clone(),
            caveats,
            ..Report::default()
        }
    }
}

/// Compares the two halves of `data`, and the first with itself.
#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let (good, bad) = data.split_at(data.len() / 2);
    let [good, bad] = [good, bad].map(|bytes| Log::read("log", bytes).expect("it is short"));
    let flags = Flags::default();
    assert!(
        !compare(&good, &good, &flags)
            .expect("it is short")
            .differs()
    );
    let (comparison, mut shown) = (
        compare(&good, &bad, &flags).expect("it is short"),
        Vec::new(),
    );
    comparison
        .write(&mut shown, &flags)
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

//! Tells whether a run went as the good ones did or as the bad ones did.
//!
//! The plainest sign that separates every good run from every bad one is used: the user's check, the exit status,
//! the output, the files written. Output needs no masks. It is cut into features, and only those count that all runs
//! of one side have and no run of the other, which leaves out whatever is new in each run.

use crate::trace::note::Ending;
use crate::why::run::runner::{Run, Status};
use crate::why::{Error, Pair, Side};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

type Features = FxHashSet<u64>;

/// Tries to tell the sides apart in one way.
type Sign = fn(&Pair<Vec<Run>>) -> Outlook;

pub enum Judge {
    Check,
    Status(Pair<BTreeSet<Status>>),
    Output(Marks),
    Files(Marks),
}

pub enum Outlook {
    Differs(Judge),
    /// Runs of one side go both ways. The judge knows the good side's usual way as good, and all else as bad.
    Flaky(Judge),
    Alike,
}

impl Judge {
    pub fn learn(runs: &Pair<Vec<Run>>) -> Outlook {
        let tries: [Sign; 4] = [by_check, by_status, by_output, by_files];
        tries
            .iter()
            .map(|learn| learn(runs))
            .find(|found| !matches!(found, Outlook::Alike))
            .unwrap_or(Outlook::Alike)
    }

    /// `None` if it went a third way.
    pub fn side_of(&self, run: &Run) -> Option<Side> {
        match self {
            Judge::Check => Some(if run.check == Some(Status::Exited(0)) {
                Side::Good
            } else {
                Side::Bad
            }),
            Judge::Status(known) => [Side::Good, Side::Bad]
                .into_iter()
                .find(|&side| known[side].contains(&run.status)),
            Judge::Output(marks) => marks.side_of(&output_features(run)),
            Judge::Files(marks) => marks.side_of(&file_features(run)),
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Judge::Check => "check",
            Judge::Status(_) => "exit status",
            Judge::Output(_) => "output",
            Judge::Files(_) => "files written",
        }
    }
}

/// Runs each side as often as it takes to learn a judge from them.
pub fn sample(
    runs_a_side: usize,
    mut run: impl FnMut(Side) -> Result<Run, Error>,
) -> Result<Pair<Vec<Run>>, Error> {
    let mut runs = Pair::<Vec<Run>>::default();
    for side in Side::turns(runs_a_side) {
        runs[side].push(run(side)?);
    }
    // Two bad runs in a row may print a time that no good run does, which would pass for a mark.
    if runs_a_side == 2 && matches!(by_status(&runs), Outlook::Alike) {
        runs.bad.push(run(Side::Bad)?);
    }
    Ok(runs)
}

fn by_check(runs: &Pair<Vec<Run>>) -> Outlook {
    let passes = |run: &Run| Judge::Check.side_of(run) == Some(Side::Good);
    let seen = Pair::of(|side| runs[side].iter().map(passes).collect::<BTreeSet<_>>());
    match (
        seen.good.len() + seen.bad.len() > 2,
        seen.good.contains(&true) && seen.bad.contains(&false),
    ) {
        (true, _) => Outlook::Flaky(Judge::Check),
        (false, true) => Outlook::Differs(Judge::Check),
        (false, false) => Outlook::Alike,
    }
}

fn by_status(runs: &Pair<Vec<Run>>) -> Outlook {
    let seen = Pair::of(|side| {
        runs[side]
            .iter()
            .map(|run| run.status)
            .collect::<BTreeSet<_>>()
    });
    if seen.good.is_disjoint(&seen.bad) {
        return Outlook::Differs(Judge::Status(seen));
    }
    let (good, bad): (BTreeSet<_>, _) = seen
        .good
        .union(&seen.bad)
        .partition(|&status| seen.good.first() == Some(status));
    if bad.is_empty() {
        Outlook::Alike
    } else {
        Outlook::Flaky(Judge::Status(Pair { good, bad }))
    }
}

fn by_output(runs: &Pair<Vec<Run>>) -> Outlook {
    let features = Pair::of(|side| runs[side].iter().map(output_features).collect::<Vec<_>>());
    if let Some(marks) = Marks::learn(&features) {
        return Outlook::Differs(Judge::Output(marks));
    }
    // Output that varies is mostly a time or a pid. But then no two runs would be the same.
    let usual = &features.good[0];
    let odd: Vec<Features> = features
        .bad
        .iter()
        .filter(|&run| run != usual)
        .cloned()
        .collect();
    // A clock that ticks during the last run changes only digits.
    let letters = |run: &Run| {
        run.output
            .concat()
            .into_iter()
            .filter(|byte| !byte.is_ascii_digit())
            .collect::<Vec<_>>()
    };
    let is_flaky = runs
        .bad
        .iter()
        .any(|run| letters(run) != letters(&runs.good[0]))
        && features.good.iter().all(|run| run == usual)
        && (1..features.bad.len()).contains(&odd.len());
    let marks = Marks::learn(&Pair {
        good: vec![usual.clone()],
        bad: odd,
    })
    .filter(|_| is_flaky);
    marks.map_or(Outlook::Alike, |marks| Outlook::Flaky(Judge::Output(marks)))
}

fn by_files(runs: &Pair<Vec<Run>>) -> Outlook {
    let marks = Marks::learn(&Pair::of(|side| {
        runs[side].iter().map(file_features).collect()
    }));
    marks.map_or(Outlook::Alike, |marks| {
        Outlook::Differs(Judge::Files(marks))
    })
}

/// The features that all runs of a side have, and no run of the other.
pub struct Marks(Pair<Features>);

impl Marks {
    fn learn(runs: &Pair<Vec<Features>>) -> Option<Marks> {
        let only = Pair::of(|side| {
            let is_mark = |feature: &u64| {
                runs[side].iter().all(|run| run.contains(feature))
                    && !runs[side.other()].iter().any(|run| run.contains(feature))
            };
            runs[side]
                .first()
                .into_iter()
                .flatten()
                .copied()
                .filter(is_mark)
                .collect::<Features>()
        });
        (!only.good.is_empty() || !only.bad.is_empty()).then_some(Marks(only))
    }

    /// Two thirds of the marks decide, so that a variable which is merely echoed does not become part of the cause.
    fn side_of(&self, run: &Features) -> Option<Side> {
        let Pair { good, bad } = &self.0;
        let (as_bad, all) = (
            bad.intersection(run).count() + good.difference(run).count(),
            good.len() + bad.len(),
        );
        match 3 * as_bad {
            share if share > 2 * all => Some(Side::Bad),
            share if share < all => Some(Side::Good),
            _ => None,
        }
    }
}

/// Each word, and each word with the space and the word before it, so that order and layout count. How the target
/// itself ended is here too, as a pipeline hides that from the exit status.
fn output_features(run: &Run) -> Features {
    let mut counter = Counter::default();
    for (stream, text) in run.output.iter().enumerate() {
        let mut previous: &[u8] = &[];
        for piece in text.split_inclusive(u8::is_ascii_whitespace) {
            counter.add((stream, piece.trim_ascii_end()));
            counter.add((stream, previous, piece));
            previous = piece;
        }
    }
    let failures = run
        .survey
        .programs
        .iter()
        .filter(|program| !program.is_wrapper && program.ending != Some(Ending::Exited(0)));
    failures.for_each(|program| counter.add(format!("{:?}", program.ending)));
    counter.features
}

/// A file goes by its position, since its name may be new in each run.
fn file_features(run: &Run) -> Features {
    let mut counter = Counter::default();
    for (position, &(mode, hash)) in run.written.iter().flatten().enumerate() {
        counter.add(("mode", position, mode));
        counter.add(("contents", position, hash));
    }
    counter.features
}

/// Makes a new feature of each repeat of a thing.
#[derive(Default)]
struct Counter {
    seen: FxHashMap<u64, u64>,
    features: Features,
}

impl Counter {
    fn add(&mut self, thing: impl Hash) {
        let key = BuildHasherDefault::<DefaultHasher>::new().hash_one(thing);
        let count = self.seen.entry(key).or_default();
        *count += 1;
        self.features.insert(key.wrapping_add(*count));
    }
}

//! The two runs side by side, for views that show more than the findings.

use super::Options;
use super::align::{BAD, GOOD, Keyed, Walker, pair_tasks};
use super::comparer::Comparer;
use super::ledger::{Ledger, hidden};
use super::noise::Runs;
use super::noise::calibration::Unstable;
use super::observe::values::{Status, Tracker};
use super::report::model::{Noise, RowPosition};
use crate::base::escaped;
use crate::trace::{Probe, Trace};
use std::ops::ControlFlow;

pub(super) type Watcher<'a> = &'a mut dyn FnMut(&AlignedRow) -> ControlFlow<()>;

/// An event of each run, or of one if it has no counterpart.
pub struct AlignedRow<'a> {
    pub position: RowPosition,
    pub good: Option<RowEvent<'a>>,
    pub bad: Option<RowEvent<'a>>,
    /// The counterpart may lie in a gap.
    pub unknown: bool,
    walkers: [Option<&'a Walker<'a>>; 2],
    runs: &'a Runs<'a>,
    tracker: &'a Tracker<'a>,
    ledger: &'a Ledger<'a>,
}

#[derive(Clone, Copy)]
pub struct RowEvent<'a> {
    pub probe: &'a Probe,
    pub depth: usize,
}

pub struct ComparedVariable {
    pub name: String,
    pub good: Option<String>,
    pub bad: Option<String>,
    pub verdict: ValueVerdict,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueVerdict {
    /// Also for a variable that only one run has.
    Same,
    Differs,
    Noise(Noise),
}

/// Shows every row of each pair of tasks in turn, and returns their labels. A break skips the rest of the pair.
pub fn walk(
    good: &Trace,
    bad: &Trace,
    options: &Options,
    visit: &mut dyn FnMut(&AlignedRow) -> ControlFlow<()>,
) -> Vec<String> {
    let keyed = Keyed::new([good, bad]);
    let pairs = pair_tasks(&keyed);
    Comparer::run(
        &keyed,
        &pairs,
        options,
        Some(&Unstable::default()),
        Some(visit),
    );
    pairs.into_iter().map(|pair| pair.label).collect()
}

impl<'a> AlignedRow<'a> {
    pub(super) fn new(
        walkers: [Option<&'a Walker<'a>>; 2],
        unknown: bool,
        runs: &'a Runs<'a>,
        tracker: &'a Tracker<'a>,
        ledger: &'a Ledger<'a>,
    ) -> AlignedRow<'a> {
        let [good, bad] = walkers.map(|walker| {
            walker?.event().map(|event| RowEvent {
                probe: event.spot.probe,
                depth: event.depth,
            })
        });
        AlignedRow {
            position: ledger.position,
            good,
            bad,
            unknown,
            walkers,
            runs,
            tracker,
            ledger,
        }
    }

    /// Decodes them, so it is dear.
    pub fn variables(&self) -> Vec<ComparedVariable> {
        let [good, mut bad] = [GOOD, BAD].map(|side| self.values(side));
        let mut all = Vec::new();
        for (name, good) in good {
            let partner = bad
                .iter()
                .position(|(other, _)| *other == name)
                .map(|at| bad.remove(at).1);
            all.push(self.compared(name, [Some(good), partner]));
        }
        all.extend(
            bad.into_iter()
                .map(|(name, bad)| self.compared(name, [None, Some(bad)])),
        );
        all
    }

    fn values(&self, side: usize) -> Vec<(&'a str, String)> {
        let Some((walker, step)) = self.walkers[side].zip([self.good, self.bad][side]) else {
            return Vec::new();
        };
        let hit = walker.hit();
        step.probe
            .variables
            .iter()
            .map(|it| (&*it.name, it.value(self.runs.types[side], &hit).to_string()))
            .collect()
    }

    fn compared(&self, name: &str, values: [Option<String>; 2]) -> ComparedVariable {
        let is_prologue = || {
            self.walkers[GOOD]
                .and_then(Walker::event)
                .is_some_and(|event| event.spot.site.entry)
        };
        let verdict = match (&values, self.tracker.status(name)) {
            ([None, _] | [_, None], _) => ValueVerdict::Same,
            ([good, bad], _) if good == bad => ValueVerdict::Same,
            (_, Some(Status::Found(_))) => ValueVerdict::Differs,
            (_, Some(Status::Noise(noise))) => ValueVerdict::Noise(noise),
            (_, None) => ValueVerdict::Noise(if is_prologue() {
                Noise::Unset
            } else {
                Noise::Pointer
            }),
        };
        let shown: Vec<String> = values.iter().flatten().cloned().collect();
        let [good, bad] = if self.ledger.is_secret(Some(name), &shown) {
            values.map(|it| it.map(hidden))
        } else {
            values
        };
        // Two secrets that differ must not look the same.
        let bad = if verdict == ValueVerdict::Differs && good == bad {
            Some("<hidden,another>".to_owned())
        } else {
            bad
        };
        ComparedVariable {
            name: escaped(name),
            good,
            bad,
            verdict,
        }
    }
}

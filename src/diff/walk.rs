//! The two runs side by side, for views that show more than the findings.

use super::Options;
use super::align::{BAD, GOOD, Keyed, Walker, pair_tasks};
use super::comparer::Comparer;
use super::ledger::{Ledger, hidden};
use super::noise::Runs;
use super::noise::calibration::Unstable;
use super::observe::values::{Status, Tracker};
use super::report::model::{Noise, Position};
use crate::base::escaped;
use crate::trace::{Probe, Trace};
use std::ops::ControlFlow;

pub(super) type Watcher<'a> = &'a mut dyn FnMut(&Row) -> ControlFlow<()>;

/// An event of each run, or of one if it has no counterpart.
pub struct Row<'a> {
    pub position: Position,
    pub good: Option<Step<'a>>,
    pub bad: Option<Step<'a>>,
    /// The counterpart may lie in a gap.
    pub unknown: bool,
    walkers: [Option<&'a Walker<'a>>; 2],
    runs: &'a Runs<'a>,
    tracker: &'a Tracker<'a>,
    ledger: &'a Ledger<'a>,
}

#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub probe: &'a Probe,
    pub depth: usize,
}

pub struct Compared {
    pub name: String,
    pub good: Option<String>,
    pub bad: Option<String>,
    pub verdict: Verdict,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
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
    visit: &mut dyn FnMut(&Row) -> ControlFlow<()>,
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

impl<'a> Row<'a> {
    pub(super) fn new(
        walkers: [Option<&'a Walker<'a>>; 2],
        unknown: bool,
        runs: &'a Runs<'a>,
        tracker: &'a Tracker<'a>,
        ledger: &'a Ledger<'a>,
    ) -> Row<'a> {
        let [good, bad] = walkers.map(|walker| {
            walker?.event().map(|event| Step {
                probe: event.spot.probe,
                depth: event.depth,
            })
        });
        Row {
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
    pub fn variables(&self) -> Vec<Compared> {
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

    fn compared(&self, name: &str, values: [Option<String>; 2]) -> Compared {
        let is_prologue = || {
            self.walkers[GOOD]
                .and_then(Walker::event)
                .is_some_and(|event| event.spot.site.entry)
        };
        let verdict = match (&values, self.tracker.status(name)) {
            ([None, _] | [_, None], _) => Verdict::Same,
            ([good, bad], _) if good == bad => Verdict::Same,
            (_, Some(Status::Found(_))) => Verdict::Differs,
            (_, Some(Status::Noise(noise))) => Verdict::Noise(noise),
            (_, None) => Verdict::Noise(if is_prologue() {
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
        let bad = if verdict == Verdict::Differs && good == bad {
            Some("<hidden,another>".to_owned())
        } else {
            bad
        };
        Compared {
            name: escaped(name),
            good,
            bad,
            verdict,
        }
    }
}

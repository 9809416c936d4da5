//! The two runs side by side, for views that show more than the findings.

use super::align::TaskWalker;
use super::ledger::Ledger;
use super::noise::facts::RunFacts;
use super::observe::values::{Classification, ValueTracker};
use super::parts::{ShownPart, shown_parts};
use super::report::model::{Noise, RowPosition};
use super::report::secrets::{HIDDEN, hidden};
use crate::base::{Pair, Side, escaped};
use crate::trace::{EventPosition, FiredProbe, Probe};
use std::ops::ControlFlow;

const ANOTHER_SECRET: &str = "<hidden,another>";

pub(super) type RowVisitor<'a> = &'a mut dyn FnMut(&AlignedRow) -> ControlFlow<()>;

/// An event of each run, or of one if it has no counterpart.
pub struct AlignedRow<'a> {
    pub position: RowPosition,
    pub good: Option<RowEvent<'a>>,
    pub bad: Option<RowEvent<'a>>,
    /// The counterpart may lie in a gap.
    pub unknown: bool,
    walkers: Pair<Option<&'a TaskWalker<'a>>>,
    facts: &'a RunFacts<'a>,
    tracker: &'a ValueTracker<'a>,
    ledger: &'a Ledger<'a>,
}

#[derive(Clone, Copy)]
pub struct RowEvent<'a> {
    pub probe: &'a Probe,
    pub depth: usize,
    pub position: EventPosition,
}

/// All its text is escaped for a terminal, and secrets are hidden.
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

impl<'a> AlignedRow<'a> {
    pub(super) fn new(
        walkers: Pair<Option<&'a TaskWalker<'a>>>,
        unknown: bool,
        facts: &'a RunFacts<'a>,
        tracker: &'a ValueTracker<'a>,
        ledger: &'a Ledger<'a>,
    ) -> AlignedRow<'a> {
        let events = walkers.map(|walker| {
            let event = walker?.event()?;
            Some(RowEvent {
                probe: event.probe,
                depth: event.depth,
                position: walker?.position()?,
            })
        });
        AlignedRow {
            position: ledger.position(),
            good: events.good,
            bad: events.bad,
            unknown,
            walkers,
            facts,
            tracker,
            ledger,
        }
    }

    /// The variables of both events, paired by name. This decodes them all, which is expensive.
    pub fn variables(&self) -> Vec<ComparedVariable> {
        let mut bad_values = self.values(Side::Bad);
        let mut all = Vec::new();
        for (name, good) in self.values(Side::Good) {
            let partner = bad_values.iter().position(|(other, _)| *other == name);
            let bad = partner.map(|index| bad_values.remove(index).1);
            all.push(self.compared(name, Pair::new(Some(good), bad)));
        }
        for (name, bad) in bad_values {
            all.push(self.compared(name, Pair::new(None, Some(bad))));
        }
        all
    }

    pub fn fired(&self, side: Side) -> Option<FiredProbe<'a>> {
        self.walkers[side]?.fired()
    }

    /// The members and items of a variable that differ, apart from those that are noise.
    pub fn differing_parts(&self, name: &str) -> Option<Vec<ShownPart>> {
        let values = Pair::of(|side| {
            let fired = self.fired(side)?;
            let variable = fired
                .probe
                .variables_and_globals()
                .find(|it| it.name == name)?;
            Some(variable.value(self.facts.types[side], &fired.hit))
        });
        let mut parts = shown_parts(name, values.transpose()?.each_ref());
        parts.retain(|part| !self.tracker.is_noise(name, &part.path));
        for part in &mut parts {
            if self.ledger.is_secret(Some(&part.path), part.values.iter()) {
                part.values = Pair::new(HIDDEN, ANOTHER_SECRET).map(String::from);
            }
        }
        Some(parts)
    }

    /// Hides a value of this variable if it is a secret.
    pub fn concealed(&self, name: &str, value: String) -> String {
        match self.ledger.is_secret(Some(name), [&value].into_iter()) {
            true => hidden(value),
            false => value,
        }
    }

    /// The name and the value of each variable.
    fn values(&self, side: Side) -> Vec<(&'a str, String)> {
        let mut values = Vec::new();
        if let Some(walker) = self.walkers[side]
            && let Some(event) = walker.event()
        {
            let hit = walker.hit();
            for variable in event.probe.variables_and_globals() {
                let value = variable.value(self.facts.types[side], &hit);
                values.push((&*variable.name, value.to_string()));
            }
        }
        values
    }

    fn verdict(&self, name: &str, values: &Pair<Option<String>>) -> ValueVerdict {
        if values.any(Option::is_none) || values.good == values.bad {
            return ValueVerdict::Same;
        }
        let good_event = self.walkers.good.and_then(TaskWalker::event);
        let is_prologue = good_event.is_some_and(|event| event.probe.site.entry);
        match self.tracker.classification(name) {
            Some(Classification::Finding(_)) => ValueVerdict::Differs,
            Some(Classification::Noise(noise)) => ValueVerdict::Noise(noise),
            // The tracker passes over memory before a prologue, and over addresses.
            None if is_prologue => ValueVerdict::Noise(Noise::Unset),
            None => ValueVerdict::Noise(Noise::Pointer),
        }
    }

    fn compared(&self, name: &str, mut values: Pair<Option<String>>) -> ComparedVariable {
        let verdict = self.verdict(name, &values);
        if self.ledger.is_secret(Some(name), values.iter().flatten()) {
            values = values.map(|value| value.map(hidden));
        }
        // Two secrets that differ must not look the same.
        if verdict == ValueVerdict::Differs && values.good == values.bad {
            values.bad = Some(ANOTHER_SECRET.to_owned());
        }
        ComparedVariable {
            name: escaped(name),
            good: values.good,
            bad: values.bad,
            verdict,
        }
    }
}

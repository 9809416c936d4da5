//! What further runs teach: whatever differs between two good runs, or between two bad ones, explains nothing.
//!
//! Instability is learnt for a variable at a statement. It extends to the variable's whole function only for large
//! values, and never to a kind of value that the like runs did not show: a result that varies may still be -1 or null
//! in the bad run alone.

use crate::diff::ledger::Entry;
use crate::diff::observe::values::number;
use crate::diff::report::model::FindingKind;
use crate::vars::Data;
use rustc_hash::{FxHashMap, FxHashSet};

/// A set of kinds of value.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Kinds(u8);

impl Kinds {
    pub const MINUS_ONE: Kinds = Kinds(1);
    const NULL: Kinds = Kinds(2);
    const SMALL: Kinds = Kinds(4);
    pub const OTHER: Kinds = Kinds(8);

    pub fn of(values: [&Data; 2]) -> Kinds {
        let [good, bad] = values.map(|data| match (data, number(data)) {
            (Data::Pointer { addr: 0, .. } | Data::Function { addr: 0, .. }, _) => Kinds::NULL,
            (_, Some(-1)) => Kinds::MINUS_ONE,
            (_, Some(0..=3)) => Kinds::SMALL,
            _ => Kinds::OTHER,
        });
        good.with(bad)
    }

    pub fn with(self, other: Kinds) -> Kinds {
        Kinds(self.0 | other.0)
    }

    fn covers(self, other: Kinds) -> bool {
        self.with(other) == self
    }
}

/// What a finding is about, in terms that hold across comparisons.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Subject {
    pub kind: FindingKind,
    pub function: String,
    pub line: u32,
    /// The variable without its indexes, or the request.
    pub name: String,
}

#[derive(Default)]
pub struct Unstable {
    subjects: FxHashMap<Subject, Kinds>,
    /// The source files in which anything was.
    pub files: FxHashSet<String>,
}

impl Unstable {
    pub fn learn(
        &mut self,
        Entry {
            finding,
            subject,
            kinds,
            ..
        }: Entry,
    ) {
        self.files
            .extend(finding.location.map(|location| location.file));
        for subject in [subject.anywhere(), subject] {
            let known = self.subjects.entry(subject).or_default();
            *known = known.with(kinds);
        }
    }

    pub fn covers(&self, subject: &Subject, kinds: Kinds) -> bool {
        if self.subjects.is_empty() {
            return false;
        }
        // A number that varies may well be small now and then.
        let here = self
            .subjects
            .get(subject)
            .is_some_and(|known| known.with(Kinds::SMALL).with(Kinds::OTHER).covers(kinds));
        let extends = subject.kind != FindingKind::Flow && kinds == Kinds::OTHER;
        here || extends
            && self
                .subjects
                .get(&subject.anywhere())
                .is_some_and(|known| known.covers(kinds))
    }
}

impl Subject {
    fn anywhere(&self) -> Subject {
        let function = if self.kind == FindingKind::Input {
            String::new()
        } else {
            self.function.clone()
        };
        Subject {
            function,
            line: 0,
            ..self.clone()
        }
    }
}

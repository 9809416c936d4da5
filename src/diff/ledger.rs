//! Collects findings as they are made, one for each subject, and counts what is set aside.

use super::Options;
use super::align::Spot;
use super::context::Circumstances;
use super::noise::calibration::{Kinds, Subject, Unstable};
use super::noise::hindsight;
use super::noise::hindsight::{Races, Sharing};
use super::observe::values::names_secret;
use super::report::model::{Certainty, Finding, FindingKind, Noise, RowPosition, SetAside};
use super::report::secrets::HIDDEN;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;

/// Runs with more distinct differences than this have nothing in common, and the first ones are those that matter.
const MAX_ENTRIES: usize = 50_000;
const MAX_EXAMPLES: usize = 2_000;

/// An index into `Ledger::entries`. An entry only ever follows from lower ones.
pub type EntryId = usize;

/// Why a difference is taken to follow from an earlier one.
#[derive(Clone, Copy)]
pub struct Reason {
    pub from: EntryId,
    pub certainty: Certainty,
    pub why: &'static str,
}

pub struct Entry {
    pub finding: Finding,
    pub subject: Subject,
    /// Of all the values that it had.
    pub kinds: Kinds,
    /// The sum of both runs' clocks, to order the findings of different tasks.
    pub nanos: u64,
    /// Strongest first.
    pub reasons: Vec<Reason>,
    /// The difference in context that it reveals.
    pub reveals: Option<usize>,
    /// The noise that it looks like, though no rule had the evidence to say so.
    pub doubt: Option<Noise>,
    /// It leads one run to code that the other never reaches, or the runs never meet again.
    pub lasting: bool,
    pub on_edited_line: bool,
    /// The runs part somewhere under its statement, not surely at it.
    pub is_indirect: bool,
    pub sharing: Sharing,
}

/// A difference, as it is first seen.
pub struct Sighting<'a> {
    pub kind: FindingKind,
    /// The statement to blame, then its callers.
    pub stack: &'a [&'a Spot<'a>],
    pub bad_line: Option<u32>,
    pub variable: Option<String>,
    /// What tells it from other differences at the statement.
    pub name: String,
    pub kinds: Kinds,
    pub reveals: Option<usize>,
}

pub struct Ledger<'o> {
    pub options: &'o Options,
    /// `None` while like runs are compared to learn it.
    unstable: Option<&'o Unstable>,
    pub circumstances: Circumstances,
    pub entries: Vec<Entry>,
    by_subject: FxHashMap<(Subject, Option<usize>), EntryId>,
    pub is_full: bool,
    pub set_aside: BTreeMap<Noise, u64>,
    pub examples: Vec<SetAside>,
    exemplified: FxHashSet<(Noise, u32, Option<String>)>,
    /// The number of the row after that at which a difference was last at work, and its entry.
    pub latest: (u64, EntryId),
    /// Where the comparison is.
    pub position: RowPosition,
    pub task: String,
    /// The process has more than one thread.
    pub has_threads: bool,
    pub races: Races,
}

/// What became of a sighting.
#[derive(Clone, Copy)]
pub enum Filed {
    /// Its entry has yet to be given its values and its reasons.
    New(EntryId),
    Again(EntryId),
    Unstable,
    Dropped,
}

impl Filed {
    pub fn id(self) -> Option<EntryId> {
        if let Filed::New(id) | Filed::Again(id) = self {
            Some(id)
        } else {
            None
        }
    }
}

impl<'o> Ledger<'o> {
    pub fn new(
        options: &'o Options,
        unstable: Option<&'o Unstable>,
        circumstances: Circumstances,
    ) -> Ledger<'o> {
        Ledger {
            options,
            unstable,
            circumstances,
            entries: Vec::new(),
            by_subject: FxHashMap::default(),
            is_full: false,
            set_aside: BTreeMap::new(),
            examples: Vec::new(),
            exemplified: FxHashSet::default(),
            latest: (0, 0),
            position: RowPosition::default(),
            task: String::new(),
            has_threads: false,
            races: Races::default(),
        }
    }

    pub fn is_calibrating(&self) -> bool {
        self.unstable.is_none()
    }

    pub fn is_unstable(&self, sighting: &Sighting) -> bool {
        let Some(unstable) = self
            .unstable
            .filter(|_| sighting.reveals.is_none() || sighting.kind == FindingKind::Input)
        else {
            return false;
        };
        let subject = sighting.subject();
        unstable.covers(&subject, sighting.kinds)
            || sighting
                .bad_line
                .is_some_and(|line| unstable.covers(&Subject { line, ..subject }, sighting.kinds))
    }

    pub fn file(&mut self, sighting: Sighting, nanos: u64) -> Filed {
        if self.is_unstable(&sighting) {
            return Filed::Unstable;
        }
        let key = (sighting.subject(), sighting.reveals);
        if let Some(&id) = self.by_subject.get(&key) {
            self.entries[id].kinds = self.entries[id].kinds.with(sighting.kinds);
            self.entries[id].finding.count += 1;
            self.touch(id);
            return Filed::Again(id);
        }
        let id = self.entries.len();
        if id == MAX_ENTRIES {
            self.is_full = true;
            return Filed::Dropped;
        }
        if let Some(index) = sighting.reveals {
            self.circumstances.entries[index].read = true;
        }
        // Within a task, the order of filing is the order of events, whatever the two clocks say.
        let last = self
            .entries
            .last()
            .filter(|last| last.finding.position.pair == self.position.pair);
        let nanos = last.map_or(nanos, |last| nanos.max(last.nanos));
        let (kinds, reveals) = (sighting.kinds, sighting.reveals);
        let on_edited_line = sighting.stack.first().is_some_and(|spot| spot.edited);
        let (finding, subject, reasons) = (
            sighting.into_finding(self.position, &self.task),
            key.0.clone(),
            Vec::new(),
        );
        self.entries.push(Entry {
            finding,
            subject,
            kinds,
            nanos,
            reasons,
            reveals,
            doubt: None,
            lasting: false,
            on_edited_line,
            is_indirect: false,
            sharing: Sharing::default(),
        });
        self.by_subject.insert(key, id);
        self.touch(id);
        Filed::New(id)
    }

    /// Notes that a difference is at work here, so that what differs next may follow from it.
    pub fn touch(&mut self, id: EntryId) {
        self.latest = (self.position.row + 1, id);
    }

    /// Completes a new entry.
    pub fn describe(
        &mut self,
        id: EntryId,
        values: [String; 2],
        detail: Option<String>,
        mut reasons: Vec<Reason>,
    ) {
        let is_secret = self.is_secret(self.entries[id].finding.variable.as_deref(), &values);
        let entry = &mut self.entries[id];
        [entry.finding.good, entry.finding.bad] = if is_secret {
            values.map(hidden)
        } else {
            values
        };
        entry.finding.detail = detail.filter(|_| !is_secret);
        reasons.retain(|reason| reason.from < id);
        reasons.sort_by_key(|reason| std::cmp::Reverse(reason.certainty));
        entry.reasons = reasons;
    }

    pub fn is_secret(&self, variable: Option<&str>, values: &[String]) -> bool {
        let holds_secret = |value: &String| {
            self.circumstances.secrets.are_in(value) || value.contains('=') && names_secret(value)
        };
        !self.options.show_secrets
            && variable.is_some_and(|name| names_secret(name) || values.iter().any(holds_secret))
    }

    /// Once all tasks have been read.
    pub fn review(&mut self, are_twins: bool) {
        let twins = self.unstable.filter(|_| are_twins);
        for (Entry { finding, .. }, rule) in
            hindsight::remove_noise(&mut self.entries, &self.races, twins)
        {
            self.count(rule, finding.count);
            let Finding {
                location,
                variable,
                good,
                bad,
                ..
            } = finding;
            self.examples
                .extend(self.options.show_noise.then_some(SetAside {
                    rule,
                    location,
                    variable,
                    good,
                    bad,
                }));
        }
    }

    pub fn count(&mut self, rule: Noise, count: u64) {
        if count > 0 {
            *self.set_aside.entry(rule).or_default() += count;
        }
    }

    pub fn put_aside(
        &mut self,
        rule: Noise,
        at: Option<&Spot>,
        variable: Option<&str>,
        values: impl FnOnce() -> [String; 2],
    ) {
        self.count(rule, 1);
        self.exemplify(rule, at, variable, values);
    }

    pub fn exemplify(
        &mut self,
        rule: Noise,
        at: Option<&Spot>,
        variable: Option<&str>,
        values: impl FnOnce() -> [String; 2],
    ) {
        if !self.options.show_noise || self.examples.len() == MAX_EXAMPLES {
            return;
        }
        let array = variable
            .and_then(|name| name.split('[').next())
            .map(str::to_owned);
        let variable = variable.map(str::to_owned);
        if self
            .exemplified
            .insert((rule, at.map_or(u32::MAX, |spot| spot.key), array))
        {
            let values = values();
            let [good, bad] = if self.is_secret(variable.as_deref(), &values) {
                values.map(hidden)
            } else {
                values
            };
            self.examples.push(SetAside {
                rule,
                location: at.map(Spot::location),
                variable,
                good,
                bad,
            });
        }
    }
}

/// That a secret is missing is no secret, and may be the cause.
pub fn hidden(value: String) -> String {
    if ["0x0", "NULL", "\"\""].contains(&&*value) {
        value
    } else {
        HIDDEN.into()
    }
}

impl Sighting<'_> {
    fn subject(&self) -> Subject {
        let (function, line) = self
            .stack
            .first()
            .map_or(("", 0), |spot| (&spot.probe.function, spot.probe.line));
        Subject {
            kind: self.kind,
            function: function.to_owned(),
            line,
            name: self.name.clone(),
        }
    }

    fn into_finding(self, position: RowPosition, task: &str) -> Finding {
        let location = self.stack.first().map(|spot| spot.location());
        Finding {
            kind: self.kind,
            bad_line: self.bad_line.filter(|&line| {
                location
                    .as_ref()
                    .is_some_and(|location| location.line != line)
            }),
            location,
            variable: self.variable,
            good: String::new(),
            bad: String::new(),
            detail: None,
            stack: self
                .stack
                .iter()
                .flat_map(|spot| spot.functions())
                .map(crate::base::escaped)
                .collect(),
            task: task.to_owned(),
            count: 1,
            roles: Vec::new(),
            follows: None,
            position,
        }
    }
}

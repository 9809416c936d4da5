//! A finding while the runs are still being compared, with what ranking will need to know of it.

use super::align::KeyedProbe;
use super::parts::number;
use super::report::model::{Certainty, Finding, FindingKind, Noise, RowPosition};
use crate::base::{Pair, escaped};
use crate::trace::EventPosition;
use crate::vars::Data;

/// An index among the findings of a comparison. A finding only ever follows from lower ones.
pub type FindingId = usize;

pub struct DraftFinding {
    /// What the report will show, but for its roles and its link.
    pub finding: Finding,
    pub key: FindingKey,
    /// Of all the values that it had.
    pub kinds: ValueKinds,
    /// The sum of both runs' clocks, to order the findings of different tasks.
    pub nanos: u64,
    /// Strongest first.
    pub reasons: Vec<LinkReason>,
    /// The index of the difference in context that it reveals.
    pub reveals: Option<usize>,
    /// The noise that it looks like, though no rule had the evidence to say so.
    pub doubt: Option<Noise>,
    /// It leads one run to code that the other never reaches, or the runs never rejoin.
    pub lasting: bool,
    pub on_edited_line: bool,
    /// The runs diverge somewhere under its statement, and not surely at it.
    pub is_indirect: bool,
    pub sharing: Sharing,
    /// The noise that later events have shown it to be.
    pub later_noise: Option<Noise>,
}

/// Why a finding is taken to follow from an earlier one.
#[derive(Clone, Copy)]
pub struct LinkReason {
    pub from: FindingId,
    pub certainty: Certainty,
    /// Completes "follows from #1: …".
    pub why: &'static str,
}

impl LinkReason {
    pub fn observed(from: FindingId, why: &'static str) -> LinkReason {
        LinkReason {
            from,
            certainty: Certainty::Observed,
            why,
        }
    }

    pub fn inferred(from: FindingId, why: &'static str) -> LinkReason {
        LinkReason {
            from,
            certainty: Certainty::Inferred,
            why,
        }
    }
}

/// What a finding is about, in terms that hold across comparisons.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct FindingKey {
    pub kind: FindingKind,
    pub function: String,
    pub line: u32,
    /// The variable without its indexes, or the input's question.
    pub name: String,
}

/// A set of kinds of value. Those that often mean failure are told apart from the rest.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct ValueKinds(u8);

impl ValueKinds {
    pub const MINUS_ONE: ValueKinds = ValueKinds(1);
    const NULL: ValueKinds = ValueKinds(2);
    /// From 0 to 3.
    pub const SMALL: ValueKinds = ValueKinds(4);
    pub const OTHER: ValueKinds = ValueKinds(8);

    pub fn of(values: Pair<&Data>) -> ValueKinds {
        let kinds = values.map(|data| match (data, number(data)) {
            (Data::Pointer { addr: 0, .. } | Data::Function { addr: 0, .. }, _) => ValueKinds::NULL,
            (_, Some(-1)) => ValueKinds::MINUS_ONE,
            (_, Some(0..=3)) => ValueKinds::SMALL,
            _ => ValueKinds::OTHER,
        });
        kinds.good.with(kinds.bad)
    }

    pub fn with(self, other: ValueKinds) -> ValueKinds {
        ValueKinds(self.0 | other.0)
    }

    pub fn covers(self, other: ValueKinds) -> bool {
        self.with(other) == self
    }
}

/// Memory that several threads can reach.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct MemoryCell {
    pub pid: i32,
    /// Of the whole object, in the good run.
    pub addr: u64,
    /// The path of the part within that object.
    pub part: String,
}

/// What a finding's value has to do with other threads.
#[derive(Default)]
pub struct Sharing {
    pub cell: Option<MemoryCell>,
    /// It is part of a struct or array, and the statement to blame does not name it.
    pub changed_unnamed: bool,
    /// How often the runs came to agree on it again.
    pub reconverged: u64,
}

/// One occurrence of a difference. Those with the same key make one finding.
pub struct Occurrence<'a> {
    pub kind: FindingKind,
    /// The statement to blame, and then its callers.
    pub stack: &'a [&'a KeyedProbe<'a>],
    pub bad_line: Option<u32>,
    /// The events of that statement.
    pub events: Pair<Option<EventPosition>>,
    pub variable: Option<String>,
    /// What tells it from other differences at the statement.
    pub name: String,
    pub kinds: ValueKinds,
    pub reveals: Option<usize>,
}

impl<'a> Occurrence<'a> {
    /// A difference in the flow of control.
    pub fn of_flow(stack: &'a [&'a KeyedProbe<'a>]) -> Occurrence<'a> {
        Occurrence {
            kind: FindingKind::Flow,
            stack,
            bad_line: None,
            events: Pair::default(),
            variable: None,
            name: String::new(),
            kinds: ValueKinds::OTHER,
            reveals: None,
        }
    }

    pub fn key(&self) -> FindingKey {
        let statement = self.stack.first();
        FindingKey {
            kind: self.kind,
            function: statement.map_or("", |probe| &probe.function).to_owned(),
            line: statement.map_or(0, |probe| probe.line),
            name: self.name.clone(),
        }
    }

    /// A finding that has yet to be given its values and its reasons.
    pub fn into_draft(self, position: RowPosition, task: &str, nanos: u64) -> DraftFinding {
        let key = self.key();
        let statement = self.stack.first();
        let functions = self.stack.iter().flat_map(|probe| probe.functions());
        let finding = Finding {
            bad_line: match statement {
                Some(probe) if Some(probe.line) != self.bad_line => self.bad_line,
                _ => None,
            },
            variable: self.variable,
            stack: functions.map(escaped).collect(),
            task: task.to_owned(),
            position: Some(position),
            events: self.events,
            ..Finding::new(self.kind, statement.map(|probe| probe.location()))
        };
        DraftFinding {
            finding,
            key,
            kinds: self.kinds,
            nanos,
            reasons: Vec::new(),
            reveals: self.reveals,
            doubt: None,
            lasting: false,
            on_edited_line: statement.is_some_and(|probe| probe.is_edited),
            is_indirect: false,
            sharing: Sharing::default(),
            later_noise: None,
        }
    }
}

/// What is worked out only at a finding's first occurrence.
#[derive(Default)]
pub struct FindingDetails {
    /// The two values or results, or what each run did next.
    pub values: Pair<String>,
    pub detail: Option<String>,
    pub reasons: Vec<LinkReason>,
    pub doubt: Option<Noise>,
    pub is_indirect: bool,
    pub sharing: Sharing,
}

impl From<Pair<String>> for FindingDetails {
    fn from(values: Pair<String>) -> FindingDetails {
        FindingDetails {
            values,
            ..FindingDetails::default()
        }
    }
}

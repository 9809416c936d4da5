//! Collects the findings of one comparison, and counts what is set aside as noise.
//!
//! A difference inside a loop can occur a million times, so filing one is in two steps. `file` is
//! cheap, and says whether the finding is new. Only then does the observer work out its values and
//! its reasons, and hand them to `complete`.

use super::align::{KeyedProbe, ProbeKey};
use super::context::ContextDifferences;
use super::finding::{DraftFinding, FindingDetails, FindingId, FindingKey, MemoryCell, Occurrence};
use super::noise::calibration::Instability;
use super::noise::review::{self, Races};
use super::options::Options;
use super::parts::DifferingPart;
use super::report::model::{FindingKind, Noise, OneSidedCall, RowPosition, SetAside};
use super::report::secrets::{LearntSecrets, hidden};
use crate::base::Pair;
use crate::trace::context::{Input, names_secret};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// Runs with more distinct differences than this have nothing in common, and the first ones are
/// those that matter.
const MAX_FINDINGS: usize = 50_000;
/// Runs that differ in more calls than this do other work altogether.
const MAX_ONE_SIDED: usize = 200;
/// `--show-noise` lists no more.
const MAX_EXAMPLES: usize = 2_000;

/// What a ledger holds when the comparison is over.
pub struct LedgerContents {
    pub findings: Vec<DraftFinding>,
    pub context: ContextDifferences,
    pub set_aside: BTreeMap<Noise, u64>,
    pub examples: Vec<SetAside>,
    pub one_sided: Vec<OneSidedCall>,
    /// It is added to wherever a value is hidden.
    pub learnt_secrets: RefCell<LearntSecrets>,
    /// Findings were dropped for lack of room.
    pub is_full: bool,
}

impl LedgerContents {
    /// Counts findings that have been removed, each as the noise that it was found to be.
    pub fn set_findings_aside(&mut self, removed: Vec<(DraftFinding, Noise)>, options: &Options) {
        for (DraftFinding { finding, .. }, rule) in removed {
            *self.set_aside.entry(rule).or_default() += finding.count;
            if options.show_noise && self.examples.len() < MAX_EXAMPLES {
                self.examples.push(SetAside {
                    rule,
                    location: finding.location,
                    variable: finding.variable,
                    good: finding.good,
                    bad: finding.bad,
                });
            }
        }
    }
}

pub struct Ledger<'o> {
    options: &'o Options,
    /// `None` while like runs are compared to learn it.
    instability: Option<&'o Instability>,
    contents: LedgerContents,
    /// By its key and by the difference in context that it reveals, each finding.
    ids: FxHashMap<(FindingKey, Option<usize>), FindingId>,
    examples_given: FxHashSet<ExampleKey>,
    races: Races,
    /// Where the comparison is, and the label of that pair of tasks.
    position: RowPosition,
    task: String,
    has_threads: bool,
    latest: Option<LatestDifference>,
}

/// The finding whose difference was last seen in the current pair of tasks, and the row where it
/// was.
#[derive(Clone, Copy)]
pub struct LatestDifference {
    pub finding: FindingId,
    pub row: u64,
}

/// There is one example for each of these.
#[derive(PartialEq, Eq, Hash)]
struct ExampleKey {
    rule: Noise,
    statement: Option<ProbeKey>,
    /// Up to its first index, so that an array has one example.
    variable: Option<String>,
}

/// What became of an occurrence.
#[derive(Clone, Copy)]
pub enum Filed {
    /// The caller must now `complete` it.
    New(FindingId),
    Again(FindingId),
    /// Like runs differ in the same way. The caller must set it aside.
    Unstable,
    /// The ledger is full.
    Dropped,
}

impl Filed {
    pub fn id(self) -> Option<FindingId> {
        match self {
            Filed::New(id) | Filed::Again(id) => Some(id),
            Filed::Unstable | Filed::Dropped => None,
        }
    }
}

impl<'o> Ledger<'o> {
    pub fn new(
        options: &'o Options,
        instability: Option<&'o Instability>,
        context: ContextDifferences,
    ) -> Ledger<'o> {
        Ledger {
            options,
            instability,
            contents: LedgerContents {
                findings: Vec::new(),
                context,
                set_aside: BTreeMap::new(),
                examples: Vec::new(),
                one_sided: Vec::new(),
                learnt_secrets: RefCell::default(),
                is_full: false,
            },
            ids: FxHashMap::default(),
            examples_given: FxHashSet::default(),
            races: Races::default(),
            position: RowPosition::default(),
            task: String::new(),
            has_threads: false,
            latest: None,
        }
    }

    pub fn into_contents(self) -> LedgerContents {
        self.contents
    }

    #[inline]
    pub fn options(&self) -> &'o Options {
        self.options
    }

    /// Whether the runs are of one side, and are compared only to learn what is noise.
    pub fn is_calibrating(&self) -> bool {
        self.instability.is_none()
    }

    pub fn findings(&self) -> &[DraftFinding] {
        &self.contents.findings
    }

    pub fn context(&self) -> &ContextDifferences {
        &self.contents.context
    }

    /// Turns to the pair of tasks with this index.
    pub fn begin_tasks(&mut self, pair: usize, label: &str, has_threads: bool) {
        self.position = RowPosition { pair, row: 0 };
        label.clone_into(&mut self.task);
        self.has_threads = has_threads;
        self.latest = None;
    }

    #[inline]
    pub fn position(&self) -> RowPosition {
        self.position
    }

    #[inline]
    pub fn next_row(&mut self) {
        self.position.row += 1;
    }

    /// Whether the current task's process has more than one thread.
    pub fn has_threads(&self) -> bool {
        self.has_threads
    }

    pub fn latest(&self) -> Option<LatestDifference> {
        self.latest
    }

    /// Notes that a finding's difference is seen here, so that what differs next may follow from
    /// it.
    pub fn touch(&mut self, finding: FindingId) {
        let row = self.position.row;
        self.latest = Some(LatestDifference { finding, row });
    }

    /// The difference in context whose two sides are these two values.
    pub fn context_behind_value(&self, part: &DifferingPart) -> Option<usize> {
        self.contents.context.behind_value(part)
    }

    /// The difference in context that explains the answers to a question, which is then marked as
    /// read.
    pub fn context_behind_input(&mut self, inputs: Pair<Option<&Input>>) -> Option<usize> {
        self.contents.context.behind_input(inputs)
    }

    /// Whether like runs differ in the same way. A value that shows a difference in context is
    /// never so.
    pub fn is_unstable(&self, occurrence: &Occurrence) -> bool {
        let Some(instability) = self.instability else {
            return false;
        };
        if occurrence.reveals.is_some() && occurrence.kind != FindingKind::Input {
            return false;
        }
        let key = occurrence.key();
        if instability.covers(&key, occurrence.kinds) {
            return true;
        }
        // Two bad runs taught it under the line that the statement has in their build.
        occurrence
            .bad_line
            .is_some_and(|line| instability.covers(&FindingKey { line, ..key }, occurrence.kinds))
    }

    /// `nanos` is the sum of both runs' clocks.
    pub fn file(&mut self, occurrence: Occurrence, mut nanos: u64) -> Filed {
        if self.is_unstable(&occurrence) {
            return Filed::Unstable;
        }
        let findings = &mut self.contents.findings;
        let key = (occurrence.key(), occurrence.reveals);
        if let Some(&id) = self.ids.get(&key) {
            findings[id].kinds = findings[id].kinds.with(occurrence.kinds);
            findings[id].finding.count += 1;
            self.touch(id);
            return Filed::Again(id);
        }
        let id = findings.len();
        if id == MAX_FINDINGS {
            self.contents.is_full = true;
            return Filed::Dropped;
        }
        if let Some(index) = occurrence.reveals {
            self.contents.context.entries[index].read = true;
        }
        // Within a task, the order of filing is the order of events, whatever the two clocks say.
        if let Some(last) = findings.last()
            && last
                .finding
                .position
                .is_some_and(|it| it.pair == self.position.pair)
        {
            nanos = nanos.max(last.nanos);
        }
        findings.push(occurrence.into_draft(self.position, &self.task, nanos));
        self.ids.insert(key, id);
        Filed::New(id)
    }

    /// Completes a finding that has just been filed, and makes it the latest.
    pub fn complete(&mut self, id: FindingId, mut details: FindingDetails) {
        let variable = self.contents.findings[id].finding.variable.as_deref();
        if self.is_secret(variable, details.values.iter()) {
            details.values = details.values.map(hidden);
            details.detail = None;
        }
        details.reasons.retain(|reason| reason.from < id);
        details
            .reasons
            .sort_by_key(|reason| Reverse(reason.certainty));
        let draft = &mut self.contents.findings[id];
        draft.finding.good = details.values.good;
        draft.finding.bad = details.values.bad;
        draft.finding.detail = details.detail;
        draft.reasons = details.reasons;
        draft.doubt = details.doubt;
        draft.is_indirect = details.is_indirect;
        draft.sharing = details.sharing;
        self.touch(id);
    }

    /// Says what the runs did in other words, once more is known. The old words become its detail.
    pub fn restate_flow(&mut self, id: FindingId, words: Pair<String>) {
        let finding = &mut self.contents.findings[id].finding;
        if finding.detail.is_none() {
            finding.detail = Some(format!(
                "here the good run {}, and the bad run {}",
                finding.good, finding.bad
            ));
        }
        finding.good = words.good;
        finding.bad = words.bad;
    }

    /// Has `review` remove a finding.
    pub fn mark_as_noise(&mut self, id: FindingId, noise: Noise) {
        self.contents.findings[id].later_noise = Some(noise);
    }

    pub fn mark_lasting(&mut self, id: FindingId) {
        self.contents.findings[id].lasting = true;
    }

    pub fn mark_on_edited_line(&mut self, id: FindingId) {
        self.contents.findings[id].on_edited_line = true;
    }

    /// The runs agree again on a finding's value.
    pub fn count_reconvergence(&mut self, id: FindingId) {
        self.contents.findings[id].sharing.reconverged += 1;
    }

    /// A thread sees shared memory differ. `digest` stands for the two values.
    pub fn note_shared_difference(&mut self, cell: &MemoryCell, tid: i32, digest: u64) {
        self.races.note(cell, tid, digest);
    }

    /// Whether the values of a variable must be kept out of the report.
    pub fn is_secret<'v>(
        &self,
        variable: Option<&str>,
        values: impl Iterator<Item = &'v String>,
    ) -> bool {
        let Some(name) = variable.filter(|_| !self.options.show_secrets) else {
            return false;
        };
        let mut is_secret = names_secret(name);
        for value in values.filter(|value| self.contents.context.secrets.cover(name, value)) {
            self.contents.learnt_secrets.borrow_mut().learn(name, value);
            is_secret = true;
        }
        is_secret
    }

    /// Sets aside the findings that turn out to be noise once all tasks have been read.
    pub fn review(&mut self, have_same_inputs: bool) {
        let instability = if have_same_inputs {
            self.instability
        } else {
            None
        };
        let removed = review::remove_noise(&mut self.contents.findings, &self.races, instability);
        self.contents.set_findings_aside(removed, self.options);
    }

    /// Notes a call that only one run made, unless it is there already or enough are.
    pub fn add_one_sided(&mut self, call: OneSidedCall) {
        let known = &mut self.contents.one_sided;
        let is_secret =
            !self.options.show_secrets && self.contents.context.secrets.are_in(&call.call);
        if known.len() < MAX_ONE_SIDED && !is_secret && known.iter().all(|it| it.call != call.call)
        {
            known.push(call);
        }
    }

    /// Counts differences as noise, without an example.
    pub fn count(&mut self, rule: Noise, count: u64) {
        if count > 0 {
            *self.contents.set_aside.entry(rule).or_default() += count;
        }
    }

    /// Counts one difference as noise. `values` is called only if an example is wanted.
    pub fn set_aside(
        &mut self,
        rule: Noise,
        at: Option<&KeyedProbe>,
        variable: Option<&str>,
        values: impl FnOnce() -> Pair<String>,
    ) {
        self.count(rule, 1);
        self.add_example(rule, at, variable, values);
    }

    /// For `--show-noise`. It does not count.
    pub fn add_example(
        &mut self,
        rule: Noise,
        at: Option<&KeyedProbe>,
        variable: Option<&str>,
        values: impl FnOnce() -> Pair<String>,
    ) {
        if !self.options.show_noise || self.contents.examples.len() == MAX_EXAMPLES {
            return;
        }
        let key = ExampleKey {
            rule,
            statement: at.map(|probe| probe.key),
            variable: variable
                .and_then(|name| name.split('[').next())
                .map(str::to_owned),
        };
        if !self.examples_given.insert(key) {
            return;
        }
        let mut values = values();
        if self.is_secret(variable, values.iter()) {
            values = values.map(hidden);
        }
        self.contents.examples.push(SetAside {
            rule,
            location: at.map(KeyedProbe::location),
            variable: variable.map(str::to_owned),
            good: values.good,
            bad: values.bad,
        });
    }
}

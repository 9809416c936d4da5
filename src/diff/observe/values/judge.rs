//! Decides what a difference between two values is: old, noise, a copy of a finding, or a new one.
//!
//! The tracker hands over a variable whose words have come to differ. It is decoded and split into
//! the parts that differ, and each part is asked these questions in order:
//!
//! 1. Is it old? A part that differed already keeps its classification while its values stay, and a
//!    finding stays one while it goes on differing.
//! 2. Is it noise in itself? It may be unset, lie in freed memory, match a rule of `noise/rules`,
//!    or be left over in a buffer.
//! 3. Was it computed from noise? That is asked only if no finding or difference in context is seen
//!    to explain it, and if neither value looks like a failure.
//! 4. Was it handed in? A parameter or a field with the name and the values of an earlier finding
//!    is that finding again.
//! 5. Otherwise it is a finding, blamed on the statement that made it (`Blame`), with links to the
//!    findings that this statement could have read.
//!
//! What a statement reads and writes is taken from the names on its source line. That is a guess,
//! and with a stale or missing source file it is a poor one.

use super::describe::{detail, shown};
use super::frames::{JudgedPart, StatementScope, TrackedStack, VariableParts};
use super::pairing::{PairedEvents, PairedVariable};
use super::provenance::{Classification, FirstHolder, Provenance};
use crate::base::{Pair, Side, escaped};
use crate::diff::addresses::{AddressSpaces, DifferingWords};
use crate::diff::align::{KeyedProbe, TaskWalker};
use crate::diff::finding::{
    FindingDetails, LinkReason, MemoryCell, Occurrence, Sharing, ValueKinds,
};
use crate::diff::ledger::{Filed, Ledger};
use crate::diff::noise::rules::{self, RuleEvidence};
use crate::diff::parts::{DifferingPart, DifferingParts, common_prefix, number, text};
use crate::diff::report::model::{Certainty, FindingKind, Noise};
use crate::diff::source;
use crate::trace::EventPosition;
use crate::vars::capture::Header;
use crate::vars::{Captured, Data, Role};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::hash::BuildHasher;

/// Two values that are shown in no more bytes than this can match an earlier pair by chance.
const MAX_COMMONPLACE_LEN: usize = 3;

/// Judges one variable at one pair of events.
pub struct VariableJudge<'a, 't> {
    pub here: &'a PairedEvents<'a, 't>,
    pub spaces: &'a AddressSpaces<'t>,
    pub stack: &'a TrackedStack<'t>,
    /// All the variables of the statement.
    pub neighbours: &'a [PairedVariable<'t>],
    pub variable: PairedVariable<'t>,
    pub words: &'a DifferingWords,
    /// The variable is in scope for the first time in its frame.
    pub is_new: bool,
    pub is_unset: bool,
}

/// The statement that made a value what it is.
struct Blame<'t> {
    /// Where the finding stands.
    statement: &'t KeyedProbe<'t>,
    bad_line: Option<u32>,
    events: Pair<Option<EventPosition>>,
    /// The statement that computed the value, and the depth of its frame. For a parameter, that is
    /// the caller's.
    maker: Option<&'t KeyedProbe<'t>>,
    depth: usize,
    /// The divergence in which only one run ran the statement.
    divergence: Option<Classification>,
}

impl<'t> VariableJudge<'_, 't> {
    /// `before` is what was known of the variable, if it differed already.
    pub fn judge_parts(
        &self,
        before: Option<VariableParts>,
        provenance: &mut Provenance<'t>,
        ledger: &mut Ledger,
    ) -> Vec<JudgedPart> {
        let values = self.here.decode(&self.variable);
        let parts = DifferingParts::of(self.variable.name(), values.each_ref());
        if before.is_none() {
            ledger.count(Noise::Unknown, parts.unknown);
        }
        let blame = self.blame(provenance);
        let was_undecoded = matches!(before, Some(VariableParts::Undecoded));
        let mut old_parts: FxHashMap<&str, &JudgedPart> = FxHashMap::default();
        for old in before.iter().flat_map(VariableParts::judged) {
            old_parts.insert(&old.path, old);
        }
        let mut judged = Vec::new();
        for part in &parts.found {
            let classification = match old_parts.get(&*part.path).copied() {
                Some(old) if old.data.each_ref() == part.data() => old.classification,
                Some(old) if stays_finding(old, part, ledger) => old.classification,
                // Nothing says which parts of it have been set since.
                None if was_undecoded && part.is_nested() => Classification::Noise(Noise::Unset),
                old => self.judge(part, old, &blame, provenance, ledger),
            };
            judged.push(JudgedPart {
                path: part.path.clone(),
                name: part.name.to_owned(),
                data: part.data().map(Data::clone),
                classification,
            });
        }
        if ledger.has_threads() {
            for old in old_parts.values() {
                if judged.iter().all(|part| part.path != old.path) {
                    old.reconverge(ledger);
                }
            }
        }
        judged
    }

    fn judge(
        &self,
        part: &DifferingPart,
        old: Option<&JudgedPart>,
        blame: &Blame<'t>,
        provenance: &mut Provenance<'t>,
        ledger: &mut Ledger,
    ) -> Classification {
        if self.is_unset {
            return self.set_aside(Noise::Unset, part, blame, provenance, ledger);
        }
        let reveals = ledger.context_behind_value(part);
        let scope = self.stack.scope(blame.depth, blame.maker);
        let mut reasons = scope.reasons(provenance, ledger);
        if !ledger.options().no_mask {
            let is_observed = |reason: &LinkReason| reason.certainty == Certainty::Observed;
            let is_explained = reveals.is_some() || reasons.iter().any(is_observed);
            let mut noise = self.noise_in_itself(part, old, blame);
            if noise.is_none() && !is_explained && !rules::shows_failure(part) {
                noise = self.derived_noise(part, &scope, blame, provenance);
            }
            if let Some(noise) = noise {
                return self.set_aside(noise, part, blame, provenance, ledger);
            }
        }

        let values = shown(part, self.here.walkers);
        let mut cell = None;
        if ledger.has_threads() {
            cell = self.cell(part);
        }
        if let Some(cell) = &cell {
            let tid = self.here.walkers.good.task().tid;
            ledger.note_shared_difference(cell, tid, FxBuildHasher.hash_one(&values));
        }
        if let Some(first) = provenance.first_holders.get(&values) {
            let has_same_name = first.name == part.name;
            let is_handed_in = self.is_new
                && (part.behind.is_some() || self.variable.sides.good.role != Role::Local);
            if is_handed_in && has_same_name && !ledger.is_calibrating() {
                ledger.touch(first.finding);
                return Classification::Finding(Some(first.finding));
            }
            let why = "it has the same two values";
            let is_telling = |value: &String| {
                value.len() > MAX_COMMONPLACE_LEN && value.parse::<bool>().is_err()
            };
            if has_same_name || values.any(is_telling) {
                reasons.push(LinkReason::observed(first.finding, why));
            } else {
                reasons.push(LinkReason::inferred(first.finding, why));
            }
        }
        if let Some(from) = blame.divergence.and_then(Classification::finding) {
            reasons.insert(
                0,
                LinkReason::observed(from, "only one run ran the statement"),
            );
        }

        let filed = self.file(part, blame, reveals, ledger);
        match filed {
            Filed::New(finding) => {
                let name = part.name.to_owned();
                let first = provenance.first_holders.entry(values.clone());
                first.or_insert(FirstHolder { finding, name });
                let details = FindingDetails {
                    values,
                    detail: detail(part, self.here.facts.types.good, blame.statement.source()),
                    reasons,
                    doubt: match reveals {
                        Some(_) => None,
                        None => self.doubt(part),
                    },
                    is_indirect: false,
                    sharing: self.sharing(part, blame, cell),
                };
                ledger.complete(finding, details);
            }
            Filed::Unstable => {
                return self.set_aside(Noise::Unstable, part, blame, provenance, ledger);
            }
            Filed::Again(_) | Filed::Dropped => {}
        }
        Classification::Finding(filed.id())
    }

    fn file(
        &self,
        part: &DifferingPart,
        blame: &Blame<'t>,
        reveals: Option<usize>,
        ledger: &mut Ledger,
    ) -> Filed {
        let event = self.here.events.good;
        let mut stack = vec![blame.statement];
        stack.extend(
            self.here
                .walkers
                .good
                .callers(event.kept.min(event.depth - 1)),
        );
        let occurrence = Occurrence {
            kind: FindingKind::Value,
            stack: &stack,
            bad_line: blame.bad_line,
            events: blame.events,
            variable: Some(escaped(&part.path)),
            name: part.path_without_indexes(),
            kinds: ValueKinds::of(part.data()),
            reveals,
        };
        ledger.file(occurrence, self.here.nanos())
    }

    fn set_aside(
        &self,
        noise: Noise,
        part: &DifferingPart,
        blame: &Blame,
        provenance: &mut Provenance,
        ledger: &mut Ledger,
    ) -> Classification {
        if let Some(numbers) = part.numbers() {
            provenance.note_noisy_numbers(numbers, noise);
        }
        let values = || shown(part, self.here.walkers);
        ledger.set_aside(
            noise,
            Some(blame.statement),
            Some(&escaped(&part.path)),
            values,
        );
        Classification::Noise(noise)
    }

    fn blame(&self, provenance: &Provenance<'t>) -> Blame<'t> {
        let PairedEvents {
            walkers, events, ..
        } = self.here;
        let (event, role) = (events.good, self.variable.sides.good.role);
        let mut previous = None;
        if event.kept == event.depth && role != Role::Return {
            previous = Pair::of(|side| walkers[side].last_in_frame(events[side].depth)).transpose();
        }
        if let Some(previous) = previous {
            // A variable that appears with an inlined call was made by its caller.
            let mut is_own =
                role != Role::Parameter && previous.good.function == event.probe.function;
            // A script's global appears at the first statement that uses it, whoever has set it.
            if event.probe.language.is_some() && role == Role::Static {
                let line = previous.good.source().unwrap_or_default();
                is_own &= source::script_names(line, self.variable.name());
            }
            // So does any other, and it may have changed since the last one that did.
            let is_global = |probe: &KeyedProbe| {
                probe
                    .globals
                    .iter()
                    .any(|it| it.name == self.variable.name())
            };
            let may_be_setter = !is_global(event.probe) || is_global(previous.good);
            if may_be_setter && (is_own || !self.is_new) {
                return self.blame_earlier_statement(previous, provenance);
            }
        }
        let is_inlined = !event.probe.inlined_into.is_empty() && previous.is_some();
        let depth = if is_inlined || role == Role::Return {
            event.depth
        } else {
            event.kept.min(event.depth - 1)
        };
        Blame {
            statement: event.probe,
            bad_line: Some(events.bad.probe.line),
            events: walkers.each_ref().map(TaskWalker::position),
            maker: walkers.good.statement_at(depth.min(event.kept)),
            depth,
            divergence: None,
        }
    }

    /// `previous` is the last statement of the frame in each run. If the runs have just been apart,
    /// the one that changed the variable may lie further back.
    fn blame_earlier_statement(
        &self,
        previous: Pair<&'t KeyedProbe<'t>>,
        provenance: &Provenance<'t>,
    ) -> Blame<'t> {
        let mut statement = previous.good;
        let mut bad_line = Some(previous.bad.line);
        let mut events =
            Pair::of(|side| self.here.walkers[side].position_at(self.here.events[side].depth));
        if provenance.just_rejoined.is_some() {
            let writer = [Side::Bad, Side::Good].into_iter().find_map(|side| {
                let keys = &self.here.events[side].probe.site.slots;
                provenance
                    .last_writers
                    .get(keys.get(self.variable.slots[side])?)
            });
            if let Some(writer) = writer {
                statement = writer.statement;
                events = Pair::seen_from(writer.side, writer.position, None);
                bad_line = match writer.side {
                    Side::Bad => Some(statement.line),
                    Side::Good => None,
                };
            } else if previous.good.key != previous.bad.key {
                bad_line = None;
                events.bad = None;
            }
        }
        Blame {
            statement,
            bad_line,
            events,
            maker: Some(statement),
            depth: self.here.events.good.depth,
            divergence: provenance.just_rejoined,
        }
    }

    /// The noise that a new finding looks like.
    fn doubt(&self, part: &DifferingPart) -> Option<Noise> {
        let previous = self
            .here
            .walkers
            .good
            .statement_at(self.here.events.good.kept);
        let was_visible = previous.is_some_and(|previous| {
            let mut variables = previous.variables.iter();
            variables.any(|it| it.name == self.variable.name() && !it.is_optimised_out())
        });
        // What a pointer leads to when it appears is often a place for a result, with nothing in it
        // yet.
        if (self.is_new || !was_visible) && part.behind.is_some() && part.is_nested() {
            return Some(Noise::Unset);
        }
        rules::looks_random(part).then_some(Noise::Random)
    }

    /// The memory that holds the value, if other threads can reach it.
    fn cell(&self, part: &DifferingPart) -> Option<MemoryCell> {
        let (walker, variable) = (&self.here.walkers.good, self.variable.sides.good);
        let addr = match part.behind {
            Some(behind) => behind.good,
            None if variable.is_in_memory()
                && (variable.role == Role::Static || part.is_nested()) =>
            {
                Header(*walker.hit().words(self.variable.slots.good).first()?).addr()
            }
            None => return None,
        };
        let path = part.path.trim_start_matches('*');
        let within = path.strip_prefix(&*variable.name).unwrap_or(part.name);
        Some(MemoryCell {
            pid: walker.task().pid,
            addr,
            part: within.replace("->", "."),
        })
    }

    fn sharing(&self, part: &DifferingPart, blame: &Blame, cell: Option<MemoryCell>) -> Sharing {
        let line = blame.statement.source().unwrap_or_default();
        let is_named = source::names(line).any(|(name, _)| name == part.name);
        Sharing {
            changed_unnamed: cell.is_some() && part.is_nested() && !is_named && !self.is_new,
            cell,
            reconverged: 0,
        }
    }

    fn noise_in_itself(
        &self,
        part: &DifferingPart,
        old: Option<&JudgedPart>,
        blame: &Blame,
    ) -> Option<Noise> {
        if blame.statement.is_in_getenv() {
            return Some(Noise::Environment);
        }
        if self.is_freed(part) {
            return Some(Noise::FreshHeap);
        }
        if let Some(noise) = self.noise_by_rule(part) {
            return Some(noise);
        }
        if self.is_stale_text(part, old) {
            return Some(Noise::StaleBuffer);
        }
        self.unset_behind_pointer(part)
    }

    fn is_freed(&self, part: &DifferingPart) -> bool {
        let words = self.words;
        let is_in_free_block = part
            .behind
            .is_some_and(|behind| words.freed.contains(&behind.good));
        let only_free_blocks_differ =
            !words.freed.is_empty() && words.others.is_empty() && !words.reshaped;
        (part.texts().is_some() && is_in_free_block) || only_free_blocks_differ
    }

    fn noise_by_rule(&self, part: &DifferingPart) -> Option<Noise> {
        let hits = self.here.walkers.each_ref().map(TaskWalker::hit);
        let symbols = Pair::of(|side| match part.values[side].data {
            Data::Pointer { addr, .. } => hits[side].symbol(addr),
            _ => None,
        });
        let evidence = RuleEvidence {
            facts: self.here.facts,
            spaces: self.spaces,
            addresses: &self.words.addresses,
            symbols: symbols.transpose(),
        };
        rules::classify(part, &evidence)
    }

    /// Whether two texts differ only in what their buffers held before.
    fn is_stale_text(&self, part: &DifferingPart, old: Option<&JudgedPart>) -> bool {
        let Some(texts) = part.texts() else {
            return false;
        };
        let at = common_prefix(texts);
        if let Some(old) = old
            && old.classification.noise().is_some_and(is_unset_memory)
            && texts.good != texts.bad
        {
            let was_there =
                |side| text(&old.data[side]).is_some_and(|old| old.get(at) == texts[side].get(at));
            if Side::BOTH.into_iter().all(was_there) {
                return true;
            }
        }
        let is_meant = !texts.any(|text| rules::is_garbled(text))
            || part
                .behind
                .is_some_and(|behind| self.spaces.are_static(behind));
        let ends_in_junk = |side: Side| {
            let tail = &texts[side][at..];
            tail.is_empty() || (rules::is_garbled(tail) && !self.here.facts.was_given(side, tail))
        };
        self.is_new && !is_meant && Side::BOTH.into_iter().all(ends_in_junk)
    }

    /// Memory that nobody has set, though the pointer that leads to it is set. A caller has it as an
    /// unset variable.
    fn unset_behind_pointer(&self, part: &DifferingPart) -> Option<Noise> {
        if part.behind.is_none() || !self.is_new {
            return None;
        }
        let same = self.stack.nearby_parts().find(|other| {
            let has_same = |side| have_same_contents(&other.data[side], &part.values[side].data);
            Side::BOTH.into_iter().all(has_same)
        })?;
        same.classification
            .noise()
            .filter(|&noise| is_unset_memory(noise))
    }

    /// Noise that has been copied, or computed from.
    fn derived_noise(
        &self,
        part: &DifferingPart,
        scope: &StatementScope,
        blame: &Blame,
        provenance: &Provenance,
    ) -> Option<Noise> {
        if let Some(numbers) = part.numbers()
            && let Some(noise) = provenance.noise_of_numbers(numbers)
        {
            return Some(noise);
        }
        if let Some(Classification::Noise(noise)) = blame.divergence {
            return Some(noise);
        }
        if let Some(read) = provenance.random_read
            && scope.was_running_in(read.row)
            && ((read.depth == blame.depth && read.is_deliberate) || rules::looks_random(part))
        {
            return Some(Noise::Random);
        }
        let statement = scope.statement?;
        let line = source::without_script_comment(statement.source()?, statement.language);
        if let Some(noise) = rules::source_on(line).or_else(|| scope.noise_read_by(line)) {
            return Some(noise);
        }
        if self.reads_address_as_number(line) {
            return Some(Noise::Pointer);
        }
        None
    }

    fn reads_address_as_number(&self, line: &str) -> bool {
        self.neighbours.iter().any(|variable| {
            if !source::reads(line, variable.name(), variable.name()) {
                return false;
            }
            let values = self.here.decode(variable);
            let words = values.map(|value| number(&value.data).unwrap_or(0) as u64);
            words.good != words.bad && self.spaces.are_addresses(words)
        })
    }
}

/// A finding whose value goes on differing is no news, unless it now shows a difference in context.
/// Either way it becomes the latest.
fn stays_finding(old: &JudgedPart, part: &DifferingPart, ledger: &mut Ledger) -> bool {
    let Classification::Finding(id) = old.classification else {
        return false;
    };
    if let Some(id) = id {
        ledger.touch(id);
    }
    !ledger.is_calibrating() && ledger.context_behind_value(part).is_none()
}

fn is_unset_memory(noise: Noise) -> bool {
    matches!(noise, Noise::Unset | Noise::FreshHeap | Noise::StaleBuffer)
}

/// Equal text counts wherever it lies.
fn have_same_contents(a: &Data, b: &Data) -> bool {
    a == b || (text(a).is_some() && text(a) == text(b))
}

//! Looks at every variable of every pair of events, and decodes as few as it can.
//!
//! A variable is decoded only if its raw words differ in more than addresses, and differently from
//! the last event. One that differs anew at every event, such as a running checksum, is decoded for
//! a while; after that, only when a byte differs that has not differed before.

use super::describe;
use super::frames::{DifferingVariable, JudgedPart, TrackedFrame, TrackedStack, VariableParts};
use super::judge::VariableJudge;
use super::pairing::{PairedEvents, PairedVariable, StatementPairs};
use super::provenance::{Classification, Provenance};
use crate::base::{Pair, escaped};
use crate::diff::addresses::{AddressSpaces, CaptureLikeness, DifferingWords};
use crate::diff::align::{KeyedProbe, TaskWalker};
use crate::diff::finding::LinkReason;
use crate::diff::ledger::Ledger;
use crate::diff::parts::DifferingParts;
use crate::diff::report::model::Noise;
use crate::vars::{Role, capture};
use rustc_hash::FxBuildHasher;
use std::hash::BuildHasher;

/// How often a variable is decoded before the bytes that have differed so far are taken as
/// explained.
const DECODES_BEFORE_SKIPPING: u32 = 200;
/// The same, for bytes that could still turn out to matter: unset ones, and possible failures.
const MAX_DECODES: u32 = 100 * DECODES_BEFORE_SKIPPING;

#[derive(Default)]
pub struct ValueTracker<'t> {
    statements: StatementPairs<'t>,
    stack: TrackedStack<'t>,
    /// By variable.
    histories: Vec<DecodeHistory>,
    /// By variable, the versions of its slots when they were last found alike.
    alike_versions: Vec<Pair<u64>>,
    /// By variable, the versions of its slots and the serial of its frame when it was last examined.
    examined: Vec<(Pair<u64>, u64)>,
    address_changes: u64,
}

/// A variable at the current events, whose words do not show it to be alike.
#[derive(Clone, Copy)]
struct UnlikeVariable<'t> {
    variable: PairedVariable<'t>,
    likeness: CaptureLikeness,
    /// Its index in `StatementPairs::all`.
    statement: usize,
    frame: TrackedFrame,
}

impl<'t> ValueTracker<'t> {
    pub fn begin_tasks(&mut self) {
        self.stack.close_frames(0);
        self.alike_versions.clear();
        self.examined.clear();
    }

    /// Forgets all but the outermost `kept` frames.
    #[inline]
    pub fn close_frames(&mut self, kept: usize) {
        self.stack.close_frames(kept);
    }

    /// How often a value changed and differed only in addresses.
    pub fn address_changes(&self) -> u64 {
        self.address_changes
    }

    /// Compares the variables of two events, and files what has come to differ.
    #[inline]
    pub fn compare(
        &mut self,
        here: &PairedEvents<'_, 't>,
        spaces: &mut AddressSpaces<'t>,
        provenance: &mut Provenance<'t>,
        ledger: &mut Ledger,
    ) {
        let row = ledger.position().row;
        let frame = self.stack.enter(here.events.good, row);
        let statement = self.statements.index(here.events.map(|event| event.probe));
        let (good, bad) = (here.walkers.good.hit(), here.walkers.bad.hit());
        for index in 0..self.statements.all[statement].variables.len() {
            let variable = &self.statements.all[statement].variables[index];
            let PairedVariable { id, slots, .. } = *variable;
            let versions = Pair::new(good.version(slots.good), bad.version(slots.bad));
            if self.alike_versions.get(id) != Some(&versions) {
                if self.examined.get(id) == Some(&(versions, frame.serial)) {
                    continue;
                }
                if let Some(examined) = self.examined.get_mut(id) {
                    *examined = Default::default();
                }
                let likeness = spaces.likeness(good.words(slots.good), bad.words(slots.bad));
                let has_addresses = likeness == CaptureLikeness::Addresses;
                self.address_changes += u64::from(has_addresses);
                if likeness == CaptureLikeness::Different
                    || variable.always_decode
                    || (has_addresses && ledger.options().looks_at_addresses())
                {
                    let unlike = UnlikeVariable {
                        variable: *variable,
                        likeness,
                        statement,
                        frame,
                    };
                    self.examine(unlike, here, spaces, provenance, ledger);
                    if likeness == CaptureLikeness::Different && !unlike.variable.always_decode {
                        self.note_examined(id, versions, frame);
                    }
                    continue;
                }
                if self.alike_versions.len() <= id {
                    self.alike_versions.resize(id + 1, Pair::default());
                }
                self.alike_versions[id] = versions;
            }
            self.stack.reconverge(id, frame, ledger);
        }
        self.statements.all[statement].last_frame = frame.serial;
        self.stack.begin_statement(row);
    }

    fn note_examined(&mut self, id: usize, versions: Pair<u64>, frame: TrackedFrame) {
        if self.examined.len() <= id {
            self.examined.resize(id + 1, Default::default());
        }
        self.examined[id] = (versions, frame.serial);
        // A variable can return to an earlier slot, and must not pass for alike there unseen.
        if let Some(alike) = self.alike_versions.get_mut(id) {
            *alike = Pair::default();
        }
    }

    #[inline(never)]
    fn examine(
        &mut self,
        unlike: UnlikeVariable<'t>,
        here: &PairedEvents<'_, 't>,
        spaces: &AddressSpaces<'t>,
        provenance: &mut Provenance<'t>,
        ledger: &mut Ledger,
    ) {
        let UnlikeVariable {
            variable, frame, ..
        } = unlike;
        if self.histories.len() <= variable.id {
            self.histories
                .resize_with(variable.id + 1, DecodeHistory::default);
        }
        let history = &mut self.histories[variable.id];
        let masks = !ledger.options().no_mask;
        if unlike.likeness == CaptureLikeness::Addresses && masks {
            self.stack.reconverge(variable.id, frame, ledger);
            if !history.has_shown_addresses {
                history.has_shown_addresses = true;
                add_example_of_addresses(&variable, here, ledger);
            }
            return;
        }
        let hits = here.walkers.each_ref().map(TaskWalker::hit);
        let slots = Pair::of(|side| hits[side].words(variable.slots[side]));
        let known = self.stack.get_mut(variable.id, frame);
        let is_new = known.is_none() && !self.statements.was_seen(variable.id, frame.serial);
        let is_unset = is_unset(&variable, here, frame, is_new);
        let may_skip = history.decodes >= DECODES_BEFORE_SKIPPING;
        // This spares a running checksum the search for addresses among its words.
        if may_skip && !is_unset && history.explains_every_word(slots) {
            return;
        }
        let words = spaces.differing_words(slots, masks);
        let digest = digest(&words);
        if known.as_ref().is_some_and(|known| known.digest == digest) {
            return;
        }
        let parts = if may_skip && is_unset {
            ledger.count(Noise::Unset, 1);
            VariableParts::Undecoded
        } else if may_skip && history.explains(&words) {
            return;
        } else {
            // Its old parts leave the stack, so that the judge does not explain it by itself.
            let before =
                known.map(|known| std::mem::replace(&mut known.parts, VariableParts::Undecoded));
            let judge = VariableJudge {
                here,
                spaces,
                stack: &self.stack,
                neighbours: &self.statements.all[unlike.statement].variables,
                variable,
                words: &words,
                is_new,
                is_unset,
            };
            let parts = judge.judge_parts(before, provenance, ledger);
            history.learn(&words, &parts);
            VariableParts::Judged(parts)
        };
        let differing = DifferingVariable {
            id: variable.id,
            name: variable.name(),
            digest,
            parts,
        };
        match self.stack.get_mut(variable.id, frame) {
            Some(known) => *known = differing,
            None => self.stack.add(differing),
        }
    }

    /// What a variable of the innermost frame is taken for, if it differs in more than addresses.
    pub fn classification(&self, name: &str) -> Option<Classification> {
        let variable = self.stack.innermost().iter().find(|it| it.name == name)?;
        let VariableParts::Judged(parts) = &variable.parts else {
            return Some(Classification::Noise(Noise::Unset));
        };
        let finding = parts
            .iter()
            .find(|part| part.classification.noise().is_none());
        Some(finding.or(parts.first())?.classification)
    }

    /// Whether this part of a variable of the innermost frame is taken for noise.
    pub fn is_noise(&self, name: &str, path: &str) -> bool {
        let variables = self.stack.innermost().iter().filter(|it| it.name == name);
        let mut parts = variables.flat_map(|variable| variable.parts.judged());
        parts.any(|part| escaped(&part.path) == path && part.classification.noise().is_some())
    }

    /// Why the statement of the frame at this depth may have gone two ways.
    pub fn reasons_for_branch(
        &self,
        depth: usize,
        statement: Option<&'t KeyedProbe<'t>>,
        provenance: &Provenance,
        ledger: &Ledger,
    ) -> Vec<LinkReason> {
        self.stack
            .scope(depth, statement)
            .reasons(provenance, ledger)
    }

    /// Whether the statement reads a variable that like runs showed to be unstable, and none that
    /// is a finding.
    pub fn reads_unstable(&self, depth: usize, statement: &'t KeyedProbe<'t>) -> bool {
        let Some(line) = statement.source() else {
            return false;
        };
        let scope = self.stack.scope(depth, Some(statement));
        // Reading the line is expensive, and this is asked at every divergence.
        if !scope.has_noise(Noise::Unstable) {
            return false;
        }
        let mut reads_unstable = false;
        for part in scope.parts_read_by(line) {
            match part.classification {
                Classification::Finding(_) => return false,
                Classification::Noise(noise) => reads_unstable |= noise == Noise::Unstable,
            }
        }
        reads_unstable
    }
}

/// Of the bytes that differ and are no part of an address.
fn digest(words: &DifferingWords) -> u64 {
    let mut digest = u64::from(words.reshaped);
    for &(index, pair) in &words.others {
        let mask = differing_bytes(pair);
        let word = FxBuildHasher.hash_one((index, pair.good & mask, pair.bad & mask));
        digest = digest.rotate_left(7) ^ word;
    }
    digest
}

/// All ones in each byte that differs.
fn differing_bytes(words: Pair<u64>) -> u64 {
    let bytes = (words.good ^ words.bad).to_le_bytes();
    u64::from_le_bytes(bytes.map(|byte| if byte == 0 { 0 } else { 0xff }))
}

/// Whether the variable is a local whose memory cannot have been set yet. `is_new` says that it is
/// in scope for the first time in its frame.
fn is_unset(
    paired: &PairedVariable,
    here: &PairedEvents,
    frame: TrackedFrame,
    is_new: bool,
) -> bool {
    let (variable, event) = (paired.sides.good, here.events.good);
    if variable.role != Role::Local || !paired.sides.any(|side| side.is_in_memory()) {
        return false;
    }
    let previous = here.walkers.good.last_in_frame(event.depth);
    let comes_from_declaration = event.kept == event.depth
        && previous.is_some_and(|previous| previous.line >= variable.line);
    let line = event.probe.line;
    let is_past_declaration =
        line > variable.line || (line == variable.line && comes_from_declaration);
    // In these languages a variable's scope starts after its first value is stored.
    if event.probe.file.ends_with(".rs") || event.probe.file.ends_with(".go") {
        return !is_past_declaration && is_new;
    }
    let was_watched = frame.watched_from_line <= variable.line || variable.line == 0;
    // A declaration that has no event of its own has no initialiser.
    let has_skipped_declaration = event.kept == event.depth
        && previous
            .is_some_and(|it| it.line < variable.line && it.function == event.probe.function);
    !is_past_declaration || ((is_new || has_skipped_declaration) && was_watched)
}

fn add_example_of_addresses(variable: &PairedVariable, here: &PairedEvents, ledger: &mut Ledger) {
    let values = here.decode(variable);
    let parts = DifferingParts::of(variable.name(), values.each_ref());
    if let Some(part) = parts.found.first() {
        let statement = here.events.good.probe;
        let shown = || describe::shown(part, here.walkers);
        ledger.add_example(
            Noise::Pointer,
            Some(statement),
            Some(&escaped(&part.path)),
            shown,
        );
    }
}

/// What decoding a variable has shown so far, in all frames.
#[derive(Default)]
struct DecodeHistory {
    decodes: u32,
    /// By word, the bytes that have differed and been judged.
    judged_bytes: Vec<u64>,
    has_had_finding: bool,
    has_shown_addresses: bool,
}

impl DecodeHistory {
    fn learn(&mut self, words: &DifferingWords, parts: &[JudgedPart]) {
        self.decodes = self.decodes.saturating_add(1);
        let mut may_be_set_later = false;
        for part in parts {
            match part.classification {
                Classification::Finding(_) => self.has_had_finding = true,
                Classification::Noise(Noise::Unset | Noise::FreshHeap) => may_be_set_later = true,
                Classification::Noise(_) => {}
            }
        }
        // What is unset now may be set later, and then really differ.
        if may_be_set_later && self.decodes <= MAX_DECODES {
            return;
        }
        for &(index, pair) in &words.others {
            if self.judged_bytes.len() <= index {
                self.judged_bytes.resize(index + 1, 0);
            }
            self.judged_bytes[index] |= differing_bytes(pair);
        }
    }

    /// Whether only bytes differ that have been judged before. Where those were always noise, a
    /// null or a -1 is still looked at, since it may be a failure.
    fn explains(&self, words: &DifferingWords) -> bool {
        let mut others = words.others.iter();
        others.all(|&(index, pair)| self.explains_word(index, pair))
    }

    /// The same for all the data in which two slots of one shape differ, be it addresses or not.
    fn explains_every_word(&self, slots: Pair<&[u64]>) -> bool {
        if slots.good.len() != slots.bad.len() {
            return false;
        }
        for chunk in capture::chunks(slots.good) {
            if chunk.header.data_words() != capture::Header(slots.bad[chunk.index]).data_words() {
                return false;
            }
            for index in chunk.index + 1..=chunk.index + chunk.data.len() {
                let pair = Pair::new(slots.good[index], slots.bad[index]);
                if pair.good != pair.bad && !self.explains_word(index, pair) {
                    return false;
                }
            }
        }
        true
    }

    fn explains_word(&self, index: usize, pair: Pair<u64>) -> bool {
        let looks_for_failures = !self.has_had_finding && self.decodes <= MAX_DECODES;
        let judged = self.judged_bytes.get(index);
        // `judged` has whole bytes, so single bits can be tested against it.
        let is_judged = judged.is_some_and(|judged| (pair.good ^ pair.bad) & !judged == 0);
        let may_be_failure = pair.any(|&word| word == 0 || word as i32 == -1);
        is_judged && !(looks_for_failures && may_be_failure)
    }
}

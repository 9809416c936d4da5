//! The variables that differ in each frame that has not returned, and what a statement takes from
//! them.

use super::provenance::{Classification, Provenance, is_inherited_by_copies};
use crate::base::Pair;
use crate::diff::align::{KeyedProbe, TaskEvent};
use crate::diff::finding::LinkReason;
use crate::diff::ledger::Ledger;
use crate::diff::parts::number;
use crate::diff::report::model::{FindingKind, Noise};
use crate::diff::source;
use crate::vars::Data;

/// A frame whose first event is no further than this below its function's declaration is taken to
/// have been seen from its start. The opening brace, and some parameters, may have lines of their
/// own.
const MAX_OPENING_LINES: u32 = 2;
/// How many variables, innermost first, are searched for a value that another was copied from.
const MAX_VARIABLES_SEARCHED: usize = 64;
/// A statement gets no more links than this through its variables, and as many through globals.
const MAX_LINKS: usize = 4;

/// A part of a variable that differs, and what it was taken for.
pub struct JudgedPart {
    pub path: String,
    pub name: String,
    pub data: Pair<Data>,
    pub classification: Classification,
}

impl JudgedPart {
    /// To be called when the runs agree on it again.
    pub fn reconverge(&self, ledger: &mut Ledger) {
        if let Some(id) = self.classification.finding() {
            ledger.count_reconvergence(id);
        }
    }
}

pub enum VariableParts {
    /// The variable has no value yet, and was not worth decoding.
    Undecoded,
    Judged(Vec<JudgedPart>),
}

impl VariableParts {
    pub fn judged(&self) -> &[JudgedPart] {
        match self {
            VariableParts::Undecoded => &[],
            VariableParts::Judged(parts) => parts,
        }
    }
}

pub struct DifferingVariable<'t> {
    pub id: usize,
    pub name: &'t str,
    /// Of the words that differ. While it stays the same, the variable is not looked at again.
    pub digest: u64,
    pub parts: VariableParts,
}

#[derive(Clone, Copy)]
pub struct TrackedFrame {
    /// Counts all frames, so a callee's is higher than its caller's.
    pub serial: u64,
    /// Where its variables start in `TrackedStack::variables`.
    first_variable: usize,
    /// Variables that are declared on this line or later have been watched from their start.
    pub watched_from_line: u32,
    first_row: u64,
    /// The first row in which its current statement was running.
    statement_row: u64,
}

/// Follows the good run's stack.
#[derive(Default)]
pub struct TrackedStack<'t> {
    frames: Vec<TrackedFrame>,
    /// Those of the outermost frame first.
    variables: Vec<DifferingVariable<'t>>,
    last_serial: u64,
}

impl<'t> TrackedStack<'t> {
    #[inline]
    pub fn close_frames(&mut self, kept: usize) {
        if let Some(frame) = self.frames.get(kept) {
            self.variables.truncate(frame.first_variable);
            self.frames.truncate(kept);
        }
    }

    /// Closes and opens frames until that of the event is the innermost, and returns it.
    #[inline]
    pub fn enter(&mut self, event: TaskEvent, row: u64) -> TrackedFrame {
        if self.frames.len() != event.depth || event.kept != event.depth {
            self.close_frames(event.kept);
            self.open_frames(event, row);
        }
        self.frames[event.depth - 1]
    }

    fn open_frames(&mut self, event: TaskEvent, row: u64) {
        let probe = event.probe;
        let is_start = probe.site.entry
            || !probe.inlined_into.is_empty()
            || probe.line <= probe.function_line.saturating_add(MAX_OPENING_LINES);
        while self.frames.len() < event.depth {
            let is_watched_whole = is_start || self.frames.len() < event.kept;
            self.last_serial += 1;
            self.frames.push(TrackedFrame {
                serial: self.last_serial,
                first_variable: self.variables.len(),
                watched_from_line: if is_watched_whole { 0 } else { probe.line },
                first_row: row,
                statement_row: row,
            });
        }
    }

    /// The innermost frame's variables have been compared in this row, and its statement now runs.
    #[inline]
    pub fn begin_statement(&mut self, row: u64) {
        if let Some(frame) = self.frames.last_mut() {
            frame.statement_row = row + 1;
        }
    }

    /// The variables of the innermost frame.
    pub fn innermost(&self) -> &[DifferingVariable<'t>] {
        match self.frames.last() {
            Some(frame) => &self.variables[frame.first_variable..],
            None => &[],
        }
    }

    /// `frame` must be the innermost, here and in the next two methods.
    #[inline]
    fn index_of(&self, id: usize, frame: TrackedFrame) -> Option<usize> {
        (frame.first_variable..self.variables.len()).find(|&index| self.variables[index].id == id)
    }

    pub fn get_mut(
        &mut self,
        id: usize,
        frame: TrackedFrame,
    ) -> Option<&mut DifferingVariable<'t>> {
        let index = self.index_of(id, frame)?;
        Some(&mut self.variables[index])
    }

    /// Forgets a variable's difference, if it had one.
    #[inline]
    pub fn reconverge(&mut self, id: usize, frame: TrackedFrame, ledger: &mut Ledger) {
        if let Some(index) = self.index_of(id, frame) {
            for part in self.variables.swap_remove(index).parts.judged() {
                part.reconverge(ledger);
            }
        }
    }

    /// Adds a variable to the innermost frame.
    pub fn add(&mut self, variable: DifferingVariable<'t>) {
        self.variables.push(variable);
    }

    /// The parts of the innermost variables, of whichever frames.
    pub fn nearby_parts(&self) -> impl Iterator<Item = &JudgedPart> {
        let nearby = self.variables.iter().rev().take(MAX_VARIABLES_SEARCHED);
        nearby.flat_map(|variable| variable.parts.judged())
    }

    /// The frame at `depth`, which counts from 1, as it runs `statement`. Depth 0 is untraced code.
    pub fn scope(
        &self,
        depth: usize,
        statement: Option<&'t KeyedProbe<'t>>,
    ) -> StatementScope<'_, 't> {
        let frame = depth
            .checked_sub(1)
            .and_then(|index| self.frames.get(index));
        let variables = match (frame, self.frames.get(depth)) {
            (Some(frame), Some(callee)) => {
                &self.variables[frame.first_variable..callee.first_variable]
            }
            (Some(frame), None) => &self.variables[frame.first_variable..],
            (None, _) => &[],
        };
        StatementScope {
            frame: frame.copied(),
            variables,
            statement,
        }
    }
}

/// A statement, with the variables of its frame that differ.
pub struct StatementScope<'a, 't> {
    pub frame: Option<TrackedFrame>,
    variables: &'a [DifferingVariable<'t>],
    pub statement: Option<&'t KeyedProbe<'t>>,
}

impl<'a, 't> StatementScope<'a, 't> {
    pub fn source(&self) -> Option<&'t str> {
        self.statement?.source()
    }

    /// Whether the statement was running in this row, which must not be a future one.
    pub fn was_running_in(&self, row: u64) -> bool {
        self.frame.is_some_and(|frame| row >= frame.statement_row)
    }

    /// Each with the name of its variable.
    fn parts(&self) -> impl Iterator<Item = (&'t str, &'a JudgedPart)> {
        self.variables.iter().flat_map(|variable| {
            let parts = variable.parts.judged().iter();
            parts.map(|part| (variable.name, part))
        })
    }

    pub fn has_noise(&self, noise: Noise) -> bool {
        self.parts()
            .any(|(_, part)| part.classification.noise() == Some(noise))
    }

    pub fn parts_read_by(&self, line: &str) -> impl Iterator<Item = &'a JudgedPart> {
        let reads = match self.statement.and_then(|statement| statement.language) {
            Some(_) => source::script_reads,
            None => source::reads,
        };
        self.parts()
            .filter(move |(variable, part)| reads(line, variable, &part.name))
            .map(|(_, part)| part)
    }

    /// The noise in a variable that `line` reads, if what is computed from it is noise too.
    pub fn noise_read_by(&self, line: &str) -> Option<Noise> {
        self.parts_read_by(line)
            .find_map(|part| match part.classification.noise()? {
                Noise::Pointer if number(&part.data.good).is_some() => Some(Noise::Pointer),
                noise if is_inherited_by_copies(noise) => Some(noise),
                _ => None,
            })
    }

    /// The earlier findings that what the statement did may follow from.
    pub fn reasons(&self, provenance: &Provenance, ledger: &Ledger) -> Vec<LinkReason> {
        let mut reasons = Vec::new();
        let latest = ledger.latest();
        if let Some(latest) = latest
            && self.was_running_in(latest.row)
        {
            let from = latest.finding;
            reasons.push(match ledger.findings()[from].finding.kind {
                FindingKind::Input => LinkReason::observed(from, "the statement asked for it"),
                _ => LinkReason::inferred(from, "it differed while the statement ran"),
            });
        }
        if let Some(line) = self.source() {
            let read = self
                .parts_read_by(line)
                .filter_map(|part| part.classification.finding());
            for from in read.take(MAX_LINKS) {
                reasons.push(LinkReason::observed(from, "the statement reads it"));
            }
            let assigned =
                source::names(line).filter_map(|(name, _)| provenance.assigned.get(name));
            for &from in assigned.take(MAX_LINKS) {
                reasons.push(LinkReason::inferred(
                    from,
                    "the statement names what was set there",
                ));
            }
            return reasons;
        }
        // Without the source, there is only nearness to go by.
        let in_frame = self
            .parts()
            .filter_map(|(_, part)| part.classification.finding());
        if let Some(from) = in_frame.max() {
            reasons.push(LinkReason::inferred(from, "it differs in the same frame"));
        } else if let (Some(latest), Some(frame)) = (latest, self.frame)
            && latest.row >= frame.first_row
            && reasons.is_empty()
        {
            reasons.push(LinkReason::inferred(
                latest.finding,
                "it came earlier in the same call",
            ));
        }
        reasons
    }
}

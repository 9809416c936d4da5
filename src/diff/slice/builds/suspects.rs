//! Ranks the edited lines of two builds by how near they are to the first wrong data.

use super::blame::{BlameWalk, Distance};
use super::edits::{LineChange, SourceEdits};
use super::facts::NameId;
use super::run::{BuildRun, LineKey, Witness, key_of};
use crate::base::{Pair, Side};
use crate::diff::slice::code::CodeLine;
use crate::diff::slice::statement::OwnStatement;
use crate::diff::slice::task::Step;
use indexmap::IndexMap;
use rustc_hash::FxHashSet;

/// A witness comes from an edit if one lies within this distance: a few statements, or a few branches.
const NEAR: Distance = 80;
/// Two builds seldom make quite the same number of stores on their way to one point. They may differ by
/// this many, and by one in `NEARBY_SHARE`.
const NEARBY_STORES: usize = 16;
const NEARBY_SHARE: usize = 5;

// What is added to the distance of a line's step.

/// For each inlined call between the step and the line.
const INLINED_CALL: Distance = 2;
/// Each time that the number of the line's earlier, harmless runs doubles.
const RAN_WITHOUT_HARM: Distance = 4;
/// For a line of another function than that in which the wrong data first shows.
const OTHER_FUNCTION: Distance = 8;
/// For a line that only defines a name of the step's line. The compiler may have left it no instruction
/// of its own, as it does with a constant.
const FOLDED_DEFINITION: Distance = 10;
/// For the witness's own statement, if an earlier value or branch is a better place to start from.
const LATER_START: Distance = 15;
/// For any other edit of the step's function. It may be a test that returns early, or a store that is
/// missing, and nothing depends on those.
const SAME_FUNCTION: Distance = 45;
/// For the line that allocated the witness's block, if the other run makes no such store. Every address in a block
/// depends on that line, but it does not choose among them.
const ALLOCATES_BLOCK: Distance = 40;
/// For a line in which only a name was changed.
const ONLY_RENAMED: Distance = 100;
/// For a line of the run that has no witness, if the other has one.
const NO_WITNESS: Distance = 100;
/// The distance of an edit that matters to the symptom, but that no walk has come to.
const FAR: Distance = 10_000;

pub struct SuspectLine<'a> {
    pub side: Side,
    pub step: Step,
    pub line: CodeLine<'a>,
    distance: Distance,
}

pub struct EditRanking<'e, 'r, 'a> {
    pub runs: &'e Pair<BuildRun<'r, 'a>>,
    pub edits: &'e SourceEdits<'a>,
    /// By instruction, its innermost own function that both builds have.
    pub functions: &'e [Option<NameId>],
}

/// The nearest step of each line.
#[derive(Default)]
struct SuspectLines<'a>(IndexMap<(Side, LineKey), SuspectLine<'a>>);

impl<'a> SuspectLines<'a> {
    /// Returns whether the line is now nearer than it was.
    fn add(&mut self, suspect: SuspectLine<'a>) -> bool {
        let key = (suspect.side, key_of(suspect.line));
        let is_nearer = self
            .0
            .get(&key)
            .is_none_or(|known| known.distance > suspect.distance);
        if is_nearer {
            self.0.insert(key, suspect);
        }
        is_nearer
    }
}

impl<'a> EditRanking<'_, '_, 'a> {
    /// The likeliest first, and the witness of each run.
    pub fn rank(&self) -> (Vec<SuspectLine<'a>>, Pair<Option<Witness>>) {
        let witnesses = self.first_witnesses();
        let mut lines = SuspectLines::default();
        for side in Side::BOTH {
            let lacks_witness = witnesses[side].is_none() && witnesses[side.other()].is_some();
            let base = if lacks_witness { NO_WITNESS } else { 0 };
            self.walk(side, witnesses, base..FAR, &mut lines);
        }
        for run in self.runs.iter() {
            let runs = run.runs_of_lines(run.task.len());
            for edit in &run.edits {
                let function = edit.line.function;
                if self
                    .runs
                    .any(|run| run.mattering_functions.contains(function))
                {
                    let count = runs.get(&key_of(edit.line)).copied().unwrap_or(1);
                    let doubt = if edit.matters { 0 } else { SAME_FUNCTION };
                    let distance = FAR + doubt + count.ilog2() * RAN_WITHOUT_HARM;
                    self.add(&mut lines, run.side, edit.step, edit.line, distance);
                }
            }
        }
        let mut suspects: Vec<SuspectLine> = lines.0.into_values().collect();
        suspects.sort_by_key(|it| (it.distance, it.side == Side::Good));
        (suspects, witnesses)
    }

    /// The earliest witness of either run that has an edit near it, and the other run's store to the
    /// same place if that comes at about the same time.
    fn first_witnesses(&self) -> Pair<Option<Witness>> {
        let mut all: Vec<(Side, Witness)> = Vec::new();
        for run in [&self.runs.bad, &self.runs.good] {
            all.extend(run.witnesses.iter().map(|&witness| (run.side, witness)));
        }
        all.sort_by_key(|(_, witness)| witness.index);
        for (side, witness) in all {
            let (run, other) = (&self.runs[side], &self.runs[side.other()]);
            let counterpart = self.counterpart(side, witness);
            let stored = |run: &BuildRun, it| run.facts.stored_bytes(run.task, run.step_of(it));
            if counterpart.is_some_and(|it| stored(other, it) == stored(run, witness)) {
                continue;
            }
            let witnesses = Pair::seen_from(side, Some(witness), counterpart);
            let mut lines = SuspectLines::default();
            for side in Side::BOTH
                .into_iter()
                .filter(|&side| witnesses[side].is_some())
            {
                self.walk(side, witnesses, 0..NEAR, &mut lines);
            }
            let place = run.task.place(run.step_of(witness));
            tracing::debug!(?side, ?witness, place, edits = lines.0.len(), "a witness");
            if !lines.0.is_empty() {
                return witnesses;
            }
        }
        Pair::default()
    }

    /// The other run's store to the witness's byte that has as many before it, if that comes at about
    /// the same point of its run.
    fn counterpart(&self, side: Side, witness: Witness) -> Option<Witness> {
        let own = self.runs[side].facts.stores_to(witness.byte);
        let earlier = own.take_while(|&index| index < witness.index).count();
        let index = self.runs[side.other()]
            .facts
            .stores_to(witness.byte)
            .nth(earlier)?;
        let is_near = index.abs_diff(witness.index) <= NEARBY_STORES + witness.index / NEARBY_SHARE;
        is_near.then_some(Witness { index, ..witness })
    }

    /// Adds a line if it is, or may be, an edit.
    fn add(
        &self,
        lines: &mut SuspectLines<'a>,
        side: Side,
        step: Step,
        line: CodeLine<'a>,
        distance: Distance,
    ) -> bool {
        let doubt = match self.edits.change(side, line) {
            LineChange::Edited(_) => 0,
            LineChange::Renamed(_) => ONLY_RENAMED,
            LineChange::Unknown | LineChange::Same(_)
                if self.runs.all(|it| it.edits.is_empty()) =>
            {
                0
            }
            LineChange::Unknown | LineChange::Same(_) => return false,
        };
        lines.add(SuspectLine {
            side,
            step,
            line,
            distance: distance + doubt,
        })
    }

    /// Adds the lines on which a witness depends, or without one the symptom. Their distances start at
    /// the start of `reach`.
    fn walk(
        &self,
        side: Side,
        witnesses: Pair<Option<Witness>>,
        reach: std::ops::Range<Distance>,
        lines: &mut SuspectLines<'a>,
    ) {
        let (run, witness) = (&self.runs[side], witnesses[side]);
        let Some(start) = witness.map(|it| run.step_of(it)).or(run.symptom) else {
            return;
        };
        let walk = BlameWalk {
            task: run.task,
            control: &run.control,
            functions: self.functions,
            own_facts: run.facts,
            other_facts: self.runs[side.other()].facts,
        };
        let mut source = walk.source_of_wrong_values(start);
        if source == start {
            source = witness
                .and_then(|it| self.decider(side, it))
                .unwrap_or(start);
        }
        let starts = [(source, reach.start), (start, reach.start + LATER_START)];
        let source_function = OwnStatement::of(run.task, source).map(|it| it.line.function);
        // Only the final ranking is worth a pass over the run.
        let mut earlier_runs = Default::default();
        if reach.end == FAR {
            earlier_runs = run.runs_of_lines(source);
        }
        let right_until = if witness.is_some() { start } else { 0 };
        let one_sided = witness.filter(|_| witnesses[side.other()].is_none());
        let allocation = one_sided.and_then(|it| run.facts.stores[it.index].allocation);
        let allocating_line =
            allocation.and_then(|it| Some(key_of(OwnStatement::of(run.task, it)?.line)));
        let mut seen_lines = FxHashSet::default();
        let mut seen_functions = FxHashSet::default();
        walk.walk(&starts, right_until, reach.end, |step, distance| {
            let own = run
                .task
                .code
                .lines_of(run.task.instruction(step))
                .filter(CodeLine::is_own);
            for (depth, line) in (0..).zip(own).filter(|_| run.is_in_own_build(step)) {
                if !seen_lines.insert((key_of(line), depth)) {
                    continue;
                }
                let mut distance = distance + depth * INLINED_CALL;
                if Some(line.function) != source_function {
                    distance += OTHER_FUNCTION;
                }
                if Some(key_of(line)) == allocating_line {
                    distance += ALLOCATES_BLOCK;
                }
                let runs = earlier_runs.get(&key_of(line)).copied().unwrap_or(1u32);
                let with_runs = distance + runs.ilog2() * RAN_WITHOUT_HARM;
                self.add(lines, side, step, line, with_runs);
                for number in self.edits.definitions_used_by(side, line) {
                    self.add(
                        lines,
                        side,
                        step,
                        CodeLine { number, ..line },
                        with_runs + FOLDED_DEFINITION,
                    );
                }
                if distance + SAME_FUNCTION <= reach.end && seen_functions.insert(line.function) {
                    self.add_edits_of(line.function, with_runs + SAME_FUNCTION, lines);
                }
            }
        });
    }

    fn add_edits_of(&self, function: &str, distance: Distance, lines: &mut SuspectLines<'a>) {
        for run in self.runs.iter() {
            for edit in run
                .edits
                .iter()
                .filter(|edit| edit.line.function == function)
            {
                self.add(lines, run.side, edit.step, edit.line, distance);
            }
        }
    }

    /// If the other run stores to the witness's place from other code: the earliest branch since the
    /// last right store that led to the witness.
    fn decider(&self, side: Side, witness: Witness) -> Option<Step> {
        let (run, other) = (&self.runs[side], &self.runs[side.other()]);
        let functions = |run: &BuildRun, index: usize| {
            let statement = OwnStatement::of(run.task, run.facts.stores[index].step)?;
            let mut stack = statement.stack(run.task);
            stack.sort();
            stack.dedup();
            Some(stack)
        };
        let counterpart = self.counterpart(side, witness)?.index;
        if functions(run, witness.index) == functions(other, counterpart) {
            return None;
        }
        let mut earlier = run.facts.stores[..witness.index].iter().rev();
        let since = earlier
            .find(|it| it.start.owner == witness.byte.owner)?
            .step;
        let first = run.control.of_step(run.step_of(witness));
        let parents = std::iter::successors(first, |&step| run.control.of_step(step));
        parents.take_while(|&step| step > since).last()
    }
}

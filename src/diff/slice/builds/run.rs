//! One of two runs of different builds: what its symptom depends on, and what it stores wrongly.

use super::control::{ControlParents, OtherWay};
use super::edits::{LineChange, SourceEdits};
use super::facts::{DataFacts, HistoryReader, NamedByte};
use super::reach::depended_on;
use crate::base::{Pair, Side};
use crate::diff::slice::code::CodeLine;
use crate::diff::slice::symptom::Symptom;
use crate::diff::slice::task::Step;
use crate::diff::slice::writers::{IndexedTask, Writer};
use rustc_hash::{FxHashMap, FxHashSet};

/// Some witnesses come from no edit, as where a table is ordered by addresses. This many are tried.
const MAX_WITNESSES: usize = 40;
/// Few columns of numbers are wider.
const MAX_PADDING_BYTES: u64 = 16;

/// A file's index and a line's number.
pub type LineKey = (Option<u32>, u32);

pub fn key_of(line: CodeLine) -> LineKey {
    (line.file_index, line.number)
}

/// A store of a value that the other run does not store there.
#[derive(Clone, Copy, Debug)]
pub struct Witness {
    /// Among the stores of its run.
    pub index: usize,
    pub byte: NamedByte,
}

/// An edited line that has run.
pub struct RunEdit<'a> {
    pub line: CodeLine<'a>,
    /// Its first step.
    pub step: Step,
    /// The symptom depends on one of its steps.
    pub matters: bool,
}

pub struct BuildRun<'r, 'a> {
    pub side: Side,
    pub task: &'r IndexedTask<'a>,
    pub facts: &'r DataFacts,
    pub control: ControlParents,
    /// Where the symptom's value was made, or else where it shows. The good run may have no such step.
    pub symptom: Option<Step>,
    /// The first of each instruction, in order of time.
    pub witnesses: Vec<Witness>,
    /// In order of time.
    pub edits: Vec<RunEdit<'a>>,
    /// The own functions on which the symptom depends.
    pub mattering_functions: FxHashSet<&'a str>,
}

impl<'r, 'a> BuildRun<'r, 'a> {
    pub fn new(
        side: Side,
        tasks: Pair<&'r IndexedTask<'a>>,
        facts: &'r Pair<DataFacts>,
        edits: &SourceEdits,
        symptom: &Symptom,
    ) -> BuildRun<'r, 'a> {
        let task = tasks[side];
        let mut run = BuildRun {
            side,
            task,
            facts: &facts[side],
            control: control_parents(side, tasks, edits),
            symptom: symptom_step(side, task, symptom),
            witnesses: Vec::new(),
            edits: Vec::new(),
            mattering_functions: FxHashSet::default(),
        };
        let matters = depended_on(task, &run.control, run.symptom.unwrap_or(task.len() - 1));
        run.find_edits(edits, &matters);
        // Nothing can be wrong before an edited line has run, unless the edits are not known.
        let start = run.edits.first().map_or(0, |edit| edit.step);
        run.find_witnesses(&facts[side.other()], &matters, start);
        run
    }

    pub fn step_of(&self, witness: Witness) -> Step {
        self.facts.stores[witness.index].step
    }

    /// Whether the step is in a module of which the other run has another build.
    pub fn is_in_own_build(&self, step: Step) -> bool {
        !self
            .task
            .code
            .module_of(self.task.instruction(step))
            .has_run[self.side.other()]
    }

    fn find_edits(&mut self, edits: &SourceEdits, matters: &[bool]) {
        let code = self.task.code;
        // By instruction, its first step, and whether any of its steps matters.
        let mut runs: Vec<Option<(Step, bool)>> = vec![None; code.instructions.len()];
        for step in 0..self.task.len() {
            runs[self.task.id(step) as usize]
                .get_or_insert((step, false))
                .1 |= matters[step as usize];
        }
        let mut runs: Vec<(Step, bool)> = runs.into_iter().flatten().collect();
        runs.retain(|&(step, _)| self.is_in_own_build(step));
        runs.sort_unstable();
        let mut indexes: FxHashMap<LineKey, usize> = FxHashMap::default();
        let mut has_definitions_of: FxHashSet<(LineKey, bool)> = FxHashSet::default();
        for (step, matters) in runs {
            for line in code
                .lines_of(self.task.instruction(step))
                .filter(CodeLine::is_own)
            {
                if !has_definitions_of.insert((key_of(line), matters)) {
                    continue;
                }
                if matters {
                    self.mattering_functions.insert(line.function);
                }
                let mut numbers = edits.definitions_used_by(self.side, line);
                numbers.extend(
                    edits
                        .change(self.side, line)
                        .is_edit()
                        .then_some(line.number),
                );
                for line in numbers
                    .into_iter()
                    .map(|number| CodeLine { number, ..line })
                {
                    let index = *indexes.entry(key_of(line)).or_insert(self.edits.len());
                    match self.edits.get_mut(index) {
                        Some(known) => known.matters |= matters,
                        None => self.edits.push(RunEdit {
                            line,
                            step,
                            matters,
                        }),
                    }
                }
            }
        }
    }

    fn find_witnesses(&mut self, other: &DataFacts, matters: &[bool], start: Step) {
        // What the good run stores after the bad one has ended is no difference.
        let comparable = match self.side {
            Side::Good => other.stores.len() + 1,
            Side::Bad => usize::MAX,
        };
        let mut history = HistoryReader::new(other);
        let mut instructions = FxHashSet::default();
        for (index, store) in self.facts.stores.iter().enumerate().take(comparable) {
            let mut first_new = None;
            let bytes = self.facts.stored_bytes(self.task, store.step);
            for (offset, value) in (store.start.offset..).zip(bytes) {
                let byte = NamedByte {
                    offset,
                    ..store.start
                };
                if history.is_new(byte, value) {
                    first_new.get_or_insert(byte);
                }
            }
            if let Some(byte) = first_new
                && store.step >= start
                && matters[store.step as usize]
                && instructions.insert(self.task.id(store.step))
            {
                self.witnesses.push(Witness { index, byte });
            }
            if self.witnesses.len() == MAX_WITNESSES {
                return;
            }
        }
    }

    /// How often each line ran before a step: its instructions' most runs, for each place where it is
    /// inlined.
    pub fn runs_of_lines(&self, end: Step) -> FxHashMap<LineKey, u32> {
        let code = self.task.code;
        let mut counts = vec![0u32; code.instructions.len()];
        for step in 0..end {
            counts[self.task.id(step) as usize] += 1;
        }
        let mut by_instance: FxHashMap<Vec<LineKey>, u32> = FxHashMap::default();
        for (instruction, &count) in code.instructions.iter().zip(&counts).filter(|it| *it.1 > 0) {
            let own = code.lines_of(instruction).filter(CodeLine::is_own);
            let lines: Vec<LineKey> = own.map(key_of).collect();
            for depth in 0..lines.len() {
                let most = by_instance.entry(lines[depth..].to_vec()).or_default();
                *most = count.max(*most);
            }
        }
        let mut runs = FxHashMap::default();
        for (lines, count) in by_instance {
            *runs.entry(lines[0]).or_default() += count;
        }
        runs
    }
}

fn symptom_step(side: Side, task: &IndexedTask, symptom: &Symptom) -> Option<Step> {
    match symptom {
        Symptom::Crash { step, .. } => (side == Side::Bad).then_some(*step),
        Symptom::Status { steps, .. } => Some(steps[side]),
        Symptom::Output { bytes, .. } => {
            let byte = bytes[side]?;
            // A library writes a number's sign and padding as constants. Its digits depend on it.
            let later = byte.addr..byte.addr.saturating_add(MAX_PADDING_BYTES);
            let mut writers = later.map(|addr| task.memory_writer(byte.step, addr));
            let first = writers.find(|&it| !matches!(task.byte_from(it), Some(b'-' | b' ')));
            match first.unwrap_or(Writer::Nobody) {
                Writer::Step(writer, _) => Some(writer),
                _ => Some(byte.step),
            }
        }
    }
}

/// The lines tell what the other run has made of each branch.
fn control_parents(side: Side, tasks: Pair<&IndexedTask>, edits: &SourceEdits) -> ControlParents {
    let task = tasks[side];
    let code = task.code;
    let mut run_by_other: FxHashSet<LineKey> = FxHashSet::default();
    for instruction in code.instructions.iter().filter(|it| it.side != side) {
        run_by_other.extend(code.lines_of(instruction).map(key_of));
    }
    let own_line = |step: Step| {
        let instruction = task.instruction(step);
        let is_in_own_build = !code.module_of(instruction).has_run[side.other()];
        code.lines_of(instruction)
            .find(CodeLine::is_own)
            .filter(|_| is_in_own_build)
    };
    let other_way = |branch: Step| {
        let Some(next) = own_line(branch + 1) else {
            return OtherWay::Unlikely;
        };
        let other_file = edits.other_file(side, next).map(|(index, _)| index);
        let LineChange::Same(number) = edits.change(side, next) else {
            return OtherWay::Possible;
        };
        if !run_by_other.contains(&(other_file, number)) {
            OtherWay::Taken
        } else if own_line(branch).is_some_and(|it| edits.change(side, it).is_edit()) {
            OtherWay::Possible
        } else {
            OtherWay::Unlikely
        }
    };
    let mut known = FxHashMap::default();
    ControlParents::of(task, tasks[side.other()], |branch| {
        *known
            .entry((task.id(branch), task.id(branch + 1)))
            .or_insert_with(|| other_way(branch))
    })
}

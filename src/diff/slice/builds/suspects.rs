//! Ranks the edited lines of two builds by how near they are to the first wrong data.

use super::blame::{BlameWalk, Distance};
use super::control::ControlParents;
use super::edits::{LineChange, SourceEdits};
use super::facts::{DataFacts, HistoryReader, NameId, NamedByte, NamedStore, SharedNames};
use super::reach::depended_on;
use crate::base::{Pair, Side, escaped};
use crate::diff::report::model::{Finding, FindingKind};
use crate::diff::slice::code::{CodeLine, JointCode};
use crate::diff::slice::lift::{ChainLink, LinkEffect, PathLifter};
use crate::diff::slice::statement::{OwnStatement, location_of, shown_source};
use crate::diff::slice::symptom::Symptom;
use crate::diff::slice::task::Step;
use crate::diff::slice::writers::{IndexedTask, Writer};
use indexmap::IndexMap;
use rustc_hash::{FxHashMap, FxHashSet};

/// A report names this many edits besides the likeliest.
const OTHER_SUSPECTS: usize = 4;
/// Added for a line in which only a name was changed.
const ONLY_RENAMED: Distance = 100;
/// Added for a line that was not edited, but may be where a changed header or flag shows.
const NOT_EDITED: Distance = 1000;
/// Added for each inlined call between a step and the edited line.
const INLINED_CALL: Distance = 2;
/// Added for a line of another function than that in which the wrong data first shows.
const OTHER_FUNCTION: Distance = 8;
/// Added each time that the number of a line's earlier, harmless runs doubles.
const RAN_WITHOUT_HARM: Distance = 4;
/// Added for an edited line that only defines a name of the step's line. The compiler may have left it
/// no instruction of its own, as it does with a constant.
const FOLDED_DEFINITION: Distance = 10;
/// Added for all lines of the run whose witness comes later, or which has none.
const LATER_WITNESS: Distance = 6;
/// Added for the lines of a witness's own statement if both runs store something else at one place,
/// and do it from different lines. Which statement ran is then the question.
const OTHER_STATEMENT: Distance = 15;
/// Two builds seldom make quite the same number of stores on their way to one point.
const NEARBY_STORES: usize = 16;

pub struct EditChain {
    pub links: Vec<ChainLink>,
    /// Other edits on which the symptom depends, the likeliest first.
    pub others: Vec<Finding>,
}

/// One run, analysed.
struct BuildRun<'r, 'a> {
    side: Side,
    task: &'r IndexedTask<'a>,
    facts: &'r DataFacts,
    control: ControlParents,
    /// Where the symptom's value was made, or else where it shows.
    symptom: Option<Step>,
    /// An index into the stores of `facts`, and the first byte of that store which is new.
    witness: Option<(usize, NamedByte)>,
}

struct SuspectLine<'a> {
    side: Side,
    step: Step,
    line: CodeLine<'a>,
    distance: Distance,
}

/// A file's index and a line's number.
type LineKey = (Option<u32>, u32);

fn key_of(line: CodeLine) -> LineKey {
    (line.file_index, line.number)
}

/// `None` unless the tasks run different builds of code that has lines.
pub fn find_edit<'a>(tasks: Pair<&IndexedTask<'a>>, symptom: &Symptom) -> Option<EditChain> {
    let code = tasks.bad.code;
    let names = shared_names(code)?;
    let edits = SourceEdits::of(code);
    let function_of = |instruction| {
        let mut own = code.lines_of(instruction).filter(CodeLine::is_own);
        own.find_map(|it| Some(names.0.get_index_of(it.function)? as NameId))
    };
    let functions: Vec<Option<NameId>> = code.instructions.iter().map(function_of).collect();
    let facts_of = |side: Side| DataFacts::of(tasks[side], &names, &functions);
    let (good, bad) = rayon::join(|| facts_of(Side::Good), || facts_of(Side::Bad));
    let facts = Pair::new(good, bad);
    let mut runs = Pair::of(|side| BuildRun::new(side, tasks[side], &facts, &edits, symptom));
    for side in Side::BOTH {
        if let Some((index, byte)) = runs[side.other()].witness {
            runs[side].move_witness_back(index, byte);
        }
    }

    let mut suspects = Vec::new();
    for run in runs.iter() {
        let walk = BlameWalk {
            task: run.task,
            control: &run.control,
            functions: &functions,
            own_facts: run.facts,
            other_facts: &facts[run.side.other()],
        };
        suspects.extend(run.suspects(&walk, &runs[run.side.other()], &edits));
    }
    suspects.sort_by_key(|it| (it.distance, it.side == Side::Good));
    if suspects.first()?.distance < NOT_EDITED {
        suspects.retain(|it| it.distance < NOT_EDITED);
    }

    let lifter = PathLifter {
        tasks: tasks.map(|task| &**task),
    };
    let mut findings: Vec<Finding> = Vec::new();
    for suspect in &suspects {
        tracing::debug!(?suspect.side, suspect.line.number, suspect.distance, "an edit");
        let finding = edit_finding(&lifter, &edits, suspect);
        let place = |it: &Finding| {
            let place = it.location.as_ref().map(|at| (at.function.clone(), at.line));
            place.map(|(function, line)| (function, it.bad_line.unwrap_or(line)))
        };
        if findings.iter().all(|known| place(known) != place(&finding)) {
            findings.push(finding);
        }
        if findings.len() > OTHER_SUSPECTS {
            break;
        }
    }
    let mut others = findings.into_iter();
    let mut links = vec![ChainLink::new(others.next()?, LinkEffect::Edits)];
    links.extend(witness_link(&lifter, &runs, suspects[0].side, &names));
    links.extend(lifter.symptom_alone(symptom));
    Some(EditChain {
        links,
        others: others.collect(),
    })
}

/// The own functions that ran, and the global variables, of the modules in which the runs differ.
fn shared_names(code: &JointCode) -> Option<SharedNames<'_>> {
    let mut names: Pair<FxHashSet<&str>> = Pair::default();
    let mut has_own_build = Pair::new(false, false);
    for side in Side::BOTH {
        for module in code.modules.iter().filter(|it| it.has_run[side]) {
            has_own_build[side] |= module.module.has_own_lines && !module.has_run[side.other()];
            names[side].extend(module.module.globals.iter().map(|(name, _)| name.as_str()));
        }
        for instruction in &code.instructions {
            if code.module_of(instruction).has_run[side] {
                let own = code.lines_of(instruction).filter(CodeLine::is_own);
                names[side].extend(own.map(|it| it.function));
            }
        }
    }
    let shared = names.good.intersection(&names.bad).copied();
    has_own_build.all(|&it| it).then(|| SharedNames(shared.collect()))
}

impl<'r, 'a> BuildRun<'r, 'a> {
    fn new(
        side: Side,
        task: &'r IndexedTask<'a>,
        facts: &'r Pair<DataFacts>,
        edits: &SourceEdits,
        symptom: &Symptom,
    ) -> BuildRun<'r, 'a> {
        let code = task.code;
        let mut run_by_other: FxHashSet<LineKey> = FxHashSet::default();
        for instruction in code.instructions.iter().filter(|it| it.side != side) {
            run_by_other.extend(code.lines_of(instruction).map(key_of));
        }
        let control = ControlParents::of(task, |next| {
            let instruction = task.instruction(next);
            let own = code.lines_of(instruction).find(CodeLine::is_own);
            let Some(line) = own.filter(|_| !code.module_of(instruction).has_run[side.other()]) else {
                return false;
            };
            let other_file = edits.other_file(side, line).map(|(index, _)| index);
            let is_run_by_other = match edits.change(side, line) {
                LineChange::Same(number) => run_by_other.contains(&(other_file, number)),
                _ => false,
            };
            let branch = code.lines_of(task.instruction(next - 1)).find(CodeLine::is_own);
            !is_run_by_other || branch.is_some_and(|it| !matches!(edits.change(side, it), LineChange::Same(_)))
        });
        let mut run = BuildRun {
            side,
            task,
            facts: &facts[side],
            control,
            symptom: None,
            witness: None,
        };
        let (step, byte) = match symptom {
            Symptom::Crash { step, .. } if side == Side::Bad => (*step, None),
            Symptom::Crash { .. } => (task.len() - 1, None),
            Symptom::Status { steps, .. } => (steps[side], None),
            Symptom::Output { bytes, .. } => match bytes[side] {
                Some(byte) => (byte.step, Some(byte.addr)),
                None => return run,
            },
        };
        run.symptom = match byte.map(|addr| task.memory_writer(step, addr)) {
            Some(Writer::Step(writer, _)) => Some(writer),
            _ => Some(step).filter(|_| side == Side::Bad || !matches!(symptom, Symptom::Crash { .. })),
        };
        let matters = depended_on(task, &run.control, run.symptom.unwrap_or(step), None);
        // What the good run stores after the bad one has ended is no difference.
        let comparable = facts[side.other()].stores.len() + 1;
        let stores = run.facts.stores.iter().enumerate();
        let mut needed = stores.take(if side == Side::Good { comparable } else { usize::MAX });
        let mut history = HistoryReader::new(&facts[side.other()]);
        run.witness = needed.find_map(|(index, store)| {
            let mut first_new = None;
            for (offset, value) in (store.start.offset..).zip(run.facts.stored_bytes(task, store.step)) {
                let byte = NamedByte { offset, ..store.start };
                if history.is_new(byte, value) {
                    first_new.get_or_insert(byte);
                }
            }
            Some((index, first_new.filter(|_| matters[store.step as usize])?))
        });
        if let Some(store) = run.witness_store() {
            tracing::debug!(?side, ?run.witness, place = task.place(store.step), "a witness");
        }
        run
    }

    fn witness_store(&self) -> Option<&'r NamedStore> {
        Some(&self.facts.stores[self.witness?.0])
    }

    /// Takes its own store to the place of the other run's witness, if that comes at about the same
    /// time and before its own witness. Its value may have looked right by chance.
    fn move_witness_back(&mut self, other_index: usize, byte: NamedByte) {
        if let Some(index) = self.index_of_store_to(byte, other_index)
            && index.abs_diff(other_index) <= NEARBY_STORES
            && self.witness.is_none_or(|(own, _)| index < own)
        {
            self.witness = Some((index, byte));
        }
    }

    /// This run's store to a byte that is nearest in time to the other run's store with this index.
    fn store_to(&self, byte: NamedByte, near: usize) -> Option<&'r NamedStore> {
        Some(&self.facts.stores[self.index_of_store_to(byte, near)?])
    }

    fn index_of_store_to(&self, byte: NamedByte, near: usize) -> Option<usize> {
        let covers = |store: &NamedStore| {
            let offsets = store.start.offset..store.start.offset.saturating_add(store.len.into());
            store.start.owner == byte.owner && offsets.contains(&byte.offset)
        };
        let all = self.facts.stores.iter().enumerate().filter(|(_, store)| covers(store));
        Some(all.min_by_key(|(index, _)| index.abs_diff(near))?.0)
    }

    fn suspects(&self, walk: &BlameWalk, other: &BuildRun, edits: &SourceEdits) -> Vec<SuspectLine<'a>> {
        let Some(start) = self.witness_store().map(|it| it.step).or(self.symptom) else {
            return Vec::new();
        };
        let is_later = match (self.witness, other.witness) {
            (Some((own, byte)), Some((other, other_byte))) => own > other && byte != other_byte,
            (own, other) => own.is_none() && other.is_some(),
        };
        let mut base = if is_later { LATER_WITNESS } else { 0 };
        if self.witness.is_none() && other.witness.is_some() {
            base += ONLY_RENAMED;
        }
        let source = walk.source_of_wrong_values(start);
        let mut starts = vec![(source, base), (start, base + OTHER_STATEMENT)];
        if source == start && let Some(decider) = self.decider(other) {
            starts = vec![(decider, base), (start, base + OTHER_STATEMENT)];
        }
        tracing::debug!(?self.side, start = self.task.place(starts[0].0), "looking for edits");

        let code = self.task.code;
        let start_function = OwnStatement::of(self.task, starts[0].0).map(|it| it.line.function);
        let earlier_runs = self.runs_of_lines(source);
        let mut nearest: IndexMap<LineKey, SuspectLine> = IndexMap::new();
        let right_until = if self.witness.is_some() { start } else { 0 };
        let are_edits_known = !edits.are_none();
        walk.walk(&starts, right_until, |step, distance| {
            let instruction = self.task.instruction(step);
            if code.module_of(instruction).has_run[self.side.other()] {
                return;
            }
            let own_lines = code.lines_of(instruction).filter(CodeLine::is_own);
            for (depth, line) in (0..).zip(own_lines) {
                let runs = earlier_runs.get(&key_of(line)).copied().unwrap_or(1);
                let mut distance = distance + depth * INLINED_CALL + runs.ilog2() * RAN_WITHOUT_HARM;
                if Some(line.function) != start_function {
                    distance += OTHER_FUNCTION;
                }
                let mut add = |line: CodeLine<'a>, distance: Distance| {
                    let doubt = match edits.change(self.side, line) {
                        LineChange::Edited(_) | LineChange::Unknown => 0,
                        LineChange::Renamed(_) => ONLY_RENAMED,
                        LineChange::Same(_) if are_edits_known => NOT_EDITED,
                        LineChange::Same(_) => 0,
                    };
                    let (side, distance) = (self.side, distance + doubt);
                    let is_nearer = nearest.get(&key_of(line)).is_none_or(|it| it.distance > distance);
                    if is_nearer {
                        nearest.insert(key_of(line), SuspectLine { side, step, line, distance });
                    }
                    is_nearer
                };
                if add(line, distance) {
                    for number in edits.definitions_used_by(self.side, line) {
                        add(CodeLine { number, ..line }, distance + FOLDED_DEFINITION);
                    }
                }
            }
        });
        nearest.into_values().collect()
    }

    /// How often each line ran before a step: its instructions' most runs, for each place where it is
    /// inlined.
    fn runs_of_lines(&self, end: Step) -> FxHashMap<LineKey, u32> {
        let code = self.task.code;
        let mut counts = vec![0u32; code.instructions.len()];
        for step in 0..end {
            counts[self.task.id(step) as usize] += 1;
        }
        let mut by_instance: FxHashMap<Vec<LineKey>, u32> = FxHashMap::default();
        for (instruction, &count) in code.instructions.iter().zip(&counts).filter(|it| *it.1 > 0) {
            let lines: Vec<LineKey> = code.lines_of(instruction).filter(CodeLine::is_own).map(key_of).collect();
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

    /// If the other run stores to the witness's place from other code: the earliest branch since the
    /// last right store that led to the witness.
    fn decider(&self, other: &BuildRun) -> Option<Step> {
        let (index, byte) = self.witness?;
        let store = self.witness_store()?;
        let functions = |run: &BuildRun, step: Step| {
            let statement = OwnStatement::of(run.task, step)?;
            let mut stack = statement.stack(run.task);
            stack.sort();
            stack.dedup();
            Some(stack)
        };
        if functions(self, store.step) == functions(other, other.store_to(byte, index)?.step) {
            return None;
        }
        let earlier = self.facts.stores[..index].iter().rev();
        let since = earlier.filter(|it| it.start.owner == byte.owner).map(|it| it.step).next()?;
        let parents = std::iter::successors(self.control.of_step(store.step), |&it| self.control.of_step(it));
        parents.take_while(|&step| step > since).last()
    }
}

/// It has the two texts of the line as its values.
fn edit_finding(lifter: &PathLifter, edits: &SourceEdits, suspect: &SuspectLine) -> Finding {
    let SuspectLine {
        side, step, line, ..
    } = *suspect;
    let task = lifter.tasks[side];
    let statement = OwnStatement {
        line,
        step,
        callee: None,
    };
    let mut finding = lifter.finding(FindingKind::Flow, side, &statement);
    let inner = finding.stack.iter().position(|name| *name == escaped(line.function));
    finding.stack.drain(..inner.unwrap_or(0));
    let change = edits.change(side, line);
    let other_number = match change {
        LineChange::Same(number) | LineChange::Renamed(number) => Some(number),
        LineChange::Edited(number) => number,
        LineChange::Unknown => None,
    };
    let other_file = edits.other_file(side, line).map(|(_, file)| file);
    let other_text = other_number.and_then(|number| {
        other_file?.text.as_ref()?.lines().nth(number as usize - 1)
    });
    let (own, other, detail) = match (change, line.text(), other_text) {
        (LineChange::Edited(_) | LineChange::Renamed(_), Some(own), other) => {
            let other = other.map_or("has no such line".to_owned(), shown_source);
            (shown_source(own), other, "this line was edited")
        }
        (LineChange::Same(_), ..) => (
            "computes the first value that differs".to_owned(),
            "has the same line".to_owned(),
            "this line was not edited, so look at its macros and types, and at the compiler's flags",
        ),
        _ => (
            "computes the first value that differs".to_owned(),
            "has another build of it".to_owned(),
            "without the source of both builds, it is not known whether this line was edited",
        ),
    };
    let texts = Pair::seen_from(side, own, other);
    (finding.good, finding.bad) = (texts.good, texts.bad);
    finding.detail = Some(detail.to_owned());
    finding.is_edit = matches!(change, LineChange::Edited(_) | LineChange::Renamed(_));
    // A finding stands in the good build, unless only the bad one has its line.
    let module = &task.code.module_of(task.instruction(step)).module.path;
    let mut place = location_of(line, module);
    match (side, other_number, other_file) {
        (Side::Good, bad_line, _) => finding.bad_line = bad_line,
        (Side::Bad, Some(number), Some(file)) => {
            finding.bad_line = Some(place.line);
            place.file = escaped(&file.path);
            place.line = number;
            place.source = other_text.map(shown_source);
        }
        _ => {}
    }
    finding.location = Some(place);
    finding
}

/// The first store that differs, with what each run stores there.
fn witness_link(lifter: &PathLifter, runs: &Pair<BuildRun>, side: Side, names: &SharedNames) -> Option<ChainLink> {
    let run = &runs[side];
    let (index, byte) = run.witness?;
    let store = run.witness_store()?;
    let statement = OwnStatement::of(run.task, store.step)?;
    let mut finding = lifter.finding(FindingKind::Value, side, &statement);
    let stores = Pair::seen_from(side, Some(store), runs[side.other()].store_to(byte, index));
    let shown = Pair::of(|side| {
        let Some(store) = stores[side] else {
            return "nothing".to_owned();
        };
        let bytes: Option<Vec<u8>> = runs[side].facts.stored_bytes(runs[side].task, store.step).into_iter().collect();
        match bytes {
            Some(bytes) if bytes.len() > size_of::<u64>() => format!("\"{}\"", crate::base::Bytes(bytes)),
            Some(bytes) => {
                let word = bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
                if bytes.len() == size_of::<i32>() { (word as i32).to_string() } else { (word as i64).to_string() }
            }
            None => "?".to_owned(),
        }
    });
    (finding.good, finding.bad) = (shown.good, shown.bad);
    let owner = escaped(names.0[byte.owner as usize]);
    let is_global = run.task.global_at(run.task.stored_range(store.step).start).is_some();
    finding.variable = Some(match store.start.offset {
        0 if is_global => owner,
        offset if is_global => format!("{owner}+{offset}"),
        offset => format!("byte {offset} of a block from {owner}"),
    });
    finding.detail = Some("the first stored value that differs".to_owned());
    let effect = LinkEffect::Computes;
    Some(ChainLink::new(finding, effect))
}

//! Makes a chain of the likeliest edit, the first wrong store and the symptom.

use super::edits::{LineChange, SourceEdits};
use super::facts::{DataFacts, MemoryOwner, NameId, SharedNames};
use super::run::{BuildRun, Witness};
use super::suspects::{EditRanking, SuspectLine};
use crate::base::{Bytes, Pair, Side, escaped};
use crate::diff::report::model::{Finding, FindingKind};
use crate::diff::slice::code::{CodeLine, JointCode};
use crate::diff::slice::lift::{ChainLink, LinkEffect, PathLifter};
use crate::diff::slice::statement::{OwnStatement, location_of, shown_source};
use crate::diff::slice::symptom::Symptom;
use crate::diff::slice::writers::IndexedTask;
use rustc_hash::FxHashSet;

/// A report names this many edits besides the likeliest.
const OTHER_SUSPECTS: usize = 4;

pub struct EditChain {
    pub links: Vec<ChainLink>,
    /// Other edits on which the symptom depends, the likeliest first.
    pub others: Vec<Finding>,
}

/// `None` unless the tasks run different builds of code that has lines.
pub fn find_edit(tasks: Pair<&IndexedTask>, symptom: &Symptom) -> Option<EditChain> {
    let code = tasks.bad.code;
    let names = shared_names(code)?;
    let edits = SourceEdits::of(code);
    let function_of = |instruction| {
        let mut own = code.lines_of(instruction).filter(CodeLine::is_own);
        own.find_map(|it| names.id_of(it.function))
    };
    let functions: Vec<Option<NameId>> = code.instructions.iter().map(function_of).collect();
    let facts = Pair::in_parallel(|side| DataFacts::of(tasks[side], &names, &functions));
    let runs = Pair::in_parallel(|side| BuildRun::new(side, tasks, &facts, &edits, symptom));
    let ranking = EditRanking {
        runs: &runs,
        edits: &edits,
        functions: &functions,
    };
    let (suspects, witnesses) = ranking.rank();
    tracing::debug!(
        edits = ?runs.each_ref().map(|run| run.edits.len()),
        functions = ?runs.each_ref().map(|run| run.mattering_functions.len()),
        suspects = suspects.len(),
        "ranked the edits that ran, in the functions on which the symptom depends"
    );

    let lifter = PathLifter {
        tasks: tasks.map(|task| &**task),
    };
    let mut findings: Vec<Finding> = Vec::new();
    let mut hunks = FxHashSet::default();
    for suspect in &suspects {
        let finding = edit_finding(&lifter, &edits, suspect);
        let place = finding.location.as_ref()?;
        // The two forms of a line are one edit.
        if hunks.insert((place.file.clone(), place.line, finding.bad_line)) {
            findings.push(finding);
        }
        if findings.len() > OTHER_SUSPECTS {
            break;
        }
    }
    let mut others = findings.into_iter();
    let mut links = vec![ChainLink::new(others.next()?, LinkEffect::Edits)];
    links.extend(witness_link(&lifter, &runs, witnesses, &names));
    links.extend(lifter.symptom_alone(symptom));
    Some(EditChain {
        links,
        others: others.collect(),
    })
}

/// The own functions that ran, and the global variables, that both runs have. `None` unless each has a
/// module with lines that the other lacks.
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
    has_own_build
        .all(|&it| it)
        .then(|| SharedNames(shared.collect()))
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
    let inner = finding
        .stack
        .iter()
        .position(|name| *name == escaped(line.function));
    finding.stack.drain(..inner.unwrap_or(0));
    let change = edits.change(side, line);
    let other_number = match change {
        LineChange::Same(number) | LineChange::Renamed(number) => Some(number),
        LineChange::Edited(number) => number,
        LineChange::Unknown => None,
    };
    let other_file = edits.other_file(side, line);
    let other = other_number
        .zip(other_file)
        .map(|(number, (index, file))| CodeLine {
            number,
            file_index: Some(index),
            file: Some(file),
            ..line
        });
    let lines = Pair::seen_from(side, Some(line), other);
    finding.is_edit = change.is_edit();
    let (texts, detail) = if finding.is_edit {
        let text = |line: Option<CodeLine>| Some(shown_source(line?.text()?));
        let texts = lines.map(|line| text(line).unwrap_or("has no such line".to_owned()));
        (texts, "this line was edited")
    } else {
        let words = Pair::seen_from(
            side,
            "makes a value that the other run lacks",
            "has another build",
        );
        let detail = match change {
            LineChange::Unknown => {
                "without the source of both builds, it is not known which lines were edited"
            }
            _ => "no line that ran was edited, so look at macros, types and the compiler's flags",
        };
        (words.map(String::from), detail)
    };
    (finding.good, finding.bad) = (texts.good, texts.bad);
    finding.detail = Some(detail.to_owned());
    // A finding stands in the good build, unless only the bad one has its line.
    let module = &task.code.module_of(task.instruction(step)).module.path;
    finding.location = Some(location_of(lines.good.unwrap_or(line), module));
    finding.bad_line = lines.good.and(lines.bad).map(|line| line.number);
    finding
}

/// The first store that differs, with what each run stores there.
fn witness_link(
    lifter: &PathLifter,
    runs: &Pair<BuildRun>,
    witnesses: Pair<Option<Witness>>,
    names: &SharedNames,
) -> Option<ChainLink> {
    let side = if witnesses.bad.is_some() {
        Side::Bad
    } else {
        Side::Good
    };
    let run = &runs[side];
    let store = &run.facts.stores[witnesses[side]?.index];
    let statement = OwnStatement::of(run.task, store.step)?;
    let mut finding = lifter.finding(FindingKind::Value, side, &statement);
    let shown = Pair::of(|side| match witnesses[side] {
        Some(witness) => {
            let run = &runs[side];
            shown_bytes(&run.facts.stored_bytes(run.task, run.step_of(witness)))
        }
        None => "nothing at this point".to_owned(),
    });
    (finding.good, finding.bad) = (shown.good, shown.bad);
    let name = |id: NameId| escaped(names.0[id as usize]);
    finding.variable = Some(match (store.start.owner, store.start.offset) {
        (MemoryOwner::Global(id), 0) => name(id),
        (MemoryOwner::Global(id), offset) => format!("{}+{offset}", name(id)),
        (MemoryOwner::Allocation([id, ..]), offset) => {
            format!("byte {offset} of a block from {}", name(id))
        }
    });
    finding.detail = Some("the first stored value that differs".to_owned());
    Some(ChainLink::new(finding, LinkEffect::Computes))
}

/// A number if they fit a register, and otherwise text. What follows a byte that is not known is left out.
fn shown_bytes(bytes: &[Option<u8>]) -> String {
    let known: Vec<u8> = bytes.iter().map_while(|byte| *byte).collect();
    if bytes.len() > size_of::<u64>() && !known.is_empty() {
        let rest = if known.len() < bytes.len() { "..." } else { "" };
        return format!("\"{}\"{rest}", Bytes(known));
    }
    let word = known
        .iter()
        .rev()
        .fold(0, |word, &byte| word << 8 | u64::from(byte));
    match bytes.len() {
        len if len > known.len() => "?".to_owned(),
        4 => (word as i32).to_string(),
        _ => (word as i64).to_string(),
    }
}

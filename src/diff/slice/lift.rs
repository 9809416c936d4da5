//! Turns a path of steps into findings at the program's own statements.
//!
//! The steps of one statement, with those of the library functions that it calls, make one finding.
//! A statement that only moves the value between registers and the stack makes none.

use super::forcing::forcing;
use super::origins::{item_at, string_at};
use super::path::{DependencePath, PassedValue, PathOrigin, PathStep, leading};
use super::statement::OwnStatement;
use super::symptom::{SECRET_REACH, Symptom};
use super::task::{Step, TaskRun, is_pointer};
use crate::arch::OperationKind;
use crate::base::{Bytes, Pair, Side, base_name, escaped};
use crate::diff::report::model::{Finding, FindingKind};
use crate::dwarf::without_clone_suffix;
use crate::matcher::without_arguments;
use crate::trace::context::signal_name;
use crate::trace::steps::{ForcedStep, SteppedCall};

/// How far after a branch the next statement is looked for.
const MAX_STEPS_TO_NEXT_LINE: usize = 10_000;
/// How much of a line of input a finding shows.
const MAX_SHOWN_BYTES: usize = 60;

/// Only the first links of a chain are worth a test.
const MAX_FORCED_LINKS: usize = 6;

/// What a finding does to the difference that it is handed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkEffect {
    /// It is where text was read.
    Reads,
    /// It stores it elsewhere, unchanged.
    Copies,
    Computes,
    Decides,
    /// It is where any other answer was given.
    Originates,
    /// It is the line in which two builds differ.
    Edits,
    /// It is where the failure shows.
    Shows,
}

pub struct ChainLink {
    pub finding: Finding,
    pub effect: LinkEffect,
    /// How a re-run can test it.
    pub forcing: Option<ForcedStep>,
    /// The lines from which its values were cut. A secret may show only in those.
    pub uncut: Vec<Bytes>,
}

impl ChainLink {
    pub fn new(finding: Finding, effect: LinkEffect) -> ChainLink {
        ChainLink {
            finding,
            effect,
            forcing: None,
            uncut: Vec::new(),
        }
    }
}

/// Consecutive steps of a path that stand at one statement.
struct StatementSteps<'p, 'a> {
    statement: OwnStatement<'a>,
    side: Side,
    steps: Vec<&'p PathStep>,
    /// The position of the last of them in the path.
    end: usize,
    /// That of the last branch of the statement itself that sent the runs apart.
    last_branch: Option<usize>,
}

impl StatementSteps<'_, '_> {
    /// The position of the step that a re-run tests. If only one run takes the last, that is the
    /// branch which let it.
    fn tested_position(&self) -> usize {
        let is_paired = self.steps[self.steps.len() - 1].steps.all(Option::is_some);
        self.last_branch.filter(|_| !is_paired).unwrap_or(self.end)
    }
}

pub struct PathLifter<'t, 'a> {
    pub tasks: Pair<&'t TaskRun<'a>>,
}

impl<'a> PathLifter<'_, 'a> {
    /// From the origin to the symptom. It is empty if no step has an own statement.
    pub fn lift(&self, path: &DependencePath) -> Vec<ChainLink> {
        let (last, earlier) = path.steps.split_last().expect("a path has a step");
        let mut groups = self.group(earlier);
        // A library that fills its buffer reads ahead. The statement that asks is the one that takes
        // the byte out of there.
        if let [filler, taker, ..] = &mut groups[..]
            && filler.steps.len() == 1
            && filler.statement.callee.is_some_and(may_read_ahead)
            && taker.statement.callee.is_some()
            && self.is_text(path.origin)
        {
            taker.steps.insert(0, filler.steps[0]);
            groups.remove(0);
        }
        let mut links: Vec<ChainLink> = Vec::new();
        for (index, group) in groups.iter().enumerate() {
            let starts_path = index == 0 && std::ptr::eq(group.steps[0], &path.steps[0]);
            let origin = self.origin(path.origin, group).filter(|_| starts_path);
            // A statement that reads text may go on to make something of it.
            let is_all_told = origin
                .as_ref()
                .is_some_and(|it| it.effect == LinkEffect::Originates);
            let has_few_links = links.len() < MAX_FORCED_LINKS;
            let tested = &path.steps[group.tested_position()..];
            let forcing = || has_few_links.then(|| forcing(self.tasks, tested)).flatten();
            links.extend(origin.map(|link| ChainLink {
                forcing: is_all_told.then(forcing).flatten(),
                ..link
            }));
            let Some(link) = self.link(group, &groups[index + 1..]) else {
                continue;
            };
            if is_all_told && link.effect != LinkEffect::Decides {
                continue;
            }
            let is_same = |known: &&mut ChainLink| {
                known.finding.location == link.finding.location
                    && known.finding.kind == link.finding.kind
            };
            match links.iter_mut().find(is_same) {
                Some(known) => known.finding.count += 1,
                None => links.push(ChainLink {
                    forcing: forcing(),
                    ..link
                }),
            }
        }
        if let Some(symptom) = self.symptom(&path.symptom, last, groups.last()) {
            // What the symptom's own statement makes of the value is the symptom.
            let is_not_origin = links.len() > 1;
            links.pop_if(|link| {
                is_not_origin
                    && link.effect < LinkEffect::Decides
                    && link.finding.location == symptom.finding.location
            });
            links.push(symptom);
        }
        links
    }

    fn group<'p>(&self, path: &'p [PathStep]) -> Vec<StatementSteps<'p, 'a>> {
        let mut groups: Vec<StatementSteps> = Vec::new();
        for (end, path_step) in path.iter().enumerate() {
            let (side, step) = leading(path_step.steps);
            let Some(statement) = OwnStatement::of(self.tasks[side], step) else {
                continue;
            };
            let branch = (path_step.decides && statement.callee.is_none()).then_some(end);
            match groups.last_mut() {
                Some(group) if group.statement.is_same_line(&statement) => {
                    group.steps.push(path_step);
                    group.last_branch = branch.or(group.last_branch);
                    (group.statement, group.side, group.end) = (statement, side, end);
                }
                _ => groups.push(StatementSteps {
                    statement,
                    side,
                    steps: vec![path_step],
                    end,
                    last_branch: branch,
                }),
            }
        }
        groups
    }

    fn effect(&self, path_step: &PathStep) -> Option<LinkEffect> {
        let (side, step) = leading(path_step.steps);
        let task = self.tasks[side];
        let operation = task.operation(step);
        if path_step.decides {
            return Some(LinkEffect::Decides);
        }
        if operation.kind == OperationKind::SystemCall {
            return None;
        }
        if operation.kind != OperationKind::Copy || operation.constant.is_some() {
            return Some(LinkEffect::Computes);
        }
        let stored = task.range(step, &operation.store?);
        (!task.is_on_stack(stored.start)).then_some(LinkEffect::Copies)
    }

    fn link(&self, group: &StatementSteps, later: &[StatementSteps]) -> Option<ChainLink> {
        let mut effect = group.steps.iter().filter_map(|it| self.effect(it)).max()?;
        let last = group.steps[group.steps.len() - 1];
        let task = self.tasks[group.side];
        let (_, last_step) = leading(last.steps);
        let is_in_callee = group.statement.callee.is_some();
        if is_in_callee {
            effect = effect.min(LinkEffect::Computes);
        }
        let is_branch = last.decides && task.operation(last_step).condition_word.is_none();
        let mut finding = self.finding(FindingKind::Flow, group.side, &group.statement);
        let shown = if let Some(steps) = last.steps.transpose().filter(|_| is_branch) {
            let actions = Pair::of(|side| self.next_action(side, steps[side]));
            if actions.good == actions.bad {
                Pair::new("takes one way within this statement", "takes another").map(String::from)
            } else {
                actions
            }
        } else if let Some(value) = self.passed_value(last, later) {
            finding.kind = FindingKind::Value;
            finding.variable = self.variable(group);
            if last.steps.any(Option::is_none) {
                finding.detail = Some(format!("only the {} run comes here", group.side.name()));
            }
            value
                .words
                .map(|word| word.map_or("nothing".into(), |it| shown_word(it, &value)))
        } else if last.steps.any(Option::is_none) {
            let words = Pair::seen_from(group.side, "runs this statement", "does not run it");
            words.map(String::from)
        } else {
            // It only compares, and the statement that acts on that is the next link.
            return None;
        };
        (finding.good, finding.bad) = (shown.good, shown.bad);
        Some(ChainLink::new(finding, effect))
    }

    /// What a statement's last step passed on, as the copies after it show if it does not.
    fn passed_value(&self, last: &PathStep, later: &[StatementSteps]) -> Option<PassedValue> {
        let copies = later
            .iter()
            .flat_map(|group| &group.steps)
            .take_while(|it| {
                let (side, step) = leading(it.steps);
                self.tasks[side].operation(step).kind == OperationKind::Copy
            });
        let mut values = std::iter::once(&last)
            .chain(copies)
            .filter_map(|it| it.value);
        let first = values.next()?;
        if first.words.all(Option::is_some) {
            return Some(first);
        }
        values
            .find(|it| it.words.all(Option::is_some))
            .or(Some(first))
    }

    /// The global that the statement stores to, or the function whose result it takes.
    fn variable(&self, group: &StatementSteps) -> Option<String> {
        let (side, step) = leading(group.steps[group.steps.len() - 1].steps);
        let task = self.tasks[side];
        if let Some(store) = &task.operation(step).store
            && let Some((name, offset)) = task.global_at(task.range(step, store).start)
        {
            return Some(match offset {
                0 => escaped(name),
                _ => format!("{}+{offset}", escaped(name)),
            });
        }
        let callee = group.statement.callee.filter(|name| !name.is_empty())?;
        let plain = without_arguments(without_clone_suffix(callee));
        Some(format!("{}()", escaped(&plain)))
    }

    /// Completes "the good run …".
    fn next_action(&self, side: Side, branch: Step) -> String {
        let task = self.tasks[side];
        let from = OwnStatement::of(task, branch);
        for step in (branch + 1..task.len()).take(MAX_STEPS_TO_NEXT_LINE) {
            let Some(next) = OwnStatement::of(task, step) else {
                continue;
            };
            let line = next.line;
            match from {
                Some(from) if from.is_same_line(&next) => {}
                Some(from) if from.line.function == line.function => {
                    return format!("goes on to line {}", line.number);
                }
                _ => {
                    let file = next.line.file.map_or("", |file| base_name(&file.path));
                    let (file, function) = (escaped(file), escaped(line.function));
                    return format!("goes on to {file}:{} in {function}", line.number);
                }
            }
        }
        "does not get past this statement".to_owned()
    }

    /// Whether the path starts at data that both runs have read.
    fn is_text(&self, origin: PathOrigin) -> bool {
        let PathOrigin::SystemCall { calls, .. } = origin else {
            return false;
        };
        Side::BOTH.into_iter().all(|side| {
            let call = calls[side].map(|index| self.tasks[side].system_call(index));
            call.is_some_and(|call| gives_data(call) && !call.received.is_empty())
        })
    }

    fn origin(&self, origin: PathOrigin, group: &StatementSteps) -> Option<ChainLink> {
        let mut finding = self.finding(FindingKind::Input, group.side, &group.statement);
        let mut effect = LinkEffect::Originates;
        let mut uncut = Vec::new();
        let shown = match origin {
            PathOrigin::SystemCall { calls, offsets } => {
                let calls = Pair::of(|side| Some(self.tasks[side].system_call(calls[side]?)));
                let side = if calls.bad.is_some() {
                    Side::Bad
                } else {
                    Side::Good
                };
                if self.is_text(origin) {
                    effect = LinkEffect::Reads;
                }
                finding.variable = Some(question(calls[side]?, offsets[side]));
                for side in Side::BOTH {
                    let line = calls[side].and_then(|it| line_read(it, offsets[side]));
                    uncut.extend(line.map(|(head, tail)| Bytes([head, tail].concat())));
                }
                Pair::of(|side| {
                    calls[side].map_or("nothing".into(), |it| answer(it, offsets[side]))
                })
            }
            PathOrigin::OtherBuild => {
                finding.kind = FindingKind::Flow;
                Pair::of(|side| {
                    let task = self.tasks[side];
                    let entry = task.instruction(group.steps[0].steps[side].map_or(0, |it| it + 1));
                    let module = &task.code.module_of(entry).module.path;
                    let function = escaped(task.code.function_of(entry));
                    format!(
                        "calls {function} in its own build of {}",
                        escaped(base_name(module))
                    )
                })
            }
            PathOrigin::Unseen => return None,
        };
        (finding.good, finding.bad) = (shown.good, shown.bad);
        Some(ChainLink {
            uncut,
            ..ChainLink::new(finding, effect)
        })
    }

    /// For a symptom to which no path of steps leads.
    pub fn symptom_alone(&self, symptom: &Symptom) -> Option<ChainLink> {
        let mut steps = match symptom {
            Symptom::Crash { step, .. } => Pair::new(None, Some(*step)),
            Symptom::Status { steps, .. } => Pair::new(None, Some(steps.bad)),
            Symptom::Output { bytes, .. } => bytes.map(|byte| byte.map(|it| it.step)),
        };
        // What shows after `main` has returned stands at the last own statement.
        let (side, step) = leading(steps);
        let mut earlier = (0..=step).rev().take(MAX_STEPS_TO_NEXT_LINE);
        let task = self.tasks[side];
        let has_statement = |&step: &Step| {
            OwnStatement::of(task, step).is_some_and(|it| !it.line.function.is_empty())
        };
        steps[side] = Some(earlier.find(has_statement)?);
        let last = PathStep {
            steps,
            value: None,
            decides: false,
        };
        self.symptom(symptom, &last, None)
    }

    /// It stands at `before`, the path's last statement, if the runtime shows it after `main`.
    fn symptom(
        &self,
        symptom: &Symptom,
        last: &PathStep,
        before: Option<&StatementSteps<'_, 'a>>,
    ) -> Option<ChainLink> {
        let (mut side, step) = leading(last.steps);
        let mut statement = OwnStatement::of(self.tasks[side], step);
        if let Some(before) = before.filter(|_| statement.is_none()) {
            (side, statement) = (before.side, Some(before.statement));
        }
        let mut finding = self.finding(FindingKind::Flow, side, &statement?);
        let shown = match symptom {
            Symptom::Crash { signal, .. } => Pair::new(
                "does not crash".to_owned(),
                format!("is killed by {}", signal_name(*signal)),
            ),
            Symptom::Status { statuses, .. } => {
                statuses.map(|status| format!("ends: exit status {status}"))
            }
            Symptom::Output {
                descriptor, lines, ..
            } => {
                finding.kind = FindingKind::Value;
                finding.variable = Some(match *descriptor as i32 {
                    libc::STDOUT_FILENO => "stdout".to_owned(),
                    libc::STDERR_FILENO => "stderr".to_owned(),
                    number => format!("fd {number}"),
                });
                let shown = |line: &Option<Bytes>| match line {
                    Some(line) => format!("\"{line}\""),
                    None => "nothing more".to_owned(),
                };
                lines.each_ref().map(shown)
            }
        };
        (finding.good, finding.bad) = (shown.good, shown.bad);
        let mut link = ChainLink::new(finding, LinkEffect::Shows);
        if let Symptom::Output { uncut, .. } = symptom {
            link.uncut.extend(uncut.iter().cloned());
        }
        Some(link)
    }

    /// A finding that has yet to be given its values.
    pub fn finding(&self, kind: FindingKind, side: Side, statement: &OwnStatement) -> Finding {
        let task = self.tasks[side];
        Finding {
            stack: statement.stack(task),
            task: escaped(&task.steps.name),
            ..Finding::new(kind, Some(statement.location(task)))
        }
    }
}

pub fn shown_word(word: u64, value: &PassedValue) -> String {
    match value.len {
        4 if value.is_float => f32::from_bits(word as u32).to_string(),
        8 if value.is_float => f64::from_bits(word).to_string(),
        _ if is_pointer(word) => format!("{word:#x}"),
        4 => (word as i32).to_string(),
        8 => (word as i64).to_string(),
        _ => word.to_string(),
    }
}

/// Whether a library function that reads may read more than it was asked for. The wrappers of system
/// calls do not.
fn may_read_ahead(function: &str) -> bool {
    const WRAPPERS: [&str; 7] = [
        "read",
        "read_chk",
        "readv",
        "pread",
        "pread64",
        "pread64_chk",
        "preadv",
    ];
    let name = function.trim_start_matches('_');
    let name = name
        .strip_prefix("GI_")
        .unwrap_or(name)
        .trim_start_matches('_');
    !WRAPPERS.contains(&name.strip_prefix("libc_").unwrap_or(name))
}

fn gives_data(call: &SteppedCall) -> bool {
    matches!(
        call.number,
        libc::SYS_read | libc::SYS_pread64 | libc::SYS_mmap
    )
}

/// `offset` is that of the byte that the path starts from, if the call received any.
fn question(call: &SteppedCall, offset: u32) -> String {
    match &call.input {
        Some(input) => input.question(),
        None if call.position > 0 => format!("{}()", crate::arch::syscalls::name(call.number)),
        None => match item_at(call, offset) {
            Some(item) => item.phrase(),
            None => "the list of arguments and variables".to_owned(),
        },
    }
}

/// The line of the data that a call has read, before the byte at `offset` and from it on.
fn line_read(call: &SteppedCall, offset: u32) -> Option<(&[u8], &[u8])> {
    let has_data = call.input.as_ref().is_none_or(|input| input.hash.is_some());
    let region = call
        .received
        .first()
        .filter(|_| has_data && gives_data(call))?;
    let (before, after) = region.bytes.split_at_checked(offset as usize)?;
    let head = before.rsplit(|&byte| byte == b'\n').next()?;
    let tail = after.split(|&byte| byte == b'\n').next()?;
    Some((
        &head[head.len().saturating_sub(SECRET_REACH)..],
        &tail[..tail.len().min(SECRET_REACH)],
    ))
}

fn answer(call: &SteppedCall, offset: u32) -> String {
    if call.position == 0 {
        return match string_at(call, offset) {
            Some(text) => format!("\"{text}\""),
            None => "another number of them".to_owned(),
        };
    }
    let received = call.received.first().map(|region| &region.bytes[..]);
    if let Some((head, tail)) = line_read(call, offset) {
        let head = &head[head.len().saturating_sub(MAX_SHOWN_BYTES / 2)..];
        let tail = &tail[..tail.len().min(MAX_SHOWN_BYTES - head.len())];
        return format!("\"{}\"", Bytes([head, tail].concat()));
    }
    match &call.input {
        Some(input) => input.outcome(),
        None => match received.and_then(|bytes| bytes.get(offset as usize..)?.first_chunk()) {
            Some(&word) => i64::from_ne_bytes(word).to_string(),
            None => call.result.unwrap_or_default().to_string(),
        },
    }
}

//! Finds the line at which a library acts on the answer that a chain starts from.
//!
//! A library's steps are folded under the statement that called it. That says enough where the library
//! only passes one request on, as `fopen` does. But a function such as `system` or `getpwnam` makes
//! several requests of its own accord, and the caller never sees the one that went wrong. So the place
//! where the library decides on that answer is named too.

use super::path::{DependencePath, PathOrigin};
use super::statement::OwnStatement;
use super::task::{Step, TaskRun};
use crate::base::{LinkAddr, Pair, Side, escaped};
use crate::diff::report::model::{Certainty, Finding, FindingKind, FindingLink, SourceLocation};

/// An instruction of a library. The steps have no lines for it, since few chains need them.
pub struct LibraryStep {
    pub module: String,
    /// The `identity` of that module.
    pub identity: u64,
    pub addr: LinkAddr,
    /// The request with its two answers, and the program's own callers.
    finding: Finding,
}

impl LibraryStep {
    /// `functions` are those at the instruction, innermost first.
    pub fn into_finding(self, functions: &[String], file: &str, line: u32) -> Finding {
        let mut finding = self.finding;
        finding
            .stack
            .splice(..0, functions.iter().map(|it| escaped(it)));
        finding.location = Some(SourceLocation {
            language: None,
            module: escaped(&self.module),
            function: functions.first().map(|it| escaped(it)).unwrap_or_default(),
            file: escaped(file),
            line,
            source: None,
        });
        finding
    }
}

/// Where the runs part after the call that a path starts from, in the library's outermost frame in
/// which they do.
pub fn deciding_step(tasks: Pair<&TaskRun>, path: &DependencePath) -> Option<LibraryStep> {
    let PathOrigin::SystemCall { calls, .. } = path.origin else {
        return None;
    };
    let calls = Pair::of(|side| Some(tasks[side].system_call(calls[side]?))).transpose()?;
    let inputs = calls.map(|call| call.input.as_ref()).transpose()?;
    // Data may be a secret, and is shown by the statement that reads it.
    if inputs.good.errno == inputs.bad.errno {
        return None;
    }
    let first = path.steps.first()?.steps.transpose()?;
    let statements = Pair::of(|side| OwnStatement::of(tasks[side], first[side])).transpose()?;
    let makes_several = |side: Side| requests_within(tasks[side], statements[side].step) > 1;
    if !Side::BOTH.into_iter().all(makes_several) {
        return None;
    }

    let task = tasks.bad;
    let mut deciding = None;
    let mut in_frame = first;
    while in_frame.bad != statements.bad.step {
        deciding = parting_in_frame(tasks, in_frame).or(deciding);
        in_frame = Pair::of(|side| tasks[side].caller(in_frame[side])).transpose()?;
    }
    let instruction = task.instruction(deciding?);
    let module = &task.code.module_of(instruction).module;
    Some(LibraryStep {
        module: module.path.clone(),
        identity: module.identity,
        addr: instruction.addr,
        finding: Finding {
            variable: Some(inputs.bad.question()),
            good: inputs.good.outcome(),
            bad: inputs.bad.outcome(),
            stack: statements.bad.stack(task),
            task: escaped(&task.steps.name),
            follows: Some(FindingLink {
                finding: Some(0),
                certainty: Certainty::Observed,
                reason: "the library acts on the answer here".to_owned(),
            }),
            ..Finding::new(FindingKind::Input, None)
        },
    })
}

/// The bad run's first step from `steps` on after which the two frames go different ways.
fn parting_in_frame(tasks: Pair<&TaskRun>, mut steps: Pair<Step>) -> Option<Step> {
    loop {
        let next = Pair::of(|side| tasks[side].next_in_frame(steps[side])).transpose()?;
        if tasks.good.id(next.good) != tasks.bad.id(next.bad) {
            return Some(steps.bad);
        }
        steps = next;
    }
}

/// How many requests whose answers do not change by themselves were made during a call.
fn requests_within(task: &TaskRun, call: Step) -> usize {
    let end = task.end_of_call(call).unwrap_or(task.len());
    let calls = task.steps.calls.iter();
    let within = calls.filter(|it| call < it.position && it.position <= end);
    let inputs = within.filter_map(|it| it.input.as_ref());
    inputs.filter(|input| !input.is_volatile()).count()
}

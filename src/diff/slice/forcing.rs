//! Says how a re-run can test a link of a chain: which step of the bad run it must take as the good
//! run did.

use super::path::{PathStep, leading};
use super::task::{Step, TaskRun, is_pointer};
use crate::arch::{OperationKind, register_of};
use crate::base::Pair;
use crate::trace::steps::{ForcedChange, ForcedStep};

/// The re-run stops at each run of the instruction, and this many stops take a few seconds.
const MAX_STOPS: usize = 100_000;
/// How far along the path the step is looked for that reads a value from a register.
const MAX_STEPS_TO_READER: usize = 16;
/// Linkers put a program with fixed addresses here, and its heap follows it.
const LOWEST_FIXED_ADDRESS: u64 = 4 << 20;

/// `path` starts with the link's last step. `None` if the link cannot be forced, as when its values are
/// pointers, which mean nothing in the other run.
pub fn forcing(tasks: Pair<&TaskRun>, path: &[PathStep]) -> Option<ForcedStep> {
    let (link, later) = path.split_first()?;
    if let Some(steps) = link.steps.transpose().filter(|_| link.decides) {
        let kind = tasks.bad.operation(steps.bad).kind;
        if matches!(kind, OperationKind::Branch | OperationKind::Jump) {
            let next = Some(steps.good + 1).filter(|&it| it < tasks.good.len())?;
            let next = tasks.good.instruction(next);
            if next.module != tasks.bad.instruction(steps.bad).module {
                return None;
            }
            return forced(tasks.bad, steps.bad, ForcedChange::GoTo(next.addr));
        }
    }
    let value = link.value?;
    let passed = value.words.transpose()?;
    let has_fixed_addresses = tasks.good.steps.biases.iter().any(|(_, bias)| bias.0 == 0);
    let may_be_pointer = has_fixed_addresses && passed.good >= LOWEST_FIXED_ADDRESS;
    if is_pointer(passed.good) || may_be_pointer || is_only_copied(tasks, later) {
        return None;
    }
    for reader in later.iter().take(MAX_STEPS_TO_READER) {
        let steps = reader.steps.transpose()?;
        let operation = tasks.bad.operation(steps.bad);
        if tasks.good.id(steps.good) != tasks.bad.id(steps.bad) {
            return None;
        }
        for input in operation.inputs.iter().chain(operation.address_inputs()) {
            if Pair::of(|side| tasks[side].value(steps[side], input)) == passed.map(Some) {
                let change = ForcedChange::Register {
                    number: register_of(input.storage)?.0,
                    value: tasks.good.word(steps.good, input.word?),
                };
                return forced(tasks.bad, steps.bad, change);
            }
        }
    }
    None
}

/// Whether a value goes on to the symptom as it is. To force an exit status would prove nothing.
fn is_only_copied(tasks: Pair<&TaskRun>, later: &[PathStep]) -> bool {
    later.iter().all(|path_step| {
        let (side, step) = leading(path_step.steps);
        let kind = tasks[side].operation(step).kind;
        matches!(kind, OperationKind::Copy | OperationKind::SystemCall)
    }) && later.last().is_none_or(|symptom| {
        // A crash at a load or a store shows what the value does, and not the value.
        let (side, step) = leading(symptom.steps);
        tasks[side].operation(step).kind == OperationKind::SystemCall
    })
}

fn forced(task: &TaskRun, step: Step, change: ForcedChange) -> Option<ForcedStep> {
    let runs_in = |steps: &[u32]| steps.iter().filter(|&&id| id == task.id(step)).count();
    let all = &task.steps.instructions;
    if task.steps.lacks_start || runs_in(all) > MAX_STOPS {
        return None;
    }
    let instruction = task.instruction(step);
    Some(ForcedStep {
        task: task.steps.number,
        module: task.code.module_of(instruction).module.identity,
        addr: instruction.addr,
        earlier_runs: runs_in(&all[..step as usize]) as u32,
        change: Some(change),
    })
}

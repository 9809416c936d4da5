//! Marks every step on which a symptom depends, in one pass from the symptom backwards.

use super::control::ControlParents;
use crate::arch::{OperationKind, PRESERVED_STORAGES, STACK_POINTER_STORAGE};
use crate::diff::slice::task::{Step, TaskRun};
use rustc_hash::FxHashSet;
use std::ops::Range;

/// Of a longer access only the start is followed. It bounds the time for one step.
const MAX_ACCESS_BYTES: usize = 1 << 16;

/// By step, whether `start` depends on it.
pub fn depended_on(task: &TaskRun, control: &ControlParents, start: Step) -> Vec<bool> {
    let mut marks = vec![false; task.len() as usize];
    marks[start as usize] = true;
    // What marked steps read, and no step since has written.
    let mut registers = 0u64;
    let mut bytes: FxHashSet<u64> = FxHashSet::default();
    // Registers that wait for the steps before a call, since the callee only preserves them.
    let mut preserved: Vec<(Step, u64)> = Vec::new();
    let addresses = |range: Range<u64>| range.take(MAX_ACCESS_BYTES);

    for step in (0..=start).rev() {
        if let Some((_, waiting)) = preserved.pop_if(|(call, _)| *call >= step) {
            registers = registers & !PRESERVED_STORAGES | waiting;
        }
        let operation = task.operation(step);
        let mut is_needed = marks[step as usize] || operation.outputs & registers != 0;
        registers &= !operation.outputs;
        if let Some(store) = operation
            .store
            .filter(|_| operation.kind != OperationKind::Call)
        {
            for addr in addresses(task.range(step, &store)) {
                is_needed |= bytes.remove(&addr);
            }
        }
        if operation.kind == OperationKind::SystemCall
            && let Some(index) = task.system_call_at(step)
        {
            for region in &task.system_call(index).received {
                for addr in addresses(region.range.clone()) {
                    is_needed |= bytes.remove(&addr);
                }
            }
        }
        if is_needed {
            marks[step as usize] = true;
            if let Some(parent) = control.of_step(step) {
                marks[parent as usize] = true;
            }
            for input in operation.inputs.iter().chain(operation.address_inputs()) {
                registers |= 1 << input.storage;
            }
            registers &= !(1 << STACK_POINTER_STORAGE);
            if let Some(load) = &operation.load {
                bytes.extend(addresses(task.range(step, load)));
            }
        }
        if let Some(call) = task
            .previous_outside_calls(step)
            .filter(|&it| it + 1 < step)
        {
            preserved.push((call, registers & PRESERVED_STORAGES));
            registers &= !PRESERVED_STORAGES;
        }
    }
    marks
}

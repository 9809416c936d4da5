//! Goes back from a witness to the steps on which it depends, the nearest first.

use super::control::ControlParents;
use super::facts::{DataFacts, NameId};
use crate::arch::{OperationKind, RegisterInput, STACK_POINTER_STORAGE};
use crate::diff::slice::task::{Step, is_pointer};
use crate::diff::slice::writers::{IndexedTask, Writer};
use rustc_hash::FxHashSet;
use std::cmp::Reverse;
use std::collections::BinaryHeap;

pub type Distance = u32;

/// From a step to the writer of a value that it reads.
const VALUE: Distance = 1;
/// To the writer of a part of its address.
const ADDRESS: Distance = 4;
/// To the branch or call that let it run.
const CONTROL: Distance = 12;
/// On top of those, for a value that the other run has at that place too, and is likely to be right.
const LIKELY_RIGHT: Distance = 60;
/// Smaller numbers turn up everywhere, so it means nothing that the other run has one too.
const LEAST_TELLING_NUMBER: u64 = 256;
/// An edit that is further away than this many steps is no likely origin.
const MAX_VISITS: usize = 100_000;
/// How many copies may lie between two values that only one run has.
const MAX_COPIES: usize = 200;

pub struct BlameWalk<'w, 'a> {
    pub task: &'w IndexedTask<'a>,
    pub control: &'w ControlParents,
    pub functions: &'w [Option<NameId>],
    pub own_facts: &'w DataFacts,
    pub other_facts: &'w DataFacts,
}

/// One input of a step.
struct StepInput {
    writer: Step,
    /// If it is known, and no pointer.
    number: Option<u64>,
    is_address: bool,
    is_loaded: bool,
}

impl BlameWalk<'_, '_> {
    fn inputs(&self, step: Step) -> Vec<StepInput> {
        let task = self.task;
        let operation = task.operation(step);
        let mut inputs = Vec::new();
        let mut add_register = |input: &RegisterInput, is_address: bool| {
            if input.storage != STACK_POINTER_STORAGE
                && let Some(writer) = task.register_writer(step, input.storage)
            {
                inputs.push(StepInput {
                    writer,
                    number: task.value(step, input).filter(|&it| !is_pointer(it)),
                    is_address,
                    is_loaded: false,
                });
            }
        };
        for input in &operation.inputs {
            add_register(input, false);
        }
        for input in operation.address_inputs() {
            add_register(input, true);
        }
        if let Some(load) = &operation.load {
            let range = task.range(step, load);
            if let Writer::Step(writer, _) = task.memory_writer(step, range.start) {
                inputs.push(StepInput {
                    writer,
                    number: task.loaded_value(step, range).filter(|&it| !is_pointer(it)),
                    is_address: false,
                    is_loaded: true,
                });
            }
        }
        inputs
    }

    /// Whether the other run has seen a number in the step's function. `None` if that tells nothing.
    fn has_other_seen(&self, step: Step, input: &StepInput) -> Option<bool> {
        let function = self.functions[self.task.id(step) as usize]?;
        let number = input.number?;
        // Only numbers in registers are among the facts.
        if !self.own_facts.has_seen(function, number) {
            return None;
        }
        let has_seen = self.other_facts.has_seen(function, number);
        let is_telling = (number as i32).unsigned_abs() as u64 >= LEAST_TELLING_NUMBER;
        (!has_seen || is_telling).then_some(has_seen)
    }

    /// Follows the numbers that only this run has back to the earliest, and returns the step that made
    /// that. A library's steps are passed through, as when it formats a number.
    pub fn source_of_wrong_values(&self, start: Step) -> Step {
        let mut earliest = start;
        let mut seen = FxHashSet::default();
        // Each step, with how many have passed since the last wrong number.
        let mut waiting = vec![(start, 0)];
        while let Some((step, passed)) = waiting.pop()
            && seen.len() < MAX_VISITS
        {
            let is_own = self.functions[self.task.id(step) as usize].is_some();
            let is_copy = self.task.operation(step).kind == OperationKind::Copy;
            for input in self.inputs(step) {
                let has_other_seen = self.has_other_seen(step, &input);
                if input.is_address && is_own || !seen.insert((step, input.writer)) {
                    continue;
                }
                if has_other_seen == Some(false) {
                    earliest = earliest.min(self.maker(input.writer));
                    waiting.push((input.writer, 0));
                } else if has_other_seen.is_none()
                    && (is_copy || !is_own || passed == 0)
                    && passed < MAX_COPIES
                {
                    waiting.push((input.writer, passed + 1));
                }
            }
        }
        earliest
    }

    /// The step that made a value which `step` only loaded or moved between registers.
    fn maker(&self, mut step: Step) -> Step {
        for _ in 0..MAX_COPIES {
            let operation = self.task.operation(step);
            let is_kept = operation.store.is_some()
                && !self.task.is_on_stack(self.task.stored_range(step).start);
            let source = self.inputs(step).into_iter().find(|it| !it.is_address);
            match source {
                Some(source) if operation.kind == OperationKind::Copy && !is_kept => {
                    step = source.writer;
                }
                _ => break,
            }
        }
        step
    }

    /// Calls `visit` for each step on which one of `starts` depends, in rising order of distance.
    /// It goes no further than `limit`. Named memory was right before the step `right_until`.
    pub fn walk(
        &self,
        starts: &[(Step, Distance)],
        right_until: Step,
        limit: Distance,
        mut visit: impl FnMut(Step, Distance),
    ) {
        let mut queue: BinaryHeap<_> = starts
            .iter()
            .map(|&(step, it)| Reverse((it, step)))
            .collect();
        let mut seen = FxHashSet::default();
        while let Some(Reverse((distance, step))) = queue.pop()
            && distance <= limit
            && seen.len() < MAX_VISITS
        {
            if !seen.insert(step) {
                continue;
            }
            visit(step, distance);
            for input in self.inputs(step) {
                let stores = &self.own_facts.stores;
                let is_named = input.is_loaded
                    && input.writer < right_until
                    && stores
                        .binary_search_by_key(&input.writer, |it| it.step)
                        .is_ok();
                let mut length = if input.is_address { ADDRESS } else { VALUE };
                if is_named || self.has_other_seen(step, &input) == Some(true) {
                    length += LIKELY_RIGHT;
                }
                queue.push(Reverse((distance + length, input.writer)));
            }
            if let Some(parent) = self.control.of_step(step) {
                queue.push(Reverse((distance + CONTROL, parent)));
            }
        }
    }
}

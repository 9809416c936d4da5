//! Follows a symptom back through two runs of the same code, to an input in which they differ.
//!
//! The search holds a step of each run whose outputs differ. It goes on to the writers of those
//! inputs that differ too, and leaves the rest. A step that only one run took is explained by its own
//! inputs, or by the branch that sent the runs apart.
//!
//! There are usually many paths. Each kind of dependence has a cost, and the cheapest path wins. So
//! the flow of a value is preferred to that of an address, and both to the mere fact that a
//! statement ran.

use super::origins::{Relevance, relevance};
use super::pairing::StepPairing;
use super::path::{DependencePath, PassedValue, PathOrigin, PathStep, Steps, leading};
use super::symptom::Symptom;
use super::task::{Step, bytes_of, is_pointer};
use super::writers::{IndexedTask, Writer};
use crate::arch::syscalls::is_error;
use crate::arch::{
    AccessLength, OperandAccess, OperationKind, RegisterInput, STACK_POINTER_STORAGE,
};
use crate::base::{Pair, Side};
use crate::trace::context::{ContextItem, Input};
use crate::trace::steps::SteppedCall;
use rustc_hash::FxHashSet;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

type Cost = u32;

/// A value that passes from one instruction to the next.
const VALUE: Cost = 1;
/// The two writers are one instruction, but at moments that do not pair.
const OTHER_MOMENT: Cost = 4;
/// A value that chose an address, as an index does.
const ADDRESS: Cost = 8;
/// Two pointers. Most differ only because something before them was allocated with another size.
const POINTER: Cost = 25;
/// That a step ran at all. It costs about what following a number through its parsing does.
const CONTROL: Cost = 150;
/// Starting from a lesser symptom, or ending at what another process said.
const SECOND_CHOICE: Cost = 600;
/// Ending at the answers about two different files. Where the file was chosen says more, however far
/// back that is.
const OTHER_FILE: Cost = 1 << 24;
/// Ending at an input that is not the cause, or where the steps do not show who wrote a value. It is more
/// than any path costs.
const LAST_RESORT: Cost = 1 << 28;

/// About a second's work.
const MAX_VISITS: usize = 200_000;
/// How many bytes of one load are looked at: those of the widest vector.
const MAX_COMPARED_BYTES: u64 = 64;
/// Of the writers of one load whose bytes are unknown, this many are followed.
const MAX_UNKNOWN_WRITERS: usize = 2;

/// What is to be explained of some steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Question {
    /// These bytes of their output. Only for a copy does it matter which.
    Output { offsets: Pair<u32>, len: u32 },
    /// Where they stored it.
    Address,
    /// Where they went next.
    Direction,
    /// Which file they named to the kernel.
    Path,
}

const WHOLE_OUTPUT: Question = Question::Output {
    offsets: Pair { good: 0, bad: 0 },
    len: MAX_COMPARED_BYTES as u32,
};

#[derive(Clone, Copy)]
struct Visit {
    steps: Steps,
    question: Question,
    value: Option<PassedValue>,
    /// The runs are known to differ here, and are not only suspected to.
    is_sure: bool,
    /// Set if the path ends here.
    origin: Option<PathOrigin>,
    cost: Cost,
    /// The visit that led to this one.
    from: Option<usize>,
    symptom: usize,
}

/// How a visit leads to the writers of one of its inputs.
#[derive(Clone, Copy)]
struct Edge {
    cost: Cost,
    value: Option<PassedValue>,
    is_sure: bool,
}

pub struct DependenceSearch<'s, 'a> {
    tasks: Pair<&'s IndexedTask<'a>>,
    pairing: StepPairing,
    cause: &'s [ContextItem],
    visits: Vec<Visit>,
    queue: BinaryHeap<Reverse<(Cost, usize)>>,
    answered: FxHashSet<(Steps, Question)>,
    /// The visit whose inputs are being followed, and its index.
    current: Visit,
    current_index: Option<usize>,
}

impl<'s, 'a> DependenceSearch<'s, 'a> {
    pub fn run(
        tasks: Pair<&'s IndexedTask<'a>>,
        symptoms: &[Symptom],
        cause: &'s [ContextItem],
    ) -> Option<DependencePath> {
        let mut search = DependenceSearch {
            tasks,
            pairing: StepPairing::of(tasks.map(|task| &**task)),
            cause,
            visits: Vec::new(),
            queue: BinaryHeap::new(),
            answered: FxHashSet::default(),
            current: Visit {
                steps: Pair::default(),
                question: WHOLE_OUTPUT,
                value: None,
                is_sure: true,
                origin: None,
                cost: 0,
                from: None,
                symptom: 0,
            },
            current_index: None,
        };
        for (index, symptom) in symptoms.iter().enumerate() {
            search.start_from(index, symptom);
        }
        while let Some(Reverse((_, index))) = search.queue.pop() {
            let visit = search.visits[index];
            if let Some(origin) = visit.origin {
                tracing::debug!(visit.cost, visits = search.visits.len(), "found an origin");
                return Some(DependencePath {
                    origin,
                    steps: search.path_from(index),
                    symptom: symptoms[visit.symptom].clone(),
                });
            }
            if search.answered.len() < MAX_VISITS
                && search.answered.insert((visit.steps, visit.question))
            {
                search.current = visit;
                search.current_index = Some(index);
                search.explain();
            }
        }
        None
    }

    fn path_from(&self, origin: usize) -> Vec<PathStep> {
        let indexes = std::iter::successors(Some(origin), |&index| self.visits[index].from);
        let step_of = |index: usize| {
            let visit = &self.visits[index];
            PathStep {
                steps: visit.steps,
                value: visit.value,
                decides: visit.question == Question::Direction
                    || self.conditions_differ(visit.steps),
            }
        };
        indexes.map(step_of).collect()
    }

    fn start_from(&mut self, index: usize, symptom: &Symptom) {
        let steps = match symptom {
            Symptom::Crash { step, .. } => self.with_partner(Side::Bad, *step),
            Symptom::Status { steps, .. } if self.are_one_instruction(*steps) => steps.map(Some),
            Symptom::Status { steps, .. } => self.with_partner(Side::Bad, steps.bad),
            Symptom::Output { bytes, .. } => bytes.map(|byte| byte.map(|it| it.step)),
        };
        if steps.all(Option::is_none) {
            return;
        }
        self.current.steps = steps;
        self.current.symptom = index;
        self.current.cost = if index == 0 {
            0
        } else {
            SECOND_CHOICE + index as Cost
        };
        self.current_index = Some(self.visits.len());
        self.visits.push(self.current);
        let (side, step) = leading(steps);
        let operation = self.tasks[side].operation(step);
        match symptom {
            Symptom::Output { bytes, .. } => {
                self.follow_bytes(bytes.map(|byte| byte.map(|it| it.addr)), 1, true);
            }
            Symptom::Status { .. } => {
                for status in operation.inputs.iter().take(1) {
                    self.follow_register(status, 0..size_of::<libc::c_int>() as u32, VALUE, true);
                }
            }
            Symptom::Crash { .. } => {
                for access in operation.load.iter().chain(&operation.store) {
                    self.follow_address(access, VALUE);
                }
                if operation.kind != OperationKind::SystemCall {
                    self.follow_inputs();
                }
            }
        }
        self.follow_control();
    }

    fn with_partner(&self, side: Side, step: Step) -> Steps {
        Pair::seen_from(side, Some(step), self.pairing.partner(side, step))
    }

    fn are_one_instruction(&self, steps: Pair<Step>) -> bool {
        self.tasks.good.id(steps.good) == self.tasks.bad.id(steps.bad)
    }

    fn conditions_differ(&self, steps: Steps) -> bool {
        let conditions = Pair::of(|side| self.tasks[side].condition(steps[side]?)).transpose();
        conditions.is_some_and(|it| it.good != it.bad)
    }

    fn push(&mut self, steps: Steps, question: Question, edge: Edge, origin: Option<PathOrigin>) {
        if origin.is_none() && self.answered.contains(&(steps, question)) {
            return;
        }
        let cost = self.current.cost + edge.cost;
        self.queue.push(Reverse((cost, self.visits.len())));
        self.visits.push(Visit {
            steps,
            question,
            value: edge.value,
            is_sure: edge.is_sure,
            origin,
            cost,
            from: self.current_index,
            symptom: self.current.symptom,
        });
    }

    /// Ends a path at the current steps.
    fn end_here(&mut self, origin: PathOrigin, cost: Cost) {
        let edge = Edge {
            cost,
            value: self.current.value,
            is_sure: true,
        };
        self.push(self.current.steps, WHOLE_OUTPUT, edge, Some(origin));
    }

    /// Follows all that can explain the current visit.
    fn explain(&mut self) {
        let Visit {
            steps, question, ..
        } = self.current;
        let (side, step) = leading(steps);
        let task = self.tasks[side];
        let operation = task.operation(step);
        let Visit {
            cost, from, value, ..
        } = self.current;
        let (index, kind) = (self.current_index, operation.kind);
        tracing::trace!(
            ?index,
            ?from,
            cost,
            place = task.place(step),
            ?kind,
            ?steps,
            ?question,
            ?value
        );
        match (question, operation.kind) {
            (Question::Address, _) => {
                if let Some(store) = &operation.store {
                    self.follow_address(store, VALUE);
                }
            }
            (Question::Path, _) => self.follow_path(),
            (Question::Direction, _) if self.enters_other_build() => {
                self.end_here(PathOrigin::OtherBuild, 0);
            }
            (Question::Direction, _) => self.follow_inputs(),
            (_, OperationKind::SystemCall) => self.follow_result(),
            (_, OperationKind::Call | OperationKind::Jump) => self.follow_result(),
            (_, OperationKind::Volatile) => {}
            (Question::Output { offsets, len }, OperationKind::Copy) => {
                self.follow_copy(offsets, len);
            }
            (_, OperationKind::Select) => self.follow_select(),
            _ => self.follow_inputs(),
        }
        self.follow_control();
    }

    /// Whether each run's next step is in a module that only it has.
    fn enters_other_build(&self) -> bool {
        Side::BOTH.into_iter().all(|side| {
            let task = self.tasks[side];
            let next = self.current.steps[side].map(|step| step + 1);
            next.filter(|&next| next < task.len()).is_some_and(|next| {
                !task.code.module_of(task.instruction(next)).has_run[side.other()]
            })
        })
    }

    /// For a step that only one run took: the branch that sent the runs apart.
    fn follow_control(&mut self) {
        let (side, step) = leading(self.current.steps);
        if self.pairing.partner(side, step).is_none()
            && let Some(decider) = self.pairing.decider(side, step)
        {
            let edge = Edge {
                cost: CONTROL,
                value: None,
                is_sure: true,
            };
            self.push(decider.map(Some), Question::Direction, edge, None);
        }
    }

    fn follow_copy(&mut self, offsets: Pair<u32>, len: u32) {
        let (side, step) = leading(self.current.steps);
        let operation = self.tasks[side].operation(step);
        let is_sure = self.current.is_sure;
        if let Some(load) = &operation.load {
            if Side::BOTH
                .into_iter()
                .any(|side| self.has_unseen_writer(side, load))
            {
                return self.end_here(PathOrigin::Unseen, LAST_RESORT);
            }
            self.follow_load(load, offsets, len, is_sure);
        } else if let Some(input) = operation.inputs.first() {
            let mut start = offsets[side];
            if let Some(AccessLength::Repeated { element, .. }) = operation.store.map(|it| it.len) {
                start %= u32::from(element.max(1));
            }
            // The bytes past a narrower source are made from all of it.
            if start >= input.len.into() || offsets.good != offsets.bad && self.is_pair() {
                start = 0;
            }
            let end = start.saturating_add(len).min(input.len.into());
            self.follow_register(input, start..end, VALUE, is_sure);
        }
    }

    /// Whether a load gave another number than this task had stored, as after another thread's store.
    fn has_unseen_writer(&self, side: Side, load: &OperandAccess) -> bool {
        let task = self.tasks[side];
        let (Some(step), Some(value)) = (self.current.steps[side], self.current.value) else {
            return false;
        };
        if !task.may_share_memory || task.operation(step).store.is_some() {
            return false;
        }
        let range = task.range(step, load);
        let len = (range.end - range.start).min(value.len.into()) as u32;
        match (task.loaded_value(step, range), value.words[side]) {
            (Some(stored), Some(read)) => bytes_of(stored ^ read, 0, len) != 0,
            _ => false,
        }
    }

    fn is_pair(&self) -> bool {
        self.current.steps.all(Option::is_some)
    }

    fn follow_select(&mut self) {
        let (side, step) = leading(self.current.steps);
        let task = self.tasks[side];
        let operation = task.operation(step);
        let is_sure = self.current.is_sure;
        if self.conditions_differ(self.current.steps) {
            for flags in operation.inputs.iter().filter(|input| input.is_flags) {
                self.follow_register(flags, 0..1, VALUE, true);
            }
            return;
        }
        let has_moved = task.condition(step) == Some(true);
        if let Some(load) = operation.load.as_ref().filter(|_| has_moved) {
            self.follow_load(load, Pair::new(0, 0), MAX_COMPARED_BYTES as u32, is_sure);
        } else if let Some(input) = operation.inputs.get(usize::from(has_moved)) {
            self.follow_register(input, 0..input.len.into(), VALUE, is_sure);
        }
    }

    /// Follows every input that differs or may. If just one may and none does, that one must.
    fn follow_inputs(&mut self) {
        let steps = self.current.steps;
        let (side, step) = leading(steps);
        let operation = self.tasks[side].operation(step);
        let are_flags_same =
            self.is_pair() && operation.condition_word.is_some() && !self.conditions_differ(steps);
        let load = operation
            .load
            .filter(|_| operation.kind != OperationKind::Return);
        let mut inputs = operation.inputs.clone();
        inputs.retain(|input| {
            let are_equal = self
                .values(input)
                .transpose()
                .is_some_and(|it| it.good == it.bad);
            !(are_equal || input.is_flags && are_flags_same)
        });
        let has_flags = inputs.iter().any(|input| input.is_flags);
        let others = inputs.iter().filter(|input| !input.is_flags).count();
        let suspects = others + usize::from(has_flags) + usize::from(load.is_some());
        let is_sure = self.current.is_sure && suspects == 1;
        for input in &inputs {
            self.follow_register(input, 0..input.len.into(), VALUE, is_sure);
        }
        if let Some(load) = &load {
            self.follow_load(load, Pair::new(0, 0), MAX_COMPARED_BYTES as u32, is_sure);
        }
    }

    fn values(&self, input: &RegisterInput) -> Pair<Option<u64>> {
        Pair::of(|side| self.tasks[side].value(self.current.steps[side]?, input))
    }

    /// Goes on to the writers of some bytes of a register, unless those are known to be the same.
    fn follow_register(
        &mut self,
        input: &RegisterInput,
        bytes: Range<u32>,
        cost: Cost,
        is_sure: bool,
    ) {
        if input.storage == STACK_POINTER_STORAGE {
            return;
        }
        let words = self.values(input);
        let len = bytes.end - bytes.start;
        let mut edge = Edge {
            cost,
            value: input.word.map(|_| PassedValue {
                words,
                len: input.len,
                is_float: input.is_float,
            }),
            is_sure: is_sure && self.is_pair(),
        };
        if let Some(both) = words.transpose() {
            let parts = both.map(|word| bytes_of(word, bytes.start, len));
            let on_stack = Pair::of(|side| both[side].wrapping_sub(self.tasks[side].stack_start));
            let are_pointers = both.all(|&word| is_pointer(word));
            if parts.good == parts.bad || are_pointers && on_stack.good == on_stack.bad {
                return;
            }
            edge.is_sure = true;
        }
        if words.iter().flatten().all(|&word| is_pointer(word)) && words.any(Option::is_some) {
            edge.cost += POINTER;
            edge.is_sure = false;
        }
        let offset = bytes.start + u32::from(input.offset);
        let writers = Pair::of(|side| {
            let writer = self.tasks[side].register_writer(self.current.steps[side]?, input.storage);
            Some(writer.map_or(Writer::Nobody, |step| Writer::Step(step, offset)))
        });
        self.follow_writers(writers, len, edge, false);
    }

    fn follow_address(&mut self, access: &OperandAccess, cost: Cost) {
        for input in access.base.iter().chain(&access.index) {
            self.follow_register(input, 0..input.len.into(), cost, false);
        }
    }

    /// Follows up to `len` bytes of a load, and its address if that may be why they differ.
    fn follow_load(&mut self, load: &OperandAccess, offsets: Pair<u32>, len: u32, is_sure: bool) {
        let steps = self.current.steps;
        let mut len = u64::from(len);
        let starts = Pair::of(|side| {
            let range = self.tasks[side].range(steps[side]?, load);
            let start = range
                .clone()
                .nth(offsets[side] as usize)
                .unwrap_or(range.start);
            len = len.min(range.end - start);
            Some(start)
        });
        if !self.follow_bytes(starts, len.min(MAX_COMPARED_BYTES), is_sure) {
            self.follow_address(load, ADDRESS);
        }
    }

    /// Goes on to the writers of the first byte that differs, and of the first few that may. Returns
    /// whether the addresses can play no part: the bytes are equal, or their writers pair.
    fn follow_bytes(&mut self, starts: Pair<Option<u64>>, len: u64, is_sure: bool) -> bool {
        let (steps, tasks) = (self.current.steps, self.tasks);
        let words = Pair::of(|side| {
            let start = starts[side]?;
            tasks[side].loaded_value(steps[side]?, start..start.saturating_add(len))
        });
        let value = PassedValue {
            words,
            len: len as u8,
            is_float: self.current.value.is_some_and(|it| it.is_float),
        };
        let are_pointers = words
            .transpose()
            .is_some_and(|it| it.all(|&it| is_pointer(it)));
        let mut followed = Vec::new();
        let mut do_all_pair = true;
        for offset in 0..len {
            let writers = Pair::of(|side| {
                let addr = starts[side]?.wrapping_add(offset);
                Some(tasks[side].memory_writer(steps[side]?, addr))
            });
            let bytes = Pair::of(|side| tasks[side].byte_from(writers[side]?)).transpose();
            let identities = writers.map(|writer| writer.map(Writer::at_start));
            let is_unknown_again =
                followed.contains(&identities) || followed.len() >= MAX_UNKNOWN_WRITERS;
            if bytes.map_or(is_unknown_again, |it| it.good == it.bad) {
                continue;
            }
            followed.push(identities);
            do_all_pair &= self.do_pair(writers);
            let edge = Edge {
                cost: if are_pointers { POINTER } else { VALUE },
                value: words.any(Option::is_some).then_some(value),
                is_sure: !are_pointers && (bytes.is_some() || is_sure && self.is_pair()),
            };
            let is_untouched = writers.all(|writer| *writer == Some(Writer::Nobody));
            if !is_untouched {
                self.follow_writers(writers, (len - offset) as u32, edge, true);
            } else if edge.is_sure && starts.good == starts.bad {
                self.end_here(PathOrigin::Unseen, LAST_RESORT);
            }
            if bytes.is_some() {
                break;
            }
        }
        do_all_pair
    }

    /// Whether two writers are the same part of steps that pair.
    fn do_pair(&self, writers: Pair<Option<Writer>>) -> bool {
        match (writers.good, writers.bad) {
            (Some(Writer::Step(good, good_offset)), Some(Writer::Step(bad, bad_offset))) => {
                good_offset == bad_offset && self.pairing.partner(Side::Bad, bad) == Some(good)
            }
            (
                Some(Writer::SystemCall(good, good_offset)),
                Some(Writer::SystemCall(bad, bad_offset)),
            ) => good_offset == bad_offset && self.partner_call(Side::Bad, bad) == Some(good),
            _ => false,
        }
    }

    fn follow_writers(
        &mut self,
        writers: Pair<Option<Writer>>,
        len: u32,
        edge: Edge,
        are_stores: bool,
    ) {
        let do_pair = self.do_pair(writers);
        if let (Some(Writer::Step(good, good_offset)), Some(Writer::Step(bad, bad_offset))) =
            (writers.good, writers.bad)
            && self.are_one_instruction(Pair::new(good, bad))
        {
            let cost = edge.cost + if do_pair { 0 } else { OTHER_MOMENT };
            let offsets = Pair::new(good_offset, bad_offset);
            self.push_output(
                Pair::new(Some(good), Some(bad)),
                offsets,
                len,
                Edge { cost, ..edge },
            );
            if do_pair {
                return;
            }
        }
        if let (Some(Writer::SystemCall(good, _)), Some(Writer::SystemCall(bad, _))) =
            (writers.good, writers.bad)
            && self.follow_names(Pair::new(good, bad), edge)
        {
            return;
        }
        for side in [Side::Bad, Side::Good] {
            // What the other run's own writer wrote is not the value that was passed.
            let own_value = edge.value.map(|value| PassedValue {
                words: Pair::seen_from(side, value.words[side], None),
                ..value
            });
            match writers[side] {
                Some(Writer::Step(step, offset)) => {
                    let steps = self.with_partner(side, step);
                    let is_alone = steps.any(Option::is_none);
                    let edge = Edge {
                        cost: edge.cost + if is_alone { VALUE } else { OTHER_MOMENT },
                        value: if is_alone { edge.value } else { own_value },
                        is_sure: false,
                    };
                    self.push_output(steps, Pair::new(offset, offset), len, edge);
                    if are_stores && !is_alone {
                        let cost = edge.cost + ADDRESS;
                        self.push(steps, Question::Address, Edge { cost, ..edge }, None);
                    }
                }
                Some(Writer::SystemCall(index, offset)) => {
                    self.follow_received(side, index, offset, writers[side.other()], edge);
                }
                Some(Writer::Nobody) | None => {}
            }
        }
    }

    fn push_output(&mut self, steps: Steps, offsets: Pair<u32>, len: u32, edge: Edge) {
        let (side, step) = leading(steps);
        let question = match self.tasks[side].operation(step).kind {
            OperationKind::Copy => Question::Output { offsets, len },
            _ => WHOLE_OUTPUT,
        };
        self.push(steps, question, edge, None);
    }

    /// The system call of the other run that pairs with this one.
    fn partner_call(&self, side: Side, index: usize) -> Option<usize> {
        let other = self.tasks[side.other()];
        match self.tasks[side].system_call(index).position.checked_sub(1) {
            Some(step) => other.system_call_at(self.pairing.partner(side, step)?),
            None => other
                .steps
                .calls
                .first()
                .filter(|it| it.position == 0)
                .map(|_| 0),
        }
    }

    /// A byte that a system call wrote. It is an origin if the other run received another there.
    fn follow_received(
        &mut self,
        side: Side,
        index: usize,
        offset: u32,
        other: Option<Writer>,
        edge: Edge,
    ) {
        let partner = self.partner_call(side, index);
        let calls = Pair::seen_from(side, Some(index), partner);
        let mut steps = Pair::of(|side| {
            self.tasks[side]
                .system_call(calls[side]?)
                .position
                .checked_sub(1)
        });
        let Some(partner) = partner else {
            if steps[side].is_some() {
                self.push(steps, WHOLE_OUTPUT, edge, None);
            }
            return;
        };
        let is_exec = steps[side].is_none();
        let mut offsets = Pair::new(offset, offset);
        if is_exec {
            // Its strings move with each other's lengths, so only those that were read compare.
            let Some(Writer::SystemCall(_, other_offset)) = other.filter(|_| edge.is_sure) else {
                return;
            };
            offsets[side.other()] = other_offset;
            steps = self.current.steps;
        } else if self.tasks[side].received_byte(index, offset)
            == self.tasks[side.other()].received_byte(partner, offset)
        {
            return;
        }
        self.end_at_call(steps, calls, offsets, edge);
    }

    /// Two answers may differ because they are about files of other names. Returns whether that is
    /// what matters: they are, and the cause is known, so it has led to the choice of the file.
    fn follow_names(&mut self, calls: Pair<usize>, edge: Edge) -> bool {
        let opens = Pair::of(|side| naming_call(&self.tasks[side].steps.calls, calls[side]));
        let Some(opens) = opens.transpose() else {
            return false;
        };
        let both = Pair::of(|side| self.tasks[side].system_call(opens[side]));
        let names = both.map(|call| call.input.as_ref().map(|input| &input.name));
        let steps = both.map(|call| call.position.checked_sub(1));
        if names.good == names.bad || steps.any(Option::is_none) {
            return false;
        }
        let edge = Edge {
            value: None,
            ..edge
        };
        self.push(steps, Question::Path, edge, None);
        !self.cause.is_empty()
    }

    fn end_at_call(
        &mut self,
        steps: Steps,
        calls: Pair<Option<usize>>,
        offsets: Pair<u32>,
        edge: Edge,
    ) {
        let tasks = self.tasks.map(|task| &**task);
        let relevance = relevance(tasks, calls, offsets, self.cause);
        // A call that is made to fail does so whatever its file is called.
        let is_about_calls = |item: &ContextItem| matches!(item, ContextItem::Syscall(_));
        let is_about_other_file = relevance == Relevance::Cause
            && !self.cause.iter().any(is_about_calls)
            && calls
                .transpose()
                .is_some_and(|it| self.follow_names(it, edge));
        let cost = match relevance {
            Relevance::Cause if is_about_other_file => edge.cost + OTHER_FILE,
            Relevance::Cause => edge.cost,
            Relevance::OtherProcess => edge.cost + SECOND_CHOICE,
            Relevance::Other => edge.cost + LAST_RESORT,
            Relevance::Noise => return,
        };
        let origin = PathOrigin::SystemCall { calls, offsets };
        self.push(steps, WHOLE_OUTPUT, Edge { cost, ..edge }, Some(origin));
    }

    /// The result of a system call, or of a function that records no steps.
    fn follow_result(&mut self) {
        let steps = self.current.steps;
        let calls = Pair::of(|side| self.tasks[side].system_call_at(steps[side]?));
        let Some(indexes) = calls.transpose() else {
            if self.current.is_sure && calls.all(Option::is_none) {
                self.end_here(PathOrigin::Unseen, LAST_RESORT);
            }
            return;
        };
        let both = Pair::of(|side| self.tasks[side].system_call(indexes[side]));
        // Where a mapping lands says nothing of its file.
        let is_mapping = |call: &&SteppedCall| {
            call.number == libc::SYS_mmap && call.result.is_some_and(|it| !is_error(it))
        };
        if both.good.result == both.bad.result || both.all(is_mapping) {
            return;
        }
        let edge = Edge {
            cost: VALUE,
            value: self.current.value,
            is_sure: true,
        };
        self.end_at_call(steps, calls, Pair::new(0, 0), edge);
        // The answer may differ because the question does.
        self.follow_path();
    }

    fn follow_path(&mut self) {
        let steps = self.current.steps;
        let call = |side: Side| {
            Some(self.tasks[side].system_call(self.tasks[side].system_call_at(steps[side]?)?))
        };
        let Some(both) = Pair::of(call).transpose() else {
            return;
        };
        let names = both.map(|call| call.input.as_ref().filter(|it| it.is_about_file()));
        if let Some(names) = names.transpose().filter(|it| it.good.name != it.bad.name) {
            let same = names.good.name.iter().zip(names.bad.name.iter());
            let offset = same.take_while(|(a, b)| a == b).count() as u64;
            let arguments =
                both.map(|call| call.arguments[..2].iter().position(|&it| may_be_path(it)));
            let starts = Pair::of(|side| Some(both[side].arguments[arguments[side]?] + offset));
            if self.follow_bytes(starts, 1, true) {
                return;
            }
            // Each run may have picked another of two strings that both have.
            let (side, step) = leading(steps);
            let operation = self.tasks[side].operation(step);
            if operation.kind == OperationKind::SystemCall
                && steps
                    .transpose()
                    .is_some_and(|it| self.are_one_instruction(it))
                && let Some(path) = arguments[side].and_then(|it| operation.inputs.get(it))
            {
                self.follow_register(path, 0..path.len.into(), ADDRESS, false);
            }
        }
    }
}

/// The index of the call that named the file which the call at `index` is about: that call itself, or
/// the one that opened its descriptor.
fn naming_call(calls: &[SteppedCall], index: usize) -> Option<usize> {
    let call = &calls[index];
    let [first, _, _, _, fifth, _] = call.arguments;
    let descriptor = match (call.number, &call.input) {
        (libc::SYS_read | libc::SYS_pread64, _) => first as i32,
        (libc::SYS_mmap, _) => fifth as i32,
        (_, Some(Input { fd: Some(fd), .. })) => *fd,
        (_, Some(input)) if input.is_about_file() => return Some(index),
        _ => return None,
    };
    let is_about_it = |call: &SteppedCall| match call.number {
        libc::SYS_openat => call.result == Some(descriptor.into()),
        libc::SYS_close => call.arguments[0] as i32 == descriptor,
        _ => false,
    };
    let last = calls[..index].iter().rposition(is_about_it)?;
    (calls[last].number == libc::SYS_openat).then_some(last)
}

/// A path is the first argument of a call, or follows the descriptor of its folder.
fn may_be_path(word: u64) -> bool {
    (crate::arch::PAGE_BYTES..crate::arch::USER_ADDRESS_END).contains(&word)
        && word as i32 != libc::AT_FDCWD
}

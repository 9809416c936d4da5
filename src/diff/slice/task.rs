//! One task's steps, with what each read and where it stood among the calls.

use super::code::{InstructionId, JointCode, JointInstruction};
use crate::arch::{
    AccessLength, AddressOrigin, MachineOperation, OperandAccess, OperationKind, RegisterInput,
    USER_ADDRESS_END,
};
use crate::trace::steps::{SteppedCall, TaskStart, TaskSteps};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;

/// The position of a step within its task.
pub type Step = u32;

/// In `callers`, for a step outside any call that was seen.
const NO_CALLER: Step = Step::MAX;
/// Smaller numbers are seldom addresses, since programs and their heaps are loaded above this.
const LOWEST_POINTER: u64 = 1 << 40;
/// The usual limit of a stack's size.
const STACK_BYTES: u64 = 8 << 20;

pub struct TaskRun<'a> {
    pub code: &'a JointCode,
    pub steps: &'a TaskSteps,
    /// For each step, where its words start.
    first_words: Vec<u32>,
    /// For each step, the call in whose frame it runs.
    callers: Vec<Step>,
    /// For each call that has ended, the first step after it.
    call_ends: FxHashMap<Step, Step>,
    /// Calls and jumps into code that records no steps.
    unseen_calls: FxHashSet<Step>,
    /// The first stack pointer that was recorded.
    pub stack_start: u64,
    /// It is a thread, or has started a task. So its memory may change without a step of its own.
    pub may_share_memory: bool,
}

/// A call that has not ended.
struct OpenCall {
    step: Step,
    /// Before the return address was pushed.
    stack_pointer: u64,
}

pub fn is_pointer(value: u64) -> bool {
    (LOWEST_POINTER..USER_ADDRESS_END).contains(&value)
}

impl<'a> TaskRun<'a> {
    /// `None` if the words do not fit the instructions, as when the target has written over them.
    pub fn new(code: &'a JointCode, steps: &'a TaskSteps) -> Option<TaskRun<'a>> {
        let mut first_words = Vec::with_capacity(steps.instructions.len());
        let mut next = 0u32;
        for &instruction in &steps.instructions {
            first_words.push(next);
            let words = code.instructions[instruction as usize].operation.words;
            next = next.checked_add(words.into())?;
        }
        if next as usize != steps.words.len() || first_words.is_empty() {
            return None;
        }
        let is_clone =
            |call: &SteppedCall| matches!(call.number, libc::SYS_clone | libc::SYS_clone3);
        let mut task = TaskRun {
            code,
            steps,
            first_words,
            callers: Vec::with_capacity(steps.instructions.len()),
            call_ends: FxHashMap::default(),
            unseen_calls: FxHashSet::default(),
            stack_start: 0,
            may_share_memory: steps.start == TaskStart::Thread || steps.calls.iter().any(is_clone),
        };
        let first_stack_pointer = (0..task.len()).find_map(|step| task.stack_pointer(step));
        task.stack_start = first_stack_pointer.unwrap_or_default();
        task.find_frames();
        Some(task)
    }

    /// A frame ends when the stack pointer is back where it was before the call. That also covers
    /// exceptions and `longjmp`.
    fn find_frames(&mut self) {
        let mut open: Vec<OpenCall> = Vec::new();
        for step in 0..self.len() {
            let stack_pointer = self.stack_pointer(step);
            if let Some(now) = stack_pointer {
                while let Some(ended) = open.pop_if(|call| call.stack_pointer <= now) {
                    self.call_ends.insert(ended.step, step);
                }
            }
            self.callers
                .push(open.last().map_or(NO_CALLER, |call| call.step));
            let kind = self.operation(step).kind;
            if kind == OperationKind::Call {
                let stack_pointer = stack_pointer.unwrap_or_default();
                open.push(OpenCall {
                    step,
                    stack_pointer,
                });
            }
            if matches!(
                kind,
                OperationKind::Call | OperationKind::Jump | OperationKind::Return
            ) && let Some(ended) = open.pop_if(|call| self.returns_after(step, call.step))
            {
                self.call_ends.insert(ended.step, step + 1);
                if kind != OperationKind::Return {
                    self.unseen_calls.insert(step);
                }
            }
        }
    }

    /// Whether `step` takes the thread back to the instruction after `call`.
    fn returns_after(&self, step: Step, call: Step) -> bool {
        if step + 1 == self.len() {
            return false;
        }
        let (call, next) = (self.instruction(call), self.instruction(step + 1));
        // Instructions that do nothing are no steps, and may come first.
        let gap = next.addr.0.wrapping_sub(call.end().0);
        let is_near = next.module == call.module && gap < crate::arch::FUNCTION_ALIGNMENT;
        match self.operation(step).kind {
            OperationKind::Return => is_near,
            _ => is_near && gap == 0 && self.operation(step).target != Some(next.addr),
        }
    }

    pub fn len(&self) -> Step {
        self.first_words.len() as Step
    }

    #[inline]
    pub fn id(&self, step: Step) -> InstructionId {
        self.steps.instructions[step as usize]
    }

    #[inline]
    pub fn instruction(&self, step: Step) -> &'a JointInstruction {
        &self.code.instructions[self.id(step) as usize]
    }

    #[inline]
    pub fn operation(&self, step: Step) -> &'a MachineOperation {
        &self.instruction(step).operation
    }

    #[inline]
    pub fn word(&self, step: Step, index: u8) -> u64 {
        self.steps.words[self.first_words[step as usize] as usize + usize::from(index)]
    }

    #[inline]
    pub fn stack_pointer(&self, step: Step) -> Option<u64> {
        Some(self.word(step, self.operation(step).stack_pointer_word?))
    }

    /// Whether the condition of a conditional move or the like held.
    pub fn condition(&self, step: Step) -> Option<bool> {
        Some(self.word(step, self.operation(step).condition_word?) != 0)
    }

    /// What the step read from a register, if that was recorded.
    #[inline]
    pub fn value(&self, step: Step, input: &RegisterInput) -> Option<u64> {
        let word = self.word(step, input.word?);
        Some(bytes_of(word, input.offset.into(), input.len.into()))
    }

    /// The addresses that one of the step's accesses covers.
    #[inline]
    pub fn range(&self, step: Step, access: &OperandAccess) -> Range<u64> {
        let value = |input: Option<RegisterInput>| input.and_then(|it| self.value(step, &it));
        let origin = match access.origin {
            AddressOrigin::Zero => 0,
            AddressOrigin::Module => self.bias(self.instruction(step).module),
            AddressOrigin::ThreadPointer => self.steps.thread_pointer,
        };
        let index = value(access.index).unwrap_or(0);
        let start = origin
            .wrapping_add(value(access.base).unwrap_or(0))
            .wrapping_add(index.wrapping_mul(access.scale.into()))
            .wrapping_add(access.displacement);
        let len = match access.len {
            AccessLength::Fixed(len) => len.into(),
            AccessLength::Repeated {
                element,
                count_word,
            } => self.word(step, count_word).saturating_mul(element.into()),
            AccessLength::Masked { element, mask_word } => {
                let elements = u64::BITS - self.word(step, mask_word).leading_zeros();
                u64::from(elements) * u64::from(element)
            }
        };
        start..start.saturating_add(len)
    }

    /// For the debug log.
    pub fn place(&self, step: Step) -> String {
        let instruction = self.instruction(step);
        let innermost = self.code.lines_of(instruction).next();
        let (function, line) = innermost.map_or(("", 0), |it| (it.function, it.number));
        format!("{function}:{line} {:#x}", instruction.addr.0)
    }

    pub fn bias(&self, module: u32) -> u64 {
        let mut biases = self.steps.biases.iter().rev();
        let found = biases.find(|(number, _)| *number == module);
        found.map_or(0, |(_, bias)| bias.0)
    }

    pub fn is_on_stack(&self, addr: u64) -> bool {
        addr.abs_diff(self.stack_start) < STACK_BYTES
    }

    /// The name of the global variable at an address, and the offset within it.
    pub fn global_at(&self, addr: u64) -> Option<(&'a str, u64)> {
        for &(module, bias) in &self.steps.biases {
            let globals = &self.code.modules[module as usize].module.globals;
            let linked = addr.wrapping_sub(bias.0);
            let before = &globals[..globals.partition_point(|(_, range)| range.start <= linked)];
            if let Some((name, range)) = before.last().filter(|(_, it)| it.contains(&linked)) {
                return Some((name, linked - range.start));
            }
        }
        None
    }

    /// The call in whose frame the step runs.
    #[inline]
    pub fn caller(&self, step: Step) -> Option<Step> {
        Some(self.callers[step as usize]).filter(|&call| call != NO_CALLER)
    }

    /// The first step after a call, unless the task ended in it.
    pub fn end_of_call(&self, call: Step) -> Option<Step> {
        self.call_ends.get(&call).copied()
    }

    /// The next step of the same frame, unless the frame ends first.
    #[inline]
    pub fn next_in_frame(&self, step: Step) -> Option<Step> {
        let next = match self.operation(step).kind {
            OperationKind::Call => self.end_of_call(step)?,
            OperationKind::Return => return None,
            _ => step + 1,
        };
        let is_in_frame = next < self.len() && self.caller(next) == self.caller(step);
        is_in_frame.then_some(next)
    }

    /// The step before this one in its frame, or else the call that made the frame.
    pub fn previous_outside_calls(&self, step: Step) -> Option<Step> {
        let frame = self.caller(step);
        let mut previous = step.checked_sub(1)?;
        while Some(previous) != frame && self.caller(previous) != frame {
            previous = self.caller(previous)?;
        }
        Some(previous)
    }

    /// Whether the step led into code that records no steps, and that has returned.
    pub fn is_unseen_call(&self, step: Step) -> bool {
        self.unseen_calls.contains(&step)
    }

    /// The index of the last system call that a step made, itself or through unseen code.
    pub fn system_call_at(&self, step: Step) -> Option<usize> {
        let calls = &self.steps.calls;
        let index = calls
            .partition_point(|call| call.position <= step + 1)
            .checked_sub(1)?;
        (calls[index].position == step + 1).then_some(index)
    }

    pub fn system_call(&self, index: usize) -> &'a SteppedCall {
        &self.steps.calls[index]
    }
}

/// `len` bytes of a word, from the byte `offset` on.
#[inline]
pub fn bytes_of(word: u64, offset: u32, len: u32) -> u64 {
    let shifted = word.checked_shr(offset.saturating_mul(8)).unwrap_or(0);
    match 1u64.checked_shl(len.saturating_mul(8)) {
        Some(limit) => shifted & (limit - 1),
        None => shifted,
    }
}

//! For each step, the branch or call that decided that it would run.

use crate::arch::OperationKind;
use crate::diff::slice::code::InstructionId;
use crate::diff::slice::joins::Joins;
use crate::diff::slice::task::{Step, TaskRun};

const NO_PARENT: Step = Step::MAX;

pub struct ControlParents(Vec<Step>);

/// Whether the other run, in its own build, went another way at a branch.
#[derive(Clone, Copy, PartialEq)]
pub enum OtherWay {
    Unlikely,
    /// The branch was edited, or the line that it leads to.
    Possible,
    /// That run never came to the line that it leads to.
    Taken,
}

/// A branch whose ways have not met again.
struct OpenBranch {
    step: Step,
    /// The call in whose frame its ways lie.
    frame: Option<Step>,
    /// `None` if they meet only at the end of its function.
    join: Option<InstructionId>,
}

/// Whether an exception or a `longjmp` has ended the frame of the step before. What runs next then
/// depends on whatever led to that.
fn has_been_thrown_to(task: &TaskRun, step: Step) -> bool {
    step.checked_sub(1).is_some_and(|before| {
        task.caller(before) > task.caller(step)
            && task.operation(before).kind != OperationKind::Return
            && !task.is_unseen_call(before)
    })
}

impl ControlParents {
    /// A branch that went one way all through the run decides nothing, unless the `other` run may have gone
    /// another. In code that both have, as in a program with two builds of its library, its steps show that.
    pub fn of(
        task: &TaskRun,
        other: &TaskRun,
        mut other_way: impl FnMut(Step) -> OtherWay,
    ) -> ControlParents {
        let joins = Joins::of(task, &[other]);
        let mut parents = Vec::with_capacity(task.len() as usize);
        let mut open: Vec<OpenBranch> = Vec::new();
        for step in 0..task.len() {
            let frame = task.caller(step);
            // A deeper frame was made by a later call.
            while open.pop_if(|it| it.frame > frame).is_some() {}
            if has_been_thrown_to(task, step) {
                open.push(OpenBranch {
                    step: step - 1,
                    frame,
                    join: None,
                });
            }
            let in_frame = open.iter().rev().take_while(|it| it.frame == frame);
            let mut joined = 0;
            for (count, branch) in (1..).zip(in_frame) {
                if branch.join == Some(task.id(step)) {
                    joined = count;
                }
            }
            open.truncate(open.len() - joined);
            let innermost = open.last().filter(|it| it.frame == frame);
            parents.push(innermost.map(|it| it.step).or(frame).unwrap_or(NO_PARENT));

            let operation = task.operation(step);
            let is_indirect = operation.kind == OperationKind::Jump && operation.target.is_none();
            if operation.kind != OperationKind::Branch && !is_indirect || step + 1 == task.len() {
                continue;
            }
            let mut join = joins.after(task.id(step));
            if !joins.has_gone_two_ways(task.id(step)) {
                if other_way(step) == OtherWay::Unlikely {
                    continue;
                }
                join = None;
            } else if join == Some(task.id(step + 1)) && other_way(step) == OtherWay::Taken {
                // A loop that this run left only on a failure seems to have no other way out. The earlier iterations
                // must not end here either, since that would end this branch with them.
                while open
                    .pop_if(|it| it.join == join && it.frame == frame)
                    .is_some()
                {}
                join = None;
            }
            // The one that it replaces is its parent, and so is not lost.
            open.pop_if(|it| it.join == join && it.frame == frame);
            open.push(OpenBranch { step, frame, join });
        }
        ControlParents(parents)
    }

    pub fn of_step(&self, step: Step) -> Option<Step> {
        Some(self.0[step as usize]).filter(|&parent| parent != NO_PARENT)
    }
}

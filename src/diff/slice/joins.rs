//! Says where the ways out of each branch meet again: at its immediate postdominator.
//!
//! The graph has only the edges that some run took. So jump tables need no analysis, and an error
//! path that never ran does not make every later instruction depend on its test.

use super::code::InstructionId;
use super::task::TaskRun;
use petgraph::algo::dominators::simple_fast;
use petgraph::graph::{DiGraph, NodeIndex};

pub struct Joins {
    joins: Vec<Option<InstructionId>>,
    successors: Vec<Vec<InstructionId>>,
}

impl Joins {
    /// The frames that are open when `passing` ends count as having returned. Those of the other
    /// tasks do not, since a crash or an early `exit` is no way in which a function usually ends.
    pub fn of(passing: &TaskRun, others: &[&TaskRun]) -> Joins {
        let exit = passing.code.instructions.len() as InstructionId;
        let mut successors: Vec<Vec<InstructionId>> = vec![Vec::new(); exit as usize];
        let mut add = |from: InstructionId, to: InstructionId| {
            let known = &mut successors[from as usize];
            if !known.contains(&to) {
                known.push(to);
            }
        };
        for task in others.iter().chain([&passing]) {
            for step in 0..task.len() {
                if let Some(next) = task.next_in_frame(step) {
                    add(task.id(step), task.id(next));
                } else if task.caller(step).and_then(|it| task.end_of_call(it)) == Some(step + 1) {
                    add(task.id(step), exit);
                }
            }
        }
        for step in std::iter::successors(Some(passing.len() - 1), |&it| passing.caller(it)) {
            add(passing.id(step), exit);
        }

        let mut reversed = DiGraph::<(), ()>::new();
        for _ in 0..=exit {
            reversed.add_node(());
        }
        for (from, all) in successors.iter().enumerate() {
            for &to in all {
                reversed.add_edge(to.into(), NodeIndex::new(from), ());
            }
        }
        let dominators = simple_fast(&reversed, exit.into());
        let join_of = |id: InstructionId| {
            let join = dominators.immediate_dominator(id.into())?.index() as InstructionId;
            (join != exit).then_some(join)
        };
        Joins {
            joins: (0..exit).map(join_of).collect(),
            successors,
        }
    }

    /// `None` if the ways meet only at the end of the function.
    pub fn after(&self, branch: InstructionId) -> Option<InstructionId> {
        self.joins[branch as usize]
    }

    pub fn has_gone_two_ways(&self, branch: InstructionId) -> bool {
        self.successors[branch as usize].len() > 1
    }
}

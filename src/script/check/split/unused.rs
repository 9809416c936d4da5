//! An alias sets locals that most of its users never look at. Reading the target for those would
//! cost time, and could fail.

use crate::script::program::{Node, Operation, Storage};
use rustc_hash::FxHashSet;

/// Empties such assignments in the first `preamble` blocks of a handler.
pub fn drop_reads(handler: &mut Node, preamble: usize) {
    let (prologues, rest) = handler.operands.split_at_mut(preamble);
    let mut used = FxHashSet::default();
    for part in rest {
        add_variables(part, &mut used);
    }
    // Going backwards, a local is known to be used before its assignment is met.
    for prologue in prologues.iter_mut().rev() {
        for statement in prologue.operands.iter_mut().rev() {
            if let Operation::Store(local @ Storage::Local(_), None) = statement.op
                && !used.contains(&local)
                && only_reads(&statement.operands[0])
            {
                *statement = Node::nothing(statement.span);
            } else {
                add_variables(statement, &mut used);
            }
        }
    }
}

fn add_variables(node: &Node, variables: &mut FxHashSet<Storage>) {
    node.each(&mut |node| variables.extend(node.slot()));
}

/// Whether an expression has no side effects.
fn only_reads(node: &Node) -> bool {
    let harmless = match &node.op {
        Operation::Builtin { builtin, .. } => builtin.only_reads(),
        Operation::Print { to_string, .. } => *to_string,
        op => matches!(
            op,
            Operation::Const(_)
                | Operation::Load(_)
                | Operation::Unary(_)
                | Operation::Binary(_)
                | Operation::If
                | Operation::Unplanned(_)
        ),
    };
    harmless && node.operands.iter().all(only_reads)
}

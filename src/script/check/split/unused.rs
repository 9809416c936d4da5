//! An alias sets locals that most of its users never look at. Reading those would cost time, and could fail.

use crate::script::builtins::Needs;
use crate::script::program::{Node, Op, Slot};

/// Empties such assignments in the first `preamble` blocks of a handler.
pub fn drop_reads(handler: &mut Node, preamble: usize) {
    let mut used = Vec::new();
    let (prologues, rest) = handler.operands.split_at_mut(preamble);
    rest.iter()
        .for_each(|part| part.each(&mut |node| used.extend(node.slot())));
    for statement in prologues
        .iter_mut()
        .flat_map(|prologue| &mut prologue.operands)
        .rev()
    {
        match statement.op {
            Op::Store(slot @ Slot::Local(_), None)
                if !used.contains(&slot) && only_reads(&statement.operands[0]) =>
            {
                *statement = Node::nothing(statement.span);
            }
            _ => statement.each(&mut |node| used.extend(node.slot())),
        }
    }
}

fn only_reads(node: &Node) -> bool {
    let harmless = match &node.op {
        Op::Builtin { builtin, .. } => matches!(builtin.needs, Needs::Capture(_)),
        Op::Print { to_string, .. } => *to_string,
        op => matches!(
            op,
            Op::Const(_) | Op::Load(_) | Op::Unary(_) | Op::Binary(_) | Op::If | Op::Unplanned(_)
        ),
    };
    harmless && node.operands.iter().all(only_reads)
}

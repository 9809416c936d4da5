//! The threads in which a handler does anything, as far as its first test says so. The kernel can
//! then drop the events of all others.

use super::operator::{BinaryOperator, UnaryOperator};
use super::program::{Node, Operation, ProbeHandler, Storage};
use super::value::ScriptValue;
use crate::probe::ThreadTest;

/// Tests of which a thread must pass one, if the handler is `if (TEST) next; ...` or nothing but
/// `if (TEST) { ... }`. Statements that only set locals may come first.
pub fn threads_of_handler(handler: &ProbeHandler) -> Option<Vec<ThreadTest>> {
    let root = &handler.body.functions[handler.body.roots[0]];
    let statements = without_blocks(std::slice::from_ref(&root.body));
    let statements = &statements[statements
        .iter()
        .position(|statement| has_effect(statement))?..];
    let first = statements[0];
    if !matches!(first.op, Operation::If) {
        return None;
    }
    let test = &first.operands[0];
    let then = without_blocks(&first.operands[1..2]);
    let otherwise = without_blocks(&first.operands[2..]);
    if let [only] = then[..]
        && matches!(only.op, Operation::Next)
    {
        return threads_for_result(test, false);
    }
    if statements.len() == 1 && otherwise.is_empty() {
        return threads_for_result(test, true);
    }
    None
}

/// The statements in order, with each block replaced by what is in it.
fn without_blocks(nodes: &[Node]) -> Vec<&Node> {
    let mut statements = Vec::new();
    for node in nodes {
        match node.op {
            Operation::Block => statements.extend(without_blocks(&node.operands)),
            _ => statements.push(node),
        }
    }
    statements
}

/// Whether running a node can leave a trace once its handler has ended, other than an error.
fn has_effect(node: &Node) -> bool {
    use Operation::*;
    let is_harmless = match &node.op {
        Builtin { builtin, .. } => builtin.only_reads(),
        Print { to_string, .. } => *to_string,
        Store(storage, _) => matches!(storage, Storage::Local(_)),
        op => matches!(
            op,
            Const(_)
                | Load(_)
                | Unary(_)
                | Binary(_)
                | And
                | Or
                | If
                | Block
                | Sequence
                | Syscall(_)
                | Argument(_)
        ),
    };
    !is_harmless || node.operands.iter().any(has_effect)
}

/// Tests of which a thread must pass one for `test` to give `result`.
fn threads_for_result(test: &Node, result: bool) -> Option<Vec<ThreadTest>> {
    let operands = &test.operands;
    match (&test.op, result) {
        (Operation::Unary(UnaryOperator::Not), _) => threads_for_result(&operands[0], !result),
        (Operation::Or, true) | (Operation::And, false) => {
            let mut tests = threads_for_result(&operands[0], result)?;
            tests.extend(threads_for_result(&operands[1], result)?);
            Some(tests)
        }
        // The first operand runs in every thread, so a test in the second does not guard it.
        (Operation::And, true) | (Operation::Or, false) => {
            match threads_for_result(&operands[0], result) {
                None if !has_effect(&operands[0]) => threads_for_result(&operands[1], result),
                tests => tests,
            }
        }
        (Operation::Binary(BinaryOperator::Equal), true)
        | (Operation::Binary(BinaryOperator::NotEqual), false) => Some(vec![
            comparison(&operands[0], &operands[1])
                .or_else(|| comparison(&operands[1], &operands[0]))?,
        ]),
        _ => None,
    }
}

fn comparison(call: &Node, constant: &Node) -> Option<ThreadTest> {
    let (Operation::Builtin { builtin, .. }, Operation::Const(value)) = (&call.op, &constant.op)
    else {
        return None;
    };
    match (builtin.name(), value) {
        ("execname", ScriptValue::Text(name)) => Some(ThreadTest::Name(name.to_vec())),
        ("pid", ScriptValue::Long(pid)) => Some(ThreadTest::Pid(i32::try_from(*pid).ok()?)),
        _ => None,
    }
}

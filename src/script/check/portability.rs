//! What SystemTap refuses, though we can run it.
//!
//! Under the name `stap` these are errors, so that a script that is written here also runs there.

use super::budget::Budget;
use super::checker::Checker;
use super::declarations::SCRIPT_FILE;
use super::finish::MAX_WARNINGS_OF_A_KIND;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::front::ast::{Statement, StatementKind};
use crate::script::program::{CheckedFunction, Node, Operation, Storage};

/// The most values that SystemTap prints in one call.
const MAX_PRINTED_VALUES: usize = 32;

pub fn refusal(span: Span, message: impl Into<String>) -> Diagnostic {
    Diagnostic::semantic(span, message.into())
        .help("SystemTap refuses this; `stepdiff` runs it under its own name")
}

/// Fails if a global or a function's result is used, and nothing says whether it is a number or a
/// string. Warns of globals and overloads that are never used.
pub fn check_declarations(checker: &mut Checker) -> Result<()> {
    for declared in &checker.files[SCRIPT_FILE].globals {
        if !checker.is_used(declared) && checker.warnings.len() < MAX_WARNINGS_OF_A_KIND {
            let message = format!("the global `{}` is never used", declared.name.text);
            checker
                .warnings
                .push(Diagnostic::warning(declared.name.span, message));
        }
    }
    for global in &checker.globals {
        if let Some(span) = global.as_value
            && global.is_read
            && checker.types.of(global.value).is_none()
        {
            return Err(refusal(
                span,
                format!("nothing gives `{}` a type", global.declared.name.text),
            ));
        }
    }
    for &(ty, span) in &checker.used_results {
        if checker.types.of(ty).is_none() {
            return Err(refusal(
                span,
                "nothing gives the result of this function a type",
            ));
        }
    }
    for signature in &checker.signatures {
        if let Some(successor) = signature.successor
            && checker.signatures[successor].file == SCRIPT_FILE
            && checker.warnings.len() < MAX_WARNINGS_OF_A_KIND
            && !has_next(&signature.declared.body)
        {
            let warning = Diagnostic::warning(
                checker.signatures[successor].declared.name.span,
                "this overload is never reached",
            );
            checker.warnings.push(warning.related(
                signature.declared.name.span,
                "this one comes first, and has no `next`",
            ));
        }
    }
    Ok(())
}

fn has_next(statement: &Statement) -> bool {
    matches!(statement.kind, StatementKind::Next)
        || statement.inner_statements().into_iter().any(has_next)
}

/// Checks a handler and the functions that it calls.
pub fn check_code(
    handler: &CheckedFunction,
    functions: &[CheckedFunction],
    budget: &mut Budget,
) -> Result<()> {
    for code in reachable(&handler.body, functions) {
        let mut found = Vec::new();
        code.each(&mut |node| match &node.op {
            Operation::Print { .. } if node.operands.len() > MAX_PRINTED_VALUES => {
                found.push(Err(refusal(
                    node.span,
                    format!("this prints more than {MAX_PRINTED_VALUES} values"),
                )));
            }
            Operation::Foreach(foreach) if !foreach.buckets => {
                found.push(
                    budget
                        .spend(functions.len(), node.span)
                        .and_then(|()| check_loop(foreach.global, &node.operands[0], functions)),
                );
            }
            _ => {}
        });
        found.into_iter().collect::<Result<()>>()?;
    }
    Ok(())
}

/// Fails if the body of a `foreach` changes the array that it goes through.
fn check_loop(array: usize, body: &Node, functions: &[CheckedFunction]) -> Result<()> {
    let mut change = None;
    for code in reachable(body, functions) {
        code.each(&mut |node| match node.op {
            Operation::Store(Storage::Element(global), _)
            | Operation::Increment {
                slot: Storage::Element(global),
                ..
            }
            | Operation::Delete(Storage::Element(global) | Storage::Global(global))
            | Operation::Accumulate(global)
                if global == array =>
            {
                change = Some(node.span)
            }
            _ => {}
        });
    }
    match change {
        Some(span) => Err(refusal(
            span,
            "this changes an array within a `foreach` over it",
        )),
        None => Ok(()),
    }
}

/// `start`, and the body of each function that it calls, however indirectly.
fn reachable<'a>(start: &'a Node, functions: &'a [CheckedFunction]) -> Vec<&'a Node> {
    let mut is_called = vec![false; functions.len()];
    let mut bodies = vec![start];
    let mut searched = 0;
    while let Some(&body) = bodies.get(searched) {
        body.each(&mut |node| {
            if let Operation::Call(index) = node.op
                && !std::mem::replace(&mut is_called[index], true)
            {
                bodies.push(&functions[index].body);
            }
        });
        searched += 1;
    }
    bodies
}

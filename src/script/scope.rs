//! Which processes a script needs traced.

use super::diagnostic::{Diagnostic, Result};
use super::find::NO_TARGET;
use super::operator::{Binary, Unary};
use super::program::{Handler, Node, Op, Program};
use super::value::Value;
use crate::matcher::ProcessSpec;
use crate::probe::{Root, Target};
use std::ffi::{OsStr, OsString};

/// Adds what the probe points name to the target of the command line.
pub fn target(
    program: &Program,
    mut target: Target,
    warnings: &mut Vec<Diagnostic>,
) -> Result<Option<Target>> {
    let was_given = target.root.is_some();
    let points = || {
        program
            .handlers
            .iter()
            .filter_map(|handler| Some((handler.span, handler.found()?)))
    };
    for (span, found) in points() {
        match (&found.point.process, &mut target.root) {
            (&ProcessSpec::Pid(pid), None) => target.root = Some(Root::Pids(vec![pid])),
            (ProcessSpec::Pid(pid), Some(Root::Pids(pids))) if !pids.contains(pid) => {
                pids.push(*pid)
            }
            (ProcessSpec::Pid(_), Some(Root::Command(_))) => {
                return Err(Diagnostic::semantic(
                    span,
                    "with -c, only the command and its descendants are traced",
                )
                .help("leave out -c, or write a bare `process` for the command"));
            }
            _ => {}
        }
    }
    for (span, found) in points() {
        let ProcessSpec::Name(name) = &found.point.process else {
            continue;
        };
        if target.root.is_none() {
            extend(
                &mut target.libraries,
                found.libraries().map(|library| library.path().into()),
            );
            extend(&mut target.names, names(name, found));
        } else if !was_given && found.libraries().next().is_none() {
            warnings.push(Diagnostic::warning(
                span,
                "this covers only the processes named by pid, and their descendants",
            ));
        }
    }
    if !target.names.is_empty() {
        (target.running, target.libraries) = (true, Vec::new());
    } else if !target.libraries.is_empty() {
        let handlers = program
            .handlers
            .iter()
            .filter(|handler| handler.found().is_some());
        target.execnames = handlers
            .map(execnames)
            .collect::<Option<Vec<_>>>()
            .unwrap_or_default()
            .concat();
    } else if target.root.is_none() {
        let needy = program
            .handlers
            .iter()
            .find(|handler| handler.found().is_some() || handler.waits_everywhere());
        return needy.map_or(Ok(None), |handler| {
            let why = if handler.found().is_some() {
                NO_TARGET
            } else {
                "this samples the target; give one with -c or -x"
            };
            Err(Diagnostic::semantic(handler.span, why))
        });
    }
    Ok(Some(target))
}

fn extend<T: PartialEq>(list: &mut Vec<T>, items: impl IntoIterator<Item = T>) {
    for item in items {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}

/// What to wait for: the name as it was written, unless that is a pattern or a build id.
fn names(name: &OsStr, found: &super::find::Found) -> Vec<OsString> {
    let programs: Vec<_> = found
        .programs
        .iter()
        .filter(|module| !module.is_library())
        .collect();
    let text = name.to_string_lossy();
    let is_indirect = text.contains(['*', '?', '['])
        || text.len() >= 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    if is_indirect || programs.len() < found.programs.len() {
        return programs
            .iter()
            .map(|program| program.path().into())
            .collect();
    }
    vec![name.into()]
}

/// The names of the only processes in which a handler does anything, if it opens with a test that says so.
fn execnames(handler: &Handler) -> Option<Vec<String>> {
    let mut statements = Vec::new();
    flatten(
        &handler.body.functions[handler.body.roots[0]].body,
        &mut statements,
    );
    let Node {
        op: Op::If,
        operands,
        ..
    } = statements.first()?
    else {
        return None;
    };
    let (mut then, mut otherwise) = (Vec::new(), Vec::new());
    flatten(&operands[1], &mut then);
    operands[2..]
        .iter()
        .for_each(|rest| flatten(rest, &mut otherwise));
    match then[..] {
        [Node { op: Op::Next, .. }] => names_where(&operands[0], false),
        _ if statements.len() == 1 && otherwise.is_empty() => names_where(&operands[0], true),
        _ => None,
    }
}

fn flatten<'n>(node: &'n Node, statements: &mut Vec<&'n Node>) {
    match node.op {
        Op::Block => node
            .operands
            .iter()
            .for_each(|statement| flatten(statement, statements)),
        _ => statements.push(node),
    }
}

/// Names of which `execname()` must be one for the test to come out as `truth`.
fn names_where(test: &Node, truth: bool) -> Option<Vec<String>> {
    let operand = |index: usize| names_where(&test.operands[index], truth);
    match (&test.op, truth) {
        (Op::Unary(Unary::Not), _) => names_where(&test.operands[0], !truth),
        (Op::Or, true) | (Op::And, false) => Some([operand(0)?, operand(1)?].concat()),
        // The second operand is run only after the first, and may have effects that the first does not guard.
        (Op::And, true) | (Op::Or, false) => operand(0),
        (Op::Binary(Binary::Equal), true) | (Op::Binary(Binary::NotEqual), false) => {
            match (&test.operands[0].op, &test.operands[1].op) {
                (Op::Builtin { builtin, .. }, Op::Const(Value::Text(name)))
                | (Op::Const(Value::Text(name)), Op::Builtin { builtin, .. })
                    if builtin.name() == "execname" =>
                {
                    Some(vec![String::from_utf8(name.to_vec()).ok()?])
                }
                _ => None,
            }
        }
        _ => None,
    }
}

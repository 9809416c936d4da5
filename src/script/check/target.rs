//! Checking what names the target's variables: `$x->y`, `$$vars`, `@cast` and `@var`.
//!
//! Whether they exist differs from place to place, and is found out when a handler is bound.

use super::body::BodyChecker;
use super::budget;
use super::call::usage;
use super::expression::{Typed, literal_text};
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::front::ast::{AccessStep, Expression, ExpressionKind, TargetAccess};
use crate::script::program::{Access, AccessRoot, Node, Operation, ReadForm, Unplanned};
use crate::script::value::ScriptType;
use crate::vars::{Depth, Group};
use std::rc::Rc;

/// The variables that are strings, and stand for no single variable of the target.
const WHOLES: [&str; 6] = [
    "$$vars",
    "$$parms",
    "$$locals",
    "$$return",
    "$$name",
    "$$provider",
];

impl BodyChecker<'_, '_> {
    pub fn target(&mut self, target: &TargetAccess, span: Span) -> Result<Typed> {
        if let ExpressionKind::Variable(name) = &target.root.kind
            && name.starts_with("$$")
        {
            let op = Operation::Unplanned(Rc::new(Unplanned::Whole(whole(name, target, span)?)));
            return self.node_of_type(ScriptType::Text, op, Vec::new(), span);
        }
        let mut operands = Vec::new();
        let root = self.root(&target.root, &mut operands)?;
        if matches!(root, AccessRoot::Pointer) && target.address_of && target.steps.is_empty() {
            return Err(
                Diagnostic::semantic(target.root.span, "this has no address").help(
                    "`&` applies to the target's variables: `&$x`, `&@cast(p, \"node\")->next`",
                ),
            );
        }
        self.checker
            .budget
            .spend(budget::READ + target.steps.len(), span)?;
        let mut steps = Vec::new();
        for step in &target.steps {
            steps.push(match step {
                AccessStep::Member(name) => Some(name.clone()),
                AccessStep::Index(index) => {
                    operands.push(self.value_of_type(index, ScriptType::Long)?);
                    None
                }
            });
        }
        let access = Access {
            root,
            steps,
            address_of: target.address_of,
            pretty: target.pretty,
        };
        let ty = if target.pretty.is_some() {
            ScriptType::Text
        } else {
            ScriptType::Long
        };
        self.node_of_type(
            ty,
            Operation::Unplanned(Rc::new(Unplanned::Access(access))),
            operands,
            span,
        )
    }

    /// What an access starts at. If that is computed by the script, it is added to `operands`.
    fn root(&mut self, root: &Expression, operands: &mut Vec<Node>) -> Result<AccessRoot> {
        let text = |expr, what| {
            literal_text(expr, what).map(|text| String::from_utf8_lossy(text).into_owned())
        };
        match &root.kind {
            ExpressionKind::Variable(name) if name.starts_with('$') => {
                Ok(AccessRoot::Variable(name[1..].into()))
            }
            ExpressionKind::Call(name, arguments) if &*name.text == "@cast" => {
                let [value, ty, rest @ ..] = &arguments[..] else {
                    return Err(usage(name, "@cast(address, \"type\")"));
                };
                operands.push(self.value_of_type(value, ScriptType::Long)?);
                Ok(AccessRoot::Cast {
                    ty: text(ty, "a type's name")?,
                    module: module(rest)?,
                })
            }
            ExpressionKind::Call(name, arguments) if &*name.text == "@var" => {
                let [variable, rest @ ..] = &arguments[..] else {
                    return Err(usage(name, "@var(\"name@file.c\")"));
                };
                let variable = text(variable, "a variable's name")?;
                let (name, file) = match variable.split_once('@') {
                    Some((name, file)) => (name.to_owned(), Some(file.to_owned())),
                    None => (variable, None),
                };
                Ok(AccessRoot::Global {
                    name,
                    file,
                    module: module(rest)?,
                })
            }
            _ => {
                operands.push(self.value_of_type(root, ScriptType::Long)?);
                Ok(AccessRoot::Pointer)
            }
        }
    }
}

fn whole(name: &str, target: &TargetAccess, span: Span) -> Result<ReadForm> {
    if !target.steps.is_empty() || target.address_of {
        return Err(Diagnostic::semantic(
            span,
            format!("`{name}` is a string, with no members and no address"),
        ));
    }
    let group = |group| Ok(ReadForm::Group(group, target.pretty.unwrap_or(Depth::Raw)));
    match name {
        "$$vars" => group(Group::Vars),
        "$$parms" => group(Group::Parms),
        "$$locals" => group(Group::Locals),
        "$$return" => group(Group::Return),
        "$$name" => Ok(ReadForm::MarkName),
        "$$provider" => Ok(ReadForm::MarkProvider),
        _ => Err(
            Diagnostic::semantic(span, format!("unknown variable `{name}`"))
                .help(format!("there are {}", WHOLES.join(", ")))
                .suggest(name, WHOLES),
        ),
    }
}

/// The last argument of `@cast` and `@var`, which is optional.
fn module(arguments: &[Expression]) -> Result<Rc<str>> {
    let argument = match arguments {
        [] => return Ok("".into()),
        [argument] => argument,
        [_, extra, ..] => {
            return Err(Diagnostic::semantic(
                extra.span,
                "nothing can follow the module's name",
            ));
        }
    };
    let name = String::from_utf8_lossy(literal_text(argument, "a module's name")?);
    Ok(name.into())
}

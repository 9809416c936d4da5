//! Checking what names the target's variables: `$x->y`, `$$vars`, `@cast` and `@var`.
//!
//! Whether they exist differs from place to place, and is found out when a handler is bound to each.

use super::budget;
use super::call::usage;
use super::expression::{Typed, literal_text};
use super::scope::Body;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::program::{Access, Form, Node, Op, Root, Unplanned};
use crate::script::syntax::ast::{Expr, ExprKind, Step, Target};
use crate::script::value::Type;
use crate::vars::{Depth, Group};
use std::rc::Rc;

const WHOLES: [&str; 6] = [
    "$$vars",
    "$$parms",
    "$$locals",
    "$$return",
    "$$name",
    "$$provider",
];

impl Body<'_, '_> {
    pub fn target(&mut self, target: &Target, span: Span) -> Result<Typed> {
        if let ExprKind::Variable(name) = &target.root.kind
            && name.starts_with("$$")
        {
            let op = Op::Unplanned(Rc::new(Unplanned::Whole(whole(name, target, span)?)));
            return self.giving(Type::Text, op, Vec::new(), span);
        }
        let mut operands = Vec::new();
        let root = self.root(&target.root, &mut operands)?;
        self.checker
            .budget
            .spend(budget::READ + target.steps.len(), span)?;
        let mut steps = Vec::new();
        for step in &target.steps {
            steps.push(match step {
                Step::Member(name) => Some(name.clone()),
                Step::Index(index) => {
                    operands.push(self.typed(index, Type::Long)?);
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
            Type::Text
        } else {
            Type::Long
        };
        self.giving(
            ty,
            Op::Unplanned(Rc::new(Unplanned::Access(access))),
            operands,
            span,
        )
    }

    fn root(&mut self, root: &Expr, operands: &mut Vec<Node>) -> Result<Root> {
        let text = |expr, what| {
            literal_text(expr, what).map(|text| String::from_utf8_lossy(text).into_owned())
        };
        match &root.kind {
            ExprKind::Variable(name) if name.starts_with('$') => {
                Ok(Root::Variable(name[1..].into()))
            }
            ExprKind::Call(name, arguments) if &*name.text == "@cast" => {
                let [value, ty, rest @ ..] = &arguments[..] else {
                    return Err(usage(name, "@cast(address, \"type\")"));
                };
                operands.push(self.typed(value, Type::Long)?);
                Ok(Root::Cast {
                    ty: text(ty, "a type's name")?,
                    module: module(rest)?,
                })
            }
            ExprKind::Call(name, arguments) if &*name.text == "@var" => {
                let [variable, rest @ ..] = &arguments[..] else {
                    return Err(usage(name, "@var(\"name@file.c\")"));
                };
                let variable = text(variable, "a variable's name")?;
                let (name, file) = variable
                    .split_once('@')
                    .map_or((&*variable, None), |(name, file)| (name, Some(file)));
                Ok(Root::Global {
                    name: name.into(),
                    file: file.map(Into::into),
                    module: module(rest)?,
                })
            }
            _ => {
                operands.push(self.typed(root, Type::Long)?);
                Ok(Root::Pointer)
            }
        }
    }
}

fn whole(name: &str, target: &Target, span: Span) -> Result<Form> {
    if !target.steps.is_empty() || target.address_of {
        return Err(Diagnostic::semantic(
            span,
            format!("`{name}` is a string, with no members and no address"),
        ));
    }
    let group = |group| Ok(Form::Group(group, target.pretty.unwrap_or(Depth::Raw)));
    match name {
        "$$vars" => group(Group::Vars),
        "$$parms" => group(Group::Parms),
        "$$locals" => group(Group::Locals),
        "$$return" => group(Group::Return),
        "$$name" => Ok(Form::MarkName),
        "$$provider" => Ok(Form::MarkProvider),
        _ => Err(
            Diagnostic::semantic(span, format!("unknown variable `{name}`"))
                .help(format!("there are {}", WHOLES.join(", ")))
                .suggest(name, WHOLES),
        ),
    }
}

/// The last argument of `@cast` and `@var`, which is optional.
fn module(arguments: &[Expr]) -> Result<Rc<str>> {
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
    if name.ends_with('>') || name == "kernel" {
        return Err(Diagnostic::semantic(
            argument.span,
            "types come from debug info, not from headers or the kernel",
        )
        .help("name a program or a library that was built with -g and uses the type"));
    }
    Ok(name.into())
}

//! The faults that can be seen without knowing what any name means, which is all that `-p1` checks.
//!
//! The parser accepts a little more than the language, and leaves these to the checker.

use super::call::OPERATORS;
use super::declarations::{Declarations, declared_twice};
use super::expression::literal_text;
use super::portability::refusal;
use crate::script::diagnostic::{Diagnostic, Result};
use crate::script::front::ast::{
    AccessStep, Expression, ExpressionKind, ScriptFile, Statement, StatementKind,
};
use crate::script::operator::Extractor;

/// The most entries that SystemTap lets an array be declared with.
const MAX_STAP_CAPACITY: usize = 100_000_000;

pub fn check(files: &[ScriptFile], is_as_strict_as_stap: bool) -> Result<()> {
    Declarations::of(files)?;
    for file in files {
        check_declarations(file, is_as_strict_as_stap)?;
        let in_function = SyntaxChecker {
            is_in_function: true,
            is_as_strict_as_stap,
        };
        for function in &file.functions {
            in_function.statement(&function.body)?;
        }
        let of_aliases = file
            .aliases
            .iter()
            .flat_map(|alias| alias.prologue.iter().chain(&alias.epilogue));
        let in_probe = SyntaxChecker {
            is_in_function: false,
            is_as_strict_as_stap,
        };
        for body in file
            .probes
            .iter()
            .map(|probe| &probe.body)
            .chain(of_aliases)
        {
            in_probe.statement(body)?;
        }
    }
    Ok(())
}

fn check_declarations(file: &ScriptFile, is_as_strict_as_stap: bool) -> Result<()> {
    if file.globals.is_empty()
        && file.functions.is_empty()
        && file.aliases.is_empty()
        && file.probes.is_empty()
    {
        return Err(Diagnostic::semantic(None, "the script is empty")
            .help("it needs a probe, such as `probe begin { ... }`"));
    }
    for function in &file.functions {
        let mut names = rustc_hash::FxHashSet::default();
        if let Some(again) = function
            .parameters
            .iter()
            .find(|parameter| !names.insert(&parameter.name.text))
        {
            return Err(declared_twice(&again.name));
        }
    }
    if !is_as_strict_as_stap {
        return Ok(());
    }
    if let Some(array) = file
        .globals
        .iter()
        .find(|global| global.capacity > Some(MAX_STAP_CAPACITY))
    {
        return Err(refusal(
            array.name.span,
            format!("this has more than {MAX_STAP_CAPACITY} entries"),
        ));
    }
    match file
        .aliases
        .iter()
        .flat_map(|alias| &alias.names)
        .find(|name| name.optional)
    {
        Some(name) => Err(refusal(
            name.span,
            "the name of an alias cannot be optional",
        )),
        None => Ok(()),
    }
}

struct SyntaxChecker {
    is_in_function: bool,
    is_as_strict_as_stap: bool,
}

impl SyntaxChecker {
    fn statement(&self, statement: &Statement) -> Result<()> {
        match &statement.kind {
            StatementKind::Return(_) if !self.is_in_function => Err(Diagnostic::semantic(
                statement.span,
                "`return` is in no function",
            )
            .help("`next` leaves a handler")),
            StatementKind::Return(value) => self.expressions(value),
            StatementKind::Expression(value) | StatementKind::Delete(value) => {
                self.expression(value)
            }
            StatementKind::Block(statements) => statements
                .iter()
                .try_for_each(|inner| self.statement(inner)),
            StatementKind::If { arms, otherwise } => {
                for (test, then) in arms {
                    self.expression(test)?;
                    self.statement(then)?;
                }
                otherwise.iter().try_for_each(|inner| self.statement(inner))
            }
            StatementKind::Loop {
                start,
                test,
                step,
                body,
            } => {
                self.expressions([start, test, step].into_iter().flatten())?;
                self.statement(body)
            }
            StatementKind::Foreach(foreach) => {
                self.expressions(foreach.limit.iter().chain([&foreach.over]))?;
                self.statement(&foreach.body)
            }
            StatementKind::Try { body, handler, .. } => {
                self.statement(body)?;
                self.statement(handler)
            }
            StatementKind::Next | StatementKind::Break | StatementKind::Continue => Ok(()),
        }
    }

    fn expressions<'e>(&self, all: impl IntoIterator<Item = &'e Expression>) -> Result<()> {
        all.into_iter()
            .try_for_each(|expression| self.expression(expression))
    }

    fn expression(&self, expression: &Expression) -> Result<()> {
        use ExpressionKind::*;
        match &expression.kind {
            Literal(_) | Variable(_) | Wildcard => Ok(()),
            Index(_, keys) if keys.is_empty() => {
                Err(Diagnostic::parse(expression.span, "this has no keys")
                    .help("write the array's name alone"))
            }
            Index(base, keys) => self.expressions(keys.iter().chain([&**base])),
            Unary(_, operand)
            | Increment {
                variable: operand, ..
            } => self.expression(operand),
            Binary(_, left, right)
            | And(left, right)
            | Or(left, right)
            | Assign {
                to: left,
                value: right,
                ..
            }
            | Accumulate {
                into: left,
                value: right,
            } => self.expressions([&**left, right]),
            Choice(parts) => self.expressions(&**parts),
            Matches { text, pattern, .. } => {
                literal_text(pattern, "a regular expression")?;
                self.expression(text)
            }
            Contains { keys, .. } => self.expressions(keys),
            Call(name, arguments) => {
                self.call(&name.text, arguments, expression)?;
                self.expressions(arguments)
            }
            Target(target) => self.expressions(
                target
                    .steps
                    .iter()
                    .filter_map(AccessStep::index)
                    .chain([&target.root]),
            ),
        }
    }

    fn call(&self, name: &str, arguments: &[Expression], call: &Expression) -> Result<()> {
        if name.starts_with('@') && !OPERATORS.contains(&name) && Extractor::named(name).is_none() {
            return Err(Diagnostic::semantic(
                call.span,
                format!("unknown operator or macro `{name}`"),
            )
            .suggest(name, OPERATORS));
        }
        if let ("printd" | "printdln", [delimiter, values @ ..]) =
            (name.strip_prefix('s').unwrap_or(name), arguments)
        {
            literal_text(delimiter, "a delimiter")?;
            if self.is_as_strict_as_stap && values.len() < 2 {
                return Err(refusal(call.span, "this joins fewer than two values"));
            }
        }
        Ok(())
    }
}

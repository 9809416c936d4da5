//! The faults that can be seen without knowing what any name means, which is all that `-p1` checks.
//!
//! The parser accepts a little more than the language, and leaves these to the checker.

use super::call::OPERATORS;
use super::declarations::{Declarations, declared_twice};
use super::expression::literal_text;
use super::portability::refusal;
use crate::script::diagnostic::{Diagnostic, Result};
use crate::script::front::ast::{Expression, ExpressionKind, ScriptFile, Statement, StatementKind};
use crate::script::operator::Extractor;

/// The most entries that SystemTap lets an array be declared with.
const MAX_STAP_CAPACITY: usize = 100_000_000;

pub fn check(file: &ScriptFile, is_as_strict_as_stap: bool) -> Result<()> {
    Declarations::of(std::slice::from_ref(file))?;
    check_declarations(file, is_as_strict_as_stap)?;
    let in_function = SyntaxChecker {
        is_in_function: true,
        is_as_strict_as_stap,
    };
    for function in &file.functions {
        in_function.statement(&function.body)?;
    }
    let in_probe = SyntaxChecker {
        is_in_function: false,
        is_as_strict_as_stap,
    };
    for probe in &file.probes {
        in_probe.statement(&probe.body)?;
    }
    for alias in &file.aliases {
        for body in alias.prologue.iter().chain(&alias.epilogue) {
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
        if matches!(statement.kind, StatementKind::Return(_)) && !self.is_in_function {
            let error = Diagnostic::semantic(statement.span, "`return` is in no function");
            return Err(error.help("`next` leaves a handler"));
        }
        for expression in statement.expressions() {
            self.expression(expression)?;
        }
        for inner in statement.inner_statements() {
            self.statement(inner)?;
        }
        Ok(())
    }

    fn expression(&self, expression: &Expression) -> Result<()> {
        match &expression.kind {
            ExpressionKind::Index(_, keys) if keys.is_empty() => {
                return Err(Diagnostic::parse(expression.span, "this has no keys")
                    .help("write the array's name alone"));
            }
            ExpressionKind::Matches { pattern, .. } => {
                _ = literal_text(pattern, "a regular expression")?
            }
            ExpressionKind::Call(name, arguments) => {
                self.call(&name.text, arguments, expression)?
            }
            _ => {}
        }
        for operand in expression.kind.operands() {
            self.expression(operand)?;
        }
        Ok(())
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

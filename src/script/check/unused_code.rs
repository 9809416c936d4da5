//! Removes the code of a script that has no effect, as SystemTap does before it looks at names and
//! types.
//!
//! Scripts rely on that: `name = $name` is no error at a place without that variable, as long as
//! nothing reads `name`. A read that could fail counts as having no effect. A call of one of the
//! script's functions always has one.

use super::declarations::SCRIPT_FILE;
use crate::script::builtins;
use crate::script::diagnostic::Diagnostic;
use crate::script::front::ast::{Expression, ExpressionKind, ScriptFile, Statement, StatementKind};
use rustc_hash::FxHashSet;
use std::rc::Rc;

/// Removing one assignment can leave another unused. Each round goes over the whole body, so without
/// a bound a long chain of them would take time that grows with its square.
const MAX_ROUNDS: usize = 8;

type Names = FxHashSet<Rc<str>>;

pub fn remove(files: &mut [ScriptFile], warnings: &mut Vec<Diagnostic>) {
    let (mut shared, mut functions) = (Names::default(), Names::default());
    for file in files.iter() {
        shared.extend(file.globals.iter().map(|global| global.name.text.clone()));
        functions.extend(
            file.functions
                .iter()
                .map(|function| function.name.text.clone()),
        );
        for epilogue in file
            .aliases
            .iter()
            .filter_map(|alias| alias.epilogue.as_ref())
        {
            add_reads_of_statement(epilogue, &mut shared);
        }
    }
    let script = &mut files[SCRIPT_FILE];
    let handlers = script.probes.iter_mut().map(|probe| &mut probe.body);
    for body in handlers.chain(
        script
            .functions
            .iter_mut()
            .map(|function| &mut function.body),
    ) {
        for _ in 0..MAX_ROUNDS {
            let mut read = Names::default();
            add_reads_of_statement(body, &mut read);
            let mut remover = Remover {
                shared: &shared,
                functions: &functions,
                read,
                has_removed: false,
                warnings,
            };
            remover.simplify(body);
            if !remover.has_removed {
                break;
            }
        }
    }
}

fn add_reads_of_statement(statement: &Statement, read: &mut Names) {
    for expression in statement.expressions() {
        add_reads(expression, read);
    }
    for inner in statement.inner_statements() {
        add_reads_of_statement(inner, read);
    }
}

fn add_reads(expression: &Expression, read: &mut Names) {
    if let Some((_, value)) = as_assignment(expression) {
        return add_reads(value, read);
    }
    if let ExpressionKind::Variable(name) = &expression.kind {
        read.insert(name.clone());
    }
    for operand in expression.kind.operands() {
        add_reads(operand, read);
    }
}

/// The name and the value of `name = value` or `name <<< value`.
fn as_assignment(expression: &Expression) -> Option<(&Rc<str>, &Expression)> {
    let (ExpressionKind::Assign {
        to,
        op: None,
        value,
    }
    | ExpressionKind::Accumulate { into: to, value }) = &expression.kind
    else {
        return None;
    };
    match &to.kind {
        ExpressionKind::Variable(name) => Some((name, value)),
        _ => None,
    }
}

fn is_empty(statement: &Statement) -> bool {
    matches!(&statement.kind, StatementKind::Block(statements) if statements.is_empty())
}

/// One round over one handler or function.
struct Remover<'a> {
    /// The globals, and the locals that an alias's epilogue may read.
    shared: &'a Names,
    /// These may hide built-ins.
    functions: &'a Names,
    read: Names,
    has_removed: bool,
    warnings: &'a mut Vec<Diagnostic>,
}

impl Remover<'_> {
    fn is_unread(&self, name: &Rc<str>) -> bool {
        !self.read.contains(name) && !self.shared.contains(name)
    }

    fn has_effect(&self, expression: &Expression) -> bool {
        if let Some((name, value)) = as_assignment(expression) {
            return !self.is_unread(name) || self.has_effect(value);
        }
        let has_own_effect = match &expression.kind {
            // A match is kept for `matched()`, and `in` so that its array is checked.
            ExpressionKind::Assign { .. }
            | ExpressionKind::Accumulate { .. }
            | ExpressionKind::Increment { .. }
            | ExpressionKind::Contains { .. }
            | ExpressionKind::Matches { .. } => true,
            ExpressionKind::Call(name, _) if name.text.starts_with('@') => false,
            ExpressionKind::Call(name, arguments) => {
                let mut entries = builtins::named(&name.text);
                let entry = entries.find(|entry| entry.parameters().count() == arguments.len());
                self.functions.contains(&name.text)
                    || !entry.is_some_and(|entry| entry.only_reads())
            }
            _ => false,
        };
        has_own_effect
            || expression
                .kind
                .operands()
                .into_iter()
                .any(|operand| self.has_effect(operand))
    }

    fn simplify(&mut self, statement: &mut Statement) {
        let is_needed = match &mut statement.kind {
            StatementKind::Expression(_) => false,
            StatementKind::Block(statements) => {
                statements.iter_mut().for_each(|inner| self.simplify(inner));
                statements.retain(|inner| !is_empty(inner));
                true
            }
            StatementKind::If { arms, otherwise } => {
                let branches = arms
                    .iter_mut()
                    .map(|(_, then)| then)
                    .chain(otherwise.as_deref_mut());
                branches.for_each(|branch| self.simplify(branch));
                false
            }
            // An empty loop may still run into `MAXACTION`.
            StatementKind::Loop {
                start, step, body, ..
            } => {
                start.take_if(|start| !self.has_effect(start));
                step.take_if(|step| !self.has_effect(step));
                self.simplify(body);
                true
            }
            StatementKind::Foreach(foreach) => {
                self.simplify(&mut foreach.body);
                foreach
                    .keys
                    .iter()
                    .chain(&foreach.value)
                    .any(|name| !self.is_unread(&name.text))
            }
            StatementKind::Try { body, handler, .. } => {
                self.simplify(body);
                self.simplify(handler);
                true
            }
            _ => true,
        };
        if is_needed
            || !statement.inner_statements().into_iter().all(is_empty)
            || statement
                .expressions()
                .into_iter()
                .any(|expression| self.has_effect(expression))
        {
            return;
        }
        if let StatementKind::Expression(expression) = &statement.kind
            && let Some((name, _)) = as_assignment(expression)
        {
            self.warn_of_unread(name, expression);
        }
        statement.kind = StatementKind::Block(Vec::new());
        self.has_removed = true;
    }

    fn warn_of_unread(&mut self, name: &str, assignment: &Expression) {
        if self.warnings.len() < super::finish::MAX_WARNINGS_OF_A_KIND {
            let message = format!("`{name}` is never read, so this is left out");
            self.warnings
                .push(Diagnostic::warning(assignment.span, message).help("-u keeps it"));
        }
    }
}

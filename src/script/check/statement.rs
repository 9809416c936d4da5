//! Checking statements.

use super::body::{BodyChecker, Usage};
use super::types::TypeVar;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::front::ast::{
    self, Expression, ExpressionKind, Identifier, Order, SortKey, Statement, StatementKind,
};
use crate::script::program::{ForeachLoop, Node, Operation, Storage};
use crate::script::value::ScriptType;
use std::rc::Rc;

impl BodyChecker<'_, '_> {
    pub fn statement(&mut self, statement: &Statement) -> Result<Node> {
        let span = statement.span;
        self.checker.budget.spend(1, span)?;
        let node = |op, operands| Ok(Node::new(op, operands, span));
        match &statement.kind {
            StatementKind::Expression(expr) => self.effect(expr),
            StatementKind::Block(statements) => {
                let mut operands = Vec::new();
                for statement in statements {
                    operands.push(self.statement(statement)?);
                }
                node(Operation::Block, operands)
            }
            StatementKind::If { arms, otherwise } => {
                let mut operands = Vec::new();
                for (test, then) in arms {
                    operands.push(self.value_of_type(test, ScriptType::Long)?);
                    operands.push(self.statement(then)?);
                }
                operands.push(match otherwise {
                    Some(otherwise) => self.statement(otherwise)?,
                    None => Node::nothing(span),
                });
                node(Operation::If, operands)
            }
            StatementKind::Loop {
                start,
                test,
                step,
                body,
            } => {
                let start = self.optional_effect(start.as_ref(), span)?;
                let test = match test {
                    Some(test) => self.value_of_type(test, ScriptType::Long)?,
                    None => Node::constant(true, span),
                };
                let step = self.optional_effect(step.as_ref(), span)?;
                let body = self.loop_body(body)?;
                let repeat = Node::new(Operation::Loop, vec![test, body, step], span);
                node(Operation::Block, vec![start, repeat])
            }
            StatementKind::Foreach(foreach) => self.foreach(foreach, span),
            StatementKind::Try {
                body,
                message,
                handler,
            } => {
                let body = self.statement(body)?;
                let message = match message {
                    Some(name) => Some(self.assigned_variable(name, ScriptType::Text)?),
                    None => None,
                };
                let handler = self.statement(handler)?;
                node(Operation::Try { message }, vec![body, handler])
            }
            StatementKind::Delete(what) => self.delete(what),
            StatementKind::Return(value) => self.return_statement(value.as_ref(), span),
            StatementKind::Next => node(Operation::Next, Vec::new()),
            StatementKind::Break | StatementKind::Continue if self.open_loops == 0 => {
                Err(Diagnostic::semantic(span, "this is in no loop")
                    .help("`next` leaves a handler"))
            }
            StatementKind::Break => node(Operation::Break, Vec::new()),
            StatementKind::Continue => node(Operation::Continue, Vec::new()),
        }
    }

    fn optional_effect(&mut self, expr: Option<&Expression>, span: Span) -> Result<Node> {
        match expr {
            Some(expr) => self.effect(expr),
            None => Ok(Node::nothing(span)),
        }
    }

    /// Turns a point's `if (condition)` into the statement `if (condition) {} else next`. It must
    /// be checked before any local is known.
    pub fn condition(&mut self, condition: &Expression) -> Result<Node> {
        let span = condition.span;
        let test = self.value_of_type(condition, ScriptType::Long)?;
        if let Some((name, local)) = self.locals.first() {
            let error = Diagnostic::semantic(local.span, format!("`{name}` is not a global"));
            return Err(error.help("a probe's condition can use only globals"));
        }
        let leave = Node::new(Operation::Next, Vec::new(), span);
        Ok(Node::new(
            Operation::If,
            vec![test, Node::nothing(span), leave],
            span,
        ))
    }

    /// A `.plt.return` has no `$return`, since its type is not known. Scripts find its result in a
    /// local `retval`. If the handler uses that, this gives `try { retval = returnval() } catch
    /// {}`.
    pub fn implicit_retval(&mut self) -> Result<Option<Node>> {
        let span = match self.locals.get("retval") {
            Some(local) if !local.is_assigned => local.span,
            _ => return Ok(None),
        };
        let identifier = |text: &str| Identifier {
            text: text.into(),
            span,
        };
        let (result, _) = self.call(&identifier("returnval"), &[], span)?;
        let retval = self.assigned_variable(&identifier("retval"), ScriptType::Long)?;
        let store = Node::new(Operation::Store(retval, None), vec![result], span);
        let operands = vec![store, Node::nothing(span)];
        Ok(Some(Node::new(
            Operation::Try { message: None },
            operands,
            span,
        )))
    }

    fn loop_body(&mut self, body: &Statement) -> Result<Node> {
        self.open_loops += 1;
        let body = self.statement(body);
        self.open_loops -= 1;
        body
    }

    /// A variable that a statement sets to a value of this type.
    fn assigned_variable(&mut self, name: &Identifier, ty: ScriptType) -> Result<Storage> {
        let (slot, found) = self.scalar(&name.text, name.span, Usage::Both)?;
        self.checker.types.require(found, ty, name.span)?;
        Ok(slot)
    }

    fn return_statement(&mut self, value: Option<&Expression>, span: Span) -> Result<Node> {
        let Some(result) = self.result else {
            let error = Diagnostic::semantic(span, "`return` is in no function");
            return Err(error.help("`next` leaves a handler"));
        };
        let mut operands = Vec::new();
        if let Some(value) = value {
            operands.push(self.value_like(value, result)?);
        }
        Ok(Node::new(Operation::Return, operands, span))
    }

    fn delete(&mut self, what: &Expression) -> Result<Node> {
        let (slot, keys) = match &what.kind {
            ExpressionKind::Variable(name) => match self.visible_global(name, Usage::Write) {
                Some(global) => (Storage::Global(global), Vec::new()),
                None => (self.scalar(name, what.span, Usage::Write)?.0, Vec::new()),
            },
            _ => {
                let (global, keys) = self.slice(what, Usage::Write)?;
                (Storage::Element(global), keys)
            }
        };
        Ok(Node::new(Operation::Delete(slot), keys, what.span))
    }

    fn foreach(&mut self, written: &ast::ForeachStatement, span: Span) -> Result<Node> {
        let (foreach, keys) = match &written.over.kind {
            ExpressionKind::Call(name, arguments) => self.over_buckets(written, name, arguments)?,
            _ => self.over_entries(written)?,
        };
        let limit = match &written.limit {
            Some(limit) => self.value_of_type(limit, ScriptType::Long)?,
            None => Node::constant(i64::MAX, span),
        };
        let mut operands = vec![self.loop_body(&written.body)?, limit];
        operands.extend(keys);
        Ok(Node::new(
            Operation::Foreach(Rc::new(foreach)),
            operands,
            span,
        ))
    }

    /// A loop over an array, and the keys of its slice if it has one.
    fn over_entries(
        &mut self,
        written: &ast::ForeachStatement,
    ) -> Result<(ForeachLoop, Vec<Node>)> {
        let span = written.over.span;
        let (global, slice) = match &written.over.kind {
            ExpressionKind::Variable(name) => (self.global(name, span, Usage::Read)?, Vec::new()),
            _ => self.slice(&written.over, Usage::Read)?,
        };
        if let Some(Order {
            by: SortKey::Value(Some(_)),
            ..
        }) = written.order
        {
            self.use_as_aggregate(global, span)?;
        }
        let key_types = self.key_types(global, written.keys.len(), span)?;
        let mut foreach = ForeachLoop {
            global,
            buckets: false,
            keys: Vec::new(),
            value: None,
            order: written.order,
        };
        for (name, ty) in written.keys.iter().zip(key_types) {
            foreach.keys.push(self.loop_variable(name, ty)?);
        }
        if let Some(name) = &written.value {
            let ty = self.value_type(global, name.span)?;
            foreach.value = Some(self.loop_variable(name, ty)?);
        }
        Ok((foreach, slice))
    }

    fn loop_variable(&mut self, name: &Identifier, wanted: TypeVar) -> Result<Storage> {
        let (slot, found) = self.scalar(&name.text, name.span, Usage::Both)?;
        self.checker.types.unify(found, wanted, name.span)?;
        Ok(slot)
    }

    /// A loop over a histogram, and the keys of its aggregate.
    fn over_buckets(
        &mut self,
        written: &ast::ForeachStatement,
        name: &Identifier,
        arguments: &[Expression],
    ) -> Result<(ForeachLoop, Vec<Node>)> {
        let (global, keys) = self.histogram(name, arguments)?;
        let [index] = &written.keys[..] else {
            return Err(Diagnostic::semantic(
                written.over.span,
                "a histogram has one key, the number of the bucket",
            ));
        };
        let index = self.assigned_variable(index, ScriptType::Long)?;
        let mut foreach = ForeachLoop {
            global,
            buckets: true,
            keys: vec![index],
            value: None,
            order: written.order,
        };
        if let Some(name) = &written.value {
            foreach.value = Some(self.assigned_variable(name, ScriptType::Long)?);
        }
        Ok((foreach, keys))
    }
}

//! Checking statements.

use super::scope::{Body, Usage};
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::program::{Foreach, Node, Op, Slot};
use crate::script::syntax::ast::{
    self, Expr, ExprKind, Name, Order, SortKey, Statement, StatementKind,
};
use crate::script::value::Type;
use std::rc::Rc;

impl Body<'_, '_> {
    pub fn statement(&mut self, statement: &Statement) -> Result<Node> {
        let span = statement.span;
        self.checker.budget.spend(1, span)?;
        let node = |op, operands| Ok(Node::new(op, operands, span));
        match &statement.kind {
            StatementKind::Expr(expr) => self.effect(expr),
            StatementKind::Block(statements) => node(
                Op::Block,
                statements
                    .iter()
                    .map(|statement| self.statement(statement))
                    .collect::<Result<_>>()?,
            ),
            StatementKind::If { arms, otherwise } => {
                let mut operands = Vec::new();
                for (test, then) in arms {
                    operands.extend([self.typed(test, Type::Long)?, self.statement(then)?]);
                }
                operands.push(
                    otherwise
                        .as_ref()
                        .map_or(Ok(Node::nothing(span)), |it| self.statement(it))?,
                );
                node(Op::If, operands)
            }
            StatementKind::Loop {
                start,
                test,
                step,
                body,
            } => {
                let start = start
                    .as_ref()
                    .map_or(Ok(Node::nothing(span)), |start| self.effect(start))?;
                let test = test
                    .as_ref()
                    .map_or(Ok(Node::constant(true, span)), |test| {
                        self.typed(test, Type::Long)
                    })?;
                let step = step
                    .as_ref()
                    .map_or(Ok(Node::nothing(span)), |step| self.effect(step))?;
                node(
                    Op::Block,
                    vec![
                        start,
                        Node::new(Op::Loop, vec![test, self.loop_body(body)?, step], span),
                    ],
                )
            }
            StatementKind::Foreach(foreach) => self.foreach(foreach, span),
            StatementKind::Try {
                body,
                message,
                handler,
            } => {
                let body = self.statement(body)?;
                let message = message
                    .as_ref()
                    .map(|name| self.bind(name, Type::Text))
                    .transpose()?;
                node(Op::Try { message }, vec![body, self.statement(handler)?])
            }
            StatementKind::Delete(what) => self.delete(what),
            StatementKind::Return(value) => self.return_statement(value.as_ref(), span),
            StatementKind::Next => node(Op::Next, Vec::new()),
            StatementKind::Break | StatementKind::Continue if self.open_loops == 0 => {
                Err(Diagnostic::semantic(span, "this is in no loop")
                    .help("`next` leaves a handler"))
            }
            StatementKind::Break => node(Op::Break, Vec::new()),
            StatementKind::Continue => node(Op::Continue, Vec::new()),
        }
    }

    /// `if (gate) {} else next`. It is checked before any local is known.
    pub fn gate(&mut self, file: usize, gate: &Expr) -> Result<Node> {
        self.file = file;
        let test = self.typed(gate, Type::Long)?;
        if let Some((name, local)) = self.locals.first() {
            let error = Diagnostic::semantic(local.span, format!("`{name}` is not a global"));
            return Err(error.help("a probe's gate can use only globals"));
        }
        let leave = Node::new(Op::Next, Vec::new(), gate.span);
        Ok(Node::new(
            Op::If,
            vec![test, Node::nothing(gate.span), leave],
            gate.span,
        ))
    }

    /// A `.plt.return` has no `$return`, for want of a type. Scripts find its result in a local `retval`.
    pub fn implicit_retval(&mut self) -> Result<Option<Node>> {
        let Some(local) = self.locals.get("retval").filter(|local| !local.is_assigned) else {
            return Ok(None);
        };
        let (name, span) = (
            Name {
                text: "retval".into(),
                span: local.span,
            },
            local.span,
        );
        let result = self
            .call(
                &Name {
                    text: "returnval".into(),
                    span,
                },
                &[],
                span,
            )?
            .0;
        let store = Node::new(
            Op::Store(self.bind(&name, Type::Long)?, None),
            vec![result],
            span,
        );
        Ok(Some(Node::new(
            Op::Try { message: None },
            vec![store, Node::nothing(span)],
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
    fn bind(&mut self, name: &Name, ty: Type) -> Result<Slot> {
        let (slot, found) = self.scalar(&name.text, name.span, Usage::Both)?;
        self.checker
            .types
            .require(found, ty, name.span)
            .map(|()| slot)
    }

    fn return_statement(&mut self, value: Option<&Expr>, span: Span) -> Result<Node> {
        let result = (self.result).ok_or_else(|| {
            Diagnostic::semantic(span, "`return` is in no function").help("`next` leaves a handler")
        })?;
        let value = value.map(|value| self.like(value, result)).transpose()?;
        Ok(Node::new(Op::Return, value.into_iter().collect(), span))
    }

    fn delete(&mut self, what: &Expr) -> Result<Node> {
        let (slot, keys) = match &what.kind {
            ExprKind::Variable(name) => match self.visible_global(name, Usage::Write) {
                Some(global) => (Slot::Global(global), Vec::new()),
                None => (self.scalar(name, what.span, Usage::Write)?.0, Vec::new()),
            },
            _ => {
                let (global, keys) = self.slice(what, Usage::Write)?;
                (Slot::Element(global), keys)
            }
        };
        Ok(Node::new(Op::Delete(slot), keys, what.span))
    }

    fn foreach(&mut self, written: &ast::Foreach, span: Span) -> Result<Node> {
        let (foreach, keys) = match &written.over.kind {
            ExprKind::Call(name, arguments) => self.over_buckets(written, name, arguments)?,
            _ => self.over_entries(written)?,
        };
        let limit = written
            .limit
            .as_ref()
            .map_or(Ok(Node::constant(i64::MAX, span)), |it| {
                self.typed(it, Type::Long)
            })?;
        let operands = [self.loop_body(&written.body)?, limit]
            .into_iter()
            .chain(keys)
            .collect();
        Ok(Node::new(Op::Foreach(Rc::new(foreach)), operands, span))
    }

    fn over_entries(&mut self, written: &ast::Foreach) -> Result<(Foreach, Vec<Node>)> {
        let span = written.over.span;
        let (global, slice) = match &written.over.kind {
            ExprKind::Variable(name) => (self.global(name, span, Usage::Read)?, Vec::new()),
            _ => self.slice(&written.over, Usage::Read)?,
        };
        if let Some(Order {
            by: SortKey::Value(Some(_)),
            ..
        }) = written.order
        {
            self.use_as_aggregate(global, span)?;
        }
        let mut types = self.key_types(global, written.keys.len(), span)?;
        types.extend(
            written
                .value
                .as_ref()
                .map(|name| self.value_type(global, name.span))
                .transpose()?,
        );
        let mut keys = Vec::new();
        for (name, wanted) in written.keys.iter().chain(&written.value).zip(types) {
            let (slot, found) = self.scalar(&name.text, name.span, Usage::Both)?;
            self.checker.types.unify(found, wanted, name.span)?;
            keys.push(slot);
        }
        let value = written.value.as_ref().and_then(|_| keys.pop());
        Ok((
            Foreach {
                global,
                buckets: false,
                keys,
                value,
                order: written.order,
            },
            slice,
        ))
    }

    fn over_buckets(
        &mut self,
        written: &ast::Foreach,
        name: &Name,
        arguments: &[Expr],
    ) -> Result<(Foreach, Vec<Node>)> {
        let (global, keys) = self.histogram(name, arguments)?;
        let [index] = &written.keys[..] else {
            return Err(Diagnostic::semantic(
                written.over.span,
                "a histogram has one key, the number of the bucket",
            ));
        };
        let index = self.bind(index, Type::Long)?;
        let value = written
            .value
            .as_ref()
            .map(|name| self.bind(name, Type::Long))
            .transpose()?;
        Ok((
            Foreach {
                global,
                buckets: true,
                keys: vec![index],
                value,
                order: written.order,
            },
            keys,
        ))
    }
}

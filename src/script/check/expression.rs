//! Checking expressions, other than calls and the target's variables.

use super::body::{BodyChecker, Usage};
use super::types::TypeVar;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::format::FormatPiece;
use crate::script::front::ast::{Expression, ExpressionKind};
use crate::script::operator::{BinaryOperator, UnaryOperator};
use crate::script::program::{Node, Operation, Storage};
use crate::script::value::{ScriptType, ScriptValue};

/// A checked expression, and its type.
pub type Typed = (Node, TypeVar);

impl BodyChecker<'_, '_> {
    /// An expression whose value is thrown away. A global that is only counted up is then not read.
    pub fn effect(&mut self, expr: &Expression) -> Result<Node> {
        Ok(self.expression(expr, Usage::Write)?.0)
    }

    /// An expression that gives a number or a string.
    pub fn value(&mut self, expr: &Expression) -> Result<Typed> {
        let (node, ty) = self.expression(expr, Usage::Both)?;
        if self.checker.types.of(ty) == Some(ScriptType::Void) {
            return Err(
                Diagnostic::semantic(expr.span, "type mismatch: this gives no value").help(
                    "make it a statement of its own; `sprintf` and its kin return their text",
                ),
            );
        }
        if matches!(node.op, Operation::Call(_)) {
            self.checker.used_results.push((ty, expr.span));
        }
        Ok((node, ty))
    }

    /// An expression that must give this type.
    pub fn value_of_type(&mut self, expr: &Expression, wanted: ScriptType) -> Result<Node> {
        let (node, found) = self.value(expr)?;
        self.checker.types.require(found, wanted, expr.span)?;
        Ok(node)
    }

    /// An expression that must give the same type as something else, which may not be known yet.
    pub fn value_like(&mut self, expr: &Expression, wanted: TypeVar) -> Result<Node> {
        let (node, found) = self.value(expr)?;
        self.checker.types.unify(found, wanted, expr.span)?;
        Ok(node)
    }

    /// Makes the node of an operation whose result has this type.
    pub fn node_of_type(
        &mut self,
        ty: ScriptType,
        op: Operation,
        operands: Vec<Node>,
        span: Span,
    ) -> Result<Typed> {
        let ty = self.checker.types.known(ty, span);
        Ok((Node::new(op, operands, span), ty))
    }

    /// `assigned` is how a variable is used if `expr` assigns to it.
    fn expression(&mut self, expr: &Expression, assigned: Usage) -> Result<Typed> {
        let span = expr.span;
        self.checker.budget.spend(1, span)?;
        match &expr.kind {
            ExpressionKind::Literal(value) => self.node_of_type(
                value.ty(),
                Operation::Const(self.literal(value)),
                Vec::new(),
                span,
            ),
            ExpressionKind::Index(base, index) if matches!(base.kind, ExpressionKind::Call(..)) => {
                self.bucket(base, index, span)
            }
            ExpressionKind::Variable(_) | ExpressionKind::Index(..) => {
                let (slot, keys, ty) = self.variable(expr, Usage::Read)?;
                Ok((Node::new(Operation::Load(slot), keys, span), ty))
            }
            ExpressionKind::Wildcard => Err(Diagnostic::semantic(
                span,
                "`*` stands for any key, and gives no single entry",
            )
            .help("use it with `in`, `delete` or `foreach`")),
            ExpressionKind::Unary(op, operand) => {
                self.on_numbers(Operation::Unary(*op), &[operand], span)
            }
            ExpressionKind::Binary(op, left, right) => self.binary(*op, left, right, span),
            // As a statement, `test && exit()` is an `if`.
            ExpressionKind::And(left, right) if assigned == Usage::Write => {
                let test = self.value_of_type(left, ScriptType::Long)?;
                let (then, ty) = self.expression(right, Usage::Both)?;
                if self.checker.types.of(ty) != Some(ScriptType::Void) {
                    self.checker
                        .types
                        .require(ty, ScriptType::Long, right.span)?;
                }
                self.node_of_type(
                    ScriptType::Void,
                    Operation::If,
                    vec![test, then, Node::nothing(span)],
                    span,
                )
            }
            ExpressionKind::And(left, right) => {
                self.on_numbers(Operation::And, &[left, right], span)
            }
            ExpressionKind::Or(left, right) => self.on_numbers(Operation::Or, &[left, right], span),
            ExpressionKind::Choice(parts) => self.choice(parts, assigned, span),
            ExpressionKind::Matches {
                text,
                pattern,
                negated,
            } => {
                let operands = vec![self.value_of_type(text, ScriptType::Text)?];
                let source = literal_text(pattern, "a regular expression")?;
                let checker = &mut *self.checker;
                let pattern =
                    checker
                        .patterns
                        .compile(source, pattern.span, &mut checker.budget)?;
                let op = Operation::Matches {
                    pattern,
                    negated: *negated,
                };
                self.node_of_type(ScriptType::Long, op, operands, span)
            }
            ExpressionKind::Contains { keys, array } => {
                let global = self.global(&array.text, array.span, Usage::Read)?;
                let keys = self.keys(global, keys, true, span)?;
                self.node_of_type(ScriptType::Long, Operation::Contains(global), keys, span)
            }
            ExpressionKind::Assign { to, op, value } => self.assign(to, *op, value, assigned, span),
            ExpressionKind::Increment {
                variable,
                by,
                yields_old,
            } => {
                let (slot, keys, ty) = self.variable(variable, assigned)?;
                self.checker
                    .types
                    .require(ty, ScriptType::Long, variable.span)?;
                let op = Operation::Increment {
                    slot,
                    by: *by,
                    yields_old: *yields_old,
                };
                Ok((Node::new(op, keys, span), ty))
            }
            ExpressionKind::Accumulate { into, value } => {
                let (global, mut operands) = self.aggregate(into, Usage::Write)?;
                operands.insert(0, self.value_of_type(value, ScriptType::Long)?);
                self.node_of_type(
                    ScriptType::Long,
                    Operation::Accumulate(global),
                    operands,
                    span,
                )
            }
            ExpressionKind::Call(name, arguments) => self.call(name, arguments, span),
            ExpressionKind::Target(target) => self.target(target, span),
        }
    }

    /// An operation that takes numbers and gives a number.
    fn on_numbers(&mut self, op: Operation, operands: &[&Expression], span: Span) -> Result<Typed> {
        let mut nodes = Vec::new();
        for operand in operands {
            nodes.push(self.value_of_type(operand, ScriptType::Long)?);
        }
        self.node_of_type(ScriptType::Long, op, nodes, span)
    }

    fn binary(
        &mut self,
        op: BinaryOperator,
        left: &Expression,
        right: &Expression,
        span: Span,
    ) -> Result<Typed> {
        if op.is_comparison() {
            let (left, ty) = self.value(left)?;
            let operands = vec![left, self.value_like(right, ty)?];
            return self.node_of_type(ScriptType::Long, Operation::Binary(op), operands, span);
        }
        let ty = operand_type(op);
        let (left, right) = (
            self.value_of_type(left, ty)?,
            self.value_of_type(right, ty)?,
        );
        let operands = vec![left, self.right_operand(op, right)];
        self.node_of_type(ty, Operation::Binary(op), operands, span)
    }

    /// SystemTap shifts by 0 in place of a negative count.
    fn right_operand(&self, op: BinaryOperator, right: Node) -> Node {
        use BinaryOperator::{ShiftLeft, ShiftRight, ShiftRightUnsigned};
        let is_shift = matches!(op, ShiftLeft | ShiftRight | ShiftRightUnsigned);
        if !self.checker.dialect.is_stap || !is_shift || right.number() >= Some(0) {
            return right;
        }
        let span = right.span;
        Node::new(
            Operation::Unary(UnaryOperator::AtLeastZero),
            vec![right],
            span,
        )
    }

    /// SystemTap's strings are C's, so a literal ends at its first NUL.
    fn literal(&self, value: &ScriptValue) -> ScriptValue {
        if self.checker.dialect.is_stap
            && let ScriptValue::Text(text) = value
            && let Some(len) = memchr::memchr(0, text)
        {
            return text[..len].into();
        }
        value.clone()
    }

    /// SystemTap's variables have room for `MAXSTRINGLEN`. Joining a longer literal to "" cuts it.
    fn cut_to_fit(&self, value: Node) -> Node {
        match &value.op {
            Operation::Const(ScriptValue::Text(text))
                if self.checker.dialect.is_stap && text.len() >= self.checker.limits.string_len =>
            {
                let empty = Node::constant("", value.span);
                value.binary(BinaryOperator::Concatenate, empty)
            }
            _ => value,
        }
    }

    fn choice(
        &mut self,
        [test, then, otherwise]: &[Expression; 3],
        assigned: Usage,
        span: Span,
    ) -> Result<Typed> {
        let asks_for_variable =
            matches!(&test.kind, ExpressionKind::Call(name, _) if &*name.text == "@defined");
        let test = self.value_of_type(test, ScriptType::Long)?;
        let (mut then, mut wanted) = self.expression(then, assigned)?;
        let (otherwise, found) = self.expression(otherwise, assigned)?;
        // In `@defined($x) ? $x : "none"` SystemTap keeps only one branch at each place, so the two can
        // differ in type. A handler has one type for all its places, so here the number is written out.
        let types = &mut self.checker.types;
        if asks_for_variable
            && types.of(wanted) == Some(ScriptType::Long)
            && types.of(found) == Some(ScriptType::Text)
        {
            let print = Operation::Print {
                pieces: [FormatPiece::Plain].into(),
                to_string: true,
            };
            then = Node::new(print, vec![then], span);
            wanted = found;
        }
        // Where the value is thrown away, the two need not agree.
        if assigned != Usage::Write {
            self.checker.types.unify(found, wanted, otherwise.span)?;
        }
        Ok((
            Node::new(Operation::If, vec![test, then, otherwise], span),
            wanted,
        ))
    }

    fn assign(
        &mut self,
        to: &Expression,
        op: Option<BinaryOperator>,
        value: &Expression,
        usage: Usage,
        span: Span,
    ) -> Result<Typed> {
        let (slot, mut operands, ty) = self.variable(to, usage)?;
        if let Some(op) = op {
            self.checker.types.require(ty, operand_type(op), to.span)?;
        }
        let value = self.value_like(value, ty)?;
        let value = match op {
            Some(op) => self.right_operand(op, value),
            None => self.cut_to_fit(value),
        };
        operands.insert(0, value);
        Ok((Node::new(Operation::Store(slot, op), operands, span), ty))
    }

    /// A scalar or an element of an array, with its keys.
    fn variable(
        &mut self,
        expr: &Expression,
        usage: Usage,
    ) -> Result<(Storage, Vec<Node>, TypeVar)> {
        if let ExpressionKind::Variable(name) = &expr.kind {
            let (slot, ty) = self.scalar(name, expr.span, usage)?;
            return Ok((slot, Vec::new(), ty));
        }
        let (global, keys) = self.element(expr, usage, false)?;
        Ok((
            Storage::Element(global),
            keys,
            self.value_type(global, expr.span)?,
        ))
    }

    /// `name` or `name[keys]`, holding an aggregate.
    pub fn aggregate(&mut self, expr: &Expression, usage: Usage) -> Result<(usize, Vec<Node>)> {
        let (global, keys) = self.element(expr, usage, false)?;
        self.use_as_aggregate(global, expr.span)?;
        Ok((global, keys))
    }

    /// `name[keys]`, where a key may be `*`.
    pub fn slice(&mut self, expr: &Expression, usage: Usage) -> Result<(usize, Vec<Node>)> {
        self.element(expr, usage, true)
    }

    /// A global and its keys, of which it may have none.
    fn element(
        &mut self,
        expr: &Expression,
        usage: Usage,
        wildcards: bool,
    ) -> Result<(usize, Vec<Node>)> {
        let (base, keys): (_, &[_]) = match &expr.kind {
            ExpressionKind::Index(base, keys) => (&**base, keys),
            _ => (expr, &[]),
        };
        match &base.kind {
            ExpressionKind::Variable(name) => {
                let global = self.global(name, base.span, usage)?;
                Ok((global, self.keys(global, keys, wildcards, expr.span)?))
            }
            ExpressionKind::Target(_) if usage != Usage::Read => Err(Diagnostic::semantic(
                expr.span,
                "a script cannot change the target's variables",
            )
            .help(
                "to compare, write `==`; to work on a copy, assign it to a variable without a `$`",
            )),
            _ => Err(Diagnostic::semantic(
                expr.span,
                "expected a variable or an element of an array",
            )),
        }
    }

    fn keys(
        &mut self,
        global: usize,
        keys: &[Expression],
        wildcards: bool,
        span: Span,
    ) -> Result<Vec<Node>> {
        let types = self.key_types(global, keys.len(), span)?;
        let mut nodes = Vec::new();
        for (key, ty) in keys.iter().zip(types) {
            if wildcards && matches!(key.kind, ExpressionKind::Wildcard) {
                nodes.push(Node::new(Operation::Wildcard, Vec::new(), key.span));
            } else {
                nodes.push(self.value_like(key, ty)?);
            }
        }
        Ok(nodes)
    }
}

fn operand_type(op: BinaryOperator) -> ScriptType {
    if op == BinaryOperator::Concatenate {
        ScriptType::Text
    } else {
        ScriptType::Long
    }
}

/// The string that an expression must be. `what` is how the error calls it.
pub fn literal_text<'e>(expr: &'e Expression, what: &str) -> Result<&'e [u8]> {
    match &expr.kind {
        ExpressionKind::Literal(ScriptValue::Text(text)) => Ok(text),
        _ => Err(Diagnostic::semantic(
            expr.span,
            format!("{what} must be a string literal"),
        )),
    }
}

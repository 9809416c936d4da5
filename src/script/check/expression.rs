//! Checking expressions, calls and the target's variables aside.

use super::scope::{Body, Usage};
use super::types::TypeVar;
use super::{Checker, budget};
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::operator::Binary;
use crate::script::program::{Node, Op, Slot};
use crate::script::syntax::ast::{Expr, ExprKind};
use crate::script::value::{Type, Value};
use std::rc::Rc;

/// Room for some thousands of characters and classes, with repetitions written out.
const MAX_REGEX_BYTES: usize = 256 << 10;

pub type Typed = (Node, TypeVar);

impl Body<'_, '_> {
    /// An expression whose value is thrown away. A global that is only counted up is then not read.
    pub fn effect(&mut self, expr: &Expr) -> Result<Node> {
        Ok(self.expression(expr, Usage::Write)?.0)
    }

    /// An expression that gives a number or a string.
    pub fn value(&mut self, expr: &Expr) -> Result<Typed> {
        let (node, ty) = self.expression(expr, Usage::Both)?;
        if self.checker.types.of(ty) == Some(Type::Void) {
            return Err(
                Diagnostic::semantic(expr.span, "type mismatch: this gives no value").help(
                    "make it a statement of its own; `sprintf` and its kin return their text",
                ),
            );
        }
        Ok((node, ty))
    }

    pub fn typed(&mut self, expr: &Expr, wanted: Type) -> Result<Node> {
        let (node, found) = self.value(expr)?;
        self.checker
            .types
            .require(found, wanted, expr.span)
            .map(|()| node)
    }

    pub fn like(&mut self, expr: &Expr, wanted: TypeVar) -> Result<Node> {
        let (node, found) = self.value(expr)?;
        self.checker
            .types
            .unify(found, wanted, expr.span)
            .map(|()| node)
    }

    pub fn giving(&mut self, ty: Type, op: Op, operands: Vec<Node>, span: Span) -> Result<Typed> {
        Ok((
            Node::new(op, operands, span),
            self.checker.types.known(ty, span),
        ))
    }

    /// `assigned` is how a variable is used if `expr` assigns to it.
    fn expression(&mut self, expr: &Expr, assigned: Usage) -> Result<Typed> {
        let span = expr.span;
        self.checker.budget.spend(1, span)?;
        match &expr.kind {
            ExprKind::Literal(value) => Ok((
                Node::constant(value.clone(), span),
                self.checker.types.of_value(value, span),
            )),
            ExprKind::Index(base, index) if matches!(base.kind, ExprKind::Call(..)) => {
                self.bucket(base, index, span)
            }
            ExprKind::Variable(_) | ExprKind::Index(..) => {
                let (slot, keys, ty) = self.variable(expr, Usage::Read)?;
                Ok((Node::new(Op::Load(slot), keys, span), ty))
            }
            ExprKind::Wildcard => Err(Diagnostic::semantic(
                span,
                "`*` stands for any key, and gives no single entry",
            )
            .help("use it with `in`, `delete` or `foreach`")),
            ExprKind::Unary(op, operand) => self.on_numbers(Op::Unary(*op), &[operand], span),
            ExprKind::Binary(op, left, right) => self.binary(*op, left, right, span),
            ExprKind::And(left, right) => self.on_numbers(Op::And, &[left, right], span),
            ExprKind::Or(left, right) => self.on_numbers(Op::Or, &[left, right], span),
            ExprKind::Choice(parts) => self.choice(parts, assigned, span),
            ExprKind::Matches {
                text,
                pattern,
                negated,
            } => {
                let operands = vec![self.typed(text, Type::Text)?];
                let pattern = self.checker.regex(pattern)?;
                self.giving(
                    Type::Long,
                    Op::Matches {
                        pattern,
                        negated: *negated,
                    },
                    operands,
                    span,
                )
            }
            ExprKind::Contains { keys, array } => {
                let global = self.global(&array.text, array.span, Usage::Read)?;
                let keys = self.keys(global, keys, true, span)?;
                self.giving(Type::Long, Op::Contains(global), keys, span)
            }
            ExprKind::Assign { to, op, value } => self.assign(to, *op, value, assigned, span),
            ExprKind::Step {
                variable,
                by,
                yields_old,
            } => {
                let (slot, keys, ty) = self.variable(variable, assigned)?;
                self.checker.types.require(ty, Type::Long, variable.span)?;
                Ok((
                    Node::new(
                        Op::Step {
                            slot,
                            by: *by,
                            yields_old: *yields_old,
                        },
                        keys,
                        span,
                    ),
                    ty,
                ))
            }
            ExprKind::Accumulate { into, value } => {
                let (global, mut operands) = self.aggregate(into, Usage::Write)?;
                operands.insert(0, self.typed(value, Type::Long)?);
                self.giving(Type::Long, Op::Accumulate(global), operands, span)
            }
            ExprKind::Call(name, arguments) => self.call(name, arguments, span),
            ExprKind::Target(target) => self.target(target, span),
        }
    }

    fn on_numbers(&mut self, op: Op, operands: &[&Expr], span: Span) -> Result<Typed> {
        let operands = operands
            .iter()
            .map(|operand| self.typed(operand, Type::Long))
            .collect::<Result<_>>()?;
        self.giving(Type::Long, op, operands, span)
    }

    fn binary(&mut self, op: Binary, left: &Expr, right: &Expr, span: Span) -> Result<Typed> {
        if op.is_comparison() {
            let (left, ty) = self.value(left)?;
            let operands = vec![left, self.like(right, ty)?];
            return self.giving(Type::Long, Op::Binary(op), operands, span);
        }
        let ty = operand_type(op);
        let operands = vec![self.typed(left, ty)?, self.typed(right, ty)?];
        self.giving(ty, Op::Binary(op), operands, span)
    }

    fn choice(
        &mut self,
        [test, then, otherwise]: &[Expr; 3],
        assigned: Usage,
        span: Span,
    ) -> Result<Typed> {
        let test = self.typed(test, Type::Long)?;
        let (then, wanted) = self.expression(then, assigned)?;
        let (otherwise, found) = self.expression(otherwise, assigned)?;
        // Where the value is thrown away, the two need not agree.
        if assigned != Usage::Write {
            self.checker.types.unify(found, wanted, otherwise.span)?;
        }
        Ok((Node::new(Op::If, vec![test, then, otherwise], span), wanted))
    }

    fn assign(
        &mut self,
        to: &Expr,
        op: Option<Binary>,
        value: &Expr,
        usage: Usage,
        span: Span,
    ) -> Result<Typed> {
        let (slot, mut operands, ty) = self.variable(to, usage)?;
        if let Some(op) = op {
            self.checker.types.require(ty, operand_type(op), to.span)?;
        }
        operands.insert(0, self.like(value, ty)?);
        Ok((Node::new(Op::Store(slot, op), operands, span), ty))
    }

    /// A scalar or an element of an array, with its keys.
    fn variable(&mut self, expr: &Expr, usage: Usage) -> Result<(Slot, Vec<Node>, TypeVar)> {
        if let ExprKind::Variable(name) = &expr.kind {
            return self
                .scalar(name, expr.span, usage)
                .map(|(slot, ty)| (slot, Vec::new(), ty));
        }
        let (global, keys) = self.element(expr, usage, false)?;
        Ok((
            Slot::Element(global),
            keys,
            self.value_type(global, expr.span)?,
        ))
    }

    /// `name` or `name[keys]`, holding an aggregate.
    pub fn aggregate(&mut self, expr: &Expr, usage: Usage) -> Result<(usize, Vec<Node>)> {
        let (global, keys) = self.element(expr, usage, false)?;
        self.use_as_aggregate(global, expr.span)
            .map(|()| (global, keys))
    }

    /// `name[keys]`, where a key may be `*`.
    pub fn slice(&mut self, expr: &Expr, usage: Usage) -> Result<(usize, Vec<Node>)> {
        self.element(expr, usage, true)
    }

    fn element(
        &mut self,
        expr: &Expr,
        usage: Usage,
        wildcards: bool,
    ) -> Result<(usize, Vec<Node>)> {
        let (base, keys): (_, &[_]) = match &expr.kind {
            ExprKind::Index(base, keys) => (&**base, keys),
            _ => (expr, &[]),
        };
        match &base.kind {
            ExprKind::Variable(name) => {
                let global = self.global(name, base.span, usage)?;
                Ok((global, self.keys(global, keys, wildcards, expr.span)?))
            }
            ExprKind::Target(_) if usage != Usage::Read => Err(Diagnostic::semantic(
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
        keys: &[Expr],
        wildcards: bool,
        span: Span,
    ) -> Result<Vec<Node>> {
        let types = self.key_types(global, keys.len(), span)?;
        let check = |(key, ty): (&Expr, _)| match key.kind {
            ExprKind::Wildcard if wildcards => Ok(Node::new(Op::Wildcard, Vec::new(), key.span)),
            _ => self.like(key, ty),
        };
        keys.iter().zip(types).map(check).collect()
    }
}

fn operand_type(op: Binary) -> Type {
    if op == Binary::Concatenate {
        Type::Text
    } else {
        Type::Long
    }
}

pub fn literal_text<'e>(expr: &'e Expr, what: &str) -> Result<&'e [u8]> {
    match &expr.kind {
        ExprKind::Literal(Value::Text(text)) => Ok(text),
        _ => Err(Diagnostic::semantic(
            expr.span,
            format!("{what} must be a string literal"),
        )),
    }
}

/// Between POSIX's brackets `[`, `&` and `~` stand for themselves, where the regex crate makes sets with them.
fn literal_brackets(pattern: &str) -> String {
    if !pattern.contains('[') {
        return pattern.to_owned();
    }
    let bracket = regex::Regex::new(r"(?s)\\.|\[\^?(\]?(?:\[:\w+:\]|\\.|[^\]])*)\]")
        .expect("it is well formed");
    let special = regex::Regex::new(r"(\[:\w+:\]|\\.)|[\[&~]").expect("it is well formed");
    let escape = |found: &regex::Captures| {
        format!(
            "{}{}",
            if found.get(1).is_some() { "" } else { "\\" },
            &found[0]
        )
    };
    let rewrite = |found: &regex::Captures| match found.get(1) {
        Some(inner) => {
            format!(
                "{}{}]",
                &found[0][..found[0].len() - inner.len() - 1],
                special.replace_all(inner.as_str(), escape)
            )
        }
        None => found[0].to_owned(),
    };
    bracket.replace_all(pattern, rewrite).into_owned()
}

impl Checker<'_> {
    fn regex(&mut self, pattern: &Expr) -> Result<Rc<regex::bytes::Regex>> {
        let text = literal_text(pattern, "a regular expression")?;
        if let Some(known) = self.regexes.get(text) {
            return Ok(known.clone());
        }
        self.budget.spend(budget::REGEX, pattern.span)?;
        let mut builder = regex::bytes::RegexBuilder::new(&literal_brackets(&ascii(text)));
        let built = builder
            .unicode(false)
            .dot_matches_new_line(true)
            .size_limit(MAX_REGEX_BYTES)
            .build();
        let built = built.map_err(|error| match error {
            regex::Error::Syntax(error) => {
                let reason = error
                    .lines()
                    .last()
                    .unwrap_or_default()
                    .trim_start_matches("error: ");
                Diagnostic::semantic(
                    pattern.span,
                    format!("a malformed regular expression: {reason}"),
                )
                .help("a special character stands for itself in brackets, as in `[(]`")
            }
            _ => Diagnostic::semantic(pattern.span, "this regular expression is too large")
                .help("write `*` or `+` in place of a large count"),
        })?;
        Ok(self
            .regexes
            .entry(text.into())
            .or_insert(built.into())
            .clone())
    }
}

/// Strings are bytes, and so a pattern's bytes stand for themselves, UTF-8 or not.
fn ascii(pattern: &[u8]) -> String {
    pattern
        .iter()
        .map(|&byte| {
            if byte.is_ascii() {
                char::from(byte).into()
            } else {
                format!("\\x{byte:02x}")
            }
        })
        .collect()
}

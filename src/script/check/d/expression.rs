//! Checking expressions, other than places, operators and calls.

use super::checker::DChecker;
use super::nodes::DValue;
use super::place::{DPlace, Located};
use super::types::{CType, CTypeId};
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::front::ast::Identifier;
use crate::script::front::d::ast::{DExpr, DExprKind, IntegerLiteral, VariableScope};
use crate::script::program::{Node, Operation};

impl DChecker<'_> {
    pub fn value(&mut self, expr: &DExpr) -> Result<DValue> {
        let located = self.locate(expr)?;
        let mut value = self.load(located)?;
        value.node.span = expr.span;
        Ok(value)
    }

    /// An expression that names no place.
    pub fn computed_value(&mut self, expr: &DExpr) -> Result<DValue> {
        let span = expr.span;
        match &expr.kind {
            DExprKind::Integer(literal) => Ok(self.integer_literal(*literal, span)),
            DExprKind::Text(text) => Ok(self.string_literal(text, span)),
            DExprKind::Macro(word) => self.macro_value(word, span),
            DExprKind::Aggregation(_) => {
                Err(Diagnostic::semantic(span, "an aggregation is no value")
                    .help("add to it as in `@name[key] = count();`, and print it with `printa`"))
            }
            DExprKind::Call(name, arguments) => self.subroutine(name, arguments, span),
            DExprKind::Unary("&", operand) => self.address_of(operand, span),
            DExprKind::Unary("sizeof", operand) => self.size_of_value(operand, span),
            DExprKind::Unary(symbol, operand) => {
                let operand = self.value(operand)?;
                self.unary(symbol, operand, span)
            }
            DExprKind::Binary(symbol, left, right) => self.binary(symbol, left, right, span),
            DExprKind::Assign { to, op, value } => self.assign(to, *op, value, span),
            DExprKind::Increment {
                variable,
                by,
                yields_old,
            } => self.increment(variable, *by, *yields_old, span),
            DExprKind::Choice(parts) => self.choice(parts, span),
            DExprKind::Cast(ty, operand) => {
                let (ty, operand) = (self.type_named(ty)?, self.value(operand)?);
                self.cast(operand, ty, span)
            }
            DExprKind::Translate(ty, input) => {
                let (ty, input) = (self.type_named(ty)?, self.value(input)?);
                self.translate(input, ty, span)
            }
            DExprKind::SizeOfType(ty) => {
                let ty = self.type_named(ty)?;
                Ok(DValue::number(
                    self.size_of(ty, span)? as i64,
                    CTypeId::UNSIGNED_LONG,
                    span,
                ))
            }
            DExprKind::OffsetOf(ty, name) => {
                let ty = self.type_named(ty)?;
                let member = self.member_named(ty, name)?;
                if member.bits != 0 {
                    return Err(Diagnostic::semantic(name.span, "a bit-field has no offset"));
                }
                Ok(DValue::number(
                    (member.bit_offset / 8) as i64,
                    CTypeId::UNSIGNED_LONG,
                    span,
                ))
            }
            DExprKind::Name(..) | DExprKind::Index(..) | DExprKind::Member { .. } => {
                unreachable!("`locate` takes what names a place")
            }
        }
    }

    /// It has the first of C's types that holds it.
    pub fn integer_literal(&self, literal: IntegerLiteral, span: Span) -> DValue {
        let IntegerLiteral {
            value,
            is_decimal,
            is_unsigned,
            is_long,
        } = literal;
        let ty = if !is_long && !is_unsigned && i32::try_from(value).is_ok() {
            CTypeId::INT
        } else if !is_long && (is_unsigned || !is_decimal) && u32::try_from(value).is_ok() {
            CTypeId::UNSIGNED_INT
        } else if !is_unsigned && i64::try_from(value).is_ok() {
            CTypeId::LONG
        } else {
            CTypeId::UNSIGNED_LONG
        };
        DValue::number(value as i64, ty, span)
    }

    /// A string ends at its first NUL, and at `strsize`.
    pub fn string_literal(&self, text: &[u8], span: Span) -> DValue {
        let len = memchr::memchr(0, text).unwrap_or(text.len());
        DValue::new(
            Node::constant(&text[..len.min(self.program.options.string_size)], span),
            CTypeId::STRING,
        )
    }

    fn address_of(&mut self, operand: &DExpr, span: Span) -> Result<DValue> {
        let is_variable = matches!(operand.kind, DExprKind::Name(..));
        match self.locate(operand)? {
            Located { place: DPlace::Memory(address), ty, bits: None, .. } if !is_variable => {
                Ok(DValue::new(address, self.types.pointer_to(ty)))
            }
            _ => Err(Diagnostic::semantic(span, "this has no address")
                .help("`&` takes an element or a member that is in memory; `alloca` gives memory of the program's own")),
        }
    }

    fn size_of_value(&mut self, operand: &DExpr, span: Span) -> Result<DValue> {
        let located = self.conditionally(|checker| checker.locate(operand))?;
        let size = match &operand.kind {
            DExprKind::Text(text) => text.len() as u64 + 1,
            _ if located.bits.is_some() => {
                return Err(Diagnostic::semantic(
                    span,
                    "a bit-field has no size in bytes",
                ));
            }
            _ => self.size_of(located.ty, span)?,
        };
        Ok(DValue::number(size as i64, CTypeId::UNSIGNED_LONG, span))
    }

    fn choice(&mut self, [test, then, otherwise]: &[DExpr; 3], span: Span) -> Result<DValue> {
        let test = self.condition(test)?;
        let (then, otherwise) =
            self.conditionally(|checker| Ok((checker.value(then)?, checker.value(otherwise)?)))?;
        let ty = match self.common_integer_type(then.ty, otherwise.ty) {
            Some(ty) => ty,
            None if self.is_null(&then) || self.types.is_string(otherwise.ty) => otherwise.ty,
            None => then.ty,
        };
        let ty = match *self.types.get(ty) {
            CType::Array { element, .. } => self.types.pointer_to(element),
            _ => ty,
        };
        let mut branches = Vec::new();
        for branch in [then, otherwise] {
            // Like the result of arithmetic, this is not cut to its type before it must be.
            let keeps_bits = self.types.integer(ty).is_some() && self.types.are_same(branch.ty, ty);
            branches.push(if keeps_bits {
                branch.node
            } else {
                self.convert(branch, ty)?
            });
        }
        if let Some(truth) = test.number() {
            return Ok(DValue::new(
                branches.swap_remove(usize::from(truth == 0)),
                ty,
            ));
        }
        branches.insert(0, test);
        Ok(DValue::new(Node::new(Operation::If, branches, span), ty))
    }

    /// If `expr` names a variable or an element of one that does not exist yet: its scope, its name
    /// and its keys.
    fn undeclared<'e>(
        &self,
        expr: &'e DExpr,
    ) -> Option<(VariableScope, Identifier, Option<&'e [DExpr]>)> {
        let (base, keys) = match &expr.kind {
            DExprKind::Index(base, keys) => (&**base, Some(&keys[..])),
            _ => (expr, None),
        };
        let DExprKind::Name(scope, name) = &base.kind else {
            return None;
        };
        let is_bound = self.clause.bindings.iter().any(|(bound, _)| bound == name);
        let is_taken =
            *scope == VariableScope::Global && (is_bound || self.is_read_only_name(name));
        if self.variable(*scope, name).is_some() || is_taken && keys.is_some() || name.contains('`')
        {
            return None;
        }
        Some((
            *scope,
            Identifier {
                text: name.clone(),
                span: base.span,
            },
            keys,
        ))
    }

    /// The place that is assigned to, and the value. A variable that does not exist yet is declared,
    /// with the value's type.
    fn destination(
        &mut self,
        to: &DExpr,
        value: impl FnOnce(&mut Self) -> Result<DValue>,
    ) -> Result<(Located, DValue)> {
        let Some((scope, name, keys)) = self.undeclared(to) else {
            return Ok((self.locate(to)?, value(self)?));
        };
        let keys = keys.map(|keys| self.key_values(keys)).transpose()?;
        let value = value(self)?;
        let ty = match *self.types.get(value.ty) {
            CType::Array { .. } if self.types.holds_characters(value.ty) => CTypeId::STRING,
            CType::Array { element, .. } => self.types.pointer_to(element),
            CType::Void => return Err(self.mismatch(&value, "a value")),
            _ => value.ty,
        };
        let key_types = keys
            .as_ref()
            .map(|keys| keys.iter().map(|key| key.ty).collect());
        let variable = self.declare_variable(scope, &name, ty, key_types)?;
        Ok((
            self.locate_variable(scope, &variable, keys, to.span)?,
            value,
        ))
    }

    fn assign(
        &mut self,
        to: &DExpr,
        op: Option<&'static str>,
        value: &DExpr,
        span: Span,
    ) -> Result<DValue> {
        let (mut located, mut value) = self.destination(to, |checker| checker.value(value))?;
        let ty = located.ty;
        let mut setup = Vec::new();
        if let Some(symbol) = op {
            self.locate_once(&mut located, &mut setup);
            let mut old = self.load(located.clone())?;
            self.evaluate_once(&mut old.node, &mut setup);
            self.evaluate_once(&mut value.node, &mut setup);
            value = self.arithmetic(symbol, old, value, span)?;
        }
        // Assigning 0 frees a thread's variable or an element, whatever its type.
        let is_dynamic =
            matches!(&located.place, DPlace::Variable { keys, .. } if !keys.is_empty());
        let node = match self.types.is_array(ty) {
            _ if is_dynamic && self.is_null(&value) => value.node,
            true => {
                return Err(Diagnostic::semantic(
                    to.span,
                    "an array cannot be assigned to; use `bcopy`",
                ));
            }
            false => self.convert(value, ty)?,
        };
        Ok(DValue::new(
            Node::sequence(setup, self.store(located, node)?),
            ty,
        ))
    }

    fn increment(
        &mut self,
        variable: &DExpr,
        by: i64,
        yields_old: bool,
        span: Span,
    ) -> Result<DValue> {
        let (mut located, step) =
            self.destination(variable, |_| Ok(DValue::number(by, CTypeId::LONG, span)))?;
        let ty = located.ty;
        let mut setup = Vec::new();
        self.locate_once(&mut located, &mut setup);
        let mut old = self.load(located.clone())?;
        if self.types.scalar(ty).is_none() {
            return Err(self.mismatch(&old, "an integer or a pointer"));
        }
        self.evaluate_once(&mut old.node, &mut setup);
        let new = self.arithmetic("+", old.clone(), step, span)?;
        let new = self.convert(new, ty)?;
        let mut result = self.store(located, new)?;
        if yields_old {
            setup.push(std::mem::replace(&mut result, old.node));
        }
        Ok(DValue::new(Node::sequence(setup, result), ty))
    }
}

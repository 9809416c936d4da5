//! D's operators, on integers, pointers and strings.

use super::checker::DChecker;
use super::nodes::DValue;
use super::types::{CType, CTypeId};
use crate::script::builtins::d::support;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::front::d::ast::DExpr;
use crate::script::operator::{BinaryOperator, UnaryOperator};
use crate::script::program::{Node, Operation};

/// The size of an `int`.
const INT_BYTES: u8 = 4;

fn truth_of(node: Node) -> Node {
    let zero = Node::constant(0, node.span);
    node.binary(BinaryOperator::NotEqual, zero)
}

impl DChecker<'_> {
    /// The wider of two integer types, or of two that are as wide the one without a sign. Unlike C,
    /// DTrace does not widen both to `int` first.
    pub fn common_integer_type(&self, left: CTypeId, right: CTypeId) -> Option<CTypeId> {
        let rank = |ty| self.types.integer(ty).map(|(size, signed)| (size, !signed));
        Some(if rank(right)? > rank(left)? {
            right
        } else {
            left
        })
    }

    /// An operand, as a value of the type that the operator works in.
    fn promoted(&self, operand: DValue, ty: CTypeId) -> Node {
        match self.types.integer(ty) {
            Some((size, false)) if !self.types.are_same(operand.ty, ty) => {
                operand.node.narrowed(size, false)
            }
            _ => operand.node,
        }
    }

    /// The result of arithmetic. That on `unsigned int` wraps around, as C promises.
    fn wrapped(&self, node: Node, ty: CTypeId) -> DValue {
        match self.types.integer(ty) {
            Some((INT_BYTES, false)) => DValue::new(node.narrowed(INT_BYTES, false), ty),
            _ => DValue::new(node, ty),
        }
    }

    pub fn unary(&mut self, symbol: &str, operand: DValue, span: Span) -> Result<DValue> {
        let ty = operand.ty;
        let is_scalar = self.types.scalar(ty).is_some() && operand.translator.is_none();
        let op = match symbol {
            "stringof" => return Ok(DValue::new(self.string_of(operand)?, CTypeId::STRING)),
            "!" if is_scalar => UnaryOperator::Not,
            _ if self.types.integer(ty).is_none() => {
                return Err(self.mismatch(&operand, "an integer"));
            }
            "-" => UnaryOperator::Negate,
            "~" => UnaryOperator::Complement,
            _ => UnaryOperator::Plus,
        };
        let node = match operand.node.number() {
            Some(number) => Node::constant(op.apply(number), span),
            None => Node::new(Operation::Unary(op), vec![operand.node], span),
        };
        Ok(self.wrapped(
            node,
            if op == UnaryOperator::Not {
                CTypeId::INT
            } else {
                ty
            },
        ))
    }

    pub fn binary(
        &mut self,
        symbol: &'static str,
        left: &DExpr,
        right: &DExpr,
        span: Span,
    ) -> Result<DValue> {
        if matches!(symbol, "&&" | "||" | "^^") {
            let left = self.condition(left)?;
            let right = self.conditionally(|checker| checker.condition(right))?;
            let node = match (symbol, left.number().and(right.number())) {
                ("^^", _) => truth_of(left).binary(BinaryOperator::Xor, truth_of(right)),
                ("&&", Some(_)) => truth_of(left).binary(BinaryOperator::And, truth_of(right)),
                (_, Some(_)) => truth_of(left).binary(BinaryOperator::Or, truth_of(right)),
                ("&&", None) => Node::new(Operation::And, vec![left, right], span),
                (_, None) => Node::new(Operation::Or, vec![left, right], span),
            };
            return Ok(DValue::new(node, CTypeId::INT));
        }
        let (left, right) = (self.value(left)?, self.value(right)?);
        match BinaryOperator::from_symbol(symbol) {
            None => Ok(DValue {
                node: Node::sequence(vec![left.node], right.node),
                ..right
            }),
            Some(op) if op.is_comparison() => {
                Ok(DValue::new(self.compare(op, left, right)?, CTypeId::INT))
            }
            Some(_) => self.arithmetic(symbol, left, right, span),
        }
    }

    fn compare(&mut self, op: BinaryOperator, left: DValue, right: DValue) -> Result<Node> {
        let integer_type = self.common_integer_type(left.ty, right.ty);
        let (left, right, is_unsigned) = if let Some(ty) = integer_type {
            // Two that are narrower than an `int` are compared as numbers, whatever their signs.
            let ty = self.common_integer_type(ty, CTypeId::INT).unwrap_or(ty);
            let is_unsigned = self.types.are_same(ty, CTypeId::UNSIGNED_LONG);
            (
                self.promoted(left, ty),
                self.promoted(right, ty),
                is_unsigned,
            )
        } else {
            let typed = if self.is_null(&left) || self.types.is_string(right.ty) {
                &right
            } else {
                &left
            };
            let ty = match *self.types.get(typed.ty) {
                CType::Array { element, .. } => self.types.pointer_to(element),
                CType::Pointer(_) | CType::String | CType::Symbol | CType::Integer { .. } => {
                    typed.ty
                }
                _ => return Err(self.mismatch(typed, "an integer, a pointer or a string")),
            };
            (
                self.convert(left, ty)?,
                self.convert(right, ty)?,
                self.types.scalar(ty).is_some(),
            )
        };
        if !is_unsigned || matches!(op, BinaryOperator::Equal | BinaryOperator::NotEqual) {
            return Ok(left.binary(op, right));
        }
        // Turning over the top bits makes a signed comparison give the unsigned one's answer.
        let turned = |node: Node| {
            let top_bit = Node::constant(i64::MIN, node.span);
            node.binary(BinaryOperator::Xor, top_bit)
        };
        Ok(turned(left).binary(op, turned(right)))
    }

    pub fn arithmetic(
        &mut self,
        symbol: &str,
        left: DValue,
        right: DValue,
        span: Span,
    ) -> Result<DValue> {
        let mut op =
            BinaryOperator::from_symbol(symbol).expect("the parser knows only these operators");
        let Some(mut ty) = self.common_integer_type(left.ty, right.ty) else {
            if matches!(op, BinaryOperator::Add | BinaryOperator::Subtract) {
                return self.pointer_arithmetic(op, left, right, span);
            }
            let odd = if self.types.integer(left.ty).is_none() {
                &left
            } else {
                &right
            };
            return Err(self.mismatch(odd, "an integer"));
        };
        let is_signed =
            |checker: &Self, ty| checker.types.integer(ty).is_some_and(|(_, signed)| signed);
        match op {
            BinaryOperator::Divide | BinaryOperator::Remainder => {
                let signed = is_signed(self, ty);
                let (left, right) = (self.promoted(left, ty), self.promoted(right, ty));
                return Ok(DValue::new(divide(left, right, signed, op, span)?, ty));
            }
            BinaryOperator::ShiftRight if !is_signed(self, left.ty) => {
                op = BinaryOperator::ShiftRightUnsigned
            }
            _ => {}
        }
        // A byte that is shifted up, as in `p[0] << 8 | p[1]`, must not stay a byte.
        if op == BinaryOperator::ShiftLeft {
            ty = self.common_integer_type(ty, CTypeId::INT).unwrap_or(ty);
        }
        Ok(self.wrapped(
            Node {
                span,
                ..left.node.binary(op, right.node)
            },
            ty,
        ))
    }

    fn pointer_arithmetic(
        &mut self,
        op: BinaryOperator,
        mut left: DValue,
        mut right: DValue,
        span: Span,
    ) -> Result<DValue> {
        let mut setup = Vec::new();
        if op == BinaryOperator::Add && self.types.integer(left.ty).is_some() {
            self.evaluate_once(&mut left.node, &mut setup);
            std::mem::swap(&mut left, &mut right);
        }
        let is_string = self.types.is_string(left.ty);
        let left = self.as_pointer(left);
        let Some(element) = self
            .types
            .pointee(left.ty)
            .filter(|_| left.translator.is_none())
        else {
            return Err(self.mismatch(&left, "an integer or a pointer"));
        };
        let size = self
            .size_of(element, left.span())
            .map_err(|error| error.help("cast the pointer to `char *`"))?;
        let size = Node::constant(size, span);
        let pointer = self.types.pointer_to(element);
        if self.types.integer(right.ty).is_some() {
            let moved = left
                .node
                .binary(op, right.node.binary(BinaryOperator::Multiply, size));
            let moved = DValue::new(Node::sequence(setup, moved), pointer);
            return Ok(if is_string {
                DValue::new(self.string_of(moved)?, CTypeId::STRING)
            } else {
                moved
            });
        }
        if op == BinaryOperator::Add || self.types.pointee(right.ty).is_none() {
            let error = self.mismatch(&right, "an integer");
            return Err(if is_string {
                error.help("`strjoin` joins strings")
            } else {
                error
            });
        }
        let distance = left.node.binary(op, self.convert(right, pointer)?);
        Ok(DValue::new(
            divide(distance, size, true, BinaryOperator::Divide, span)?,
            CTypeId::LONG,
        ))
    }
}

fn divide(left: Node, right: Node, signed: bool, op: BinaryOperator, span: Span) -> Result<Node> {
    let gives_remainder = op == BinaryOperator::Remainder;
    match (left.number(), right.number()) {
        (_, Some(0)) => Err(Diagnostic::semantic(span, "division by 0")),
        (_, Some(1)) if !gives_remainder => Ok(left),
        (Some(dividend), Some(divisor)) if signed || dividend >= 0 && divisor >= 0 => {
            Ok(left.binary(op, right))
        }
        _ => {
            let operands = vec![
                left,
                right,
                Node::constant(signed, span),
                Node::constant(gives_remainder, span),
            ];
            Ok(Node::call(&support::DIVIDE, operands, span))
        }
    }
}

//! What is known of a value before the event, as an expression over the target's registers and
//! memory.

use crate::script::operator::{BinaryOperator, UnaryOperator};
use crate::script::program::Condition;
use crate::vars::Expr;
use std::rc::Rc;

/// Past this many operations a value counts as unknown. `x = x + x`, repeated, would double its
/// size every time.
const MAX_SIZE: usize = 96;

/// An expression that a plan can compute.
#[derive(Clone)]
pub struct Symbolic {
    pub expr: Expr,
    /// Where the types and globals that it names are found, if it names any. It is empty for the
    /// probe's own module.
    pub module: Option<Rc<str>>,
    /// The number of its operations.
    size: usize,
}

/// What is known of a number before the script runs. By default that is nothing.
#[derive(Clone, Default)]
pub struct AbstractValue {
    pub value: Option<Symbolic>,
    /// An expression of the same type in the target, which lets `->` follow a pointer that was kept
    /// in a local.
    pub typed_like: Option<Symbolic>,
    /// When it is not 0.
    pub truth: Condition,
}

impl AbstractValue {
    pub fn constant(number: i64) -> AbstractValue {
        AbstractValue {
            value: Some(Symbolic::leaf(Expr::Const(number))),
            typed_like: None,
            truth: Condition::Fixed(number != 0),
        }
    }

    /// The value of an expression, if there is one and it is not too large.
    pub fn of(value: Option<Symbolic>) -> AbstractValue {
        AbstractValue {
            value: value.filter(Symbolic::is_small),
            ..AbstractValue::default()
        }
    }

    /// One of which only the type is known, if that.
    pub fn only_typed(typed_like: Option<Symbolic>) -> AbstractValue {
        AbstractValue {
            typed_like,
            ..AbstractValue::default()
        }
    }

    /// One of which it is only known when it is true.
    pub fn truth(truth: Condition) -> AbstractValue {
        AbstractValue {
            truth,
            ..AbstractValue::default()
        }
    }

    /// The number, if it is a constant.
    pub fn number(&self) -> Option<i64> {
        match self.value.as_ref()?.expr {
            Expr::Const(number) => Some(number),
            _ => None,
        }
    }

    pub fn unary(self, op: UnaryOperator) -> AbstractValue {
        if let Some(number) = self.number() {
            return AbstractValue::constant(op.apply(number));
        }
        match op {
            UnaryOperator::Plus => self,
            UnaryOperator::Not => AbstractValue::truth(self.truth.negated()),
            UnaryOperator::Negate => {
                AbstractValue::constant(0).binary(BinaryOperator::Subtract, self)
            }
            UnaryOperator::Complement => {
                self.binary(BinaryOperator::Xor, AbstractValue::constant(-1))
            }
            UnaryOperator::AtLeastZero => {
                let sign = self
                    .clone()
                    .binary(BinaryOperator::ShiftRight, AbstractValue::constant(63));
                self.binary(BinaryOperator::And, sign.unary(UnaryOperator::Complement))
            }
        }
    }

    pub fn binary(self, op: BinaryOperator, right: AbstractValue) -> AbstractValue {
        if let (Some(left), Some(right)) = (self.number(), right.number()) {
            return op
                .apply(left, right)
                .map(AbstractValue::constant)
                .unwrap_or_default();
        }
        let Some(op) = op.arithmetic() else {
            return AbstractValue::default();
        };
        let (Some(left), Some(right)) = (self.value, right.value) else {
            return AbstractValue::default();
        };
        AbstractValue::of(left.join(&right, |left, right| Expr::Compute(op, left, right)))
    }
}

impl Symbolic {
    /// An expression of one operation, which names nothing in any module.
    pub fn leaf(expr: Expr) -> Symbolic {
        Symbolic {
            expr,
            module: None,
            size: 1,
        }
    }

    pub fn is_small(&self) -> bool {
        self.size <= MAX_SIZE
    }

    /// Whether both are casts, and name different types or different modules.
    pub fn is_cast_to_other_type_than(&self, other: &Symbolic) -> bool {
        let (Expr::Cast { ty, .. }, Expr::Cast { ty: other_ty, .. }) = (&self.expr, &other.expr)
        else {
            return false;
        };
        // A name may have its `struct` or not, and the probe's own module may be the one that is named.
        let is_named =
            |module: &Option<Rc<str>>| module.as_ref().is_some_and(|name| !name.is_empty());
        ty.rsplit(' ').next() != other_ty.rsplit(' ').next()
            || is_named(&self.module) && is_named(&other.module) && self.module != other.module
    }

    /// The same expression, with its names looked up in `module`.
    pub fn in_module(self, module: Option<Rc<str>>) -> Symbolic {
        Symbolic { module, ..self }
    }

    /// Applies an operation of one operand.
    pub fn wrap(self, operation: impl FnOnce(Box<Expr>) -> Expr) -> Symbolic {
        Symbolic {
            expr: operation(Box::new(self.expr)),
            module: self.module,
            size: self.size + 1,
        }
    }

    /// Whether it can be part of an expression that names things in `module`. One expression can
    /// name the types of only one module.
    pub fn fits(&self, module: &Option<Rc<str>>) -> bool {
        self.module.is_none() || module.is_none() || self.module == *module
    }

    /// Applies an operation of two operands, unless they name things in different modules.
    pub fn join(
        self,
        other: &Symbolic,
        operation: impl FnOnce(Box<Expr>, Box<Expr>) -> Expr,
    ) -> Option<Symbolic> {
        if !self.fits(&other.module) {
            return None;
        }
        Some(Symbolic {
            expr: operation(Box::new(self.expr), Box::new(other.expr.clone())),
            module: self.module.or_else(|| other.module.clone()),
            size: self.size + other.size + 1,
        })
    }
}

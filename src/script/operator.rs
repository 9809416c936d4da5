//! The operators, as the parser, the checker and the interpreter share them.

use crate::vars::plan::Arithmetic;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnaryOperator {
    Plus,
    Negate,
    Not,
    Complement,
    /// Makes a negative number 0. No script writes it.
    AtLeastZero,
}

impl UnaryOperator {
    #[inline]
    pub fn apply(self, number: i64) -> i64 {
        match self {
            UnaryOperator::Plus => number,
            UnaryOperator::Negate => number.wrapping_neg(),
            UnaryOperator::Not => (number == 0).into(),
            UnaryOperator::Complement => !number,
            UnaryOperator::AtLeastZero => number.max(0),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BinaryOperator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    ShiftRightUnsigned,
    Concatenate,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

impl BinaryOperator {
    pub fn from_symbol(symbol: &str) -> Option<BinaryOperator> {
        Some(match symbol {
            "+" => BinaryOperator::Add,
            "-" => BinaryOperator::Subtract,
            "*" => BinaryOperator::Multiply,
            "/" => BinaryOperator::Divide,
            "%" => BinaryOperator::Remainder,
            "&" => BinaryOperator::And,
            "|" => BinaryOperator::Or,
            "^" => BinaryOperator::Xor,
            "<<" => BinaryOperator::ShiftLeft,
            ">>" => BinaryOperator::ShiftRight,
            ">>>" => BinaryOperator::ShiftRightUnsigned,
            "." => BinaryOperator::Concatenate,
            "==" => BinaryOperator::Equal,
            "!=" => BinaryOperator::NotEqual,
            "<" => BinaryOperator::Less,
            "<=" => BinaryOperator::LessOrEqual,
            ">" => BinaryOperator::Greater,
            ">=" => BinaryOperator::GreaterOrEqual,
            _ => return None,
        })
    }

    /// The same operation in a plan, if plans have it.
    pub fn arithmetic(self) -> Option<Arithmetic> {
        Some(match self {
            BinaryOperator::Add => Arithmetic::Add,
            BinaryOperator::Subtract => Arithmetic::Sub,
            BinaryOperator::Multiply => Arithmetic::Mul,
            BinaryOperator::And => Arithmetic::And,
            BinaryOperator::Or => Arithmetic::Or,
            BinaryOperator::Xor => Arithmetic::Xor,
            BinaryOperator::ShiftLeft => Arithmetic::ShiftLeft,
            BinaryOperator::ShiftRight => Arithmetic::ShiftRightSigned,
            BinaryOperator::ShiftRightUnsigned => Arithmetic::ShiftRight,
            _ => return None,
        })
    }

    pub fn is_comparison(self) -> bool {
        use BinaryOperator::*;
        matches!(
            self,
            Equal | NotEqual | Less | LessOrEqual | Greater | GreaterOrEqual
        )
    }

    /// Wraps on overflow, and takes shift counts modulo 64. `None` for a division by zero.
    #[inline]
    pub fn apply(self, left: i64, right: i64) -> Option<i64> {
        Some(match self {
            BinaryOperator::Add => left.wrapping_add(right),
            BinaryOperator::Subtract => left.wrapping_sub(right),
            BinaryOperator::Multiply => left.wrapping_mul(right),
            BinaryOperator::Divide | BinaryOperator::Remainder if right == 0 => return None,
            BinaryOperator::Divide => left.wrapping_div(right),
            BinaryOperator::Remainder => left.wrapping_rem(right),
            BinaryOperator::And => left & right,
            BinaryOperator::Or => left | right,
            BinaryOperator::Xor => left ^ right,
            BinaryOperator::ShiftLeft => left.wrapping_shl(right as u32),
            BinaryOperator::ShiftRight => left.wrapping_shr(right as u32),
            BinaryOperator::ShiftRightUnsigned => (left as u64).wrapping_shr(right as u32) as i64,
            BinaryOperator::Equal => (left == right).into(),
            BinaryOperator::NotEqual => (left != right).into(),
            BinaryOperator::Less => (left < right).into(),
            BinaryOperator::LessOrEqual => (left <= right).into(),
            BinaryOperator::Greater => (left > right).into(),
            BinaryOperator::GreaterOrEqual => (left >= right).into(),
            BinaryOperator::Concatenate => unreachable!("the checker let numbers be concatenated"),
        })
    }
}

/// What can be asked of an aggregate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extractor {
    Count,
    Sum,
    Min,
    Max,
    Average,
    Variance,
}

impl Extractor {
    pub const ALL: [(&str, Extractor); 6] = [
        ("@count", Extractor::Count),
        ("@sum", Extractor::Sum),
        ("@min", Extractor::Min),
        ("@max", Extractor::Max),
        ("@avg", Extractor::Average),
        ("@variance", Extractor::Variance),
    ];

    /// The one that a script calls by this name, with its `@`.
    pub fn named(name: &str) -> Option<Extractor> {
        let (_, extractor) = Extractor::ALL
            .into_iter()
            .find(|(known, _)| *known == name)?;
        Some(extractor)
    }
}

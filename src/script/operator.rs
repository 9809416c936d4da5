//! The operators, as the parser, the checker and the interpreter share them.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unary {
    Plus,
    Negate,
    Not,
    Complement,
}

impl Unary {
    #[inline]
    pub fn apply(self, number: i64) -> i64 {
        match self {
            Unary::Plus => number,
            Unary::Negate => number.wrapping_neg(),
            Unary::Not => (number == 0).into(),
            Unary::Complement => !number,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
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

impl Binary {
    pub fn from_symbol(symbol: &str) -> Option<Binary> {
        Some(match symbol {
            "+" => Binary::Add,
            "-" => Binary::Subtract,
            "*" => Binary::Multiply,
            "/" => Binary::Divide,
            "%" => Binary::Remainder,
            "&" => Binary::And,
            "|" => Binary::Or,
            "^" => Binary::Xor,
            "<<" => Binary::ShiftLeft,
            ">>" => Binary::ShiftRight,
            ">>>" => Binary::ShiftRightUnsigned,
            "." => Binary::Concatenate,
            "==" => Binary::Equal,
            "!=" => Binary::NotEqual,
            "<" => Binary::Less,
            "<=" => Binary::LessOrEqual,
            ">" => Binary::Greater,
            ">=" => Binary::GreaterOrEqual,
            _ => return None,
        })
    }

    pub fn is_comparison(self) -> bool {
        use Binary::*;
        matches!(
            self,
            Equal | NotEqual | Less | LessOrEqual | Greater | GreaterOrEqual
        )
    }

    /// Wraps on overflow, and takes shift counts modulo 64. `None` for a division by zero.
    #[inline]
    pub fn apply(self, left: i64, right: i64) -> Option<i64> {
        Some(match self {
            Binary::Add => left.wrapping_add(right),
            Binary::Subtract => left.wrapping_sub(right),
            Binary::Multiply => left.wrapping_mul(right),
            Binary::Divide | Binary::Remainder if right == 0 => return None,
            Binary::Divide => left.wrapping_div(right),
            Binary::Remainder => left.wrapping_rem(right),
            Binary::And => left & right,
            Binary::Or => left | right,
            Binary::Xor => left ^ right,
            Binary::ShiftLeft => left.wrapping_shl(right as u32),
            Binary::ShiftRight => left.wrapping_shr(right as u32),
            Binary::ShiftRightUnsigned => (left as u64).wrapping_shr(right as u32) as i64,
            Binary::Equal => (left == right).into(),
            Binary::NotEqual => (left != right).into(),
            Binary::Less => (left < right).into(),
            Binary::LessOrEqual => (left <= right).into(),
            Binary::Greater => (left > right).into(),
            Binary::GreaterOrEqual => (left >= right).into(),
            Binary::Concatenate => unreachable!("the checker let numbers be concatenated"),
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

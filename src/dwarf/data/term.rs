//! A DWARF expression as a tree, with the frame base, the CFA and the stack worked out of it.
//!
//! A term is used twice. First a plan is made from it, to fetch what it reads. Later it is evaluated
//! over what was fetched. Traces store terms, so the JSON of all types here is part of their format.

use crate::arch::Reg;
use crate::base::LinkAddr;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Term {
    Const(u64),
    Leaf(TermLeaf),
    /// The address of the object whose type holds the term.
    Object,
    /// So many bytes at this offset into that object, which may be in registers.
    Field(u64, u8),
    /// So many bytes at an address.
    Load(Box<Term>, u8),
    Binary(Operator, NumberClass, Box<[Term; 2]>),
    /// From the first class to the second.
    Convert(NumberClass, NumberClass, Box<Term>),
    /// The second term if the first is not zero, and otherwise the third.
    Select(Box<[Term; 3]>),
}

/// A number that only the running thread knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TermLeaf {
    /// By its DWARF number.
    Reg(u16),
    /// What the register held when the function was entered.
    Entry(u16),
    /// Where this address of the module was loaded.
    Module(LinkAddr),
    ThreadPointer,
    /// A value from a script's state.
    Input(u8),
}

/// How bits are understood, with their size in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NumberClass {
    Unsigned(u8),
    Signed(u8),
    Float(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operator {
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    And,
    Or,
    Xor,
    Shl,
    /// Keeps the sign in a signed class.
    Shr,
    Eq,
    Ne,
    Lt,
    Le,
}

impl Term {
    pub fn reg(reg: Reg) -> Term {
        Term::Leaf(TermLeaf::Reg(reg.0))
    }

    pub fn module(addr: LinkAddr) -> Term {
        Term::Leaf(TermLeaf::Module(addr))
    }

    /// The number in `size` bytes at the address that this term gives.
    pub fn load(self, size: u8) -> Term {
        match self.split_offset() {
            (Term::Object, offset) => Term::Field(offset, size),
            _ => Term::Load(Box::new(self), size),
        }
    }

    /// Adds a constant, wrapping, and folds it into one that is there already.
    pub fn plus(self, offset: u64) -> Term {
        match self.split_offset() {
            (&Term::Const(base), _) => Term::Const(base.wrapping_add(offset)),
            (&Term::Leaf(TermLeaf::Module(base)), _) => {
                Term::module(LinkAddr(base.0.wrapping_add(offset)))
            }
            (base, known) if known.wrapping_add(offset) == 0 => base.clone(),
            (base, known) => {
                let terms = [base.clone(), Term::Const(known.wrapping_add(offset))];
                Term::Binary(Operator::Add, NumberClass::WORD, Box::new(terms))
            }
        }
    }

    /// Splits the term into another term and a constant that is added to it, which may be 0.
    pub fn split_offset(&self) -> (&Term, u64) {
        match self {
            Term::Binary(Operator::Add, NumberClass::WORD, terms) => match &**terms {
                [base, Term::Const(offset)] => (base, *offset),
                _ => (self, 0),
            },
            _ => (self, 0),
        }
    }

    /// Arithmetic on unsigned 64-bit words.
    pub fn word(self, operator: Operator, right: Term) -> Term {
        self.binary(operator, NumberClass::WORD, right)
    }

    /// Applies an operator, and folds constants and operations that change nothing.
    pub fn binary(self, operator: Operator, class: NumberClass, right: Term) -> Term {
        if let (&Term::Const(left), &Term::Const(right)) = (&self, &right)
            && let Some(Ok(folded)) = operator
                .apply(class, left.into(), right.into())
                .map(u64::try_from)
        {
            return Term::Const(folded);
        }
        match (operator, class, right) {
            (Operator::Add, NumberClass::WORD, Term::Const(offset)) => self.plus(offset),
            (Operator::Sub, NumberClass::WORD, Term::Const(offset)) => {
                self.plus(offset.wrapping_neg())
            }
            (Operator::Mul | Operator::Div, NumberClass::WORD, Term::Const(1)) => self,
            (Operator::Shl | Operator::Shr, NumberClass::WORD, Term::Const(0)) => self,
            (_, _, right) => Term::Binary(operator, class, Box::new([self, right])),
        }
    }

    pub fn convert(self, from: NumberClass, to: NumberClass) -> Term {
        if let Term::Const(bits) = self
            && let Some(Ok(folded)) = from.convert(bits.into(), to).map(u64::try_from)
        {
            return Term::Const(folded);
        }
        Term::Convert(from, to, Box::new(self))
    }

    /// `then` if this term is not zero, and `otherwise` if it is.
    pub fn select(self, then: Term, otherwise: Term) -> Term {
        Term::Select(Box::new([self, then, otherwise]))
    }

    pub fn operands(&self) -> &[Term] {
        match self {
            Term::Const(_) | Term::Leaf(_) | Term::Object | Term::Field(..) => &[],
            Term::Load(term, _) | Term::Convert(_, _, term) => std::slice::from_ref(term),
            Term::Binary(_, _, terms) => &terms[..],
            Term::Select(terms) => &terms[..],
        }
    }

    /// Calls `visit` for the term and all within it, operands first.
    pub fn each(&self, visit: &mut impl FnMut(&Term)) {
        for operand in self.operands() {
            operand.each(visit);
        }
        visit(self);
    }

    /// Whether the test holds for the term or for any within it.
    pub fn any(&self, test: &impl Fn(&Term) -> bool) -> bool {
        test(self) || self.operands().iter().any(|operand| operand.any(test))
    }
}

impl NumberClass {
    pub const WORD: NumberClass = NumberClass::Unsigned(8);
    pub const SIGNED_WORD: NumberClass = NumberClass::Signed(8);

    pub fn bytes(self) -> u8 {
        let (NumberClass::Unsigned(bytes) | NumberClass::Signed(bytes) | NumberClass::Float(bytes)) =
            self;
        bytes
    }

    fn bits(self) -> u32 {
        u32::from(self.bytes().clamp(1, 16)) * 8
    }

    fn truncate(self, bits: u128) -> u128 {
        bits & (u128::MAX >> (128 - self.bits()))
    }

    fn extend(self, bits: u128) -> i128 {
        (bits as i128) << (128 - self.bits()) >> (128 - self.bits())
    }

    fn float(self, bits: u128) -> Option<f64> {
        match self {
            NumberClass::Float(4) => Some(f32::from_bits(bits as u32).into()),
            NumberClass::Float(8) => Some(f64::from_bits(bits as u64)),
            _ => None,
        }
    }

    fn float_bits(self, value: f64) -> Option<u128> {
        match self {
            NumberClass::Float(4) => Some((value as f32).to_bits().into()),
            NumberClass::Float(8) => Some(value.to_bits().into()),
            _ => None,
        }
    }

    /// `None` for the floats that are wider than a `double`.
    pub fn convert(self, bits: u128, to: NumberClass) -> Option<u128> {
        match (self, to) {
            (NumberClass::Unsigned(_), NumberClass::Float(_)) => {
                to.float_bits(self.truncate(bits) as f64)
            }
            (NumberClass::Signed(_), NumberClass::Float(_)) => {
                to.float_bits(self.extend(bits) as f64)
            }
            (NumberClass::Float(_), NumberClass::Float(_)) => to.float_bits(self.float(bits)?),
            (NumberClass::Float(_), _) => Some(to.truncate(self.float(bits)? as i128 as u128)),
            (NumberClass::Unsigned(_), _) => Some(to.truncate(self.truncate(bits))),
            (NumberClass::Signed(_), _) => Some(to.truncate(self.extend(bits) as u128)),
        }
    }
}

impl Operator {
    /// `None` where there is no result, as in a division by zero.
    pub fn apply(self, class: NumberClass, left: u128, right: u128) -> Option<u128> {
        if let NumberClass::Float(_) = class {
            return self.apply_to_floats(class, class.float(left)?, class.float(right)?);
        }
        let signed = matches!(class, NumberClass::Signed(_));
        let (left, right) = (class.truncate(left), class.truncate(right));
        let (signed_left, signed_right) = (class.extend(left), class.extend(right));
        let order = if signed {
            signed_left.cmp(&signed_right)
        } else {
            left.cmp(&right)
        };
        let shift = u32::try_from(right).unwrap_or(u32::MAX);
        Some(class.truncate(match self {
            Operator::Add => left.wrapping_add(right),
            Operator::Sub => left.wrapping_sub(right),
            Operator::Mul => left.wrapping_mul(right),
            Operator::Div if signed => signed_left.checked_div(signed_right)? as u128,
            Operator::Div => left.checked_div(right)?,
            Operator::Rem if signed => signed_left.checked_rem(signed_right)? as u128,
            Operator::Rem => left.checked_rem(right)?,
            Operator::And => left & right,
            Operator::Or => left | right,
            Operator::Xor => left ^ right,
            Operator::Shl => left.checked_shl(shift).unwrap_or(0),
            Operator::Shr if signed => (signed_left >> shift.min(127)) as u128,
            Operator::Shr => left.checked_shr(shift).unwrap_or(0),
            Operator::Eq => order.is_eq().into(),
            Operator::Ne => order.is_ne().into(),
            Operator::Lt => order.is_lt().into(),
            Operator::Le => order.is_le().into(),
        }))
    }

    fn apply_to_floats(self, class: NumberClass, left: f64, right: f64) -> Option<u128> {
        match self {
            Operator::Add => class.float_bits(left + right),
            Operator::Sub => class.float_bits(left - right),
            Operator::Mul => class.float_bits(left * right),
            Operator::Div => class.float_bits(left / right),
            Operator::Eq => Some((left == right).into()),
            Operator::Ne => Some((left != right).into()),
            Operator::Lt => Some((left < right).into()),
            Operator::Le => Some((left <= right).into()),
            _ => None,
        }
    }
}

/// A run of bits of a value that has no address.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "(u32, Option<Term>)", into = "(u32, Option<Term>)")]
pub struct ValuePart {
    /// At most 128 if it has a term.
    pub bits: u32,
    /// `None` if these bits were optimised out.
    pub term: Option<Term>,
}

impl ValuePart {
    pub fn new(bits: u32, term: Term) -> ValuePart {
        ValuePart {
            bits,
            term: Some(term),
        }
    }
}

impl From<(u32, Option<Term>)> for ValuePart {
    fn from((bits, term): (u32, Option<Term>)) -> ValuePart {
        ValuePart { bits, term }
    }
}

impl From<ValuePart> for (u32, Option<Term>) {
    fn from(part: ValuePart) -> Self {
        (part.bits, part.term)
    }
}

/// Which bits of its bytes a bit-field takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "(u8, u8)", into = "(u8, u8)")]
pub struct BitField {
    /// The bits of its first byte that lie below it.
    pub skip: u8,
    pub width: u8,
}

impl BitField {
    /// How many bytes it touches.
    pub fn bytes(self) -> u64 {
        (u64::from(self.skip) + u64::from(self.width)).div_ceil(8)
    }
}

impl From<(u8, u8)> for BitField {
    fn from((skip, width): (u8, u8)) -> BitField {
        BitField { skip, width }
    }
}

impl From<BitField> for (u8, u8) {
    fn from(bits: BitField) -> Self {
        (bits.skip, bits.width)
    }
}

/// Where the items of an array lie, if that is only known at run time.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ArrayExtent {
    /// Zero while the array is not allocated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub present: Option<Term>,
    /// The address of the first item.
    pub data: Term,
    /// Outermost first.
    pub dimensions: Vec<Dimension>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Dimension {
    pub len: Term,
    /// In bytes, and wrapping: a section can run backwards.
    pub stride: Term,
}

impl ArrayExtent {
    /// One row of `len` items, each `stride` bytes after the one before.
    pub fn contiguous(data: Term, len: Term, stride: u64) -> ArrayExtent {
        ArrayExtent {
            present: None,
            data,
            dimensions: vec![Dimension {
                len,
                stride: Term::Const(stride),
            }],
        }
    }

    /// All the terms that must be evaluated to find the items.
    pub fn terms(&self) -> impl Iterator<Item = &Term> {
        let dimensions = self
            .dimensions
            .iter()
            .flat_map(|dimension| [&dimension.len, &dimension.stride]);
        self.present.iter().chain([&self.data]).chain(dimensions)
    }
}

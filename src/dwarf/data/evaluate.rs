//! Runs a DWARF expression on terms instead of numbers.
//!
//! gimli's evaluator wants each register and load answered on the spot, but a plan is made before any thread gets
//! there. A branch is followed both ways and becomes a `Select`. A loop runs into the bounds, and like all else that
//! cannot be expressed it makes the variable absent.

use super::locations::{Frame, Location};
use super::term::{Class, Leaf, Operator, Part, Term};
use super::tls;
use super::types::{Scalar, Shape, TypeDie};
use crate::arch::Reg;
use crate::base::LinkAddr;
use crate::dwarf::{Die, Reader};
use gimli::{DieReference, Expression, Operation, Reader as _, UnitOffset};

const MAX_STEPS: u32 = 1000;
const MAX_BRANCHES: u32 = 12;
/// `dup` doubles a term at each step.
const MAX_TERM_NODES: usize = 300;
/// Keeps a term's JSON within the nesting that its reader allows.
const MAX_TERM_DEPTH: usize = 24;

/// An entry of the stack. With no class it has the generic type: a word, whose sign depends on the operator.
#[derive(Clone)]
struct Item {
    term: Term,
    class: Option<Class>,
}

impl Item {
    fn generic(term: Term) -> Item {
        Item { term, class: None }
    }

    fn class(&self) -> Class {
        self.class.unwrap_or(Class::WORD)
    }

    fn signed_class(&self) -> Class {
        self.class.unwrap_or(Class::SIGNED_WORD)
    }
}

/// What a run of ops comes to, up to a piece or the end.
enum Outcome {
    Address(Term),
    Value(Item),
    Other(Location),
}

pub struct Evaluation<'a> {
    /// The entry that holds the expression.
    die: Die,
    frame: Option<&'a Frame<'a>>,
    steps: u32,
    branches: u32,
}

/// The ops of one expression, and how far they have been read.
#[derive(Clone, Copy)]
struct Cursor {
    all: Reader,
    rest: Reader,
}

impl Cursor {
    fn jumped(self, distance: i16) -> Option<Cursor> {
        let mut rest = self.all;
        rest.skip((self.all.len() - self.rest.len()).checked_add_signed(distance.into())?)
            .ok()?;
        Some(Cursor { rest, ..self })
    }
}

impl<'a> Evaluation<'a> {
    pub fn new(die: Die, frame: Option<&'a Frame<'a>>) -> Evaluation<'a> {
        Evaluation {
            die,
            frame,
            steps: 0,
            branches: 0,
        }
    }

    pub fn number(mut self, expression: Expression<Reader>, pushed: Option<Term>) -> Option<Term> {
        match self.run(
            Cursor {
                all: expression.0,
                rest: expression.0,
            },
            pushed.map(Item::generic).into_iter().collect(),
        )? {
            Outcome::Address(term) | Outcome::Value(Item { term, .. }) => Some(term),
            Outcome::Other(location) => location.read(0, 64),
        }
    }

    pub fn location(mut self, expression: Expression<Reader>) -> Location {
        let mut cursor = Cursor {
            all: expression.0,
            rest: expression.0,
        };
        let mut parts: Vec<Part> = Vec::new();
        while !cursor.rest.is_empty() && self.steps < MAX_STEPS {
            // A piece that cannot be expressed spoils only itself.
            let location = match self.run(cursor, Vec::new()) {
                Some(Outcome::Address(addr)) => Location::Memory(addr),
                Some(Outcome::Value(item)) => {
                    Location::value(item.term.clone(), item.class().bytes().min(16))
                }
                Some(Outcome::Other(location)) => location,
                None => Location::Absent,
            };
            match self.next_piece(&mut cursor) {
                Some((skip, bits)) => parts.extend(location.parts(skip..skip.saturating_add(bits))),
                None if parts.is_empty() => return location,
                None => break,
            }
        }
        if parts.iter().any(|part| part.1.is_some()) {
            Location::Parts(parts)
        } else {
            Location::Absent
        }
    }

    fn next_piece(&self, cursor: &mut Cursor) -> Option<(u64, u64)> {
        loop {
            if let Operation::Piece {
                size_in_bits,
                bit_offset,
            } = self.next(cursor)?
            {
                return Some((bit_offset.unwrap_or(0), size_in_bits));
            }
        }
    }

    fn next(&self, cursor: &mut Cursor) -> Option<Operation<Reader>> {
        Operation::parse(&mut cursor.rest, self.die.unit.gimli().encoding()).ok()
    }

    fn run(&mut self, mut cursor: Cursor, mut stack: Vec<Item>) -> Option<Outcome> {
        let mut outcome = None;
        while !cursor.rest.is_empty() {
            self.steps += 1;
            match self.next(&mut cursor).filter(|_| self.steps < MAX_STEPS)? {
                Operation::Piece { .. } => break,
                Operation::Skip { target } => cursor = cursor.jumped(target)?,
                Operation::Bra { target } => {
                    let condition = stack.pop()?;
                    return self.branch(condition, [cursor.jumped(target)?, cursor], stack);
                }
                Operation::StackValue => outcome = Some(Outcome::Value(stack.pop()?)),
                Operation::Register { register } => {
                    self.register(register.0)?;
                    outcome = Some(Outcome::Other(Location::register(Reg(register.0))));
                }
                Operation::ImplicitValue { data } => {
                    outcome = Some(Outcome::Other(Location::constant(data.slice())))
                }
                Operation::ImplicitPointer { value, byte_offset } => {
                    let target = self.frame?.locate(self.die.unit.die_in_section(value)?);
                    let target = target.plus(u64::try_from(byte_offset).ok()?);
                    outcome = Some(Outcome::Other(Location::Pointee(Box::new(target))));
                }
                // gfortran calls a variable's location in place of naming the variable.
                Operation::Call {
                    offset: DieReference::UnitRef(offset),
                } => match self.frame?.locate(self.die.unit.die(offset)) {
                    Location::Memory(addr) => stack.push(Item::generic(addr)),
                    location if cursor.rest.is_empty() => outcome = Some(Outcome::Other(location)),
                    _ => return None,
                },
                operation => {
                    self.step(operation, &mut stack)?;
                    stack
                        .last()
                        .map_or(Some(()), |top| within_bounds(&top.term))?;
                }
            }
        }
        outcome.or_else(|| Some(Outcome::Address(stack.pop()?.term)))
    }

    fn branch(
        &mut self,
        condition: Item,
        [taken, passed]: [Cursor; 2],
        stack: Vec<Item>,
    ) -> Option<Outcome> {
        self.branches += 1;
        if self.branches > MAX_BRANCHES {
            return None;
        }
        let select = |then, otherwise| {
            Some(condition.term.select(then, otherwise))
                .filter(|term| within_bounds(term).is_some())
        };
        match (self.run(taken, stack.clone())?, self.run(passed, stack)?) {
            (Outcome::Address(then), Outcome::Address(otherwise)) => {
                Some(Outcome::Address(select(then, otherwise)?))
            }
            (Outcome::Value(then), Outcome::Value(otherwise)) => Some(Outcome::Value(Item {
                term: select(then.term, otherwise.term)?,
                class: then.class,
            })),
            _ => None,
        }
    }

    fn step(&self, operation: Operation<Reader>, stack: &mut Vec<Item>) -> Option<()> {
        let len = stack.len();
        match operation {
            Operation::Nop => {}
            Operation::Drop => drop(stack.pop()?),
            Operation::Pick { index } => stack.push(stack.iter().nth_back(index.into())?.clone()),
            Operation::Swap => stack.get_mut(len.checked_sub(2)?..)?.reverse(),
            Operation::Rot => stack.get_mut(len.checked_sub(3)?..)?.rotate_right(1),
            _ => {
                let item = match self.source(&operation) {
                    Some(item) => item,
                    None => self.compute(&operation, stack)?,
                };
                stack.push(item);
            }
        }
        Some(())
    }

    /// The ops that take nothing from the stack.
    fn source(&self, operation: &Operation<Reader>) -> Option<Item> {
        let unit = self.die.unit.gimli();
        Some(Item::generic(match *operation {
            Operation::UnsignedConstant { value } => Term::Const(value),
            Operation::SignedConstant { value } => Term::Const(value as u64),
            Operation::ConstantIndex { index } => Term::Const(unit.address(index).ok()?),
            Operation::Address { address } => static_address(address)?,
            Operation::AddressIndex { index } => static_address(unit.address(index).ok()?)?,
            Operation::FrameOffset { offset } => self.frame?.base.clone()?.plus(offset as u64),
            Operation::CallFrameCFA => self.frame?.cfa.clone()?,
            Operation::PushObjectAddress => Term::Object,
            Operation::VariableValue { offset } => self
                .frame?
                .value_of(self.die.unit.die_in_section(offset)?)?,
            Operation::RegisterOffset {
                register,
                offset,
                base_type,
            } => {
                return Some(Item {
                    term: self.register(register.0)?.plus(offset as u64),
                    class: self.class(base_type)?,
                });
            }
            Operation::EntryValue { expression } => {
                let (reg, base_type) = entry_register(self.die, expression)?;
                return Some(Item {
                    term: Term::Leaf(Leaf::Entry(reg.0)),
                    class: self.class(base_type)?,
                });
            }
            Operation::TypedLiteral { base_type, value } => {
                let (class, bytes) = (self.class(base_type)?, Location::constant(value.slice()));
                let mut term = bytes.read(0, value.len().min(8) as u8 * 8)?;
                if let Some(high) = bytes.read(64, 64) {
                    let high = high.binary(Operator::Shl, Class::Unsigned(16), Term::Const(64));
                    term = high.binary(Operator::Or, Class::Unsigned(16), term);
                }
                return Some(Item { term, class });
            }
            _ => return None,
        }))
    }

    fn compute(&self, operation: &Operation<Reader>, stack: &mut Vec<Item>) -> Option<Item> {
        let top = stack.pop()?;
        let (class, signed) = (top.class(), top.signed_class());
        let negated = |term: Term| Term::Const(0).binary(Operator::Sub, class, term);
        let term = match *operation {
            Operation::Deref {
                base_type,
                size,
                space: false,
            } if size <= 16 => {
                return Some(Item {
                    term: top.term.load(size),
                    class: self.class(base_type)?,
                });
            }
            Operation::Convert { base_type } => {
                let to = self.class(base_type)?;
                return Some(Item {
                    term: top.term.convert(class, to.unwrap_or(Class::WORD)),
                    class: to,
                });
            }
            Operation::Reinterpret { base_type } => {
                return Some(Item {
                    class: self.class(base_type)?,
                    ..top
                });
            }
            Operation::TLS => match top.term {
                Term::Const(offset) | Term::Leaf(Leaf::Module(LinkAddr(offset))) => {
                    tls::address(self.frame?.module, offset)?
                }
                _ => return None,
            },
            Operation::PlusConstant { value } => {
                top.term.binary(Operator::Add, class, Term::Const(value))
            }
            Operation::Neg => negated(top.term),
            Operation::Not => negated(top.term).binary(Operator::Sub, class, Term::Const(1)),
            Operation::Abs => {
                let is_negative = top
                    .term
                    .clone()
                    .binary(Operator::Lt, signed, Term::Const(0));
                is_negative.select(negated(top.term.clone()), top.term)
            }
            _ => return binary(operation, stack.pop()?, top),
        };
        Some(Item {
            term,
            class: top.class,
        })
    }

    fn register(&self, number: u16) -> Option<Term> {
        match Reg(number) {
            Reg::PC => Some(Term::module(self.frame?.addr())),
            reg => (reg.is_general() || reg.vector_index().is_some()).then(|| Term::reg(reg)),
        }
    }

    /// `Some(None)` is the generic type.
    fn class(&self, base_type: UnitOffset) -> Option<Option<Class>> {
        if base_type.0 == 0 {
            return Some(None);
        }
        let ty = TypeDie::new(self.die.unit.die(base_type));
        let size = u8::try_from(ty.size()?)
            .ok()
            .filter(|size| (1..=16).contains(size))?;
        Some(Some(match ty.shape() {
            Shape::Scalar(Scalar::Float) => Class::Float(size),
            Shape::Scalar(Scalar::Integer { signed: true } | Scalar::Char { signed: true }) => {
                Class::Signed(size)
            }
            _ => Class::Unsigned(size),
        }))
    }
}

fn binary(operation: &Operation<Reader>, left: Item, right: Item) -> Option<Item> {
    let (class, signed) = (left.class(), left.signed_class());
    let compare = |operator, left: Item, right: Item| {
        Some(Item::generic(
            left.term.binary(operator, signed, right.term),
        ))
    };
    let (operator, class) = match operation {
        Operation::Plus => (Operator::Add, class),
        Operation::Minus => (Operator::Sub, class),
        Operation::Mul => (Operator::Mul, class),
        Operation::Div => (Operator::Div, signed),
        Operation::Mod => (Operator::Rem, class),
        Operation::And => (Operator::And, class),
        Operation::Or => (Operator::Or, class),
        Operation::Xor => (Operator::Xor, class),
        Operation::Shl => (Operator::Shl, class),
        Operation::Shr => (Operator::Shr, Class::Unsigned(class.bytes())),
        Operation::Shra => (Operator::Shr, Class::Signed(class.bytes())),
        Operation::Eq => return compare(Operator::Eq, left, right),
        Operation::Ne => return compare(Operator::Ne, left, right),
        Operation::Lt => return compare(Operator::Lt, left, right),
        Operation::Le => return compare(Operator::Le, left, right),
        Operation::Gt => return compare(Operator::Lt, right, left),
        Operation::Ge => return compare(Operator::Le, right, left),
        _ => return None,
    };
    Some(Item {
        term: left.term.binary(operator, class, right.term),
        class: left.class,
    })
}

/// Linkers write 0 or -1 for the address of what they discarded.
fn static_address(address: u64) -> Option<Term> {
    (address != 0 && address < u64::MAX - 1).then(|| Term::module(LinkAddr(address)))
}

/// The register whose value at the function's entry the operand of `DW_OP_entry_value` asks for, and its type.
fn entry_register(die: Die, mut operand: Reader) -> Option<(Reg, UnitOffset)> {
    match Operation::parse(&mut operand, die.unit.gimli().encoding())
        .ok()
        .filter(|_| operand.is_empty())?
    {
        Operation::Register { register } => Some((Reg(register.0), UnitOffset(0))),
        Operation::RegisterOffset {
            register,
            offset: 0,
            base_type,
        } => Some((Reg(register.0), base_type)),
        _ => None,
    }
}

/// The registers whose entry values the expression uses.
pub fn entry_registers(die: Die, expression: Expression<Reader>) -> impl Iterator<Item = Reg> {
    let mut operations = expression.operations(die.unit.gimli().encoding());
    std::iter::from_fn(move || operations.next().ok()?).filter_map(move |operation| match operation
    {
        Operation::EntryValue { expression } => Some(entry_register(die, expression)?.0),
        _ => None,
    })
}

fn within_bounds(term: &Term) -> Option<()> {
    fn depth(term: &Term) -> usize {
        1 + term.operands().iter().map(depth).max().unwrap_or(0)
    }
    let mut nodes = 0;
    term.each(&mut |_| nodes += 1);
    (nodes <= MAX_TERM_NODES && depth(term) <= MAX_TERM_DEPTH).then_some(())
}

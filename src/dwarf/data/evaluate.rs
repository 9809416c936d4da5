//! Runs a DWARF expression on terms instead of numbers.
//!
//! gimli's evaluator wants each register and load answered on the spot, but a plan is made before any
//! thread gets there. So a branch is followed both ways and becomes a `Select`. A loop runs into the
//! bounds, and like all else that cannot be expressed it makes the variable absent.

use super::location::Location;
use super::term::{NumberClass, Operator, Term, TermLeaf, ValuePart};
use super::types::{ScalarEncoding, TypeDie, TypeShape};
use crate::arch::Reg;
use crate::base::LinkAddr;
use crate::dwarf::{Die, Reader};
use gimli::{DieReference, Expression, Operation, Reader as _, UnitOffset};

/// Ends a loop, and bounds the time that a damaged expression takes.
const MAX_OPERATIONS: u32 = 1000;
/// Each branch is followed both ways, so they double the work.
const MAX_BRANCHES: u32 = 12;
/// `dup` doubles a term at each step.
const MAX_TERM_NODES: usize = 300;
/// Keeps a term's JSON within the nesting that its reader allows.
const MAX_TERM_DEPTH: usize = 24;

/// What an expression can ask about its surroundings. Each answer is `None` where it is not known.
pub trait ExpressionContext {
    /// `None` if the thread is running other code, whose registers mean nothing to the expression.
    fn pc(&self) -> Option<LinkAddr>;
    fn cfa(&self) -> Option<Term>;
    fn frame_base(&self) -> Option<Term>;
    /// The address of what lies at this offset in the module's thread-local segment.
    fn thread_local(&self, offset: u64) -> Option<Term>;
    fn variable_location(&self, variable: Die) -> Location;
    fn variable_value(&self, variable: Die) -> Option<Term>;
}

/// With no class it has DWARF's generic type: a word, whose sign depends on the operator.
#[derive(Clone)]
struct StackEntry {
    term: Term,
    class: Option<NumberClass>,
}

impl StackEntry {
    fn generic(term: Term) -> StackEntry {
        StackEntry { term, class: None }
    }

    fn class(&self) -> NumberClass {
        self.class.unwrap_or(NumberClass::WORD)
    }

    fn signed_class(&self) -> NumberClass {
        self.class.unwrap_or(NumberClass::SIGNED_WORD)
    }
}

/// What a run of ops comes to, up to a piece or the end.
enum Evaluated {
    Address(Term),
    Value(StackEntry),
    Other(Location),
}

pub struct Evaluator<'a> {
    /// The entry that holds the expression.
    die: Die,
    context: &'a dyn ExpressionContext,
    operations: u32,
    branches: u32,
}

/// The ops of one expression, and how far they have been read.
#[derive(Clone, Copy)]
struct OperationCursor {
    all: Reader,
    rest: Reader,
}

impl OperationCursor {
    fn new(expression: Expression<Reader>) -> OperationCursor {
        OperationCursor {
            all: expression.0,
            rest: expression.0,
        }
    }

    fn jumped(self, distance: i16) -> Option<OperationCursor> {
        let mut rest = self.all;
        rest.skip((self.all.len() - self.rest.len()).checked_add_signed(distance.into())?)
            .ok()?;
        Some(OperationCursor { rest, ..self })
    }
}

impl<'a> Evaluator<'a> {
    pub fn new(die: Die, context: &'a dyn ExpressionContext) -> Evaluator<'a> {
        Evaluator {
            die,
            context,
            operations: 0,
            branches: 0,
        }
    }

    /// For an expression that computes a number, such as the bound of an array.
    pub fn number(mut self, expression: Expression<Reader>) -> Option<Term> {
        match self.run(OperationCursor::new(expression), Vec::new())? {
            Evaluated::Address(term) | Evaluated::Value(StackEntry { term, .. }) => Some(term),
            Evaluated::Other(location) => location.read(0, 64),
        }
    }

    /// For an expression that says where a variable is.
    pub fn location(mut self, expression: Expression<Reader>) -> Location {
        let mut cursor = OperationCursor::new(expression);
        let mut parts: Vec<ValuePart> = Vec::new();
        while !cursor.rest.is_empty() && self.operations < MAX_OPERATIONS {
            // A piece that cannot be expressed spoils only itself.
            let location = match self.run(cursor, Vec::new()) {
                Some(Evaluated::Address(addr)) => Location::Memory(addr),
                Some(Evaluated::Value(item)) => {
                    Location::value(item.term.clone(), item.class().bytes().min(16))
                }
                Some(Evaluated::Other(location)) => location,
                None => Location::Absent,
            };
            match self.next_piece(&mut cursor) {
                Some(bits) => parts.extend(location.parts(bits)),
                None if parts.is_empty() => return location,
                None => break,
            }
        }
        if parts.iter().any(|part| part.term.is_some()) {
            Location::Parts(parts)
        } else {
            Location::Absent
        }
    }

    /// Moves past the next piece, and returns which bits of its location that piece takes.
    fn next_piece(&self, cursor: &mut OperationCursor) -> Option<std::ops::Range<u64>> {
        loop {
            if let Operation::Piece {
                size_in_bits,
                bit_offset,
            } = self.next(cursor)?
            {
                let start = bit_offset.unwrap_or(0);
                return Some(start..start.saturating_add(size_in_bits));
            }
        }
    }

    fn next(&self, cursor: &mut OperationCursor) -> Option<Operation<Reader>> {
        Operation::parse(&mut cursor.rest, self.die.unit.gimli().encoding()).ok()
    }

    fn run(
        &mut self,
        mut cursor: OperationCursor,
        mut stack: Vec<StackEntry>,
    ) -> Option<Evaluated> {
        let mut outcome = None;
        while !cursor.rest.is_empty() {
            self.operations += 1;
            if self.operations >= MAX_OPERATIONS {
                return None;
            }
            match self.next(&mut cursor)? {
                Operation::Piece { .. } => break,
                Operation::Skip { target } => cursor = cursor.jumped(target)?,
                Operation::Bra { target } => {
                    let condition = stack.pop()?;
                    return self.branch(condition, [cursor.jumped(target)?, cursor], stack);
                }
                Operation::StackValue => outcome = Some(Evaluated::Value(stack.pop()?)),
                Operation::Register { register } => {
                    self.register(register.0)?;
                    outcome = Some(Evaluated::Other(Location::register(Reg(register.0))));
                }
                Operation::ImplicitValue { data } => {
                    outcome = Some(Evaluated::Other(Location::constant(data.slice())))
                }
                Operation::ImplicitPointer { value, byte_offset } => {
                    let target = self
                        .context
                        .variable_location(self.die.unit.die_in_section(value)?);
                    let target = target.plus(u64::try_from(byte_offset).ok()?);
                    outcome = Some(Evaluated::Other(Location::Pointee(Box::new(target))));
                }
                // gfortran calls a variable's location in place of naming the variable.
                Operation::Call {
                    offset: DieReference::UnitRef(offset),
                } => match self.context.variable_location(self.die.unit.die(offset)) {
                    Location::Memory(addr) => stack.push(StackEntry::generic(addr)),
                    location if cursor.rest.is_empty() => {
                        outcome = Some(Evaluated::Other(location))
                    }
                    _ => return None,
                },
                operation => {
                    self.step(operation, &mut stack)?;
                    if stack.last().is_some_and(|top| is_too_large(&top.term)) {
                        return None;
                    }
                }
            }
        }
        outcome.or_else(|| Some(Evaluated::Address(stack.pop()?.term)))
    }

    fn branch(
        &mut self,
        condition: StackEntry,
        [taken, passed]: [OperationCursor; 2],
        stack: Vec<StackEntry>,
    ) -> Option<Evaluated> {
        self.branches += 1;
        if self.branches > MAX_BRANCHES {
            return None;
        }
        let select = |then, otherwise| {
            let term = condition.term.select(then, otherwise);
            if is_too_large(&term) {
                None
            } else {
                Some(term)
            }
        };
        match (self.run(taken, stack.clone())?, self.run(passed, stack)?) {
            (Evaluated::Address(then), Evaluated::Address(otherwise)) => {
                Some(Evaluated::Address(select(then, otherwise)?))
            }
            (Evaluated::Value(then), Evaluated::Value(otherwise)) => {
                Some(Evaluated::Value(StackEntry {
                    term: select(then.term, otherwise.term)?,
                    class: then.class,
                }))
            }
            _ => None,
        }
    }

    fn step(&self, operation: Operation<Reader>, stack: &mut Vec<StackEntry>) -> Option<()> {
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
    fn source(&self, operation: &Operation<Reader>) -> Option<StackEntry> {
        let unit = self.die.unit.gimli();
        Some(StackEntry::generic(match *operation {
            Operation::UnsignedConstant { value } => Term::Const(value),
            Operation::SignedConstant { value } => Term::Const(value as u64),
            Operation::ConstantIndex { index } => Term::Const(unit.address(index).ok()?),
            Operation::Address { address } => static_address(address)?,
            Operation::AddressIndex { index } => static_address(unit.address(index).ok()?)?,
            Operation::FrameOffset { offset } => self.context.frame_base()?.plus(offset as u64),
            Operation::CallFrameCFA => self.context.cfa()?,
            Operation::PushObjectAddress => Term::Object,
            Operation::VariableValue { offset } => self
                .context
                .variable_value(self.die.unit.die_in_section(offset)?)?,
            Operation::RegisterOffset {
                register,
                offset,
                base_type,
            } => {
                return self.typed(self.register(register.0)?.plus(offset as u64), base_type);
            }
            Operation::EntryValue { expression } => {
                let (reg, base_type) = entry_register(self.die, expression)?;
                self.context.pc()?;
                return self.typed(Term::Leaf(TermLeaf::Entry(reg.0)), base_type);
            }
            Operation::TypedLiteral { base_type, value } => {
                let bytes = Location::constant(value.slice());
                let mut term = bytes.read(0, value.len().min(8) as u8 * 8)?;
                if let Some(high) = bytes.read(64, 64) {
                    let high =
                        high.binary(Operator::Shl, NumberClass::Unsigned(16), Term::Const(64));
                    term = high.binary(Operator::Or, NumberClass::Unsigned(16), term);
                }
                return self.typed(term, base_type);
            }
            _ => return None,
        }))
    }

    /// The operations that take their operands from the stack.
    fn compute(
        &self,
        operation: &Operation<Reader>,
        stack: &mut Vec<StackEntry>,
    ) -> Option<StackEntry> {
        let top = stack.pop()?;
        let class = top.class();
        let signed = top.signed_class();
        let negated = |term: Term| Term::Const(0).binary(Operator::Sub, class, term);
        let term = match *operation {
            Operation::Deref {
                base_type,
                size,
                space: false,
            } if size <= 16 => {
                return self.typed(top.term.load(size), base_type);
            }
            Operation::Convert { base_type } => {
                let StackEntry { term, class: to } = self.typed(top.term, base_type)?;
                let term = term.convert(class, to.unwrap_or(NumberClass::WORD));
                return Some(StackEntry { term, class: to });
            }
            Operation::Reinterpret { base_type } => return self.typed(top.term, base_type),
            Operation::TLS => match top.term {
                Term::Const(offset) | Term::Leaf(TermLeaf::Module(LinkAddr(offset))) => {
                    self.context.thread_local(offset)?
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
        Some(StackEntry {
            term,
            class: top.class,
        })
    }

    fn register(&self, number: u16) -> Option<Term> {
        let pc = self.context.pc()?;
        match Reg(number) {
            Reg::PC => Some(Term::module(pc)),
            reg if reg.is_general() || reg.vector_index().is_some() => Some(Term::reg(reg)),
            _ => None,
        }
    }

    /// The term as a value of a base type. The offset 0 stands for the generic type.
    fn typed(&self, term: Term, base_type: UnitOffset) -> Option<StackEntry> {
        if base_type.0 == 0 {
            return Some(StackEntry::generic(term));
        }
        let ty = TypeDie::new(self.die.unit.die(base_type));
        let size = u8::try_from(ty.size()?)
            .ok()
            .filter(|size| (1..=16).contains(size))?;
        let class = match ty.shape() {
            TypeShape::Scalar(ScalarEncoding::Float) => NumberClass::Float(size),
            TypeShape::Scalar(
                ScalarEncoding::Integer { signed: true } | ScalarEncoding::Char { signed: true },
            ) => NumberClass::Signed(size),
            _ => NumberClass::Unsigned(size),
        };
        Some(StackEntry {
            term,
            class: Some(class),
        })
    }
}

fn binary(
    operation: &Operation<Reader>,
    left: StackEntry,
    right: StackEntry,
) -> Option<StackEntry> {
    let class = left.class();
    let signed = left.signed_class();
    let compare = |operator, left: StackEntry, right: StackEntry| {
        Some(StackEntry::generic(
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
        Operation::Shr => (Operator::Shr, NumberClass::Unsigned(class.bytes())),
        Operation::Shra => (Operator::Shr, NumberClass::Signed(class.bytes())),
        Operation::Eq => return compare(Operator::Eq, left, right),
        Operation::Ne => return compare(Operator::Ne, left, right),
        Operation::Lt => return compare(Operator::Lt, left, right),
        Operation::Le => return compare(Operator::Le, left, right),
        Operation::Gt => return compare(Operator::Lt, right, left),
        Operation::Ge => return compare(Operator::Le, right, left),
        _ => return None,
    };
    Some(StackEntry {
        term: left.term.binary(operator, class, right.term),
        class: left.class,
    })
}

/// Linkers write 0 or -1 for the address of what they discarded.
fn static_address(address: u64) -> Option<Term> {
    if address == 0 || address >= u64::MAX - 1 {
        return None;
    }
    Some(Term::module(LinkAddr(address)))
}

/// The register that the operand of `DW_OP_entry_value` asks for, and the base type of its value.
fn entry_register(die: Die, mut operand: Reader) -> Option<(Reg, UnitOffset)> {
    let operation = Operation::parse(&mut operand, die.unit.gimli().encoding()).ok()?;
    if !operand.is_empty() {
        return None;
    }
    match operation {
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
pub fn entry_registers(die: Die, expression: Expression<Reader>) -> Vec<Reg> {
    let mut registers = Vec::new();
    let mut operations = expression.operations(die.unit.gimli().encoding());
    while let Ok(Some(operation)) = operations.next() {
        if let Operation::EntryValue { expression } = operation
            && let Some((reg, _)) = entry_register(die, expression)
        {
            registers.push(reg);
        }
    }
    registers
}

fn is_too_large(term: &Term) -> bool {
    fn depth(term: &Term) -> usize {
        1 + term.operands().iter().map(depth).max().unwrap_or(0)
    }
    let mut nodes = 0;
    term.each(&mut |_| nodes += 1);
    nodes > MAX_TERM_NODES || depth(term) > MAX_TERM_DEPTH
}

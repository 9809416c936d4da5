//! Assembles the ops of one slot: labels, temporaries, and terms turned into arithmetic.
//!
//! Temporaries and loops are few, and some terms cannot be computed in a plan at all. So whatever might not fit is
//! built inside `attempt`, which takes it all back if it doesn't, and the value is then cut short at that point.

use super::{Address, Arithmetic, Comparison, Label, MAX_NESTING, Op, Operand, TEMPS, Temp};
use crate::arch::Reg;
use crate::dwarf::{Class, Leaf, Location, Operator, Term};
use crate::vars::value::snapshot::LOCAL;

/// Where an object is while the plan runs.
#[derive(Clone, Copy)]
pub enum Spot<'a> {
    Memory(Address),
    /// So many bytes into a value that has no address.
    Within(&'a Location, u64),
}

impl<'a> Spot<'a> {
    pub const NOWHERE: Spot<'static> = Spot::Within(&Location::Absent, 0);

    pub fn plus(self, bytes: u64) -> Option<Spot<'a>> {
        Some(match self {
            Spot::Memory(address) => Spot::Memory(address.plus(bytes)?),
            Spot::Within(location, offset) => Spot::Within(location, offset.checked_add(bytes)?),
        })
    }
}

impl Address {
    pub fn at(base: impl Into<Operand>) -> Address {
        Address {
            base: base.into(),
            offset: 0,
        }
    }

    pub fn plus(self, bytes: u64) -> Option<Address> {
        Some(Address {
            offset: self.offset.checked_add(i32::try_from(bytes as i64).ok()?)?,
            ..self
        })
    }
}

impl From<Temp> for Operand {
    fn from(temp: Temp) -> Operand {
        Operand::Temp(temp)
    }
}

impl From<u64> for Operand {
    fn from(value: u64) -> Operand {
        Operand::Const(value)
    }
}

#[derive(Default)]
pub struct Builder {
    /// Until `finish`, a jump's label is an index into `labels`.
    ops: Vec<Op>,
    labels: Vec<u32>,
    temps: u8,
    loops: usize,
    leaves: Vec<Leaf>,
}

impl Builder {
    /// The ops, and the leaves that they emit first.
    pub fn finish(self) -> (Vec<Op>, Vec<Leaf>) {
        let mut ops: Vec<Op> = self
            .leaves
            .iter()
            .flat_map(|&leaf| emit_leaf(leaf))
            .flatten()
            .collect();
        let first_effect = self
            .ops
            .iter()
            .find(|op| op.max_bytes() > 0 || matches!(op, Op::JumpIf { .. } | Op::Repeat { .. }));
        if ops.is_empty() && first_effect.is_none() {
            return (Vec::new(), Vec::new());
        }
        let mut leaves = self.leaves;
        if ops.is_empty() && first_effect.is_some_and(|op| op.max_bytes() == 0) {
            // A slot must open with an op that always runs.
            leaves.push(Leaf::Reg(Reg::RSP.0));
            ops.push(Op::EmitValue(Operand::Reg(Reg::RSP)));
        }
        let start = ops.len() as u32;
        ops.extend(self.ops.into_iter().map(|mut op| {
            if let Op::Jump { to } | Op::JumpIf { to, .. } = &mut op {
                to.0 = start + self.labels[to.0 as usize];
            }
            op
        }));
        (ops, leaves)
    }

    pub fn len(&self) -> usize {
        self.ops.len()
    }

    pub fn has_emitted_since(&self, len: usize) -> bool {
        self.ops[len..].iter().any(|op| op.max_bytes() > 0)
    }

    pub fn push(&mut self, op: Op) {
        self.ops.push(op);
    }

    /// Takes back what `build` added if it fails, and frees its temporaries either way. `build` is given a label for
    /// its own end.
    pub fn attempt(&mut self, build: impl FnOnce(&mut Builder, Label) -> Option<()>) {
        let (ops, temps, loops, end) = (self.ops.len(), self.temps, self.loops, self.label());
        if build(self, end).is_none() {
            self.ops.truncate(ops);
        }
        (self.temps, self.loops) = (temps, loops);
        self.bind(end);
    }

    pub fn repeat(
        &mut self,
        times: u16,
        body: impl FnOnce(&mut Builder) -> Option<()>,
    ) -> Option<()> {
        if self.loops == MAX_NESTING || times == 0 {
            return None;
        }
        let temps = self.temps;
        self.loops += 1;
        self.push(Op::Repeat { times });
        body(self)?;
        self.push(Op::EndRepeat);
        (self.temps, self.loops) = (temps, self.loops - 1);
        Some(())
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(0);
        Label(self.labels.len() as u32 - 1)
    }

    pub fn bind(&mut self, label: Label) {
        self.labels[label.0 as usize] = self.ops.len() as u32;
    }

    pub fn jump(&mut self, to: Label) {
        self.push(Op::Jump { to });
    }

    pub fn jump_if(
        &mut self,
        left: impl Into<Operand>,
        when: Comparison,
        right: impl Into<Operand>,
        to: Label,
    ) {
        self.push(Op::JumpIf {
            when,
            left: left.into(),
            right: right.into(),
            to,
        });
    }

    pub fn temp(&mut self) -> Option<Temp> {
        (self.temps < TEMPS).then(|| {
            self.temps += 1;
            Temp(self.temps - 1)
        })
    }

    pub fn set(&mut self, to: Temp, value: impl Into<Operand>) {
        self.push(Op::Set {
            to,
            value: value.into(),
        });
    }

    pub fn compute(
        &mut self,
        to: Temp,
        left: impl Into<Operand>,
        op: Arithmetic,
        right: impl Into<Operand>,
    ) {
        self.push(Op::Compute {
            to,
            op,
            left: left.into(),
            right: right.into(),
        });
    }

    pub fn add(&mut self, to: Temp, amount: impl Into<Operand>) {
        self.compute(to, to, Arithmetic::Add, amount);
    }

    pub fn count_down(&mut self, counter: Temp) {
        self.compute(counter, counter, Arithmetic::Sub, 1);
    }

    pub fn load(&mut self, to: Temp, base: Temp, offset: u64, size: u8) -> Option<()> {
        self.push(Op::Load {
            to,
            from: Address::at(base).plus(offset)?,
            size,
        });
        Some(())
    }

    /// Emits what the decoder needs to evaluate the term, apart from the object's own fields.
    pub fn prefetch(&mut self, term: &Term, object: Spot) {
        term.each(&mut |term| match term {
            Term::Leaf(Leaf::Entry(_)) => {}
            Term::Leaf(leaf) if !self.leaves.contains(leaf) => self.leaves.push(*leaf),
            &Term::Load(ref addr, size) => self.attempt(|builder, _| {
                let from = builder.address(addr, object)?;
                builder.push(Op::EmitBytes {
                    from,
                    len: u64::from(size).into(),
                    max: size.into(),
                });
                Some(())
            }),
            _ => {}
        });
    }

    pub fn address(&mut self, term: &Term, object: Spot) -> Option<Address> {
        let (base, offset) = term.split_offset();
        match (base, object, i32::try_from(offset as i64)) {
            (Term::Object, Spot::Memory(address), _) => address.plus(offset),
            (_, _, Ok(offset)) => Some(Address {
                base: self.operand(base, object)?,
                offset,
            }),
            (_, _, Err(_)) => Some(Address::at(self.operand(term, object)?)),
        }
    }

    /// The address that the decoder knows the object by.
    pub fn identity(&mut self, object: Spot) -> Option<Operand> {
        match object {
            Spot::Memory(_) => self.operand(&Term::Object, object),
            Spot::Within(_, offset) => Some(LOCAL.wrapping_add(offset).into()),
        }
    }

    /// A new temporary that holds the term's value.
    pub fn variable(&mut self, term: &Term, object: Spot) -> Option<Temp> {
        let fresh = Temp(self.temps);
        let value = self.operand(term, object)?;
        if value != fresh.into() || self.temps == fresh.0 {
            let temp = self.temp()?;
            self.set(temp, value);
            return Some(temp);
        }
        Some(fresh)
    }

    /// Takes at most one temporary for good. Entry values, floats and vector registers are beyond a plan.
    pub fn operand(&mut self, term: &Term, object: Spot) -> Option<Operand> {
        let free = self.temps;
        match (term, object) {
            (&Term::Const(value), _) => Some(value.into()),
            (&Term::Leaf(Leaf::Reg(reg)), _) => {
                Reg(reg).is_general().then_some(Operand::Reg(Reg(reg)))
            }
            (&Term::Leaf(Leaf::Module(addr)), _) => Some(Operand::Module(addr)),
            (&Term::Leaf(Leaf::Input(index)), _) => Some(Operand::Input(index)),
            (Term::Leaf(Leaf::ThreadPointer), _) => {
                self.result(free, |to| Op::ThreadPointer { to })
            }
            (Term::Leaf(Leaf::Entry(_)), _) | (Term::Object, Spot::Within(..)) => None,
            (Term::Object, Spot::Memory(Address { base, offset: 0 })) => Some(base),
            (Term::Object, Spot::Memory(Address { base, offset })) => self.apply(
                free,
                base,
                Arithmetic::Add,
                (i64::from(offset) as u64).into(),
            ),
            (&Term::Field(at, size), Spot::Memory(address)) => {
                self.loaded(free, address.plus(at)?, size)
            }
            (&Term::Field(at, size), Spot::Within(location, offset)) => self.operand(
                &location
                    .plus(offset.checked_add(at)?)
                    .read(0, size.checked_mul(8)?)?,
                Spot::NOWHERE,
            ),
            (Term::Load(addr, size), _) => {
                let from = self.address(addr, object)?;
                self.loaded(free, from, *size)
            }
            (Term::Binary(operator, class, terms), _) => {
                let left = self.widened(&terms[0], *class, object)?;
                let right = self.widened(&terms[1], *class, object)?;
                let result = self.binary(free, *operator, *class, [left, right])?;
                self.narrowed(free, result, *class)
            }
            (Term::Convert(from, to, term), _) => {
                let value = self.widened(term, *from, object)?;
                self.narrowed(free, value, *to)
            }
            (Term::Select(terms), _) => self.select(terms, object),
        }
    }

    fn result(&mut self, free: u8, op: impl FnOnce(Temp) -> Op) -> Option<Operand> {
        self.temps = free;
        let to = self.temp()?;
        self.push(op(to));
        Some(to.into())
    }

    fn apply(
        &mut self,
        free: u8,
        left: Operand,
        op: Arithmetic,
        right: Operand,
    ) -> Option<Operand> {
        self.result(free, |to| Op::Compute {
            to,
            op,
            left,
            right,
        })
    }

    fn loaded(&mut self, free: u8, from: Address, size: u8) -> Option<Operand> {
        [1, 2, 4, 8]
            .contains(&size)
            .then(|| self.result(free, |to| Op::Load { to, from, size }))?
    }

    fn widened(&mut self, term: &Term, class: Class, object: Spot) -> Option<Operand> {
        let free = self.temps;
        let value = self.operand(term, object)?;
        let Class::Signed(bytes @ 1..8) = class else {
            return self.narrowed(free, value, class);
        };
        let spare = (64 - 8 * u64::from(bytes)).into();
        let raised = self.apply(free, value, Arithmetic::ShiftLeft, spare)?;
        self.apply(free, raised, Arithmetic::ShiftRightSigned, spare)
    }

    fn narrowed(&mut self, free: u8, value: Operand, class: Class) -> Option<Operand> {
        match class {
            Class::WORD | Class::SIGNED_WORD => Some(value),
            Class::Unsigned(bytes @ 1..8) | Class::Signed(bytes @ 1..8) => self.apply(
                free,
                value,
                Arithmetic::And,
                ((1u64 << (8 * bytes)) - 1).into(),
            ),
            _ => None,
        }
    }

    fn binary(
        &mut self,
        free: u8,
        operator: Operator,
        class: Class,
        [left, right]: [Operand; 2],
    ) -> Option<Operand> {
        let signed = matches!(class, Class::Signed(_));
        let (below, not_below) = match signed {
            true => (Comparison::LessSigned, Comparison::GreaterOrEqualSigned),
            false => (Comparison::Below, Comparison::AboveOrEqual),
        };
        let op = match operator {
            Operator::Add => Arithmetic::Add,
            Operator::Sub => Arithmetic::Sub,
            Operator::Mul => Arithmetic::Mul,
            Operator::Div | Operator::Rem if signed => return None,
            Operator::Div => Arithmetic::DivUnsigned,
            Operator::Rem => Arithmetic::RemUnsigned,
            Operator::And => Arithmetic::And,
            Operator::Or => Arithmetic::Or,
            Operator::Xor => Arithmetic::Xor,
            Operator::Shl => Arithmetic::ShiftLeft,
            Operator::Shr if signed => Arithmetic::ShiftRightSigned,
            Operator::Shr => Arithmetic::ShiftRight,
            Operator::Eq => return self.truth(free, left, Comparison::Equal, right),
            Operator::Ne => return self.truth(free, left, Comparison::NotEqual, right),
            Operator::Lt => return self.truth(free, left, below, right),
            Operator::Le => return self.truth(free, right, not_below, left),
        };
        self.apply(free, left, op, right)
    }

    fn truth(
        &mut self,
        free: u8,
        left: Operand,
        when: Comparison,
        right: Operand,
    ) -> Option<Operand> {
        let (truth, end) = (self.temp()?, self.label());
        self.set(truth, 1);
        self.jump_if(left, when, right, end);
        self.set(truth, 0);
        self.bind(end);
        self.result(free, |to| Op::Set {
            to,
            value: truth.into(),
        })
    }

    fn select(
        &mut self,
        [condition, then, otherwise]: &[Term; 3],
        object: Spot,
    ) -> Option<Operand> {
        let (result, second, end) = (self.temp()?, self.label(), self.label());
        let condition = self.operand(condition, object)?;
        self.jump_if(condition, Comparison::Equal, 0, second);
        let then = self.operand(then, object)?;
        self.set(result, then);
        self.jump(end);
        self.bind(second);
        let otherwise = self.operand(otherwise, object)?;
        self.set(result, otherwise);
        self.bind(end);
        self.temps = result.0 + 1;
        Some(result.into())
    }
}

pub fn emit_register(reg: Reg) -> Op {
    reg.vector_index()
        .map_or(Op::EmitValue(Operand::Reg(reg)), Op::EmitVector)
}

fn emit_leaf(leaf: Leaf) -> [Option<Op>; 2] {
    let value = |operand| [None, Some(Op::EmitValue(operand))];
    match leaf {
        Leaf::Reg(reg) | Leaf::Entry(reg) => [None, Some(emit_register(Reg(reg)))],
        Leaf::Module(addr) => value(Operand::Module(addr)),
        Leaf::Input(index) => value(Operand::Input(index)),
        Leaf::ThreadPointer => [
            Some(Op::ThreadPointer { to: Temp(0) }),
            Some(Op::EmitValue(Temp(0).into())),
        ],
    }
}

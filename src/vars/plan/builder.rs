//! Assembles the ops of one slot: labels, temporaries, and terms turned into arithmetic.
//!
//! Temporaries and loops are few, and some terms cannot be computed in a plan at all. A method returns
//! `None` in those cases. Whatever might not fit is built inside `attempt`, which then takes all of
//! it back, and the value is cut short at that point.
//!
//! Temporaries are handed out as a stack. Computing a term may use several, but only the one that
//! holds its result stays in use. The private methods are given `free`, the first temporary that was
//! free when their term was begun, and put their result there.

use super::ops::{Address, Arithmetic, Comparison, Label, MAX_NESTING, Op, Operand, TEMPS, Temp};
use crate::arch::Reg;
use crate::dwarf::{Location, NumberClass, Operator, Term, TermLeaf};
use crate::vars::value::snapshot::ASSEMBLED_ADDRESS;

/// Where an object is while the plan runs.
#[derive(Clone, Copy)]
pub enum ObjectLocation<'a> {
    Memory(Address),
    /// So many bytes into a value that has no address.
    Within(&'a Location, u64),
}

impl<'a> ObjectLocation<'a> {
    /// For a term that does not speak of an object.
    pub const NOWHERE: ObjectLocation<'static> = ObjectLocation::Within(&Location::Absent, 0);

    pub fn plus(self, bytes: u64) -> Option<ObjectLocation<'a>> {
        Some(match self {
            ObjectLocation::Memory(address) => ObjectLocation::Memory(address.plus(bytes)?),
            ObjectLocation::Within(location, offset) => {
                ObjectLocation::Within(location, offset.checked_add(bytes)?)
            }
        })
    }
}

#[derive(Default)]
pub struct SlotBuilder {
    /// Until `finish`, a jump's label is an index into `labels`.
    ops: Vec<Op>,
    labels: Vec<u32>,
    /// How many temporaries are in use.
    temps: u8,
    /// How many loops are open.
    loops: usize,
    /// The registers and the like that the decoder will need.
    leaves: Vec<TermLeaf>,
}

impl SlotBuilder {
    /// The ops, and the leaves that they emit first.
    pub fn finish(self) -> (Vec<Op>, Vec<TermLeaf>) {
        let mut leaves = self.leaves;
        let first_effect = self
            .ops
            .iter()
            .find(|op| op.emits() || matches!(op, Op::JumpIf { .. } | Op::Repeat { .. }));
        if leaves.is_empty() {
            match first_effect {
                None => return (Vec::new(), Vec::new()),
                // A slot must open with an op that always runs, and any register will do.
                Some(op) if !op.emits() => leaves.push(TermLeaf::Reg(Reg::STACK_POINTER.0)),
                Some(_) => {}
            }
        }
        let mut ops: Vec<Op> = leaves.iter().copied().flat_map(emit_leaf).collect();
        let start = ops.len() as u32;
        for mut op in self.ops {
            if let Op::Jump { to } | Op::JumpIf { to, .. } = &mut op {
                to.0 = start + self.labels[to.0 as usize];
            }
            ops.push(op);
        }
        (ops, leaves)
    }

    /// How many ops it has so far.
    pub fn len(&self) -> usize {
        self.ops.len()
    }

    /// `None` if no op that emits has been added since it had `len` ops. That makes `attempt` take
    /// back ops whose results nothing uses.
    pub fn require_emitted_since(&self, len: usize) -> Option<()> {
        if self.ops[len..].iter().any(Op::emits) {
            Some(())
        } else {
            None
        }
    }

    pub fn push(&mut self, op: Op) {
        self.ops.push(op);
    }

    /// Takes back what `build` added if it fails, and frees its temporaries either way. `build` is given a label for
    /// its own end.
    pub fn attempt(&mut self, build: impl FnOnce(&mut SlotBuilder, Label) -> Option<()>) {
        let ops = self.ops.len();
        let temps = self.temps;
        let loops = self.loops;
        let end = self.label();
        if build(self, end).is_none() {
            self.ops.truncate(ops);
        }
        self.temps = temps;
        self.loops = loops;
        self.bind(end);
    }

    /// Adds a loop. The temporaries that its body takes are free again after it.
    pub fn repeat(
        &mut self,
        times: u16,
        body: impl FnOnce(&mut SlotBuilder) -> Option<()>,
    ) -> Option<()> {
        if self.loops == MAX_NESTING || times == 0 {
            return None;
        }
        let temps = self.temps;
        self.loops += 1;
        self.push(Op::Repeat { times });
        body(self)?;
        self.push(Op::EndRepeat);
        self.temps = temps;
        self.loops -= 1;
        Some(())
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(0);
        Label(self.labels.len() as u32 - 1)
    }

    /// Makes the label mean the next op that is added.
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
        if self.temps == TEMPS {
            return None;
        }
        self.temps += 1;
        Some(Temp(self.temps - 1))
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
    pub fn prefetch(&mut self, term: &Term, object: ObjectLocation) {
        term.each(&mut |term| match term {
            Term::Leaf(TermLeaf::Entry(_)) => {}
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

    /// Computes a term that is an address.
    pub fn address(&mut self, term: &Term, object: ObjectLocation) -> Option<Address> {
        let (base, offset) = term.split_offset();
        match (base, object, i32::try_from(offset as i64)) {
            (Term::Object, ObjectLocation::Memory(address), _) => address.plus(offset),
            (_, _, Ok(offset)) => Some(Address {
                base: self.operand(base, object)?,
                offset,
            }),
            (_, _, Err(_)) => Some(Address::at(self.operand(term, object)?)),
        }
    }

    /// The address that the decoder knows the object by.
    pub fn snapshot_address(&mut self, object: ObjectLocation) -> Option<Operand> {
        match object {
            ObjectLocation::Memory(_) => self.operand(&Term::Object, object),
            ObjectLocation::Within(_, offset) => {
                Some(ASSEMBLED_ADDRESS.wrapping_add(offset).into())
            }
        }
    }

    /// A new temporary that holds the term's value.
    pub fn variable(&mut self, term: &Term, object: ObjectLocation) -> Option<Temp> {
        let fresh = Temp(self.temps);
        let value = self.operand(term, object)?;
        if value != fresh.into() || self.temps == fresh.0 {
            let temp = self.temp()?;
            self.set(temp, value);
            return Some(temp);
        }
        Some(fresh)
    }

    /// Computes a term. At most one more temporary is in use afterwards. A plan cannot compute with
    /// entry values, floats or vector registers.
    pub fn operand(&mut self, term: &Term, object: ObjectLocation) -> Option<Operand> {
        let free = self.temps;
        match (term, object) {
            (&Term::Const(value), _) => Some(value.into()),
            (&Term::Leaf(TermLeaf::Reg(reg)), _) if Reg(reg).is_general() => {
                Some(Operand::Reg(Reg(reg)))
            }
            (&Term::Leaf(TermLeaf::Module(addr)), _) => Some(Operand::Module(addr)),
            (&Term::Leaf(TermLeaf::Input(index)), _) => Some(Operand::Input(index)),
            (Term::Leaf(TermLeaf::ThreadPointer), _) => {
                self.result(free, |to| Op::ThreadPointer { to })
            }
            (Term::Leaf(TermLeaf::Reg(_) | TermLeaf::Entry(_)), _)
            | (Term::Object, ObjectLocation::Within(..)) => None,
            (Term::Object, ObjectLocation::Memory(Address { base, offset: 0 })) => Some(base),
            (Term::Object, ObjectLocation::Memory(Address { base, offset })) => self.apply(
                free,
                base,
                Arithmetic::Add,
                (i64::from(offset) as u64).into(),
            ),
            (&Term::Field(at, size), ObjectLocation::Memory(address)) => {
                self.loaded(free, address.plus(at)?, size)
            }
            (&Term::Field(at, size), ObjectLocation::Within(location, offset)) => {
                let field = location.plus(offset.checked_add(at)?);
                self.operand(
                    &field.read(0, size.checked_mul(8)?)?,
                    ObjectLocation::NOWHERE,
                )
            }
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

    /// Frees the temporaries from `free` on, and adds an op that writes the first of them.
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
        if ![1, 2, 4, 8].contains(&size) {
            return None;
        }
        self.result(free, |to| Op::Load { to, from, size })
    }

    /// Computes a term of this class, extended to 64 bits.
    fn widened(
        &mut self,
        term: &Term,
        class: NumberClass,
        object: ObjectLocation,
    ) -> Option<Operand> {
        let free = self.temps;
        let value = self.operand(term, object)?;
        let NumberClass::Signed(bytes @ 1..8) = class else {
            return self.narrowed(free, value, class);
        };
        let spare = (64 - 8 * u64::from(bytes)).into();
        let raised = self.apply(free, value, Arithmetic::ShiftLeft, spare)?;
        self.apply(free, raised, Arithmetic::ShiftRightSigned, spare)
    }

    /// Cuts a value to the size of its class.
    fn narrowed(&mut self, free: u8, value: Operand, class: NumberClass) -> Option<Operand> {
        match class {
            NumberClass::WORD | NumberClass::SIGNED_WORD => Some(value),
            NumberClass::Unsigned(bytes @ 1..8) | NumberClass::Signed(bytes @ 1..8) => self.apply(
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
        class: NumberClass,
        [left, right]: [Operand; 2],
    ) -> Option<Operand> {
        let signed = matches!(class, NumberClass::Signed(_));
        let (below, not_below) = if signed {
            (Comparison::LessSigned, Comparison::GreaterOrEqualSigned)
        } else {
            (Comparison::Below, Comparison::AboveOrEqual)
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

    /// Computes 1 if the comparison holds, and 0 if it does not.
    fn truth(
        &mut self,
        free: u8,
        left: Operand,
        when: Comparison,
        right: Operand,
    ) -> Option<Operand> {
        let truth = self.temp()?;
        let end = self.label();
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
        object: ObjectLocation,
    ) -> Option<Operand> {
        let result = self.temp()?;
        let second = self.label();
        let end = self.label();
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

fn emit_leaf(leaf: TermLeaf) -> Vec<Op> {
    match leaf {
        TermLeaf::Reg(reg) | TermLeaf::Entry(reg) => vec![emit_register(Reg(reg))],
        TermLeaf::Module(addr) => vec![Op::EmitValue(Operand::Module(addr))],
        TermLeaf::Input(index) => vec![Op::EmitValue(Operand::Input(index))],
        // The leaves come before all other ops, so no temporary is in use yet.
        TermLeaf::ThreadPointer => vec![
            Op::ThreadPointer { to: Temp(0) },
            Op::EmitValue(Temp(0).into()),
        ],
    }
}

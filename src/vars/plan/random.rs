//! Random plans, with which each engine's compiler is tested against the reference interpreter.
//!
//! The plans read the bytes of `sample_data` through the register `DATA_POINTER`. The test must put
//! them at the start of a page, and see that at least two unreadable pages follow them.

use super::ops::{
    Address, Arithmetic, Comparison, Label, MAX_CAPTURE_BYTES, MAX_SCAN_BYTES, Op, Operand, Plan,
    Slot, Temp,
};
use crate::arch::Reg;
use crate::base::LinkAddr;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

/// Holds the address of the sample data.
pub const DATA_POINTER: Reg = Reg::ARGUMENTS[0];

/// The sample data has short strings, then one beyond the bound of a digest, and then one that runs
/// into unreadable memory. These are the offsets at which the parts end.
const SHORT_STRINGS_END: i32 = 8192;
const LONG_STRING_END: i32 = SHORT_STRINGS_END + MAX_SCAN_BYTES as i32;
pub const DATA_BYTES: i32 = LONG_STRING_END + 8192;

/// Few temporaries, so that ops often depend on each other.
const TEMPS_USED: u8 = 3;

pub fn sample_data() -> Vec<u8> {
    let mut data: Vec<u8> = (0..DATA_BYTES).map(|at| (at % 251 + 1) as u8).collect();
    let scattered = (0..300).filter(|at| at * at % 23 == 1);
    for at in scattered.chain([4100, SHORT_STRINGS_END - 1, LONG_STRING_END + 2]) {
        data[at as usize] = 0;
    }
    data
}

/// The same plans at every call. Their operands are among `registers` and `DATA_POINTER`.
pub fn random_plans(count: usize, registers: &[Reg]) -> Vec<Plan> {
    let strategy = vec(vec(op(registers), 1..7).prop_map(slot), 1..3);
    let mut runner = TestRunner::deterministic();
    let mut plans = Vec::new();
    while plans.len() < count {
        let plan = Plan {
            slots: strategy.new_tree(&mut runner).unwrap().current(),
        };
        if plan.max_bytes() <= MAX_CAPTURE_BYTES {
            plans.push(plan);
        }
    }
    plans
}

/// Puts the ops in two loops, makes their labels, which are distances, absolute, and shows the
/// temporaries at the end.
fn slot(body: Vec<Op>) -> Slot {
    let mut ops = Vec::new();
    for to in (0..TEMPS_USED).map(Temp) {
        let value = Operand::Const(3);
        ops.push(Op::Set { to, value });
    }
    ops.push(Op::EmitValue(Operand::Const(1)));
    ops.extend([Op::Repeat { times: 2 }; 2]);
    for mut op in body {
        if let Op::Jump { to } | Op::JumpIf { to, .. } = &mut op {
            to.0 += ops.len() as u32;
        }
        ops.push(op);
    }
    ops.extend([Op::EndRepeat; 2]);
    for temp in (0..TEMPS_USED).map(Temp) {
        ops.push(Op::EmitValue(Operand::Temp(temp)));
    }
    Slot { key: 0, ops }
}

fn op(registers: &[Reg]) -> BoxedStrategy<Op> {
    let temp = || (0..TEMPS_USED).prop_map(Temp);
    let value = || operand(registers);
    let max = || select(vec![8u16, 16, 64, 96, 8184]);
    // A jump goes at most to just behind the loops.
    let ahead = || (1..4u32).prop_map(Label);
    let size = select(vec![1u8, 2, 4, 8]);
    let length = prop_oneof![value(), (1..100u64).prop_map(Operand::Const)];
    prop_oneof![
        1 => (temp(), value()).prop_map(|(to, value)| Op::Set { to, value }),
        2 => (temp(), arithmetic(), value(), value())
            .prop_map(|(to, op, left, right)| Op::Compute { to, op, left, right }),
        1 => (temp(), address(), size).prop_map(|(to, from, size)| Op::Load { to, from, size }),
        1 => ahead().prop_map(|to| Op::Jump { to }),
        1 => (comparison(), value(), value(), ahead())
            .prop_map(|(when, left, right, to)| Op::JumpIf { when, left, right, to }),
        1 => value().prop_map(Op::EmitValue),
        1 => (0..Reg::VECTOR_COUNT).prop_map(Op::EmitVector),
        2 => (address(), length, max())
            .prop_map(|(from, len, max)| Op::EmitBytes { from, len, max }),
        2 => (address(), max()).prop_map(|(from, max)| Op::EmitString { from, max }),
        1 => (address(), value()).prop_map(|(from, len)| Op::EmitDigest { from, len }),
    ]
    .boxed()
}

fn operand(registers: &[Reg]) -> BoxedStrategy<Operand> {
    let constants = vec![0, 1, 7, 8, 64, 129, 5000, 1 << 63, u64::MAX];
    prop_oneof![
        3 => select(constants).prop_map(Operand::Const),
        3 => (0..TEMPS_USED).prop_map(|index| Operand::Temp(Temp(index))),
        3 => select([registers, &[DATA_POINTER]].concat()).prop_map(Operand::Reg),
        1 => Just(Operand::Module(LinkAddr(24))),
    ]
    .boxed()
}

/// Mostly an address around the end of a string, a page or the data, and sometimes a wild one.
fn address() -> BoxedStrategy<Address> {
    let offset = prop_oneof![
        8 => 0..300,
        8 => 4000..8100,
        1 => SHORT_STRINGS_END - 2..SHORT_STRINGS_END + 8,
        4 => LONG_STRING_END - 108..LONG_STRING_END + 2,
        4 => DATA_BYTES - 70..DATA_BYTES + 8,
    ];
    let in_data = offset.prop_map(|offset| Address {
        base: Operand::Reg(DATA_POINTER),
        offset,
    });
    let wild = select(vec![0, 1 << 63]).prop_map(|base| Address {
        base: Operand::Const(base),
        offset: 8,
    });
    prop_oneof![6 => in_data, 1 => wild].boxed()
}

fn arithmetic() -> impl Strategy<Value = Arithmetic> {
    select(vec![
        Arithmetic::Add,
        Arithmetic::Sub,
        Arithmetic::Mul,
        Arithmetic::DivUnsigned,
        Arithmetic::RemUnsigned,
        Arithmetic::And,
        Arithmetic::Or,
        Arithmetic::Xor,
        Arithmetic::ShiftLeft,
        Arithmetic::ShiftRight,
        Arithmetic::ShiftRightSigned,
    ])
}

fn comparison() -> impl Strategy<Value = Comparison> {
    select(vec![
        Comparison::Equal,
        Comparison::NotEqual,
        Comparison::Below,
        Comparison::AboveOrEqual,
        Comparison::LessSigned,
        Comparison::GreaterOrEqualSigned,
    ])
}

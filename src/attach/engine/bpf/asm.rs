//! An assembler for BPF, with labels and functions.

use crate::vars::plan::Arithmetic;
use std::os::fd::{AsFd, AsRawFd};

/// `R1` to `R5` carry arguments and `R0` the result. `R6` to `R9` survive calls, and `Fp` is the
/// top of the frame.
#[derive(Clone, Copy)]
pub enum Register {
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    R6,
    R7,
    R8,
    R9,
    Fp,
}

#[derive(Clone, Copy)]
pub enum BpfOperand {
    Register(Register),
    Immediate(i32),
}

impl From<Register> for BpfOperand {
    fn from(register: Register) -> BpfOperand {
        BpfOperand::Register(register)
    }
}

impl From<i32> for BpfOperand {
    fn from(value: i32) -> BpfOperand {
        BpfOperand::Immediate(value)
    }
}

#[derive(Clone, Copy)]
pub enum Alu {
    Add = 0x00,
    Sub = 0x10,
    Mul = 0x20,
    Div = 0x30,
    Or = 0x40,
    And = 0x50,
    Lsh = 0x60,
    Rsh = 0x70,
    Mod = 0x90,
    Xor = 0xa0,
    Mov = 0xb0,
    Arsh = 0xc0,
}

impl From<Arithmetic> for Alu {
    fn from(arithmetic: Arithmetic) -> Alu {
        match arithmetic {
            Arithmetic::Add => Alu::Add,
            Arithmetic::Sub => Alu::Sub,
            Arithmetic::Mul => Alu::Mul,
            Arithmetic::DivUnsigned => Alu::Div,
            Arithmetic::RemUnsigned => Alu::Mod,
            Arithmetic::And => Alu::And,
            Arithmetic::Or => Alu::Or,
            Arithmetic::Xor => Alu::Xor,
            Arithmetic::ShiftLeft => Alu::Lsh,
            Arithmetic::ShiftRight => Alu::Rsh,
            Arithmetic::ShiftRightSigned => Alu::Arsh,
        }
    }
}

/// Unsigned, unless the name says otherwise.
#[derive(Clone, Copy)]
pub enum Relation {
    Equal = 0x10,
    Above = 0x20,
    AboveOrEqual = 0x30,
    NotEqual = 0x50,
    GreaterSigned = 0x60,
    GreaterOrEqualSigned = 0x70,
    Below = 0xa0,
    BelowOrEqual = 0xb0,
    LessSigned = 0xc0,
    LessOrEqualSigned = 0xd0,
}

impl Relation {
    fn opposite(self) -> Relation {
        match self {
            Relation::Equal => Relation::NotEqual,
            Relation::NotEqual => Relation::Equal,
            Relation::Above => Relation::BelowOrEqual,
            Relation::BelowOrEqual => Relation::Above,
            Relation::Below => Relation::AboveOrEqual,
            Relation::AboveOrEqual => Relation::Below,
            Relation::GreaterSigned => Relation::LessOrEqualSigned,
            Relation::LessOrEqualSigned => Relation::GreaterSigned,
            Relation::LessSigned => Relation::GreaterOrEqualSigned,
            Relation::GreaterOrEqualSigned => Relation::LessSigned,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Size {
    U32 = 0x00,
    U8 = 0x10,
    U64 = 0x18,
}

/// The kernel's functions, by their numbers in `linux/bpf.h`.
#[derive(Clone, Copy)]
pub enum Helper {
    MapLookup = 1,
    MapUpdate = 2,
    MapDelete = 3,
    Nanos = 5,
    Processor = 8,
    PidTgid = 14,
    Comm = 16,
    Stack = 67,
    ReadUser = 112,
    ReadKernel = 113,
    ReadUserString = 114,
    ReadKernelString = 115,
    RingOutput = 130,
    RingReserve = 131,
    RingSubmit = 132,
    RingQuery = 134,
    CopyFromUser = 148,
    CurrentTask = 158,
    Cookie = 174,
    TaskRegisters = 175,
    FindMapping = 180,
    Loop = 181,
    CopyFromTask = 191,
}

#[derive(Clone, Copy)]
pub struct BpfLabel(usize);

/// A base register and an offset.
pub type Pointer = (Register, i32);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct BpfInstruction {
    code: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

/// A finished program, and where each of its functions starts.
pub struct Code {
    pub instructions: Vec<BpfInstruction>,
    pub functions: Vec<u32>,
}

// The parts of an opcode, as in the kernel's `bpf_common.h`.
const LOAD_WIDE: u8 = 0x18;
const LOAD: u8 = 0x61;
const STORE_IMMEDIATE: u8 = 0x62;
const STORE: u8 = 0x63;
const ATOMIC: u8 = 0xdb;
const JUMP: u8 = 0x05;
const ALU: u8 = 0x07;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;
const FROM_REGISTER: u8 = 0x08;

/// What the source register's field says about a call or a wide constant.
const PLAIN: u8 = 0;
const CALL_OF_FUNCTION: u8 = 1;
const WIDE_MAP: u8 = 1;
const WIDE_MAP_VALUE: u8 = 2;
const WIDE_FUNCTION: u8 = 4;

/// The most iterations that the kernel allows one loop.
const MAX_ITERATIONS: i32 = 1 << 23;

type FunctionBody<'a> = Box<dyn FnOnce(&mut Asm<'a>) + 'a>;

#[derive(Default)]
pub struct Asm<'a> {
    instructions: Vec<BpfInstruction>,
    /// By label: the index of the instruction to which it is bound.
    labels: Vec<Option<usize>>,
    /// The instructions that name a label, by index.
    uses: Vec<(usize, BpfLabel)>,
    /// The functions that have been asked for, by name.
    functions: Vec<(&'static str, BpfLabel)>,
    unwritten: Vec<(BpfLabel, FunctionBody<'a>)>,
}

impl<'a> Asm<'a> {
    /// Assembles `main`, which returns 0, and the functions that it asks for.
    pub fn program(main: impl FnOnce(&mut Asm<'a>)) -> Code {
        let mut asm = Asm::default();
        let mut functions = vec![0];
        main(&mut asm);
        asm.ret(0);
        while let Some((label, body)) = asm.unwritten.pop() {
            functions.push(asm.instructions.len() as u32);
            asm.bind(label);
            body(&mut asm);
        }
        for (index, label) in asm.uses {
            let target = asm.labels[label.0].expect("every label is bound");
            let distance = target as i32 - index as i32 - 1;
            let instruction = &mut asm.instructions[index];
            if matches!(instruction.code, CALL | LOAD_WIDE) {
                instruction.immediate = distance;
            } else {
                instruction.offset = distance.try_into().expect("programs are short");
            }
        }
        Code {
            instructions: asm.instructions,
            functions,
        }
    }

    /// A function with a frame of its own. It is written once for each name, after the current
    /// function. The kernel rejects a program with a function that is not used.
    pub fn function(
        &mut self,
        name: &'static str,
        body: impl FnOnce(&mut Asm<'a>) + 'a,
    ) -> BpfLabel {
        if let Some(&(_, label)) = self.functions.iter().find(|(known, _)| *known == name) {
            return label;
        }
        let label = self.label();
        self.functions.push((name, label));
        self.unwritten.push((label, Box::new(body)));
        label
    }

    pub fn label(&mut self) -> BpfLabel {
        self.labels.push(None);
        BpfLabel(self.labels.len() - 1)
    }

    pub fn bind(&mut self, label: BpfLabel) {
        self.labels[label.0] = Some(self.instructions.len());
    }

    pub fn alu(&mut self, op: Alu, to: Register, source: impl Into<BpfOperand>) {
        self.with_source(ALU | op as u8, to, source.into());
    }

    pub fn mov(&mut self, to: Register, source: impl Into<BpfOperand>) {
        self.alu(Alu::Mov, to, source);
    }

    /// Computes the address, and reads nothing.
    pub fn address(&mut self, to: Register, (base, offset): Pointer) {
        self.mov(to, base);
        self.alu(Alu::Add, to, offset);
    }

    pub fn constant(&mut self, to: Register, value: u64) {
        self.wide(to, PLAIN, [value as i32, (value >> 32) as i32]);
    }

    pub fn map(&mut self, to: Register, map: &impl AsFd) {
        self.wide(to, WIDE_MAP, [map.as_fd().as_raw_fd(), 0]);
    }

    /// The address of the value of an array that has just one.
    pub fn sole_value(&mut self, to: Register, map: &impl AsFd) {
        self.wide(to, WIDE_MAP_VALUE, [map.as_fd().as_raw_fd(), 0]);
    }

    pub fn load(&mut self, size: Size, to: Register, (base, offset): Pointer) {
        self.push(LOAD | size as u8, to, base as u8, offset, 0);
    }

    pub fn store(&mut self, size: Size, (base, offset): Pointer, source: impl Into<BpfOperand>) {
        match source.into() {
            BpfOperand::Register(from) => {
                self.push(STORE | size as u8, base, from as u8, offset, 0)
            }
            BpfOperand::Immediate(value) => {
                self.push(STORE_IMMEDIATE | size as u8, base, 0, offset, value)
            }
        }
    }

    /// Loads a word.
    pub fn get(&mut self, to: Register, from: Pointer) {
        self.load(Size::U64, to, from);
    }

    /// Stores a word.
    pub fn put(&mut self, to: Pointer, source: impl Into<BpfOperand>) {
        self.store(Size::U64, to, source);
    }

    pub fn atomic_add(&mut self, (base, offset): Pointer, amount: Register) {
        self.push(ATOMIC, base, amount as u8, offset, 0);
    }

    pub fn atomic_swap(&mut self, (base, offset): Pointer, value: Register) {
        const EXCHANGE: i32 = 0xe1;
        self.push(ATOMIC, base, value as u8, offset, EXCHANGE);
    }

    pub fn jump(&mut self, to: BpfLabel) {
        self.uses.push((self.instructions.len(), to));
        self.push(JUMP, Register::R0, 0, 0, 0);
    }

    pub fn jump_if(
        &mut self,
        left: Register,
        when: Relation,
        right: impl Into<BpfOperand>,
        to: BpfLabel,
    ) {
        self.uses.push((self.instructions.len(), to));
        self.with_source(JUMP | when as u8, left, right.into());
    }

    /// Runs `body` if the condition holds.
    pub fn only_if(
        &mut self,
        left: Register,
        when: Relation,
        right: impl Into<BpfOperand>,
        body: impl FnOnce(&mut Self),
    ) {
        let after = self.label();
        self.jump_if(left, when.opposite(), right, after);
        body(self);
        self.bind(after);
    }

    /// Returns `result` from the function if the condition holds.
    pub fn return_if(
        &mut self,
        left: Register,
        when: Relation,
        right: impl Into<BpfOperand>,
        result: i32,
    ) {
        self.only_if(left, when, right, |a| a.ret(result));
    }

    pub fn helper(&mut self, helper: Helper) {
        self.push(CALL, Register::R0, 0, 0, helper as i32);
    }

    pub fn call(&mut self, function: BpfLabel) {
        self.uses.push((self.instructions.len(), function));
        self.push(CALL, Register::R0, CALL_OF_FUNCTION, 0, 0);
    }

    /// The address of a function, for a helper that takes a callback.
    pub fn callback(&mut self, to: Register, function: BpfLabel) {
        self.uses.push((self.instructions.len(), function));
        self.wide(to, WIDE_FUNCTION, [0, 0]);
    }

    /// Calls `body` with a count in `R1` and `context` in `R2`, until it returns 1 or has been
    /// called `MAX_ITERATIONS` times.
    pub fn repeat(&mut self, body: BpfLabel, context: Pointer) {
        self.address(Register::R3, context);
        self.mov(Register::R1, MAX_ITERATIONS);
        self.callback(Register::R2, body);
        self.mov(Register::R4, 0);
        self.helper(Helper::Loop);
    }

    /// Returns from the function.
    pub fn ret(&mut self, result: impl Into<BpfOperand>) {
        self.mov(Register::R0, result);
        self.push(EXIT, Register::R0, 0, 0, 0);
    }

    fn with_source(&mut self, code: u8, to: Register, source: BpfOperand) {
        match source {
            BpfOperand::Register(from) => self.push(code | FROM_REGISTER, to, from as u8, 0, 0),
            BpfOperand::Immediate(value) => self.push(code, to, 0, 0, value),
        }
    }

    /// `meaning` tells the kernel what the two halves stand for.
    fn wide(&mut self, to: Register, meaning: u8, [low, high]: [i32; 2]) {
        self.push(LOAD_WIDE, to, meaning, 0, low);
        self.push(0, Register::R0, 0, 0, high);
    }

    fn push(&mut self, code: u8, to: Register, from: u8, offset: i32, immediate: i32) {
        let offset = offset.try_into().expect("offsets are small");
        self.instructions.push(BpfInstruction {
            code,
            registers: to as u8 | from << 4,
            offset,
            immediate,
        });
    }
}

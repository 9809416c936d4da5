//! An assembler for BPF, with labels and functions.

use super::sys::Map;
use std::os::fd::{AsFd, AsRawFd};

/// `R1` to `R5` carry arguments and `R0` the result; `R6` to `R9` survive calls; `FP` is the top of the frame.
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
pub enum Source {
    Register(Register),
    Immediate(i32),
}

impl From<Register> for Source {
    fn from(register: Register) -> Source {
        Source::Register(register)
    }
}

impl From<i32> for Source {
    fn from(value: i32) -> Source {
        Source::Immediate(value)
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

/// Unsigned, unless the name says otherwise.
#[derive(Clone, Copy)]
pub enum When {
    Equal = 0x10,
    Above = 0x20,
    AboveOrEqual = 0x30,
    NotEqual = 0x50,
    GreaterSigned = 0x60,
    GreaterOrEqualSigned = 0x70,
    Below = 0xa0,
    BelowOrEqual = 0xb0,
    LessSigned = 0xc0,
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
    ReadKernel = 113,
    ReadUserString = 114,
    RingOutput = 130,
    RingQuery = 134,
    CopyFromUser = 148,
    CurrentTask = 158,
    Cookie = 174,
    TaskRegisters = 175,
    Loop = 181,
    CopyFromTask = 191,
}

#[derive(Clone, Copy)]
pub struct Label(usize);

/// A base register and an offset.
pub type Place = (Register, i32);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

/// A finished program, and where each of its functions starts.
pub struct Code {
    pub instructions: Vec<Instruction>,
    pub functions: Vec<u32>,
}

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

type Body<'a> = Box<dyn FnOnce(&mut Asm<'a>) + 'a>;

#[derive(Default)]
pub struct Asm<'a> {
    instructions: Vec<Instruction>,
    labels: Vec<Option<usize>>,
    /// Instructions that name a label.
    uses: Vec<(usize, Label)>,
    unwritten: Vec<(Label, Body<'a>)>,
}

impl<'a> Asm<'a> {
    /// Assembles `main`, which returns 0, and the functions that it asks for.
    pub fn program(main: impl FnOnce(&mut Asm<'a>)) -> Code {
        let mut asm = Asm::default();
        let mut functions = vec![0];
        main(&mut asm);
        asm.finish(0);
        while let Some((label, body)) = asm.unwritten.pop() {
            functions.push(asm.instructions.len() as u32);
            asm.bind(label);
            body(&mut asm);
        }
        for (at, label) in asm.uses {
            let distance =
                asm.labels[label.0].expect("every label is bound") as i32 - at as i32 - 1;
            match &mut asm.instructions[at] {
                Instruction {
                    code: CALL | LOAD_WIDE,
                    immediate,
                    ..
                } => *immediate = distance,
                Instruction { offset, .. } => {
                    *offset = distance.try_into().expect("programs are short")
                }
            }
        }
        Code {
            instructions: asm.instructions,
            functions,
        }
    }

    /// A function with a frame of its own, written after the current one. The kernel rejects one that isn't used.
    pub fn function(&mut self, body: impl FnOnce(&mut Asm<'a>) + 'a) -> Label {
        let label = self.label();
        self.unwritten.push((label, Box::new(body)));
        label
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(None);
        Label(self.labels.len() - 1)
    }

    pub fn bind(&mut self, label: Label) {
        self.labels[label.0] = Some(self.instructions.len());
    }

    pub fn alu(&mut self, op: Alu, to: Register, source: impl Into<Source>) {
        self.with_source(ALU | op as u8, to, source.into());
    }

    pub fn mov(&mut self, to: Register, source: impl Into<Source>) {
        self.alu(Alu::Mov, to, source);
    }

    pub fn address(&mut self, to: Register, (base, offset): Place) {
        self.mov(to, base);
        self.alu(Alu::Add, to, offset);
    }

    pub fn constant(&mut self, to: Register, value: u64) {
        self.wide(to, 0, [value as i32, (value >> 32) as i32]);
    }

    pub fn map(&mut self, to: Register, map: &Map) {
        self.wide(to, 1, [map.as_fd().as_raw_fd(), 0]);
    }

    /// The address of the value of an array that has just one.
    pub fn sole_value(&mut self, to: Register, map: &Map) {
        self.wide(to, 2, [map.as_fd().as_raw_fd(), 0]);
    }

    pub fn load(&mut self, size: Size, to: Register, (base, offset): Place) {
        self.push(LOAD | size as u8, to, base as u8, offset, 0);
    }

    pub fn store(&mut self, size: Size, (base, offset): Place, source: impl Into<Source>) {
        match source.into() {
            Source::Register(from) => self.push(STORE | size as u8, base, from as u8, offset, 0),
            Source::Immediate(value) => {
                self.push(STORE_IMMEDIATE | size as u8, base, 0, offset, value)
            }
        }
    }

    pub fn get(&mut self, to: Register, from: Place) {
        self.load(Size::U64, to, from);
    }

    pub fn put(&mut self, to: Place, source: impl Into<Source>) {
        self.store(Size::U64, to, source);
    }

    pub fn atomic_add(&mut self, (base, offset): Place, amount: Register) {
        self.push(ATOMIC, base, amount as u8, offset, 0);
    }

    pub fn atomic_swap(&mut self, (base, offset): Place, value: Register) {
        const EXCHANGE: i32 = 0xe1;
        self.push(ATOMIC, base, value as u8, offset, EXCHANGE);
    }

    pub fn jump(&mut self, to: Label) {
        self.uses.push((self.instructions.len(), to));
        self.push(JUMP, Register::R0, 0, 0, 0);
    }

    pub fn jump_if(&mut self, left: Register, when: When, right: impl Into<Source>, to: Label) {
        self.uses.push((self.instructions.len(), to));
        self.with_source(JUMP | when as u8, left, right.into());
    }

    /// Runs `body` unless the condition holds.
    pub fn unless(
        &mut self,
        left: Register,
        when: When,
        right: impl Into<Source>,
        body: impl FnOnce(&mut Self),
    ) {
        let after = self.label();
        self.jump_if(left, when, right, after);
        body(self);
        self.bind(after);
    }

    pub fn helper(&mut self, helper: Helper) {
        self.push(CALL, Register::R0, 0, 0, helper as i32);
    }

    pub fn call(&mut self, function: Label) {
        self.uses.push((self.instructions.len(), function));
        self.push(CALL, Register::R0, 1, 0, 0);
    }

    /// Calls `turn` with a count and with `context`, until it returns 1 or the kernel's limit of 2^23 is reached.
    pub fn repeat(&mut self, turn: Label, context: Place) {
        self.address(Register::R3, context);
        self.mov(Register::R1, 1 << 23);
        self.uses.push((self.instructions.len(), turn));
        self.wide(Register::R2, 4, [0, 0]);
        self.mov(Register::R4, 0);
        self.helper(Helper::Loop);
    }

    /// Returns from the function.
    pub fn finish(&mut self, result: impl Into<Source>) {
        self.mov(Register::R0, result);
        self.push(EXIT, Register::R0, 0, 0, 0);
    }

    fn with_source(&mut self, code: u8, to: Register, source: Source) {
        match source {
            Source::Register(from) => self.push(code | FROM_REGISTER, to, from as u8, 0, 0),
            Source::Immediate(value) => self.push(code, to, 0, 0, value),
        }
    }

    /// `meaning` tells the kernel what the two halves stand for.
    fn wide(&mut self, to: Register, meaning: u8, [low, high]: [i32; 2]) {
        self.push(LOAD_WIDE, to, meaning, 0, low);
        self.push(0, Register::R0, 0, 0, high);
    }

    fn push(&mut self, code: u8, to: Register, from: u8, offset: i32, immediate: i32) {
        let offset = offset.try_into().expect("offsets are small");
        self.instructions.push(Instruction {
            code,
            registers: to as u8 | from << 4,
            offset,
            immediate,
        });
    }
}

//! The BPF function that runs one instruction of `bytecode`. `vars::interpret` is the reference for what it emits.
//!
//! All its state lies in a scratch area in a map, where the verifier tracks no values, so one pass checks it for every
//! plan. The price is a bounds check at each use. None of those can fail for code that `bytecode` made.
//!
//! Throughout, `R6` is the scratch area, `R7` the instruction, and `R8` and `R9` the values of its operands.

use super::bpf::Map;
use super::bpf::asm::{Alu, Asm, Helper, Label, Place, Register, Register::*, Size, Source, When};
use super::bpf::btf::Layout;
use super::bytecode::{ARITHMETIC, COMPARISONS, Opcode, cell, field};
use super::channel::{header, read_kernel};
use crate::vars::capture::{
    ChunkKind, DIGEST_INCOMPLETE, DIGEST_MULTIPLIER, DIGEST_ROTATION, Header, MAX_CHUNK_BYTES,
};
use crate::vars::plan::{Arithmetic, Comparison, MAX_CAPTURE_BYTES, MAX_SCAN_BYTES};

const PAGE: i32 = 4096;
const MAX_CHUNK: i32 = MAX_CHUNK_BYTES as i32;
/// Hashed in one step. The code for it is unrolled.
const DIGEST_STEP: i32 = 128;

/// The offsets of a scratch area's parts.
pub mod scratch {
    use super::*;

    pub const LOCK: i32 = 0;
    pub const CELLS: i32 = 8;
    pub const WORK: i32 = CELLS + 8 * cell::COUNT as i32;
    pub const RECORD: i32 = WORK + PAGE;
    pub const HITS: i32 = RECORD + header::END;
    /// The most that the hits of one trap may take.
    pub const MAX_HITS_BYTES: i32 = MAX_CAPTURE_BYTES as i32 + 16;
    /// The verifier doesn't know that the last chunk ends within the bound.
    pub const END: i32 = HITS + MAX_HITS_BYTES + MAX_CHUNK + 32;
}

pub fn at(cell: u8) -> Place {
    (R6, scratch::CELLS + 8 * i32::from(cell))
}

/// A turn for `Asm::repeat`, whose context holds the address of the scratch area.
pub fn step<'a>(a: &mut Asm<'a>, code: &'a Map, code_bytes: usize, layout: Layout) -> Label {
    let find_nul = a.function(find_nul);
    a.function(move |a| {
        let (next, halt) = (a.label(), a.label());
        let mut step = Step {
            a,
            next,
            halt,
            find_nul,
            layout,
        };
        step.fetch(code, code_bytes);
        step.dispatch();
        a.bind(halt);
        a.finish(1);
        a.bind(next);
        a.finish(0);
    })
}

struct Step<'s, 'a> {
    a: &'s mut Asm<'a>,
    next: Label,
    halt: Label,
    find_nul: Label,
    layout: Layout,
}

/// Writes the code for one opcode.
type Case<S> = fn(&mut S);

const SPARE: Place = (Fp, -8);

impl Step<'_, '_> {
    fn fetch(&mut self, code: &Map, code_bytes: usize) {
        let a = &mut *self.a;
        a.get(R6, (R2, 0));
        a.get(R1, at(cell::NEXT));
        a.jump_if(R1, When::Above, code_bytes as i32 - field::END, self.halt);
        a.sole_value(R7, code);
        a.alu(Alu::Add, R7, R1);
        a.alu(Alu::Add, R1, field::END);
        a.put(at(cell::NEXT), R1);
        for (value, cell, constant) in
            [(R8, field::A_CELL, field::A), (R9, field::B_CELL, field::B)]
        {
            let cell = named_cell(a, cell);
            a.get(value, cell);
            a.get(R1, (R7, constant));
            a.alu(Alu::Add, value, R1);
        }
    }

    fn dispatch(&mut self) {
        let cases: [(Opcode, Case<Self>); 13] = [
            (Opcode::Value, Self::value),
            (Opcode::Bytes, Self::bytes),
            (Opcode::Set, |step| step.assign(R8)),
            (Opcode::Load, Self::load),
            (Opcode::Begin, Self::begin),
            (Opcode::Finish, Self::finish),
            (Opcode::String, Self::string),
            (Opcode::JumpIf, Self::jump_if),
            (Opcode::Compute, Self::compute),
            (Opcode::Header, |step| step.word_from_extra(8)),
            (Opcode::ThreadPointer, Self::thread_pointer),
            (Opcode::Measure, Self::measure),
            (Opcode::Digest, Self::digest),
        ];
        self.a.load(Size::U8, R0, (R7, field::OPCODE));
        self.a.unless(R0, When::NotEqual, Opcode::Halt as i32, |a| {
            a.put(at(cell::HALTED), 1);
            a.finish(1);
        });
        for (opcode, case) in cases {
            let other = self.a.label();
            self.a.jump_if(R0, When::NotEqual, opcode as i32, other);
            case(self);
            self.a.jump(self.next);
            self.a.bind(other);
        }
    }

    fn assign(&mut self, value: Register) {
        let cell = named_cell(self.a, field::TO);
        self.a.put(cell, value);
    }

    fn go_to_target(&mut self) {
        self.a.load(Size::U32, R1, (R7, field::TARGET));
        self.a.put(at(cell::NEXT), R1);
    }

    /// Makes this instruction the next one too.
    fn again(&mut self) {
        self.add_to(cell::NEXT, -field::END);
    }

    fn add_to(&mut self, cell: u8, amount: impl Into<Source>) {
        self.a.get(R5, at(cell));
        self.a.alu(Alu::Add, R5, amount);
        self.a.put(at(cell), R5);
    }

    /// Points `R1` at the emitted bytes, plus the offset in `cell`.
    fn output(&mut self, cell: u8) {
        self.a.get(R1, at(cell));
        self.a
            .jump_if(R1, When::Above, scratch::MAX_HITS_BYTES, self.halt);
        self.a.alu(Alu::Add, R1, R6);
        self.a.alu(Alu::Add, R1, scratch::HITS);
    }

    fn word_from_extra(&mut self, advance: i32) {
        self.output(cell::CURSOR);
        self.a.get(R2, (R7, field::EXTRA));
        self.a.put((R1, 0), R2);
        self.add_to(cell::CURSOR, advance);
    }

    /// Completes a chunk for the address in `R8`, whose `R9` bytes of data are in place.
    fn close_chunk(&mut self, kind: ChunkKind) {
        self.output(cell::CURSOR);
        let a = &mut *self.a;
        a.jump_if(R9, When::Above, MAX_CHUNK, self.halt);
        a.get(R2, (R7, field::EXTRA));
        a.constant(R3, Header::new(ChunkKind::Value, 0, 0, true).0);
        a.alu(Alu::And, R2, R3);
        a.constant(R3, Header::new(kind, 0, 0, false).0);
        a.alu(Alu::Or, R2, R3);
        a.constant(R3, Header::new(ChunkKind::Value, u64::MAX, 0, false).0);
        a.alu(Alu::And, R3, R8);
        a.alu(Alu::Or, R2, R3);
        a.mov(R3, R9);
        a.alu(
            Alu::Lsh,
            R3,
            Header::new(ChunkKind::Value, 0, 1, false)
                .0
                .trailing_zeros() as i32,
        );
        a.alu(Alu::Or, R2, R3);
        a.put((R1, 0), R2);
        a.alu(Alu::Add, R1, R9);
        a.put((R1, 8), 0);
        a.alu(Alu::Add, R9, 15);
        a.alu(Alu::And, R9, -8);
        self.add_to(cell::CURSOR, R9);
    }

    fn unreadable(&mut self) {
        self.a.mov(R9, 0);
        self.close_chunk(ChunkKind::Unreadable);
    }

    /// Reads `R9` bytes, at most `max`, from the address in `R8` to that in `R1`. `R0` is 0 if all were read.
    fn copy(&mut self, max: i32) {
        self.a.jump_if(R9, When::Above, max, self.halt);
        self.a.mov(R2, R9);
        self.a.mov(R3, R8);
        self.a.helper(Helper::CopyFromUser);
    }

    fn value(&mut self) {
        self.word_from_extra(16);
        self.a.put((R1, 8), R8);
    }

    fn bytes(&mut self) {
        let fault = self.a.label();
        self.a.load(Size::U32, R1, (R7, field::EXTRA));
        self.a.unless(R9, When::BelowOrEqual, R1, |a| a.mov(R9, R1));
        self.output(cell::CURSOR);
        self.a.alu(Alu::Add, R1, 8);
        self.copy(MAX_CHUNK);
        self.a.unless(R9, When::Equal, 0, |a| {
            a.jump_if(R0, When::NotEqual, 0, fault)
        });
        self.close_chunk(ChunkKind::Memory);
        self.a.jump(self.next);
        self.a.bind(fault);
        self.unreadable();
    }

    fn load(&mut self) {
        // The helper leaves zeros where it fails.
        self.a.put((R6, scratch::WORK), 0);
        self.a.address(R1, (R6, scratch::WORK));
        self.copy(8);
        self.a.get(R8, (R6, scratch::WORK));
        self.assign(R8);
        self.a.jump_if(R0, When::Equal, 0, self.next);
        self.go_to_target();
    }

    fn begin(&mut self) {
        self.word_from_extra(8);
        self.a.store(Size::U32, (R1, 4), R8);
        self.add_to(cell::HITS, 1);
        self.a.alu(Alu::And, R2, 1);
        self.a.jump_if(R2, When::Equal, 0, self.next);
        for (to, from) in [(cell::MARK, cell::CURSOR), (cell::RETURN, cell::NEXT)] {
            self.a.get(R1, at(from));
            self.a.put(at(to), R1);
        }
        self.add_to(cell::CURSOR, 8);
        self.go_to_target();
    }

    fn finish(&mut self) {
        self.output(cell::MARK);
        let a = &mut *self.a;
        a.get(R2, at(cell::CURSOR));
        a.get(R3, at(cell::MARK));
        a.alu(Alu::Sub, R2, R3);
        a.alu(Alu::Sub, R2, 8);
        a.put((R1, 0), R2);
        a.get(R1, at(cell::RETURN));
        a.put(at(cell::NEXT), R1);
    }

    fn string(&mut self) {
        let (fault, whole) = (self.a.label(), self.a.label());
        self.output(cell::CURSOR);
        self.a.alu(Alu::Add, R1, 8);
        self.a.jump_if(R9, When::Above, MAX_CHUNK, self.halt);
        self.a.mov(R2, R9);
        self.a.mov(R3, R8);
        self.a.call(self.find_nul);
        self.a.jump_if(R0, When::LessSigned, 0, fault);
        self.a.put(at(cell::LENGTH), 0);
        self.a.jump_if(R0, When::AboveOrEqual, R9, whole);
        self.a.address(R9, (R0, 1));
        self.go_to_target();
        self.a.bind(whole);
        self.close_chunk(ChunkKind::Memory);
        self.a.jump(self.next);
        self.a.bind(fault);
        self.go_to_target();
        self.unreadable();
    }

    fn jump_if(&mut self) {
        let taken = self.a.label();
        self.a.get(R1, (R7, field::EXTRA));
        for (index, comparison) in COMPARISONS.into_iter().enumerate() {
            let when = match comparison {
                Comparison::Equal => When::Equal,
                Comparison::NotEqual => When::NotEqual,
                Comparison::Below => When::Below,
                Comparison::AboveOrEqual => When::AboveOrEqual,
                Comparison::LessSigned => When::LessSigned,
                Comparison::GreaterOrEqualSigned => When::GreaterOrEqualSigned,
            };
            self.a.unless(R1, When::NotEqual, index as i32, |a| {
                a.jump_if(R8, when, R9, taken)
            });
        }
        self.a.jump(self.next);
        self.a.bind(taken);
        self.go_to_target();
    }

    /// BPF divides by zero and masks shift counts just as plans do.
    fn compute(&mut self) {
        self.a.get(R1, (R7, field::EXTRA));
        for (index, arithmetic) in ARITHMETIC.into_iter().enumerate() {
            let op = match arithmetic {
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
            };
            self.a
                .unless(R1, When::NotEqual, index as i32, |a| a.alu(op, R8, R9));
        }
        self.assign(R8);
    }

    fn thread_pointer(&mut self) {
        self.a.helper(Helper::CurrentTask);
        read_kernel(self.a, R8, (R0, self.layout.fs_base), 8, SPARE);
        self.assign(R8);
    }

    fn measure(&mut self) {
        let beyond = self.a.label();
        let a = &mut *self.a;
        a.get(R9, at(cell::LENGTH));
        a.jump_if(R9, When::AboveOrEqual, MAX_SCAN_BYTES as i32, beyond);
        a.address(R1, (R6, scratch::WORK));
        a.mov(R2, PAGE);
        a.mov(R3, R8);
        a.alu(Alu::Add, R3, R9);
        a.call(self.find_nul);
        a.jump_if(R0, When::LessSigned, 0, beyond);
        self.add_to(cell::LENGTH, R0);
        self.a.jump_if(R0, When::Below, PAGE, self.next);
        self.again();
        self.a.jump(self.next);
        self.a.bind(beyond);
        self.a.put(at(cell::LENGTH), -1);
    }

    fn digest(&mut self) {
        let (incomplete, complete) = (self.a.label(), self.a.label());
        self.a
            .jump_if(R9, When::Above, MAX_SCAN_BYTES as i32, incomplete);
        self.a.get(R1, at(cell::HASHED));
        self.a.jump_if(R1, When::AboveOrEqual, R9, complete);
        self.hash_some(incomplete);
        self.again();
        self.a.jump(self.next);
        self.a.bind(incomplete);
        self.a.constant(R9, DIGEST_INCOMPLETE);
        self.a.put(at(cell::HASH), 0);
        self.a.bind(complete);
        self.output(cell::CURSOR);
        self.a.put((R1, 8), R9);
        self.a.get(R2, at(cell::HASH));
        self.a.put((R1, 16), R2);
        self.a.put(at(cell::HASH), 0);
        self.a.put(at(cell::HASHED), 0);
        self.a.mov(R9, 16);
        self.close_chunk(ChunkKind::Digest);
    }

    /// `R1` bytes have been hashed so far.
    fn hash_some(&mut self, fault: Label) {
        let done = self.a.label();
        self.a.put(SPARE, R8);
        self.a.alu(Alu::Add, R8, R1);
        self.a.alu(Alu::Sub, R9, R1);
        self.a.unless(R9, When::BelowOrEqual, DIGEST_STEP, |a| {
            a.mov(R9, DIGEST_STEP)
        });
        self.a.address(R1, (R6, scratch::WORK));
        self.copy(DIGEST_STEP);
        let a = &mut *self.a;
        a.get(R8, SPARE);
        a.jump_if(R0, When::NotEqual, 0, fault);
        a.mov(R1, R6);
        a.alu(Alu::Add, R1, R9);
        a.put((R1, scratch::WORK), 0);
        a.get(R0, at(cell::HASH));
        a.constant(R2, DIGEST_MULTIPLIER);
        for offset in (0..DIGEST_STEP).step_by(8) {
            a.jump_if(R9, When::BelowOrEqual, offset, done);
            a.get(R1, (R6, scratch::WORK + offset));
            a.alu(Alu::Xor, R0, R1);
            a.alu(Alu::Mul, R0, R2);
            a.mov(R1, R0);
            a.alu(Alu::Lsh, R0, DIGEST_ROTATION as i32);
            a.alu(Alu::Rsh, R1, 64 - DIGEST_ROTATION as i32);
            a.alu(Alu::Or, R0, R1);
        }
        a.bind(done);
        a.put(at(cell::HASH), R0);
        self.add_to(cell::HASHED, R9);
    }
}

/// The cell whose index is in this field of the instruction. It is reached through `R1`.
fn named_cell(a: &mut Asm<'_>, field: i32) -> Place {
    a.load(Size::U8, R1, (R7, field));
    a.alu(Alu::And, R1, i32::from(cell::COUNT) - 1);
    a.alu(Alu::Lsh, R1, 3);
    a.alu(Alu::Add, R1, R6);
    (R1, scratch::CELLS)
}

/// Copies the string at `R3` to `R1`, up to its NUL or `R2` bytes. Returns the NUL's position, or `R2`, or -1.
///
/// The kernel's string reader doesn't fault pages in. So when it fails we touch the next page that the string may
/// reach, and let it try again.
fn find_nul(a: &mut Asm<'_>) {
    let (read, fault, full) = (a.label(), a.label(), a.label());
    a.mov(R6, R1);
    a.mov(R7, R2);
    a.mov(R8, R3);
    a.mov(R9, R3);
    a.jump_if(R7, When::Equal, 0, full);
    let pages = (MAX_CHUNK + 2 * PAGE - 2) / PAGE;
    for page in 0..=pages {
        a.mov(R1, R6);
        a.mov(R2, R7);
        a.mov(R3, R8);
        a.helper(Helper::ReadUserString);
        a.jump_if(R0, When::GreaterSigned, 0, read);
        if page < pages {
            a.address(R1, SPARE);
            a.mov(R2, 1);
            a.mov(R3, R9);
            a.helper(Helper::CopyFromUser);
            a.jump_if(R0, When::NotEqual, 0, fault);
            a.alu(Alu::Or, R9, PAGE - 1);
            a.alu(Alu::Add, R9, 1);
        }
    }
    a.bind(fault);
    a.finish(-1);
    a.bind(read);
    a.unless(R0, When::AboveOrEqual, R7, |a| {
        a.alu(Alu::Sub, R0, 1);
        a.finish(R0);
    });
    // It has put a NUL of its own in the last byte.
    a.mov(R1, R6);
    a.mov(R2, R7);
    a.mov(R3, R8);
    a.helper(Helper::CopyFromUser);
    a.jump_if(R0, When::NotEqual, 0, fault);
    a.alu(Alu::Add, R6, R7);
    a.load(Size::U8, R0, (R6, -1));
    a.jump_if(R0, When::NotEqual, 0, full);
    a.alu(Alu::Sub, R7, 1);
    a.bind(full);
    a.finish(R7);
}

//! The BPF function that runs one instruction of `bytecode`. `vars::plan::interpret` is the
//! reference for what it emits.
//!
//! All its state lies in a scratch area in a map, where the verifier tracks no values, so one pass
//! checks it for every plan. The price is a bounds check at each use. None of those can fail for
//! code that `bytecode` made.
//!
//! An instruction that has more to do, or that has just had a page faulted in, runs again.
//!
//! Throughout, `R6` points at the scratch area and `R7` at the instruction. `R8` and `R9` are the
//! values of its operands, which for a read are the address and the length.

use super::paging::fault_in;
use crate::arch::PAGE_BYTES;
use crate::attach::engine::bpf::BpfMap;
use crate::attach::engine::bpf::asm::{
    Alu, Asm, BpfLabel, BpfOperand, Helper, Pointer, Register, Register::*, Relation, Size,
};
use crate::attach::engine::bpf::read_kernel;
use crate::attach::engine::uprobe::bytecode::{ARITHMETIC, Bytecode, COMPARISONS, Opcode, field};
use crate::attach::engine::uprobe::channel::Channel;
use crate::attach::engine::uprobe::scratch::{self, cell};
use crate::vars::capture::{
    ChunkKind, DIGEST_INCOMPLETE, DIGEST_MULTIPLIER, DIGEST_ROTATION, Header, MAX_CHUNK_BYTES,
};
use crate::vars::plan::{Comparison, MAX_SCAN_BYTES};

const PAGE: i32 = PAGE_BYTES as i32;
const MAX_CHUNK: i32 = MAX_CHUNK_BYTES as i32;
/// The bytes that are hashed in one step. The code for it is unrolled, so this is kept small.
const DIGEST_STEP: i32 = 128;

const SPARE: Pointer = (Fp, -8);

/// Where a cell is, while `R6` points at the scratch area.
pub fn cell_at(cell: u8) -> Pointer {
    (R6, scratch::CELLS + 8 * i32::from(cell))
}

/// A body for `Asm::repeat`, whose context holds the address of the scratch area. `code` is the map
/// with the bytes of `bytecode`.
pub fn step_function<'a>(
    a: &mut Asm<'a>,
    channel: &'a Channel,
    bytecode: &'a Bytecode,
    code: &'a BpfMap,
) -> BpfLabel {
    a.function("step", move |a| {
        let mut writer = StepWriter {
            again: a.label(),
            next: a.label(),
            halt: a.label(),
            a,
            channel,
        };
        writer.fetch(code, bytecode.bytes().len());
        writer.dispatch(bytecode);
    })
}

struct StepWriter<'s, 'a> {
    a: &'s mut Asm<'a>,
    channel: &'a Channel,
    /// The ways out of a step: to this instruction again, to the next one, and out of the loop.
    again: BpfLabel,
    next: BpfLabel,
    halt: BpfLabel,
}

impl StepWriter<'_, '_> {
    fn fetch(&mut self, code: &BpfMap, code_bytes: usize) {
        let a = &mut *self.a;
        a.get(R6, (R2, 0));
        a.get(R1, cell_at(cell::NEXT));
        a.jump_if(
            R1,
            Relation::Above,
            code_bytes as i32 - field::END,
            self.halt,
        );
        a.sole_value(R7, code);
        a.alu(Alu::Add, R7, R1);
        a.alu(Alu::Add, R1, field::END);
        a.put(cell_at(cell::NEXT), R1);
        let operands = [(R8, field::A_CELL, field::A), (R9, field::B_CELL, field::B)];
        for (value, cell_field, constant_field) in operands {
            let cell = named_cell(a, cell_field);
            a.get(value, cell);
            a.get(R1, (R7, constant_field));
            a.alu(Alu::Add, value, R1);
        }
    }

    /// Only the opcodes that occur get code, since verifying it is most of the cost of attaching.
    fn dispatch(&mut self, bytecode: &Bytecode) {
        self.a.load(Size::U8, R0, (R7, field::OPCODE));
        for &opcode in bytecode.opcodes() {
            let other = self.a.label();
            self.a.jump_if(R0, Relation::NotEqual, opcode as i32, other);
            let last = self.write(opcode);
            self.a.jump(last);
            self.a.bind(other);
        }
        self.a.bind(self.again);
        self.add_to(cell::NEXT, -field::END);
        self.a.bind(self.next);
        self.a.ret(0);
        self.a.bind(self.halt);
        self.a.ret(1);
    }

    /// Writes the code for one opcode, and returns where that goes on.
    fn write(&mut self, opcode: Opcode) -> BpfLabel {
        match opcode {
            Opcode::Halt => {
                self.a.put(cell_at(cell::HALTED), 1);
                return self.halt;
            }
            Opcode::Value => self.value(),
            Opcode::Bytes => self.bytes(),
            Opcode::Set => self.assign(R8),
            Opcode::Load => self.load(),
            Opcode::Begin => self.begin(),
            Opcode::Finish => self.finish(),
            Opcode::String => self.string(),
            Opcode::JumpIf => self.jump_if(),
            Opcode::Compute => self.compute(),
            Opcode::Header => self.emit_extra(8),
            Opcode::ThreadPointer => self.thread_pointer(),
            Opcode::Measure => self.measure(),
            Opcode::Digest => self.digest(),
        }
        self.next
    }

    fn assign(&mut self, value: Register) {
        let cell = named_cell(self.a, field::TO);
        self.a.put(cell, value);
    }

    fn go_to_target(&mut self) {
        self.a.load(Size::U32, R1, (R7, field::TARGET));
        self.a.put(cell_at(cell::NEXT), R1);
    }

    fn add_to(&mut self, cell: u8, amount: impl Into<BpfOperand>) {
        self.a.get(R5, cell_at(cell));
        self.a.alu(Alu::Add, R5, amount);
        self.a.put(cell_at(cell), R5);
    }

    /// Points `R1` into the emitted bytes, at the offset in `cell`.
    fn point_at_output(&mut self, cell: u8) {
        let a = &mut *self.a;
        a.get(R1, cell_at(cell));
        a.jump_if(R1, Relation::Above, scratch::MAX_HITS_BYTES, self.halt);
        a.alu(Alu::Add, R1, R6);
        a.alu(Alu::Add, R1, scratch::HITS);
    }

    /// Emits the instruction's `extra` word, which stays in `R2`, at `R1`. The cursor moves on by
    /// `advance` bytes.
    fn emit_extra(&mut self, advance: i32) {
        self.point_at_output(cell::CURSOR);
        self.a.get(R2, (R7, field::EXTRA));
        self.a.put((R1, 0), R2);
        self.add_to(cell::CURSOR, advance);
    }

    /// Completes a chunk for the address in `R8`, whose `R9` bytes of data are in place.
    fn close_chunk(&mut self, kind: ChunkKind) {
        let opens_slot_bit = Header::new(ChunkKind::Value, 0, 0, true).0;
        let address_bits = Header::new(ChunkKind::Value, u64::MAX, 0, false).0;
        let length_unit = Header::new(ChunkKind::Value, 0, 1, false).0;
        self.point_at_output(cell::CURSOR);
        let a = &mut *self.a;
        a.jump_if(R9, Relation::Above, MAX_CHUNK, self.halt);
        a.get(R2, (R7, field::EXTRA));
        a.constant(R3, opens_slot_bit);
        a.alu(Alu::And, R2, R3);
        a.constant(R3, Header::new(kind, 0, 0, false).0);
        a.alu(Alu::Or, R2, R3);
        a.constant(R3, address_bits);
        a.alu(Alu::And, R3, R8);
        a.alu(Alu::Or, R2, R3);
        a.mov(R3, R9);
        a.alu(Alu::Lsh, R3, length_unit.trailing_zeros() as i32);
        a.alu(Alu::Or, R2, R3);
        a.put((R1, 0), R2);
        // Pads the data with zeros, and moves past the header and the whole words.
        a.alu(Alu::Add, R1, R9);
        a.put((R1, 8), 0);
        a.alu(Alu::Add, R9, 8 + 7);
        a.alu(Alu::And, R9, -8);
        self.add_to(cell::CURSOR, R9);
    }

    fn emit_unreadable(&mut self) {
        self.a.mov(R9, 0);
        self.close_chunk(ChunkKind::Unreadable);
    }

    /// Reads `R9` bytes, at most `max`, from the address in `R8` to that in `R1`. If they are
    /// unreadable, it leaves zeros and goes to `unreadable`.
    fn copy(&mut self, max: i32, unreadable: BpfLabel) {
        self.a.jump_if(R9, Relation::Above, max, self.halt);
        self.a.mov(R2, R9);
        self.a.mov(R3, R8);
        self.a.helper(Helper::ReadUser);
        self.retry_if_failed(unreadable);
    }

    /// As `copy`, but up to a NUL, as `find_nul` says.
    fn copy_string(&mut self, max: i32, unreadable: BpfLabel) {
        self.a.jump_if(R9, Relation::Above, max, self.halt);
        self.a.mov(R2, R9);
        self.a.mov(R3, R8);
        let find_nul = self.a.function("find_nul", find_nul);
        self.a.call(find_nul);
        self.retry_if_failed(unreadable);
    }

    /// After a read that has failed if `R0` is negative: runs the instruction again if the missing
    /// page may be faulted in.
    fn retry_if_failed(&mut self, unreadable: BpfLabel) {
        let channel = self.channel;
        let again = self.again;
        self.a.only_if(R0, Relation::LessSigned, 0, |a| {
            a.mov(R1, R8);
            a.mov(R2, R9);
            fault_in(a, channel);
            a.jump_if(R0, Relation::NotEqual, 0, again);
            a.jump(unreadable);
        });
    }

    fn value(&mut self) {
        self.emit_extra(16);
        self.a.put((R1, 8), R8);
    }

    fn bytes(&mut self) {
        let copied = self.a.label();
        let unreadable = self.a.label();
        self.a.load(Size::U32, R1, (R7, field::EXTRA));
        self.a.only_if(R9, Relation::Above, R1, |a| a.mov(R9, R1));
        self.a.jump_if(R9, Relation::Equal, 0, copied);
        self.point_at_output(cell::CURSOR);
        self.a.alu(Alu::Add, R1, 8);
        self.copy(MAX_CHUNK, unreadable);
        self.a.bind(copied);
        self.close_chunk(ChunkKind::Memory);
        self.a.jump(self.next);
        self.a.bind(unreadable);
        self.emit_unreadable();
    }

    fn load(&mut self) {
        let done = self.a.label();
        self.a.put((R6, scratch::WORK), 0);
        self.a.address(R1, (R6, scratch::WORK));
        self.copy(8, done);
        self.a.bind(done);
        self.a.get(R8, (R6, scratch::WORK));
        self.assign(R8);
    }

    fn begin(&mut self) {
        self.emit_extra(8);
        self.a.store(Size::U32, (R1, 4), R8);
        self.add_to(cell::HITS, 1);
        // The tag's low bit says that a capture follows.
        self.a.alu(Alu::And, R2, 1);
        self.a.jump_if(R2, Relation::Equal, 0, self.next);
        self.a.get(R1, cell_at(cell::CURSOR));
        self.a.put(cell_at(cell::CAPTURE_START), R1);
        self.a.get(R1, cell_at(cell::NEXT));
        self.a.put(cell_at(cell::RETURN), R1);
        self.add_to(cell::CURSOR, 8);
        self.go_to_target();
    }

    fn finish(&mut self) {
        self.point_at_output(cell::CAPTURE_START);
        let a = &mut *self.a;
        a.get(R2, cell_at(cell::CURSOR));
        a.get(R3, cell_at(cell::CAPTURE_START));
        a.alu(Alu::Sub, R2, R3);
        a.alu(Alu::Sub, R2, 8);
        a.put((R1, 0), R2);
        a.get(R1, cell_at(cell::RETURN));
        a.put(cell_at(cell::NEXT), R1);
    }

    /// The instruction's target lies beyond the two that make a long string's digest.
    fn string(&mut self) {
        let unreadable = self.a.label();
        let has_no_nul = self.a.label();
        self.point_at_output(cell::CURSOR);
        self.a.alu(Alu::Add, R1, 8);
        self.copy_string(MAX_CHUNK, unreadable);
        self.a.put(cell_at(cell::LENGTH), 0);
        self.a.jump_if(R0, Relation::AboveOrEqual, R9, has_no_nul);
        self.a.address(R9, (R0, 1));
        self.go_to_target();
        self.a.bind(has_no_nul);
        self.close_chunk(ChunkKind::Memory);
        self.a.jump(self.next);
        self.a.bind(unreadable);
        self.go_to_target();
        self.emit_unreadable();
    }

    fn jump_if(&mut self) {
        let taken = self.a.label();
        self.a.get(R1, (R7, field::EXTRA));
        for (index, comparison) in (0..).zip(COMPARISONS) {
            let when = match comparison {
                Comparison::Equal => Relation::Equal,
                Comparison::NotEqual => Relation::NotEqual,
                Comparison::Below => Relation::Below,
                Comparison::AboveOrEqual => Relation::AboveOrEqual,
                Comparison::LessSigned => Relation::LessSigned,
                Comparison::GreaterOrEqualSigned => Relation::GreaterOrEqualSigned,
            };
            self.a.only_if(R1, Relation::Equal, index, |a| {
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
        for (index, arithmetic) in (0..).zip(ARITHMETIC) {
            let op = Alu::from(arithmetic);
            self.a
                .only_if(R1, Relation::Equal, index, |a| a.alu(op, R8, R9));
        }
        self.assign(R8);
    }

    fn thread_pointer(&mut self) {
        let offset = self.channel.layout.task_thread_pointer;
        self.a.helper(Helper::CurrentTask);
        read_kernel(self.a, R8, (R0, offset), 8, SPARE);
        self.assign(R8);
    }

    /// Measures one more page's worth of the string.
    fn measure(&mut self) {
        let incomplete = self.a.label();
        let a = &mut *self.a;
        a.get(R1, cell_at(cell::LENGTH));
        a.jump_if(
            R1,
            Relation::AboveOrEqual,
            MAX_SCAN_BYTES as i32,
            incomplete,
        );
        a.alu(Alu::Add, R8, R1);
        a.mov(R9, PAGE);
        a.address(R1, (R6, scratch::WORK));
        self.copy_string(PAGE, incomplete);
        self.add_to(cell::LENGTH, R0);
        self.a.jump_if(R0, Relation::Below, PAGE, self.next);
        self.a.jump(self.again);
        self.a.bind(incomplete);
        self.a.put(cell_at(cell::LENGTH), -1);
    }

    fn digest(&mut self) {
        let incomplete = self.a.label();
        let complete = self.a.label();
        self.a.put(SPARE, R8);
        self.a
            .jump_if(R9, Relation::Above, MAX_SCAN_BYTES as i32, incomplete);
        self.a.get(R1, cell_at(cell::HASHED));
        self.a.jump_if(R1, Relation::AboveOrEqual, R9, complete);
        self.hash_some(incomplete);
        self.a.jump(self.again);

        self.a.bind(incomplete);
        self.a.get(R8, SPARE);
        self.a.constant(R9, DIGEST_INCOMPLETE);
        self.a.put(cell_at(cell::HASH), 0);

        self.a.bind(complete);
        self.point_at_output(cell::CURSOR);
        self.a.put((R1, 8), R9);
        self.a.get(R2, cell_at(cell::HASH));
        self.a.put((R1, 16), R2);
        self.a.put(cell_at(cell::HASH), 0);
        self.a.put(cell_at(cell::HASHED), 0);
        self.a.mov(R9, 16);
        self.close_chunk(ChunkKind::Digest);
    }

    /// Hashes up to `DIGEST_STEP` bytes after the `R1` that have been hashed so far.
    fn hash_some(&mut self, unreadable: BpfLabel) {
        let done = self.a.label();
        self.a.alu(Alu::Add, R8, R1);
        self.a.alu(Alu::Sub, R9, R1);
        self.a
            .only_if(R9, Relation::Above, DIGEST_STEP, |a| a.mov(R9, DIGEST_STEP));
        self.a.address(R1, (R6, scratch::WORK));
        self.copy(DIGEST_STEP, unreadable);
        let a = &mut *self.a;
        // The last word is padded with zeros.
        a.mov(R1, R6);
        a.alu(Alu::Add, R1, R9);
        a.put((R1, scratch::WORK), 0);
        a.get(R0, cell_at(cell::HASH));
        a.constant(R2, DIGEST_MULTIPLIER);
        for offset in (0..DIGEST_STEP).step_by(8) {
            a.jump_if(R9, Relation::BelowOrEqual, offset, done);
            a.get(R1, (R6, scratch::WORK + offset));
            a.alu(Alu::Xor, R0, R1);
            a.alu(Alu::Mul, R0, R2);
            a.mov(R1, R0);
            a.alu(Alu::Lsh, R0, DIGEST_ROTATION as i32);
            a.alu(Alu::Rsh, R1, 64 - DIGEST_ROTATION as i32);
            a.alu(Alu::Or, R0, R1);
        }
        a.bind(done);
        a.put(cell_at(cell::HASH), R0);
        self.add_to(cell::HASHED, R9);
    }
}

/// The cell whose index is in this field of the instruction. It is reached through `R1`.
fn named_cell(a: &mut Asm<'_>, field: i32) -> Pointer {
    a.load(Size::U8, R1, (R7, field));
    a.alu(Alu::And, R1, i32::from(cell::COUNT) - 1);
    a.alu(Alu::Lsh, R1, 3);
    a.alu(Alu::Add, R1, R6);
    (R1, scratch::CELLS)
}

/// Copies the string at `R3` to `R1`, up to its NUL or `R2` bytes. Returns the NUL's position, or
/// `R2` if there is none, or -1 if a page is missing.
fn find_nul(a: &mut Asm<'_>) {
    a.mov(R6, R1);
    a.mov(R7, R2);
    a.mov(R8, R3);
    a.return_if(R7, Relation::Equal, 0, 0);
    a.helper(Helper::ReadUserString);
    a.return_if(R0, Relation::LessOrEqualSigned, 0, -1);
    a.only_if(R0, Relation::Below, R7, |a| {
        a.alu(Alu::Sub, R0, 1);
        a.ret(R0);
    });
    // The helper has put a NUL of its own in the last byte, so the real one must be read.
    a.mov(R1, R6);
    a.mov(R2, R7);
    a.mov(R3, R8);
    a.helper(Helper::ReadUser);
    a.return_if(R0, Relation::NotEqual, 0, -1);
    a.alu(Alu::Add, R6, R7);
    a.load(Size::U8, R0, (R6, -1));
    a.only_if(R0, Relation::Equal, 0, |a| a.alu(Alu::Sub, R7, 1));
    a.ret(R7);
}

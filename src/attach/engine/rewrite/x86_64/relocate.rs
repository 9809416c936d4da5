//! Runs one instruction at another address, with the effect that it has at its own.

use super::asm::{Assembler, CodeLabel, Emitted, distance};
use super::landmark::{CodeMap, Meaning, Undo};
use crate::attach::engine::rewrite::function::ProgramPoint;
use crate::attach::engine::rewrite::refusal::Unmovable;
use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, OpKind, Register};

/// The most that a slot takes: a pushed return address, the longest instruction, and a jump.
pub const SLOT_BYTES: u64 = 48;

const NEAR_JUMP_BYTES: u8 = 5;
/// The opcodes of two instructions that end in a 32-bit displacement.
const XBEGIN: [u8; 2] = [0xc7, 0xf8];
const PUSH_FROM_RIP: [u8; 2] = [0xff, 0x35];

/// The code, for the address `at`, that a thread runs after a trap at `pc`: the displaced
/// instruction, which starts `bytes`, and a jump back.
pub fn slot(bytes: &[u8], pc: u64, at: u64) -> Emitted<(Vec<u8>, CodeMap)> {
    let instruction = decode(bytes, pc);
    let mut asm = Assembler::at(at)?;
    relocate(&mut asm, &instruction, bytes, Assembler::label_at)?;
    let next = asm.label_at(instruction.next_ip());
    go_on_at(&mut asm, instruction.next_ip(), next);
    debug_assert!(asm.here() - at <= SLOT_BYTES);
    asm.finish()
}

/// The instruction that starts `bytes`, as it is at the address `pc`.
pub fn decode(bytes: &[u8], pc: u64) -> Instruction {
    Decoder::with_ip(64, bytes, pc, DecoderOptions::NONE).decode()
}

pub fn is_call(instruction: &Instruction) -> bool {
    instruction.is_call_near() || instruction.is_call_near_indirect()
}

/// The meaning of code that does the work of the instruction at `pc`.
pub fn doing_work_of(pc: u64, undo: Undo) -> Meaning {
    Meaning::Program(ProgramPoint::after_site(pc), undo)
}

/// Jumps to a label that stands for the original address `pc`.
pub fn go_on_at(asm: &mut Assembler, pc: u64, label: CodeLabel) {
    asm.mark(Meaning::Program(
        ProgramPoint::before_site(pc),
        Undo::NOTHING,
    ));
    asm.jump(label);
}

/// Emits the instruction, whose encoding starts `bytes`. `label_for` says where a direct jump to an
/// original address goes.
pub fn relocate(
    asm: &mut Assembler,
    instruction: &Instruction,
    bytes: &[u8],
    label_for: impl FnOnce(&mut Assembler, u64) -> CodeLabel,
) -> Emitted {
    let is_far = instruction.is_call_far_indirect() || instruction.is_jmp_far_indirect();
    if instruction.is_invalid() || is_far {
        return Err(Unmovable::Instruction);
    }
    let bytes = &bytes[..instruction.len()];
    asm.mark(doing_work_of(instruction.ip(), Undo::NOTHING));
    if is_call(instruction) {
        return call(asm, instruction);
    }
    if instruction.op0_kind() != OpKind::NearBranch64 {
        return same_bytes(asm, instruction, bytes);
    }
    let target = label_for(asm, instruction.near_branch_target());
    match instruction.flow_control() {
        FlowControl::UnconditionalBranch => asm.jump(target),
        FlowControl::ConditionalBranch if instruction.is_jcc_short_or_near() => {
            asm.jump_if(instruction.condition_code(), target);
        }
        FlowControl::ConditionalBranch => short_only_branch(asm, instruction, bytes, target),
        _ if instruction.code() == Code::Xbegin_rel32 => asm.relative(&XBEGIN, target),
        _ => return Err(Unmovable::Instruction),
    }
    Ok(())
}

/// `loop` and `jrcxz` reach only 127 bytes. So they branch over a jump that carries on, to another
/// that goes to the target.
fn short_only_branch(
    asm: &mut Assembler,
    instruction: &Instruction,
    bytes: &[u8],
    target: CodeLabel,
) {
    let not_taken = asm.label();
    asm.raw(&bytes[..bytes.len() - 1]);
    asm.raw(&[NEAR_JUMP_BYTES]);
    go_on_at(asm, instruction.next_ip(), not_taken);
    go_on_at(asm, instruction.near_branch_target(), target);
    asm.bind(not_taken);
}

/// Keeps the encoding, whose prefixes may matter, and corrects only an operand that is relative to
/// the pc.
fn same_bytes(asm: &mut Assembler, instruction: &Instruction, bytes: &[u8]) -> Emitted {
    if !instruction.is_ip_rel_memory_operand() {
        asm.raw(bytes);
        return Ok(());
    }
    let mut decoder = Decoder::new(64, bytes, DecoderOptions::NONE);
    let decoded = decoder.decode();
    let at = decoder.get_constant_offsets(&decoded).displacement_offset();
    let end = asm.here() + bytes.len() as u64;
    let displacement = distance(end, instruction.ip_rel_memory_address())?.to_le_bytes();
    asm.raw(&bytes[..at]);
    asm.raw(&displacement);
    asm.raw(&bytes[at + displacement.len()..]);
    Ok(())
}

/// Pushes the original return address, which is stored behind the code, and jumps.
fn call(asm: &mut Assembler, instruction: &Instruction) -> Emitted {
    let return_address = asm.label();
    asm.relative(&PUSH_FROM_RIP, return_address);
    let undo = Undo {
        pushed: true,
        ..Undo::NOTHING
    };
    asm.mark(doing_work_of(instruction.ip(), undo));
    if instruction.is_call_near() {
        let callee = asm.label_at(instruction.near_branch_target());
        asm.jump(callee);
    } else {
        let mut jump = *instruction;
        jump.set_code(Code::Jmp_rm64);
        if jump.memory_base() == Register::RSP {
            // The push has overwritten an operand that lay just below the stack pointer.
            if (jump.memory_displacement64() as i64) < 0 {
                return Err(Unmovable::Instruction);
            }
            // Any other is now one word further from it. A size of 1 lets the encoder choose.
            jump.set_memory_displacement64(jump.memory_displacement64() + 8);
            jump.set_memory_displ_size(1);
        }
        asm.instruction(&jump)?;
    }
    asm.bind(return_address);
    asm.raw(&instruction.next_ip().to_le_bytes());
    Ok(())
}

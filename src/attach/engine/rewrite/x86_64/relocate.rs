//! Runs one instruction at another address, with the effect that it has at its own.

use super::asm::{Asm, Emitted, Label, Unmovable, distance};
use super::landmark::{Code, Meaning, Position, Undo};
use iced_x86::{
    Code as Opcode, Decoder, DecoderOptions, FlowControl, Instruction, OpKind, Register,
};

/// The most that a slot takes: a pushed return address, the longest instruction, and a jump.
pub const SLOT_BYTES: u64 = 48;

/// The code that a thread runs after a trap: the displaced instruction at the start of `bytes`, and a jump back.
pub fn slot(bytes: &[u8], pc: u64, at: u64) -> Emitted<(Vec<u8>, Code)> {
    let instruction = decode(bytes, pc);
    let mut asm = Asm::at(at)?;
    relocate(&mut asm, &instruction, bytes, Asm::label_at)?;
    leave_for(&mut asm, instruction.next_ip());
    asm.finish()
}

pub fn decode(bytes: &[u8], pc: u64) -> Instruction {
    Decoder::with_ip(64, bytes, pc, DecoderOptions::NONE).decode()
}

/// The meaning of code that does the work of the instruction at `pc`.
pub fn running(pc: u64, undo: Undo) -> Meaning {
    Meaning::Program(Position { pc, fired: true }, undo)
}

/// Jumps to original code.
pub fn leave_for(asm: &mut Asm, pc: u64) {
    let label = asm.label_at(pc);
    go_on_at(asm, pc, label);
}

/// Jumps to a label that stands for the original address `pc`.
pub fn go_on_at(asm: &mut Asm, pc: u64, label: Label) {
    asm.mark(Meaning::Program(
        Position { pc, fired: false },
        Undo::default(),
    ));
    asm.jump(label);
}

/// Emits the instruction, whose encoding starts `bytes`. `label_for` says where a direct jump to an address goes.
pub fn relocate(
    asm: &mut Asm,
    instruction: &Instruction,
    bytes: &[u8],
    label_for: impl FnOnce(&mut Asm, u64) -> Label,
) -> Emitted {
    let bytes = bytes
        .get(..instruction.len())
        .filter(|_| !instruction.is_invalid())
        .ok_or(Unmovable::Instruction)?;
    asm.mark(running(instruction.ip(), Undo::default()));
    if instruction.is_call_near() || instruction.is_call_near_indirect() {
        return call(asm, instruction);
    }
    if instruction.is_call_far_indirect() || instruction.is_jmp_far_indirect() {
        return Err(Unmovable::Instruction);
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
        // `loop` and `jrcxz` reach only 127 bytes: they hop over the jump that carries on, to one that goes there.
        FlowControl::ConditionalBranch => {
            let not_taken = asm.label();
            asm.raw(&bytes[..bytes.len() - 1]);
            asm.raw(&[5]);
            go_on_at(asm, instruction.next_ip(), not_taken);
            go_on_at(asm, instruction.near_branch_target(), target);
            asm.bind(not_taken);
        }
        _ if instruction.code() == Opcode::Xbegin_rel32 => asm.relative(&[0xc7, 0xf8], target),
        _ => return Err(Unmovable::Instruction),
    }
    Ok(())
}

/// Keeps the encoding, whose prefixes may matter, and corrects only an operand that is relative to the pc.
fn same_bytes(asm: &mut Asm, instruction: &Instruction, bytes: &[u8]) -> Emitted {
    if !instruction.is_ip_rel_memory_operand() {
        asm.raw(bytes);
        return Ok(());
    }
    let mut decoder = Decoder::new(64, bytes, DecoderOptions::NONE);
    let decoded = decoder.decode();
    let at = decoder.get_constant_offsets(&decoded).displacement_offset();
    let displacement = distance(
        asm.here() + bytes.len() as u64,
        instruction.ip_rel_memory_address(),
    )?;
    for part in [&bytes[..at], &displacement.to_le_bytes(), &bytes[at + 4..]] {
        asm.raw(part);
    }
    Ok(())
}

/// Pushes the original return address, and jumps.
fn call(asm: &mut Asm, instruction: &Instruction) -> Emitted {
    const PUSH_FROM_RIP: [u8; 2] = [0xff, 0x35];
    let return_address = asm.label();
    asm.relative(&PUSH_FROM_RIP, return_address);
    asm.mark(running(
        instruction.ip(),
        Undo {
            pushed: true,
            ..Undo::default()
        },
    ));
    if instruction.is_call_near() {
        let callee = asm.label_at(instruction.near_branch_target());
        asm.jump(callee);
    } else {
        let mut jump = *instruction;
        jump.set_code(Opcode::Jmp_rm64);
        if jump.memory_base() == Register::RSP {
            // The push has overwritten an operand that lay just below the stack pointer.
            let displacement = u64::try_from(jump.memory_displacement64() as i64)
                .map_err(|_| Unmovable::Instruction)?;
            jump.set_memory_displacement64(displacement + 8);
            jump.set_memory_displ_size(1);
        }
        asm.instruction(&jump)?;
    }
    asm.bind(return_address);
    asm.raw(&instruction.next_ip().to_le_bytes());
    Ok(())
}

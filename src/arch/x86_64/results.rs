//! What machine code shows about a function's result, where the calling convention cannot be trusted.
//!
//! Each answer errs towards "there is no sign of a result".

use super::regs::Reg;
use crate::arch::flow::instruction::Image;
use crate::base::LinkAddr;
use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    OpKind, Register,
};
use std::ops::Range;

/// The most instructions that are looked at after one call. A result is in a register that the next
/// call destroys, so compilers use or move it at once.
const MAX_INSTRUCTIONS_AFTER_CALL: usize = 48;

/// What a caller does with a register after a call. Later variants tell more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ResultUse {
    /// It is overwritten, or no use of it was found.
    Unseen,
    /// The caller returns with the register as it is.
    PassedOn,
    Read,
}

#[derive(Default)]
struct Access {
    reads: bool,
    writes: bool,
}

fn decoder(image: &dyn Image, addr: LinkAddr) -> Decoder<'_> {
    Decoder::with_ip(64, image.bytes_from(addr), addr.0, DecoderOptions::NONE)
}

fn instructions<'i>(
    image: &'i dyn Image,
    range: &Range<LinkAddr>,
) -> impl Iterator<Item = Instruction> + use<'i> {
    let end = range.end.0;
    decoder(image, range.start)
        .into_iter()
        .take_while(move |instruction| instruction.ip() < end)
}

/// iced's name for the whole of a register that can hold a result.
fn whole_register(reg: Reg) -> Register {
    match (reg, reg.vector_index()) {
        (_, Some(index)) => Register::ZMM0 + u32::from(index),
        (Reg::RAX, _) => Register::RAX,
        (Reg::RDX, _) => Register::RDX,
        _ => Register::None,
    }
}

fn access(
    factory: &mut InstructionInfoFactory,
    instruction: &Instruction,
    whole: Register,
) -> Access {
    let mut access = Access::default();
    for used in factory.info(instruction).used_registers() {
        if used.register().full_register() != whole {
            continue;
        }
        match used.access() {
            OpAccess::Read | OpAccess::CondRead => access.reads = true,
            OpAccess::Write | OpAccess::CondWrite => access.writes = true,
            OpAccess::ReadWrite | OpAccess::ReadCondWrite => {
                access.reads = true;
                access.writes = true;
            }
            _ => {}
        }
    }
    if ignores_what_it_reads(instruction, whole) {
        access.reads = false;
    }
    access
}

/// The idioms in which compilers name a register whose value does not matter.
fn ignores_what_it_reads(instruction: &Instruction, whole: Register) -> bool {
    let has_constant = |value: i32| {
        instruction
            .try_immediate(1)
            .is_ok_and(|found| found as i32 == value)
    };
    match instruction.mnemonic() {
        // `push %rax` aligns the stack, and `sbb %eax, %eax` spreads the carry.
        Mnemonic::Nop | Mnemonic::Push | Mnemonic::Sbb => true,
        Mnemonic::Or => has_constant(-1),
        Mnemonic::And => has_constant(0),
        // These fill a part of a vector register, or all of it with ones.
        Mnemonic::Pcmpeqd | Mnemonic::Vpcmpeqd | Mnemonic::Movlps | Mnemonic::Movhlps => true,
        Mnemonic::Cvtsi2ss | Mnemonic::Cvtsi2sd | Mnemonic::Vcvtsi2ss | Mnemonic::Vcvtsi2sd => {
            whole.is_vector_register()
        }
        Mnemonic::Cvtss2sd | Mnemonic::Cvtsd2ss | Mnemonic::Sqrtsd | Mnemonic::Sqrtss => {
            instruction.op1_kind() != OpKind::Register
                || instruction.op0_register() != instruction.op1_register()
        }
        _ => false,
    }
}

/// Follows the code from `return_address` along all its branches, to see what becomes of `reg`.
pub fn use_after_call(image: &dyn Image, return_address: LinkAddr, reg: Reg) -> ResultUse {
    let whole = whole_register(reg);
    let mut factory = InstructionInfoFactory::new();
    let mut found = ResultUse::Unseen;
    let mut pending = std::collections::VecDeque::from([return_address.0]);
    for _ in 0..MAX_INSTRUCTIONS_AFTER_CALL {
        let Some(addr) = pending.pop_front() else {
            break;
        };
        let instruction = decoder(image, LinkAddr(addr)).decode();
        let access = access(&mut factory, &instruction, whole);
        if access.reads {
            return ResultUse::Read;
        }
        if access.writes {
            continue;
        }
        match instruction.flow_control() {
            FlowControl::Next => pending.push_back(instruction.next_ip()),
            FlowControl::UnconditionalBranch => pending.push_back(instruction.near_branch_target()),
            FlowControl::ConditionalBranch => {
                pending.extend([instruction.next_ip(), instruction.near_branch_target()]);
            }
            FlowControl::Return => found = ResultUse::PassedOn,
            _ => {}
        }
    }
    found
}

/// Whether an instruction in `range` changes `reg`. Calls do not count.
pub fn writes_register(image: &dyn Image, range: &Range<LinkAddr>, reg: Reg) -> bool {
    let whole = whole_register(reg);
    let mut factory = InstructionInfoFactory::new();
    instructions(image, range).any(|instruction| access(&mut factory, &instruction, whole).writes)
}

/// A register or a stack slot that can hold a copy of an address.
#[derive(Clone, Copy, PartialEq)]
enum Holder {
    Register(Register),
    Stack { base: Register, offset: u64 },
}

fn holder(instruction: &Instruction, operand: u32) -> Option<Holder> {
    let base = instruction.memory_base();
    match instruction.op_kind(operand) {
        OpKind::Register => Some(Holder::Register(instruction.op_register(operand))),
        OpKind::Memory
            if [Register::RSP, Register::RBP].contains(&base)
                && instruction.memory_index() == Register::None =>
        {
            Some(Holder::Stack {
                base,
                offset: instruction.memory_displacement64(),
            })
        }
        _ => None,
    }
}

/// Whether the function returns the address that it was given for a result in memory. `range` runs
/// from its entry to one of its returns.
///
/// The copies of that address are followed in the order of the code, not of its branches. That is
/// enough, because a compiler that does not keep the convention has no reason to copy it to `rax`.
pub fn returns_result_address(image: &dyn Image, range: &Range<LinkAddr>) -> bool {
    const SURVIVE_A_CALL: [Register; 6] = [
        Register::RBX,
        Register::RBP,
        Register::R12,
        Register::R13,
        Register::R14,
        Register::R15,
    ];
    let mut factory = InstructionInfoFactory::new();
    let mut holders = vec![Holder::Register(Register::RDI)];
    for instruction in instructions(image, range) {
        let is_copy = instruction.mnemonic() == Mnemonic::Mov
            && holder(&instruction, 1).is_some_and(|source| holders.contains(&source));
        if is_copy {
            holders.extend(holder(&instruction, 0));
            continue;
        }
        // An epilogue that comes earlier in the code is not on the way to this return.
        if instruction.mnemonic() == Mnemonic::Pop {
            continue;
        }
        let is_call = matches!(
            instruction.flow_control(),
            FlowControl::Call | FlowControl::IndirectCall
        );
        holders.retain(|&known| match known {
            Holder::Register(register) if is_call => SURVIVE_A_CALL.contains(&register),
            Holder::Register(register) => !access(&mut factory, &instruction, register).writes,
            Holder::Stack { .. } => {
                instruction.mnemonic() != Mnemonic::Mov || holder(&instruction, 0) != Some(known)
            }
        });
    }
    holders.contains(&Holder::Register(Register::RAX))
}

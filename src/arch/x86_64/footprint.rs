//! What single instructions change, and where control can enter a function's straight code.
//!
//! The uprobe engine asks this to tell whether a probe may move past an instruction.

use super::regs::Reg;
use crate::arch::flow::instruction::{Image, bytes_in};
use crate::base::LinkAddr;
use iced_x86::{
    Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, Mnemonic, OpAccess, Register,
    UsedMemory,
};
use rustc_hash::FxHashSet;
use std::ops::Range;

/// What an instruction does, for one that always goes on to the next unless it faults.
pub struct Footprint {
    /// The address of the next instruction.
    pub end: LinkAddr,
    /// A bit for each general register that it may write, by DWARF number.
    pub written_registers: u64,
    pub accesses: Vec<MemoryAccess>,
    /// It can fault without any access to memory, as a division does.
    pub may_fault: bool,
}

pub struct MemoryAccess {
    pub base: AccessBase,
    pub writes: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AccessBase {
    /// The address is a constant, as that of a global variable is.
    Fixed,
    /// The address is a register plus a constant.
    Register(Reg),
    Computed,
}

/// Finds footprints. It keeps the decoder's buffers from one instruction to the next.
pub struct FootprintFinder(InstructionInfoFactory);

impl Default for FootprintFinder {
    fn default() -> FootprintFinder {
        FootprintFinder(InstructionInfoFactory::new())
    }
}

impl FootprintFinder {
    /// `None` for a branch, a privileged or unknown instruction, or one that changes the thread
    /// pointer.
    pub fn at(&mut self, image: &dyn Image, addr: LinkAddr) -> Option<Footprint> {
        let code = image.bytes_from(addr);
        let instruction = Decoder::with_ip(64, code, addr.0, DecoderOptions::NONE).decode();
        if instruction.flow_control() != FlowControl::Next
            || instruction.is_privileged()
            || instruction.mnemonic() == Mnemonic::Wrfsbase
        {
            return None;
        }
        let info = self.0.info(&instruction);
        let mut written_registers = 0;
        for used in info.used_registers() {
            if is_write(used.access())
                && let Some(reg) = general_register(used.register())
            {
                written_registers |= 1 << reg.0;
            }
        }
        Some(Footprint {
            end: LinkAddr(instruction.next_ip()),
            written_registers,
            accesses: info.used_memory().iter().map(access).collect(),
            may_fault: matches!(instruction.mnemonic(), Mnemonic::Div | Mnemonic::Idiv),
        })
    }
}

fn access(memory: &UsedMemory) -> MemoryAccess {
    let base = match (memory.base(), memory.index()) {
        (Register::None, Register::None) => AccessBase::Fixed,
        (base, Register::None) => {
            general_register(base).map_or(AccessBase::Computed, AccessBase::Register)
        }
        _ => AccessBase::Computed,
    };
    MemoryAccess {
        base,
        writes: is_write(memory.access()),
    }
}

fn is_write(access: OpAccess) -> bool {
    !matches!(
        access,
        OpAccess::None | OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess
    )
}

fn general_register(register: Register) -> Option<Reg> {
    use Register::*;
    let by_dwarf_number = [
        RAX, RDX, RCX, RBX, RSI, RDI, RBP, RSP, R8, R9, R10, R11, R12, R13, R14, R15,
    ];
    let full = register.full_register();
    let number = by_dwarf_number.iter().position(|&known| known == full)?;
    Some(Reg(number as u16))
}

/// What one pass over a function's instructions finds.
#[derive(Default)]
pub struct InstructionSurvey {
    /// Where each instruction starts, in the order of the ranges.
    pub starts: Vec<LinkAddr>,
    /// The targets of its direct jumps and calls.
    pub targets: FxHashSet<LinkAddr>,
    /// It has an indirect jump, or bytes that are no instruction, so `targets` may be incomplete.
    pub has_unknown_targets: bool,
    /// Compilers keep data below the stack pointer only in functions that make no call.
    pub makes_calls: bool,
}

impl InstructionSurvey {
    pub fn of(image: &dyn Image, ranges: &[Range<LinkAddr>]) -> InstructionSurvey {
        let mut survey = InstructionSurvey::default();
        let decoder = |range: &Range<LinkAddr>| {
            Decoder::with_ip(
                64,
                bytes_in(image, range),
                range.start.0,
                DecoderOptions::NONE,
            )
        };
        for instruction in ranges.iter().flat_map(decoder) {
            survey.starts.push(LinkAddr(instruction.ip()));
            survey
                .targets
                .insert(LinkAddr(instruction.near_branch_target()));
            survey.makes_calls |= instruction.mnemonic() == Mnemonic::Call;
            survey.has_unknown_targets |= instruction.is_invalid()
                || instruction.flow_control() == FlowControl::IndirectBranch;
        }
        survey
    }
}

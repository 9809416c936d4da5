//! Finds the data at fixed addresses that a function uses.
//!
//! Compilers often load such an address into a register, and use it some lines later. So one pass in the
//! order of the addresses follows what each register holds. It ignores branches, and may therefore add or
//! miss a use. Its result only decides which variables are recorded, never what their values are.

use super::decode::Sweep;
use crate::arch::flow::instruction::{DataUse, Image};
use crate::base::LinkAddr;
use iced_x86::{
    FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};
use std::ops::Range;

/// A callee may change these.
const SCRATCH_REGISTERS: [Register; 9] = [
    Register::RAX,
    Register::RCX,
    Register::RDX,
    Register::RSI,
    Register::RDI,
    Register::R8,
    Register::R9,
    Register::R10,
    Register::R11,
];

/// The uses in the function that consists of `parts`. Only in a module that `is_fixed` at its addresses
/// can an instruction hold an address as a plain number.
pub fn data_uses(image: &dyn Image, parts: &[Range<LinkAddr>], is_fixed: bool) -> Vec<DataUse> {
    let mut scan = UseScan {
        uses: Vec::new(),
        held: [None; 16],
        is_fixed,
    };
    let mut factory = InstructionInfoFactory::new();
    for instruction in parts.iter().flat_map(|part| Sweep::new(image, part)) {
        let loaded = scan.take(&instruction);
        // What follows a return is reached by a branch, with the registers from before the epilogue.
        if instruction.mnemonic() == Mnemonic::Pop {
            continue;
        }
        for used in factory.info(&instruction).used_registers() {
            if !matches!(used.access(), OpAccess::Read | OpAccess::CondRead) {
                scan.set(used.register(), None);
            }
        }
        if matches!(
            instruction.flow_control(),
            FlowControl::Call | FlowControl::IndirectCall
        ) {
            for register in SCRATCH_REGISTERS {
                scan.set(register, None);
            }
        }
        if loaded.is_some() {
            scan.set(instruction.op0_register(), loaded);
        }
    }
    scan.uses.into_iter().flatten().collect()
}

/// What a register holds.
#[derive(Clone, Copy)]
struct HeldAddress {
    address: DataUse,
    /// The index of `address` among the uses.
    index: usize,
}

struct UseScan {
    /// Taking an address is no use of its own once the register has been used to reach the data.
    uses: Vec<Option<DataUse>>,
    /// By general register.
    held: [Option<HeldAddress>; 16],
    is_fixed: bool,
}

impl UseScan {
    fn get(&self, register: Register) -> Option<HeldAddress> {
        register
            .is_gpr()
            .then(|| self.held[register.full_register().number()])?
    }

    fn set(&mut self, register: Register, address: Option<HeldAddress>) {
        if register.is_gpr() {
            self.held[register.full_register().number()] = address;
        }
    }

    fn hold(&mut self, mut address: DataUse) -> Option<HeldAddress> {
        address.is_address_only = true;
        let index = self.uses.len();
        self.uses.push(Some(address));
        Some(HeldAddress { address, index })
    }

    /// Notes the instruction's use, and returns the address that it puts in its first operand.
    fn take(&mut self, instruction: &Instruction) -> Option<HeldAddress> {
        let at = |addr| DataUse {
            by: LinkAddr(instruction.ip()),
            addr: LinkAddr(addr),
            is_indirect: false,
            offset: 0,
            is_address_only: false,
        };
        let sets_register =
            instruction.op_count() == 2 && instruction.op0_kind() == OpKind::Register;
        let is_move = sets_register && instruction.mnemonic() == Mnemonic::Mov;
        if !instruction.op_kinds().any(|kind| kind == OpKind::Memory) {
            return match instruction.op1_kind() {
                OpKind::Register if is_move => self.get(instruction.op1_register()),
                OpKind::Immediate32 | OpKind::Immediate32to64 if is_move && self.is_fixed => {
                    self.hold(at(instruction.immediate(1)))
                }
                // The address of an item or of a member.
                OpKind::Register if sets_register && instruction.mnemonic() == Mnemonic::Add => {
                    self.get(instruction.op1_register())
                        .or(self.get(instruction.op0_register()))
                }
                _ => None,
            };
        }
        if instruction.mnemonic() == Mnemonic::Nop || instruction.has_segment_prefix() {
            return None;
        }
        let displacement = instruction.memory_displacement64();
        let held = self
            .get(instruction.memory_base())
            .or(self.get(instruction.memory_index()));
        let data = match held {
            _ if instruction.is_ip_rel_memory_operand() => at(displacement),
            Some(HeldAddress { address, index }) => {
                self.uses[index] = None;
                DataUse {
                    is_indirect: address.is_indirect,
                    offset: address.offset.wrapping_add(displacement),
                    ..at(address.addr.0)
                }
            }
            None if self.is_fixed => at(displacement),
            None => return None,
        };
        if instruction.mnemonic() == Mnemonic::Lea {
            return self.hold(data);
        }
        self.uses.push(Some(data));
        // What is loaded may be an entry of the global offset table.
        if is_move
            && instruction.is_ip_rel_memory_operand()
            && instruction.op0_register().is_gpr64()
        {
            return self.hold(DataUse {
                is_indirect: true,
                ..data
            });
        }
        None
    }
}

//! The static chain: the pointer through which a nested function reaches the variables of its host.

use super::regs::Reg;
use crate::arch::flow::instruction::Image;
use crate::base::LinkAddr;
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, Register};
use std::ops::Range;

/// The psABI passes the chain in this register.
const CHAIN: Register = Register::R10;

/// At the instruction `addr`, the chain is `offset` bytes from `reg`.
pub struct ChainAddress {
    pub addr: LinkAddr,
    pub reg: Reg,
    pub offset: i64,
}

/// Finds where in its own frame the host in `range` points the chain when it calls a nested function.
/// gcc computes that address straight into the chain's register, or moves it there next.
pub fn chain_address(image: &dyn Image, range: &Range<LinkAddr>) -> Option<ChainAddress> {
    let decoder = Decoder::with_ip(
        64,
        image.bytes_from(range.start),
        range.start.0,
        DecoderOptions::NONE,
    );
    let mut previous = Instruction::default();
    for instruction in decoder
        .into_iter()
        .take_while(|instruction| instruction.ip() < range.end.0)
    {
        if instruction.op0_register() == CHAIN {
            let moves_previous = instruction.mnemonic() == Mnemonic::Mov
                && instruction.op1_register() == previous.op0_register();
            let source = if moves_previous {
                &previous
            } else {
                &instruction
            };
            if let Some(address) = address_in_frame(source) {
                return Some(address);
            }
        }
        previous = instruction;
    }
    None
}

fn address_in_frame(instruction: &Instruction) -> Option<ChainAddress> {
    if instruction.mnemonic() != Mnemonic::Lea || instruction.memory_index() != Register::None {
        return None;
    }
    let reg = match instruction.memory_base() {
        Register::RBP => Reg::RBP,
        Register::RSP => Reg::RSP,
        _ => return None,
    };
    Some(ChainAddress {
        addr: LinkAddr(instruction.ip()),
        reg,
        offset: instruction.memory_displacement64() as i64,
    })
}

//! Decodes instructions, and says what each does to the flow of control.

use crate::arch::flow::instruction::{DirectBranch, Effect, Image, Instruction, bytes_in};
use crate::base::LinkAddr;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic, OpKind};
use std::ops::Range;

/// The processor refuses an instruction with more bytes than this.
pub const LONGEST_INSTRUCTION: u64 = 15;

/// Decodes `range` from its start, as far as the image has it.
pub(super) fn decoder<'i>(image: &'i dyn Image, range: &Range<LinkAddr>) -> Decoder<'i> {
    let bytes = bytes_in(image, range);
    Decoder::with_ip(64, bytes, range.start.0, DecoderOptions::NONE)
}

/// The instructions of `range`, one after another from its start.
pub fn sweep<'i>(
    image: &'i dyn Image,
    range: &Range<LinkAddr>,
) -> impl Iterator<Item = Instruction> + use<'i> {
    decoder(image, range).into_iter().map(|decoded| {
        let addr = LinkAddr(decoded.ip());
        Instruction::new(addr, decoded.len() as u8, effect(&decoded))
    })
}

fn effect(decoded: &iced_x86::Instruction) -> Effect {
    let target = || LinkAddr(decoded.near_branch_target());
    match decoded.flow_control() {
        FlowControl::Next if decoded.mnemonic() == Mnemonic::Nop => Effect::Nothing,
        FlowControl::Next if decoded.mnemonic() == Mnemonic::Hlt => Effect::Stop,
        FlowControl::Call if decoded.is_call_near() => Effect::Call(Some(target())),
        FlowControl::IndirectCall => Effect::Call(None),
        FlowControl::UnconditionalBranch => Effect::Jump(target()),
        FlowControl::ConditionalBranch => Effect::Branch(target()),
        FlowControl::XbeginXabortXend if decoded.mnemonic() == Mnemonic::Xbegin => {
            Effect::Branch(target())
        }
        FlowControl::IndirectBranch => Effect::Computed { dispatch: false },
        FlowControl::Return => Effect::Return,
        FlowControl::Exception => Effect::Stop,
        _ => Effect::Next,
    }
}

/// The direct jumps and calls in `code`, which starts at `start`. This is run over whole modules,
/// so it skips the checks that `sweep` makes.
pub fn direct_branches(code: &[u8], start: LinkAddr) -> Vec<DirectBranch> {
    let mut decoder = Decoder::with_ip(64, code, start.0, DecoderOptions::NO_INVALID_CHECK);
    let mut decoded = iced_x86::Instruction::default();
    let mut branches = Vec::new();
    while decoder.can_decode() {
        decoder.decode_out(&mut decoded);
        if decoded.op0_kind() == OpKind::NearBranch64 {
            branches.push(DirectBranch {
                to: LinkAddr(decoded.near_branch64()),
                from: LinkAddr(decoded.ip()),
            });
        }
    }
    branches
}

/// Whether `code` is only what compilers and linkers put between functions.
pub fn is_padding(code: &[u8]) -> bool {
    Decoder::new(64, code, DecoderOptions::NONE)
        .into_iter()
        .all(|decoded| matches!(decoded.mnemonic(), Mnemonic::Nop | Mnemonic::Int3))
}

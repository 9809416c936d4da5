//! Decodes instructions, and says what each does to the flow of control.

use crate::arch::flow::instruction::{DirectBranch, Effect, Image, Instruction, bytes_in};
use crate::base::LinkAddr;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic, OpKind};
use std::collections::BTreeSet;
use std::ops::Range;

/// The processor refuses an instruction with more bytes than this.
pub const LONGEST_INSTRUCTION: u64 = 15;

/// The prefix by which APX reaches more registers. The decoder does not know it.
const REX2: u8 = 0xd5;

/// Decodes code from its start, one instruction after another.
///
/// After an instruction that the decoder does not know, it cannot tell where the next one starts.
/// What it then takes for a call or a return may be part of another instruction, and a trap there
/// would corrupt that. So until it is sure to be in step again, it reports no transfer of control.
pub(super) struct Sweep<'i> {
    code: &'i [u8],
    start: u64,
    decoder: Decoder<'i>,
    /// Instructions before this offset may be misread.
    in_step_from: usize,
}

impl<'i> Sweep<'i> {
    /// Covers as much of `range` as the image has.
    pub fn new(image: &'i dyn Image, range: &Range<LinkAddr>) -> Sweep<'i> {
        let code = bytes_in(image, range);
        Sweep {
            code,
            start: range.start.0,
            decoder: Decoder::with_ip(64, code, range.start.0, DecoderOptions::NONE),
            in_step_from: 0,
        }
    }

    /// Stands for the unknown instruction at `offset`, and moves past it.
    #[cold]
    fn pass_unknown(&mut self, offset: usize) -> iced_x86::Instruction {
        let len = length_with_rex2(&self.code[offset..]).unwrap_or_else(|| {
            self.in_step_from = self.in_step_from.max(in_step_again(self.code, offset));
            self.decoder.position() - offset
        });
        let end = offset + len;
        let next_ip = self.start.wrapping_add(end as u64);
        self.decoder
            .set_position(end)
            .expect("an instruction ends within its code");
        self.decoder.set_ip(next_ip);
        unknown(len, next_ip)
    }
}

impl Iterator for Sweep<'_> {
    type Item = iced_x86::Instruction;

    #[inline]
    fn next(&mut self) -> Option<iced_x86::Instruction> {
        if !self.decoder.can_decode() {
            return None;
        }
        let offset = self.decoder.position();
        let decoded = self.decoder.decode();
        if decoded.is_invalid() {
            return Some(self.pass_unknown(offset));
        }
        if offset < self.in_step_from && decoded.flow_control() != FlowControl::Next {
            return Some(unknown(decoded.len(), decoded.next_ip()));
        }
        Some(decoded)
    }
}

/// An instruction of which only the place is known.
fn unknown(len: usize, next_ip: u64) -> iced_x86::Instruction {
    let mut instruction = iced_x86::Instruction::default();
    instruction.set_len(len);
    instruction.set_next_ip(next_ip);
    instruction
}

/// The length of an instruction that starts with REX2. The rest of it is encoded as after the older
/// REX prefix, so the decoder is asked about that form.
fn length_with_rex2(code: &[u8]) -> Option<usize> {
    const REX: u8 = 0x40;
    const REX_BITS: u8 = 0x0f;
    const IN_SECOND_MAP: u8 = 0x80;
    const SECOND_MAP_ESCAPE: u8 = 0x0f;
    let [REX2, payload, rest @ ..] = code else {
        return None;
    };
    let mut older = vec![REX | (payload & REX_BITS)];
    if payload & IN_SECOND_MAP != 0 {
        older.push(SECOND_MAP_ESCAPE);
    }
    let prefix_bytes = older.len();
    older.extend(rest.iter().take(LONGEST_INSTRUCTION as usize - 2));
    let decoded = Decoder::new(64, &older, DecoderOptions::NONE).decode();
    if decoded.is_invalid() {
        return None;
    }
    Some(decoded.len() - prefix_bytes + 2)
}

/// The first offset at which an instruction starts, however long the unknown one at `offset` is.
/// Decoding is tried from each possible end of that, until all the attempts have met.
fn in_step_again(code: &[u8], offset: usize) -> usize {
    let mut starts: BTreeSet<usize> =
        (offset + 1..=offset + LONGEST_INSTRUCTION as usize).collect();
    while let Some(start) = starts.pop_first() {
        if starts.is_empty() || start >= code.len() {
            return start;
        }
        let decoded = Decoder::new(64, &code[start..], DecoderOptions::NONE).decode();
        if !decoded.is_invalid() {
            starts.insert(start + decoded.len());
        }
    }
    code.len()
}

/// The instructions of `range`, one after another from its start.
pub fn sweep<'i>(
    image: &'i dyn Image,
    range: &Range<LinkAddr>,
) -> impl Iterator<Item = Instruction> + use<'i> {
    Sweep::new(image, range).map(|decoded| {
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

#[cfg(test)]
mod tests {
    use super::*;

    const RET: u8 = 0xc3;

    fn returns_in(code: Vec<u8>) -> Vec<u64> {
        let all = LinkAddr(0)..LinkAddr(code.len() as u64);
        sweep(&code, &all)
            .filter(|instruction| instruction.effect == Effect::Return)
            .map(|instruction| instruction.addr.0)
            .collect()
    }

    #[test]
    fn the_length_of_an_instruction_with_rex2_is_known() {
        // add r16, 0xc3c3c3c3; movzx r16d, bl; ret
        let add = [REX2, 0x18, 0x81, 0xc0, RET, RET, RET, RET];
        let movzx = [REX2, 0xc0, 0xb6, RET];
        assert_eq!(returns_in([&add[..], &movzx, &[RET]].concat()), [12]);
    }

    #[test]
    fn no_return_is_found_inside_an_unknown_instruction() {
        // APX's add r16, rax, 0xc3c3c3c3, then no-ops, then ret.
        let add = [0x62, 0xf4, 0xfc, 0x10, 0x81, 0xc0, RET, RET, RET, RET];
        assert_eq!(returns_in([&add[..], &[0x90; 20], &[RET]].concat()), [30]);
    }
}

//! Diverts all calls of a function to another, which can still call the first.

use super::decode::direct_branches;
use crate::base::LinkAddr;
use iced_x86::{
    BlockEncoder, BlockEncoderOptions, Code, Decoder, DecoderOptions, FlowControl, Instruction,
    InstructionBlock,
};

/// `Detour::moved` is never longer: the jump displaces at most five instructions.
pub const MOVED_CODE_BYTES: u64 = 128;
const JUMP: u8 = 0xe9;
const JUMP_BYTES: usize = 5;

pub struct Detour {
    /// Replaces the function's first bytes.
    pub jump: Vec<u8>,
    /// The instructions that the jump displaces, and a jump to those that follow them. To call this is
    /// to call the real function.
    pub moved: Vec<u8>,
}

/// `code` is the whole function that lies at `entry`. Its calls go to `wrapper`, and `Detour::moved`
/// will lie at `moved_to`. Both must be within `CODE_REACH`. `None` if its start cannot be moved.
pub fn detour(code: &[u8], entry: u64, wrapper: u64, moved_to: u64) -> Option<Detour> {
    let mut decoder = Decoder::with_ip(64, code, entry, DecoderOptions::NONE);
    let mut instructions = Vec::new();
    while decoder.position() < JUMP_BYTES {
        let instruction = decoder.decode();
        if !matches!(
            instruction.flow_control(),
            FlowControl::Next | FlowControl::ConditionalBranch
        ) {
            return None;
        }
        instructions.push(instruction);
    }
    let displaced = entry + 1..decoder.ip();
    let branches = direct_branches(code, LinkAddr(entry));
    if branches.iter().any(|it| displaced.contains(&it.to.0)) {
        return None;
    }
    instructions.push(Instruction::with_branch(Code::Jmp_rel32_64, displaced.end).ok()?);
    let block = InstructionBlock::new(&instructions, moved_to);
    let moved = BlockEncoder::encode(64, block, BlockEncoderOptions::NONE).ok()?;

    let distance = wrapper.wrapping_sub(entry + JUMP_BYTES as u64) as i64;
    let mut jump = vec![JUMP];
    jump.extend(i32::try_from(distance).ok()?.to_le_bytes());
    Some(Detour {
        jump,
        moved: moved.code_buffer,
    })
}

#[test]
fn a_function_that_branches_into_its_first_bytes_is_refused() {
    // push rbx; mov ebx, edi; dec ebx; jnz back; pop rbx; ret
    let looping = |back: u8| [0x53, 0x89, 0xfb, 0xff, 0xcb, 0x75, back, 0x5b, 0xc3];
    let divert = |code: [u8; 9]| detour(&code, 0x1000, 0x3000, 0x2000);
    assert!(divert(looping(-4i8 as u8)).is_none());
    let made = divert(looping(-2i8 as u8)).unwrap();
    assert_eq!(made.jump, [JUMP, 0xfb, 0x1f, 0, 0]);
    assert_eq!(made.moved[..5], looping(0)[..5]);
}

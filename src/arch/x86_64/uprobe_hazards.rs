//! What the kernel makes of a uprobe on each kind of instruction.
//!
//! It emulates a few instructions, and single-steps a copy of the rest. Some it refuses, silently
//! if the file is not mapped yet, and some it accepts and gets wrong. So its acceptance proves
//! nothing, and we judge each instruction ourselves.

use crate::arch::flow::instruction::Image;
use crate::base::LinkAddr;
use iced_x86::{
    Code, Decoder, DecoderOptions, EncodingKind, FlowControl, Instruction, Mnemonic, OpKind,
    Register,
};

const LOCK_PREFIX: u8 = 0xf0;
const OPERAND_SIZE_PREFIX: u8 = 0x66;
/// Those of `es`, `cs`, `ss` and `ds`. The last also means `notrack`.
const OLD_SEGMENT_PREFIXES: [u8; 4] = [0x26, 0x2e, 0x36, 0x3e];
const REPEAT_PREFIXES: [u8; 2] = [0xf2, 0xf3];

/// Whether an instruction can take a uprobe. Each text says why it cannot, for the user.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UprobeFitness {
    /// The kernel emulates it, which is about 15 times as fast as stepping it.
    Emulated,
    Stepped,
    /// Fit unless the function keeps data below its stack pointer.
    UnfitInLeaf(&'static str),
    /// Fit if this kernel runs `UprobeSample` correctly.
    UnfitOnSomeKernels(&'static str),
    Unfit(&'static str),
}

/// `None` if the image has no bytes at `addr`.
pub fn uprobe_fitness(image: &dyn Image, addr: LinkAddr) -> Option<UprobeFitness> {
    let code = image.bytes_from(addr);
    if code.is_empty() {
        return None;
    }
    Some(fitness_of_first(code))
}

fn fitness_of_first(code: &[u8]) -> UprobeFitness {
    let instruction = Decoder::new(64, code, DecoderOptions::NONE).decode();
    let bytes = code.get(..instruction.len()).unwrap_or(code);
    if let Some(reason) = hazard(&instruction, bytes) {
        return UprobeFitness::Unfit(reason);
    }
    if instruction.encoding() != EncodingKind::Legacy && looks_like_special_opcode(bytes) {
        return UprobeFitness::UnfitOnSomeKernels(
            "this kernel's uprobes misread some AVX instructions",
        );
    }
    // Newer kernels turn it into a call, whose return address lands in the red zone.
    if instruction.mnemonic() == Mnemonic::Nop && bytes.len() == 5 {
        return UprobeFitness::UnfitInLeaf(
            "a uprobe on a 5-byte no-op can overwrite a leaf function's variables",
        );
    }
    if is_emulated(&instruction, bytes) {
        return UprobeFitness::Emulated;
    }
    UprobeFitness::Stepped
}

/// Why no kernel can serve a uprobe on the instruction.
fn hazard(instruction: &Instruction, bytes: &[u8]) -> Option<&'static str> {
    use Mnemonic::*;
    let mnemonic = instruction.mnemonic();
    if mnemonic == INVALID {
        return Some("the instruction cannot be decoded");
    }
    if has_prefix(bytes, &[LOCK_PREFIX]) {
        return Some("uprobes refuse an instruction with a lock prefix");
    }
    if has_prefix(bytes, &OLD_SEGMENT_PREFIXES) {
        return Some("uprobes refuse an instruction with a segment or notrack prefix");
    }
    if is_direct_branch(instruction) && has_prefix(bytes, &[OPERAND_SIZE_PREFIX]) {
        return Some("uprobes refuse a branch with a size prefix");
    }
    // The step's trap comes one instruction late, when the thread has left the copy.
    if matches!(mnemonic, Syscall | Sysenter) {
        return Some("a uprobe on a system call can crash the process");
    }
    // The flag that causes the step would be saved, and restored later.
    if [Pushf, Pushfq, Popf, Popfq, Xbegin, Iret, Iretd, Iretq].contains(&mnemonic) {
        return Some(
            "a uprobe on an instruction that saves or restores flags can crash the process",
        );
    }
    if instruction.is_string_instruction() && has_prefix(bytes, &REPEAT_PREFIXES) {
        return Some("a uprobe on a repeated string instruction fires at each repetition");
    }
    let loads_stack_segment =
        instruction.op0_kind() == OpKind::Register && instruction.op0_register() == Register::SS;
    let is_trap = instruction.flow_control() == FlowControl::Interrupt;
    if loads_stack_segment || is_trap || instruction.is_privileged() {
        return Some("uprobes refuse traps and privileged instructions");
    }
    None
}

fn is_emulated(instruction: &Instruction, bytes: &[u8]) -> bool {
    match instruction.mnemonic() {
        Mnemonic::Nop => bytes == [0x90],
        Mnemonic::Push => instruction.code() == Code::Push_r64 && bytes.len() <= 2,
        Mnemonic::Call | Mnemonic::Jmp => is_direct_branch(instruction),
        _ => instruction.is_jcc_short_or_near(),
    }
}

fn is_direct_branch(instruction: &Instruction) -> bool {
    instruction.op0_kind() == OpKind::NearBranch64
}

fn has_prefix(bytes: &[u8], wanted: &[u8]) -> bool {
    for byte in bytes {
        let is_prefix = matches!(
            byte,
            0x26 | 0x2e | 0x36 | 0x3e | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3
        );
        if !is_prefix {
            return false;
        }
        if wanted.contains(byte) {
            return true;
        }
    }
    false
}

/// Some kernels take the opcode of a VEX or EVEX instruction for the old opcode with that number.
/// This tells whether that old one is among those that the kernel emulates, adjusts or refuses.
fn looks_like_special_opcode(bytes: &[u8]) -> bool {
    let mut rest = bytes
        .iter()
        .skip_while(|byte| !matches!(byte, 0xc4 | 0xc5 | 0x62 | 0x8f));
    let opcode = match rest.next() {
        // The two-byte VEX prefix, the four-byte EVEX one, and the three-byte VEX and XOP ones.
        Some(0xc5) => rest.nth(1),
        Some(0x62) => rest.nth(3),
        _ => rest.nth(2),
    };
    !matches!(
        opcode,
        Some(0x10..=0x15 | 0x18..=0x1d | 0x28..=0x2e | 0x38..=0x3e | 0x51..=0x5f | 0xa8..=0xbf)
    )
}

#[test]
fn each_kind_of_instruction_has_its_fitness() {
    use UprobeFitness::*;
    let unfit: [(&str, &[u8]); 9] = [
        ("lock add", b"\xf0\x83\x07\x01"),
        ("notrack jmp", b"\x3e\xff\xe0"),
        ("rep stos", b"\xf3\xaa"),
        ("mov ss", b"\x8e\xd0"),
        ("syscall", b"\x0f\x05"),
        ("pushf", b"\x9c"),
        ("int3", b"\xcc"),
        ("hlt", b"\xf4"),
        ("int 0x80", b"\xcd\x80"),
    ];
    for (name, code) in unfit {
        assert!(matches!(fitness_of_first(code), Unfit(_)), "{name}");
    }
    let fit: [(&str, &[u8], UprobeFitness); 7] = [
        ("nop", b"\x90", Emulated),
        ("push rbp", b"\x55", Emulated),
        ("push r12", b"\x41\x54", Emulated),
        ("jne", b"\x75\x02", Emulated),
        ("call", b"\xe8\0\0\0\0", Emulated),
        ("vaddsd", b"\xc5\xfb\x58\xc1", Stepped),
        ("endbr64", b"\xf3\x0f\x1e\xfa", Stepped),
    ];
    for (name, code, expected) in fit {
        assert_eq!(fitness_of_first(code), expected, "{name}");
    }
    let long_nop = fitness_of_first(b"\x0f\x1f\x44\x00\x00");
    assert!(matches!(long_nop, UnfitInLeaf(_)));
    let vpor = fitness_of_first(b"\xc5\xf9\xeb\xc1");
    assert!(matches!(vpor, UnfitOnSomeKernels(_)));
}

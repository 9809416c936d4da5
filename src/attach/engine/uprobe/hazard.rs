//! What the kernel makes of a uprobe on each kind of instruction.
//!
//! It emulates a few, and single-steps a copy of the rest. Some it refuses, silently if the file isn't mapped yet, and
//! some it accepts and gets wrong. So its acceptance proves nothing, and we judge each instruction ourselves.

use iced_x86::{Code, EncodingKind, FlowControl, Instruction, Mnemonic, OpKind, Register};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Emulated, which is about 15 times as fast.
    Cheap,
    Stepped,
    /// Fine unless the function keeps data below its stack pointer: newer kernels turn it into a call.
    NeedsStack,
    /// Fine if the kernel tells VEX opcodes from the old ones with the same numbers.
    NeedsVex,
    Unfit(&'static str),
}

/// `bytes` are those of the instruction.
pub fn judge(instruction: &Instruction, bytes: &[u8]) -> Verdict {
    use Mnemonic::*;
    let is_prefix = |byte: &&u8| {
        matches!(
            byte,
            0x26 | 0x2e | 0x36 | 0x3e | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3
        )
    };
    let has_prefix = |wanted: &[u8]| {
        bytes
            .iter()
            .take_while(is_prefix)
            .any(|byte| wanted.contains(byte))
    };
    let loads_ss =
        instruction.op0_kind() == OpKind::Register && instruction.op0_register() == Register::SS;
    let is_branch = matches!(instruction.op0_kind(), OpKind::NearBranch64);
    match instruction.mnemonic() {
        INVALID => Verdict::Unfit("the instruction cannot be decoded"),
        _ if has_prefix(&[0xf0]) => {
            Verdict::Unfit("uprobes refuse an instruction with a lock prefix")
        }
        _ if has_prefix(&[0x26, 0x2e, 0x36, 0x3e]) => {
            Verdict::Unfit("uprobes refuse an instruction with a segment or notrack prefix")
        }
        _ if is_branch && has_prefix(&[0x66]) => {
            Verdict::Unfit("uprobes refuse a branch with a size prefix")
        }
        // The step's trap comes one instruction late, when the thread has left the copy.
        Syscall | Sysenter => Verdict::Unfit("a uprobe on a system call can crash the process"),
        // The flag that causes the step would be saved, and restored later.
        Pushf | Pushfq | Popf | Popfq | Xbegin | Iret | Iretd | Iretq => Verdict::Unfit(
            "a uprobe on an instruction that saves or restores flags can crash the process",
        ),
        _ if instruction.is_string_instruction() && has_prefix(&[0xf2, 0xf3]) => {
            Verdict::Unfit("a uprobe on a repeated string instruction fires at each repetition")
        }
        _ if loads_ss
            || instruction.is_privileged()
            || instruction.flow_control() == FlowControl::Interrupt =>
        {
            Verdict::Unfit("uprobes refuse traps and privileged instructions")
        }
        _ if instruction.encoding() != EncodingKind::Legacy && is_mistakable(bytes) => {
            Verdict::NeedsVex
        }
        Nop if bytes.len() == 5 => Verdict::NeedsStack,
        Nop if bytes == [0x90] => Verdict::Cheap,
        _ if instruction.code() == Code::Push_r64 && bytes.len() <= 2 => Verdict::Cheap,
        Call | Jmp if is_branch => Verdict::Cheap,
        _ if instruction.is_jcc_short_or_near() => Verdict::Cheap,
        _ => Verdict::Stepped,
    }
}

/// Whether a VEX or EVEX instruction's opcode, taken for an old one, is one that the kernel emulates, mends or refuses.
fn is_mistakable(bytes: &[u8]) -> bool {
    let mut rest = bytes
        .iter()
        .skip_while(|byte| !matches!(byte, 0xc4 | 0xc5 | 0x62 | 0x8f));
    let opcode = match rest.next() {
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
fn each_kind_of_instruction_has_its_verdict() {
    let verdict = |bytes: &[u8]| judge(&iced_x86::Decoder::new(64, bytes, 0).decode(), bytes);
    let (lock_add, notrack_jmp, rep_stos, mov_ss) = (
        b"\xf0\x83\x07\x01",
        b"\x3e\xff\xe0",
        b"\xf3\xaa",
        b"\x8e\xd0",
    );
    for unfit in [
        &lock_add[..],
        notrack_jmp,
        rep_stos,
        mov_ss,
        b"\x0f\x05",
        b"\x9c",
        b"\xcc",
        b"\xf4",
        b"\xcd\x80",
    ] {
        assert!(matches!(verdict(unfit), Verdict::Unfit(_)), "{unfit:x?}");
    }
    for cheap in [
        &b"\x90"[..],
        b"\x55",
        b"\x41\x54",
        b"\x75\x02",
        b"\xe8\0\0\0\0",
    ] {
        assert_eq!(verdict(cheap), Verdict::Cheap, "{cheap:x?}");
    }
    assert_eq!(verdict(b"\x0f\x1f\x44\x00\x00"), Verdict::NeedsStack);
    assert_eq!(verdict(b"\xc5\xf9\xeb\xc1"), Verdict::NeedsVex);
    assert_eq!(verdict(b"\xc5\xfb\x58\xc1"), Verdict::Stepped);
    assert_eq!(verdict(b"\xf3\x0f\x1e\xfa"), Verdict::Stepped);
}

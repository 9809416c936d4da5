//! Where the kernel keeps a probed thread's state, and a trial of its uprobes.

#![allow(unsafe_code)]

use super::regs::Reg;
use std::mem::offset_of;

/// The field of the kernel's `thread_struct` that holds the thread pointer.
pub const KERNEL_THREAD_POINTER_FIELD: &str = "fsbase";

/// The field of `thread_info`, and the bit in it, that tell a system call of the 32-bit convention.
pub const KERNEL_SYSCALL_STATUS_FIELD: &str = "status";
pub const FOREIGN_SYSCALL_STATUS: i32 = 2;

/// Where the number of a system call lies among the registers that the kernel has saved.
pub const SAVED_SYSCALL_NUMBER_OFFSET: i32 = offset_of!(libc::user_regs_struct, orig_rax) as i32;

/// The offset of a general register or of the pc in the kernel's `pt_regs`, which starts as
/// `user_regs_struct` does.
pub fn saved_register_offset(reg: Reg) -> i32 {
    macro_rules! offsets {
        ($($name:ident)*) => { [$(offset_of!(libc::user_regs_struct, $name)),*] };
    }
    let by_dwarf_number =
        offsets!(rax rdx rcx rbx rsi rdi rbp rsp r8 r9 r10 r11 r12 r13 r14 r15 rip);
    by_dwarf_number[usize::from(reg.0)] as i32
}

/// Whether these bytes, which end at the pc of a thread that has raised SIGTRAP, are an instruction
/// that raises it as a probe's trap does but is none: `int $3` in its two-byte form.
pub fn is_other_trap(before_pc: [u8; 2]) -> bool {
    before_pc == [0xcd, 0x03]
}

/// A function of our own with instructions that some kernels get wrong under a uprobe: AVX
/// instructions whose opcodes look like those of jumps or of port accesses.
pub struct UprobeSample(());

impl UprobeSample {
    /// `None` if the processor cannot run it.
    pub fn new() -> Option<UprobeSample> {
        if is_x86_feature_detected!("avx") {
            Some(UprobeSample(()))
        } else {
            None
        }
    }

    /// The addresses of the instructions that are to get uprobes.
    pub fn instructions(&self) -> Vec<u64> {
        let start = or_then_xor as *const () as u64;
        (0..4).map(|index| start + 4 * index).collect()
    }

    pub fn computes_correctly(&self) -> bool {
        let [a, b, c] = [1, 2, 7].map(f64::from_bits);
        // SAFETY: `new` has seen that the processor has AVX. If the kernel takes one of the
        // instructions for a jump, that jump goes to the next instruction.
        let result = unsafe { or_then_xor(a, b, c) };
        result == (1 | 2) ^ 7
    }
}

/// `(a | b) ^ c`, in four instructions of four bytes each.
#[unsafe(naked)]
unsafe extern "C" fn or_then_xor(a: f64, b: f64, c: f64) -> u32 {
    std::arch::naked_asm!(
        "vpor xmm0, xmm0, xmm1",
        "vpxor xmm1, xmm0, xmm2",
        "vmovdqa xmm0, xmm1",
        "vmovd eax, xmm0",
        "ret"
    )
}

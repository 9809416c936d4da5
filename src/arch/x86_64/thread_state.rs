//! The registers of a stopped thread, as ptrace gives them, and how system calls use them.

use super::regs::Reg;
use std::ops::{Deref, DerefMut};

/// The code segment of a 64-bit process.
const USER_CODE_SEGMENT: u64 = 0x33;

/// The bytes below the stack pointer that belong to the running function.
pub const RED_ZONE_BYTES: u64 = 128;

/// The instruction that makes a system call: `syscall`.
pub const SYSCALL_INSTRUCTION: [u8; 2] = [0x0f, 0x05];

/// The general registers. Only code for x86-64 names the fields, which it reaches through `Deref`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Registers(pub libc::user_regs_struct);

impl Registers {
    /// The ptrace requests that read and write exactly this type.
    pub const READ_REQUEST: libc::c_uint = libc::PTRACE_GETREGS;
    pub const WRITE_REQUEST: libc::c_uint = libc::PTRACE_SETREGS;
    /// Where `PTRACE_POKEUSER` finds the pc.
    pub const PC_OFFSET: usize = std::mem::offset_of!(libc::user_regs_struct, rip);

    pub fn pc(&self) -> u64 {
        self.rip
    }

    pub fn set_pc(&mut self, pc: u64) {
        self.rip = pc;
    }

    pub fn sp(&self) -> u64 {
        self.rsp
    }

    pub fn set_sp(&mut self, sp: u64) {
        self.rsp = sp;
    }

    /// The value of a general register. Any other number gives the pc.
    pub fn get(&self, reg: Reg) -> u64 {
        let by_number = [
            self.rax, self.rdx, self.rcx, self.rbx, self.rsi, self.rdi, self.rbp, self.rsp,
            self.r8, self.r9, self.r10, self.r11, self.r12, self.r13, self.r14, self.r15,
        ];
        match by_number.get(usize::from(reg.0)) {
            Some(&value) => value,
            None => self.rip,
        }
    }

    /// Sets a general register. Any other is left as it is.
    pub fn set(&mut self, reg: Reg, value: u64) {
        let all = &mut **self;
        let by_number = [
            &mut all.rax,
            &mut all.rdx,
            &mut all.rcx,
            &mut all.rbx,
            &mut all.rsi,
            &mut all.rdi,
            &mut all.rbp,
            &mut all.rsp,
            &mut all.r8,
            &mut all.r9,
            &mut all.r10,
            &mut all.r11,
            &mut all.r12,
            &mut all.r13,
            &mut all.r14,
            &mut all.r15,
        ];
        if let Some(register) = by_number.into_iter().nth(usize::from(reg.0)) {
            *register = value;
        }
    }

    /// The base of the thread's thread-local storage.
    pub fn thread_pointer(&self) -> u64 {
        self.fs_base
    }

    /// The register through which rewritten code finds its thread's buffer. Programs normally leave
    /// it 0.
    pub fn area_base(&self) -> u64 {
        self.gs_base
    }

    pub fn set_area_base(&mut self, base: u64) {
        self.gs_base = base;
    }

    /// False in a 32-bit program.
    pub fn is_native_mode(&self) -> bool {
        self.cs == USER_CODE_SEGMENT
    }

    /// The number of the system call that the thread is in, or is returning from.
    pub fn syscall_number(&self) -> Option<i64> {
        let number = self.orig_rax as i64;
        if number < 0 { None } else { Some(number) }
    }

    pub fn syscall_arguments(&self) -> [u64; 6] {
        [self.rdi, self.rsi, self.rdx, self.r10, self.r8, self.r9]
    }

    /// At the entry of a system call this changes which call is made. At its exit it changes what
    /// would be restarted, and what the program finds in those registers.
    pub fn set_syscall(&mut self, number: i64, arguments: [u64; 6]) {
        self.orig_rax = number as u64;
        [self.rdi, self.rsi, self.rdx, self.r10, self.r8, self.r9] = arguments;
    }

    /// At the exit of a call: whether it looks as if a seccomp filter has killed the thread for it.
    /// The kernel then puts the call's number back where the result would be.
    pub fn may_be_killed_by_filter(&self) -> bool {
        self.rax == self.orig_rax
    }

    pub fn syscall_result(&self) -> i64 {
        self.rax as i64
    }

    pub fn set_syscall_result(&mut self, result: i64) {
        self.rax = result as u64;
    }

    /// At a system-call stop: false if it can only be an exit. The kernel presets the result at
    /// each entry.
    pub fn may_be_syscall_entry(&self) -> bool {
        self.syscall_result() == -i64::from(libc::ENOSYS)
    }

    /// At the entry of a system call: whether its number is a 64-bit one. `syscall` leaves its
    /// return address in `rcx`, and `int $0x80`, which takes the 32-bit numbers, does not.
    pub fn is_native_syscall(&self) -> bool {
        self.rcx == self.rip
    }

    /// At the SIGSYS that the kernel has raised in place of a call: goes back to that call. The kernel has put its
    /// number back, and `int $0x80` is as long as `syscall`.
    pub fn repeat_dispatched_call(&mut self) {
        self.rip = self.rip.wrapping_sub(SYSCALL_INSTRUCTION.len() as u64);
        self.orig_rax = u64::MAX;
    }

    /// Makes the thread run a system call next, by the `SYSCALL_INSTRUCTION` at `instruction`.
    pub fn prepare_syscall(&mut self, instruction: u64, number: i64, arguments: [u64; 6]) {
        self.rip = instruction;
        self.rax = number as u64;
        // Otherwise the kernel might restart the call that the thread was in.
        self.orig_rax = u64::MAX;
        [self.rdi, self.rsi, self.rdx, self.r10, self.r8, self.r9] = arguments;
    }
}

impl Deref for Registers {
    type Target = libc::user_regs_struct;

    fn deref(&self) -> &libc::user_regs_struct {
        &self.0
    }
}

impl DerefMut for Registers {
    fn deref_mut(&mut self) -> &mut libc::user_regs_struct {
        &mut self.0
    }
}

/// The floating-point and vector registers.
#[repr(transparent)]
pub struct VectorRegisters(libc::user_fpregs_struct);

impl VectorRegisters {
    /// The ptrace request that reads exactly this type.
    pub const READ_REQUEST: libc::c_uint = libc::PTRACE_GETFPREGS;

    /// The low 16 bytes of a vector register.
    pub fn get(&self, index: u8) -> Option<[u8; 16]> {
        let (registers, _) = self.0.xmm_space.as_chunks::<4>();
        let lanes = registers.get(usize::from(index))?;
        lanes.map(u32::to_le_bytes).as_flattened().try_into().ok()
    }
}

/// A change that a program makes to the processor's state, and that an engine must know of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateChange {
    /// It takes the register of `Registers::area_base` for itself.
    TakesAreaRegister,
    /// Return addresses are checked against a second stack from now on.
    EnablesShadowStack,
}

/// What a successful system call has changed.
pub fn state_change(number: i64, arguments: &[u64; 6]) -> Option<StateChange> {
    const ARCH_SET_GS: u64 = 0x1001;
    const ARCH_SHSTK_ENABLE: u64 = 0x5001;
    match (number, arguments[0]) {
        (libc::SYS_arch_prctl, ARCH_SET_GS) => Some(StateChange::TakesAreaRegister),
        (libc::SYS_arch_prctl, ARCH_SHSTK_ENABLE) => Some(StateChange::EnablesShadowStack),
        _ => None,
    }
}

/// If a system call reports the area register, the address at which it stores that word.
pub fn area_register_report(number: i64, arguments: &[u64; 6]) -> Option<u64> {
    const ARCH_GET_GS: u64 = 0x1004;
    match (number, *arguments) {
        (libc::SYS_arch_prctl, [ARCH_GET_GS, addr, ..]) => Some(addr),
        _ => None,
    }
}

/// Why a program that uses the area register is served by traps.
pub const AREA_REGISTER_IS_TAKEN: &str = "the program uses %gs";

/// The calls that only this processor has, and that the kernel does not restart after a stop.
pub const OLDER_CALLS_NOT_RESTARTED: [i64; 1] = [libc::SYS_epoll_wait];

/// Whether the thread's return addresses are checked against a second stack.
pub fn has_shadow_stack(tid: i32) -> bool {
    let features = crate::base::procfs::status_field(tid, "x86_Thread_features");
    features.is_some_and(|features| features.split_whitespace().any(|word| word == "shstk"))
}

/// For the calls that are older than `clone`: the flags of `clone` that they stand for.
pub fn implied_clone_flags(number: i64) -> Option<u64> {
    match number {
        libc::SYS_fork => Some(0),
        libc::SYS_vfork => Some((libc::CLONE_VM | libc::CLONE_VFORK) as u64),
        _ => None,
    }
}

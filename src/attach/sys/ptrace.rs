//! ptrace and wait, with signals as plain numbers: nix's versions cannot carry real-time signals.

use super::check;
use libc::c_uint;
use std::{io, mem::MaybeUninit, ptr};

pub use crate::arch::Registers;
use crate::arch::VectorRegisters;

/// What a system-call stop reports in place of a signal.
pub const SYSCALL_TRAP: i32 = libc::SIGTRAP | 0x80;

/// The requests that let a stopped thread go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resume {
    Run = libc::PTRACE_CONT as isize,
    ToSyscall = libc::PTRACE_SYSCALL as isize,
    Step = libc::PTRACE_SINGLESTEP as isize,
    /// Stay in a group stop, but report its end.
    Listen = libc::PTRACE_LISTEN as isize,
    Detach = libc::PTRACE_DETACH as isize,
}

/// The kernel's `siginfo_t`, with the fields that faults use.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct SignalInfo {
    pub number: i32,
    errno: i32,
    pub code: i32,
    padding: i32,
    pub addr: u64,
    rest: [u64; 13],
}

impl SignalInfo {
    /// Whether an instruction raised it, as opposed to `kill` or a timer.
    pub fn is_fault(&self) -> bool {
        use libc::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
        self.code > 0 && [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS].contains(&self.number)
    }

    /// Whether it stands for a system call that was dispatched, and so has not run.
    pub fn is_dispatched_call(&self) -> bool {
        const SYS_USER_DISPATCH: i32 = 2;
        self.number == libc::SIGSYS && self.code == SYS_USER_DISPATCH
    }
}

/// For requests that take numbers only.
fn plain(request: c_uint, tid: i32, addr: usize, data: usize) -> io::Result<()> {
    // SAFETY: the callers below make only requests that follow no pointer of ours.
    check(unsafe { libc::ptrace(request, tid, addr, data) }).map(drop)
}

/// # Safety
/// `T` must be plain numbers, of the size that `request` writes.
unsafe fn get<T>(request: c_uint, tid: i32, addr: usize) -> io::Result<T> {
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: the caller promises that the kernel writes within `value`, and that any bytes are a `T`.
    unsafe {
        check(libc::ptrace(request, tid, addr, value.as_mut_ptr()))?;
        Ok(value.assume_init())
    }
}

fn set<T>(request: c_uint, tid: i32, addr: usize, value: &T) -> io::Result<()> {
    // SAFETY: the callers below make only requests that read `value`, and no more than its size.
    check(unsafe { libc::ptrace(request, tid, addr, ptr::from_ref(value)) }).map(drop)
}

/// Becomes the thread's tracer without stopping it. A process that may have other threads needs
/// [`super::seize::seize`].
pub fn seize(tid: i32, options: i32) -> io::Result<()> {
    plain(libc::PTRACE_SEIZE, tid, 0, options as usize)
}

pub fn set_options(tid: i32, options: i32) -> io::Result<()> {
    plain(libc::PTRACE_SETOPTIONS, tid, 0, options as usize)
}

/// Asks the thread to stop. Any stop that comes first counts as the answer.
pub fn interrupt(tid: i32) -> io::Result<()> {
    plain(libc::PTRACE_INTERRUPT, tid, 0, 0)
}

/// Lets a stopped thread go on, with `signal` if it stopped for one and that is not 0.
pub fn resume(tid: i32, how: Resume, signal: i32) -> io::Result<()> {
    plain(how as c_uint, tid, 0, signal as usize)
}

pub fn registers(tid: i32) -> io::Result<Registers> {
    // SAFETY: this is the request's own type.
    unsafe { get(Registers::READ_REQUEST, tid, 0) }
}

pub fn set_registers(tid: i32, registers: &Registers) -> io::Result<()> {
    set(Registers::WRITE_REQUEST, tid, 0, registers)
}

pub fn set_pc(tid: i32, pc: u64) -> io::Result<()> {
    plain(
        libc::PTRACE_POKEUSER,
        tid,
        Registers::PC_OFFSET,
        pc as usize,
    )
}

pub fn vector_registers(tid: i32) -> io::Result<VectorRegisters> {
    // SAFETY: this is the request's own type.
    unsafe { get(VectorRegisters::READ_REQUEST, tid, 0) }
}

/// The detail of an event: a new child's id, the former id at an exec, or an exit status.
pub fn event_message(tid: i32) -> io::Result<u64> {
    // SAFETY: the request writes one word.
    unsafe { get(libc::PTRACE_GETEVENTMSG, tid, 0) }
}

pub fn signal_info(tid: i32) -> io::Result<SignalInfo> {
    // SAFETY: `SignalInfo` has the 128 bytes of a `siginfo_t`.
    unsafe { get(libc::PTRACE_GETSIGINFO, tid, 0) }
}

pub fn set_signal_info(tid: i32, info: &SignalInfo) -> io::Result<()> {
    set(libc::PTRACE_SETSIGINFO, tid, 0, info)
}

/// The signal at this position in the queue of the thread itself.
fn pending_signal(tid: i32, position: u64) -> Option<SignalInfo> {
    let query = libc::ptrace_peeksiginfo_args {
        off: position,
        flags: 0,
        nr: 1,
    };
    // SAFETY: the kernel reads `query`, and writes at most one `siginfo_t`.
    let info: SignalInfo = unsafe {
        get(
            libc::PTRACE_PEEKSIGINFO,
            tid,
            ptr::from_ref(&query) as usize,
        )
    }
    .ok()?;
    if info.number == 0 { None } else { Some(info) }
}

/// Whether an instruction has raised a signal that has not been reported yet. The pc may then be
/// just past a trap.
pub fn has_pending_fault(tid: i32) -> bool {
    let mut position = 0;
    while let Some(info) = pending_signal(tid, position) {
        if info.is_fault() {
            return true;
        }
        position += 1;
    }
    false
}

/// The blocked signals. Bit 0 is signal 1.
pub fn signal_mask(tid: i32) -> io::Result<u64> {
    // SAFETY: the request writes as many bytes as `addr` says.
    unsafe { get(libc::PTRACE_GETSIGMASK, tid, 8) }
}

pub fn set_signal_mask(tid: i32, mask: u64) -> io::Result<()> {
    set(libc::PTRACE_SETSIGMASK, tid, 8, &mask)
}

/// The kernel's `struct ptrace_sud_config`, for *syscall user dispatch*. While that is on, each system call of
/// the thread raises SIGSYS in place of running, unless the byte at `selector` is 0.
#[repr(C)]
#[derive(Default)]
struct DispatchConfig {
    mode: u64,
    selector: u64,
    /// A range of code whose calls always run. We have none.
    exempt: [u64; 2],
}

/// Linux has these two requests since 6.4.
const SET_DISPATCH: c_uint = 0x4210;
const GET_DISPATCH: c_uint = 0x4211;

/// The address of the thread's selector, if its calls are dispatched.
pub fn dispatch_selector(tid: i32) -> io::Result<Option<u64>> {
    // SAFETY: the request writes as many bytes as `addr` says.
    let config: DispatchConfig = unsafe { get(GET_DISPATCH, tid, size_of::<DispatchConfig>()) }?;
    Ok((config.mode != 0).then_some(config.selector))
}

/// `None` turns the dispatch off.
pub fn set_dispatch_selector(tid: i32, selector: Option<u64>) -> io::Result<()> {
    let config = DispatchConfig {
        mode: u64::from(selector.is_some()),
        selector: selector.unwrap_or(0),
        ..DispatchConfig::default()
    };
    set(SET_DISPATCH, tid, size_of::<DispatchConfig>(), &config)
}

/// Writes one word, whatever the protection of its page.
pub fn poke(tid: i32, addr: u64, word: u64) -> io::Result<()> {
    plain(libc::PTRACE_POKEDATA, tid, addr as usize, word as usize)
}

/// Whether the id is still a thread's, be it a zombie. This works where `/proc` hides the thread.
pub fn exists(tid: i32) -> bool {
    match signal_thread(tid, 0) {
        Ok(()) => true,
        Err(error) => error.raw_os_error() != Some(libc::ESRCH),
    }
}

/// Sends a signal to one thread.
pub fn signal_thread(tid: i32, signal: i32) -> io::Result<()> {
    // SAFETY: the call takes no pointers.
    check(unsafe { libc::syscall(libc::SYS_tkill, tid, signal) }).map(drop)
}

/// The id and wait status of a tracee that has stopped or ended, left in place. If we die before resuming it, a
/// signal that it has stopped for is then still delivered.
pub fn peek() -> Option<(i32, i32)> {
    let flags = libc::__WALL | libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: the kernel fills in one `siginfo_t`, with the fields of SIGCHLD, or leaves its pid 0.
    let (tid, code, status) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(libc::P_ALL, 0, &mut info, flags);
        (info.si_pid(), info.si_code, info.si_status())
    };
    let status = match code {
        libc::CLD_EXITED => status << 8,
        libc::CLD_KILLED | libc::CLD_DUMPED => status,
        _ => status << 8 | 0x7f,
    };
    if tid == 0 { None } else { Some((tid, status)) }
}

/// The next id and wait status of `who`, or with -1 of any child or tracee of this thread.
pub fn wait(who: i32, block: bool) -> io::Result<Option<(i32, i32)>> {
    let flags = libc::__WALL | libc::__WNOTHREAD | if block { 0 } else { libc::WNOHANG };
    let mut status = 0;
    // SAFETY: the kernel writes one integer.
    let tid = check(unsafe { libc::waitpid(who, &mut status, flags) })?;
    Ok(if tid == 0 { None } else { Some((tid, status)) })
}

//! Making a stopped thread run system calls of ours.
//!
//! The thread borrows a `syscall` instruction from the vDSO, with all signals blocked, and then gets its registers
//! and mask back. It must be at a stop from which it would return to user code: not at the entry of a system call,
//! nor at an event within one. A signal that it was about to receive is discarded, unless `keep_signal` is called.
//!
//! A seccomp filter may answer a call that the program never makes by killing it. So a thread whose filters are not
//! the ones that we run under is used only if the kernel lets us suspend them.

use super::memory::Memory;
use super::stops::{OPTIONS, Stop, Stops};
use crate::attach::sys::ptrace;
use crate::attach::sys::ptrace::{Registers, Resume};
use crate::attach::sys::shared::Shared;
use crate::base::procfs;
use crate::base::procfs::Status;
use std::{fs::File, io};

/// The kernel leaves this much below the stack pointer to the running function.
const RED_ZONE: u64 = 128;

/// Dropping it puts the thread back as it was. Its next stop is then `Interrupted` or `Group`, on the way through
/// which the kernel restarts a call that it was in, and takes up a group stop again.
pub struct Injector<'a> {
    pub tid: i32,
    pub memory: &'a Memory,
    stops: &'a mut Stops,
    gadget: u64,
    /// What the thread will go on with. In the mask, bit 0 is signal 1.
    pub registers: Registers,
    pub mask: u64,
    suspended_seccomp: bool,
    swallowed_stop: bool,
    kept_signal: i32,
}

/// The address of a `syscall` instruction in the process.
pub fn find_gadget(tid: i32, memory: &Memory) -> io::Result<u64> {
    let mut maps = procfs::maps(tid)?;
    maps.retain(|map| map.executable);
    maps.sort_by_key(|map| map.name != "[vdso]");
    let search = |map: &procfs::Map| {
        let code = memory
            .bytes(map.range.start..map.range.end.min(map.range.start + (4 << 20)))
            .ok()?;
        Some(map.range.start + memchr::memmem::find(&code, &[0x0f, 0x05])? as u64)
    };
    maps.iter()
        .find_map(search)
        .ok_or_else(|| io::Error::other("its code has no system call to borrow"))
}

impl<'a> Injector<'a> {
    pub fn new(
        tid: i32,
        memory: &'a Memory,
        gadget: u64,
        stops: &'a mut Stops,
    ) -> io::Result<Injector<'a>> {
        let (registers, mask) = (ptrace::registers(tid)?, ptrace::signal_mask(tid)?);
        let suspended_seccomp = has_own_filter(tid);
        if suspended_seccomp
            && ptrace::set_options(tid, OPTIONS | libc::PTRACE_O_SUSPEND_SECCOMP).is_err()
        {
            return Err(io::Error::other(
                "a seccomp filter might kill it for a system call of ours; run as root",
            ));
        }
        ptrace::set_signal_mask(tid, u64::MAX)?;
        Ok(Injector {
            tid,
            memory,
            stops,
            gadget,
            registers,
            mask,
            suspended_seccomp,
            swallowed_stop: false,
            kept_signal: 0,
        })
    }

    /// For a thread that has stopped for `signal`: our first call passes it on. It is blocked by then, so the kernel
    /// queues it again with all its details.
    pub fn keep_signal(&mut self, signal: i32) {
        self.kept_signal = signal;
    }

    /// The result is the kernel's: a failure of the call itself is a negative errno, not an `Err`.
    pub fn syscall(&mut self, number: i64, arguments: [u64; 6]) -> io::Result<i64> {
        if self.stops.has(self.tid) {
            return Err(io::Error::from_raw_os_error(libc::ESRCH));
        }
        let mut registers = self.registers;
        registers.prepare_syscall(self.gadget, number, arguments);
        ptrace::set_registers(self.tid, &registers)?;
        self.run_to_syscall_stop()?;
        self.run_to_syscall_stop()?;
        Ok(ptrace::registers(self.tid)?.rax as i64)
    }

    /// Runs a call, and turns its failure into an error.
    pub fn call(&mut self, number: i64, arguments: &[u64]) -> io::Result<u64> {
        let all = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
        match self.syscall(number, all)? {
            result @ -4095..0 => Err(io::Error::from_raw_os_error(-result as i32)),
            result => Ok(result as u64),
        }
    }

    /// Lends `bytes` to the calls in `work`, below the thread's stack, and leaves in them what those wrote. The
    /// stack gets its old contents back: a small one may have other data beneath it.
    pub fn with_bytes<T>(
        &mut self,
        bytes: &mut [u8],
        work: impl FnOnce(&mut Self, u64) -> io::Result<T>,
    ) -> io::Result<T> {
        let addr = self
            .registers
            .rsp
            .wrapping_sub(RED_ZONE + bytes.len() as u64)
            & !15;
        let old = self
            .memory
            .bytes(addr..addr.saturating_add(bytes.len() as u64))?;
        self.memory.write(addr, bytes)?;
        let result = work(self, addr);
        self.memory.read(addr, bytes)?;
        self.memory.write(addr, &old)?;
        result
    }

    /// Maps new memory into both the thread's process and ours, leaving no descriptor behind. Returns its address
    /// in the target.
    pub fn share(&mut self, bytes: usize) -> io::Result<(u64, Shared)> {
        let create = |this: &mut Self, name| {
            this.call(libc::SYS_memfd_create, &[name, libc::MFD_CLOEXEC.into()])
        };
        let fd = self.with_bytes(&mut b"stepdiff\0".to_owned(), create)?;
        let mut map = || {
            let file = File::options()
                .read(true)
                .write(true)
                .open(procfs::path(self.tid, &format!("fd/{fd}")))?;
            file.set_len(bytes as u64)?;
            let ours = Shared::map(&file, bytes)?;
            let protection = (libc::PROT_READ | libc::PROT_WRITE) as u64;
            Ok((
                self.call(
                    libc::SYS_mmap,
                    &[0, bytes as u64, protection, libc::MAP_SHARED as u64, fd],
                )?,
                ours,
            ))
        };
        let mapped = map();
        self.call(libc::SYS_close, &[fd])?;
        mapped
    }

    fn run_to_syscall_stop(&mut self) -> io::Result<()> {
        loop {
            ptrace::resume(
                self.tid,
                Resume::ToSyscall,
                std::mem::take(&mut self.kept_signal),
            )?;
            match self.stops.next_of(self.tid)? {
                Stop::Syscall => return Ok(()),
                Stop::Interrupted | Stop::Group => {}
                Stop::Signal(libc::SIGSTOP) => self.swallowed_stop = true,
                Stop::Signal(signal) => {
                    return Err(io::Error::other(format!(
                        "a call of ours raised signal {signal}"
                    )));
                }
                stop => {
                    self.stops.put_back(self.tid, stop);
                    return Err(io::Error::from_raw_os_error(libc::ESRCH));
                }
            }
        }
    }
}

impl Drop for Injector<'_> {
    fn drop(&mut self) {
        if self.stops.has(self.tid) {
            return;
        }
        // Each of these fails only if the thread has been killed.
        let _ = ptrace::set_registers(self.tid, &self.registers);
        let _ = ptrace::set_signal_mask(self.tid, self.mask);
        if self.suspended_seccomp {
            let _ = ptrace::set_options(self.tid, OPTIONS);
        }
        if self.swallowed_stop {
            let _ = ptrace::signal_thread(self.tid, libc::SIGSTOP);
        }
        let _ = ptrace::interrupt(self.tid);
    }
}

fn has_own_filter(tid: i32) -> bool {
    let filters = |tid| {
        Status::of(tid).map(|status| (status.number("Seccomp"), status.number("Seccomp_filters")))
    };
    match filters(tid) {
        Some((Some(1..), _)) => filters(tid) != filters(std::process::id() as i32),
        _ => false,
    }
}

//! Making a stopped thread run system calls of ours.
//!
//! The thread runs a system-call instruction that its process already has, with all signals
//! blocked, and then gets its registers and mask back. It must be at a stop from which it would
//! return to user code: not at the entry of a system call, nor at an event within one. A signal that
//! it was about to receive is discarded, unless `keep_signal` is called.
//!
//! A seccomp filter may answer a call that the program never makes by killing it. So a thread with
//! a filter of its own is used only if the kernel lets us suspend that.

use super::memory::Memory;
use super::stops::{OPTIONS, Stop, Stops, thread_is_gone};
use crate::arch::{self, RED_ZONE_BYTES, Registers};
use crate::attach::sys::process;
use crate::attach::sys::ptrace::{self, Resume};
use crate::attach::sys::shared::SharedMemory;
use crate::base::procfs;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use std::rc::Rc;
use std::time::Duration;
use std::{fs::File, io};

/// Once a stop is requested, a thread that takes longer than this over a call of ours is given up.
/// One in a frozen cgroup would never finish.
const PATIENCE_WHEN_LEAVING: Duration = Duration::from_secs(1);
/// The stack pointer is a multiple of this at a call, and no argument needs more.
const STACK_ALIGNMENT: u64 = 16;

/// A stopped thread that can be made to run system calls.
pub struct Injectable<'s> {
    pub tid: i32,
    pub memory: Rc<Memory>,
    pub has_own_filter: bool,
    pub stops: &'s mut Stops,
}

impl Injectable<'_> {
    /// Runs the calls of `work`, and puts the thread back as it was. Its next stop is then
    /// `Interrupted` or `Group`. On the way through that stop the kernel restarts a call that the
    /// thread was in, and takes up a group stop again.
    pub fn inject<T>(
        &mut self,
        work: impl FnOnce(&mut Injector) -> io::Result<T>,
    ) -> io::Result<T> {
        let tid = self.tid;
        let (registers, mask) = (ptrace::registers(tid)?, ptrace::signal_mask(tid)?);
        let instruction = self.memory.syscall_instruction(tid)?;
        if self.has_own_filter
            && ptrace::set_options(tid, OPTIONS | libc::PTRACE_O_SUSPEND_SECCOMP).is_err()
        {
            return Err(io::Error::other(
                "a seccomp filter might kill it for a system call of ours; run as root, \
                 under no filter",
            ));
        }
        let mut injector = Injector {
            tid,
            memory: &self.memory,
            stops: self.stops,
            instruction,
            registers,
            mask,
            suspended_seccomp: self.has_own_filter,
            signal_to_pass: 0,
            is_lost: false,
        };
        ptrace::set_signal_mask(tid, u64::MAX)?;
        work(&mut injector)
    }
}

/// A thread that is running calls of ours. Dropping this puts the thread back as it was.
pub struct Injector<'a> {
    pub tid: i32,
    pub memory: &'a Memory,
    stops: &'a mut Stops,
    /// The address of the system-call instruction.
    instruction: u64,
    /// What the thread will go on with. In the mask, bit 0 is signal 1.
    pub registers: Registers,
    pub mask: u64,
    suspended_seccomp: bool,
    /// Passed on the next time that the thread is resumed.
    signal_to_pass: i32,
    /// It has been killed, and its id may even be another thread's by now.
    is_lost: bool,
}

impl Injector<'_> {
    /// For a thread that has stopped for `signal`: our first call passes it on. It is blocked by
    /// then, so the kernel queues it again with all its details.
    pub fn keep_signal(&mut self, signal: i32) {
        self.signal_to_pass = signal;
    }

    /// Runs a call. The result is the kernel's: if the call itself fails, it is a negative errno.
    pub fn syscall(&mut self, number: i64, arguments: [u64; 6]) -> io::Result<i64> {
        if self.is_lost || self.stops.has(self.tid) {
            return Err(thread_is_gone());
        }
        let mut registers = self.registers;
        registers.prepare_syscall(self.instruction, number, arguments);
        ptrace::set_registers(self.tid, &registers)?;
        // To the entry of the call, and then to its exit.
        self.run_to_syscall_stop()?;
        self.run_to_syscall_stop()?;
        let result = ptrace::registers(self.tid)?.syscall_result();
        tracing::trace!(tid = self.tid, number, result, "injected a call");
        Ok(result)
    }

    /// Runs a call with up to six arguments, and turns its failure into an error.
    pub fn call(&mut self, number: i64, arguments: &[u64]) -> io::Result<u64> {
        let mut all = [0; 6];
        all[..arguments.len()].copy_from_slice(arguments);
        let result = self.syscall(number, all)?;
        match arch::syscalls::error_number(result) {
            Some(errno) => Err(io::Error::from_raw_os_error(errno)),
            None => Ok(result as u64),
        }
    }

    /// Puts `bytes` below the thread's stack for the calls in `work`, which is given their address,
    /// and leaves in them what those calls wrote. The stack gets its old contents back, since a
    /// small one may have other data beneath it.
    pub fn with_bytes<T>(
        &mut self,
        bytes: &mut [u8],
        work: impl FnOnce(&mut Self, u64) -> io::Result<T>,
    ) -> io::Result<T> {
        let len = bytes.len() as u64;
        let lowest = self.registers.sp().wrapping_sub(RED_ZONE_BYTES + len);
        let addr = lowest - lowest % STACK_ALIGNMENT;
        let old = self.memory.bytes(addr..addr.saturating_add(len))?;
        self.memory.write(addr, bytes)?;
        let result = work(self, addr);
        let read = self.memory.read(addr, bytes);
        let restored = self.memory.write(addr, &old);
        let value = result?;
        read.and(restored)?;
        Ok(value)
    }

    /// Gives the thread an empty memory file for the calls in `work`, which is given its descriptor.
    pub fn with_memory_file<T>(
        &mut self,
        work: impl FnOnce(&mut Self, u64) -> io::Result<T>,
    ) -> io::Result<T> {
        let flags = u64::from(libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING);
        let fd = self.with_bytes(&mut b"stepdiff\0".to_owned(), |this, name| {
            this.call(libc::SYS_memfd_create, &[name, flags])
        })?;
        let result = work(self, fd);
        self.call(libc::SYS_close, &[fd])?;
        result
    }

    /// Opens a memory file of the thread's on our side, and fixes its size. The thread is not asked
    /// to do that, as its own limit on the size of files might kill it.
    pub fn size_memory_file(&self, fd: u64, bytes: u64) -> io::Result<File> {
        let path = procfs::path(self.tid, &format!("fd/{fd}"));
        let file = File::options().read(true).write(true).open(path)?;
        file.set_len(bytes)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
        Ok(file)
    }

    /// Maps new memory into both the thread's process and ours, leaving no descriptor behind.
    /// Returns its address in the target, which is `hint` if that is free and not 0.
    pub fn share(&mut self, hint: u64, bytes: usize) -> io::Result<(u64, SharedMemory)> {
        self.with_memory_file(|this, fd| {
            let ours = SharedMemory::map(&this.size_memory_file(fd, bytes as u64)?, bytes)?;
            let protection = (libc::PROT_READ | libc::PROT_WRITE) as u64;
            let arguments = [hint, bytes as u64, protection, libc::MAP_SHARED as u64, fd];
            Ok((this.call(libc::SYS_mmap, &arguments)?, ours))
        })
    }

    /// Takes a mapping of ours out of the memory that the process has locked, which is limited. After
    /// `mlockall` that includes ours, and with `MCL_FUTURE` also those that we make later.
    pub fn unlock(&mut self, addr: u64, bytes: u64) -> io::Result<()> {
        let locked = procfs::status(self.tid).and_then(|status| status.vmlck);
        if locked.is_some_and(|kibibytes| kibibytes > 0) {
            // If the call is refused, the memory stays locked.
            self.syscall(libc::SYS_munlock, [addr, bytes, 0, 0, 0, 0])?;
        }
        Ok(())
    }

    fn run_to_syscall_stop(&mut self) -> io::Result<()> {
        let mut is_given_up = false;
        loop {
            let signal = std::mem::take(&mut self.signal_to_pass);
            ptrace::resume(self.tid, Resume::ToSyscall, signal)?;
            match self.next_stop(&mut is_given_up)? {
                Stop::Syscall => return Ok(()),
                Stop::Interrupted | Stop::Group if is_given_up => {
                    return Err(io::Error::other("it does not run, and may be frozen"));
                }
                // The thread finishes our calls first, and joins the group stop afterwards.
                Stop::Interrupted | Stop::Group => {}
                // It cannot be blocked, and sending it again later would undo a SIGCONT.
                Stop::Signal(libc::SIGSTOP) => self.signal_to_pass = libc::SIGSTOP,
                Stop::Signal(signal) => {
                    return Err(io::Error::other(format!(
                        "a call of ours raised signal {signal}"
                    )));
                }
                stop => {
                    self.is_lost = true;
                    self.stops.put_back(self.tid, stop);
                    return Err(thread_is_gone());
                }
            }
        }
    }

    /// If the thread takes too long while we are asked to leave, it is interrupted.
    fn next_stop(&mut self, is_given_up: &mut bool) -> io::Result<Stop> {
        let tid = self.tid;
        let stop = self.stops.next_unless(tid, |waited| {
            if waited > PATIENCE_WHEN_LEAVING && process::stop_signal().is_some() {
                *is_given_up = ptrace::interrupt(tid).is_ok();
            }
            false
        });
        self.is_lost = stop.is_err();
        stop?.ok_or_else(thread_is_gone)
    }
}

impl Drop for Injector<'_> {
    fn drop(&mut self) {
        if self.is_lost || self.stops.has(self.tid) {
            return;
        }
        // Each of these fails only if the thread has been killed.
        let _ = ptrace::set_registers(self.tid, &self.registers);
        let _ = ptrace::set_signal_mask(self.tid, self.mask);
        if self.suspended_seccomp {
            let _ = ptrace::set_options(self.tid, OPTIONS);
        }
        let _ = ptrace::interrupt(self.tid);
    }
}

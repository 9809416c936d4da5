//! Which memory a system call has filled, and which it has sent out.

use crate::arch::syscalls::{self, SECONDS_CALL, is_error};
use crate::base::{Bytes, procfs};
use crate::trace::steps::{MemoryRegion, SteppedCall};
use crate::vars::Machine;
use ::procfs::process::Syscall as ProcSyscall;
use std::mem::offset_of;
use std::ops::Range;

/// Of a longer region only the start is kept. Buffers and most mapped files are shorter.
const MAX_REGION_BYTES: u64 = 4 << 20;
/// Once a run has moved this much, only the addresses of its regions are kept.
const MAX_KEPT_BYTES: u64 = 64 << 20;
/// The kernel's own limit on the parts of one `readv` or `writev`.
const MAX_VECTORS: u64 = 1024;
/// The sizes of the kernel's `struct sigaction`, its set of signals and its `struct termios`. The C
/// library's types of those names are larger.
const SIGNAL_ACTION_BYTES: u64 = 32;
const SIGNAL_SET_BYTES: u64 = 8;
const TERMINAL_BYTES: u64 = 36;

#[derive(Default)]
pub struct CallReader {
    kept_bytes: u64,
}

impl CallReader {
    /// Reads what `stack_at_exec` has found.
    pub fn exec(&mut self, stack: Range<u64>, thread: &dyn Machine) -> SteppedCall {
        SteppedCall {
            number: libc::SYS_execve,
            received: vec![self.region(stack, thread)],
            ..SteppedCall::default()
        }
    }

    /// Fills in a call that has returned.
    pub fn complete(&mut self, call: &mut SteppedCall, result: i64, thread: &dyn Machine) {
        call.result = Some(result);
        if is_error(result) {
            return;
        }
        let result = result as u64;
        let [_, buffer, count, flags, ..] = call.arguments;
        match call.number {
            libc::SYS_write | libc::SYS_pwrite64 | libc::SYS_sendto => {
                call.sent = vec![self.region(span(buffer, result), thread)];
            }
            libc::SYS_writev | libc::SYS_pwritev => {
                call.sent = self.vectors(buffer, count, result, thread);
            }
            libc::SYS_readv | libc::SYS_preadv => {
                call.received = self.vectors(buffer, count, result, thread);
            }
            libc::SYS_mmap => {
                let range = span(result, buffer);
                // The loader maps the libraries before the first step.
                let is_data = flags & libc::MAP_ANONYMOUS as u64 == 0 && call.position > 0;
                if is_data {
                    call.received = vec![self.region(range, thread)];
                } else {
                    call.cleared = Some(range);
                }
            }
            libc::SYS_mremap if result != call.arguments[0] => {
                call.cleared = Some(span(result, count));
            }
            libc::SYS_madvise if count == libc::MADV_DONTNEED as u64 => {
                call.cleared = Some(span(call.arguments[0], buffer));
            }
            libc::SYS_recvmsg => {
                let field = |offset: usize| thread.read_word(buffer.wrapping_add(offset as u64));
                let array = field(offset_of!(libc::msghdr, msg_iov));
                let count = field(offset_of!(libc::msghdr, msg_iovlen));
                if let (Some(array), Some(count)) = (array, count) {
                    call.received = self.vectors(array, count, result, thread);
                }
            }
            _ => {
                if let Some((addr, len)) = filled(call, result)
                    && addr != 0
                {
                    call.received = vec![self.region(span(addr, len), thread)];
                }
            }
        }
    }

    /// The parts of an array of `iovec` that `moved` bytes have filled or emptied.
    fn vectors(
        &mut self,
        array: u64,
        count: u64,
        mut moved: u64,
        thread: &dyn Machine,
    ) -> Vec<MemoryRegion> {
        let mut regions = Vec::new();
        for index in 0..count.min(MAX_VECTORS) {
            let vector = array.wrapping_add(index * size_of::<libc::iovec>() as u64);
            let addr = thread.read_word(vector);
            let len = thread.read_word(vector.wrapping_add(size_of::<u64>() as u64));
            let (Some(addr), Some(len)) = (addr, len) else {
                break;
            };
            let len = len.min(moved);
            moved -= len;
            regions.push(self.region(span(addr, len), thread));
        }
        regions
    }

    fn region(&mut self, range: Range<u64>, thread: &dyn Machine) -> MemoryRegion {
        let len = range.end.saturating_sub(range.start);
        let len = len
            .min(MAX_REGION_BYTES)
            .min(MAX_KEPT_BYTES - self.kept_bytes);
        let mut bytes = vec![0; len as usize];
        if thread.read(range.start, &mut bytes).is_none() {
            bytes.clear();
        }
        self.kept_bytes += bytes.len() as u64;
        MemoryRegion {
            range,
            bytes: Bytes(bytes),
        }
    }
}

/// For a process that is stopped at the end of an exec: where the count of its arguments, the pointers
/// and the strings lie. `why` may have put them elsewhere than the kernel did.
pub fn stack_at_exec(pid: i32) -> Option<Range<u64>> {
    let start = match procfs::syscall(pid).ok()? {
        ProcSyscall::Blocked { stack_pointer, .. } => stack_pointer,
        _ => return None,
    };
    let maps = procfs::maps(pid).ok()?;
    let stack = maps.iter().find(|map| map.range.contains(&start))?;
    Some(start..stack.range.end)
}

fn span(addr: u64, len: u64) -> Range<u64> {
    addr..addr.saturating_add(len)
}

/// The address and length of the one buffer that a call fills.
fn filled(call: &SteppedCall, result: u64) -> Option<(u64, u64)> {
    fn whole<T>(addr: u64) -> (u64, u64) {
        (addr, size_of::<T>() as u64)
    }
    let [first, second, third, fourth, fifth, _] = call.arguments;
    Some(match call.number {
        libc::SYS_read | libc::SYS_pread64 | libc::SYS_recvfrom | libc::SYS_getdents64 => {
            (second, result)
        }
        libc::SYS_getrandom | libc::SYS_getcwd => (first, result),
        libc::SYS_readlinkat | libc::SYS_sched_getaffinity => (third, result),
        libc::SYS_getgroups => (second, result * size_of::<libc::gid_t>() as u64),
        libc::SYS_fstat => whole::<libc::stat>(second),
        libc::SYS_newfstatat => whole::<libc::stat>(third),
        libc::SYS_statx => whole::<libc::statx>(fifth),
        libc::SYS_statfs | libc::SYS_fstatfs => whole::<libc::statfs>(second),
        libc::SYS_uname => whole::<libc::utsname>(first),
        libc::SYS_sysinfo => whole::<libc::sysinfo>(first),
        libc::SYS_clock_gettime => whole::<libc::timespec>(second),
        libc::SYS_gettimeofday => whole::<libc::timeval>(first),
        libc::SYS_wait4 => whole::<libc::c_int>(second),
        libc::SYS_waitid => whole::<libc::siginfo_t>(third),
        libc::SYS_prlimit64 => whole::<libc::rlimit>(fourth),
        libc::SYS_pipe2 => whole::<[libc::c_int; 2]>(first),
        libc::SYS_rt_sigaction => (third, SIGNAL_ACTION_BYTES),
        libc::SYS_rt_sigprocmask => (third, SIGNAL_SET_BYTES),
        libc::SYS_ioctl if second == libc::TCGETS => (third, TERMINAL_BYTES),
        libc::SYS_ioctl if second == libc::TIOCGWINSZ => whole::<libc::winsize>(third),
        number if Some(number) == SECONDS_CALL => whole::<libc::time_t>(first),
        // Not every architecture has a number for each of these.
        number => match &*syscalls::name(number) {
            "poll" | "ppoll" => (
                first,
                second.saturating_mul(size_of::<libc::pollfd>() as u64),
            ),
            "epoll_wait" | "epoll_pwait" => {
                (second, result * size_of::<libc::epoll_event>() as u64)
            }
            _ => return None,
        },
    })
}

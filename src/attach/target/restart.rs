//! System calls that a stop of ours has interrupted.
//!
//! The kernel restarts most calls by itself. Some fail with EINTR at any stop, and under ptrace
//! even at a signal that is ignored. We have those restart too, unless a handler runs, which is
//! what the program would have seen without us.

use crate::arch::{self, Registers};
use crate::attach::sys::ptrace;
use std::io;

/// The kernel's own result for "restart unless a handler runs". No program ever sees it.
const ERESTARTNOHAND: i64 = 514;
/// From `ERESTART_RESTARTBLOCK` to `ERESTARTSYS`, negated as in a result.
const RESTART_RESULTS: std::ops::RangeInclusive<i64> = -516..=-512;

/// The calls that the kernel does not restart: those that wait with a time-out of their own, and all
/// that can wait on a socket, which may have one.
const NOT_RESTARTED: [i64; 24] = [
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_io_getevents,
    libc::SYS_io_uring_enter,
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_preadv2,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_pwritev2,
    libc::SYS_sendfile,
    libc::SYS_splice,
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_connect,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_recvmmsg,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_sendmmsg,
];

/// Has a call that failed with EINTR restart. Returns whether it changed anything.
pub fn hide_interruption(tid: i32, registers: &mut Registers) -> io::Result<bool> {
    let Some(number) = registers.syscall_number() else {
        return Ok(false);
    };
    if registers.syscall_result() != -i64::from(libc::EINTR) {
        return Ok(false);
    }
    if !NOT_RESTARTED.contains(&number) && !arch::OLDER_CALLS_NOT_RESTARTED.contains(&number) {
        return Ok(false);
    }
    registers.set_syscall_result(-ERESTARTNOHAND);
    ptrace::set_registers(tid, registers)?;
    Ok(true)
}

/// Whether the kernel has interrupted a call, and may run it again.
pub fn is_restarting(registers: &Registers) -> bool {
    registers.syscall_number().is_some() && RESTART_RESULTS.contains(&registers.syscall_result())
}

/// Whether the thread is about to repeat a `connect`. Its exit then needs `mend_connect`.
pub fn is_restarted_connect(registers: &Registers) -> bool {
    registers.syscall_number() == Some(libc::SYS_connect)
        && registers.syscall_result() == -ERESTARTNOHAND
}

/// At the exit of a repeated `connect`. The kernel takes it for a second attempt, and so calls its
/// time-out EALREADY, where the first attempt would have got EINPROGRESS.
pub fn mend_connect(tid: i32, registers: &mut Registers) -> io::Result<()> {
    if registers.syscall_result() == -i64::from(libc::EALREADY) {
        registers.set_syscall_result(-i64::from(libc::EINPROGRESS));
        ptrace::set_registers(tid, registers)?;
    }
    Ok(())
}

//! System calls that a stop of ours has interrupted.

use crate::attach::sys::ptrace;
use crate::attach::sys::ptrace::Registers;
use std::io;

const ERESTARTNOHAND: i64 = 514;

/// Some calls fail with EINTR at any stop, and under ptrace at a signal that is ignored. This has them restart
/// unless a handler runs, which is what the program would have seen without us. Returns whether it changed anything.
pub fn hide_interruption(tid: i32, registers: &mut Registers) -> io::Result<bool> {
    const AFFECTED: [i64; 21] = [
        libc::SYS_epoll_wait,
        libc::SYS_epoll_pwait,
        libc::SYS_epoll_pwait2,
        libc::SYS_rt_sigtimedwait,
        libc::SYS_semop,
        libc::SYS_semtimedop,
        libc::SYS_io_getevents,
        libc::SYS_io_uring_enter,
        libc::SYS_read,
        libc::SYS_readv,
        libc::SYS_write,
        libc::SYS_writev,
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
    let interrupted = registers.rax as i64 == -i64::from(libc::EINTR)
        && AFFECTED.contains(&(registers.orig_rax as i64));
    if interrupted {
        registers.rax = -ERESTARTNOHAND as u64;
        ptrace::set_registers(tid, registers)?;
    }
    Ok(interrupted)
}

/// Whether the kernel has interrupted a call, and may run it again.
pub fn is_restarting(registers: &Registers) -> bool {
    registers.orig_rax as i64 >= 0 && (-516..=-512).contains(&(registers.rax as i64))
}

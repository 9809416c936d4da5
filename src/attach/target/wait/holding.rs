//! Tries out whether an exec can be held and its thread seized meanwhile.
//!
//! Older kernels ask fanotify with the thread's credentials locked, and `PTRACE_SEIZE` needs that lock. Distributions
//! move such changes between versions, so a child of ours runs a file in memory, and we try.

use crate::attach::sys::helper;
use crate::base::procfs::Stat;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::fanotify::{EventFFlags, Fanotify, InitFlags, MarkFlags, MaskFlags};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::ptrace;
use nix::unistd::{Pid, gettid};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Obstacle {
    #[error("catching it for certain needs root, or CAP_SYS_ADMIN and CAP_SYS_PTRACE")]
    Privilege,
    #[error(
        "catching it for certain needs CAP_SYS_ADMIN and CAP_SYS_PTRACE, which root lacks here; grant them to the container"
    )]
    Confined,
    #[error("this kernel lacks fanotify's permission events for exec")]
    NoFanotify,
    #[error("this kernel cannot attach to a process that waits in exec, as Linux 6.8 can")]
    SeizeBlocks,
    #[error("fanotify failed: {0}")]
    Failed(String),
}

impl From<Errno> for Obstacle {
    fn from(errno: Errno) -> Obstacle {
        match errno {
            Errno::EPERM if nix::unistd::geteuid().is_root() => Obstacle::Confined,
            Errno::EPERM => Obstacle::Privilege,
            Errno::ENOSYS | Errno::EINVAL => Obstacle::NoFanotify,
            other => Obstacle::Failed(other.desc().to_owned()),
        }
    }
}

pub fn listener() -> Result<Fanotify, Errno> {
    let class =
        InitFlags::FAN_CLASS_CONTENT | InitFlags::FAN_REPORT_TID | InitFlags::FAN_UNLIMITED_QUEUE;
    let files = EventFFlags::O_RDONLY | EventFFlags::O_CLOEXEC | EventFFlags::O_NONBLOCK;
    Fanotify::init(
        class | InitFlags::FAN_CLOEXEC | InitFlags::FAN_NONBLOCK,
        files,
    )
}

pub fn can_hold() -> Result<(), Obstacle> {
    let fanotify = listener()?;
    let file = memfd_create("stepdiff-trial", MFdFlags::MFD_CLOEXEC)?;
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    fanotify.mark(
        MarkFlags::FAN_MARK_ADD,
        MaskFlags::FAN_OPEN_EXEC_PERM,
        nix::fcntl::AT_FDCWD,
        Some(&*path),
    )?;
    let child = helper::Child::fork(&[file.as_fd()], || {
        let _ = nix::unistd::fexecve(&file, &[c"trial"], &[c""; 0]);
    })?;
    while poll(&mut [PollFd::new(fanotify.as_fd(), PollFlags::POLLIN)], 5u8) != Ok(1) {
        if child.has_ended() {
            // Files in memory may not be run here. If seizing does block, the doorman's deadline ends it.
            return Ok(());
        }
    }
    try_seizing(child.pid(), fanotify)
}

fn try_seizing(pid: Pid, fanotify: Fanotify) -> Result<(), Obstacle> {
    let seizer = AtomicI32::new(0);
    std::thread::scope(|scope| {
        let seizing = scope.spawn(|| {
            seizer.store(gettid().as_raw(), Ordering::SeqCst);
            let seized = ptrace::seize(pid, ptrace::Options::empty());
            seizer.store(0, Ordering::SeqCst);
            seized
        });
        // Time would tell nothing on a loaded machine, but the thread sleeps only if it waits for the lock.
        let asleep = || {
            let tid = seizer.load(Ordering::SeqCst);
            Stat::of(tid).is_some_and(|stat| stat.field(3) == Some("S"))
                && seizer.load(Ordering::SeqCst) == tid
        };
        let mut blocks = false;
        while !blocks && !seizing.is_finished() {
            std::thread::sleep(Duration::from_micros(200));
            blocks = asleep();
        }
        drop(fanotify);
        match seizing.join() {
            _ if blocks => Err(Obstacle::SeizeBlocks),
            Ok(Err(errno)) => Err(errno.into()),
            _ => Ok(()),
        }
    })
}

//! Forking helpers that run no new program.

use crate::base::procfs;
use nix::errno::Errno;
use nix::unistd::{ForkResult, Pid};
use std::os::fd::{AsRawFd, BorrowedFd};

/// Killed and reaped when dropped.
pub struct Child(Pid);

impl Child {
    /// Runs `work` in a child. It may allocate, but must take no other lock: our other threads are not there.
    pub fn fork(work: impl FnOnce()) -> Result<Child, Errno> {
        fork(work).map(Child)
    }

    pub fn pid(&self) -> Pid {
        self.0
    }

    pub fn has_ended(&self) -> bool {
        !procfs::is_alive(self.0.as_raw())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if !self.has_ended() {
            let _ = nix::sys::signal::kill(self.0, nix::sys::signal::SIGKILL);
        }
        reap(self.0);
    }
}

/// Runs `work` as `Child::fork` does, but in a session of its own, and as no child of ours.
pub fn detach(work: impl FnOnce()) -> Result<(), Errno> {
    let between = fork(|| {
        let _ = nix::unistd::setsid();
        let _ = fork(work);
    })?;
    reap(between);
    Ok(())
}

/// For a forked child, which never returns to the code that owns the other descriptors.
pub fn close_all_but(kept: &[BorrowedFd<'_>]) {
    let open = std::fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .flatten();
    let open: Vec<i32> = open
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    for fd in open
        .into_iter()
        .filter(|&fd| kept.iter().all(|kept| kept.as_raw_fd() != fd))
    {
        // SAFETY: the owners of these descriptors are in frames that the child leaves only by `_exit`.
        unsafe { libc::close(fd) };
    }
}

fn fork(work: impl FnOnce()) -> Result<Pid, Errno> {
    // SAFETY: the C library keeps its allocator usable across fork, and `work` takes no other lock.
    match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => {
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
            // SAFETY: it takes no pointers, and skips the exit handlers, which belong to the parent.
            unsafe { libc::_exit(0) }
        }
    }
}

fn reap(child: Pid) {
    // SAFETY: a null status is allowed.
    while unsafe { libc::waitpid(child.as_raw(), std::ptr::null_mut(), 0) } < 0
        && Errno::last() == Errno::EINTR
    {}
}

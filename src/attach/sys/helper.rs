//! Forking helpers that run no new program.
//!
//! A helper has a copy of our memory, and only the thread that forked. To that thread the others
//! look as if they had been suspended for ever, which safe Rust allows. So what they had locked
//! stays locked: a helper that printed or logged could hang, though it could corrupt nothing.
//! Allocation works, because the C library takes its allocator's locks around `fork`.
//!
//! A helper keeps only the descriptors that it is given. Any other could keep a pipe, a lock or a
//! fanotify group open after we have closed it.

use crate::base::procfs;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::sys::stat::Mode;
use nix::unistd::{ForkResult, Pid};
use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// A helper that is our child. It is killed and reaped when dropped.
pub struct Child(Pid);

impl Child {
    /// Runs `work` in a child in which only the descriptors in `kept` still work.
    pub fn fork(kept: &[BorrowedFd<'_>], work: impl FnOnce()) -> Result<Child, Errno> {
        let child = fork(|| {
            disconnect_all_but(kept);
            work();
        })?;
        Ok(Child(child))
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
        let _ = kill(self.0, Signal::SIGKILL);
        reap(self.0);
    }
}

/// Runs `work` as `Child::fork` does, but in a session of its own, and as no child of ours.
pub fn detach(kept: &[BorrowedFd<'_>], work: impl FnOnce()) -> Result<(), Errno> {
    let intermediate = fork(|| {
        let _ = nix::unistd::setsid();
        disconnect_all_but(kept);
        let _ = fork(work);
    })?;
    reap(intermediate);
    Ok(())
}

/// Starts a thread in a helper, with all signals blocked. If it panics, the helper exits.
///
/// A thread of `std` begins by taking a process-wide lock, to register its stack. Another thread
/// may have had that lock when the helper was forked.
pub fn spawn_thread<F: FnOnce() + Send + 'static>(work: F) -> Result<(), Errno> {
    extern "C" fn start<F: FnOnce()>(work: *mut c_void) -> *mut c_void {
        // SAFETY: this is the box that was leaked below, and no other thread has it.
        let work = unsafe { Box::from_raw(work.cast::<F>()) };
        if catch_unwind(AssertUnwindSafe(work)).is_err() {
            exit_now();
        }
        std::ptr::null_mut()
    }

    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let work = Box::into_raw(Box::new(work));
    let mut thread = 0;
    // SAFETY: `work` may go to another thread and borrows nothing. Either the new thread takes the
    // box, or it was not created and we take the box back.
    let result = unsafe {
        match libc::pthread_create(&mut thread, std::ptr::null(), start::<F>, work.cast()) {
            0 => {
                libc::pthread_detach(thread);
                Ok(())
            }
            error => {
                drop(Box::from_raw(work));
                Err(Errno::from_raw(error))
            }
        }
    };
    mask.thread_set_mask()?;
    result
}

/// Makes the other descriptors refer to something on which every read and write fails.
///
/// Closing them would be unsound: their owners live on in our copy of memory, and would then use
/// whatever is opened next under the same number.
fn disconnect_all_but(kept: &[BorrowedFd<'_>]) {
    let Ok(inert) = nix::fcntl::open("/", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()) else {
        exit_now();
    };
    for fd in procfs::descriptors(std::process::id() as i32) {
        if kept.iter().all(|kept| kept.as_raw_fd() != fd) {
            // SAFETY: the call takes no pointers, and `fd` stays open for whoever owns it.
            unsafe { libc::dup3(inert.as_raw_fd(), fd, libc::O_CLOEXEC) };
        }
    }
}

fn fork(work: impl FnOnce()) -> Result<Pid, Errno> {
    // SAFETY: POSIX allows only async-signal-safe calls in the child of a threaded process, but
    // glibc and musl keep their allocators and threads usable there. The module's theory says why
    // our own locks are no danger. The child never returns, so no destructor runs twice.
    match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => {
            let _ = catch_unwind(AssertUnwindSafe(work));
            exit_now()
        }
    }
}

fn exit_now() -> ! {
    // SAFETY: it takes no pointers. It skips the exit handlers, which belong to the parent.
    unsafe { libc::_exit(0) }
}

fn reap(child: Pid) {
    loop {
        // SAFETY: a null status is allowed.
        let result = unsafe { libc::waitpid(child.as_raw(), std::ptr::null_mut(), 0) };
        if result >= 0 || Errno::last() != Errno::EINTR {
            return;
        }
    }
}

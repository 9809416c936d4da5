//! Tries out whether an exec can be held, and how its thread can be seized.
//!
//! Distributions move such features between versions, so we do not go by the version where we can
//! try. A child of ours runs an empty file in memory, we hold that exec, and a thread seizes it.

use super::locked::Precedence;
use crate::attach::sys::fanotify::ExecGroup;
use crate::attach::sys::{helper, priority::RealTime, ptrace};
use crate::base::procfs;
use ::procfs::KernelVersion;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::{Duration, Instant};

/// The child reaches its exec at once, unless somebody has stopped it.
const CHILD_LIMIT: Duration = Duration::from_secs(30);

/// Why a start cannot be caught for certain.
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
    #[error("catching it for certain needs Linux 5.7")]
    OldKernel,
    #[error(
        "before Linux 6.8, catching it for certain needs real-time priority; grant CAP_SYS_NICE, and run in a cgroup that has real-time bandwidth"
    )]
    NoRealTime,
    #[error("before Linux 6.8, catching it for certain needs --engine rewrite or ptrace")]
    WrongEngine,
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

/// Who seizes a held thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seizer {
    /// The thread that asks for candidates. Only then can a locked exec be caught.
    ThisThread,
    OtherProcess,
}

/// How execs are held on this machine. `locked` explains the word.
#[derive(Clone, Copy, Debug)]
pub struct Holding {
    /// Whether an exec is locked already when it opens the program, as before Linux 6.8.
    pub program_is_locked: bool,
    pub can_seize_locked: bool,
}

pub fn can_hold(seizer: Seizer) -> Result<Holding, Obstacle> {
    let group = ExecGroup::new()?;
    // Before 5.7 the exec's lock also guards `/proc/TID/mem`. Trying that would hang the listener.
    if is_older_than(5, 7) {
        return Err(Obstacle::OldKernel);
    }
    let has_real_time = RealTime::highest().is_ok();
    let program_is_locked = match start_held_exec(&group)? {
        Some(child) => match seize(&child, group) {
            Seizure { blocked: true, .. } if !has_real_time => return Err(Obstacle::NoRealTime),
            Seizure {
                result: Err(error), ..
            } => {
                return Err(Errno::from_raw(error.raw_os_error().unwrap_or(libc::EIO)).into());
            }
            Seizure { blocked, .. } => blocked,
        },
        // If this guess is wrong and seizing blocks, the listener's deadline ends that.
        None => is_older_than(6, 8),
    };
    if program_is_locked && !has_real_time {
        return Err(Obstacle::NoRealTime);
    }
    if program_is_locked && seizer != Seizer::ThisThread {
        return Err(Obstacle::WrongEngine);
    }
    Ok(Holding {
        program_is_locked,
        can_seize_locked: has_real_time && seizer == Seizer::ThisThread,
    })
}

fn is_older_than(major: u8, minor: u8) -> bool {
    KernelVersion::current().is_ok_and(|version| version < KernelVersion::new(major, minor, 0))
}

/// Starts a child that waits in exec until the group is dropped, and then exits at once. Gives
/// `None` if files in memory may not be run here.
fn start_held_exec(group: &ExecGroup) -> Result<Option<helper::Child>, Obstacle> {
    let file = memfd_create("stepdiff-trial", MFdFlags::MFD_CLOEXEC)?;
    group.mark_file(file.as_fd())?;
    let child = helper::Child::fork(&[file.as_fd()], || {
        let _ = nix::unistd::fexecve(&file, &[c"trial"], &[c""; 0]);
    })?;
    let start = Instant::now();
    while poll(&mut [PollFd::new(group.as_fd(), PollFlags::POLLIN)], 5u8) != Ok(1) {
        if child.has_ended() || start.elapsed() > CHILD_LIMIT {
            return Ok(None);
        }
    }
    Ok(Some(child))
}

struct Seizure {
    /// Whether it had to wait for the exec.
    blocked: bool,
    result: io::Result<()>,
}

/// Seizes the child as `locked` describes, and plays the listener's part in that.
fn seize(child: &helper::Child, group: ExecGroup) -> Seizure {
    let pid = child.pid().as_raw();
    // The seizing thread's id while it is in `PTRACE_SEIZE`, and otherwise 0.
    let seizer = AtomicI32::new(0);
    let seize = || {
        let precedence = Precedence::over(pid);
        if let Ok(precedence) = &precedence {
            let _ = precedence.pinning.apply();
        }
        seizer.store(nix::unistd::gettid().as_raw(), Ordering::SeqCst);
        let result = ptrace::seize(pid, 0);
        seizer.store(0, Ordering::SeqCst);
        result
    };
    // Time would tell nothing on a loaded machine, but it sleeps only if it waits for the lock.
    let is_blocked = || {
        let tid = seizer.load(Ordering::SeqCst);
        tid != 0 && procfs::is_asleep(tid) && seizer.load(Ordering::SeqCst) == tid
    };
    std::thread::scope(|scope| {
        let seizing = match std::thread::Builder::new().spawn_scoped(scope, seize) {
            Ok(thread) => thread,
            Err(error) => {
                return Seizure {
                    blocked: false,
                    result: Err(error),
                };
            }
        };
        let mut blocked = false;
        while !blocked && !seizing.is_finished() {
            std::thread::sleep(Duration::from_micros(200));
            blocked = is_blocked();
        }
        drop(group);
        let result = seizing
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        Seizure { blocked, result }
    })
}

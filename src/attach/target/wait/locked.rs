//! Seizing a thread whose exec has locked its credentials, before it runs its first instruction.
//!
//! `PTRACE_SEIZE` needs the thread's `cred_guard_mutex`. Before Linux 6.8 an exec has that mutex
//! whenever it waits for fanotify, and on every kernel it has it while it opens an interpreter. It
//! unlocks it shortly before the new program starts, and fanotify is not asked again after that. A
//! tracer that simply waits for the mutex thus races with the program, and often loses.
//!
//! We let the scheduler decide that race. While the exec is held, its thread and ours are pinned to
//! one processor, and ours takes the highest real-time priority and blocks in `PTRACE_SEIZE`. Once
//! we sleep there, the listener lets the exec go on. Unlocking the mutex wakes us, and the kernel
//! never returns to user space on a processor where a real-time thread waits. So we seize and
//! interrupt the thread first, and give it its processors back before it can look at them.
//!
//! Sending `SIGSTOP` during the exec would be simpler, but the parent can see that stop, and the
//! process would stay stopped if we died. A frozen cgroup would outlast us too. Here our death
//! leaves only the pinning, and the listener undoes that.
//!
//! Not promised: a thread that itself has the highest real-time priority, or that shares no
//! processor with us, is seized a moment after its start. And we wait for the exec to load the
//! program, however slow its file system is.

use crate::attach::sys::priority::RealTime;
use crate::base::procfs;
use nix::errno::Errno;
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

/// To the scheduling calls, the calling thread.
const THIS_THREAD: i32 = 0;

/// A thread's confinement to one processor, and what it takes to undo it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pinning {
    /// The ids that the thread has before and after its exec, where it becomes the process's first.
    ids: [i32; 2],
    processor: usize,
    original: Vec<usize>,
}

impl Pinning {
    pub fn apply(&self) -> Result<(), Errno> {
        set_processors(self.ids[0], &[self.processor])
    }

    /// Does nothing if the thread is not pinned now, as when somebody else has moved it since.
    pub fn undo(&self) {
        for tid in self.ids {
            let Ok(current) = processors(tid) else {
                continue;
            };
            if current == [self.processor] {
                restore_processors(tid, &self.original);
            }
            return;
        }
    }
}

/// While this lives, the calling thread runs on one processor, ahead of all else there.
pub struct Precedence {
    /// Of the other thread, to the same processor. It is the caller's to apply.
    pub pinning: Pinning,
    own_processors: Vec<usize>,
    _priority: RealTime,
}

impl Precedence {
    /// Moves to a processor on which the thread `tid` may run too.
    pub fn over(tid: i32) -> Result<Precedence, Errno> {
        let ids = [tid, procfs::process_of(tid)];
        let original = processors(tid)?;
        let own_processors = processors(THIS_THREAD)?;
        let priority = RealTime::highest()?;
        let mut choices = original.clone();
        // Staying where we are saves a migration.
        let current = sched_getcpu().ok();
        choices.sort_by_key(|&processor| Some(processor) != current);
        for processor in choices {
            if set_processors(THIS_THREAD, &[processor]).is_ok() {
                let pinning = Pinning {
                    ids,
                    processor,
                    original,
                };
                return Ok(Precedence {
                    pinning,
                    own_processors,
                    _priority: priority,
                });
            }
        }
        Err(Errno::EINVAL)
    }
}

impl Drop for Precedence {
    fn drop(&mut self) {
        self.pinning.undo();
        restore_processors(THIS_THREAD, &self.own_processors);
    }
}

fn processors(tid: i32) -> Result<Vec<usize>, Errno> {
    let set = sched_getaffinity(Pid::from_raw(tid))?;
    Ok((0..CpuSet::count())
        .filter(|&processor| set.is_set(processor) == Ok(true))
        .collect())
}

fn set_processors(tid: i32, processors: &[usize]) -> Result<(), Errno> {
    let mut set = CpuSet::new();
    for &processor in processors {
        set.set(processor)?;
    }
    sched_setaffinity(Pid::from_raw(tid), &set)
}

/// The kernel tells only which processors a thread may use now. One that had no affinity of its own
/// should also get those that come online, or join its cpuset, later. So all are tried first.
fn restore_processors(tid: i32, original: &[usize]) {
    let all: Vec<usize> = (0..CpuSet::count()).collect();
    let restored = set_processors(tid, &all).and_then(|()| processors(tid));
    if restored.as_deref() != Ok(original) {
        // It fails only if the thread has been killed.
        let _ = set_processors(tid, original);
    }
}

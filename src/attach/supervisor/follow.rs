//! Threads that are not traced, but seized so that we see what they start. They stop only for
//! signals and for ptrace's events, and nothing in them is changed.

use super::task::Tasks;
use crate::attach::error::Error;
use crate::attach::sys::ptrace::{self, Resume};
use crate::attach::sys::seize::seize;
use crate::attach::target::restart::hide_interruption;
use crate::attach::target::seizing::seize_threads;
use crate::attach::target::stops::{OPTIONS, Stop, Stops};
use crate::base::procfs;
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, PartialEq, Eq)]
enum FollowedState {
    /// It will stop again, and can be let go then.
    Live,
    /// It is exiting or stuck in the kernel, and we do not wait for it.
    Abandoned,
}

#[derive(Default)]
pub struct Followed(FxHashMap<i32, FollowedState>);

impl Followed {
    /// Notes a thread that is our tracee already.
    pub fn add(&mut self, tid: i32) {
        self.0.insert(tid, FollowedState::Live);
    }

    pub fn remove(&mut self, tid: i32) {
        self.0.remove(&tid);
    }

    pub fn has(&self, tid: i32) -> bool {
        self.0.contains_key(&tid)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether any thread is left that we must still let go.
    pub fn has_live(&self) -> bool {
        self.0.values().any(|&state| state == FollowedState::Live)
    }

    /// Stops waiting for the threads. The kernel lets them go when we exit.
    pub fn abandon_all(&mut self) {
        for state in self.0.values_mut() {
            *state = FollowedState::Abandoned;
        }
    }

    pub fn seize_thread(&mut self, tid: i32, stops: &mut Stops) -> Result<(), Error> {
        seize(tid, OPTIONS, || stops.let_threads_end())
            .map_err(|error| Error::of_seize(tid, error))?;
        self.add(tid);
        Ok(())
    }

    /// Seizes all threads of a process, without stopping any. It succeeds if any thread is ours.
    pub fn seize_process(&mut self, pid: i32, stops: &mut Stops) -> Result<(), Error> {
        let seizure = seize_threads(pid, || stops.let_threads_end());
        for &tid in &seizure.seized {
            self.add(tid);
        }
        if !seizure.seized.is_empty() {
            return Ok(());
        }
        match seizure.refusal {
            Some((tid, error)) => Err(Error::of_seize(tid, error)),
            None => Err(Error::NoSuchProcess(pid)),
        }
    }

    /// Asks each thread to stop, so that it can be let go.
    pub fn interrupt_all(&mut self) {
        self.0.retain(|&tid, state| {
            *state == FollowedState::Abandoned || ptrace::interrupt(tid).is_ok()
        });
    }

    /// Whether a followed thread is on its way out of a successful exec for which no event came.
    /// `Watcher::seize_locked` can seize it that late.
    pub fn is_unreported_exec(&self, tid: i32, stop: Stop) -> bool {
        if stop != Stop::Interrupted || !self.has(tid) {
            return false;
        }
        let Ok(registers) = ptrace::registers(tid) else {
            return false;
        };
        let number = registers.syscall_number();
        matches!(number, Some(libc::SYS_execve | libc::SYS_execveat))
            && registers.syscall_result() == 0
    }

    /// Resumes a thread that has stopped, or lets it go unless we are to `keep` following.
    pub fn handle(&mut self, tid: i32, stop: Stop, keep: bool, tasks: &Tasks) {
        match stop {
            Stop::Ended(_) => return self.remove(tid),
            Stop::Exiting => {
                self.0.insert(tid, FollowedState::Abandoned);
                // It fails only if the thread has gone on by itself.
                let _ = ptrace::resume(tid, Resume::Run, 0);
                return;
            }
            Stop::Spawned => {
                // The child's first stop may have been handled already, and so may its end.
                if let Ok(child) = ptrace::event_message(tid).map(|child| child as i32)
                    && !tasks.has(child)
                    && !self.has(child)
                    && procfs::is_our_tracee(child)
                {
                    self.add(child);
                }
            }
            _ => {}
        }
        // These requests fail only if the thread has been killed. It then stays on the books until
        // we hear of its end.
        if let Ok(mut registers) = ptrace::registers(tid) {
            let _ = hide_interruption(tid, &mut registers);
        }
        if !keep && ptrace::resume(tid, Resume::Detach, stop.signal()).is_ok() {
            return self.remove(tid);
        }
        self.0.entry(tid).or_insert(FollowedState::Live);
        let how = if stop == Stop::Group {
            Resume::Listen
        } else {
            Resume::Run
        };
        let _ = ptrace::resume(tid, how, stop.signal());
    }
}

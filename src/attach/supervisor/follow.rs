//! Threads that are not traced, but seized so that we see what they start. They stop only for signals and for
//! ptrace's events, and nothing in them is changed.

use super::Supervisor;
use crate::attach::sys::ptrace::{self, Resume};
use crate::attach::target::restart::hide_interruption;
use crate::attach::target::stops::Stop;
use crate::base::procfs;

#[derive(Clone, Copy, Default)]
pub struct Followed {
    /// It will stop no more, so it can neither be let go nor needs to be.
    pub exiting: bool,
}

impl Supervisor<'_> {
    /// Under a root, any descendant may start what we wait for. Otherwise a thread is seized for one exec.
    fn keeps_following(&self) -> bool {
        !self.leaving && self.options.target.root.is_some() && self.catcher.wants_more()
    }

    /// Whether a followed thread is on its way out of a successful exec for which no event came.
    /// `Watcher::seize_locked` can seize it that late.
    pub(super) fn is_unreported_exec(&self, tid: i32, stop: Stop) -> bool {
        stop == Stop::Interrupted
            && self.followed.contains_key(&tid)
            && ptrace::registers(tid).is_ok_and(|registers| {
                let is_exec = matches!(
                    registers.syscall_number(),
                    Some(libc::SYS_execve | libc::SYS_execveat)
                );
                is_exec && registers.syscall_result() == 0
            })
    }

    pub(super) fn follow(&mut self, tid: i32, stop: Stop) {
        let (how, signal) = match stop {
            Stop::Ended(_) => {
                self.followed.remove(&tid);
                return;
            }
            Stop::Exiting => {
                self.followed.insert(tid, Followed { exiting: true });
                return drop(ptrace::resume(tid, Resume::Run, 0));
            }
            Stop::Spawned => {
                // The child's first stop may have been handled already, and so may its end.
                let child = ptrace::event_message(tid).map_or(0, |child| child as i32);
                if !self.tasks.contains_key(&child) && procfs::is_our_tracee(child) {
                    self.followed.entry(child).or_default();
                }
                (Resume::Run, 0)
            }
            Stop::Signal(signal) => (Resume::Run, signal),
            Stop::Group => (Resume::Listen, 0),
            Stop::Interrupted | Stop::Syscall | Stop::Exec => (Resume::Run, 0),
        };
        // These requests fail only if the thread has been killed, and then it stays on the books until we hear so.
        let _ =
            ptrace::registers(tid).and_then(|mut registers| hide_interruption(tid, &mut registers));
        if !self.keeps_following() && ptrace::resume(tid, Resume::Detach, signal).is_ok() {
            self.followed.remove(&tid);
        } else {
            self.followed.entry(tid).or_default();
            let _ = ptrace::resume(tid, how, signal);
        }
    }

    /// For a stopped thread that is not to be traced.
    pub(super) fn follow_on(&mut self, tid: i32) {
        self.follow(tid, Stop::Interrupted);
    }
}

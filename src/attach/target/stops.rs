//! Waiting for tracees, and what their wait statuses mean.
//!
//! Any thread can be killed at any moment, so no wait for one thread may count on its next stop.
//! The kernel reports the end of a process's first thread only after those of all the others, and
//! holds an exec until they have ended. If they sit in their exit stops meanwhile, both sides wait
//! for ever. So a wait that takes long lets every exiting thread finish.

use crate::attach::sys::{process, ptrace};
use crate::trace::note::Ending;
use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

/// New threads and children are seized too, and stop at their exec and exit.
pub const OPTIONS: i32 = libc::PTRACE_O_TRACESYSGOOD
    | libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_TRACEEXIT;

/// A wait that lasts this long is looked into. A stop that is on its way takes microseconds.
const SLOW_WAIT: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The thread is gone.
    Ended(Ending),
    /// The entry or the exit of a system call.
    Syscall,
    /// This signal is about to be delivered.
    Signal(i32),
    /// The process was stopped by job control.
    Group,
    /// We asked for this stop, or the thread is new, or a group stop has ended.
    Interrupted,
    /// It has made a thread or a child.
    Spawned,
    Exec,
    /// It will run no more code.
    Exiting,
}

impl Stop {
    /// What a status from `waitpid` says.
    pub fn decode(status: i32) -> Stop {
        if libc::WIFEXITED(status) {
            return Stop::Ended(Ending::Exited(libc::WEXITSTATUS(status)));
        }
        if libc::WIFSIGNALED(status) {
            return Stop::Ended(Ending::Killed(libc::WTERMSIG(status)));
        }
        match (status >> 16, libc::WSTOPSIG(status)) {
            (0, ptrace::SYSCALL_TRAP) => Stop::Syscall,
            (0, signal) => Stop::Signal(signal),
            (libc::PTRACE_EVENT_CLONE | libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK, _) => {
                Stop::Spawned
            }
            (libc::PTRACE_EVENT_EXEC, _) => Stop::Exec,
            (libc::PTRACE_EVENT_EXIT, _) => Stop::Exiting,
            (_, libc::SIGTRAP) => Stop::Interrupted,
            _ => Stop::Group,
        }
    }

    /// The signal to pass on when the thread is resumed, or 0.
    pub fn signal(self) -> i32 {
        match self {
            Stop::Signal(signal) => signal,
            _ => 0,
        }
    }
}

/// The error with which ptrace answers for a thread that has been killed.
pub fn thread_is_gone() -> io::Error {
    io::Error::from_raw_os_error(libc::ESRCH)
}

pub fn is_gone(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ESRCH)
}

/// Stops that have been waited for and not yet handled.
#[derive(Default)]
pub struct Stops(VecDeque<(i32, Stop)>);

impl Stops {
    /// The next stop, if there is one. The kernel reports its tracees in a fixed order, so with
    /// `fairly` all that are stopped now are handled before any is asked about again.
    pub fn poll(&mut self, fairly: bool) -> Option<(i32, Stop)> {
        if self.0.is_empty() {
            if !fairly {
                let (tid, status) = ptrace::wait(-1, false).ok()??;
                return Some((tid, Stop::decode(status)));
            }
            self.collect();
        }
        self.0.pop_front()
    }

    /// Waits for the next stop of a thread that is about to stop or to end.
    pub fn next_of(&mut self, tid: i32) -> io::Result<Stop> {
        self.next_unless(tid, |_| false)?.ok_or_else(thread_is_gone)
    }

    /// Waits for one thread's next stop. While that takes long, `gives_up` is asked again and again
    /// with the time that has passed, and `None` is returned once it says so.
    pub fn next_unless(
        &mut self,
        tid: i32,
        mut gives_up: impl FnMut(Duration) -> bool,
    ) -> io::Result<Option<Stop>> {
        let start = Instant::now();
        loop {
            if let Some(stop) = self.take(tid) {
                return Ok(Some(stop));
            }
            if let Some((stopped, status)) = ptrace::wait(-1, false)? {
                self.0.push_back((stopped, Stop::decode(status)));
                continue;
            }
            let waited = start.elapsed();
            if waited >= SLOW_WAIT {
                self.let_exits_finish();
                if !ptrace::exists(tid) {
                    // It has run an exec, and goes on under the id of its process.
                    return Err(thread_is_gone());
                }
                if gives_up(waited) {
                    return Ok(None);
                }
            }
            process::await_child_signal(SLOW_WAIT);
        }
    }

    /// Takes in all stops, and lets every exiting thread finish, so that an exec can go on.
    pub fn let_threads_end(&mut self) {
        self.collect();
        self.let_exits_finish();
    }

    /// Resumes the threads that wait in their exit stops. Their ends are reported as usual.
    fn let_exits_finish(&mut self) {
        self.0.retain(|&(tid, stop)| {
            if stop == Stop::Exiting {
                // It fails only if the thread has gone on by itself.
                let _ = ptrace::resume(tid, ptrace::Resume::Run, 0);
            }
            stop != Stop::Exiting
        });
    }

    /// Takes in all stops that have happened.
    pub fn collect(&mut self) {
        while let Ok(Some((tid, status))) = ptrace::wait(-1, false) {
            self.0.push_back((tid, Stop::decode(status)));
        }
    }

    /// Makes a stop the next to be handled.
    pub fn put_back(&mut self, tid: i32, stop: Stop) {
        self.0.push_front((tid, stop));
    }

    /// Drops the stops of threads that have been let go.
    pub fn forget(&mut self, released: &[i32]) {
        self.0
            .retain(|(tid, stop)| matches!(stop, Stop::Ended(_)) || !released.contains(tid));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a stop of this thread has been taken in and not handled.
    pub fn has(&self, tid: i32) -> bool {
        self.0.iter().any(|(stopped, _)| *stopped == tid)
    }

    fn take(&mut self, tid: i32) -> Option<Stop> {
        let index = self.0.iter().position(|(stopped, _)| *stopped == tid)?;
        let (_, stop) = self.0.remove(index)?;
        Some(stop)
    }
}

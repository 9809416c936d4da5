//! Waiting for tracees, and what their wait statuses mean.

use crate::attach::sys::ptrace;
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
    pub fn decode(status: i32) -> Stop {
        if libc::WIFEXITED(status) {
            return Stop::Ended(Ending::Exited(libc::WEXITSTATUS(status)));
        }
        if libc::WIFSIGNALED(status) {
            return Stop::Ended(Ending::Killed(libc::WTERMSIG(status)));
        }
        match (status >> 16, libc::WSTOPSIG(status)) {
            (0, signal) if signal == libc::SIGTRAP | 0x80 => Stop::Syscall,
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
}

/// Stops that have been waited for and not yet handled.
#[derive(Default)]
pub struct Stops(VecDeque<(i32, Stop)>);

impl Stops {
    /// The next stop, if there is one. The kernel reports its tracees in a fixed order, so with `fairly` all that
    /// are stopped now take their turn before any is asked about again.
    pub fn poll(&mut self, fairly: bool) -> Option<(i32, Stop)> {
        match (self.0.is_empty(), fairly) {
            (true, false) => {
                return ptrace::wait(-1, false)
                    .ok()?
                    .map(|(tid, status)| (tid, Stop::decode(status)));
            }
            (true, true) => _ = self.collect(),
            (false, _) => {}
        }
        self.0.pop_front()
    }

    /// Waits for one thread's next stop. Others are collected meanwhile, as the end of a process's first thread is
    /// reported only after those of the rest.
    pub fn next_of(&mut self, tid: i32) -> io::Result<Stop> {
        loop {
            if let Some((_, stop)) = self.position(tid).and_then(|index| self.0.remove(index)) {
                return Ok(stop);
            }
            self.0
                .extend(ptrace::wait(-1, true)?.map(|(tid, status)| (tid, Stop::decode(status))));
        }
    }

    /// As `next_of`, for a thread that may never stop: one in an endless sleep in the kernel, or in an exec that
    /// changes its id.
    pub fn next_within(&mut self, tid: i32, patience: Duration) -> io::Result<Stop> {
        let start = Instant::now();
        while !self.collect().has(tid) {
            if start.elapsed() > patience {
                return Err(io::ErrorKind::TimedOut.into());
            }
            std::thread::sleep(start.elapsed() / 4);
        }
        self.next_of(tid)
    }

    /// Takes in all stops that have happened.
    pub fn collect(&mut self) -> &mut Stops {
        while let Ok(Some((tid, status))) = ptrace::wait(-1, false) {
            self.0.push_back((tid, Stop::decode(status)));
        }
        self
    }

    /// Makes a stop the next to be handled.
    pub fn put_back(&mut self, tid: i32, stop: Stop) {
        self.0.push_front((tid, stop));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, tid: i32) -> bool {
        self.position(tid).is_some()
    }

    fn position(&self, tid: i32) -> Option<usize> {
        self.0.iter().position(|(stopped, _)| *stopped == tid)
    }
}

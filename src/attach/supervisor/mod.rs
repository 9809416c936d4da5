//! The supervisor: follows processes with ptrace, and serves their sites with traps or with rewritten code.
//!
//! A site is an `int3` that is never lifted, so no thread can slip past it while another is being served. The
//! instruction that it displaced runs in a slot elsewhere. Under the rewrite engine the first hit promotes the whole
//! function instead, and traps remain only where that was refused.
//!
//! A traced thread also stops at each system call. That tells us of new modules before their first instruction,
//! with any dynamic loader; it yields inputs; and it keeps our shadow of the signal state exact, which we need
//! because the kernel resets a blocked or ignored signal when a trap raises it. A seccomp filter could spare us most
//! of those stops, but it can never be removed again.
//!
//! Each stop is decoded once, handled, and answered with one `Next`. A ptrace request can fail at any time because
//! the thread was killed; the handler then gives up, and the thread's end arrives as its next stop.

mod arena;
mod arming;
mod buffers;
mod clock;
mod delivery;
mod follow;
mod gather;
mod hits;
mod lifecycle;
mod pace;
mod promote;
mod signals;
mod space;
mod syscalls;
mod targets;
mod task;

use super::sys::{process, ptrace, ptrace::Resume};
use super::tally::Tally;
use super::target::catching::{Catcher, Catching};
use super::target::launch::Launched;
use super::target::stops::{Stop, Stops};
use super::target::wait::Watcher;
use super::{Error, Options, Outcome, front};
use crate::dwarf::Loader;
use crate::probe::{Needs, Observer};
use crate::trace::note::Ending;
use delivery::Delivery;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustc_hash::FxHashMap;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{io, time::Duration};
use task::Task;

struct Supervisor<'a> {
    options: &'a Options,
    loader: &'a Loader,
    needs: Needs,
    delivery: Delivery<'a>,
    stops: Stops,
    /// The threads that are traced, but for the one whose stop is being handled.
    tasks: FxHashMap<i32, Task>,
    /// Threads that we hold on to only to see what they start.
    followed: FxHashMap<i32, follow::Followed>,
    tasks_begun: u32,
    catcher: Catcher<'a>,
    command: Option<Command>,
    clocks: buffers::Clocks,
    surveys: promote::Surveys,
    tally: Tally,
    seeder: super::target::context::Seeder,
    leaving: bool,
    failure: Option<Error>,
    /// The thread whose next stop must be handled before any other.
    focus: Option<i32>,
    next_sample: u64,
    /// Reused for each trap's record.
    record: Vec<u64>,
}

struct Command {
    launched: Launched,
    ending: Ending,
}

/// What becomes of a thread whose stop has been handled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Next {
    /// It runs on, with this signal if that is not 0.
    Run(i32),
    Step(i32),
    /// It stays in its group stop.
    Listen,
    /// It is no longer a traced task, and whoever says so has seen to it.
    Gone,
}

pub fn trace(
    options: &Options,
    loader: &Loader,
    observer: &mut dyn Observer,
) -> Result<Outcome, Error> {
    let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
    let children = SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), flags)
        .map_err(Error::system("watch children"))?;
    let mut supervisor = Supervisor {
        options,
        loader,
        needs: observer.needs(),
        delivery: Delivery::new(observer, clock::calibrate()),
        stops: Stops::default(),
        tasks: FxHashMap::default(),
        followed: FxHashMap::default(),
        tasks_begun: 0,
        catcher: Catcher::new(&options.target),
        command: None,
        clocks: buffers::Clocks::default(),
        surveys: promote::Surveys::default(),
        tally: Tally::default(),
        seeder: Default::default(),
        leaving: false,
        failure: None,
        focus: None,
        next_sample: 0,
        record: Vec::new(),
    };
    let mut first = true;
    // After a panic the loop is entered again, only to let go.
    while catch_unwind(AssertUnwindSafe(|| {
        supervisor.run(std::mem::take(&mut first), &children)
    }))
    .is_err()
    {
        if matches!(
            supervisor.failure.replace(Error::Panicked),
            Some(Error::Panicked)
        ) {
            break;
        }
        supervisor.delivery.mute();
    }
    supervisor.finish()
}

impl Supervisor<'_> {
    fn run(&mut self, first: bool, children: &SignalFd) {
        if first && let Err(error) = self.start() {
            self.failure = Some(error);
        }
        let mut pace = pace::Pace::default();
        loop {
            if !self.leaving && self.should_leave() {
                self.leave();
            }
            if self.is_finished() {
                return;
            }
            let stop = match self.focus.take() {
                Some(tid) => self.stops.next_of(tid).ok().map(|stop| (tid, stop)),
                None => self.stops.poll(self.tasks.len() + self.followed.len() > 1),
            };
            if let Some((tid, stop)) = stop {
                self.handle(tid, stop);
            }
            let (busy, now) = (stop.is_some() || self.drain_all(), self.nanos());
            if self.focus.is_none() && pace.chores_due(now) {
                pace.did_chores(now, self.chores());
            }
            match pace.rest(now) {
                _ if busy => pace.active(now),
                Some(duration) if self.sleep(children, duration) => pace.hurry_chores(),
                Some(_) => {}
                None => {
                    std::thread::yield_now();
                    pace.yielded(now, self.nanos());
                }
            }
        }
    }

    fn nanos(&self) -> u64 {
        self.delivery.timebase.nanos(clock::now())
    }

    fn should_leave(&self) -> bool {
        let all_caught_have_ended = self.tasks.is_empty() && !self.catcher.wants_more();
        front::stop_requested()
            || self.failure.is_some()
            || self.delivery.observer.is_done()
            || all_caught_have_ended
    }

    fn is_finished(&self) -> bool {
        let command_runs = self
            .command
            .as_ref()
            .is_some_and(|command| command.ending == Ending::Detached);
        self.tasks.is_empty()
            && self.stops.is_empty()
            && self.followed.values().all(|followed| followed.exiting)
            && (self.leaving || (self.catcher.watcher.is_none() && !command_runs))
    }

    /// What is done between stops. Returns the time by which it must be done again.
    fn chores(&mut self) -> Option<u64> {
        self.meet_candidates();
        let nanos = self.flush();
        let sample_at = self.interrupt_for_samples(nanos);
        [self.delivery.observer.tick(nanos), sample_at]
            .into_iter()
            .flatten()
            .min()
    }

    /// Sleeps until a thread stops. Returns whether the watcher has news.
    fn sleep(&mut self, children: &SignalFd, longest: Duration) -> bool {
        // A stop from now on leaves the descriptor readable, and an earlier one is found by `collect`.
        let _ = children.read_signal();
        if !self.stops.collect().is_empty() || self.is_finished() {
            return false;
        }
        let watcher = self.catcher.watcher.as_ref();
        let limit = watcher.map_or(longest, Watcher::interval).min(longest);
        let fds = [Some(children.as_fd()), watcher.and_then(Watcher::fd)]
            .into_iter()
            .flatten();
        let mut fds: Vec<_> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // An interruption only shortens the sleep.
        let _ = ppoll(&mut fds, Some(limit.into()), None);
        fds.get(1)
            .is_some_and(|watcher| watcher.any() == Some(true))
    }

    fn handle(&mut self, tid: i32, stop: Stop) {
        if let (Stop::Ended(how), Some(command)) = (stop, &mut self.command)
            && command.launched.pid == tid
        {
            command.ending = how;
        }
        if stop == Stop::Exec || self.is_unreported_exec(tid, stop) {
            return self.exec(tid, stop);
        }
        match self.tasks.remove(&tid) {
            Some(task) => self.with_task(task, stop, |this, task| this.react(task, stop)),
            None => self.follow(tid, stop),
        }
    }

    fn react(&mut self, task: &mut Task, stop: Stop) -> io::Result<Next> {
        if std::mem::take(&mut task.owed_preemption) {
            ptrace::signal_thread(task.tid, libc::SIGURG)?;
        }
        match stop {
            Stop::Syscall => self.syscall(task),
            Stop::Signal(signal) => self.signal(task, signal),
            Stop::Group => self.interrupted(task).map(|_| Next::Listen),
            Stop::Interrupted => self.interrupted(task),
            Stop::Spawned => self.spawned(task, ptrace::event_message(task.tid)? as i32),
            Stop::Exiting => self.exiting(task),
            Stop::Ended(how) => Ok(self.end(task, how)),
            Stop::Exec => Ok(Next::Run(0)),
        }
    }

    /// Lets `work` see to a stopped task, and then resumes or parks it. Even a panic leaves it on the books, in a
    /// state from which it can be let go.
    fn with_task(
        &mut self,
        mut task: Task,
        stop: Stop,
        work: impl FnOnce(&mut Self, &mut Task) -> io::Result<Next>,
    ) {
        let outcome = catch_unwind(AssertUnwindSafe(|| work(self, &mut task)));
        let next = match &outcome {
            Ok(Ok(next)) => *next,
            Ok(Err(error)) if error.raw_os_error() == Some(libc::ESRCH) => Next::Run(0),
            Ok(Err(error)) => {
                let closed = error.kind() == io::ErrorKind::PermissionDenied;
                let remedy = if closed {
                    "; if it has made itself undumpable, run with CAP_SYS_PTRACE"
                } else {
                    ""
                };
                self.give_up_on(
                    &task,
                    format!("process {} was let go: {error}{remedy}", task.pid),
                );
                Next::Run(0)
            }
            Err(_) => Next::Run(0),
        };
        let space = task.space.clone();
        if next != Next::Gone {
            self.resume(&mut task, stop, next);
            self.tasks.insert(task.tid, task);
        }
        if let Err(panic) = outcome {
            std::panic::resume_unwind(panic);
        }
        self.proceed_if_gathered(&space);
    }

    fn resume(&mut self, task: &mut Task, stop: Stop, next: Next) {
        // It was killed while we made it run a call, and that stop is still to be handled.
        if self.stops.has(task.tid) || self.park(task, stop, next) {
            return;
        }
        task.listening = next == Next::Listen;
        let (how, signal) = match next {
            Next::Run(signal) => (Resume::ToSyscall, signal),
            Next::Step(signal) => (Resume::Step, signal),
            Next::Listen | Next::Gone => (Resume::Listen, 0),
        };
        // It fails only if the thread has been killed.
        let _ = ptrace::resume(task.tid, how, signal);
    }

    fn finish(mut self) -> Result<Outcome, Error> {
        self.delivery.release(u64::MAX);
        let (command, command_pid) = self
            .command
            .as_ref()
            .map(|run| (run.ending, run.launched.pid))
            .unzip();
        if let Some(error) = self.failure {
            return Err(error);
        }
        if let Some(Command {
            launched,
            ending: Ending::Exited(_),
        }) = self.command
        {
            launched.check()?;
        }
        let service = self.tally.into_service(self.needs.inputs);
        Ok(Outcome {
            command,
            command_pid,
            interrupted: process::stop_signal(),
            service,
        })
    }
}

//! The supervisor's loop: waits for stops, hands each to its handler, and knows when to leave.

use super::exec::{self, AfterExec};
use super::follow::Followed;
use super::pace::Pace;
use super::sampler::Sampler;
use super::space::Purpose;
use super::task::{Next, Task};
use super::tracer::{Tracer, is_blocked};
use super::{agents, attaching, call_log, gather, overhead, rescue, signals, spawning, syscalls};
use crate::attach::error::Error;
use crate::attach::overhead::Handover;
use crate::attach::run::TraceOutcome;
use crate::attach::sys::ptrace;
use crate::attach::target::catching::{Catcher, Catching};
use crate::attach::target::launch::Launched;
use crate::attach::target::stops::{Stop, is_gone};
use crate::attach::target::wait::{ExecCandidate, Seizer, Watcher};
use crate::attach::{front, limits};
use crate::base::procfs;
use crate::probe::Root;
use crate::trace::note::{Birth, Ending};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signalfd::SignalFd;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use tracing::{debug, trace};

/// How long a thread on which we focus may be blocked before the others are served again. It may be
/// waiting for one of them, as a fork does for the reader of a userfaultfd.
const FOCUS_PATIENCE: Duration = Duration::from_secs(1);

pub struct Supervisor<'a> {
    tracer: Tracer<'a>,
    catcher: Catcher<'a>,
    followed: Followed,
    sampler: Sampler,
    command: Option<Launched>,
    /// When we began to let go of everything.
    leaving_since: Option<Instant>,
    failure: Option<Error>,
    /// The processes that the uprobe engine has left to us, until we have attached to them.
    inherited: Option<Vec<i32>>,
}

impl<'a> Supervisor<'a> {
    pub fn new(mut tracer: Tracer<'a>, handover: Option<Handover>) -> Supervisor<'a> {
        let mut inherited = None;
        if let Some(handover) = handover {
            tracer.numbers = handover.task_numbers;
            tracer.output.tally = handover.tally;
            inherited = Some(handover.pids);
        }
        Supervisor {
            inherited,
            catcher: Catcher::new(&tracer.options.target),
            tracer,
            followed: Followed::default(),
            sampler: Sampler::default(),
            command: None,
            leaving_since: None,
            failure: None,
        }
    }

    /// Traces until everything has ended or been let go. `children` is readable when a tracee stops.
    pub fn run(&mut self, children: &SignalFd) {
        if let Err(error) = self.start() {
            self.failure = Some(error);
        }
        let mut pace = Pace::default();
        loop {
            if self.leaving_since.is_none() && self.should_leave() {
                self.leave();
            }
            if self.is_finished() {
                return;
            }
            let stop = self.next_stop();
            if let Some((tid, stop)) = stop {
                self.handle(tid, stop);
                self.check_invariants();
            }
            let is_busy = stop.is_some() || self.tracer.output.drain_all(&self.tracer.others);
            let now = self.tracer.output.nanos();
            if self.tracer.focus.is_none() && pace.chores_due(now) {
                let deadline = self.do_chores();
                pace.did_chores(now, deadline);
            }
            if is_busy {
                pace.active(now);
            } else if let Some(duration) = pace.sleep_time(now) {
                if self.sleep(children, duration) {
                    pace.hurry_chores();
                }
            } else {
                std::thread::yield_now();
                pace.yielded(now, self.tracer.output.nanos());
            }
        }
    }

    /// After a panic in `run`: lets go of everything without trusting our own state.
    pub fn release_after_panic(&mut self) {
        self.catcher.watcher = None;
        self.tracer.stops.forget(&rescue::release_all());
        while let Some((tid, stop)) = self.tracer.stops.poll(false) {
            let _ = ptrace::resume(tid, ptrace::Resume::Detach, stop.signal());
        }
    }

    pub fn finish(self) -> Result<TraceOutcome, Error> {
        let service = self.tracer.output.finish(self.tracer.needs.inputs);
        match self.failure {
            Some(error) => Err(error),
            None => TraceOutcome::conclude(self.command, service),
        }
    }

    fn start(&mut self) -> Result<(), Error> {
        if let Some(pids) = self.inherited.take() {
            self.catcher.watch(Seizer::ThisThread)?;
            self.take_over(&pids);
            return Ok(());
        }
        let options = self.tracer.options;
        let root = match &options.target.root {
            Some(Root::Command(words)) => {
                let command = Launched::hold(words, options.user.as_deref())?;
                if let Some(group) = options.process_group {
                    command.join(group)?;
                }
                front::leave_terminal();
                self.announce(Some(command.pid));
                self.followed
                    .seize_thread(command.pid, &mut self.tracer.stops)?;
                self.command.insert(command).release();
                return Ok(());
            }
            Some(Root::Pids(pids)) => pids.first().copied(),
            None if options.target.names.is_empty() => return Err(Error::NeedsUprobes),
            None => None,
        };
        front::leave_terminal();
        self.catcher.watch(Seizer::ThisThread)?;
        self.announce(root);
        self.get_ready()
    }

    fn announce(&mut self, root: Option<i32>) {
        let nanos = self.tracer.output.nanos();
        self.tracer.output.observer().started(root, nanos);
    }

    fn should_leave(&mut self) -> bool {
        if let Some(error) = self.tracer.failed_change.take() {
            self.failure = Some(error.into());
        }
        let all_caught_have_ended = self.tracer.others.is_empty() && !self.catcher.wants_more();
        front::stop_requested()
            || self.failure.is_some()
            || self.tracer.output.observer().is_done()
            || all_caught_have_ended
    }

    /// Starts letting go of everything.
    fn leave(&mut self) {
        debug!("letting go");
        let changes = self.tracer.options.changes.as_ref();
        if changes.is_some_and(|it| it.swaps.guard.is_some()) {
            // Once it was let go, nothing would keep it from doing what the guard forbids.
            for task in self.tracer.others.iter() {
                let _ = ptrace::signal_thread(task.tid, libc::SIGKILL);
            }
        }
        self.leaving_since = Some(Instant::now());
        self.catcher.watcher = None;
        self.followed.interrupt_all();
        for task in self.tracer.others.iter() {
            task.space.borrow_mut().request(Purpose::Leave);
            gather::ask_others(&self.tracer, &task.space);
        }
    }

    fn is_finished(&self) -> bool {
        let holds_nothing = self.tracer.others.is_empty()
            && self.tracer.stops.is_empty()
            && !self.followed.has_live();
        let expects_more = self.catcher.watcher.is_some()
            || self.command.as_ref().is_some_and(Launched::is_running);
        holds_nothing && (self.leaving_since.is_some() || !expects_more)
    }

    fn next_stop(&mut self) -> Option<(i32, Stop)> {
        let tracer = &mut self.tracer;
        let Some(tid) = tracer.focus.take() else {
            return tracer
                .stops
                .poll(tracer.others.len() + self.followed.len() > 1);
        };
        let is_stuck = |waited: Duration| waited > FOCUS_PATIENCE && is_blocked(tid);
        if let Some(stop) = tracer.stops.next_unless(tid, is_stuck).ok()? {
            return Some((tid, stop));
        }
        // In case it is forking, the books are kept as they are now.
        let task = tracer.others.get_mut(tid)?;
        task.patcher_at_fork = Some(Box::new(task.space.borrow().patcher.clone()));
        None
    }

    /// What is done between stops. Returns the time by which it must be done again.
    fn do_chores(&mut self) -> Option<u64> {
        self.meet_candidates();
        gather::release_overdue(&mut self.tracer);
        if self
            .leaving_since
            .is_some_and(|time| time.elapsed() > gather::PATIENCE)
        {
            self.followed.abandon_all();
        }
        let nanos = self.tracer.output.flush(&mut self.tracer.others);
        if self.leaving_since.is_none() {
            overhead::review(&mut self.tracer, nanos);
        }
        let next_sample = self.sampler.interrupt_if_due(&mut self.tracer, nanos);
        let next_tick = self.tracer.output.observer().tick(nanos);
        [next_tick, next_sample].into_iter().flatten().min()
    }

    /// Sleeps until a thread stops. Returns whether the watcher has news.
    fn sleep(&mut self, children: &SignalFd, longest: Duration) -> bool {
        // A stop from now on leaves the descriptor readable, and an earlier one is found by `collect`.
        let _ = children.read_signal();
        self.tracer.stops.collect();
        if !self.tracer.stops.is_empty() || self.is_finished() {
            return false;
        }
        let mut limit = longest;
        let mut watched = vec![PollFd::new(children.as_fd(), PollFlags::POLLIN)];
        if let Some(watcher) = &self.catcher.watcher {
            limit = limit.min(watcher.interval());
            if let Some(fd) = watcher.fd() {
                watched.push(PollFd::new(fd, PollFlags::POLLIN));
            }
        }
        // An interruption only shortens the sleep.
        let _ = ppoll(&mut watched, Some(limit.into()), None);
        watched
            .get(1)
            .is_some_and(|watcher| watcher.any() == Some(true))
    }

    fn handle(&mut self, tid: i32, stop: Stop) {
        if matches!(stop, Stop::Syscall | Stop::Signal(libc::SIGTRAP)) {
            trace!(tid, ?stop, "a thread stops");
        } else {
            debug!(tid, ?stop, "a thread stops");
        }
        if let (Stop::Ended(how), Some(command)) = (stop, &mut self.command)
            && command.pid == tid
        {
            command.ending = how;
        }
        if stop == Stop::Exec || self.followed.is_unreported_exec(tid, stop) {
            return self.exec(tid, stop);
        }
        match self.tracer.others.take(tid) {
            Some(task) => self.with_task(task, stop, |this, task| this.react(task, stop)),
            None => self.follow(tid, stop),
        }
    }

    fn follow(&mut self, tid: i32, stop: Stop) {
        let keep = self.leaving_since.is_none() && self.catcher.keeps_following();
        self.followed.handle(tid, stop, keep, &self.tracer.others);
    }

    /// Lets `work` see to a stopped task, and then resumes or parks it.
    fn with_task(
        &mut self,
        mut task: Task,
        stop: Stop,
        work: impl FnOnce(&mut Self, &mut Task) -> io::Result<Next>,
    ) {
        task.space.borrow().patcher.memory.use_thread(task.tid);
        let next = match work(self, &mut task) {
            Ok(next) => next,
            Err(error) => {
                // If it was killed, its end arrives as its next stop.
                if !is_gone(&error) {
                    self.tracer.output.give_up_on(&task, explain(&error));
                }
                Next::Run(0)
            }
        };
        let space = task.space.clone();
        gather::ask_others(&self.tracer, &space);
        if next != Next::Gone {
            // It has another stop waiting if it was killed while we made it run a call.
            if !self.tracer.stops.has(task.tid) {
                gather::resume_or_park(&mut task, stop, next);
            }
            self.tracer.others.insert(task);
        }
        gather::proceed_if_gathered(&mut self.tracer, &mut self.followed, &space);
    }

    fn react(&mut self, task: &mut Task, stop: Stop) -> io::Result<Next> {
        if !matches!(stop, Stop::Ended(_)) {
            call_log::close(&mut self.tracer, task)?;
        }
        if let Some(step) = &mut task.step
            && let Some(signal) = step.owed_signal.take()
        {
            // It fails only if the thread has ended.
            let _ = ptrace::signal_thread(task.tid, signal);
        }
        // A system call is looked at first, since it may be an agent's doorbell.
        if stop != Stop::Syscall && task.may_be_running() {
            agents::drain(&mut self.tracer, task);
        }
        match stop {
            Stop::Syscall => syscalls::handle(&mut self.tracer, task),
            Stop::Signal(signal) => signals::handle(&mut self.tracer, task, signal),
            Stop::Group => self.interrupted(task).map(|()| Next::Listen),
            Stop::Interrupted => self.interrupted(task).map(|()| Next::Run(0)),
            Stop::Spawned => {
                let child = ptrace::event_message(task.tid)? as i32;
                spawning::spawned(&mut self.tracer, task, child)?;
                Ok(Next::Run(0))
            }
            Stop::Exiting => self.exiting(task),
            Stop::Ended(how) => {
                self.tracer.end(task, how);
                Ok(Next::Gone)
            }
            Stop::Exec => unreachable!("an exec is handled for its process"),
        }
    }

    /// A stop that we asked for, or one of job control.
    fn interrupted(&mut self, task: &mut Task) -> io::Result<()> {
        let mut registers = ptrace::registers(task.tid)?;
        let needs_pc = task.is_behind() || self.sampler.is_due(task.tid);
        if needs_pc && ptrace::has_pending_fault(task.tid) {
            // The pc may be in the middle of an instruction, and the fault's stop comes next.
            return Ok(());
        }
        task.catch_up(&mut registers)?;
        task.hide_interruption(&mut registers)?;
        if self.sampler.take(task.tid) {
            let Tracer { output, others, .. } = &mut self.tracer;
            output.show_thread(task, registers, others, |observer, id, nanos, thread| {
                observer.sampled(id, nanos, thread)
            });
        }
        Ok(())
    }

    fn exiting(&mut self, task: &mut Task) -> io::Result<Next> {
        // It may have been killed between making a child and telling us. The child has our traps,
        // and lives on.
        let child = ptrace::registers(task.tid)?.syscall_result() as i32;
        if let Some(call) = task.syscall()
            && spawning::clone_flags(task, &call).is_some()
            && child > 0
            && !self.tracer.others.has(child)
            && !self.followed.has(child)
            && procfs::is_our_tracee(child)
        {
            spawning::spawned(&mut self.tracer, task, child)?;
        }
        let Stop::Ended(how) = Stop::decode(ptrace::event_message(task.tid)? as i32) else {
            return Ok(Next::Run(0));
        };
        self.tracer.end(task, how);
        self.follow(task.tid, Stop::Exiting);
        Ok(Next::Gone)
    }

    fn exec(&mut self, pid: i32, stop: Stop) {
        let former_tid = match ptrace::event_message(pid) {
            Ok(tid) if stop == Stop::Exec => tid as i32,
            _ => pid,
        };
        self.followed.remove(former_tid);
        self.followed.remove(pid);
        let mut old = exec::take_old_task(&mut self.tracer, pid, former_tid);
        let catcher = match self.leaving_since {
            None => Some(&self.catcher),
            Some(_) => None,
        };
        let outcome = exec::enter_program(&mut self.tracer, catcher, pid, stop, old.as_ref());
        if let Some(old) = &mut old
            && !matches!(outcome, AfterExec::Traced(_))
        {
            self.tracer.end(old, Ending::Detached);
        }
        match outcome {
            AfterExec::Traced(task) => self.with_task(*task, Stop::Syscall, |this, task| {
                this.start_program(task, old.is_none())
            }),
            AfterExec::Untraced => self.follow(pid, Stop::Interrupted),
            AfterExec::Dying => self.followed.add(pid),
            AfterExec::Released => {}
        }
        // A vforked child has left its parent's space, which may have been waiting for that.
        if let Some(old) = old {
            gather::ask_others(&self.tracer, &old.space);
            gather::proceed_if_gathered(&mut self.tracer, &mut self.followed, &old.space);
        }
    }

    fn start_program(&mut self, task: &mut Task, is_caught: bool) -> io::Result<Next> {
        let mut given = None;
        if is_caught {
            self.tracer.begin(task, None, Birth::Caught);
            self.count_catch();
            match exec::change_context(&mut self.tracer, task)? {
                Ok(context) => given = context,
                Err(error) => {
                    // It must not run in a context that is neither its own nor the one asked for.
                    self.failure = Some(error.into());
                    ptrace::signal_thread(task.tid, libc::SIGKILL)?;
                }
            }
        }
        let is_target = is_caught || std::mem::take(&mut task.is_restarted_target);
        if exec::restart_if_changed(&mut self.tracer, task, is_caught)? {
            task.is_restarted_target = is_target;
            return Ok(Next::Run(0));
        }
        exec::announce_program(&mut self.tracer, task, given, is_target)?;
        agents::expect(&mut self.tracer, task);
        attaching::start(&mut self.tracer, task)?;
        Ok(Next::Run(0))
    }

    /// What holds between any two stops. Builds with debug assertions, as for the tests, check it.
    fn check_invariants(&self) {
        if !cfg!(debug_assertions) {
            return;
        }
        let mut tids = Vec::new();
        let mut areas = Vec::new();
        for task in self.tracer.others.iter() {
            let (tid, space) = (task.tid, task.space.borrow());
            assert!(!self.followed.has(tid), "{tid} is both traced and followed");
            assert!(
                !task.is_parked() || space.gathering.is_some(),
                "{tid} is parked for nothing"
            );
            assert!(
                task.epoch <= space.patcher.copies.epoch(),
                "{tid} is ahead of its space"
            );
            if let Some(area) = &task.area {
                assert!(
                    space.patcher.copies.area_at(area.base).is_some(),
                    "{tid} has a lost area"
                );
                areas.push(std::rc::Rc::as_ptr(area));
            }
            tids.push(tid);
        }
        areas.sort_unstable();
        assert!(
            areas.windows(2).all(|pair| pair[0] != pair[1]),
            "two tasks share an area"
        );
        assert!(rescue::has_exactly(tids), "a rescue would miss a task");
    }
}

impl<'a> Catching<'a> for Supervisor<'a> {
    fn catcher(&mut self) -> &mut Catcher<'a> {
        &mut self.catcher
    }

    fn has(&self, pid: i32) -> bool {
        procfs::is_our_tracee(pid)
    }

    fn attach(&mut self, thread: i32) -> Result<bool, Error> {
        let first = attaching::attach(&mut self.tracer, &mut self.followed, &self.catcher, thread)?;
        let Some(task) = first else {
            return Ok(false);
        };
        // It has run calls of ours, so it is at a system-call stop.
        self.with_task(task, Stop::Syscall, |this, task| {
            attaching::start(&mut this.tracer, task)?;
            Ok(Next::Run(0))
        });
        Ok(true)
    }

    fn follow_process(&mut self, pid: i32) -> Result<(), Error> {
        self.followed.seize_process(pid, &mut self.tracer.stops)
    }

    fn follow_exec(&mut self, tid: i32) -> Result<(), Error> {
        self.followed.seize_thread(tid, &mut self.tracer.stops)
    }

    fn follow_locked_exec(
        &mut self,
        watcher: &mut Watcher,
        candidate: ExecCandidate,
    ) -> Result<(), Error> {
        let held = candidate.tid;
        let tid = watcher
            .seize_locked(candidate, &mut self.tracer.stops)
            .map_err(|error| Error::of_seize(held, error))?;
        self.followed.add(tid);
        Ok(())
    }

    fn dismiss_followed(&mut self) {
        self.followed.interrupt_all();
    }
}

/// Why a process is let go after this error, with the next step if we know one.
fn explain(error: &io::Error) -> String {
    if let Some(advice) = limits::advice(error) {
        return advice.to_owned();
    }
    match error.kind() {
        // With `hidepid`, its entries in `/proc` are not even found.
        io::ErrorKind::PermissionDenied | io::ErrorKind::NotFound => {
            format!("{error}; if it has made itself undumpable, run with CAP_SYS_PTRACE")
        }
        _ => error.to_string(),
    }
}

//! Getting hold of the target: starting it, attaching to it, or waiting for it.

use super::follow::Followed;
use super::lifecycle::shared;
use super::signals::Actions;
use super::space::Space;
use super::task::Task;
use super::{Command, Next, Supervisor};
use crate::attach::sys::ptrace::{self, Resume};
use crate::attach::target::catching::{Catcher, Catching};
use crate::attach::target::inject::Injector;
use crate::attach::target::launch::Launched;
use crate::attach::target::restart::hide_interruption;
use crate::attach::target::stops::{OPTIONS, Stop};
use crate::attach::target::wait::{ExecCandidate, Seizer, Watcher};
use crate::attach::target::{context, modules};
use crate::attach::{Error, front};
use crate::base::procfs;
use crate::base::procfs::Status;
use crate::probe::Root;
use crate::trace::note::{Birth, Ending, Note};
use std::{io, time::Duration};

/// While a process is being stopped, new threads are found by listing them.
const ATTACH_OPTIONS: i32 =
    libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_TRACEEXIT;
/// How long a thread may take to stop, as in a read from a slow disk.
const ATTACH_PATIENCE: Duration = Duration::from_secs(10);

impl<'a> Catching<'a> for Supervisor<'a> {
    fn catcher(&mut self) -> &mut Catcher<'a> {
        &mut self.catcher
    }

    fn has(&self, pid: i32) -> bool {
        procfs::is_our_tracee(pid)
    }

    fn follow_process(&mut self, pid: i32) -> Result<(), Error> {
        let mut result = Err(Error::NoSuchProcess(pid));
        let mut tried = Vec::new();
        while let Some(tid) = procfs::threads(pid)
            .into_iter()
            .find(|tid| !tried.contains(tid))
        {
            tried.push(tid);
            match ptrace::seize(tid, OPTIONS) {
                Err(error) if !procfs::is_our_tracee(tid) => {
                    if result.is_err() {
                        result = Err(Error::of_seize(tid, error));
                    }
                }
                _ => {
                    self.followed.insert(tid, Followed::default());
                    result = Ok(());
                }
            }
        }
        result
    }

    fn attach(&mut self, thread: i32) -> Result<bool, Error> {
        let status = Status::of(thread).ok_or(Error::NoSuchProcess(thread))?;
        let pid = status.number("Tgid").unwrap_or(thread);
        if status.has_shadow_stack() {
            return Err(Error::NotPermitted {
                pid,
                reason: "it has a shadow stack; use --engine uprobe as root",
            });
        }
        self.prepare(pid);
        let (mut stopped, begun) = (Vec::new(), self.tasks_begun);
        let attached = self
            .stop_all(pid, &mut stopped)
            .and_then(|()| match stopped.is_empty() {
                true if self.followed.contains_key(&pid) => Ok(()),
                true => Err(Error::NoSuchProcess(pid)),
                false => self
                    .adopt(pid, &stopped)
                    .map_err(|error| Error::of_seize(pid, error)),
            });
        for (tid, _) in stopped
            .into_iter()
            .filter(|(tid, _)| attached.is_err() && !self.tasks.contains_key(tid))
        {
            let _ = ptrace::resume(tid, Resume::Detach, 0);
        }
        attached.map(|()| self.tasks_begun > begun)
    }

    fn follow_exec(&mut self, tid: i32) -> Result<(), Error> {
        ptrace::seize(tid, OPTIONS).map_err(|error| Error::of_seize(tid, error))?;
        self.followed.insert(tid, Followed::default());
        Ok(())
    }

    fn follow_locked_exec(
        &mut self,
        watcher: &mut Watcher,
        candidate: ExecCandidate,
    ) -> Result<(), Error> {
        let held = candidate.tid;
        let tid = watcher
            .seize_locked(candidate, OPTIONS)
            .map_err(|error| Error::of_seize(held, error))?;
        self.followed.insert(tid, Followed::default());
        Ok(())
    }

    /// Has each followed thread stop, at which it is let go unless we keep following.
    fn dismiss_followed(&mut self) {
        self.followed
            .retain(|&tid, followed| followed.exiting || ptrace::interrupt(tid).is_ok());
    }
}

impl Supervisor<'_> {
    pub(super) fn start(&mut self) -> Result<(), Error> {
        let target = &self.options.target;
        match &target.root {
            Some(Root::Command(words)) => {
                let launched = Launched::hold(words, self.options.user.as_deref())?;
                let pid = launched.pid;
                front::leave_terminal();
                self.announce(Some(pid));
                ptrace::seize(pid, OPTIONS).map_err(|error| Error::of_seize(pid, error))?;
                self.followed.insert(pid, Followed::default());
                self.command
                    .insert(Command {
                        launched,
                        ending: Ending::Detached,
                    })
                    .launched
                    .release();
                Ok(())
            }
            None if target.names.is_empty() => Err(Error::NeedsUprobes),
            root => {
                front::leave_terminal();
                self.catcher.watch(Seizer::ThisThread)?;
                self.announce(if let Some(Root::Pids(pids)) = root {
                    pids.first().copied()
                } else {
                    None
                });
                self.get_ready()
            }
        }
    }

    fn announce(&mut self, root: Option<i32>) {
        let nanos = self.nanos();
        self.delivery.observer.started(root, nanos);
    }

    /// Reads debug info while the process still runs.
    fn prepare(&mut self, pid: i32) {
        let about = self.catcher.describe(pid, pid).about;
        let maps = procfs::maps(pid).unwrap_or_default();
        for mapped in modules::discover(pid, &maps, &[], self.loader, &mut Vec::new()) {
            self.delivery
                .observer
                .sites(&about, &mapped.module, mapped.bias);
        }
    }

    /// Seizes and stops every thread. One that is stopped starts no other, so the list comes to an end.
    fn stop_all(&mut self, pid: i32, stopped: &mut Vec<(i32, Stop)>) -> Result<(), Error> {
        let mut tried = Vec::new();
        loop {
            let new: Vec<i32> = procfs::threads(pid)
                .into_iter()
                .filter(|tid| !tried.contains(tid))
                .collect();
            if new.is_empty() {
                return Ok(());
            }
            tried.extend(&new);
            let mut asked = Vec::new();
            let mut refusal = None;
            for tid in new {
                match ptrace::seize(tid, ATTACH_OPTIONS).and_then(|()| ptrace::interrupt(tid)) {
                    Ok(()) => asked.push(tid),
                    Err(error) => {
                        refusal = refusal.or(Some(Error::of_seize(tid, error))
                            .filter(|error| !matches!(error, Error::NoSuchProcess(_))))
                    }
                }
            }
            for tid in asked {
                match self.await_stop(tid) {
                    Ok(stop) => stopped.extend(stop.map(|stop| (tid, stop))),
                    Err(error) => {
                        refusal =
                            refusal.or(Some(Error::system("stop a thread of the process")(error)))
                    }
                }
            }
            refusal.map_or(Ok(()), Err)?;
        }
    }

    /// Returns `None` if the thread ends or execs instead, which is then handled as for any followed thread.
    fn await_stop(&mut self, tid: i32) -> io::Result<Option<Stop>> {
        loop {
            match self.stops.next_within(tid, ATTACH_PATIENCE)? {
                stop @ (Stop::Interrupted | Stop::Group) => {
                    let ready = ptrace::registers(tid)
                        .and_then(|mut registers| hide_interruption(tid, &mut registers));
                    return Ok(ready
                        .and_then(|_| ptrace::set_options(tid, OPTIONS))
                        .ok()
                        .map(|()| stop));
                }
                Stop::Signal(signal) => {
                    let _ = ptrace::interrupt(tid)
                        .and_then(|()| ptrace::resume(tid, Resume::Run, signal));
                }
                stop => {
                    let _ = ptrace::set_options(tid, OPTIONS);
                    self.followed.insert(tid, Followed::default());
                    self.stops.put_back(tid, stop);
                    return Ok(None);
                }
            }
        }
    }

    /// Makes tasks of a process's stopped threads, arms it, and lets it run.
    fn adopt(&mut self, pid: i32, threads: &[(i32, Stop)]) -> io::Result<()> {
        let (process, space) = (
            shared(self.describe(pid, threads[0].0)),
            shared(Space::new(threads[0].0)?),
        );
        let (memory, gadget) = (space.borrow().memory.clone(), space.borrow().gadget);
        process.borrow_mut().actions = Actions::query(&mut Injector::new(
            threads[0].0,
            &memory,
            gadget,
            &mut self.stops,
        )?)?;
        let mut tasks: Vec<(Task, Stop)> = Vec::new();
        for &(tid, stop) in threads {
            let Ok((mask, registers)) =
                ptrace::signal_mask(tid).and_then(|mask| Ok((mask, ptrace::registers(tid)?)))
            else {
                continue;
            };
            if registers.gs_base != 0 {
                space.borrow_mut().traps_only = Some("the program uses %gs".to_owned());
            }
            tasks.push((
                self.new_task(tid, process.clone(), space.clone(), mask),
                stop,
            ));
        }
        let mut tasks = tasks.into_iter();
        let Some((mut first, _)) = tasks.next() else {
            return Ok(());
        };
        self.begin(&mut first, None, Birth::Attached);
        let context = Box::new(context::capture(pid));
        self.note(
            &mut first,
            Note::Exec {
                name: procfs::name(pid),
                context,
            },
        );
        for (mut task, stop) in tasks {
            self.begin(&mut task, None, Birth::Attached);
            self.stops.put_back(task.tid, stop);
            self.tasks.insert(task.tid, task);
        }
        self.with_task(first, Stop::Syscall, |this, task| {
            let mappings = this.arm_modules(task)?;
            this.note(task, mappings);
            Ok(Next::Run(0))
        });
        Ok(())
    }
}

//! One run of a script: turns an engine's hits and notes, and the passing of time, into runs of handlers.
//!
//! Events arrive in time order, and late. So a handler's time is its event's, timers fire as the events' time passes
//! them and not as ours does, and whatever comes after an `exit()` is dropped, though it has already happened.

mod hits;
mod output;
mod runner;
mod sites;
mod tasks;

pub use output::Output;

use super::Script;
use super::bind::Binder;
use super::builtins::World;
use super::diagnostic::{Diagnostic, Sources};
use super::event::{Event, Probe, Process};
use super::find::{Finder, Identity};
use super::program::{Handler, JIFFY_NANOS, When};
use super::run::Runtime;
use super::value::Text;
use crate::base::LoadBias;
use crate::dwarf::{Loader, Module};
use crate::matcher::Trigger;
use crate::probe;
use crate::probe::{Armed, Needs, Observer, Root, Syscall};
use crate::trace::context::{Context, Ids};
use crate::trace::note::Note;
use crate::trace::raw::{Batch, SiteId, TaskId};
use crate::vars::{Machine, plan::Plan};
use nix::unistd::{getegid, geteuid, getgid, getuid};
use runner::Runner;
use sites::Sites;
use std::{cmp::Reverse, collections::BinaryHeap, rc::Rc, sync::Arc, time::Duration};
use tasks::Tasks;

/// Shorter periods would leave no time for anything but the timer.
const MIN_PERIOD_NANOS: u64 = 100_000;
const MAX_LAG_NANOS: u64 = 1_000_000_000;

pub struct Settings {
    /// `-T`
    pub duration: Option<Duration>,
    pub exact_time: bool,
    pub show_warnings: bool,
    pub suppress_errors: bool,
    pub stop_requested: fn() -> bool,
}

pub struct Session<'p> {
    script: &'p Script,
    handlers: &'p [Handler],
    settings: Settings,
    runner: Runner<'p>,
    sites: Sites<'p>,
    tasks: Tasks,
    /// The handlers that fire at no site.
    placeless: Vec<(&'p Handler, Probe)>,
    /// For each timer, when it is due and its index in `placeless`.
    timers: BinaryHeap<Reverse<(u64, usize)>>,
    /// When `-T` is up.
    deadline: u64,
    /// The earliest of all those.
    alarm: u64,
    /// Our own process and its name, in which `begin`, `end` and timers run.
    own: (Process, Text),
    has_started: bool,
    command_has_ended: bool,
    /// Returns from calls that began before we attached, for handlers that need something from the call.
    unpaired_returns: u64,
}

impl<'p> Session<'p> {
    pub fn new(
        script: &'p Script,
        loader: &Loader,
        sources: &'p Sources,
        output: Output,
        settings: Settings,
    ) -> Session<'p> {
        let handlers = &script.program.handlers[..];
        let mut binder = Binder::new(
            Finder {
                loader: loader.clone(),
                target: script.given.clone(),
            },
            script.limits,
        );
        let placeless = handlers
            .iter()
            .filter(|handler| !matches!(handler.trigger(), Some(Trigger::Code(_))));
        let placeless = placeless
            .map(|handler| (handler, binder.placeless(handler)))
            .collect();
        let runtime = Runtime::new(&script.program.globals, World::new(script.limits));
        Session {
            script,
            handlers,
            runner: Runner {
                runtime,
                output,
                sources,
                show_warnings: settings.show_warnings,
                errors: 0,
                suppresses_errors: settings.suppress_errors,
            },
            settings,
            sites: Sites::new(handlers, binder),
            tasks: Tasks::default(),
            placeless,
            timers: BinaryHeap::new(),
            deadline: u64::MAX,
            alarm: u64::MAX,
            own: (own_process(), b"stepdiff"[..].into()),
            has_started: false,
            command_has_ended: false,
            unpaired_returns: 0,
        }
    }

    fn world(&mut self) -> &mut World {
        &mut self.runner.runtime.world
    }

    /// Nanoseconds since tracing began.
    pub fn now(&self) -> u64 {
        self.runner.runtime.world.now()
    }

    pub fn warn(&self, message: impl Into<String>) {
        self.runner.warn(Diagnostic::warning(None, message));
    }

    /// Runs the `end` probes, or after an error the `error` probes. Says whether the script got by without one.
    pub fn finish(mut self, failed: bool) -> std::io::Result<bool> {
        self.runner.flush();
        self.runner.output.settle();
        self.runner.output.patience = None;
        self.world().stop_requested = None;
        if self.unpaired_returns > 0 {
            let count = self.unpaired_returns;
            self.warn(format!(
                "{count} returns were passed over: their handlers need values from calls that were not seen"
            ));
        }
        let now = self.now();
        let is_sound = !failed && !self.runner.has_failed();
        if self.has_started && is_sound {
            self.fire_in_order(
                now,
                |when| {
                    if let When::End(order) = when {
                        Some(*order)
                    } else {
                        None
                    }
                },
                Runner::has_failed,
            );
        }
        if self.has_started && (failed || self.runner.has_failed()) {
            self.fire_in_order(
                now,
                |when| {
                    if let When::Error(order) = when {
                        Some(*order)
                    } else {
                        None
                    }
                },
                |_| false,
            );
        } else if self.has_started {
            self.runner.runtime.report_globals();
        }
        self.runner.flush();
        if self.runner.suppresses_errors && self.runner.errors > 1 {
            self.warn(format!(
                "{} more errors of handlers were suppressed",
                self.runner.errors - 1
            ));
        }
        let succeeded = !failed && !self.runner.has_failed();
        self.runner.output.finish().map(|()| succeeded)
    }

    /// Fires the handlers to which `order` gives a number, in its order, until `stops` holds.
    fn fire_in_order(
        &mut self,
        nanos: u64,
        order: fn(&When) -> Option<i64>,
        stops: fn(&Runner<'p>) -> bool,
    ) {
        let numbered = self
            .placeless
            .iter()
            .enumerate()
            .filter_map(|(index, (handler, _))| Some((order(&handler.when)?, index)));
        let mut numbered: Vec<_> = numbered.collect();
        numbered.sort_unstable();
        for (_, index) in numbered {
            if !stops(&self.runner) {
                self.fire_alone(index, nanos.max(self.now()));
            }
        }
    }

    /// Fires a handler that belongs to no traced thread.
    fn fire_alone(&mut self, index: usize, nanos: u64) {
        let ((handler, probe), (process, name)) = (&self.placeless[index], &self.own);
        let first = self
            .tasks
            .first
            .and_then(|pid| self.tasks.processes.get(&pid))
            .unwrap_or(process);
        let event = Event::new(
            nanos,
            (process.pid, name),
            process,
            probe,
            self.sites.binder.planner.types(),
        );
        self.runner.fire(
            handler,
            &Event {
                space: &first.space,
                ..event
            },
        );
    }

    /// Fires the handlers of a traced thread that fire at no site.
    fn fire_in(
        &mut self,
        id: TaskId,
        nanos: u64,
        wanted: Option<Trigger>,
        thread: Option<&dyn Machine>,
        syscall: Option<&Syscall>,
    ) {
        self.pass_time(nanos);
        let Some(task) = self.tasks.threads.get(&id) else {
            return;
        };
        // Until its first exec is noted, it is not yet the process that was asked for.
        let Some(process) = self
            .tasks
            .processes
            .get(&task.pid)
            .filter(|it| !it.context.program.is_empty())
        else {
            return;
        };
        for (handler, probe) in &self.placeless {
            let applies = match &handler.when {
                When::Process(found) => {
                    Some(&found.point.trigger) == wanted.as_ref()
                        && found.covers_process(&process.identity())
                }
                other => matches!(other, When::Profile) && wanted.is_none(),
            };
            if applies && !self.runner.is_over() {
                let event = Event::new(
                    nanos,
                    (task.tid, &task.name),
                    process,
                    probe,
                    self.sites.binder.planner.types(),
                );
                self.runner.fire(
                    handler,
                    &Event {
                        thread,
                        syscall,
                        ..event
                    },
                );
            }
        }
    }

    /// Fires the timers that are due by `nanos`.
    #[inline]
    fn pass_time(&mut self, nanos: u64) {
        if nanos >= self.alarm {
            self.ring(nanos);
        }
    }

    fn ring(&mut self, nanos: u64) {
        while nanos >= self.alarm && !self.runner.is_over() {
            match self
                .timers
                .peek()
                .copied()
                .filter(|&Reverse((due, _))| due == self.alarm)
            {
                Some(Reverse((due, index))) => {
                    self.timers.pop();
                    self.fire_alone(index, due);
                    // A timer that has fallen far behind skips its missed turns, as the kernel's do.
                    let next = self.next_due(index, due.max(nanos.saturating_sub(MAX_LAG_NANOS)));
                    self.timers.push(Reverse((next, index)));
                    self.set_alarm();
                }
                None => self.world().exiting = true,
            }
        }
    }

    fn set_alarm(&mut self) {
        self.alarm = self
            .timers
            .peek()
            .map_or(self.deadline, |&Reverse((due, _))| due.min(self.deadline));
    }

    fn next_due(&mut self, index: usize, after: u64) -> u64 {
        let When::Timer { period, spread } = self.placeless[index].0.when else {
            return u64::MAX;
        };
        let wait = (period - spread).saturating_add(
            self.world()
                .random(spread.saturating_mul(2).saturating_add(1)),
        );
        after.saturating_add(wait.max(MIN_PERIOD_NANOS))
    }
}

fn own_process() -> Process {
    let (uid, euid, gid, egid) = (
        getuid().as_raw(),
        geteuid().as_raw(),
        getgid().as_raw(),
        getegid().as_raw(),
    );
    let context = Context {
        arguments: std::env::args_os().map(Into::into).collect(),
        environment: std::env::vars_os()
            .map(|(name, value)| [name, value].join("=".as_ref()).into())
            .collect(),
        ids: Some(Ids {
            uid,
            euid,
            gid,
            egid,
            groups: Vec::new(),
        }),
        ..Context::default()
    };
    let pid = std::process::id() as i32;
    Process {
        pid,
        parent: tasks::parent_of(pid),
        context: Rc::new(context),
        ..Process::default()
    }
}

impl Observer for Session<'_> {
    fn needs(&self) -> Needs {
        let at_sites = || {
            self.handlers
                .iter()
                .filter(|handler| matches!(handler.trigger(), Some(Trigger::Code(_))))
        };
        let is_timed = at_sites()
            .flat_map(|it| [&it.body, &it.entry])
            .any(|routine| routine.reads_clock || routine.shares_state);
        let any = |test: fn(&Handler) -> bool| self.handlers.iter().any(test);
        Needs {
            ordered: true,
            exact_time: self.settings.exact_time || is_timed,
            syscalls: any(|handler| {
                matches!(
                    handler.trigger(),
                    Some(Trigger::Syscall | Trigger::SyscallReturn)
                )
            }),
            stops: any(|handler| handler.stops().is_some()),
            sample_every: any(|handler| matches!(handler.when, When::Profile))
                .then_some(JIFFY_NANOS),
            ..Needs::default()
        }
    }

    fn started(&mut self, root: Option<i32>, nanos: u64) {
        let (stop_requested, target) = (
            self.settings.stop_requested,
            root.filter(|_| self.script.given.root.is_some()),
        );
        let world = self.world();
        world.set_time(nanos);
        (world.target, world.stop_requested) = (target.unwrap_or(0), Some(stop_requested));
        world.target_set.extend(target);
        self.has_started = true;
        self.fire_in_order(
            nanos,
            |when| {
                if let When::Begin(order) = when {
                    Some(*order)
                } else {
                    None
                }
            },
            Runner::is_over,
        );
        self.runner.flush();
        self.runner.output.patience = self
            .script
            .target
            .as_ref()
            .map(|target| target.patience(stop_requested));

        let now = self.now();
        let timers = (0..self.placeless.len()).map(|index| (self.next_due(index, now), index));
        self.timers = timers
            .filter(|&(due, _)| due != u64::MAX)
            .map(Reverse)
            .collect();
        self.deadline = self.settings.duration.map_or(u64::MAX, |duration| {
            now.saturating_add(duration.as_nanos() as u64)
        });
        self.set_alarm();
    }

    fn sites(
        &mut self,
        process: &probe::Process,
        module: &Arc<Module>,
        _: LoadBias,
    ) -> Arc<[Armed]> {
        self.tasks.learn(module);
        let identity = Identity {
            pid: process.pid,
            program: &process.program,
            invoked_as: process.invoked_as.as_deref(),
        };
        self.sites
            .arm(&identity, module, &mut self.runner.runtime.world.warnings)
    }

    fn plan(&mut self, site: SiteId) -> Arc<Plan> {
        self.sites
            .get(site)
            .map(|site| site.plan.clone())
            .unwrap_or_default()
    }

    fn hits(&mut self, task: TaskId, batch: Batch<'_>) {
        self.take_hits(task, batch, None);
    }

    fn stopped(&mut self, task: TaskId, batch: Batch<'_>, thread: &dyn Machine) {
        self.take_hits(task, batch, Some(thread));
    }

    fn syscall(&mut self, task: TaskId, nanos: u64, call: &Syscall, thread: &dyn Machine) {
        let trigger = if call.result.is_some() {
            Trigger::SyscallReturn
        } else {
            Trigger::Syscall
        };
        self.fire_in(task, nanos, Some(trigger), Some(thread), Some(call));
    }

    fn sampled(&mut self, task: TaskId, nanos: u64, thread: &dyn Machine) {
        self.fire_in(task, nanos, None, Some(thread), None);
    }

    fn note(&mut self, task: TaskId, nanos: u64, note: Note) {
        let (before, after) = tasks::triggers(&note);
        if before.is_some() {
            self.fire_in(task, nanos, before, None, None);
        }
        let pid = self.tasks.threads.get(&task).map(|task| task.pid);
        let world = &mut self.runner.runtime.world;
        match (&note, pid) {
            (Note::Begin { pid, .. }, _) if world.target != 0 => _ = world.target_set.insert(*pid),
            (Note::End { last: true, .. }, Some(pid)) if pid != world.target => {
                _ = world.target_set.remove(&pid)
            }
            (Note::End { last: true, .. }, _) => {
                self.command_has_ended = matches!(self.script.given.root, Some(Root::Command(_)))
            }
            (Note::Gap { lost: 0, reason }, _) => self.warn(format!("events were lost: {reason}")),
            (Note::Gap { lost, reason }, _) => {
                self.warn(format!("{lost} events were lost: {reason}"))
            }
            _ => {}
        }
        self.tasks.note(task, nanos, note);
        if after.is_some() {
            self.fire_in(task, nanos, after, None, None);
        }
    }

    fn tick(&mut self, nanos: u64) -> Option<u64> {
        self.pass_time(nanos);
        self.runner.flush();
        (self.alarm != u64::MAX).then_some(self.alarm)
    }

    fn is_done(&self) -> bool {
        self.runner.is_over() || self.command_has_ended || self.runner.output.has_failed()
    }
}

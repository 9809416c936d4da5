//! One run of a script: turns an engine's hits and notes, and the passing of time, into runs of
//! handlers.
//!
//! Events arrive in time order, and late. So a handler's time is that of its event, timers fire as
//! the events' time passes them and not as ours does, and whatever comes after an `exit()` is
//! dropped, though it has already happened.
//!
//! `observer` is the engine's way in. It hands hits to `hits`, the kernel's events to `kernel`,
//! and everything else to this file.

mod coverage;
mod hits;
mod kernel;
mod kernel_thread;
mod observer;
mod output;
mod returns;
mod runner;
mod siteless;
mod sites;
mod tasks;
mod timers;

pub use coverage::NothingTraced;
pub use output::ScriptOutput;

use super::bind::Binder;
use super::builtins::BuiltinState;
use super::compile::Script;
use super::diagnostic::{Diagnostic, SourceMap};
use super::event::ProbeEvent;
use super::find::Finder;
use super::process::ScriptProcess;
use super::program::{FiresAt, ProbeHandler, RoutineKind, TaskMilestone};
use super::run::Runtime;
use super::value::Text;
use crate::dwarf::Loader;
use crate::matcher::Trigger;
use crate::probe::Syscall;
use crate::trace::{Service, raw::TaskId};
use crate::vars::Machine;
use coverage::{CoverageVerdict, ProbeCoverage};
use kernel_thread::KernelThread;
use runner::{Faults, HandlerRunner};
use siteless::{OpenCalls, SitelessHandler};
use sites::SiteTable;
use std::time::Duration;
use tasks::ScriptTasks;
use timers::{DueTimer, TimerQueue};

/// Shorter periods would leave no time for anything but the timer.
const MIN_PERIOD_NANOS: u64 = 100_000;
/// A timer that has fallen further behind than this skips the firings that it missed, as the
/// kernel's timers do.
const MAX_LAG_NANOS: u64 = 1_000_000_000;

/// What the command line says about running a script.
pub struct SessionSettings {
    /// `-T`
    pub duration: Option<Duration>,
    pub exact_time: bool,
    pub show_warnings: bool,
    pub suppress_errors: bool,
    /// Whether the user has asked us to stop, as with Ctrl-C.
    pub stop_requested: fn() -> bool,
}

pub struct Session<'p> {
    script: &'p Script,
    handlers: &'p [ProbeHandler],
    settings: SessionSettings,
    loader: Loader,
    runner: HandlerRunner<'p>,
    coverage: ProbeCoverage,
    sites: SiteTable<'p>,
    tasks: ScriptTasks,
    /// The handlers that fire at no site, in the order of the script.
    siteless: Vec<SitelessHandler<'p>>,
    /// By the index of a handler: its position in `siteless`, if it is there.
    siteless_positions: Vec<usize>,
    open_calls: OpenCalls,
    kernel_thread: KernelThread,
    timers: TimerQueue,
    /// The shortest period of the handlers that take samples.
    sample_period: Option<u64>,
    /// Our own process and its name, in which `begin`, `end` and timers run.
    own_process: ScriptProcess,
    own_name: Text,
    has_started: bool,
    command_has_ended: bool,
    /// The threads that an engine has let go.
    let_go: std::collections::BTreeSet<i32>,
    /// Returns whose handlers need values from a call that was not seen.
    unpaired_returns: u64,
}

/// The probes that fire once, as the script starts or ends.
#[derive(Clone, Copy)]
enum ScriptPhase {
    Begin,
    End,
    Error,
}

/// What happens to a traced thread at no site.
enum SitelessEvent<'a> {
    /// A process or a thread begins or ends.
    Lifecycle(Trigger),
    /// The same and more, as D tells it, with its argument.
    Task(TaskMilestone, u64),
    /// In `ld.so ./program`, the program begins some time after the exec.
    LoaderMappedProgram,
    Syscall(&'a Syscall, &'a dyn Machine),
    /// The thread was running when `timer.profile` came round.
    Sample(&'a dyn Machine),
}

impl<'p> Session<'p> {
    pub fn new(
        script: &'p Script,
        loader: &Loader,
        sources: &'p SourceMap,
        output: ScriptOutput,
        settings: SessionSettings,
    ) -> Session<'p> {
        let handlers = &script.program.handlers[..];
        let finder = Finder {
            loader: loader.clone(),
            target: script.given_target.clone(),
        };
        let mut binder = Binder::new(finder, script.limits, &script.dialect);
        let mut siteless = Vec::new();
        let mut siteless_positions = Vec::new();
        let mut fault_handlers = Vec::new();
        for handler in handlers {
            siteless_positions.push(siteless.len());
            if handler.fires_at_sites() {
                continue;
            }
            let probe = binder.bind_siteless(handler, RoutineKind::Body);
            if matches!(handler.when, FiresAt::Fault) {
                fault_handlers.push((handler, probe));
                continue;
            }
            let has_entry = !handler.entry.roots.is_empty();
            let entry = has_entry.then(|| binder.bind_siteless(handler, RoutineKind::Entry));
            siteless.push(SitelessHandler {
                handler,
                probe,
                entry,
            });
        }
        let runner = HandlerRunner {
            runtime: Runtime::new(&script.program.globals, script.first_state()),
            faults: script.d.as_ref().map(|_| Faults::new(fault_handlers)),
            output,
            sources,
            show_warnings: settings.show_warnings,
            errors: 0,
            suppresses_errors: settings.suppress_errors,
        };
        Session {
            script,
            handlers,
            runner,
            settings,
            loader: loader.clone(),
            coverage: ProbeCoverage::default(),
            sites: SiteTable::new(handlers, binder),
            tasks: ScriptTasks::default(),
            siteless,
            siteless_positions,
            open_calls: OpenCalls::default(),
            kernel_thread: KernelThread::default(),
            timers: TimerQueue::new(),
            sample_period: shortest_sample_period(handlers),
            own_process: ScriptProcess::own(),
            // D programs leave out the tracer's own events by this name.
            own_name: if script.d.is_some() {
                &b"dtrace"[..]
            } else {
                b"stepdiff"
            }
            .into(),
            has_started: false,
            command_has_ended: false,
            let_go: Default::default(),
            unpaired_returns: 0,
        }
    }

    fn state(&mut self) -> &mut BuiltinState {
        &mut self.runner.runtime.state
    }

    /// Nanoseconds since tracing began.
    pub fn now(&self) -> u64 {
        self.runner.runtime.state.now()
    }

    /// Writes a warning that belongs to no line of the script, unless `-w` was given.
    pub fn warn(&self, message: impl Into<String>) {
        self.runner.warn(Diagnostic::warning(None, message));
    }

    /// Once the engine has let go: fails if none of the script's `process` probes could have fired.
    /// If the run was ended while they were still waiting for a process, it only warns.
    pub fn check_coverage(&self, service: &Service) -> Result<(), NothingTraced> {
        if self.runner.runtime.state.d.options.allows_no_match {
            return Ok(());
        }
        match self
            .coverage
            .verdict(self.handlers, service, self.command_has_ended)
        {
            CoverageVerdict::Covered => {}
            CoverageVerdict::NoMatchYet { point } => {
                self.warn(format!(
                    "nothing was traced: no process had matched `{point}` yet"
                ));
            }
            CoverageVerdict::Failed(error) => return Err(error),
        }
        Ok(())
    }

    /// Runs the `end` probes, or after an error the `error` probes, and writes the last of the
    /// output. Gives the exit status.
    pub fn finish(mut self, tracing_failed: bool) -> std::io::Result<u8> {
        self.runner.flush();
        self.runner.output.wait_until_written();
        // The target has been let go, so nothing needs to be hurried any more.
        self.runner.output.patience = None;
        self.state().stop_requested = None;
        self.unpaired_returns += self.open_calls.unpaired;
        if self.unpaired_returns > 0 {
            let count = self.unpaired_returns;
            self.warn(format!(
                "{count} returns were passed over: their handlers need values from calls that \
                 were not seen"
            ));
        }
        if self.has_started {
            let now = self.now();
            if !tracing_failed {
                self.fire_phase(ScriptPhase::End, now);
            }
            if tracing_failed || self.runner.has_failed() {
                self.fire_phase(ScriptPhase::Error, now);
            } else {
                self.runner.runtime.report_globals();
            }
            if self.script.d.is_some() {
                self.runner.finish_d();
            }
        }
        self.runner.flush();
        if self.runner.suppresses_errors && self.runner.errors > 1 {
            let count = self.runner.errors - 1;
            self.warn(format!("{count} more errors of handlers were suppressed"));
        } else if self.script.dialect.is_stap && self.runner.errors > 0 {
            // What wraps SystemTap looks for this line. No probe is ever skipped here.
            self.warn(format!(
                "Number of errors: {}, skipped probes: 0",
                self.runner.errors
            ));
        }
        let succeeded = !tracing_failed && !self.runner.has_failed();
        let asked_for = self.state().d.exit_status.unwrap_or(0);
        self.runner.output.finish()?;
        Ok(if succeeded { asked_for } else { 1 })
    }

    /// Fires the handlers of a phase, in rising order of their sequence numbers.
    fn fire_phase(&mut self, phase: ScriptPhase, nanos: u64) {
        let mut sequence = Vec::new();
        for (index, siteless) in self.siteless.iter().enumerate() {
            if let (ScriptPhase::Begin, FiresAt::Begin(number))
            | (ScriptPhase::End, FiresAt::End(number))
            | (ScriptPhase::Error, FiresAt::Error(number)) = (phase, &siteless.handler.when)
            {
                sequence.push((*number, index));
            }
        }
        sequence.sort_unstable();
        for (_, index) in sequence {
            let skips_the_rest = match phase {
                ScriptPhase::Begin => self.runner.is_over(),
                ScriptPhase::End => self.runner.has_failed(),
                ScriptPhase::Error => false,
            };
            if skips_the_rest {
                return;
            }
            self.fire_in_own_process(index, nanos.max(self.now()));
        }
    }

    /// Fires a handler that belongs to no traced thread. It names addresses as the first traced
    /// process would.
    fn fire_in_own_process(&mut self, index: usize, nanos: u64) {
        let SitelessHandler { handler, probe, .. } = &self.siteless[index];
        let process = &self.own_process;
        let types = self.sites.binder.planner.types();
        let mut event = ProbeEvent::new(nanos, process.pid, &self.own_name, process, probe, types);
        if let Some(first) = self.tasks.first_process() {
            event.modules = &first.modules;
        }
        self.runner.fire(handler, &event);
    }

    /// Fires the handlers that wait for this to happen to a traced thread.
    fn fire_in_task(&mut self, id: TaskId, nanos: u64, happened: SitelessEvent) {
        self.pass_time(nanos);
        let Some(task) = self.tasks.threads.get(&id) else {
            return;
        };
        let Some(process) = self.tasks.processes.get(&task.pid) else {
            return;
        };
        // Until its first exec is noted, it is not yet the process that was asked for.
        if process.context.program.is_empty() {
            return;
        }
        let is_late_begin = matches!(happened, SitelessEvent::LoaderMappedProgram);
        let through_loader = process.identity_through_loader();
        let argument = match happened {
            SitelessEvent::Task(_, argument) => [argument],
            _ => [0],
        };
        let (trigger, thread, syscall) = match &happened {
            SitelessEvent::Task(..) => (None, None, None),
            SitelessEvent::Lifecycle(trigger) => (Some(trigger.clone()), None, None),
            SitelessEvent::LoaderMappedProgram => (Some(Trigger::Begin), None, None),
            SitelessEvent::Syscall(call, thread) if call.result.is_some() => {
                (Some(Trigger::SyscallReturn), Some(*thread), Some(*call))
            }
            SitelessEvent::Syscall(call, thread) => {
                (Some(Trigger::Syscall), Some(*thread), Some(*call))
            }
            SitelessEvent::Sample(thread) => (None, Some(*thread), None),
        };
        for siteless in &self.siteless {
            let SitelessHandler {
                handler,
                probe,
                entry,
            } = siteless;
            let applies = match (&handler.when, &trigger) {
                (FiresAt::Process(matched), Some(trigger)) => {
                    let covers_executed = matched.covers_process(&process.identity());
                    let covers_loaded = through_loader
                        .as_ref()
                        .is_some_and(|identity| matched.covers_process(identity));
                    let covers = covers_executed || covers_loaded;
                    self.coverage.has_siteless_match |= covers;
                    let began_at_exec = is_late_begin && covers_executed;
                    covers && !began_at_exec && matched.point.trigger == *trigger
                }
                (FiresAt::Profile { period }, _) => {
                    // Samples are taken for the shortest period, and a longer one gets those that begin it.
                    let shortest = self.sample_period.unwrap_or(*period);
                    let has_begun = nanos / period != nanos.saturating_sub(shortest) / period;
                    matches!(happened, SitelessEvent::Sample(_))
                        && (*period <= shortest || has_begun)
                }
                (FiresAt::Task(wanted), _) => {
                    matches!(happened, SitelessEvent::Task(event, _) if event == *wanted)
                }
                (FiresAt::Syscalls(set), _) => syscall.is_some_and(|call| {
                    let returns = call.result.is_some();
                    !self.script.kernel.serves_syscalls
                        && (returns == set.returns || !returns && entry.is_some())
                        && set
                            .numbers
                            .binary_search_by_key(&call.number, |&number| number.into())
                            .is_ok()
                }),
                _ => false,
            };
            if applies && !self.runner.is_over() {
                let types = self.sites.binder.planner.types();
                let mut event = ProbeEvent::new(nanos, task.tid, &task.name, process, probe, types);
                event.thread = thread;
                event.syscall = syscall;
                event.arguments = &argument;
                self.open_calls.fire(&mut self.runner, siteless, &event);
            }
        }
    }

    /// Starts the timers, and the time that `-T` gives.
    fn start_timers(&mut self) {
        let now = self.now();
        for index in 0..self.siteless.len() {
            self.schedule(index, now);
        }
        if let Some(duration) = self.settings.duration {
            self.timers
                .set_deadline(now.saturating_add(duration.as_nanos() as u64));
        }
    }

    /// Fires the timers that are due by `nanos`.
    #[inline]
    fn pass_time(&mut self, nanos: u64) {
        if self.timers.is_due(nanos) {
            self.fire_due_timers(nanos);
        }
    }

    fn fire_due_timers(&mut self, nanos: u64) {
        while self.timers.is_due(nanos) && !self.runner.is_over() {
            let Some(timer) = self.timers.pop() else {
                tracing::debug!("the time that -T gave is up");
                self.state().exiting = true;
                return;
            };
            self.fire_in_own_process(timer.handler, timer.nanos);
            self.schedule(
                timer.handler,
                timer.nanos.max(nanos.saturating_sub(MAX_LAG_NANOS)),
            );
        }
    }

    /// If this handler is a timer's, makes it due one period after `start`.
    fn schedule(&mut self, index: usize, start: u64) {
        let FiresAt::Timer { period, spread } = self.siteless[index].handler.when else {
            return;
        };
        let choices = spread.saturating_mul(2).saturating_add(1);
        let wait = (period - spread).saturating_add(self.state().random(choices));
        let nanos = start.saturating_add(wait.max(MIN_PERIOD_NANOS));
        self.timers.push(DueTimer {
            nanos,
            handler: index,
        });
    }
}

fn shortest_sample_period(handlers: &[ProbeHandler]) -> Option<u64> {
    let periods = handlers.iter().filter_map(|handler| match handler.when {
        FiresAt::Profile { period } => Some(period),
        _ => None,
    });
    Some(periods.min()?.max(MIN_PERIOD_NANOS))
}

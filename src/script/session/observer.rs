//! A session as an engine sees it: what it needs, which sites it wants, and where events go.

use super::{ScriptPhase, Session, SitelessEvent};
use crate::base::LoadBias;
use crate::dwarf::Module;
use crate::matcher::Trigger;
use crate::probe::{self, Armed, KernelEvent, KernelProbe, Needs, Observer, Root, Syscall};
use crate::script::process::ProcessIdentity;
use crate::script::program::{FiresAt, TaskMilestone};
use crate::trace::note::{Birth, Ending, Note};
use crate::trace::raw::{Batch, SiteId, TaskId};
use crate::vars::{Machine, plan::Plan};
use std::sync::Arc;

impl Observer for Session<'_> {
    fn needs(&self) -> Needs {
        let mut needs = Needs {
            ordered: true,
            exact_time: self.settings.exact_time,
            sample_every: self.sample_period,
            kernel: !self.script.kernel.probes.is_empty(),
            ..Needs::default()
        };
        for handler in self.handlers {
            if handler.fires_at_sites() {
                needs.exact_time |=
                    handler.body.needs_exact_time() || handler.entry.needs_exact_time();
            }
            needs.syscalls |= handler.probes_syscalls();
            needs.stops |= handler.stops().is_some();
            needs.syscalls |=
                matches!(handler.when, FiresAt::Syscalls(_)) && !self.script.kernel.serves_syscalls;
        }
        needs.only_kernel = needs.kernel
            && !needs.syscalls
            && !self
                .handlers
                .iter()
                .any(|handler| handler.needs_traced_process());
        needs
    }

    fn kernel_probes(&mut self) -> Vec<KernelProbe> {
        self.script
            .kernel
            .probes
            .iter()
            .map(|planned| planned.probe.clone())
            .collect()
    }

    fn kernel_event(&mut self, event: &KernelEvent<'_>) {
        self.take_kernel_event(event);
    }

    fn kernel_events_counted(&mut self, probe: usize, count: u64) {
        self.take_kernel_count(probe, count);
    }

    fn kernel_events_lost(&mut self, count: u64, reason: &str) {
        // What comes after an `exit()` is not wanted anyway.
        if !self.runner.is_over() {
            self.warn(format!("{count} events of the kernel were lost: {reason}"));
        }
    }

    fn started(&mut self, root: Option<i32>, nanos: u64) {
        let stop_requested = self.settings.stop_requested;
        let state = &mut self.runner.runtime.state;
        state.set_time(nanos);
        state.stop_requested = Some(stop_requested);
        // `target()` is only what `-c` or `-x` gave, and not a pid that a probe point names.
        if self.script.given_target.root.is_some()
            && let Some(pid) = root
        {
            state.target = pid;
            state.target_set.insert(pid);
        }
        self.has_started = true;
        self.fire_phase(ScriptPhase::Begin, nanos);
        self.runner.flush();
        if let Some(target) = &self.script.target {
            self.runner.output.patience = Some(target.patience(stop_requested));
        }
        self.start_timers();
    }

    fn sites(
        &mut self,
        process: &probe::Process,
        module: &Arc<Module>,
        _: LoadBias,
    ) -> Arc<[Armed]> {
        self.tasks.add_module(module);
        let mut identity = ProcessIdentity {
            pid: process.pid,
            program: &process.program,
            invoked_as: process.invoked_as.as_deref(),
        };
        let loaded_program = self.program_run_by_loader(process, module);
        if let Some(program) = &loaded_program {
            identity.program = program.path();
            identity.invoked_as = None;
        }
        let warnings = &mut self.runner.runtime.state.warnings;
        self.sites
            .sites_to_arm(&identity, module, &mut self.coverage, warnings)
    }

    fn plan(&mut self, site: SiteId) -> Arc<Plan> {
        match self.sites.get(site) {
            Some(site) => site.plan.clone(),
            None => Arc::default(),
        }
    }

    fn hits(&mut self, task: TaskId, batch: Batch<'_>) {
        self.take_hits(task, batch, None);
    }

    fn stopped(&mut self, task: TaskId, batch: Batch<'_>, thread: &dyn Machine) {
        self.take_hits(task, batch, Some(thread));
    }

    fn syscall(&mut self, task: TaskId, nanos: u64, call: &Syscall, thread: &dyn Machine) {
        self.fire_in_task(task, nanos, SitelessEvent::Syscall(call, thread));
    }

    fn sampled(&mut self, task: TaskId, nanos: u64, thread: &dyn Machine) {
        self.fire_in_task(task, nanos, SitelessEvent::Sample(thread));
    }

    fn note(&mut self, task: TaskId, nanos: u64, note: Note) {
        let (before, after) = self.task_events(task, &note);
        for (task, event, argument) in before {
            self.fire_in_task(task, nanos, SitelessEvent::Task(event, argument));
        }
        // Whichever thread calls exec has taken the id of its process by the time the old program ends.
        if let (Note::Exec { .. }, Some(thread)) = (&note, self.tasks.threads.get_mut(&task)) {
            thread.tid = thread.pid;
        }
        if let Some(trigger) = what_ends(&note) {
            self.fire_in_task(task, nanos, SitelessEvent::Lifecycle(trigger));
        }
        match &note {
            Note::Begin { pid, .. } => self.process_began(*pid),
            Note::End { last: true, .. } => self.process_ended(task),
            Note::Gap { lost: 0, reason } => self.warn(format!("events were lost: {reason}")),
            Note::Gap { lost, reason } => self.warn(format!("{lost} events were lost: {reason}")),
            _ => {}
        }
        let is_known = self.is_taken_up_again(task, &note);
        let begins = what_begins(&note).filter(|_| !is_known);
        let may_load_program = matches!(note, Note::Load { .. }) && !self.has_loaded_program(task);
        self.tasks.apply_note(task, nanos, note);
        if let Some(trigger) = begins {
            self.fire_in_task(task, nanos, SitelessEvent::Lifecycle(trigger));
        }
        for event in after {
            self.fire_in_task(task, nanos, SitelessEvent::Task(event, 0));
        }
        if may_load_program && self.has_loaded_program(task) {
            self.fire_in_task(task, nanos, SitelessEvent::LoaderMappedProgram);
        }
    }

    fn tick(&mut self, nanos: u64) -> Option<u64> {
        self.pass_time(nanos);
        self.runner.flush();
        self.timers.next_due()
    }

    fn is_done(&self) -> bool {
        self.runner.is_over() || self.command_has_ended || self.runner.output.has_failed()
    }
}

impl Session<'_> {
    /// The events of D's proc provider for a note: those before it takes effect, each with its task and
    /// its argument, and those after.
    fn task_events(
        &self,
        task: TaskId,
        note: &Note,
    ) -> (Vec<(TaskId, TaskMilestone, u64)>, Vec<TaskMilestone>) {
        let (mut before, mut after) = (Vec::new(), Vec::new());
        match *note {
            Note::Begin {
                pid,
                tid,
                parent: Some(parent),
                birth,
                ..
            } => {
                if birth == Birth::Fork {
                    before.push((parent, TaskMilestone::CreatesProcess, pid as u64));
                    after.push(TaskMilestone::ProcessStarts);
                }
                if matches!(birth, Birth::Fork | Birth::Thread) {
                    before.push((parent, TaskMilestone::CreatesThread, tid as u64));
                    after.push(TaskMilestone::ThreadStarts);
                }
            }
            // A process's first such note only says what it was found running.
            Note::Exec { .. }
                if self
                    .tasks
                    .process_of(task)
                    .is_some_and(|process| !process.context.program.is_empty()) =>
            {
                after.push(TaskMilestone::HasExecuted)
            }
            Note::Signal { number, .. } => {
                before.push((task, TaskMilestone::GetsSignal, number as u64))
            }
            Note::End { how, last } if how != Ending::Detached => {
                before.push((task, TaskMilestone::ThreadEnds, 0));
                let reason = if matches!(how, Ending::Killed(_)) {
                    libc::CLD_KILLED
                } else {
                    libc::CLD_EXITED
                };
                if last {
                    before.push((task, TaskMilestone::ProcessEnds, reason as u64));
                }
            }
            _ => {}
        }
        (before, after)
    }

    /// For a process that was started as `ld.so ./program`: that program, to which every module
    /// but the loader belongs. The kernel knows the process only as the loader.
    fn program_run_by_loader(
        &self,
        process: &probe::Process,
        module: &Arc<Module>,
    ) -> Option<Arc<Module>> {
        let executed = self.tasks.module(&process.program)?;
        if !executed.is_library() || module.path() == executed.path() {
            return None;
        }
        if !module.is_library() {
            tracing::debug!(pid = process.pid, program = %module.path().display(), "the loader runs a program");
            return Some(module.clone());
        }
        let mapped = self.loader.open_code_of(process.pid).ok()?;
        mapped
            .into_iter()
            .flatten()
            .find(|module| !module.is_library())
    }

    /// Whether the note only tells that another engine has attached to a thread that we know.
    fn is_taken_up_again(&mut self, task: TaskId, note: &Note) -> bool {
        let tid = self.tasks.threads.get(&task).map(|thread| thread.tid);
        match (note, tid) {
            (
                Note::End {
                    how: Ending::Detached,
                    ..
                },
                Some(tid),
            ) => _ = self.let_go.insert(tid),
            (
                Note::Begin {
                    tid,
                    birth: Birth::Attached,
                    ..
                },
                _,
            ) => return self.let_go.contains(tid),
            (Note::Exec { .. }, Some(tid)) => return self.let_go.remove(&tid),
            _ => {}
        }
        false
    }

    /// Whether the task's process is a loader that has been noted to map its program.
    fn has_loaded_program(&self, task: TaskId) -> bool {
        let process = self.tasks.process_of(task);
        process.is_some_and(|process| process.identity_through_loader().is_some())
    }

    fn process_began(&mut self, pid: i32) {
        let state = self.state();
        if state.target != 0 {
            state.target_set.insert(pid);
        }
    }

    /// `last_task` is the thread that ended last.
    fn process_ended(&mut self, last_task: TaskId) {
        let state = &mut self.runner.runtime.state;
        match self.tasks.threads.get(&last_task) {
            Some(task) if task.pid != state.target => {
                state.target_set.remove(&task.pid);
            }
            _ => {
                let root = &self.script.given_target.root;
                self.command_has_ended = matches!(root, Some(Root::Command(_)));
            }
        }
    }
}

/// The probe that a note fires before it takes effect. An exec ends the old program.
fn what_ends(note: &Note) -> Option<Trigger> {
    match note {
        Note::End {
            how: Ending::Detached,
            ..
        } => None,
        Note::Exec { .. } | Note::End { last: true, .. } => Some(Trigger::End),
        Note::End { .. } => Some(Trigger::ThreadEnd),
        _ => None,
    }
}

/// The probe that a note fires after it has taken effect. An exec begins the new program.
fn what_begins(note: &Note) -> Option<Trigger> {
    match note {
        Note::Exec { .. }
        | Note::Begin {
            birth: Birth::Fork, ..
        } => Some(Trigger::Begin),
        Note::Begin { pid, tid, .. } if pid != tid => Some(Trigger::ThreadBegin),
        _ => None,
    }
}

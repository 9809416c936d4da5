//! What the handler of a stop works with, besides the stopped task.

use super::output::EventOutput;
use super::rescue;
use super::space::SharedSpace;
use super::task::{SharedProcess, Task, Tasks};
use crate::attach::run::Options;
use crate::attach::sys::ptrace;
use crate::attach::target::boundary::Boundary;
use crate::attach::target::catching::TaskNumbers;
use crate::attach::target::context::{ChangeError, Seeder, Swaps};
use crate::attach::target::stops::{Stops, is_gone};
use crate::base::procfs;
use crate::dwarf::Loader;
use crate::probe::{Engine, Needs};
use crate::trace::note::{Birth, Ending, Note};
use crate::trace::raw::{SiteId, TaskId};
use rustc_hash::FxHashSet;
use std::io;
use std::sync::LazyLock;

pub struct Tracer<'a> {
    pub options: &'a Options,
    pub loader: &'a Loader,
    pub needs: Needs,
    pub stops: Stops,
    /// Every task but the one whose stop is being handled, which its handler holds.
    pub others: Tasks,
    pub output: EventOutput<'a>,
    pub seeder: Seeder,
    pub boundary: Boundary<'a>,
    /// A swap that could not be made, which ends the run.
    pub failed_change: Option<ChangeError>,
    /// The thread whose next stop must be handled before any other.
    pub focus: Option<i32>,
    /// Those that have cost too much, and are planted no more.
    pub dropped_sites: FxHashSet<SiteId>,
    pub numbers: TaskNumbers,
}

impl<'a> Tracer<'a> {
    pub fn new(
        options: &'a Options,
        loader: &'a Loader,
        mut output: EventOutput<'a>,
    ) -> Tracer<'a> {
        static NO_SWAPS: LazyLock<Swaps> = LazyLock::new(Swaps::default);
        let swaps = options.changes.as_ref().map_or(&*NO_SWAPS, |it| &it.swaps);
        let needs = output.observer().needs();
        Tracer {
            options,
            loader,
            needs,
            boundary: Boundary::new(needs, swaps),
            stops: Stops::default(),
            others: Tasks::default(),
            output,
            seeder: Seeder::default(),
            failed_change: None,
            focus: None,
            dropped_sites: FxHashSet::default(),
            numbers: TaskNumbers::default(),
        }
    }

    /// Whether functions are promoted to copies where that is possible.
    pub fn rewrites(&self) -> bool {
        self.options.engine != Engine::Ptrace
    }

    /// A task with a new number. `begin` must follow.
    pub fn new_task(&mut self, tid: i32, process: SharedProcess, space: SharedSpace) -> Task {
        rescue::register(tid, &space);
        Task::new(self.numbers.take(), tid, process, space)
    }

    /// Gives a task its first note.
    pub fn begin(&mut self, task: &Task, parent: Option<TaskId>, birth: Birth) {
        tracing::debug!(pid = task.pid, tid = task.tid, ?birth, "a task begins");
        let note = Note::Begin {
            pid: task.pid,
            tid: task.tid,
            parent,
            birth,
            name: procfs::name(task.tid),
        };
        self.output.note(task, note);
    }

    /// Gives a task its last note.
    pub fn end(&mut self, task: &mut Task, how: Ending) {
        tracing::debug!(tid = task.tid, %how, "a task ends");
        rescue::unregister(task.tid);
        if how == Ending::Killed(libc::SIGSYS)
            && let Some(input) = task.possibly_fatal_call.take()
        {
            self.output.note(task, Note::Input(*input));
        }
        let last = self.others.iter().all(|other| other.pid != task.pid);
        self.output.note(task, Note::End { how, last });
        task.give_up_area();
    }

    /// Keeps the other threads of a task's space from running user code until their stops have been
    /// handled. Those in system calls are left alone, since they stop on their way out.
    pub fn pause_others(&mut self, task: &Task) -> io::Result<()> {
        self.stops.collect();
        let mut asked = Vec::new();
        for other in self.others.in_space(&task.space) {
            if other.may_be_running()
                && !self.stops.has(other.tid)
                && ptrace::interrupt(other.tid).is_ok()
            {
                asked.push(other.tid);
            }
        }
        for tid in asked {
            // One that waits in the kernel, say for a page that a paused thread is to supply, will
            // stop before it runs another instruction.
            match self.stops.next_unless(tid, |_| is_blocked(tid)) {
                Ok(Some(stop)) => self.stops.put_back(tid, stop),
                Ok(None) => {}
                Err(error) if is_gone(&error) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// Whether a thread waits for something other than a processor.
pub fn is_blocked(tid: i32) -> bool {
    procfs::stat(tid).is_some_and(|stat| stat.state != 'R')
}

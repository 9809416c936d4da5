//! The observer that makes a re-run take one step otherwise than it would. It passes all notes on to
//! another, which writes the usual trace.

use super::code::identity_of;
use crate::base::LoadBias;
use crate::dwarf::Module;
use crate::probe::{Armed, Needs, Observer, Process};
use crate::trace::context::ContentId;
use crate::trace::note::Note;
use crate::trace::raw::{Batch, SiteId, TaskId};
use crate::trace::steps::{ForcedChange, ForcedStep};
use crate::vars::Machine;
use crate::vars::plan::Plan;
use std::sync::Arc;

pub struct StepForcer<'a> {
    step: ForcedStep,
    notes: &'a mut dyn Observer,
    /// How many tasks have begun. As in the log of steps, an exec begins a new one.
    begun: u32,
    /// The one task that is forced, while it runs.
    task: Option<TaskId>,
    /// How often that has come to the instruction.
    runs: u32,
    pending: Option<ForcedChange>,
}

impl<'a> StepForcer<'a> {
    pub fn new(step: ForcedStep, notes: &'a mut dyn Observer) -> StepForcer<'a> {
        StepForcer {
            step,
            notes,
            begun: 0,
            task: None,
            runs: 0,
            pending: None,
        }
    }
}

impl Observer for StepForcer<'_> {
    fn needs(&self) -> Needs {
        Needs {
            stops: true,
            ..self.notes.needs()
        }
    }

    fn sites(&mut self, _process: &Process, module: &Arc<Module>, _bias: LoadBias) -> Arc<[Armed]> {
        if identity_of(module) != self.step.module {
            return Arc::default();
        }
        Arc::new([Armed {
            site: SiteId(0),
            addr: self.step.addr,
            semaphore: None,
            stopping: true,
            internal: true,
        }])
    }

    fn plan(&mut self, _site: SiteId) -> Arc<Plan> {
        Arc::default()
    }

    fn hits(&mut self, _task: TaskId, _batch: Batch<'_>) {}

    fn stopped(&mut self, task: TaskId, _batch: Batch<'_>, _thread: &dyn Machine) {
        if self.task != Some(task) {
            return;
        }
        if self.runs == self.step.earlier_runs {
            self.pending = self.step.change;
        }
        self.runs = self.runs.saturating_add(1);
    }

    fn take_forced_change(&mut self) -> Option<ForcedChange> {
        self.pending.take()
    }

    fn note(&mut self, task: TaskId, nanos: u64, note: Note) {
        if matches!(note, Note::Begin { .. } | Note::Exec { .. }) {
            if self.begun == self.step.task {
                self.task = Some(task);
            } else if self.task == Some(task) {
                self.task = None;
            }
            self.begun += 1;
        }
        self.notes.note(task, nanos, note);
    }

    fn keep(&mut self, id: ContentId, contents: &[u8]) {
        self.notes.keep(id, contents);
    }

    fn tick(&mut self, nanos: u64) -> Option<u64> {
        self.notes.tick(nanos)
    }

    fn is_done(&self) -> bool {
        self.notes.is_done()
    }
}

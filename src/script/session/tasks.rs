//! What is known of the traced threads and processes, kept up from the engine's notes.

use crate::base::LinkAddr;
use crate::dwarf::Module;
use crate::matcher::Trigger;
use crate::script::diagnostic::Diagnostic;
use crate::script::event::{Mapped, Process};
use crate::script::find::Identity;
use crate::script::value::{Text, Value};
use crate::trace::note::{Birth, Ending, Note};
use crate::trace::{Frames, raw::TaskId};
use rustc_hash::FxHashMap;
use std::{rc::Rc, sync::Arc};

/// What one frame keeps from its entry.
#[derive(Clone, Default)]
pub struct FrameData {
    pub entry_slot: Option<Box<[u64]>>,
    /// For each `.return` handler, what its entry routine gave.
    pub saved: Vec<(usize, Saved)>,
}

pub type Saved = Vec<Result<Value, Diagnostic>>;

/// A call that will return outside the frame that it began in: through a tail call, or a PLT stub.
#[derive(Clone)]
pub struct Away {
    pub frame: u32,
    pub handler: usize,
    pub function: LinkAddr,
    pub saved: Saved,
}

pub struct Task {
    pub pid: i32,
    pub tid: i32,
    pub name: Text,
    /// The time of its latest stamp or note.
    pub nanos: u64,
    pub frames: Frames<FrameData>,
    /// Innermost last.
    pub away: Vec<Away>,
}

#[derive(Default)]
pub struct Tasks {
    pub threads: FxHashMap<TaskId, Task>,
    pub processes: FxHashMap<i32, Process>,
    /// The first process. It is kept after its end, so that `end` probes can name its addresses.
    pub first: Option<i32>,
    modules: FxHashMap<String, Arc<Module>>,
}

impl Process {
    pub fn identity(&self) -> Identity<'_> {
        let invoked_as = self.context.invoked_as.as_ref().map(|path| path.as_path());
        Identity {
            pid: self.pid,
            program: self.context.program.as_path(),
            invoked_as,
        }
    }
}

/// The probes that a note fires before it takes effect, and after.
pub fn triggers(note: &Note) -> (Option<Trigger>, Option<Trigger>) {
    match note {
        Note::Begin {
            birth: Birth::Fork, ..
        } => (None, Some(Trigger::Begin)),
        Note::Begin { pid, tid, .. } if pid != tid => (None, Some(Trigger::ThreadBegin)),
        Note::Exec { .. } => (Some(Trigger::End), Some(Trigger::Begin)),
        Note::End {
            how: Ending::Detached,
            ..
        } => (None, None),
        Note::End { last, .. } => (
            Some(if *last {
                Trigger::End
            } else {
                Trigger::ThreadEnd
            }),
            None,
        ),
        _ => (None, None),
    }
}

impl Tasks {
    /// A note names a module only by its path, and can come before or after the engine shows the module itself.
    pub fn learn(&mut self, module: &Arc<Module>) {
        let path = module.path().to_string_lossy().into_owned();
        let mapped = self
            .processes
            .values_mut()
            .flat_map(|process| &mut process.space.0);
        mapped
            .filter(|mapped| mapped.module.is_none() && mapped.path == path)
            .for_each(|it| it.module = Some(module.clone()));
        self.modules.insert(path, module.clone());
    }

    pub fn note(&mut self, id: TaskId, nanos: u64, note: Note) {
        if let Note::Begin {
            pid,
            tid,
            parent,
            birth,
            name,
        } = note
        {
            let (frames, away) = self
                .inherit(pid, parent, birth)
                .map(|forker| (forker.frames.clone(), forker.away.clone()))
                .unwrap_or_default();
            self.threads.insert(
                id,
                Task {
                    pid,
                    tid,
                    name: name.as_bytes().into(),
                    nanos,
                    frames,
                    away,
                },
            );
            return;
        }
        let Some(task) = self.threads.get_mut(&id) else {
            return;
        };
        let process = self.processes.entry(task.pid).or_default();
        task.nanos = nanos;
        task.frames.note(&note);
        match note {
            Note::Exec { name, context } => {
                (task.tid, task.name) = (task.pid, name.as_bytes().into());
                process.context = Rc::from(context);
                process.space.0.clear();
                task.away.clear();
            }
            Note::Load {
                path,
                bias,
                start,
                end,
                ..
            } => {
                process.space.0.push(Mapped {
                    module: self.modules.get(&path).cloned(),
                    path,
                    range: start..end,
                    bias,
                });
            }
            Note::Unload { start } => process.space.0.retain(|mapped| mapped.range.start != start),
            Note::End { last, .. } => {
                if last && self.first != Some(task.pid) {
                    self.processes.remove(&task.pid);
                }
                self.threads.remove(&id);
            }
            _ => {}
        }
    }

    /// Sets up the process of a new task, and returns the task whose calls it is in the middle of.
    fn inherit(&mut self, pid: i32, parent: Option<TaskId>, birth: Birth) -> Option<&Task> {
        self.first.get_or_insert(pid);
        let forker = parent
            .filter(|_| birth == Birth::Fork)
            .and_then(|parent| self.threads.get(&parent));
        if let Some((forker, original)) =
            forker.and_then(|forker| Some((forker, self.processes.get(&forker.pid)?)))
        {
            let copy = Process {
                pid,
                parent: Some(forker.pid),
                ..original.clone()
            };
            self.processes.insert(pid, copy);
            return Some(forker);
        }
        if birth == Birth::Caught || !self.processes.contains_key(&pid) {
            self.processes.insert(
                pid,
                Process {
                    pid,
                    parent: parent_of(pid),
                    ..Process::default()
                },
            );
        }
        None
    }
}

pub fn parent_of(pid: i32) -> Option<i32> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
}

//! What is known of the traced threads and processes, kept up to date from the engine's notes.

use super::returns::{FrameData, PltCalls};
use crate::dwarf::Module;
use crate::probe::Goroutines;
use crate::script::process::{ModuleMapping, ScriptProcess};
use crate::script::value::Text;
use crate::trace::note::{Birth, Note};
use crate::trace::{Frames, raw::TaskId};
use rustc_hash::FxHashMap;
use std::{path::Path, rc::Rc, sync::Arc};

/// One traced thread.
pub struct ScriptTask {
    pub pid: i32,
    pub tid: i32,
    pub name: Text,
    /// The time of its latest stamp or note.
    pub nanos: u64,
    pub frames: Frames<FrameData>,
    pub plt_calls: PltCalls,
}

#[derive(Default)]
pub struct ScriptTasks {
    pub threads: FxHashMap<TaskId, ScriptTask>,
    pub processes: FxHashMap<i32, ScriptProcess>,
    pub goroutines: Goroutines<Frames<FrameData>>,
    /// The first process is kept after its end, so that `end` probes can name its addresses.
    first_pid: Option<i32>,
    /// The modules that the engine has shown us, by path.
    modules: FxHashMap<String, Arc<Module>>,
}

impl ScriptTasks {
    /// The first process that was traced, even if it has ended.
    pub fn first_process(&self) -> Option<&ScriptProcess> {
        self.processes.get(&self.first_pid?)
    }

    /// The process that a task belongs to.
    pub fn process_of(&self, id: TaskId) -> Option<&ScriptProcess> {
        self.processes.get(&self.threads.get(&id)?.pid)
    }

    /// A module that the engine has opened.
    pub fn module(&self, path: &Path) -> Option<&Arc<Module>> {
        self.modules.get(&*path.to_string_lossy())
    }

    /// Remembers a module that the engine has opened. A note names a module only by its path, and
    /// can come before or after this.
    pub fn add_module(&mut self, module: &Arc<Module>) {
        let path = module.path().to_string_lossy().into_owned();
        for process in self.processes.values_mut() {
            for loaded in &mut process.modules.0 {
                if loaded.module.is_none() && loaded.path == path {
                    loaded.module = Some(module.clone());
                }
            }
        }
        self.modules.insert(path, module.clone());
    }

    /// Brings the table up to date with what has happened to a task.
    pub fn apply_note(&mut self, id: TaskId, nanos: u64, note: Note) {
        if let Note::Begin {
            pid,
            tid,
            parent,
            birth,
            name,
        } = note
        {
            let task = ScriptTask {
                pid,
                tid,
                name: name.as_bytes().into(),
                nanos,
                frames: Frames::default(),
                plt_calls: PltCalls::default(),
            };
            self.add_task(id, task, parent, birth);
            return;
        }
        let Some(task) = self.threads.get_mut(&id) else {
            return;
        };
        let process = self.processes.entry(task.pid).or_default();
        task.nanos = nanos;
        task.frames.note(&note);
        self.goroutines.note(task.pid, &note);
        match note {
            Note::Gap { .. } => task.plt_calls.clear(),
            Note::Exec { name, context } => {
                task.name = name.as_bytes().into();
                task.plt_calls.clear();
                process.context = Rc::from(context);
                process.modules.0.clear();
            }
            Note::Load {
                path,
                bias,
                start,
                end,
                ..
            } => {
                let module = self.modules.get(&path).cloned();
                process.modules.0.push(ModuleMapping {
                    module,
                    path,
                    range: start..end,
                    bias,
                });
            }
            Note::Unload { start } => {
                process
                    .modules
                    .0
                    .retain(|loaded| loaded.range.start != start);
            }
            Note::End { last, .. } => {
                if last && self.first_pid != Some(task.pid) {
                    self.processes.remove(&task.pid);
                }
                self.threads.remove(&id);
            }
            _ => {}
        }
    }

    /// Adds a task, and its process if that is new. A forked child is in the middle of the same
    /// calls as the thread that forked, and has the same modules.
    fn add_task(&mut self, id: TaskId, mut task: ScriptTask, parent: Option<TaskId>, birth: Birth) {
        let pid = task.pid;
        self.first_pid.get_or_insert(pid);
        if birth == Birth::Fork
            && let Some(parent) = parent
            && let Some(parent_task) = self.threads.get(&parent)
            && let Some(parent_process) = self.processes.get(&parent_task.pid)
        {
            task.frames = parent_task.frames.clone();
            task.plt_calls = parent_task.plt_calls.clone();
            let process = ScriptProcess {
                pid,
                parent: Some(parent_task.pid),
                ..parent_process.clone()
            };
            self.processes.insert(pid, process);
        } else if birth == Birth::Caught || !self.processes.contains_key(&pid) {
            self.processes.insert(pid, ScriptProcess::running(pid));
        }
        self.threads.insert(id, task);
    }
}

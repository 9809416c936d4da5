//! The observer that records steps. It passes all notes on to another, which writes the usual trace.

use super::calls::{CallReader, stack_at_exec};
use super::code::SteppedCode;
use crate::arch::syscalls::modern_form;
use crate::base::{Bytes, LoadBias, RuntimeAddr};
use crate::dwarf::{Module, is_loader_name};
use crate::probe::{Armed, Needs, Observer, Process, Syscall};
use crate::trace::context::ContentId;
use crate::trace::note::{Birth, Note};
use crate::trace::raw::{Batch, SiteId, TaskId};
use crate::trace::steps::{StepLog, SteppedCall, TaskStart, TaskSteps};
use crate::vars::Machine;
use crate::vars::plan::Plan;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::io;
use std::ops::Range;
use std::sync::Arc;

/// A system call takes as much memory as this many steps, and counts as that many against the bounds.
const STEPS_PER_CALL: u64 = 16;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepRequest {
    /// The path of the log.
    pub output: Bytes,
    /// Which of the run's steps are kept. Those of all its tasks are counted together.
    pub window: Range<u64>,
    /// The run is let go after this many.
    pub max_steps: u64,
}

/// A module in one process.
#[derive(Clone)]
struct LoadedModule {
    number: u32,
    bias: LoadBias,
    code: Vec<Range<u64>>,
}

#[derive(Default)]
struct SteppedProcess {
    modules: Vec<LoadedModule>,
    /// By address, the number of each instruction that has run.
    instructions: FxHashMap<u64, u32>,
    /// What its exec has left on the stack. It is read at its first system call.
    unread_stack: Option<Range<u64>>,
}

pub struct StepRecorder<'a> {
    request: &'a StepRequest,
    notes: &'a mut dyn Observer,
    log: StepLog,
    code: SteppedCode,
    calls: CallReader,
    /// By the number of a module, a site at each of its functions.
    entries: FxHashMap<u32, Arc<[Armed]>>,
    site_count: u32,
    processes: FxHashMap<i32, SteppedProcess>,
    /// For each task, where its steps now go in the log.
    current: FxHashMap<TaskId, usize>,
}

impl<'a> StepRecorder<'a> {
    pub fn new(request: &'a StepRequest, notes: &'a mut dyn Observer) -> StepRecorder<'a> {
        StepRecorder {
            request,
            notes,
            log: StepLog::default(),
            code: SteppedCode::default(),
            calls: CallReader::default(),
            entries: FxHashMap::default(),
            site_count: 0,
            processes: FxHashMap::default(),
            current: FxHashMap::default(),
        }
    }

    /// Writes the log, and returns how many steps the run took.
    pub fn finish(mut self) -> io::Result<u64> {
        self.log.tasks.retain(|task| !task.instructions.is_empty());
        self.code.describe(&mut self.log);
        self.log.write(self.request.output.as_path())?;
        Ok(self.log.total)
    }

    fn begin(&mut self, task: TaskId, pid: i32, name: &str, start: TaskStart) {
        self.current.insert(task, self.log.tasks.len());
        self.log.tasks.push(TaskSteps {
            number: self.log.tasks.len() as u32,
            pid,
            name: name.to_owned(),
            start,
            ..TaskSteps::default()
        });
    }

    fn steps_of(&mut self, task: TaskId) -> Option<&mut TaskSteps> {
        Some(&mut self.log.tasks[*self.current.get(&task)?])
    }

    fn inherit_modules(&mut self, parent: TaskId, child: i32) {
        let Some(parent) = self.steps_of(parent).map(|steps| steps.pid) else {
            return;
        };
        let modules = self.processes.entry(parent).or_default().modules.clone();
        let process = SteppedProcess {
            modules,
            ..SteppedProcess::default()
        };
        self.processes.insert(child, process);
    }
}

impl SteppedProcess {
    /// The number of the instruction at `pc`, unless the target has made the address up.
    #[cold]
    fn learn(&mut self, pc: u64, code: &mut SteppedCode) -> Option<u32> {
        // A later module has taken the place of any earlier one.
        let mut modules = self.modules.iter().rev();
        let module = modules.find(|it| it.code.iter().any(|range| range.contains(&pc)))?;
        let number = code.instruction(module.number, RuntimeAddr(pc).linked(module.bias));
        self.instructions.insert(pc, number);
        Some(number)
    }
}

impl Observer for StepRecorder<'_> {
    fn needs(&self) -> Needs {
        Needs {
            steps: true,
            syscalls: true,
            ..self.notes.needs()
        }
    }

    fn sites(&mut self, process: &Process, module: &Arc<Module>, bias: LoadBias) -> Arc<[Armed]> {
        // The loader runs long, and computes nothing that a symptom could depend on.
        if is_loader_name(
            &module
                .path()
                .file_name()
                .unwrap_or_default()
                .to_string_lossy(),
        ) {
            return Arc::default();
        }
        let number = self.code.module(module);
        let mut code = Vec::new();
        for segment in module.segments().iter().filter(|it| it.executable) {
            let start = segment.addr.loaded_at(bias).0;
            code.push(start..start.saturating_add(segment.file_size));
        }
        let known = self.processes.entry(process.pid).or_default();
        known.modules.push(LoadedModule { number, bias, code });
        known.instructions.clear();

        let entries = self.entries.entry(number).or_insert_with(|| {
            // Debug info tells compiled code from assembly, and more of that can be copied.
            let _has_lines = !module.is_runtime() && module.require_lines().is_ok();
            let mut sites = Vec::new();
            for addr in module.entries() {
                sites.push(Armed {
                    site: SiteId(self.site_count),
                    addr,
                    semaphore: None,
                    stopping: false,
                    internal: true,
                });
                self.site_count += 1;
            }
            sites.into()
        });
        entries.clone()
    }

    fn plan(&mut self, _site: SiteId) -> Arc<Plan> {
        Arc::default()
    }

    fn hits(&mut self, task: TaskId, mut batch: Batch<'_>) {
        let Some(&index) = self.current.get(&task) else {
            return;
        };
        let steps = &mut self.log.tasks[index];
        let process = self.processes.entry(steps.pid).or_default();
        let window = &self.request.window;
        while let Some((pc, words)) = batch.next_step() {
            let position = self.log.total;
            self.log.total += 1;
            if !window.contains(&position) {
                steps.lacks_start |= position < window.start;
                steps.lacks_end |= position >= window.end;
                continue;
            }
            let known = process.instructions.get(&pc).copied();
            if let Some(number) = known.or_else(|| process.learn(pc, &mut self.code)) {
                steps.instructions.push(number);
                steps.words.extend_from_slice(words);
            }
        }
        if steps.biases.len() != process.modules.len() {
            steps.biases = process
                .modules
                .iter()
                .map(|it| (it.number, it.bias))
                .collect();
        }
    }

    fn syscall(&mut self, task: TaskId, _nanos: u64, call: &Syscall, thread: &dyn Machine) {
        let Some(&index) = self.current.get(&task) else {
            return;
        };
        let steps = &mut self.log.tasks[index];
        steps.thread_pointer = thread.thread_pointer();
        if call.result.is_none() {
            self.log.total += STEPS_PER_CALL;
            steps.lacks_end |= self.log.total > self.request.window.end;
        }
        if steps.lacks_end || self.log.total < self.request.window.start {
            return;
        }
        let (number, arguments) = modern_form(call.number as i64, call.arguments);
        if let Some(result) = call.result {
            if let Some(entered) = steps.calls.last_mut()
                && entered.number == number
            {
                self.calls.complete(entered, result, thread);
            }
            return;
        }
        let stack = self
            .processes
            .get_mut(&steps.pid)
            .and_then(|it| it.unread_stack.take());
        if let Some(stack) = stack.filter(|_| !steps.lacks_start) {
            steps.calls.push(self.calls.exec(stack, thread));
        }
        steps.calls.push(SteppedCall {
            position: steps.instructions.len() as u32,
            number,
            arguments,
            ..SteppedCall::default()
        });
    }

    fn note(&mut self, task: TaskId, nanos: u64, note: Note) {
        if let Note::Begin {
            pid,
            parent,
            birth,
            name,
            ..
        } = &note
        {
            if let (Birth::Fork, Some(parent)) = (birth, parent) {
                self.inherit_modules(*parent, *pid);
            }
            let start = match birth {
                Birth::Thread => TaskStart::Thread,
                _ => TaskStart::Fork,
            };
            self.begin(task, *pid, name, start);
        } else if let Some(steps) = self.steps_of(task) {
            match &note {
                Note::Exec { name, .. } => {
                    let pid = steps.pid;
                    let process = SteppedProcess {
                        unread_stack: stack_at_exec(pid),
                        ..SteppedProcess::default()
                    };
                    self.processes.insert(pid, process);
                    self.begin(task, pid, name, TaskStart::Exec);
                }
                Note::Input(input) => {
                    if let Some(call) = steps.calls.last_mut().filter(|it| it.result.is_none()) {
                        call.input = Some(input.clone());
                    }
                }
                Note::Signal { number, .. } => steps.signal = Some(*number),
                Note::End { how, .. } => steps.ending = Some(*how),
                _ => {}
            }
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
        self.notes.is_done() || self.log.total > self.request.max_steps
    }
}

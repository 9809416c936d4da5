//! What we know of each traced thread and process.

use super::actions::{SignalActions, bit};
use super::repeated_calls::RepeatedCalls;
use super::space::SharedSpace;
use crate::arch::Registers;
use crate::attach::engine::patcher::Patcher;
use crate::attach::engine::rewrite::{Area, ProgramPoint};
use crate::attach::sys::ptrace;
use crate::attach::target::boundary::{CallInProgress, OpenFiles};
use crate::attach::target::catching::Described;
use crate::attach::target::inject::Injectable;
use crate::attach::target::memory::Memory;
use crate::attach::target::restart;
use crate::attach::target::stops::Stops;
use crate::probe::Syscall;
use crate::trace::context::Input;
use crate::trace::raw::TaskId;
use rustc_hash::FxHashMap;
use std::{cell::RefCell, io, rc::Rc};

/// What the threads of a process share, apart from their memory. A vforked child has that in common
/// with its parent, and nothing else.
#[derive(Clone)]
pub struct TracedProcess {
    pub described: Described,
    pub actions: SignalActions,
    /// The end of its heap, once it has asked.
    pub program_break: Option<u64>,
    pub open_files: OpenFiles,
}

pub type SharedProcess = Rc<RefCell<TracedProcess>>;

impl TracedProcess {
    pub fn new(described: Described) -> TracedProcess {
        TracedProcess {
            described,
            actions: SignalActions::default(),
            program_break: None,
            open_files: OpenFiles::default(),
        }
    }

    pub fn shared(self) -> SharedProcess {
        Rc::new(RefCell::new(self))
    }
}

/// Where a thread was when we last heard of it.
#[derive(Clone, Copy, Debug)]
pub enum TaskState {
    /// It was resumed into user code.
    Running,
    /// It is between the entry and the exit of this call, and stops before it runs any user code.
    InSyscall(Syscall),
    /// Job control has stopped it.
    GroupStopped,
    /// We keep it stopped until the other tasks of its space are.
    Parked,
}

/// A single step whose report is still to come, and is ours. Other stops can come before it.
#[derive(Clone, Copy)]
pub struct PendingStep {
    /// A signal that was held back for the step, and is sent again at the next stop.
    pub owed_signal: Option<i32>,
}

/// What becomes of a thread whose stop has been handled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// It runs on, with this signal if that is not 0.
    Run(i32),
    /// It runs one instruction, or up to the handler of this signal.
    Step(i32),
    /// It stays in its group stop.
    Listen,
    /// It is no longer a traced task.
    Gone,
}

pub struct Task {
    pub id: TaskId,
    pub tid: i32,
    pub pid: i32,
    pub state: TaskState,
    pub process: SharedProcess,
    pub space: SharedSpace,
    /// The signals that the program believes to be blocked.
    pub mask: u64,
    /// It has a seccomp filter that might kill it for a call of ours.
    pub has_own_filter: bool,
    /// It uses the memory of its parent, which sleeps until it execs or exits.
    pub is_vforked: bool,
    /// Made when it first runs a stub.
    pub area: Option<Rc<Area>>,
    /// Its area's count of stamps when we last looked.
    pub stamps_seen: u64,
    /// How many promotions its pc takes into account.
    pub epoch: u64,
    pub step: Option<PendingStep>,
    /// A site that has fired already, and at whose trap it is about to arrive.
    pub skips_site: Option<u64>,
    /// The first address of code that it has mapped, which is armed once it is done with the file.
    pub new_code: Option<u64>,
    /// It has mapped code of several files since then.
    pub has_scattered_code: bool,
    /// The stack pointer of a `connect` that we have made it repeat.
    pub repeated_connect: Option<u64>,
    /// Our changes to its memory at the time of a fork that is taking long.
    pub patcher_at_fork: Option<Box<Patcher>>,
    /// It was caught, and has been made to repeat that exec before anything was noted of it.
    pub is_restarted_target: bool,
    /// What the boundary remembers of the call that it is in.
    pub crossing: Option<CallInProgress>,
    /// Its last call, if a seccomp filter seems to have killed it for that.
    pub possibly_fatal_call: Option<Box<Input>>,
    pub calls: RepeatedCalls,
}

impl Task {
    pub fn new(id: TaskId, tid: i32, process: SharedProcess, space: SharedSpace) -> Task {
        let pid = process.borrow().described.about.pid;
        let epoch = space.borrow().patcher.copies.epoch();
        Task {
            id,
            tid,
            pid,
            state: TaskState::Running,
            process,
            space,
            mask: 0,
            has_own_filter: false,
            is_vforked: false,
            area: None,
            stamps_seen: 0,
            epoch,
            step: None,
            skips_site: None,
            new_code: None,
            has_scattered_code: false,
            repeated_connect: None,
            patcher_at_fork: None,
            is_restarted_target: false,
            crossing: None,
            possibly_fatal_call: None,
            calls: RepeatedCalls::default(),
        }
    }

    pub fn is_in(&self, space: &SharedSpace) -> bool {
        Rc::ptr_eq(&self.space, space)
    }

    /// Whether it may be executing user code right now.
    pub fn may_be_running(&self) -> bool {
        matches!(self.state, TaskState::Running)
    }

    pub fn is_parked(&self) -> bool {
        matches!(self.state, TaskState::Parked)
    }

    /// The call that it is in.
    pub fn syscall(&self) -> Option<Syscall> {
        match self.state {
            TaskState::InSyscall(call) => Some(call),
            _ => None,
        }
    }

    pub fn blocks(&self, signal: i32) -> bool {
        self.mask & bit(signal) != 0
    }

    pub fn memory(&self) -> Rc<Memory> {
        self.space.borrow().patcher.memory.clone()
    }

    /// The stopped thread, for running calls of ours.
    pub fn injectable<'s>(&self, stops: &'s mut Stops) -> Injectable<'s> {
        debug_assert!(
            self.syscall().is_none(),
            "a thread in a call of its own cannot make one of ours"
        );
        Injectable {
            tid: self.tid,
            memory: self.memory(),
            has_own_filter: self.has_own_filter,
            stops,
        }
    }

    /// Leaves its area to the next thread of the space that needs one. It must have been drained.
    pub fn give_up_area(&mut self) {
        if let Some(area) = self.area.take() {
            self.space.borrow_mut().patcher.copies.give_back(area);
        }
    }

    /// Whether a function has been promoted since it last ran.
    pub fn is_behind(&self) -> bool {
        self.epoch != self.space.borrow().patcher.copies.epoch()
    }

    /// Moves the stopped thread into the copy, if its function was promoted since it last ran.
    pub fn catch_up(&mut self, registers: &mut Registers) -> io::Result<()> {
        let patcher = &self.space.borrow().patcher;
        let seen = std::mem::replace(&mut self.epoch, patcher.copies.epoch());
        let pc = registers.pc();
        if seen != self.epoch && patcher.copies.is_covered_since(pc, seen) {
            registers.set_pc(patcher.continuation(ProgramPoint { pc, fired: false }));
            ptrace::set_pc(self.tid, registers.pc())?;
        }
        Ok(())
    }

    /// Has a call restart that a stop of ours made fail. Returns whether it changed anything.
    pub fn hide_interruption(&mut self, registers: &mut Registers) -> io::Result<bool> {
        let has_changed = restart::hide_interruption(self.tid, registers)?;
        if restart::is_restarted_connect(registers) {
            self.repeated_connect = Some(registers.sp());
        }
        Ok(has_changed)
    }
}

/// Tasks by their thread's id.
#[derive(Default)]
pub struct Tasks(FxHashMap<i32, Task>);

impl Tasks {
    pub fn insert(&mut self, task: Task) {
        let replaced = self.0.insert(task.tid, task);
        debug_assert!(replaced.is_none(), "a thread has only one task");
    }

    pub fn take(&mut self, tid: i32) -> Option<Task> {
        self.0.remove(&tid)
    }

    pub fn get_mut(&mut self, tid: i32) -> Option<&mut Task> {
        self.0.get_mut(&tid)
    }

    pub fn has(&self, tid: i32) -> bool {
        self.0.contains_key(&tid)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Task> {
        self.0.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Task> {
        self.0.values_mut()
    }

    pub fn in_space(&self, space: &SharedSpace) -> impl Iterator<Item = &Task> {
        self.iter().filter(|task| task.is_in(space))
    }

    /// Takes out all tasks of a space, the lowest id first.
    pub fn take_space(&mut self, space: &SharedSpace) -> Vec<Task> {
        let taken = self.0.extract_if(|_, task| task.is_in(space));
        let mut tasks: Vec<Task> = taken.map(|(_, task)| task).collect();
        tasks.sort_by_key(|task| task.tid);
        tasks
    }
}

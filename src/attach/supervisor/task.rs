//! What we know of each traced thread and process.

use super::signals::Actions;
use super::space::Space;
use crate::attach::engine::rewrite::Area;
use crate::attach::target::inject::Injector;
use crate::attach::target::stops::Stops;
use crate::probe::{self, Syscall};
use crate::trace::raw::TaskId;
use std::{cell::RefCell, io, rc::Rc};

pub type Shared<T> = Rc<RefCell<T>>;

/// What the threads of a process share, their memory aside: a vforked child has that in common with its parent.
#[derive(Clone)]
pub struct Process {
    pub about: probe::Process,
    pub actions: Actions,
    /// It was caught as a `#!` script, which may be only a wrapper around the program that is meant.
    pub follows_exec: bool,
    /// The end of its heap, once it has asked.
    pub program_break: Option<u64>,
}

pub struct Task {
    pub id: TaskId,
    pub tid: i32,
    pub pid: i32,
    pub process: Shared<Process>,
    pub space: Shared<Space>,
    /// The signals that the program believes to be blocked.
    pub mask: u64,
    /// Made when it first runs a stub.
    pub area: Option<Area>,
    /// Its area's count of stamps when we last looked.
    pub stamps_seen: u64,
    /// How many promotions its pc takes into account.
    pub epoch: u64,
    /// The call that it is in.
    pub syscall: Option<Syscall>,
    /// It has mapped code, which is armed once the loader has finished with the file.
    pub mapped_code: bool,
    /// It was resumed by a single step, whose report is ours.
    pub stepping: bool,
    /// We held back Go's preemption signal for a step.
    pub owed_preemption: bool,
    /// The address of a site that fired in a copy which was then taken away, and at whose trap it will arrive.
    pub skips_site: Option<u64>,
    pub sample_due: bool,
    /// Its parent sleeps until it execs or exits.
    pub vforked: bool,
    pub listening: bool,
    /// It is stopped, and waits for the other tasks of its space to be.
    pub parked: bool,
}

impl Task {
    pub fn new(
        id: TaskId,
        tid: i32,
        process: Shared<Process>,
        space: Shared<Space>,
        mask: u64,
    ) -> Task {
        let (pid, epoch) = (process.borrow().about.pid, space.borrow().epoch);
        Task {
            id,
            tid,
            pid,
            process,
            space,
            mask,
            area: None,
            stamps_seen: 0,
            epoch,
            syscall: None,
            mapped_code: false,
            stepping: false,
            owed_preemption: false,
            skips_site: None,
            sample_due: false,
            vforked: false,
            listening: false,
            parked: false,
        }
    }

    pub fn is_in(&self, space: &Shared<Space>) -> bool {
        Rc::ptr_eq(&self.space, space)
    }

    /// Whether it may be executing user code right now.
    pub fn may_be_running(&self) -> bool {
        self.syscall.is_none() && !self.listening && !self.parked
    }

    /// Makes the stopped thread run system calls for `work`.
    pub fn inject<T>(
        &self,
        stops: &mut Stops,
        work: impl FnOnce(&mut Injector) -> io::Result<T>,
    ) -> io::Result<T> {
        let (memory, gadget) = {
            let space = self.space.borrow();
            (space.memory.clone(), space.gadget)
        };
        work(&mut Injector::new(self.tid, &memory, gadget, stops)?)
    }
}

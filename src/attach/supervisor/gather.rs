//! Bringing all tasks of a space to a stop, to let them go or to take their copies away.
//!
//! A task is parked only at a stop that we asked for, with no trap of its own still unreported. At any other stop it
//! is handled as usual, and asked again. So a parked task is between instructions, holds no signal back, and can be
//! rolled back and made to run calls.

use super::clock;
use super::follow::Followed;
use super::signals::has_pending_fault;
use super::space::{Purpose, Space};
use super::task::{Shared, Task};
use super::{Next, Supervisor};
use crate::attach::sys::ptrace::{self, Resume};
use crate::attach::target::catching::Catching;
use crate::attach::target::inject::Injector;
use crate::attach::target::stops::{Stop, Stops};
use crate::trace::note::{Ending, Note};
use std::io;

impl Supervisor<'_> {
    /// Starts letting go of everything.
    pub(super) fn leave(&mut self) {
        self.leaving = true;
        self.catcher.watcher = None;
        self.dismiss_followed();
        let spaces: Vec<_> = self.tasks.values().map(|task| task.space.clone()).collect();
        spaces
            .iter()
            .for_each(|space| self.gather(space, Purpose::Leave));
    }

    /// Lets go of a task's whole space, which we cannot trace safely.
    pub(super) fn give_up_on(&mut self, task: &Task, warning: String) {
        if task.space.borrow().gathering != Some(Purpose::Leave) {
            let gap = Note::Gap {
                lost: 0,
                reason: warning.clone(),
            };
            self.delivery.note(task.id, clock::now(), gap);
            self.tally.warn(warning);
            self.gather(&task.space, Purpose::Leave);
        }
    }

    pub(super) fn gather(&mut self, space: &Shared<Space>, purpose: Purpose) {
        let earlier = space.borrow().gathering;
        space.borrow_mut().gathering = earlier.max(Some(purpose));
        for task in self
            .tasks
            .values()
            .filter(|task| earlier.is_none() && task.is_in(space))
        {
            // It fails only if the thread has been killed.
            let _ = ptrace::interrupt(task.tid);
        }
    }

    /// Returns whether the task is to stay stopped.
    pub(super) fn park(&mut self, task: &mut Task, stop: Stop, next: Next) -> bool {
        // A vforked child must run on: its parent cannot stop before it has left.
        if task.space.borrow().gathering.is_none() || task.vforked || matches!(next, Next::Step(_))
        {
            task.parked = false;
            return false;
        }
        let asked_for = matches!(stop, Stop::Interrupted | Stop::Group);
        task.parked = asked_for && !has_pending_fault(task.tid);
        if !asked_for {
            let _ = ptrace::interrupt(task.tid);
        } else if !task.parked && next == Next::Listen {
            // The fault is reported before any instruction runs, so the group stop is not broken.
            let _ = ptrace::resume(task.tid, Resume::ToSyscall, 0);
            return true;
        }
        task.parked
    }

    pub(super) fn proceed_if_gathered(&mut self, space: &Shared<Space>) {
        let Some(purpose) = space.borrow().gathering else {
            return;
        };
        if self
            .tasks
            .values()
            .any(|task| task.is_in(space) && !task.parked)
        {
            return;
        }
        let mut tids: Vec<i32> = self
            .tasks
            .values()
            .filter(|task| task.is_in(space))
            .map(|task| task.tid)
            .collect();
        tids.sort_unstable();
        // Each step is tried whatever failed before it: a failure means that the process is dying.
        for tid in &tids {
            let Some(mut task) = self.tasks.remove(tid) else {
                continue;
            };
            let _ = roll_back(&mut task);
            self.drain(&mut task);
            space.borrow_mut().spare_areas.extend(task.area.take());
            self.tasks.insert(task.tid, task);
        }
        let restored = match purpose {
            Purpose::Leave => space.borrow_mut().restore(),
            Purpose::Demote => space.borrow_mut().demote(),
        };
        if let (Err(error), Some(tid)) = (
            restored,
            tids.iter().find(|&&tid| ptrace::registers(tid).is_ok()),
        ) {
            self.tally.warn(format!(
                "the code of process {tid} could not be put back: {error}; restart it"
            ));
        }
        space.borrow_mut().gathering = None;
        while let Some(mut task) = tids.pop().and_then(|tid| self.tasks.remove(&tid)) {
            if purpose == Purpose::Leave {
                self.detach(task, tids.is_empty());
            } else {
                // The stop that follows tells whether it is in a group stop.
                let _ = ptrace::interrupt(task.tid)
                    .and_then(|()| ptrace::resume(task.tid, Resume::ToSyscall, 0));
                task.parked = false;
                self.tasks.insert(task.tid, task);
            }
        }
    }

    fn detach(&mut self, mut task: Task, is_last: bool) {
        if is_last {
            // At worst our memory stays mapped, unused.
            let _ = unmap_all(&task, &mut self.stops);
        }
        if ptrace::resume(task.tid, Resume::Detach, 0).is_err() {
            // It has been killed, and will stop once more.
            self.followed.insert(task.tid, Followed::default());
        }
        self.end(&mut task, Ending::Detached);
    }
}

/// Takes a parked task out of our code, and off its area.
fn roll_back(task: &mut Task) -> io::Result<()> {
    let (mut registers, space) = (ptrace::registers(task.tid)?, task.space.borrow());
    let position = space.roll_back(&mut registers, task.area.as_ref());
    task.skips_site = (position.fired && space.has_site_at(position.pc)).then_some(position.pc);
    if task
        .area
        .as_ref()
        .is_some_and(|area| area.base == registers.gs_base)
    {
        registers.gs_base = 0;
    }
    ptrace::set_registers(task.tid, &registers)
}

fn unmap_all(task: &Task, stops: &mut Stops) -> io::Result<()> {
    let (areas, clock, modules) = {
        let space = &mut *task.space.borrow_mut();
        (
            std::mem::take(&mut space.spare_areas),
            space.clock.take(),
            std::mem::take(&mut space.modules),
        )
    };
    if modules.iter().all(|loaded| loaded.arena.is_empty()) && clock.is_none() {
        return Ok(());
    }
    task.inject(stops, |injector: &mut Injector| {
        areas
            .into_iter()
            .try_for_each(|area| area.unmap(injector).map(drop))?;
        clock
            .iter()
            .try_for_each(|clock| clock.unmap(injector).map(drop))?;
        modules
            .iter()
            .try_for_each(|loaded| loaded.arena.unmap(injector))
    })
}

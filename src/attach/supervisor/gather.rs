//! Bringing all tasks of a space to a stop, to refresh our patches or to let the space go.
//!
//! A task is parked only at a stop that we asked for, with no trap of its own still unreported. At
//! any other stop it is handled as usual, and asked again. So a parked task is between instructions,
//! holds no signal back, and can be rolled back and made to run calls.

use super::follow::Followed;
use super::space::{Purpose, SharedSpace};
use super::task::{Next, Task, TaskState};
use super::tracer::{Tracer, is_blocked};
use super::{arming, rescue};
use crate::attach::sys::ptrace::{self, Resume};
use crate::attach::target::stops::{Stop, is_gone};
use crate::trace::note::Ending;
use std::io;
use std::time::{Duration, Instant};

/// How long the tasks of a space may take to stop. One that waits for a vforked child, a dead file
/// server or a page from a parked thread never will.
pub const PATIENCE: Duration = Duration::from_secs(5);

/// If a gathering has been requested, asks the space's other tasks to stop.
pub fn ask_others(tracer: &Tracer, space: &SharedSpace) {
    let mut borrowed = space.borrow_mut();
    let Some(gathering) = &mut borrowed.gathering else {
        return;
    };
    if gathering.asked_at.is_some() {
        return;
    }
    tracing::debug!(purpose = ?gathering.purpose, "gathering the tasks of a space");
    gathering.asked_at = Some(Instant::now());
    for task in tracer.others.in_space(space) {
        // It fails only if the thread has been killed.
        let _ = ptrace::interrupt(task.tid);
    }
}

/// Lets a task go on as its handler has decided, unless it is to wait for the others of its space.
pub fn resume_or_park(task: &mut Task, stop: Stop, mut next: Next) {
    // A vforked child must run on, since its parent cannot stop before it has left.
    let is_wanted = task.space.borrow().gathering.is_some()
        && !task.is_vforked
        && !matches!(next, Next::Step(_));
    if is_wanted {
        if !matches!(stop, Stop::Interrupted | Stop::Group) {
            let _ = ptrace::interrupt(task.tid);
        } else if ptrace::has_pending_fault(task.tid) {
            // The fault is reported before any instruction runs, so a group stop is not broken.
            next = Next::Run(0);
        } else {
            task.state = TaskState::Parked;
            return;
        }
    }
    let (how, signal) = match next {
        Next::Run(signal) if task.calls.is_logging() => (Resume::Run, signal),
        Next::Run(signal) => (Resume::ToSyscall, signal),
        Next::Step(signal) => (Resume::Step, signal),
        Next::Listen => (Resume::Listen, 0),
        Next::Gone => return,
    };
    if next == Next::Listen {
        task.state = TaskState::GroupStopped;
    } else if task.syscall().is_none() {
        task.state = TaskState::Running;
    }
    // It fails only if the thread has been killed.
    let _ = ptrace::resume(task.tid, how, signal);
}

/// Does what the space was gathered for, if all its tasks are parked by now.
pub fn proceed_if_gathered(tracer: &mut Tracer, followed: &mut Followed, space: &SharedSpace) {
    let Some(gathering) = space.borrow().gathering else {
        return;
    };
    if !tracer.others.in_space(space).all(Task::is_parked) {
        return;
    }
    let mut tasks = tracer.others.take_space(space);
    let mut live = None;
    for (index, task) in tasks.iter_mut().enumerate() {
        // A failure means that the thread is dying.
        if roll_back(task).is_ok() {
            live.get_or_insert(index);
        }
        tracer.output.drain(task);
        task.give_up_area();
    }
    if let Some(index) = live {
        let task = &mut tasks[index];
        task.memory().use_thread(task.tid);
        if gathering.purpose == Purpose::Refresh
            && let Err(error) = refresh(tracer, task)
            && !is_gone(&error)
        {
            tracer.output.give_up_on(task, error);
        }
        if space.borrow().is_being_left() {
            restore(tracer, task);
        }
    }
    let is_being_left = space.borrow().is_being_left();
    space.borrow_mut().gathering = None;
    let tids: Vec<i32> = tasks.iter().map(|task| task.tid).collect();
    for task in tasks {
        tracer.others.insert(task);
    }
    // The first thread comes last, and so is the one whose end is that of the process.
    for &tid in tids.iter().rev() {
        if is_being_left {
            detach(tracer, followed, tid);
        } else {
            unpark(tracer, tid);
        }
    }
}

/// Takes a parked task out of our code, and off its area.
fn roll_back(task: &mut Task) -> io::Result<()> {
    let mut registers = ptrace::registers(task.tid)?;
    let patcher = &task.space.borrow().patcher;
    let position = patcher.roll_back_for_good(&mut registers);
    if position.fired && patcher.traps.has_trap_at(position.pc) {
        task.skips_site = Some(position.pc);
    }
    ptrace::set_registers(task.tid, &registers)
}

fn refresh(tracer: &mut Tracer, task: &mut Task) -> io::Result<()> {
    task.space.borrow_mut().patcher.take_copies_out()?;
    let is_for_good = task.space.borrow().patcher.copies.traps_only.is_some();
    if is_for_good && task.space.borrow().patcher.bytes_for_copies() > 0 {
        // At worst that memory stays mapped, unused.
        let _ = task
            .injectable(&mut tracer.stops)
            .inject(|injector| task.space.borrow_mut().patcher.unmap_copies(injector));
    }
    arming::replant(tracer, task)
}

/// Takes all that is ours out of the task's space.
fn restore(tracer: &mut Tracer, task: &Task) {
    let restored = task.space.borrow().patcher.restore();
    match restored {
        Ok(()) if task.space.borrow().patcher.has_mappings() => {
            // At worst our memory stays mapped, unused.
            let _ = task
                .injectable(&mut tracer.stops)
                .inject(|injector| task.space.borrow_mut().patcher.unmap_all(injector));
        }
        Err(error) if ptrace::registers(task.tid).is_ok() => {
            let pid = task.pid;
            tracer.output.tally.warn(format!(
                "the code of process {pid} could not be put back: {error}; restart it"
            ));
        }
        _ => {}
    }
}

fn detach(tracer: &mut Tracer, followed: &mut Followed, tid: i32) {
    let Some(mut task) = tracer.others.take(tid) else {
        return;
    };
    if tracer.stops.has(tid) || ptrace::resume(tid, Resume::Detach, 0).is_err() {
        // It has been killed, and its last stops are still to be handled.
        followed.add(tid);
    }
    tracer.end(&mut task, Ending::Detached);
}

fn unpark(tracer: &mut Tracer, tid: i32) {
    let Some(task) = tracer.others.get_mut(tid) else {
        return;
    };
    task.state = TaskState::Running;
    // The stop that follows tells whether it is in a group stop.
    if !tracer.stops.has(tid) && ptrace::interrupt(tid).is_ok() {
        let _ = ptrace::resume(tid, Resume::ToSyscall, 0);
    }
}

/// Lets go of each space whose tasks have not all stopped in time.
pub fn release_overdue(tracer: &mut Tracer) {
    let is_overdue = |task: &&Task| {
        let gathering = task.space.borrow().gathering;
        let asked_at = gathering.and_then(|gathering| gathering.asked_at);
        !task.is_parked()
            && !tracer.stops.has(task.tid)
            && asked_at.is_some_and(|time| time.elapsed() > PATIENCE)
            && is_blocked(task.tid)
    };
    let Some(stuck) = tracer.others.iter().find(is_overdue) else {
        return;
    };
    let reason = format!("its thread {} does not stop", stuck.tid);
    tracer.output.give_up_on(stuck, reason);
    let space = stuck.space.clone();
    let tids: Vec<i32> = tracer
        .others
        .in_space(&space)
        .map(|task| task.tid)
        .collect();
    rescue::release(&space, &tids);
    tracer.stops.forget(&tids);
    for tid in tids {
        if let Some(mut task) = tracer.others.take(tid) {
            tracer.end(&mut task, Ending::Detached);
        }
    }
}

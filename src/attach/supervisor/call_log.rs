//! System calls without stops.
//!
//! The two stops of a call cost a hundred times as much as a small read. So a thread that does nothing but read and
//! write the same few descriptors logs those calls itself, from a copy of the function that makes them.
//!
//! It then runs without stops at its calls, and yet we must see every other call. The kernel's *syscall user
//! dispatch* does that: it raises SIGSYS in place of each call that our stubs have not let through. Unlike a seccomp
//! filter it can be turned off again, and that is the first thing that we do at any stop of the thread. So all other
//! code of the supervisor meets only threads that stop at each call, and nothing stays behind when we leave.
//!
//! The log has only successes. A call that fails, or whose entry a stop has come before, is noted at that stop.
//! Without this feature of the kernel, which ptrace has had since Linux 6.4, every call stops.

use super::crossings::cross;
use super::task::{Next, Task};
use super::tracer::Tracer;
use super::traps::{self, repair_signal};
use crate::arch::Registers;
use crate::attach::engine::rewrite::CallLog;
use crate::attach::sys::ptrace::{self, SignalInfo};
use crate::attach::target::boundary::RepeatableCall;
use crate::attach::target::restart::is_restarting;
use crate::probe::Syscall;
use std::io;

/// The log is opened after so many such calls in a row. The call that ends it takes a third stop, and looking at a
/// descriptor costs about as much, so that at worst adds a few percent.
const CALLS_IN_A_ROW: u32 = 16;
/// A function is copied once a thread has made so many such calls. The first copy in a library takes as long.
const CALLS_BEFORE_COPYING: u32 = 200;

/// At the entry of any call.
pub fn entered(tracer: &mut Tracer, task: &mut Task, call: &Syscall) {
    task.calls.may_be_dispatched = false;
    outdate_permits(tracer, task, call);
}

/// Another thread's permits must not outlive what they were given for. It can earn new ones while this
/// call is under way, so this is done both before and after.
fn outdate_permits(tracer: &mut Tracer, task: &Task, call: &Syscall) {
    if !RepeatableCall::is_outdated_by(call) {
        return;
    }
    for other in tracer.others.iter_mut() {
        if other.is_in(&task.space) && other.calls.in_a_row > 0 {
            other.calls.are_outdated = true;
            if let Some(area) = &other.area {
                CallLog(area).revoke_permits();
            }
        }
    }
}

/// The last thing at the exit of any call: opens the log if the thread has earned that.
pub fn exited(
    tracer: &mut Tracer,
    task: &mut Task,
    call: &Syscall,
    registers: &mut Registers,
) -> io::Result<()> {
    outdate_permits(tracer, task, call);
    if std::mem::take(&mut task.calls.are_outdated) || !RepeatableCall::has_number(call.number) {
        task.calls.start_over();
        return Ok(());
    }
    if registers.syscall_result() < 0 || !may_log(tracer, task) {
        return Ok(());
    }
    task.calls.in_a_row = task.calls.in_a_row.saturating_add(1);
    if task.calls.in_a_row < CALLS_IN_A_ROW {
        return Ok(());
    }
    task.calls.earned = task.calls.earned.saturating_add(1);
    if task.calls.earned < CALLS_BEFORE_COPYING {
        return Ok(());
    }
    if !matches!(ptrace::dispatch_selector(task.tid), Ok(None)) {
        tracing::debug!(tid = task.tid, "its system calls cannot be dispatched");
        task.calls.is_refused = true;
        return Ok(());
    }
    if !has_stubs(tracer, task, registers)? || !has_permit(tracer, task, call, registers) {
        task.calls.start_over();
        return Ok(());
    }
    // It gets its area at the stub that it is about to run.
    let Some(area) = task.area.clone() else {
        return Ok(());
    };
    CallLog(&area).open(task.calls.permits());
    ptrace::set_dispatch_selector(task.tid, Some(CallLog(&area).selector()))?;
    task.calls.open_log();
    Ok(())
}

fn may_log(tracer: &Tracer, task: &Task) -> bool {
    let space = task.space.borrow();
    let needs_every_stop = tracer.needs.syscalls || tracer.needs.steps || space.agent.is_some();
    let can_have_copies = tracer.rewrites() && space.patcher.copies.traps_only.is_none();
    can_have_copies
        && !needs_every_stop
        && !task.calls.is_refused
        && !task.has_own_filter
        && !task.is_vforked
        && space.gathering.is_none()
}

/// Whether the call was made from a copy that can log it. If need be, that is made now, and the thread moved there.
fn has_stubs(tracer: &mut Tracer, task: &mut Task, registers: &mut Registers) -> io::Result<bool> {
    let pc = registers.pc();
    if task.space.borrow().patcher.copies.logs_calls_at(pc) {
        return Ok(true);
    }
    if !traps::promote_for_calls(tracer, task, pc)? {
        return Ok(false);
    }
    task.catch_up(registers)?;
    Ok(true)
}

/// Whether the call has a permit. If need be, it is given one now.
fn has_permit(
    tracer: &mut Tracer,
    task: &mut Task,
    call: &Syscall,
    registers: &mut Registers,
) -> bool {
    let mut index = task.calls.repeated.iter().position(|known| known.is(call));
    if index.is_none() && task.calls.repeated.len() < CallLog::MAX_PERMITS {
        let new = cross(tracer, task, registers, |boundary, thread| {
            boundary.repeatable(thread, call)
        });
        index = new.is_some().then_some(task.calls.repeated.len());
        task.calls.repeated.extend(new);
    }
    index.is_some_and(|index| call.arguments[2] <= task.calls.repeated[index].max_bytes)
}

/// The first thing at any stop: has the thread stop at its calls again, and notes all that it has done meanwhile.
pub fn close(tracer: &mut Tracer, task: &mut Task) -> io::Result<()> {
    let Some(area) = task.area.clone().filter(|_| task.calls.is_logging()) else {
        return Ok(());
    };
    tracer.output.drain(task);
    task.calls
        .close_log(&mut task.process.borrow_mut().open_files);
    CallLog(&area).revoke_permits();
    let pending = CallLog(&area).take_pending();
    ptrace::set_dispatch_selector(task.tid, None)?;
    let Some(return_to) = pending.filter(|_| tracer.needs.inputs) else {
        return Ok(());
    };

    let actual = ptrace::registers(task.tid)?;
    let mut registers = actual;
    let has_been_made = task.space.borrow().patcher.roll_back(&mut registers).pc == return_to;
    let result = registers.syscall_result();
    // A call that this stop has interrupted is made again, and seen then.
    let is_interrupted = is_restarting(&actual) || result == -i64::from(libc::EINTR);
    let permit = task.calls.repeated.get(CallLog(&area).pending_permit());
    if let Some(permit) = permit.filter(|_| has_been_made && !is_interrupted) {
        let call = Syscall {
            number: permit.number as u64,
            arguments: registers.syscall_arguments(),
            result: Some(result),
        };
        cross(tracer, task, &mut registers, |boundary, thread| {
            boundary.note_unseen(thread, &call)
        });
    }
    Ok(())
}

/// Whether a thread has stopped for a call that our stubs did not let through. If a SIGSYS of the program's was
/// blocked and pending, the kernel reports only that one.
pub fn is_dispatched(task: &Task, info: &SignalInfo, is_merged: bool) -> bool {
    task.calls.may_be_dispatched
        && (info.is_dispatched_call() || is_merged && info.number == libc::SIGSYS)
}

/// Has the thread make that call again, now with its two stops.
pub fn repeat_dispatched(
    tracer: &mut Tracer,
    task: &mut Task,
    mut registers: Registers,
) -> io::Result<Next> {
    task.calls.may_be_dispatched = false;
    let repaired = repair_signal(tracer, task, libc::SIGSYS);
    task.catch_up(&mut registers)?;
    registers.repeat_dispatched_call();
    ptrace::set_registers(task.tid, &registers)?;
    repaired?;
    Ok(Next::Run(0))
}

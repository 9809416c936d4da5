//! What a traced thread's system calls mean for us.
//!
//! The kernel stops a thread at the entry and at the exit of each call, and reports both alike. They
//! alternate, so the task's state tells which one this is, on any kernel.

use super::actions::SignalAction;
use super::crossings::cross;
use super::task::{Next, Task, TaskState};
use super::tracer::Tracer;
use super::{agents, call_log, footprint, mappings, signals, spawning, stubs};
use crate::arch::{self, Registers, StateChange};
use crate::attach::engine::rewrite::ProgramPoint;
use crate::attach::sys::ptrace;
use crate::attach::target::context::cannot_change;
use crate::attach::target::restart::{is_restarting, mend_connect};
use crate::attach::target::seccomp::{self, NewFilter};
use crate::attach::target::stops::is_gone;
use crate::probe::Syscall;
use std::io;

/// Stands for any call of another convention, such as the 32-bit one, whose numbers mean other things.
const FOREIGN: u64 = u64::MAX;

/// Handles a thread that has stopped at the entry or the exit of a call.
pub fn handle(tracer: &mut Tracer, task: &mut Task) -> io::Result<Next> {
    let registers = ptrace::registers(task.tid)?;
    task.step = None;
    match task.syscall() {
        Some(call) => exited(tracer, task, call, registers)?,
        None if registers.may_be_syscall_entry() => entered(tracer, task, registers)?,
        // The exit of a call whose entry was before our time.
        None => {}
    }
    Ok(Next::Run(0))
}

fn entered(tracer: &mut Tracer, task: &mut Task, mut registers: Registers) -> io::Result<()> {
    let number = match registers.syscall_number() {
        Some(number) if registers.is_native_syscall() => number as u64,
        _ => FOREIGN,
    };
    let call = Syscall {
        number,
        arguments: registers.syscall_arguments(),
        result: None,
    };
    tracing::trace!(tid = task.tid, number, "enters a call");
    task.state = TaskState::InSyscall(call);
    if !agents::answer_doorbell(tracer, task, &call)? {
        agents::drain(tracer, task);
    }
    task.catch_up(&mut registers)?;
    spawning::entered(tracer, task, &call);
    call_log::entered(tracer, task, &call);
    mappings::entered(tracer, task, &call)?;
    if number as i64 == libc::SYS_rt_sigaction {
        note_new_action(task, &call);
    }
    if seccomp::new_filter(number as i64, &call.arguments) == Some(NewFilter::ForProcess) {
        // No other thread may be made to run a call until we know whether it has the filter.
        tracer.focus = Some(task.tid);
    }
    show(tracer, task, &call, registers);
    if tracer.needs.inputs && number != FOREIGN {
        let crossing = cross(tracer, task, &mut registers, |boundary, thread| {
            boundary.enter(thread, &call)
        });
        task.crossing = Some(crossing.inspect_err(|error| fail_rerun(tracer, task, error))?);
    }
    Ok(())
}

/// A re-run whose swaps or guard cannot be carried out must not go on as if it had them.
fn fail_rerun(tracer: &mut Tracer, task: &Task, error: &io::Error) {
    let changes = tracer.options.changes.as_ref();
    if changes.is_some_and(|it| !it.swaps.is_empty()) && !is_gone(error) {
        let error = io::Error::other(error.to_string());
        tracer.failed_change = Some(cannot_change("a file or an answer")(error));
        // It fails only if the thread has ended.
        let _ = ptrace::signal_thread(task.tid, libc::SIGKILL);
    }
}

/// This is done at the entry, because the call may write the old action over the new one.
fn note_new_action(task: &Task, call: &Syscall) {
    let [signal, addr, ..] = call.arguments;
    let mut action = SignalAction::default();
    if addr != 0 && task.memory().read(addr, action.bytes_mut()).is_ok() {
        task.process.borrow_mut().actions.set(signal as i32, action);
    }
}

fn exited(
    tracer: &mut Tracer,
    task: &mut Task,
    mut call: Syscall,
    mut registers: Registers,
) -> io::Result<()> {
    let number = call.number as i64;
    task.state = TaskState::Running;
    task.patcher_at_fork = None;
    let crossing = task.crossing.take();
    if let Some(crossing) = &crossing {
        let restored = cross(tracer, task, &mut registers, |boundary, thread| {
            boundary.exit(thread, crossing)
        });
        restored.inspect_err(|error| fail_rerun(tracer, task, error))?;
    }
    if number == libc::SYS_rt_sigreturn {
        signals::handler_returned(tracer, task, &registers)?;
    } else {
        task.catch_up(&mut registers)?;
    }
    if task.repeated_connect.take() == Some(registers.sp()) && number == libc::SYS_connect {
        mend_connect(task.tid, &mut registers)?;
    }
    if task.hide_interruption(&mut registers)? {
        // The kernel looks at the restart code only on its way through a stop or a signal.
        ptrace::interrupt(task.tid)?;
    }
    let result = registers.syscall_result();
    call.result = Some(result);

    // The thread is outside any stub, so this is a chance to empty its buffer.
    tracer.output.drain(task);
    if let Some(area) = &task.area {
        area.rewind();
    }
    tracer.output.clocks.advance(arch::ticks_now());

    if footprint::give_way_to_call(tracer, task, &call, result) {
        return repeat(task, &call, registers);
    }
    if !arch::syscalls::is_error(result) {
        stubs::after_syscall(task, &call, result as u64, &registers)?;
        footprint::after_syscall(tracer, task, &call);
    }
    if let Some(changes) = &tracer.options.changes {
        tracer.seeder.overrule(changes, task.tid, &call)?;
    }
    if let Some(crossing) = crossing
        && !is_restarting(&registers)
    {
        let may_be_fatal = task.has_own_filter && registers.may_be_killed_by_filter();
        task.possibly_fatal_call = cross(tracer, task, &mut registers, |boundary, thread| {
            let fatal = may_be_fatal.then(|| Box::new(boundary.as_fatal(thread, &call)));
            boundary.note(thread, crossing, &call);
            fatal
        });
    }
    if number == libc::SYS_rt_sigprocmask || number == libc::SYS_rt_sigreturn {
        task.mask = ptrace::signal_mask(task.tid)?;
    }
    if !arch::syscalls::is_error(result) {
        note_new_filter(tracer, task, &call);
        note_state_change(tracer, task, &call);
    }
    mappings::exited(tracer, task, &call, result)?;
    show(tracer, task, &call, registers);
    call_log::exited(tracer, task, &call, &mut registers)
}

/// Has a thread that is at the exit of a call make that call again.
fn repeat(task: &Task, call: &Syscall, mut registers: Registers) -> io::Result<()> {
    let patcher = &task.space.borrow().patcher;
    let next = patcher.roll_back(&mut registers).pc;
    let instruction = ProgramPoint::after_site(next - arch::SYSCALL_INSTRUCTION.len() as u64);
    let addr = patcher.continuation(instruction);
    registers.prepare_syscall(addr, call.number as i64, call.arguments);
    ptrace::set_registers(task.tid, &registers)
}

fn note_new_filter(tracer: &mut Tracer, task: &mut Task, call: &Syscall) {
    let Some(filter) = seccomp::new_filter(call.number as i64, &call.arguments) else {
        return;
    };
    task.has_own_filter = true;
    if filter == NewFilter::ForProcess {
        for other in tracer.others.iter_mut() {
            other.has_own_filter |= other.pid == task.pid;
        }
    }
}

fn note_state_change(tracer: &mut Tracer, task: &Task, call: &Syscall) {
    match arch::state_change(call.number as i64, &call.arguments) {
        Some(StateChange::TakesAreaRegister) if tracer.rewrites() => {
            let mut space = task.space.borrow_mut();
            space.fall_back_to_traps(arch::AREA_REGISTER_IS_TAKEN);
        }
        Some(StateChange::EnablesShadowStack) => {
            let reason = "it has a shadow stack; use --engine uprobe";
            tracer.output.give_up_on(task, reason);
        }
        _ => {}
    }
}

/// Shows the call to an observer that wants to see each.
fn show(tracer: &mut Tracer, task: &Task, call: &Syscall, registers: Registers) {
    if tracer.needs.syscalls && call.number != FOREIGN {
        let others = &mut tracer.others;
        tracer
            .output
            .show_thread(task, registers, others, |observer, id, nanos, thread| {
                observer.syscall(id, nanos, call, thread)
            });
    }
}

//! Telling our signals from the program's, and delivering those as they would be without us.
//!
//! A handler must see the program's own registers, so a thread is rolled back out of our code before
//! delivery. When the handler returns, the thread goes on in our code again, past its site if that
//! had fired. Whatever fails on the way, a signal of the program's is never swallowed.
//!
//! An action belongs to the whole process, and the kernel resets it when our code raises that signal
//! in a thread that blocks it. Until we have put it back, no other thread may be given that signal:
//! see `is_contested`.

use super::actions::Disposition;
use super::task::{Next, PendingStep, Task};
use super::tracer::Tracer;
use super::{call_log, footprint, stubs, traps};
use crate::arch::{self, Registers, SYSCALL_INSTRUCTION};
use crate::attach::engine::rewrite::ProgramPoint;
use crate::attach::engine::stray;
use crate::attach::sys::ptrace::{self, Resume, SignalInfo};
use crate::attach::target::restart::is_restarting;
use crate::attach::target::stops::{Stop, is_gone};
use crate::base::LinkAddr;
use crate::trace::note::Note;
use libc::{SIGBUS, SIGSEGV, SIGTRAP};
use std::io;

/// Handles a thread that has stopped for a signal.
pub fn handle(tracer: &mut Tracer, task: &mut Task, signal: i32) -> io::Result<Next> {
    let registers = ptrace::registers(task.tid)?;
    let info = ptrace::signal_info(task.tid)?;
    let was_stepping = task.step.take().is_some();
    if was_stepping && signal == SIGTRAP && info.code > 0 && info.code != arch::TRAP_SIGNAL_CODE {
        return stepped(tracer, task, registers, &info);
    }

    // If the program's own signal was blocked and pending when our code raised the same one, the
    // kernel reports only the program's.
    let is_merged = !info.is_fault() && task.blocks(signal);
    let may_be_trap = signal == SIGTRAP && (info.code == arch::TRAP_SIGNAL_CODE || is_merged);
    let may_be_fault = [SIGSEGV, SIGBUS].contains(&signal) && (info.is_fault() || is_merged);
    let pc = registers.pc();
    let is_our_trap = may_be_trap
        && task
            .space
            .borrow()
            .patcher
            .has_trap_at(arch::trap_before(pc));
    let is_our_fault = may_be_fault && task.space.borrow().patcher.is_stub(pc);
    let is_our_call = call_log::is_dispatched(task, &info, is_merged);
    if is_our_trap || is_our_fault || is_our_call {
        let next = if is_our_trap {
            traps::trapped(tracer, task, registers)
        } else if is_our_call {
            call_log::repeat_dispatched(tracer, task, registers)
        } else {
            stubs::faulted(tracer, task, registers, &info)
        };
        if is_merged {
            ptrace::signal_thread(task.tid, signal)?;
        }
        return next;
    }
    if let Some(pc) = repair_stray_patch(task, &registers, &info) {
        ptrace::set_pc(task.tid, pc)?;
        let warning = format!(
            "process {} runs a copy that it made of its own code, and that is not traced",
            task.pid
        );
        tracer.output.note_gap(task, warning);
        traps::repair_signal(tracer, task, signal)?;
        return Ok(Next::Run(0));
    }

    let is_caused_by_us = match signal {
        SIGTRAP if info.code == libc::TRAP_TRACE => stubs::is_step_of_ours(task, pc),
        SIGSEGV if info.is_fault() => footprint::give_way_to_stack(tracer, task, info.addr),
        _ => false,
    };
    if is_caused_by_us {
        traps::repair_signal(tracer, task, signal)?;
        return Ok(Next::Run(0));
    }

    tracing::debug!(tid = task.tid, signal, "a signal of the program's");
    match pass_on(tracer, task, registers, info, was_stepping) {
        Err(error) if !is_gone(&error) => {
            tracer.output.give_up_on(task, error);
            Ok(Next::Run(signal))
        }
        next => next,
    }
}

/// If the signal comes from a patch that the program has copied elsewhere, takes that patch out, and
/// returns the address at which the thread goes on. A copy that cannot be written stays as it is.
fn repair_stray_patch(task: &Task, registers: &Registers, info: &SignalInfo) -> Option<u64> {
    let patcher = &task.space.borrow().patcher;
    let pc = registers.pc();
    if info.number == SIGTRAP && info.code == arch::TRAP_SIGNAL_CODE {
        let trap = arch::trap_before(pc);
        if patcher.code_at(trap).is_none() && stray::repair_trap(patcher, trap).ok()? {
            return Some(trap);
        }
    }
    if info.number == SIGSEGV && info.is_fault() && info.addr == pc {
        return stray::repair_jump(patcher, pc).ok()?;
    }
    None
}

fn pass_on(
    tracer: &mut Tracer,
    task: &mut Task,
    mut registers: Registers,
    info: SignalInfo,
    was_stepping: bool,
) -> io::Result<Next> {
    let signal = info.number;
    // A signal in place of a step's end means that no frame could be built, and then the reset of
    // its action is the kernel's own.
    let is_contested = !was_stepping && is_contested(tracer, task, signal);
    if is_contested {
        tracer.pause_others(task)?;
    }
    let disposition = task.process.borrow().actions.disposition(task.tid, signal);
    if is_contested && disposition != Disposition::Handled {
        return reinstall_handler(tracer, task, signal);
    }
    task.catch_up(&mut registers)?;
    task.hide_interruption(&mut registers)?;
    let next = deliver(tracer, task, registers, info, disposition)?;
    if is_contested && matches!(next, Next::Step(_)) {
        tracer.focus = Some(task.tid);
    }
    Ok(next)
}

/// Whether the task expects a handler that another thread, which blocks the signal, resets whenever
/// our code raises it there. The others must then wait until the task is in that handler.
fn is_contested(tracer: &Tracer, task: &Task, signal: i32) -> bool {
    let action = task.process.borrow().actions.of(signal);
    if !action.is_some_and(|action| action.has_handler()) || task.blocks(signal) {
        return false;
    }
    let mut others = tracer.others.iter();
    others.any(|other| other.pid == task.pid && other.blocks(signal))
}

/// The signal comes again as the task's next stop, before which no other thread runs.
fn reinstall_handler(tracer: &mut Tracer, task: &Task, signal: i32) -> io::Result<Next> {
    let action = task.process.borrow().actions.of(signal).unwrap_or_default();
    task.injectable(&mut tracer.stops).inject(|injector| {
        injector.keep_signal(signal);
        action.install(injector, signal)
    })?;
    // Pass the stop with which every injection ends.
    ptrace::resume(task.tid, Resume::ToSyscall, 0)?;
    match tracer.stops.next_of(task.tid)? {
        Stop::Interrupted => tracer.focus = Some(task.tid),
        stop => tracer.stops.put_back(task.tid, stop),
    }
    Ok(Next::Run(0))
}

fn deliver(
    tracer: &mut Tracer,
    task: &mut Task,
    actual: Registers,
    mut info: SignalInfo,
    disposition: Disposition,
) -> io::Result<Next> {
    let signal = info.number;
    let is_handled = disposition == Disposition::Handled;
    let mut registers = actual;
    let position = task.space.borrow().patcher.roll_back(&mut registers);
    if is_handled && signal == libc::SIGURG && position.fired && is_in_go_code(task, position.pc) {
        // Go's handler parks the goroutine and resumes it later without a signal frame, so we could
        // not tell then that its site had fired. The instruction is finished first.
        task.step = Some(PendingStep {
            owed_signal: Some(signal),
        });
        return Ok(Next::Step(0));
    }
    if disposition != Disposition::Harmless {
        ptrace::set_registers(task.tid, &registers)?;
        if task.space.borrow().patcher.is_stub(actual.pc()) {
            tracer.output.abandon_stub(task);
        }
        // Its pc is now an original one, whatever has been promoted. That matters for a namespace's
        // init, which survives a signal that it does not handle.
        task.epoch = 0;
        if info.is_fault() && info.addr == actual.pc() {
            info.addr = registers.pc();
            ptrace::set_signal_info(task.tid, &info)?;
        }
    }
    let note = Note::Signal {
        number: signal,
        pc: position.pc,
        fault_addr: if info.is_fault() {
            Some(info.addr)
        } else {
            None
        },
        handled: is_handled,
    };
    tracer.output.note(task, note);
    if disposition == Disposition::Fatal {
        // If it survives, it must catch up before it runs.
        ptrace::interrupt(task.tid)?;
    }
    if !is_handled {
        return Ok(Next::Run(signal));
    }

    let fired_at = if is_restarting(&registers) {
        // A call that is restarted runs its instruction again.
        Some(position.pc - SYSCALL_INSTRUCTION.len() as u64)
    } else if position.fired {
        Some(position.pc)
    } else {
        None
    };
    task.space
        .borrow_mut()
        .fired_frames
        .enter(registers.sp(), fired_at);
    task.process.borrow_mut().actions.delivered(signal);
    // The program sees EINTR after a handler, and any further `connect` is its own.
    task.repeated_connect = None;
    // The step ends at the handler's first instruction, where its mask can be read.
    task.step = Some(PendingStep { owed_signal: None });
    Ok(Next::Step(signal))
}

/// Whether `pc` is in a Go module, and not at a system call, which Go's handler leaves alone.
fn is_in_go_code(task: &Task, pc: u64) -> bool {
    let traps = &task.space.borrow().patcher.traps;
    let Some(index) = traps.module_at(pc) else {
        return false;
    };
    let armed = &traps.modules[index];
    let start = armed.linked(pc);
    let end = LinkAddr(start.0 + SYSCALL_INSTRUCTION.len() as u64);
    let module = &armed.mapped.module;
    module.is_go() && module.bytes(start..end) != Some(&SYSCALL_INSTRUCTION)
}

/// A step of ours has ended: after one instruction, or at the start of a handler.
fn stepped(
    tracer: &mut Tracer,
    task: &mut Task,
    mut registers: Registers,
    info: &SignalInfo,
) -> io::Result<Next> {
    if info.code == libc::TRAP_TRACE {
        traps::repair_signal(tracer, task, SIGTRAP)?;
    } else {
        task.mask = ptrace::signal_mask(task.tid)?;
    }
    task.catch_up(&mut registers)?;
    Ok(Next::Run(0))
}

/// At the exit of `rt_sigreturn`: moves the thread back into our code.
pub fn handler_returned(
    tracer: &mut Tracer,
    task: &mut Task,
    registers: &Registers,
) -> io::Result<()> {
    tracer.output.note(task, Note::SignalReturn);
    let mut space = task.space.borrow_mut();
    let pc = registers.pc();
    let fired = space.fired_frames.leave(registers.sp(), pc);
    let goes_on_at = space.patcher.continuation(ProgramPoint { pc, fired });
    if fired && goes_on_at == pc && space.patcher.traps.has_trap_at(pc) {
        // Its copy or slot was taken out while the handler ran.
        task.skips_site = Some(pc);
    }
    task.epoch = space.patcher.copies.epoch();
    ptrace::set_pc(task.tid, goes_on_at)
}

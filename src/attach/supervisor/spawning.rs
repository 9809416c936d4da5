//! New threads and forked children.

use super::actions::SignalActions;
use super::agents;
use super::task::Task;
use super::tracer::Tracer;
use crate::arch;
use crate::attach::limits;
use crate::attach::sys::ptrace;
use crate::attach::target::memory::Memory;
use crate::attach::target::stops::Stop;
use crate::probe::Syscall;
use crate::trace::note::{Birth, Note};
use std::io;

/// Only `clone3` has this flag, and the libc crate's constant for it does not fit its type.
const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;

fn has(flags: u64, flag: i32) -> bool {
    flags & flag as u64 != 0
}

/// The flags of a call that makes a thread or a process, or `None` for any other call.
pub fn clone_flags(task: &Task, call: &Syscall) -> Option<u64> {
    match call.number as i64 {
        libc::SYS_clone => Some(call.arguments[0]),
        libc::SYS_clone3 => {
            // The flags are the first field of its argument.
            let mut word = [0; 8];
            task.memory().read(call.arguments[0], &mut word).ok()?;
            Some(u64::from_ne_bytes(word))
        }
        number => arch::implied_clone_flags(number),
    }
}

/// At the entry of any call. If it would make a child that we cannot trace, the process is let go.
/// The stop that we ask for makes the kernel restart the call, which then happens after we have gone.
pub fn entered(tracer: &mut Tracer, task: &Task, call: &Syscall) {
    let Some(flags) = clone_flags(task, call) else {
        return;
    };
    if has(flags, libc::CLONE_UNTRACED) {
        let reason = "it starts a thread that may not be traced, as LeakSanitizer does at exit; \
                      use --engine uprobe";
        return tracer.output.give_up_on(task, reason);
    }
    // The child would have our traps, and we could neither serve them nor take them out.
    if !has(flags, libc::CLONE_VM)
        && let Err(error) = Memory::open(task.tid)
    {
        let reason = limits::advice(&error).unwrap_or(
            "it forks after making itself undumpable, so its child is closed to us; \
             run with CAP_SYS_PTRACE",
        );
        return tracer.output.give_up_on(task, reason);
    }
    // The child's memory is copied now, so our books must not change until we have copied them too.
    tracer.focus = Some(task.tid);
}

/// Makes a task of the thread `tid`, which `parent` has just started.
pub fn spawned(tracer: &mut Tracer, parent: &Task, tid: i32) -> io::Result<()> {
    let call = parent.syscall();
    let flags = call
        .and_then(|call| clone_flags(parent, &call))
        .unwrap_or(0);
    let first_stop = tracer.stops.next_of(tid)?;
    tracer.stops.put_back(tid, first_stop);
    if matches!(first_stop, Stop::Ended(_) | Stop::Exiting) {
        return Ok(());
    }

    let shares_memory = has(flags, libc::CLONE_VM);
    let space = if shares_memory {
        parent.space.clone()
    } else {
        let space = parent.space.borrow();
        let patcher = parent.patcher_at_fork.as_deref().unwrap_or(&space.patcher);
        space.forked(patcher, tid)?
    };
    let is_thread = has(flags, libc::CLONE_THREAD);
    let process = if is_thread {
        parent.process.clone()
    } else {
        let mut process = parent.process.borrow().clone();
        process.described = process.described.forked(tid);
        if flags & CLONE_CLEAR_SIGHAND != 0 {
            process.actions = SignalActions::without_handlers(tid);
        }
        process.shared()
    };
    // It has inherited the address of its parent's area, and must fault to get its own.
    if let Some(area) = &parent.area
        && let Ok(mut registers) = ptrace::registers(tid)
        && registers.area_base() == area.base
    {
        registers.set_area_base(0);
        // This fails only if it was killed.
        let _ = ptrace::set_registers(tid, &registers);
    }

    let mut child = tracer.new_task(tid, process, space);
    if !shares_memory {
        agents::forked(parent, &child);
    }
    child.mask = parent.mask;
    child.has_own_filter = parent.has_own_filter;
    child.is_vforked = shares_memory && has(flags, libc::CLONE_VFORK);
    tracer.output.note(parent, Note::Spawn { child: child.id });
    let birth = if is_thread {
        Birth::Thread
    } else {
        Birth::Fork
    };
    tracer.begin(&child, Some(parent.id), birth);
    if !shares_memory && child.memory().is_near_descriptor_limit() {
        tracer.output.give_up_on(&child, limits::TOO_MANY_FILES);
    }
    tracer.others.insert(child);
    Ok(())
}

//! A process that has run an exec: whether it is traced in its new program, and how that begins.

use super::actions::SignalActions;
use super::crossings::cross;
use super::rescue;
use super::space::Space;
use super::task::{Task, TracedProcess};
use super::tracer::Tracer;
use crate::arch::{self, Registers};
use crate::attach::limits;
use crate::attach::sys::process;
use crate::attach::sys::ptrace::{self, Resume};
use crate::attach::target::catching::Catcher;
use crate::attach::target::context::{self, ChangeError};
use crate::attach::target::memory::{Memory, Stopped};
use crate::attach::target::seccomp;
use crate::attach::target::stops::{Stop, is_gone};
use crate::base::procfs;
use crate::probe::Root;
use crate::trace::context::Context;
use crate::trace::note::{Ending, Note};
use crate::vars::Machine;
use nix::unistd::{getegid, geteuid};
use std::io;
use std::os::unix::fs::MetadataExt;

const WORD_BYTES: u64 = 8;

/// What becomes of a process at its exec.
pub enum AfterExec {
    /// It is stopped, and is traced as this task.
    Traced(Box<Task>),
    /// It is stopped, and is not traced.
    Untraced,
    /// It has been killed, and its last stops are still to be handled.
    Dying,
    /// It has been let go.
    Released,
}

/// Takes the task of the thread that has run the exec off the books. The kernel reports the exec of
/// any thread under the id of its process, whose first thread then ends without a report.
pub fn take_old_task(tracer: &mut Tracer, pid: i32, former_tid: i32) -> Option<Task> {
    let mut old = tracer.others.take(former_tid);
    if let Some(mut first_thread) = tracer.others.take(pid) {
        rescue::unregister(pid);
        let note = Note::End {
            how: Ending::Exited(0),
            last: old.is_none(),
        };
        tracer.output.note(&first_thread, note);
        first_thread.give_up_area();
    }
    if let Some(old) = &mut old {
        rescue::unregister(old.tid);
        tracer.output.drain(old);
        old.give_up_area();
    }
    old
}

/// Decides on a process that is stopped at its exec. `old` is its task from before, if it had one.
/// With `catcher` as `None`, nothing more is to be traced.
pub fn enter_program(
    tracer: &mut Tracer,
    catcher: Option<&Catcher>,
    pid: i32,
    stop: Stop,
    old: Option<&Task>,
) -> AfterExec {
    match try_to_enter(tracer, catcher, pid, stop, old) {
        Ok(outcome) => outcome,
        Err(error) if is_gone(&error) => AfterExec::Dying,
        Err(error) => {
            tracer.output.tally.warn(untraced_warning(pid, &error));
            AfterExec::Untraced
        }
    }
}

fn try_to_enter(
    tracer: &mut Tracer,
    catcher: Option<&Catcher>,
    pid: i32,
    stop: Stop,
    old: Option<&Task>,
) -> io::Result<AfterExec> {
    // The thread can run calls of ours only once the exec itself has returned.
    if stop == Stop::Exec {
        ptrace::resume(pid, Resume::ToSyscall, 0)?;
        let next = tracer.stops.next_of(pid)?;
        if next != Stop::Syscall {
            tracer.stops.put_back(pid, next);
            return Ok(AfterExec::Dying);
        }
    }
    let registers = ptrace::registers(pid)?;
    if registers.is_native_mode() && has_lost_privileges(pid) {
        exec_again_untraced(tracer, pid, &registers)?;
        return Ok(AfterExec::Released);
    }
    let before = old.map(|old| old.process.borrow().described.clone());
    let Some(described) = catcher.and_then(|catcher| catcher.after_exec(pid, before.as_ref()))
    else {
        return Ok(AfterExec::Untraced);
    };
    if !registers.is_native_mode() {
        return Err(io::Error::other(format!(
            "it is a 32-bit program, and stepdiff traces {} only",
            arch::DISPLAY_NAME
        )));
    }
    let space = Space::open(pid)?;
    if space.borrow().patcher.memory.is_near_descriptor_limit() {
        return Err(io::Error::other(limits::TOO_MANY_FILES));
    }
    let process = TracedProcess::new(described).shared();
    let mut task = match old {
        Some(old) => {
            rescue::register(pid, &space);
            Task::new(old.id, pid, process, space)
        }
        None => tracer.new_task(pid, process, space),
    };
    task.is_restarted_target = old.is_some_and(|old| old.is_restarted_target);
    task.has_own_filter = match old {
        Some(old) => old.has_own_filter,
        None => seccomp::has_own_filter(pid),
    };
    Ok(AfterExec::Traced(Box::new(task)))
}

/// Makes the changes to a caught process's context that the options ask for, and returns the context
/// that it then has. The outer error is ptrace's.
pub fn change_context(
    tracer: &mut Tracer,
    task: &Task,
) -> io::Result<Result<Option<Context>, ChangeError>> {
    let Some(mut changes) = tracer.options.changes.clone() else {
        return Ok(Ok(None));
    };
    let mut registers = ptrace::registers(task.tid)?;
    let reopened = cross(tracer, task, &mut registers, |boundary, thread| {
        boundary.stand_ins_for_descriptors(thread)
    });
    match reopened {
        // A descriptor that is changed in its own right comes later, and wins.
        Ok(reopened) => _ = changes.descriptors.splice(..0, reopened),
        Err(error) => return Ok(Err(context::cannot_change("an inherited file")(error))),
    }
    if !changes.affect_exec() {
        return Ok(Ok(None));
    }
    task.injectable(&mut tracer.stops)
        .inject(|injector| Ok(context::apply(&changes, injector).map(Some)))
}

/// Has a task repeat its exec, if its program is swapped or its personality has just been changed.
/// Returns whether it will.
pub fn restart_if_changed(tracer: &mut Tracer, task: &Task, is_caught: bool) -> io::Result<bool> {
    let Some(changes) = &tracer.options.changes else {
        return Ok(false);
    };
    let has_new_personality = is_caught && changes.personality.is_some();
    let mut registers = ptrace::registers(task.tid)?;
    let stand_in = cross(tracer, task, &mut registers, |boundary, thread| {
        boundary.stand_in_for_program(thread)
    })?;
    let path = match stand_in {
        Some(path) => path,
        None if has_new_personality => context::capture(task.pid).program_inside_root(),
        None => return Ok(false),
    };
    tracing::debug!(pid = task.pid, %path, "repeating the exec");
    let addr = task
        .injectable(&mut tracer.stops)
        .inject(|injector| context::write_below_stack(injector, &[&path[..], &[0]].concat()))?;
    prepare_exec(task.pid, &registers, addr)?;
    Ok(true)
}

/// Tells the observer what a task runs now. `given` is its context, if we have changed that.
pub fn announce_program(
    tracer: &mut Tracer,
    task: &mut Task,
    given: Option<Context>,
    is_caught: bool,
) -> io::Result<()> {
    if let Some(changes) = &tracer.options.changes {
        tracer.seeder.exec(changes, task.pid)?;
    }
    task.mask = ptrace::signal_mask(task.tid)?;
    task.process.borrow_mut().actions = SignalActions::without_handlers(task.tid);
    let mut context = given.unwrap_or_else(|| context::capture(task.pid));
    let mut registers = ptrace::registers(task.tid)?;
    cross(tracer, task, &mut registers, |boundary, thread| {
        boundary.describe_exec(thread, &mut context, is_caught);
    });
    let note = Note::Exec {
        name: procfs::name(task.tid),
        context: Box::new(context.clone()),
    };
    tracer.output.note(task, note);
    cross(tracer, task, &mut registers, |boundary, thread| {
        boundary.exec(thread, &context, is_caught)
    })
}

/// Sets the registers of a process that is at the end of its exec so that it runs the program whose
/// path is at `path`, with the same arguments and environment.
fn prepare_exec(pid: i32, registers: &Registers, path: u64) -> io::Result<()> {
    let memory = Memory::open(pid)?;
    // The stack starts with the number of arguments, then has their addresses and a null, and then
    // the addresses of the environment.
    let count = Stopped::new(pid, registers, &memory).read_word(registers.sp());
    let count = count.ok_or(io::ErrorKind::InvalidData)?;
    let arguments = registers.sp() + WORD_BYTES;
    let environment = arguments + (count + 1) * WORD_BYTES;
    let mut again = *registers;
    again.prepare_syscall(
        memory.syscall_instruction(pid)?,
        libc::SYS_execve,
        [path, arguments, environment, 0, 0, 0],
    );
    ptrace::set_registers(pid, &again)
}

/// Has a process that is at the end of its exec repeat it, with us gone.
fn exec_again_untraced(tracer: &mut Tracer, pid: i32, registers: &Registers) -> io::Result<()> {
    let remedy = match tracer.options.target.root {
        Some(Root::Command(_)) => "run stepdiff as root, with --user",
        _ => "run stepdiff as root",
    };
    tracer.output.tally.warn(format!(
        "{} is not traced, or it would lose its privileges; {remedy}",
        procfs::program(pid).display()
    ));
    if let Some(path) = procfs::auxiliary(pid, libc::AT_EXECFN) {
        prepare_exec(pid, registers, path)?;
    }
    ptrace::resume(pid, Resume::Detach, 0)
}

fn untraced_warning(pid: i32, error: &io::Error) -> String {
    if error.kind() == io::ErrorKind::PermissionDenied {
        // Its path is hidden from us too, and so is the stack from which it could repeat its exec.
        return format!(
            "{} is not traced: we may not read it, and if it is setuid it runs without its \
             privileges; run stepdiff as root, with CAP_SYS_PTRACE",
            procfs::name(pid)
        );
    }
    let reason = limits::advice(error).map_or(error.to_string(), str::to_owned);
    format!("{} is not traced: {reason}", procfs::program(pid).display())
}

/// Whether the kernel has withheld a program's set-user-id, set-group-id or capabilities because we
/// trace it without privileges.
fn has_lost_privileges(pid: i32) -> bool {
    if geteuid().is_root() {
        return false;
    }
    let program = procfs::path(pid, "exe");
    let Ok(file) = program.metadata() else {
        return false;
    };
    let sets_user = file.mode() & libc::S_ISUID != 0 && file.uid() != geteuid().as_raw();
    let sets_group = file.mode() & libc::S_ISGID != 0 && file.gid() != getegid().as_raw();
    if !sets_user && !sets_group && !process::file_has_capabilities(&program) {
        return false;
    }
    // A script's interpreter gets nothing from the script's mode, and must not be given its
    // arguments twice. So the program must have been run by its own name.
    let Some(path) = procfs::invoked_as(pid) else {
        return false;
    };
    let invoked = procfs::path(pid, "cwd").join(path).metadata();
    invoked.is_ok_and(|invoked| invoked.ino() == file.ino())
}

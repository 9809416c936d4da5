//! Attaching to a process that is already running.

use super::actions::SignalActions;
use super::arming;
use super::follow::Followed;
use super::space::Space;
use super::task::{Task, TracedProcess};
use super::tracer::Tracer;
use crate::arch;
use crate::attach::error::Error;
use crate::attach::sys::ptrace::{self, Resume};
use crate::attach::sys::seize::seize;
use crate::attach::target::catching::Catcher;
use crate::attach::target::inject::Injectable;
use crate::attach::target::modules::{ModuleChanges, mappings_note};
use crate::attach::target::restart::hide_interruption;
use crate::attach::target::stops::{OPTIONS, Stop, is_gone};
use crate::attach::target::{context, seccomp};
use crate::base::procfs;
use crate::trace::note::{Birth, Note};
use rustc_hash::FxHashSet;
use std::{io, time::Duration};

/// While a process is being stopped, new threads are found by listing them.
const ATTACH_OPTIONS: i32 =
    libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_TRACEEXIT;
/// How long a thread may take to stop, as in a read from a slow disk.
const PATIENCE: Duration = Duration::from_secs(10);

struct StoppedThread {
    tid: i32,
    stop: Stop,
}

/// Stops the process of which `thread` is a thread, and makes tasks of all its threads. Returns the
/// first, which is still stopped and on which `start` must be called. `None` means that the process
/// was in an exec or an exit, and is followed through that.
pub fn attach(
    tracer: &mut Tracer,
    followed: &mut Followed,
    catcher: &Catcher,
    thread: i32,
) -> Result<Option<Task>, Error> {
    let pid = procfs::status(thread)
        .ok_or(Error::NoSuchProcess(thread))?
        .tgid;
    if arch::has_shadow_stack(thread) {
        let reason = "it has a shadow stack; use --engine uprobe as root";
        return Err(Error::NotPermitted { pid, reason });
    }
    read_debug_info(tracer, catcher, pid);
    let mut stopped = Vec::new();
    let result = stop_all(tracer, followed, pid, &mut stopped).and_then(|()| {
        if !stopped.is_empty() {
            return adopt(tracer, catcher, pid, &stopped)
                .map_err(|error| Error::of_seize(pid, error));
        }
        if followed.has(pid) {
            return Ok(None);
        }
        Err(Error::NoSuchProcess(pid))
    });
    if !matches!(result, Ok(Some(_))) {
        for thread in stopped {
            if ptrace::resume(thread.tid, Resume::Detach, 0).is_err() {
                // It has been killed, and its last stops are still to be handled.
                followed.add(thread.tid);
            }
        }
    }
    result
}

/// This takes long, so it is done while the process still runs.
fn read_debug_info(tracer: &mut Tracer, catcher: &Catcher, pid: i32) {
    let about = catcher.describe(pid, pid).about;
    let maps = procfs::maps(pid).unwrap_or_default();
    for mapped in ModuleChanges::find(pid, &maps, &[], tracer.loader).new {
        tracer
            .output
            .observer()
            .sites(&about, &mapped.module, mapped.bias);
    }
}

/// Seizes and stops every thread. One that is stopped starts no other, so the list comes to an end.
fn stop_all(
    tracer: &mut Tracer,
    followed: &mut Followed,
    pid: i32,
    stopped: &mut Vec<StoppedThread>,
) -> Result<(), Error> {
    let mut tried = FxHashSet::default();
    let mut has_met_exec = false;
    'listing: loop {
        let mut new = procfs::threads(pid);
        new.retain(|&tid| tried.insert(tid));
        if new.is_empty() {
            return Ok(());
        }
        let mut asked = Vec::new();
        let mut refusal = None;
        for tid in new {
            let mut is_in_exec = false;
            let mut seized = seize(tid, ATTACH_OPTIONS, || {
                is_in_exec = true;
                tracer.stops.let_threads_end();
            });
            if is_in_exec {
                // Unless the exec has failed, only its own thread is left, under the first thread's id.
                stopped.retain(|thread| ptrace::registers(thread.tid).is_ok());
                tried = stopped.iter().map(|thread| thread.tid).collect();
                has_met_exec = true;
                continue 'listing;
            }
            if seized.is_err() && has_met_exec && procfs::is_our_tracee(tid) {
                seized = Ok(());
            }
            match seized.and_then(|()| ptrace::interrupt(tid)) {
                Ok(()) => asked.push(tid),
                Err(error) => match Error::of_seize(tid, error) {
                    Error::NoSuchProcess(_) => {}
                    error => _ = refusal.get_or_insert(error),
                },
            }
        }
        for tid in asked {
            match await_stop(tracer, followed, tid) {
                Ok(Some(stop)) => {
                    followed.remove(tid);
                    stopped.push(StoppedThread { tid, stop });
                }
                Ok(None) if procfs::is_our_tracee(tid) => {}
                // An exec may have given its id to a thread that we have not seized.
                Ok(None) => _ = tried.remove(&tid),
                Err(error) => {
                    refusal.get_or_insert(Error::system("stop a thread of the process")(error));
                }
            }
        }
        if let Some(error) = refusal {
            return Err(error);
        }
    }
}

/// Returns `None` if the thread ends or execs instead, which is then handled as for any followed thread.
fn await_stop(tracer: &mut Tracer, followed: &mut Followed, tid: i32) -> io::Result<Option<Stop>> {
    loop {
        let gives_up = |waited| waited > PATIENCE || !procfs::is_our_tracee(tid);
        let stop = match tracer.stops.next_unless(tid, gives_up) {
            Ok(Some(stop)) => stop,
            Ok(None) if !procfs::is_our_tracee(tid) => return Ok(None),
            Ok(None) => return Err(io::ErrorKind::TimedOut.into()),
            Err(error) if is_gone(&error) => return Ok(None),
            Err(error) => return Err(error),
        };
        // Each request fails only if the thread has been killed, and then its end comes next.
        match stop {
            Stop::Interrupted | Stop::Group => {
                if let Ok(mut registers) = ptrace::registers(tid)
                    && hide_interruption(tid, &mut registers).is_ok()
                    && ptrace::set_options(tid, OPTIONS).is_ok()
                {
                    return Ok(Some(stop));
                }
            }
            Stop::Signal(signal) => {
                let _ = ptrace::interrupt(tid);
                let _ = ptrace::resume(tid, Resume::Run, signal);
            }
            stop => {
                let _ = ptrace::set_options(tid, OPTIONS);
                followed.add(tid);
                tracer.stops.put_back(tid, stop);
                return Ok(None);
            }
        }
    }
}

/// Makes tasks of a process's stopped threads, and returns the first.
fn adopt(
    tracer: &mut Tracer,
    catcher: &Catcher,
    pid: i32,
    threads: &[StoppedThread],
) -> io::Result<Option<Task>> {
    let first_tid = threads[0].tid;
    let space = Space::open(first_tid)?;
    let mut process = TracedProcess::new(catcher.describe(pid, first_tid));
    let mut first_thread = Injectable {
        tid: first_tid,
        memory: space.borrow().patcher.memory.clone(),
        has_own_filter: seccomp::has_own_filter(first_tid),
        stops: &mut tracer.stops,
    };
    process.actions = first_thread.inject(SignalActions::query)?;
    let process = process.shared();

    let mut first = None;
    for &StoppedThread { tid, stop } in threads {
        let (Ok(mask), Ok(registers)) = (ptrace::signal_mask(tid), ptrace::registers(tid)) else {
            continue;
        };
        if registers.area_base() != 0 {
            let reason = arch::AREA_REGISTER_IS_TAKEN.to_owned();
            space.borrow_mut().patcher.copies.traps_only = Some(reason);
        }
        let mut task = tracer.new_task(tid, process.clone(), space.clone());
        task.mask = mask;
        task.has_own_filter = seccomp::has_own_filter(tid);
        tracer.begin(&task, None, Birth::Attached);
        if first.is_none() {
            let note = Note::Exec {
                name: procfs::name(pid),
                context: Box::new(context::capture(pid)),
            };
            tracer.output.note(&task, note);
            first = Some(task);
        } else {
            tracer.stops.put_back(tid, stop);
            tracer.others.insert(task);
        }
    }
    Ok(first)
}

/// Arms the modules that a process has when we meet it.
pub fn start(tracer: &mut Tracer, task: &mut Task) -> io::Result<()> {
    let maps = arming::update_modules(tracer, task)?;
    tracer.output.note(task, mappings_note(&maps));
    Ok(())
}

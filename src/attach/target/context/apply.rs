//! Changes the context of a process that is stopped at its exec, before its first instruction.
//!
//! The command that led to the exec runs untouched, so whatever it prepares is still prepared, and
//! whatever confines the process still does. Each change is a system call that the process is made
//! to run, except for the arguments and the environment, which are data on its stack. Ids change
//! before any path is opened, so that a path is never opened with more rights than the process will
//! have.

use super::capture::capture;
use super::changes::{Changes, Reopen};
use super::stack::{self, write_below_stack};
use crate::arch::syscalls::plain_signal_action;
use crate::attach::target::inject::Injector;
use crate::base::procfs;
use crate::trace::context::{
    Context, FileKind, Ids, LIMIT_NAMES, Limit, SIGNALS, signal_bit, signal_name,
};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;

/// The size of the kernel's set of signals, which `rt_sigaction` must be told.
const SIGNAL_SET_BYTES: u64 = 8;

#[derive(Debug, thiserror::Error)]
#[error("cannot change {what} for the re-run: {source}")]
pub struct ChangeError {
    what: String,
    source: io::Error,
}

pub fn cannot_change(what: impl Into<String>) -> impl FnOnce(io::Error) -> ChangeError {
    move |source| ChangeError {
        what: what.into(),
        source,
    }
}

/// Returns the context as it now is, which `capture` cannot: `/proc` goes on showing the old
/// arguments and environment. After an error the process is half changed, and must be killed.
pub fn apply(changes: &Changes, injector: &mut Injector) -> Result<Context, ChangeError> {
    tracing::debug!(pid = injector.tid, "changing the context at the exec");
    let given = capture(injector.tid);
    let arguments = changes.changed_arguments(&given.arguments);
    let environment = changes.changed_environment(&given.environment);
    if arguments != given.arguments || environment != given.environment {
        stack::rebuild(injector, &arguments, &environment)
            .map_err(cannot_change("the arguments and the environment"))?;
    }
    for (name, limit) in &changes.limits {
        set_limit(injector, name, *limit).map_err(cannot_change(name))?;
    }
    if let Some(ignored) = changes.ignored_signals {
        for signal in SIGNALS {
            let should_ignore = ignored & signal_bit(signal) != 0;
            if should_ignore != given.signal_state(signal).ignored {
                set_ignored(injector, signal, should_ignore)
                    .map_err(cannot_change(signal_name(signal)))?;
            }
        }
    }
    if let Some(umask) = changes.umask {
        injector
            .call(libc::SYS_umask, &[umask.into()])
            .map_err(cannot_change("the umask"))?;
    }
    if let Some(ids) = &changes.ids
        && changes.ids != given.ids
    {
        set_ids(injector, ids, given.ids.as_ref()).map_err(cannot_change("the user and groups"))?;
    }
    if let Some(directory) = &changes.directory {
        set_directory(injector, directory)
            .map_err(cannot_change(format!("the directory to {directory}")))?;
    }
    for (number, file) in &changes.descriptors {
        if *number == libc::STDIN_FILENO {
            drain_stdin(injector.tid, &given);
        }
        set_descriptor(injector, *number as u64, file.as_ref())
            .map_err(cannot_change(format!("descriptor {number}")))?;
    }
    for &(number, flags) in &changes.descriptor_flags {
        let arguments = [number, libc::F_SETFL, flags].map(|it| it as u64);
        injector
            .call(libc::SYS_fcntl, &arguments)
            .map_err(cannot_change(format!("the flags of descriptor {number}")))?;
    }
    if let Some(personality) = changes.personality {
        injector
            .call(libc::SYS_personality, &[personality.into()])
            .map_err(cannot_change("the personality"))?;
    }
    if let Some(blocked) = changes.blocked_signals {
        injector.mask = blocked;
    }
    Ok(Context {
        arguments,
        environment,
        blocked_signals: injector.mask,
        ..capture(injector.tid)
    })
}

/// Reads a piped stdin that is about to be replaced to its end, so that its writer neither waits nor
/// dies of SIGPIPE.
fn drain_stdin(pid: i32, given: &Context) {
    let stdin = given.descriptor(libc::STDIN_FILENO);
    if !stdin.is_some_and(|it| it.kind == FileKind::Pipe && it.is_read_only()) {
        return;
    }
    // Without O_NONBLOCK, opening a pipe whose writer has ended would wait for another.
    let opened = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(procfs::path(pid, "fd/0"));
    if let Ok(mut pipe) = opened
        && fcntl(&pipe, FcntlArg::F_SETFL(OFlag::empty())).is_ok()
    {
        // If this fails, the writer gets SIGPIPE, and the run's control shows whether that matters.
        let _ = std::thread::Builder::new().spawn(move || io::copy(&mut pipe, &mut io::sink()));
    }
}

fn write_path(injector: &mut Injector, path: &[u8]) -> io::Result<u64> {
    write_below_stack(injector, &[path, &[0]].concat())
}

fn set_directory(injector: &mut Injector, directory: &[u8]) -> io::Result<()> {
    let path = write_path(injector, directory)?;
    injector.call(libc::SYS_chdir, &[path])?;
    Ok(())
}

fn set_limit(injector: &mut Injector, name: &str, limit: Limit) -> io::Result<()> {
    const OWN_PROCESS: u64 = 0;
    let Some(resource) = LIMIT_NAMES.iter().position(|known| *known == name) else {
        return Err(io::ErrorKind::Unsupported.into());
    };
    let words = [limit.soft, limit.hard].map(|it| it.unwrap_or(libc::RLIM_INFINITY).to_ne_bytes());
    let addr = write_below_stack(injector, words.as_flattened())?;
    injector.call(libc::SYS_prlimit64, &[OWN_PROCESS, resource as u64, addr])?;
    Ok(())
}

fn set_ignored(injector: &mut Injector, signal: i32, ignored: bool) -> io::Result<()> {
    let handler = if ignored {
        libc::SIG_IGN
    } else {
        libc::SIG_DFL
    };
    let action = write_below_stack(injector, &plain_signal_action(handler))?;
    injector.call(
        libc::SYS_rt_sigaction,
        &[signal as u64, action, 0, SIGNAL_SET_BYTES],
    )?;
    Ok(())
}

fn set_ids(injector: &mut Injector, ids: &Ids, given: Option<&Ids>) -> io::Result<()> {
    // To the kernel -1 means "keep", which would leave the process with our ids.
    if [ids.uid, ids.euid, ids.gid, ids.egid].contains(&u32::MAX) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    if given.is_none_or(|given| given.groups != ids.groups) {
        let groups: Vec<u8> = ids.groups.iter().flat_map(|it| it.to_ne_bytes()).collect();
        let addr = write_below_stack(injector, &groups)?;
        injector.call(libc::SYS_setgroups, &[ids.groups.len() as u64, addr])?;
    }
    // The user comes last, since only root may change the groups.
    injector.call(
        libc::SYS_setresgid,
        &[ids.gid, ids.egid, ids.egid].map(u64::from),
    )?;
    injector.call(
        libc::SYS_setresuid,
        &[ids.uid, ids.euid, ids.euid].map(u64::from),
    )?;
    Ok(())
}

fn set_descriptor(injector: &mut Injector, number: u64, file: Option<&Reopen>) -> io::Result<()> {
    let Some(file) = file else {
        // The call's own result is of no interest: the descriptor may have been closed already.
        injector.syscall(libc::SYS_close, [number, 0, 0, 0, 0, 0])?;
        return Ok(());
    };
    let path = write_path(injector, &file.path)?;
    // Without O_NONBLOCK, opening a FIFO would wait for its other end.
    let flags = (file.flags & !libc::O_CLOEXEC) | libc::O_NOCTTY | libc::O_NONBLOCK;
    let opened = injector.call(
        libc::SYS_openat,
        &[libc::AT_FDCWD as u64, path, flags as u64],
    )?;
    injector.call(
        libc::SYS_fcntl,
        &[opened, libc::F_SETFL as u64, file.flags as u64],
    )?;
    if opened != number {
        injector.call(libc::SYS_dup3, &[opened, number])?;
        injector.call(libc::SYS_close, &[opened])?;
    }
    Ok(())
}

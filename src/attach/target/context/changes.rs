//! Changes the context of a process that is stopped at its exec, before its first instruction.
//!
//! The command line that led to the exec runs untouched, so whatever it prepares is still prepared. Each change is
//! a system call that the process is made to run, except for the arguments and the environment, which are data on
//! its stack. Ids change before any path is opened, so that a path is never opened with more rights than the
//! process will have.

use super::{capture, stack::InitialStack};
use crate::attach::target::inject::Injector;
use crate::base::Bytes;
use crate::trace::context::{Context, Ids, LIMIT_NAMES, Limit, signal_name};
use serde::{Deserialize, Serialize};
use std::io;

/// What is not named here stays as the process was given it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Changes {
    /// A process that was given the first list gets the second.
    pub arguments: Option<(Vec<Bytes>, Vec<Bytes>)>,
    /// Variables to set, or with `None` to remove.
    pub variables: Vec<(Bytes, Option<Bytes>)>,
    /// The environment starts empty.
    pub clear_environment: bool,
    pub directory: Option<Bytes>,
    pub umask: Option<u32>,
    pub limits: Vec<(String, Limit)>,
    pub ids: Option<Ids>,
    /// Descriptors to open anew, or with `None` to close.
    pub descriptors: Vec<(i32, Option<Reopen>)>,
    pub ignored_signals: Option<u64>,
    pub blocked_signals: Option<u64>,
    /// What `Seeder` hands out.
    pub hash_seed: Option<[u8; 32]>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reopen {
    pub path: Bytes,
    pub flags: i32,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot change {what} for the re-run: {source}")]
pub struct ChangeError {
    what: String,
    source: io::Error,
}

/// Returns the context as it now is, which `capture` cannot: `/proc` goes on showing the old arguments and
/// environment. After an error the process is half changed, and must be killed.
pub fn apply(changes: &Changes, injector: &mut Injector) -> Result<Context, ChangeError> {
    let failed = |what: &str| {
        let what = what.to_owned();
        move |source| ChangeError { what, source }
    };
    let given = capture(injector.tid);
    let (arguments, environment) = (
        changes.arguments_for(&given),
        changes.environment_for(&given),
    );
    if arguments != given.arguments || environment != given.environment {
        let rebuilt = InitialStack::read(injector)
            .and_then(|stack| stack.rebuild(injector, &arguments, &environment));
        rebuilt.map_err(failed("the arguments and the environment"))?;
    }
    for (name, limit) in &changes.limits {
        set_limit(injector, name, *limit).map_err(failed(name))?;
    }
    if let Some(ignored) = changes.ignored_signals {
        for signal in
            (1..=64).filter(|signal| (ignored ^ given.ignored_signals) >> (signal - 1) & 1 != 0)
        {
            set_ignored(injector, signal, ignored >> (signal - 1) & 1 != 0)
                .map_err(failed(&signal_name(signal)))?;
        }
    }
    if let Some(umask) = changes.umask {
        injector
            .call(libc::SYS_umask, &[umask.into()])
            .map_err(failed("the umask"))?;
    }
    if let Some(ids) = changes
        .ids
        .as_ref()
        .filter(|&ids| Some(ids) != given.ids.as_ref())
    {
        set_ids(injector, ids, given.ids.as_ref()).map_err(failed("the user and groups"))?;
    }
    if let Some(directory) = &changes.directory {
        let moved =
            lend_path(injector, directory).and_then(|path| injector.call(libc::SYS_chdir, &[path]));
        moved.map_err(failed(&format!("the directory to {directory}")))?;
    }
    for (number, file) in &changes.descriptors {
        set_descriptor(injector, *number as u64, file.as_ref())
            .map_err(failed(&format!("descriptor {number}")))?;
    }
    injector.mask = changes.blocked_signals.unwrap_or(injector.mask);
    Ok(Context {
        arguments,
        environment,
        blocked_signals: injector.mask,
        ..capture(injector.tid)
    })
}

impl Changes {
    /// Whether `apply` has anything to do.
    pub fn affect_exec(&self) -> bool {
        *self
            != Changes {
                hash_seed: self.hash_seed,
                ..Changes::default()
            }
    }

    fn arguments_for(&self, given: &Context) -> Vec<Bytes> {
        match &self.arguments {
            Some((old, new)) if *old == given.arguments => new.clone(),
            _ => given.arguments.clone(),
        }
    }

    fn environment_for(&self, given: &Context) -> Vec<Bytes> {
        let mut entries = if self.clear_environment {
            Vec::new()
        } else {
            given.environment.clone()
        };
        for (name, value) in &self.variables {
            let is_named = |entry: &Bytes| entry.split_variable().0 == &name[..];
            let place = entries.iter().position(is_named).unwrap_or(entries.len());
            entries.retain(|entry| !is_named(entry));
            if let Some(value) = value {
                entries.insert(place, Bytes([&name[..], value].join(&b'=')));
            }
        }
        entries
    }
}

/// Puts bytes below the stack pointer, where they last until the next loan, and returns their address.
pub(super) fn lend(injector: &mut Injector, bytes: &[u8]) -> io::Result<u64> {
    let addr = injector
        .registers
        .rsp
        .saturating_sub(bytes.len() as u64 + 16)
        & !15;
    // A stack grows when its own process touches it, but not for a write of ours.
    injector.call(libc::SYS_time, &[addr])?;
    injector.memory.write(addr, bytes)?;
    Ok(addr)
}

fn lend_path(injector: &mut Injector, path: &[u8]) -> io::Result<u64> {
    lend(injector, &[path, &[0]].concat())
}

fn set_limit(injector: &mut Injector, name: &str, limit: Limit) -> io::Result<()> {
    let resource = LIMIT_NAMES
        .iter()
        .position(|known| *known == name)
        .ok_or(io::ErrorKind::Unsupported)?;
    let words =
        [limit.soft, limit.hard].map(|limit| limit.unwrap_or(libc::RLIM_INFINITY).to_le_bytes());
    let addr = lend(injector, words.as_flattened())?;
    injector
        .call(libc::SYS_setrlimit, &[resource as u64, addr])
        .map(drop)
}

fn set_ignored(injector: &mut Injector, signal: i32, ignored: bool) -> io::Result<()> {
    let handler = if ignored {
        libc::SIG_IGN
    } else {
        libc::SIG_DFL
    };
    let action = lend(
        injector,
        [handler, 0, 0, 0].map(usize::to_le_bytes).as_flattened(),
    )?;
    injector
        .call(libc::SYS_rt_sigaction, &[signal as u64, action, 0, 8])
        .map(drop)
}

fn set_ids(injector: &mut Injector, ids: &Ids, given: Option<&Ids>) -> io::Result<()> {
    if given.is_none_or(|given| given.groups != ids.groups) {
        let groups: Vec<u8> = ids
            .groups
            .iter()
            .flat_map(|group| group.to_le_bytes())
            .collect();
        let addr = lend(injector, &groups)?;
        injector.call(libc::SYS_setgroups, &[ids.groups.len() as u64, addr])?;
    }
    // To the kernel -1 means "keep", which would leave the process with our ids.
    if [ids.uid, ids.euid, ids.gid, ids.egid].contains(&u32::MAX) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    injector.call(
        libc::SYS_setresgid,
        &[ids.gid, ids.egid, ids.egid].map(u64::from),
    )?;
    injector
        .call(
            libc::SYS_setresuid,
            &[ids.uid, ids.euid, ids.euid].map(u64::from),
        )
        .map(drop)
}

fn set_descriptor(injector: &mut Injector, number: u64, file: Option<&Reopen>) -> io::Result<()> {
    let Some(file) = file else {
        // It is no failure if it was closed already.
        return injector
            .syscall(libc::SYS_close, [number, 0, 0, 0, 0, 0])
            .map(drop);
    };
    let path = lend_path(injector, &file.path)?;
    // Without O_NONBLOCK, opening a FIFO would wait for its other end.
    let flags = file.flags & !libc::O_CLOEXEC | libc::O_NOCTTY | libc::O_NONBLOCK;
    let opened = injector.call(libc::SYS_open, &[path, flags as u64, 0o600])?;
    injector.call(
        libc::SYS_fcntl,
        &[opened, libc::F_SETFL as u64, file.flags as u64],
    )?;
    if opened != number {
        injector.call(libc::SYS_dup2, &[opened, number])?;
        injector.call(libc::SYS_close, &[opened])?;
    }
    Ok(())
}

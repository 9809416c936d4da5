//! Changes the context of a process that is stopped at its exec, before its first instruction.
//!
//! The command line that led to the exec runs untouched, so whatever it prepares is still prepared. Each change is
//! a system call that the process is made to run, except for the arguments and the environment, which are data on
//! its stack. Ids change before any path is opened, so that a path is never opened with more rights than the
//! process will have.

use super::{capture, stack::InitialStack};
use crate::trace::context::{Bytes, Context, Ids, LIMIT_NAMES, Limit, signal_name};
use serde::{Deserialize, Serialize};
use std::io;

/// A process stopped at its exec.
pub trait Patient {
    fn pid(&self) -> i32;
    /// Runs a system call in the process, and leaves its registers as they were. The result is the kernel's: a
    /// failure of the call itself is a negative errno, not an `Err`.
    fn syscall(&mut self, number: i64, arguments: [u64; 6]) -> io::Result<i64>;
    fn read(&self, addr: u64, into: &mut [u8]) -> io::Result<()>;
    fn write(&mut self, addr: u64, bytes: &[u8]) -> io::Result<()>;
    fn stack_pointer(&self) -> io::Result<u64>;
    fn set_stack_pointer(&mut self, addr: u64) -> io::Result<()>;
    /// The mask with which it will go on, whatever is blocked while it runs our calls. Bit 0 is signal 1.
    fn signal_mask(&self) -> u64;
    fn set_signal_mask(&mut self, mask: u64) -> io::Result<()>;
}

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
pub fn apply(changes: &Changes, patient: &mut dyn Patient) -> Result<Context, ChangeError> {
    let failed = |what: &str| {
        let what = what.to_owned();
        move |source| ChangeError { what, source }
    };
    let given = capture(patient.pid());
    let (arguments, environment) = (changes.arguments_for(&given), changes.environment_for(&given));
    if arguments != given.arguments || environment != given.environment {
        let rebuilt = InitialStack::read(patient).and_then(|stack| stack.rebuild(patient, &arguments, &environment));
        rebuilt.map_err(failed("the arguments and the environment"))?;
    }
    for (name, limit) in &changes.limits {
        set_limit(patient, name, *limit).map_err(failed(name))?;
    }
    if let Some(ignored) = changes.ignored_signals {
        for signal in (1..=64).filter(|signal| (ignored ^ given.ignored_signals) >> (signal - 1) & 1 != 0) {
            set_ignored(patient, signal, ignored >> (signal - 1) & 1 != 0).map_err(failed(&signal_name(signal)))?;
        }
    }
    if let Some(umask) = changes.umask {
        call(patient, libc::SYS_umask, &[umask.into()]).map_err(failed("the umask"))?;
    }
    if let Some(ids) = changes.ids.as_ref().filter(|&ids| Some(ids) != given.ids.as_ref()) {
        set_ids(patient, ids, given.ids.as_ref()).map_err(failed("the user and groups"))?;
    }
    if let Some(directory) = &changes.directory {
        let moved = lend_path(patient, directory).and_then(|path| call(patient, libc::SYS_chdir, &[path]));
        moved.map_err(failed(&format!("the directory to {directory}")))?;
    }
    for (number, file) in &changes.descriptors {
        set_descriptor(patient, *number as u64, file.as_ref()).map_err(failed(&format!("descriptor {number}")))?;
    }
    if let Some(mask) = changes.blocked_signals {
        patient.set_signal_mask(mask).map_err(failed("the signal mask"))?;
    }
    Ok(Context { arguments, environment, blocked_signals: patient.signal_mask(), ..capture(patient.pid()) })
}

impl Changes {
    /// Whether `apply` has anything to do.
    pub fn affect_exec(&self) -> bool {
        *self != Changes { hash_seed: self.hash_seed, ..Changes::default() }
    }

    fn arguments_for(&self, given: &Context) -> Vec<Bytes> {
        match &self.arguments {
            Some((old, new)) if *old == given.arguments => new.clone(),
            _ => given.arguments.clone(),
        }
    }

    fn environment_for(&self, given: &Context) -> Vec<Bytes> {
        let mut entries = if self.clear_environment { Vec::new() } else { given.environment.clone() };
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

pub(super) fn call(patient: &mut dyn Patient, number: i64, arguments: &[u64]) -> io::Result<u64> {
    let mut all = [0; 6];
    all[..arguments.len()].copy_from_slice(arguments);
    match patient.syscall(number, all)? {
        result @ -4095..0 => Err(io::Error::from_raw_os_error(-result as i32)),
        result => Ok(result as u64),
    }
}

/// Puts bytes below the stack pointer, where they last until the next loan, and returns their address.
pub(super) fn lend(patient: &mut dyn Patient, bytes: &[u8]) -> io::Result<u64> {
    let addr = patient.stack_pointer()?.saturating_sub(bytes.len() as u64 + 16) & !15;
    // A stack grows when its own process touches it, but not for a write of ours.
    call(patient, libc::SYS_time, &[addr])?;
    patient.write(addr, bytes)?;
    Ok(addr)
}

fn lend_path(patient: &mut dyn Patient, path: &[u8]) -> io::Result<u64> {
    lend(patient, &[path, &[0]].concat())
}

fn set_limit(patient: &mut dyn Patient, name: &str, limit: Limit) -> io::Result<()> {
    let resource = LIMIT_NAMES.iter().position(|known| *known == name).ok_or(io::ErrorKind::Unsupported)?;
    let words = [limit.soft, limit.hard].map(|limit| limit.unwrap_or(libc::RLIM_INFINITY).to_le_bytes());
    let addr = lend(patient, words.as_flattened())?;
    call(patient, libc::SYS_setrlimit, &[resource as u64, addr]).map(drop)
}

fn set_ignored(patient: &mut dyn Patient, signal: i32, ignored: bool) -> io::Result<()> {
    let handler = if ignored { libc::SIG_IGN } else { libc::SIG_DFL };
    let action = lend(patient, [handler, 0, 0, 0].map(usize::to_le_bytes).as_flattened())?;
    call(patient, libc::SYS_rt_sigaction, &[signal as u64, action, 0, 8]).map(drop)
}

fn set_ids(patient: &mut dyn Patient, ids: &Ids, given: Option<&Ids>) -> io::Result<()> {
    if given.is_none_or(|given| given.groups != ids.groups) {
        let groups: Vec<u8> = ids.groups.iter().flat_map(|group| group.to_le_bytes()).collect();
        let addr = lend(patient, &groups)?;
        call(patient, libc::SYS_setgroups, &[ids.groups.len() as u64, addr])?;
    }
    // To the kernel -1 means "keep", which would leave the process with our ids.
    if [ids.uid, ids.euid, ids.gid, ids.egid].contains(&u32::MAX) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    call(patient, libc::SYS_setresgid, &[ids.gid, ids.egid, ids.egid].map(u64::from))?;
    call(patient, libc::SYS_setresuid, &[ids.uid, ids.euid, ids.euid].map(u64::from)).map(drop)
}

fn set_descriptor(patient: &mut dyn Patient, number: u64, file: Option<&Reopen>) -> io::Result<()> {
    let Some(file) = file else {
        // It is no failure if it was closed already.
        return patient.syscall(libc::SYS_close, [number, 0, 0, 0, 0, 0]).map(drop);
    };
    let path = lend_path(patient, &file.path)?;
    // Without O_NONBLOCK, opening a FIFO would wait for its other end.
    let flags = file.flags & !libc::O_CLOEXEC | libc::O_NOCTTY | libc::O_NONBLOCK;
    let opened = call(patient, libc::SYS_open, &[path, flags as u64, 0o600])?;
    call(patient, libc::SYS_fcntl, &[opened, libc::F_SETFL as u64, file.flags as u64])?;
    if opened != number {
        call(patient, libc::SYS_dup2, &[opened, number])?;
        call(patient, libc::SYS_close, &[opened])?;
    }
    Ok(())
}

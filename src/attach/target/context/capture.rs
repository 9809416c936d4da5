//! A process's context, as `/proc` shows it. What we may not read is left out.

use super::confinement::confinement;
use crate::base::Bytes;
use crate::base::procfs::{self, ThreadStatus};
use crate::trace::context::{Context, Descriptor, FileKind, Ids, LIMIT_NAMES, Limit, TerminalSize};
use ::procfs::FromRead;
use ::procfs::process::{LimitValue, Limits};
use nix::time::{ClockId, clock_gettime};
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::time::{Duration, SystemTime};

/// A server that we attach to may hold a million sockets. The lowest descriptors are the inherited
/// ones.
const MAX_DESCRIPTORS: usize = 256;
const NANOS_PER_SECOND: i64 = 1_000_000_000;

/// The context of a process that is stopped at its exec, or was found running.
pub fn capture(pid: i32) -> Context {
    let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let mut context = Context {
        program: link(pid, "exe").unwrap_or_default(),
        invoked_as: procfs::invoked_as(pid).map(Bytes::from),
        arguments: strings(pid, "cmdline"),
        environment: strings(pid, "environ"),
        directory: link(pid, "cwd"),
        limits: limits(pid),
        descriptors: descriptors(pid),
        wall_clock: since_1970.as_nanos() as u64,
        monotonic_clock: clock(pid, ClockId::CLOCK_MONOTONIC, "monotonic"),
        boot_clock: clock(pid, ClockId::CLOCK_BOOTTIME, "boottime"),
        personality: personality(pid),
        ..Context::default()
    };
    if let Some(status) = procfs::status(pid) {
        context.umask = status.umask;
        context.ignored_signals = status.sigign;
        context.blocked_signals = status.sigblk;
        context.other = attributes(pid, &status);
        let confinement = confinement(pid, &status);
        let namespaces = confinement.private_namespaces();
        context.other.insert("namespaces".to_owned(), namespaces);
        context.confinement = Some(confinement);
        context.ids = Some(Ids {
            uid: status.ruid,
            euid: status.euid,
            gid: status.rgid,
            egid: status.egid,
            groups: status.groups,
        });
    }
    context
}

/// What a clock reads for the process, in nanoseconds. A time namespace shifts it by what
/// `timens_offsets` has under `name`.
fn clock(pid: i32, id: ClockId, name: &str) -> Option<i64> {
    let offset = |pid| {
        let text = fs::read_to_string(procfs::path(pid, "timens_offsets")).ok()?;
        let line = text.lines().find_map(|line| line.strip_prefix(name))?;
        let seconds: i64 = line.split_whitespace().next()?.parse().ok()?;
        seconds.checked_mul(NANOS_PER_SECOND)
    };
    let ours = Duration::from(clock_gettime(id).ok()?).as_nanos() as i64;
    let shift = offset(pid).unwrap_or(0) - offset(std::process::id() as i32).unwrap_or(0);
    ours.checked_add(shift)
}

fn personality(pid: i32) -> Option<u32> {
    let text = fs::read_to_string(procfs::path(pid, "personality")).ok()?;
    u32::from_str_radix(text.trim(), 16).ok()
}

/// Only a pseudo-terminal is asked. Opening a serial line has effects, and opening `/dev/ptmx` makes
/// a new terminal.
fn terminal_size(pid: i32, descriptor: &Descriptor) -> Option<TerminalSize> {
    if descriptor.kind != FileKind::Terminal || !descriptor.path.starts_with(b"/dev/pts/") {
        return None;
    }
    let terminal = fs::File::options()
        .read(true)
        .custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK)
        .open(procfs::path(pid, &format!("fd/{}", descriptor.number)));
    let size = rustix::termios::tcgetwinsize(terminal.ok()?).ok()?;
    Some(TerminalSize {
        columns: size.ws_col,
        rows: size.ws_row,
    })
}

fn link(pid: i32, entry: &str) -> Option<Bytes> {
    fs::read_link(procfs::path(pid, entry))
        .ok()
        .map(Bytes::from)
}

/// A file of strings that each end in a NUL. They need not be UTF-8, and may be empty.
fn strings(pid: i32, entry: &str) -> Vec<Bytes> {
    let bytes = fs::read(procfs::path(pid, entry)).unwrap_or_default();
    bytes
        .split_inclusive(|&byte| byte == 0)
        .map(|string| string.strip_suffix(&[0]).unwrap_or(string).into())
        .collect()
}

fn limits(pid: i32) -> BTreeMap<String, Limit> {
    let Ok(all) = Limits::from_file(procfs::path(pid, "limits")) else {
        return BTreeMap::new();
    };
    let in_order_of_names = [
        all.max_cpu_time,
        all.max_file_size,
        all.max_data_size,
        all.max_stack_size,
        all.max_core_file_size,
        all.max_resident_set,
        all.max_processes,
        all.max_open_files,
        all.max_locked_memory,
        all.max_address_space,
        all.max_file_locks,
        all.max_pending_signals,
        all.max_msgqueue_size,
        all.max_nice_priority,
        all.max_realtime_priority,
        all.max_realtime_timeout,
    ];
    let finite = |value| match value {
        LimitValue::Value(value) => Some(value),
        LimitValue::Unlimited => None,
    };
    let mut limits = BTreeMap::new();
    for (name, limit) in LIMIT_NAMES.into_iter().zip(in_order_of_names) {
        let soft = finite(limit.soft_limit);
        let hard = finite(limit.hard_limit);
        limits.insert(name.to_owned(), Limit { soft, hard });
    }
    limits
}

fn descriptors(pid: i32) -> Vec<Descriptor> {
    let mut found = Vec::new();
    for number in procfs::descriptors(pid).into_iter().take(MAX_DESCRIPTORS) {
        if let Some(flags) = procfs::descriptor_flags(pid, number)
            && let Some(descriptor) = descriptor(pid, number)
        {
            found.push(Descriptor {
                flags,
                size: terminal_size(pid, &descriptor),
                ..descriptor
            });
        }
    }
    found
}

/// One open descriptor, without its flags.
pub fn descriptor(pid: i32, number: i32) -> Option<Descriptor> {
    let entry = format!("fd/{number}");
    let kind = match fs::metadata(procfs::path(pid, &entry)) {
        Ok(file) => FileKind::of(file.mode(), file.rdev()),
        Err(_) => FileKind::Other,
    };
    Some(Descriptor {
        number,
        kind,
        path: link(pid, &entry)?,
        ..Descriptor::default()
    })
}

/// What goes into `Context::other`.
fn attributes(pid: i32, status: &ThreadStatus) -> BTreeMap<String, String> {
    let mut attributes = BTreeMap::new();
    let mut add = |name: &str, value: String| attributes.insert(name.to_owned(), value);
    add("capabilities", format!("{:016x}", status.capeff));
    if let Some(mode) = status.seccomp {
        let name = match mode {
            libc::SECCOMP_MODE_DISABLED => "off",
            libc::SECCOMP_MODE_STRICT => "strict",
            _ => "filter",
        };
        add("seccomp", name.to_owned());
    }
    if let Some(flag) = status.nonewprivs {
        add("no_new_privs", flag.to_string());
    }
    if let Some(cpus) = procfs::status_field(pid, "Cpus_allowed_list") {
        add("cpus", cpus);
    }
    if let Some(stat) = procfs::stat(pid) {
        let has_terminal = if stat.tty_nr == 0 { "no" } else { "yes" };
        add("controlling terminal", has_terminal.to_owned());
        add("nice", stat.nice.to_string());
    }
    if let Some(root) = link(pid, "root") {
        add("root directory", root.to_string());
    }
    attributes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_own_context_is_what_we_know_it_to_be() {
        let context = capture(std::process::id() as i32);
        assert_eq!(
            context.arguments,
            std::env::args_os().map(Bytes::from).collect::<Vec<_>>()
        );
        assert_eq!(
            context.directory,
            Some(std::env::current_dir().unwrap().into())
        );
        assert_eq!(context.ids.unwrap().euid, nix::unistd::geteuid().as_raw());
        let (soft, _) =
            nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE).unwrap();
        assert_eq!(context.limits["RLIMIT_NOFILE"].soft, Some(soft));
        assert_ne!(
            context.ignored_signals & 1 << (libc::SIGPIPE - 1),
            0,
            "Rust's runtime ignores SIGPIPE"
        );
        assert!(context.invoked_as.is_some());
    }
}

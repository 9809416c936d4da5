//! Keeps a re-run from changing what its own command does not change.
//!
//! A value from a run in a container may name a path that was harmless there and is precious here.
//! A re-run that is given such values may change only the files that its command changes by itself,
//! make new files only in the folders in which that does, and use only the same addresses. Anything
//! else fails, and is noted.
//!
//! A re-run of a trace that is given anything at all is at least kept from changing files that are there.
//!
//! This stops accidents. It is no sandbox for a program that means harm.

use super::paths::{NamedPath, PathEffect};
use super::snapshot::OwnPaths;
use super::subject;
use super::thread::{CallInProgress, CallingThread};
use crate::arch::syscalls;
use crate::attach::target::context::GuardRules;
use crate::base::{Bytes, procfs};
use std::path::Path;

/// Writing to these changes nothing that lasts.
const HARMLESS: [&str; 9] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/tty",
    "/dev/ptmx",
    "/dev/pts",
    "/dev/stdout",
    "/dev/stderr",
    "/dev/fd",
];
/// The calls that act on the whole machine, or that would get round the guard.
const FORBIDDEN: [i64; 17] = [
    libc::SYS_mount,
    libc::SYS_umount2,
    libc::SYS_move_mount,
    libc::SYS_pivot_root,
    libc::SYS_swapon,
    libc::SYS_swapoff,
    libc::SYS_reboot,
    libc::SYS_init_module,
    libc::SYS_finit_module,
    libc::SYS_delete_module,
    libc::SYS_sethostname,
    libc::SYS_setdomainname,
    libc::SYS_settimeofday,
    libc::SYS_clock_settime,
    libc::SYS_ptrace,
    libc::SYS_open_by_handle_at,
    libc::SYS_io_uring_enter,
];

/// At the entry of a call, once its paths have been redirected: what it may not touch, if anything.
pub fn forbidden(
    rules: &GuardRules,
    own: &OwnPaths,
    thread: &CallingThread,
    call: &CallInProgress,
) -> Option<Bytes> {
    for named in &call.paths {
        let is_redirected = call.has_replaced(named.argument);
        if named.effect.changes_file() && !is_redirected && !may_change(rules, own, thread, named) {
            return Some(named.path.clone());
        }
    }
    if rules.guards_only_files {
        return None;
    }
    if FORBIDDEN.contains(&call.number) {
        return Some(syscalls::name(call.number).into());
    }
    let [pid, signal, ..] = call.arguments.map(|argument| argument as i32);
    // Pid 0 is the caller's own process group.
    if call.number == libc::SYS_kill && signal != 0 && pid != 0 {
        let is_in_tree = pid != -1 && procfs::is_our_tracee(pid.saturating_abs());
        if !is_in_tree {
            return Some(format!("process {pid}").into());
        }
    }
    if let Some(address) = subject::address(thread, call)
        && !rules.changed.contains(&address)
    {
        return Some(address);
    }
    None
}

fn may_change(
    rules: &GuardRules,
    own: &OwnPaths,
    thread: &CallingThread,
    named: &NamedPath,
) -> bool {
    let path = named.path.as_path();
    if own.contains(path)
        || rules.changed.contains(&named.path)
        || HARMLESS.iter().any(|harmless| path.starts_with(harmless))
    {
        return true;
    }
    let exists = |path: &Path| thread.view().metadata(path).is_ok();
    let folder = path.parent().unwrap_or(path);
    // The calls that are allowed here fail by themselves, as they should.
    if exists(path) {
        return named.effect == PathEffect::Create;
    }
    if !exists(folder) || rules.guards_only_files {
        return true;
    }
    let is_dangling_link = thread.view().outside_path(path).is_symlink();
    let has_changes = |changed: &Bytes| changed.as_path().parent() == Some(folder);
    !is_dangling_link && (!named.effect.may_create() || rules.changed.iter().any(has_changes))
}

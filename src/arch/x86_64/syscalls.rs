//! System calls: how a result tells of failure, and the old calls that newer processors lack.
//!
//! Code outside `arch` names only the calls that every processor has, such as `openat`. It passes
//! what a program really called through `modern_form` first.

/// The kernel returns a failure as a negative errno, and keeps this many numbers for that.
const MAX_ERRNO: i64 = 4095;

/// Whether the raw result of a system call is a failure.
pub fn is_error(result: i64) -> bool {
    (-MAX_ERRNO..0).contains(&result)
}

/// The errno in the raw result of a system call, if it failed.
pub fn error_number(result: i64) -> Option<i32> {
    if is_error(result) {
        Some(-result as i32)
    } else {
        None
    }
}

/// The number and arguments of the call that every processor has, and that does the same as the
/// given one. A call that has no newer form is returned as it is.
pub fn modern_form(number: i64, arguments: [u64; 6]) -> (i64, [u64; 6]) {
    const HERE: u64 = libc::AT_FDCWD as u64;
    const CREATE: u64 = (libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC) as u64;
    const NO_FOLLOW: u64 = libc::AT_SYMLINK_NOFOLLOW as u64;
    const REMOVE_FOLDER: u64 = libc::AT_REMOVEDIR as u64;
    const FORK: u64 = libc::SIGCHLD as u64;
    const VFORK: u64 = (libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD) as u64;

    let [first, second, third, ..] = arguments;
    match number {
        libc::SYS_open => (libc::SYS_openat, [HERE, first, second, third, 0, 0]),
        libc::SYS_creat => (libc::SYS_openat, [HERE, first, CREATE, second, 0, 0]),
        libc::SYS_stat => (libc::SYS_newfstatat, [HERE, first, second, 0, 0, 0]),
        libc::SYS_lstat => (libc::SYS_newfstatat, [HERE, first, second, NO_FOLLOW, 0, 0]),
        libc::SYS_access => (libc::SYS_faccessat, [HERE, first, second, 0, 0, 0]),
        libc::SYS_readlink => (libc::SYS_readlinkat, [HERE, first, second, third, 0, 0]),
        libc::SYS_mkdir => (libc::SYS_mkdirat, [HERE, first, second, 0, 0, 0]),
        libc::SYS_rename => (libc::SYS_renameat2, [HERE, first, HERE, second, 0, 0]),
        libc::SYS_renameat => (
            libc::SYS_renameat2,
            [first, second, third, arguments[3], 0, 0],
        ),
        libc::SYS_unlink => (libc::SYS_unlinkat, [HERE, first, 0, 0, 0, 0]),
        libc::SYS_rmdir => (libc::SYS_unlinkat, [HERE, first, REMOVE_FOLDER, 0, 0, 0]),
        libc::SYS_link => (libc::SYS_linkat, [HERE, first, HERE, second, 0, 0]),
        libc::SYS_symlink => (libc::SYS_symlinkat, [first, HERE, second, 0, 0, 0]),
        libc::SYS_mknod => (libc::SYS_mknodat, [HERE, first, second, third, 0, 0]),
        libc::SYS_chmod => (libc::SYS_fchmodat, [HERE, first, second, 0, 0, 0]),
        libc::SYS_chown => (libc::SYS_fchownat, [HERE, first, second, third, 0, 0]),
        libc::SYS_lchown => (
            libc::SYS_fchownat,
            [HERE, first, second, third, NO_FOLLOW, 0],
        ),
        libc::SYS_getrlimit => (libc::SYS_prlimit64, [0, first, 0, second, 0, 0]),
        libc::SYS_pipe => (libc::SYS_pipe2, [first, 0, 0, 0, 0, 0]),
        libc::SYS_dup2 => (libc::SYS_dup3, [first, second, 0, 0, 0, 0]),
        libc::SYS_fork => (libc::SYS_clone, [FORK, 0, 0, 0, 0, 0]),
        libc::SYS_vfork => (libc::SYS_clone, [VFORK, 0, 0, 0, 0, 0]),
        _ => (number, arguments),
    }
}

/// The old call that gives the wall clock in seconds, as its result and through its argument.
pub const SECONDS_CALL: Option<i64> = Some(libc::SYS_time);

/// The name of a call, such as `openat`.
pub fn name(number: i64) -> String {
    match known_name(number) {
        Some(name) => name.to_owned(),
        None => format!("syscall_{number}"),
    }
}

/// `None` if no call has this number.
pub fn known_name(number: i64) -> Option<&'static str> {
    Some(syscalls::Sysno::new(usize::try_from(number).ok()?)?.name())
}

/// The reverse of `name`.
pub fn number(name: &str) -> Option<i64> {
    match name.strip_prefix("syscall_") {
        Some(digits) => digits.parse().ok(),
        None => Some(name.parse::<syscalls::Sysno>().ok()?.id().into()),
    }
}

/// The kernel's `struct sigaction` with this handler, no flags and an empty mask. The C library's
/// structure of that name is laid out differently.
pub fn plain_signal_action(handler: libc::sighandler_t) -> Vec<u8> {
    let (flags, restorer, mask) = (0, 0, 0);
    [handler, flags, restorer, mask]
        .into_iter()
        .flat_map(usize::to_ne_bytes)
        .collect()
}

//! Running into the limit on our own open files.
//!
//! We hold one descriptor for each traced process, and need a few more for a moment to read `/proc`
//! and to open modules. So a new process is let go while a margin is still left.

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

/// Enough for a module with its debug file, its split units and a file of `/proc`, several times over.
const SPARE_DESCRIPTORS: u64 = 16;

pub const TOO_MANY_FILES: &str =
    "stepdiff has reached its limit on open files; raise it with `ulimit -n`";

/// The reason and the next step, if the error says that we have run out of descriptors.
pub fn advice(error: &io::Error) -> Option<&'static str> {
    match error.raw_os_error()? {
        libc::EMFILE => Some(TOO_MANY_FILES),
        libc::ENFILE => Some("the system has reached its limit on open files; raise fs.file-max"),
        _ => None,
    }
}

/// Raises our limit as far as we may. A command must have been forked already, so that it keeps the
/// limit that it was given.
pub fn allow_all_descriptors() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        // The old limit stays if this fails.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

/// Whether the margin is used up. `newest` was just opened, and so got the lowest free number.
pub fn is_near_limit(newest: BorrowedFd<'_>) -> bool {
    match getrlimit(Resource::RLIMIT_NOFILE) {
        Ok((soft, _)) => newest.as_raw_fd() as u64 + SPARE_DESCRIPTORS >= soft,
        Err(_) => false,
    }
}

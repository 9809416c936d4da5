//! What this machine has, and skipping a test that needs more.
//!
//! Nothing here asks stepdiff. If it did, a fault in its detection would skip the tests that
//! should find that fault.

use nix::sys::fanotify::{EventFFlags, Fanotify, InitFlags};
use std::io::Write;
use std::path::Path;

pub const NO_UPROBES: &str = "the uprobe engine needs root, and Linux 6.10 or later with BTF";

/// Returns from the test, saying why, unless the condition holds. Under `CI` a skip is a failure.
#[macro_export]
macro_rules! require {
    ($condition:expr, $reason:expr) => {
        if !$condition {
            return $crate::support::skip($reason);
        }
    };
}

/// Announces that the running test is skipped. Rust's harness will count it as passed.
pub fn skip(reason: &str) {
    assert!(
        std::env::var_os("CI").is_none(),
        "a test may not be skipped in CI: {reason}"
    );
    let thread = std::thread::current();
    let line = format!("SKIPPED {}: {reason}\n", thread.name().unwrap_or("a test"));
    // `eprint!` would be captured by the harness, and hidden.
    std::io::stderr().write_all(line.as_bytes()).unwrap();
    // scripts/test repeats this list after the results.
    if let Some(list) = std::env::var_os("SKIPPED_TESTS") {
        let mut list = std::fs::File::options().append(true).open(list).unwrap();
        list.write_all(line.as_bytes()).unwrap();
    }
}

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

pub fn installed(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|dir| dir.join(program).is_file())
}

/// Whether we may make execs wait for us. That takes `CAP_SYS_ADMIN` outside any user namespace.
pub fn has_fanotify() -> bool {
    let flags = InitFlags::FAN_CLASS_CONTENT | InitFlags::FAN_CLOEXEC;
    Fanotify::init(flags, EventFFlags::O_RDONLY).is_ok()
}

/// Whether the uprobe engine ought to work here.
pub fn has_uprobes() -> bool {
    const CAP_SYS_ADMIN: u32 = 21;
    let status = procfs::process::Process::myself()
        .unwrap()
        .status()
        .unwrap();
    procfs::KernelVersion::current().unwrap() >= procfs::KernelVersion::new(6, 10, 0)
        && status.capeff & (1 << CAP_SYS_ADMIN) != 0
        && Path::new("/sys/kernel/btf/vmlinux").exists()
        && Path::new("/sys/bus/event_source/devices/uprobe").exists()
}

//! What this machine allows. Each thing is tried on a process of our own, and a refusal is traced to its cause.

use super::engine::uprobe;
use super::sys::{helper, ptrace};
use super::target::memory::Memory;
use super::target::wait;
use crate::base::procfs::Status;
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::io::{self, Read, Write};
use std::os::{fd::AsFd, unix::net::UnixStream};

const CAP_SYS_PTRACE: u32 = 19;

pub struct Check {
    pub subject: &'static str,
    /// A remark on what is available, or why it is not and what would help.
    pub outcome: Result<&'static str, String>,
}

pub fn examine() -> Vec<Check> {
    let traps = try_on_child();
    let shares = || {
        memfd_create("stepdiff", MFdFlags::MFD_CLOEXEC).map_err(|errno| {
            format!(
                "memfd_create fails ({}); allow it in the seccomp profile",
                errno.desc()
            )
        })
    };
    let attaches = try_on_stranger().map_err(|error| ptrace_remedy(&error));
    let privileged = Status::of(std::process::id() as i32)
        .is_some_and(|status| status.bits("CapEff") >> CAP_SYS_PTRACE & 1 == 1);
    let others = attaches.clone().and_then(|()| {
        privileged
            .then_some(())
            .ok_or("it needs root, or CAP_SYS_PTRACE".to_owned())
    });
    let check = |subject, outcome: Result<(), String>, remark| Check {
        subject,
        outcome: outcome.map(|()| remark),
    };
    vec![
        check(
            "engine rewrite",
            traps.clone().and_then(|()| shares().map(drop)),
            "the fastest",
        ),
        check("engine ptrace", traps.clone(), "the reference"),
        check(
            "engine uprobe",
            uprobe::rehearse(),
            "the safest for a live service",
        ),
        check("attach to your own processes", attaches.clone(), "--pid N"),
        check("attach to other users' processes", others, "--pid N"),
        check("wait under a command", traps, "--name NAME -- CMD"),
        check(
            "wait under an ancestor",
            attaches.clone(),
            "--name NAME --pid N",
        ),
        check(
            "wait by name, with fanotify",
            wait::can_hold().map_err(|obstacle| obstacle.to_string()),
            "never misses the start",
        ),
        check(
            "wait by name, scanning /proc",
            attaches,
            "may miss the start",
        ),
    ]
}

/// Seizes a child, and writes to its code.
fn try_on_child() -> Result<(), String> {
    let child = helper::Child::fork(&[], nix::unistd::pause)
        .map_err(|errno| format!("fork fails ({})", errno.desc()))?;
    let pid = child.pid().as_raw();
    ptrace::seize(pid, 0).map_err(|error| ptrace_remedy(&error))?;
    let (code, mut byte) = (examine as *const () as u64, [0]);
    let written = Memory::open(pid).and_then(|memory| {
        memory
            .read(code, &mut byte)
            .and_then(|()| memory.write(code, &byte))
    });
    written.map_err(|error| {
        format!("code cannot be written through /proc/PID/mem ({error}); boot with proc_mem.force_override=ptrace")
    })
}

/// Seizes a process that is not our descendant, which is what Yama asks about. It ends when we hang up.
fn try_on_stranger() -> io::Result<()> {
    let (mut ours, theirs) = UnixStream::pair()?;
    helper::detach(&[theirs.as_fd()], || {
        let _ = (&theirs)
            .write_all(&nix::unistd::getpid().as_raw().to_ne_bytes())
            .and_then(|()| (&theirs).read_exact(&mut [0]));
    })?;
    drop(theirs);
    let mut pid = [0; 4];
    ours.read_exact(&mut pid)?;
    ptrace::seize(i32::from_ne_bytes(pid), 0)
}

fn ptrace_remedy(error: &io::Error) -> String {
    let yama = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let filtered = Status::of(std::process::id() as i32)
        .and_then(|status| status.number("Seccomp"))
        == Some(2);
    match yama.trim() {
        "1" => "kernel.yama.ptrace_scope is 1; start the program with `-- CMD`, use sudo, or set that to 0".to_owned(),
        "2" => "kernel.yama.ptrace_scope is 2; it needs root, or CAP_SYS_PTRACE".to_owned(),
        "3" => "kernel.yama.ptrace_scope is 3, which forbids ptrace until the next boot".to_owned(),
        _ if filtered => "a seccomp filter denies ptrace; start the container with --cap-add SYS_PTRACE".to_owned(),
        _ => format!("ptrace is denied ({error}), as under another tracer, SELinux's deny_ptrace or AppArmor"),
    }
}

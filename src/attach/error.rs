//! Why a run could not start or go on.

use super::limits;
use super::target::context::ChangeError;
use crate::base::exit::OUR_FAILURE;
use crate::base::procfs;
use std::{ffi::OsString, io};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the kernel's probes need root, or CAP_BPF and CAP_PERFMON; without those, system calls can be probed in a command or a process of your own"
    )]
    KernelNeedsRoot,
    #[error(
        "cannot attach to the kernel's tracepoint {name}: {source}; it takes Linux 5.15 or later, with BPF"
    )]
    Tracepoint {
        name: &'static str,
        source: io::Error,
    },
    #[error("cannot run {}: {source}; check the name, PATH and the file's mode", command.display())]
    Launch {
        command: OsString,
        source: io::Error,
    },
    #[error("there is no user {0:?}; give --user a name or a number from the password database")]
    NoSuchUser(String),
    #[error("only root can run a command as {0:?}; use sudo, or leave out --user")]
    UserNeedsRoot(String),
    #[error("there is no process {0}; check the pid, or use --name to wait for one")]
    NoSuchProcess(i32),
    #[error(
        "process {pid} is already traced by process {tracer}; detach that, or use --engine uprobe as root"
    )]
    AlreadyTraced { pid: i32, tracer: i32 },
    #[error(
        "no permission to trace process {pid}: {reason}; `stepdiff doctor` lists what this machine allows"
    )]
    NotPermitted { pid: i32, reason: &'static str },
    #[error("cannot attach to process {pid}: {reason}")]
    CannotTrace { pid: i32, reason: String },
    #[error(
        "/proc is missing, or shows the processes of another pid namespace; mount one for this \
         namespace, as `unshare --mount-proc` does"
    )]
    ForeignProc,
    #[error(
        "a library alone names no process; use --engine uprobe as root, or give -c CMD or -x PID"
    )]
    NeedsUprobes,
    #[error(transparent)]
    Uprobe(#[from] super::engine::uprobe::Unavailable),
    #[error(transparent)]
    Change(#[from] ChangeError),
    #[error(transparent)]
    Wait(#[from] super::target::wait::Error),
    #[error("cannot {action}: {source}")]
    System {
        action: &'static str,
        source: io::Error,
    },
    #[error(
        "an internal error ended the trace, and the target was let go; please report the message above"
    )]
    Panicked,
}

impl Error {
    /// For `map_err`.
    pub fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Error {
        move |source| Error::System {
            action,
            source: source.into(),
        }
    }

    /// Finds the real reason behind a refusal to seize `pid`, for which the kernel has a single errno.
    pub fn of_seize(pid: i32, source: io::Error) -> Error {
        if let Some(reason) = limits::advice(&source) {
            return Error::CannotTrace {
                pid,
                reason: reason.to_owned(),
            };
        }
        let Some(status) = procfs::status(pid) else {
            return Error::NoSuchProcess(pid);
        };
        if !procfs::is_alive(pid) {
            return Error::NoSuchProcess(pid);
        }
        if source.raw_os_error() != Some(libc::EPERM) {
            return Error::CannotTrace {
                pid,
                reason: source.to_string(),
            };
        }
        if let Some(tracer) = procfs::tracer_of(pid) {
            return Error::AlreadyTraced { pid, tracer };
        }
        let me = nix::unistd::geteuid();
        let yama =
            std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
        let reason = match yama.trim() {
            "3" => {
                "kernel.yama.ptrace_scope is 3, which forbids ptrace; use --engine uprobe as root"
            }
            _ if me.is_root() => {
                "root lacks CAP_SYS_PTRACE here, or a filter forbids ptrace; grant the capability"
            }
            _ if status.ruid != me.as_raw() => {
                "it belongs to another user; run as that user, as root, or with CAP_SYS_PTRACE"
            }
            "1" => {
                "kernel.yama.ptrace_scope is 1; start it with `-- CMD`, run as root, or set that to 0"
            }
            "2" => "kernel.yama.ptrace_scope is 2; run as root, or with CAP_SYS_PTRACE",
            _ => "it is setuid or has made itself undumpable; run as root, or with CAP_SYS_PTRACE",
        };
        Error::NotPermitted { pid, reason }
    }

    /// The status with which `record` exits: as `env` for a command that cannot be run.
    pub fn exit_status(&self) -> u8 {
        match self {
            Error::Launch { source, .. } if source.kind() == io::ErrorKind::NotFound => 127,
            Error::Launch { .. } => 126,
            _ => OUR_FAILURE,
        }
    }
}

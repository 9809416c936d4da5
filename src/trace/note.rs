//! What happens to a task apart from its hits.

use super::context::{Context, FoundFile, Input, signal_name};
use super::raw::{SiteId, TaskId};
use crate::base::{Bytes, LoadBias, base_name};
use crate::vars::ScriptLanguage;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Note {
    /// A task's first note. A thread shares the modules and mappings of its process, and a forked
    /// child starts with a copy of its parent's and with its parent's frames.
    Begin {
        pid: i32,
        tid: i32,
        parent: Option<TaskId>,
        birth: Birth,
        name: String,
    },
    /// In the parent, just before the child's `Begin`.
    Spawn {
        child: TaskId,
    },
    /// The process runs a new program, or was found running this one. Its frames, modules and
    /// mappings start afresh. `name` is what the kernel calls the process.
    Exec {
        name: String,
        context: Box<Context>,
    },
    /// A module was mapped, whether it has sites or not.
    Load {
        path: String,
        build_id: Option<String>,
        bias: LoadBias,
        start: u64,
        end: u64,
    },
    Unload {
        start: u64,
    },
    /// Ranges that the process has mapped since the last such note.
    Mapped(Vec<Mapping>),
    Input(Input),
    /// What the run has found at a path. Only a trace with kept files has this and the next.
    File(Box<FoundFile>),
    /// The run has changed the file at this path, or has tried to connect to or bind this address.
    /// With `was_refused`, a re-run tried to and was not allowed.
    Changed {
        subject: Bytes,
        was_refused: bool,
    },
    /// Bytes that the run wrote to the stdout or stderr with which it started, or read from a piped
    /// stdin. With `is_last`, that stream has reached its limit, and the rest is not noted.
    Stream {
        number: i32,
        bytes: Bytes,
        is_last: bool,
    },
    /// A signal is delivered at `pc`, an address in the original code. If it is `handled`, the
    /// handler's hits follow.
    Signal {
        number: i32,
        pc: u64,
        fault_addr: Option<u64>,
        handled: bool,
    },
    /// The innermost signal handler has returned.
    SignalReturn,
    /// The thread turns to another goroutine. These are the frames that it is in, outermost first,
    /// each as the site of its latest hit and its address. Only a trace has this note.
    StackSwitch(Vec<(SiteId, u32)>),
    /// An error that the script does not handle ends it.
    Uncaught(Box<UncaughtError>),
    /// A tracepoint of the kernel has fired in the thread. Each argument is a name and its value.
    Tracepoint {
        name: String,
        arguments: Vec<(String, String)>,
    },
    /// Events are missing here. `lost` is 0 if their number is unknown.
    Gap {
        lost: u64,
        reason: String,
    },
    /// A task's last note. `last` is set if it ends the process, as far as we trace it.
    End {
        how: Ending,
        last: bool,
    },
    /// Stands for a note that a later release wrote, and that this one has passed over.
    Unknown,
}

/// An uncaught exception, a `die`, or a command that failed under `set -e`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UncaughtError {
    pub language: ScriptLanguage,
    /// The innermost traced statement that it came through.
    pub function: String,
    pub file: String,
    pub line: u32,
    /// In the language's own syntax.
    pub error: String,
}

impl std::fmt::Display for UncaughtError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let UncaughtError { line, error, .. } = self;
        write!(f, "{}:{line}: {error}", base_name(&self.file))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Birth {
    /// The first thread of a process that was caught at an exec.
    Caught,
    /// A thread that was already running.
    Attached,
    Thread,
    Fork,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Exited(i32),
    Killed(i32),
    /// It runs on, untraced.
    Detached,
}

impl std::fmt::Display for Ending {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Ending::Exited(status) => write!(f, "exited with status {status}"),
            Ending::Killed(signal) => write!(f, "killed by {}", signal_name(signal)),
            Ending::Detached => f.write_str("detached"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    /// A path, `[heap]`, `[stack]` and the like, or empty.
    pub name: String,
}

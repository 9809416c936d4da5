//! Which processes are traced, and by which engine.

use crate::base::Patience;
use std::time::Duration;
use std::{ffi::OsString, path::PathBuf};

/// With a root and no names, all processes under the root are traced; with both, those under it that go by one of
/// the names. Names alone are waited for, whoever starts them.
#[derive(Clone, Debug, Default)]
pub struct Target {
    pub root: Option<Root>,
    pub names: Vec<OsString>,
    /// How many processes to catch by name; `None` for no limit.
    pub count: Option<usize>,
    /// What a process of one of the names starts is traced too, whatever that is called.
    pub with_descendants: bool,
    /// The command is a shell that only runs a line for us, and is not caught even if it has one of the names.
    pub passes_over_command: bool,
    /// The running workers of a process that is given by its pid are traced too.
    pub with_workers: bool,
    /// Processes that already run under one of the names are traced too.
    pub running: bool,
    /// Folders to watch besides those of `PATH` and the working directory.
    pub watch: Vec<PathBuf>,
    pub everywhere: bool,
    /// With no root and no names: libraries to probe in every process that maps them.
    pub libraries: Vec<PathBuf>,
    /// With `libraries`: only threads that the kernel calls by one of these names matter. All do, if it is empty.
    pub execnames: Vec<String>,
}

#[derive(Clone, Debug)]
pub enum Root {
    Command(Vec<OsString>),
    Pids(Vec<i32>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Engine {
    /// rewrite for a process caught at its start, uprobe for one that was already running
    #[default]
    Auto,
    /// Run an instrumented copy of each function: nanoseconds a hit
    Rewrite,
    /// Stop at a trap on each site: microseconds a hit
    Ptrace,
    /// Let the kernel own the traps: safest for a live daemon; needs root
    Uprobe,
}

impl Target {
    /// How long the target may be kept waiting for a stalled reader of our output. A command of ours may wait while
    /// its user reads; somebody else's process should not.
    pub fn patience(&self, stop_requested: fn() -> bool) -> Patience {
        let is_ours = matches!(self.root, Some(Root::Command(_)));
        Patience {
            limit: Duration::from_secs(if is_ours { 60 } else { 5 }),
            stop_requested,
        }
    }
}

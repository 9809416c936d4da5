//! The flags that say which processes are traced, and what of them.

use super::common::{glob_parser, point_parser};
use crate::probe::{Engine, Root, Target};
use crate::record::{Selection, Vars, WhoseLines};
use std::{ffi::OsString, path::PathBuf};

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Target")]
#[command(group = clap::ArgGroup::new("target").args(["pid", "name", "command"]).required(true).multiple(true))]
pub struct TargetArgs {
    /// Trace this running process, its threads, its workers, and the children that it starts
    #[arg(long, value_name = "N", conflicts_with = "command", value_parser = clap::value_parser!(i32).range(1..))]
    pid: Vec<i32>,
    /// Wait for a process of this name, path or pattern; with a command or --pid, only under that
    #[arg(long, value_name = "NAME")]
    name: Vec<OsString>,
    /// How many processes to catch by name, 0 for no limit [default: 1, or under a command all]
    #[arg(long, value_name = "N", requires = "name")]
    count: Option<usize>,
    /// Look for the name in this folder too, besides PATH and the working directory
    #[arg(long, value_name = "DIR", requires = "name")]
    watch: Vec<PathBuf>,
    /// Look for the name in whole file systems
    #[arg(long, requires = "name")]
    everywhere: bool,
    /// Run the command as this user; needs root
    #[arg(long, value_name = "USER", requires = "command")]
    pub user: Option<String>,
    /// The command to run and trace, with its descendants
    #[arg(last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl TargetArgs {
    /// The processes that these flags mean.
    pub fn target(&self) -> Target {
        let root = if !self.command.is_empty() {
            Some(Root::Command(self.command.clone()))
        } else if !self.pid.is_empty() {
            Some(Root::Pids(self.pid.clone()))
        } else {
            None
        };
        let count = match self.count {
            Some(0) => None,
            Some(count) => Some(count),
            // A command has an end, so all the processes under it can be waited for.
            None if self.name.is_empty() || !self.command.is_empty() => None,
            None => Some(1),
        };
        Target {
            root,
            names: self.name.clone(),
            count,
            watch: self.watch.clone(),
            everywhere: self.everywhere,
            with_workers: true,
            ..Target::default()
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Selection")]
pub struct SelectionArgs {
    /// Also trace these libraries, the C and C++ runtimes included
    #[arg(long, value_name = "GLOB", value_parser = glob_parser())]
    lib: Vec<String>,
    /// Trace only these source files
    #[arg(long, value_name = "GLOB", value_parser = glob_parser())]
    file: Vec<String>,
    /// Trace only these functions
    #[arg(long, value_name = "GLOB", value_parser = glob_parser())]
    function: Vec<String>,
    /// Leave out these functions or source files
    #[arg(long, value_name = "GLOB", value_parser = glob_parser())]
    exclude: Vec<String>,
    /// Trace exactly these probe points; a bare `process` is the target's program
    #[arg(long, value_name = "POINT", value_parser = point_parser())]
    probe: Vec<String>,
    /// Whose lines to trace in an interpreter
    #[arg(long, value_name = "WHOSE", default_value = "auto")]
    lines: WhoseLines,
    /// Which values to record at each event
    #[arg(long, value_name = "DEPTH", default_value = "flat")]
    vars: Vars,
    /// When to read the clock
    #[arg(long, value_name = "WHEN", default_value = "coarse")]
    time: Time,
    /// How to get the events
    #[arg(long, default_value = "auto")]
    pub engine: Engine,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Time {
    /// Where threads synchronise
    Coarse,
    /// At every event
    Exact,
}

impl SelectionArgs {
    /// What these flags select, and how it is recorded.
    pub fn selection(&self) -> Selection {
        Selection {
            libraries: self.lib.clone(),
            files: self.file.clone(),
            functions: self.function.clone(),
            excluded: self.exclude.clone(),
            probes: self.probe.clone(),
            vars: self.vars,
            exact_time: self.time == Time::Exact,
            lines: self.lines,
            ..Selection::default()
        }
    }
}

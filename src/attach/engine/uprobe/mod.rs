//! The uprobe engine: the kernel owns the traps, so no death of ours can harm the target.
//!
//! Three parts work together. Programs in the kernel run the plans (`hit`, `interpreter`) and report forks, execs and
//! exits (`life`), all through one ring (`channel`). The `reader` turns that into events, and links uprobes into each
//! process and module as it appears. Those two are enough to trace, but a new child or library would run ahead of its
//! links. So where ptrace is to be had, a third part, the `holder`, keeps a thread waiting until the reader has caught
//! up. It changes nothing in the target, and where it cannot hold, the trace has a gap.
//!
//! Links name one process each. A link for all processes, filtered by our program, would follow forks for free, but
//! would make every other user of the file take the traps too. Only probes that are meant system-wide do that.

mod bpf;
mod bytecode;
mod channel;
mod hazard;
mod hit;
mod holder;
mod image;
mod interpreter;
mod life;
mod placement;
mod reader;
#[cfg(test)]
mod tests;
mod trial;

#[cfg(fuzzing)]
pub use bpf::btf::fuzz;
pub use reader::trace;
pub use trial::{Kernel, Unavailable, available};

use crate::attach::Options;
use crate::attach::target::wait;
use crate::base::procfs;
use crate::base::procfs::Status;
use crate::probe::{Engine, Needs, Root};

/// Whether this engine is to serve the run. Under `auto`, says which engine a running process gets, and why.
pub fn choose(options: &Options, needs: Needs) -> Result<Option<Kernel>, Unavailable> {
    let target = &options.target;
    let able =
        || lacking(options, needs).map_or_else(available, |need| Err(Unavailable::Cannot(need)));
    let is_running = || match &target.root {
        Some(Root::Pids(_)) => target.names.is_empty(),
        Some(Root::Command(_)) => false,
        None => target.running && !wait::running(&wait::Names::new(&target.names)).is_empty(),
    };
    match options.engine {
        Engine::Uprobe => able().map(Some),
        Engine::Auto if target.root.is_none() && target.names.is_empty() => able()
            .map(Some)
            .map_err(|why| Unavailable::SystemWide(why.into())),
        Engine::Auto if is_running() => {
            let kernel = if needs.inputs {
                Err(Unavailable::Cannot("record inputs"))
            } else {
                able()
            };
            match &kernel {
                Ok(_) => crate::base::remark(
                    "using uprobes, the safest engine for a running process; --engine rewrite is faster",
                ),
                Err(why) => crate::base::remark(format_args!("using the rewrite engine: {why}")),
            }
            Ok(kernel.ok())
        }
        Engine::Auto | Engine::Rewrite | Engine::Ptrace => Ok(None),
    }
}

/// Sets up all that a run would before it touches a target, and says what goes wrong.
pub fn rehearse() -> Result<(), String> {
    let kernel = available().map_err(|why| why.to_string())?;
    let set_up =
        channel::Channel::new(kernel.layout).and_then(|channel| life::attach(&channel, false));
    set_up.map(drop).map_err(|error| {
        format!("our BPF programs are refused ({error}); check memory limits and kernel lockdown")
    })
}

fn lacking(options: &Options, needs: Needs) -> Option<&'static str> {
    let pids = if let Some(Root::Pids(pids)) = &options.target.root {
        &pids[..]
    } else {
        &[]
    };
    // The kernel finds a link's process by way of its first thread.
    let is_headless = |&pid: &i32| {
        Status::of(pid).is_some_and(|first| first.is_dead()) && procfs::threads(pid).len() > 1
    };
    let wants = [
        (
            pids.iter().any(is_headless),
            "trace a process whose first thread has ended",
        ),
        (
            needs.stops,
            "keep a thread waiting while a handler reads from it or runs a command",
        ),
        (needs.syscalls, "probe system calls"),
        (needs.sample_every.is_some(), "sample running threads"),
        (
            options.changes.is_some(),
            "change what a process starts with",
        ),
    ];
    wants
        .into_iter()
        .find_map(|(wanted, what)| wanted.then_some(what))
}

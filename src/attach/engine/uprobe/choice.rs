//! Whether this engine serves a run.

use super::trial::{CapableKernel, Unavailable, available};
use crate::attach::run::Options;
use crate::attach::target::wait;
use crate::base::{procfs, remark};
use crate::probe::{Engine, Needs, Root, Target};

/// `None` if another engine is to serve the run. Under `auto`, says which engine a running process
/// gets, and why.
pub fn choose(options: &Options, needs: Needs) -> Result<Option<CapableKernel>, Unavailable> {
    let target = &options.target;
    match options.engine {
        Engine::Rewrite | Engine::Ptrace => return Ok(None),
        Engine::Uprobe => return able_to_serve(options, needs).map(Some),
        Engine::Auto => {}
    }
    if is_system_wide(target) {
        return match able_to_serve(options, needs) {
            Ok(kernel) => Ok(Some(kernel)),
            Err(why) => Err(Unavailable::SystemWide(why.into())),
        };
    }
    let running = running_targets(target);
    if running.is_empty() {
        return Ok(None);
    }
    let kernel = if needs.inputs {
        Err(Unavailable::Cannot("record inputs"))
    } else if running.into_iter().any(has_moved_its_code) {
        Err(Unavailable::Cannot(
            "reach code that has been moved to anonymous memory",
        ))
    } else {
        able_to_serve(options, needs)
    };
    match &kernel {
        Ok(_) => remark(
            "using uprobes, the safest engine for a running process; --engine rewrite is faster",
        ),
        Err(why) => remark(format_args!("using the rewrite engine: {why}")),
    }
    Ok(kernel.ok())
}

/// Whether the target is every process that maps some library.
pub fn is_system_wide(target: &Target) -> bool {
    target.root.is_none() && target.names.is_empty()
}

/// The processes that are to be traced and have started already.
fn running_targets(target: &Target) -> Vec<i32> {
    match &target.root {
        Some(Root::Pids(pids)) if target.names.is_empty() => pids.clone(),
        None if target.running => wait::running(&wait::Names::new(&target.names)),
        _ => Vec::new(),
    }
}

fn able_to_serve(options: &Options, needs: Needs) -> Result<CapableKernel, Unavailable> {
    match missing_ability(options, needs) {
        Some(ability) => Err(Unavailable::Cannot(ability)),
        None => available(),
    }
}

/// Something that the run needs and that this engine cannot do on any kernel.
fn missing_ability(options: &Options, needs: Needs) -> Option<&'static str> {
    // The kernel finds a link's process by way of its first thread.
    if let Some(Root::Pids(pids)) = &options.target.root
        && pids.iter().any(|&pid| has_outlived_first_thread(pid))
    {
        return Some("trace a process whose first thread has ended");
    }
    if needs.stops {
        return Some("keep a thread waiting while a handler reads from it or runs a command");
    }
    if needs.syscalls {
        return Some("probe system calls");
    }
    if needs.sample_every.is_some() {
        return Some("sample running threads");
    }
    if options.changes.is_some() {
        return Some("change what a process starts with");
    }
    None
}

fn has_outlived_first_thread(pid: i32) -> bool {
    !procfs::is_alive(pid) && procfs::threads(pid).len() > 1
}

/// Whether some of the program's code is no longer mapped from its file, as in a server that wants
/// huge pages for it.
fn has_moved_its_code(pid: i32) -> bool {
    let Some(stat) = procfs::stat(pid) else {
        return false;
    };
    let program = procfs::program(pid);
    procfs::maps(pid).unwrap_or_default().iter().any(|map| {
        let is_within_code = map.range.start < stat.endcode && stat.startcode < map.range.end;
        is_within_code && map.executable && map.name != program.as_os_str()
    })
}

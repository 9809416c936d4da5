//! Putting right what `audit` and `copies` find in a process, and telling the user of the loss.

use super::audit::pages_without_traps;
use super::copies::{CopySearch, ProbedModule};
use super::events::EventSink;
use super::linker::Linker;
use super::process::{FollowedProcess, LinkKey, live_thread};
use crate::base::procfs;
use crate::trace::raw::TaskId;
use std::io;
use tracing::debug;

/// Plants the traps that have vanished again, and notes a gap. Returns whether there were any.
pub fn audit(
    linker: &mut Linker<'_>,
    process: &mut FollowedProcess,
    events: &mut EventSink<'_>,
) -> bool {
    let task = process.first_task();
    let program = &mut process.program;
    let (Some(task), Some(memory)) = (task, &program.memory) else {
        return false;
    };
    let mut any_vanished = false;
    for module in &mut program.modules {
        let Some(set) = module.set else {
            continue;
        };
        if !matches!(program.links.get(&LinkKey::at_load(set)), Some(Some(_))) {
            continue;
        }
        let bias = module.mapped.bias;
        let bare = pages_without_traps(memory, linker.set(set), bias);
        if bare.is_subset(&module.unreachable_pages) {
            continue;
        }
        any_vanished = true;
        // If it fails, the pages stay bare.
        let _ = linker.replant(set, process.pid, &mut events.tally);
        let still_bare = pages_without_traps(memory, linker.set(set), bias);
        let path = module.mapped.module.path().display();
        let reason = if still_bare.is_subset(&module.unreachable_pages) {
            format!(
                "a process dropped pages of the code of {path}, and their uprobes were missing for a moment"
            )
        } else {
            format!(
                "uprobes cannot reach the code of {path}, which was moved to anonymous memory or made writable; use --engine rewrite"
            )
        };
        module.unreachable_pages.extend(still_bare);
        events.gap_with_warning(task, reason);
    }
    any_vanished
}

/// For a thread that waits at a trap which is no uprobe. If it is a copy of one, removes it, and
/// notes a gap.
pub fn stray_trap(
    linker: &mut Linker<'_>,
    process: &mut FollowedProcess,
    task: TaskId,
    addr: u64,
    events: &mut EventSink<'_>,
) {
    let index = match search_copies(linker, process, |search| search.remove_copy_at(addr)) {
        Ok(Some(index)) => index,
        Ok(None) => return,
        Err(error) => {
            events.tally.warn(copies_remain(process.pid, &error));
            return;
        }
    };
    debug!(pid = process.pid, addr, "removed a copy of a trap");
    // If the copy has replaced the original, the audit says so.
    let is_reported = audit(linker, process, events);
    let modules = process.program.modules.iter_mut();
    let Some(module) = modules.filter(|module| module.set.is_some()).nth(index) else {
        return;
    };
    if !std::mem::replace(&mut module.is_copied, true) && !is_reported {
        let path = module.mapped.module.path().display();
        let reason = format!("a process runs a copy of code of {path}, which uprobes cannot trace");
        events.gap_with_warning(task, reason);
    }
}

/// Before we leave a process. Returns whether it had any copies of our traps.
pub fn remove_all_copies(
    linker: &Linker<'_>,
    process: &FollowedProcess,
    events: &mut EventSink<'_>,
) -> bool {
    match search_copies(linker, process, |search| search.remove_all_copies()) {
        Ok(removed) => removed > 0,
        Err(error) => {
            if procfs::is_alive(process.pid) {
                events.tally.warn(copies_remain(process.pid, &error));
            }
            true
        }
    }
}

/// Finds nothing if the process never had traps, or has ended. The search's modules are those
/// that have probe sets, in order.
fn search_copies<T: Default>(
    linker: &Linker<'_>,
    process: &FollowedProcess,
    work: impl FnOnce(&CopySearch<'_>) -> io::Result<T>,
) -> io::Result<T> {
    let tid = live_thread(process.pid);
    let (Some(memory), Ok(maps)) = (&process.program.memory, procfs::maps(tid)) else {
        return Ok(T::default());
    };
    let mut modules = Vec::new();
    for module in &process.program.modules {
        if let Some(set) = module.set {
            modules.push(ProbedModule {
                set: linker.set(set),
                bias: module.mapped.bias,
            });
        }
    }
    let search = CopySearch {
        tid,
        memory,
        maps: &maps,
        modules,
    };
    work(&search)
}

fn copies_remain(pid: i32, error: &io::Error) -> String {
    format!(
        "process {pid} may have copied code with our traps in it, which cannot be taken out ({error}); restart it"
    )
}

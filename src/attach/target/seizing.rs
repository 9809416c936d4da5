//! Seizing all threads of a running process, without stopping any.

use super::stops::OPTIONS;
use crate::attach::sys::seize::seize;
use crate::base::procfs;
use rustc_hash::FxHashSet;
use std::io;

#[derive(Default)]
pub struct Seizure {
    /// The threads that are our tracees now.
    pub seized: Vec<i32>,
    /// A thread that lives and could not be seized, with the kernel's answer.
    pub refusal: Option<(i32, io::Error)>,
}

/// A thread that is seized reports those that it starts, so the list of threads comes to an end.
/// `let_threads_end` is as for [`seize`].
pub fn seize_threads(pid: i32, mut let_threads_end: impl FnMut()) -> Seizure {
    let mut seizure = Seizure::default();
    let mut tried = FxHashSet::default();
    loop {
        let mut untried = procfs::threads(pid);
        untried.retain(|&tid| tried.insert(tid));
        if untried.is_empty() {
            return seizure;
        }
        for tid in untried {
            let mut was_in_exec = false;
            let result = seize(tid, OPTIONS, || {
                was_in_exec = true;
                let_threads_end();
            });
            if was_in_exec {
                // The thread of the exec now has the first thread's id, and the others have ended.
                seizure = Seizure::default();
                tried.clear();
                break;
            }
            match result {
                Ok(()) => seizure.seized.push(tid),
                Err(_) if procfs::is_our_tracee(tid) => seizure.seized.push(tid),
                Err(error) if procfs::is_alive(tid) => seizure.refusal = Some((tid, error)),
                Err(_) => {}
            }
        }
    }
}

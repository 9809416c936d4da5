//! Finds the running workers of a process.
//!
//! A worker is a descendant that runs the same program or is in the same session. That takes in the
//! forks of a server, also those that start sessions of their own, and the helpers that it has run. It
//! leaves out the services of an init system and the login shells under an SSH server.

use crate::base::procfs;
use rustc_hash::FxHashMap;

/// Parents come before their children. No process of stepdiff's own job is among them.
pub fn running_workers(master: i32) -> Vec<i32> {
    let mut children = FxHashMap::<i32, Vec<_>>::default();
    for stat in procfs::processes().into_iter().filter_map(procfs::stat) {
        children.entry(stat.ppid).or_default().push(stat);
    }
    let Some(session) = procfs::stat(master).map(|stat| stat.session) else {
        return Vec::new();
    };
    let program = procfs::program(master);
    let parent_of = |&pid: &i32| procfs::stat(pid).map(|stat| stat.ppid);
    let ours: Vec<i32> =
        std::iter::successors(Some(std::process::id() as i32), parent_of).collect();
    // Under the shell that has started us, the rest of our pipeline may be waiting for our output.
    let our_job = procfs::stat(nix::unistd::getppid().as_raw()).map(|front| front.pgrp);
    let our_job = our_job.filter(|_| ours.contains(&master));
    let mut family = vec![master];
    let mut next = 0;
    while let Some(&parent) = family.get(next) {
        for child in children.remove(&parent).unwrap_or_default() {
            let is_worker = child.session == session || procfs::program(child.pid) == program;
            let is_ours = ours.contains(&child.pid) || Some(child.pgrp) == our_job;
            if is_worker && !is_ours && procfs::live_threads(child.pid).next().is_some() {
                family.push(child.pid);
            }
        }
        next += 1;
    }
    family.split_off(1)
}

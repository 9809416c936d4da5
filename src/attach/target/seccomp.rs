//! Whether a thread's seccomp filters might kill it for a system call of ours.
//!
//! Filters cannot be read without privileges, and two processes with equally many need not have the
//! same ones. But filters are inherited and never removed. So if we and the target each have as many
//! as an ancestor of both, they are the same filters, such as those of a container. We make the same
//! calls ourselves that we inject, so those are safe.

use crate::base::procfs;

/// The first process of the pid namespace. A container's runtime gives every process that it starts
/// there the same filters, so it stands in for an ancestor.
const INIT: i32 = 1;

#[derive(PartialEq)]
struct Filters {
    mode: u32,
    /// Linux tells this since 5.9.
    count: Option<String>,
}

fn filters_of(tid: i32) -> Option<Filters> {
    Some(Filters {
        mode: procfs::status(tid)?.seccomp.unwrap_or(0),
        count: procfs::status_field(tid, "Seccomp_filters"),
    })
}

/// The process and its ancestors, the nearest first.
fn lineage(mut pid: i32) -> Vec<i32> {
    let mut lineage = vec![pid];
    while let Some(stat) = procfs::stat(pid)
        && stat.ppid > INIT
        && !lineage.contains(&stat.ppid)
    {
        pid = stat.ppid;
        lineage.push(pid);
    }
    lineage.push(INIT);
    lineage
}

/// Whether the thread has a filter that we are not known to run under.
pub fn has_own_filter(tid: i32) -> bool {
    let Some(theirs) = filters_of(tid) else {
        return true;
    };
    if theirs.mode == 0 {
        return false;
    }
    let us = std::process::id() as i32;
    let our_lineage = lineage(us);
    let mut their_lineage = lineage(tid).into_iter();
    let common = their_lineage.find(|pid| our_lineage.contains(pid));
    let theirs = Some(theirs);
    filters_of(us) != theirs || common.and_then(filters_of) != theirs
}

/// What a system call does to the filters, if it succeeds.
#[derive(PartialEq)]
pub enum NewFilter {
    ForThread,
    ForProcess,
}

pub fn new_filter(number: i64, arguments: &[u64; 6]) -> Option<NewFilter> {
    let [operation, flags, ..] = *arguments;
    if number == libc::SYS_prctl && operation == libc::PR_SET_SECCOMP as u64 {
        return Some(NewFilter::ForThread);
    }
    if number != libc::SYS_seccomp || operation > libc::SECCOMP_SET_MODE_FILTER.into() {
        return None;
    }
    if flags & libc::SECCOMP_FILTER_FLAG_TSYNC != 0 {
        return Some(NewFilter::ForProcess);
    }
    Some(NewFilter::ForThread)
}

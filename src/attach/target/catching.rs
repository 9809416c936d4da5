//! Which processes become the target: those given by pid, and those caught by name, up to their count.
//!
//! That is the same under every engine. An engine only says how it takes hold of one process.

use super::wait::{self, Names, Watcher};
use crate::attach::Error;
use crate::base::procfs;
use crate::probe::{Process, Root, Target};

pub struct Catcher<'a> {
    target: &'a Target,
    names: Names,
    /// While a name alone is waited for.
    pub watcher: Option<Watcher>,
    caught: usize,
}

impl<'a> Catcher<'a> {
    pub fn new(target: &'a Target) -> Catcher<'a> {
        Catcher {
            target,
            names: Names::new(&target.names).also_in(&target.watch),
            watcher: None,
            caught: 0,
        }
    }

    /// From now on no start of a name alone is missed.
    pub fn watch(&mut self) -> Result<(), Error> {
        if self.target.root.is_none() && !self.target.names.is_empty() {
            self.watcher = Some(Watcher::start(self.target)?);
        }
        Ok(())
    }

    /// Whether a process that is not traced yet may still be caught.
    pub fn wants_more(&self) -> bool {
        self.target.names.is_empty() || self.target.count.is_none_or(|count| self.caught < count)
    }

    /// What the observer is told about a process, seen through one of its threads, and whether it matched as a script.
    pub fn describe(&self, pid: i32, tid: i32) -> (Process, bool) {
        let invoked_as = procfs::invoked_as(tid);
        let matches = self.names.matching(tid, invoked_as.as_deref());
        let names = matches.iter().map(|found| found.index).collect();
        (
            Process {
                pid,
                program: procfs::program(tid),
                invoked_as,
                names,
            },
            matches.iter().any(|found| found.script),
        )
    }
}

pub trait Catching<'a> {
    fn catcher(&mut self) -> &mut Catcher<'a>;

    /// Whether the process is traced or followed already.
    fn has(&self, pid: i32) -> bool;

    /// Starts tracing the running process of which this is a thread. Returns whether it has begun any task.
    fn attach(&mut self, thread: i32) -> Result<bool, Error>;

    /// Follows a process and the descendants that it has, to see what they start.
    fn follow_tree(&mut self, root: i32) -> Result<(), Error>;

    /// Follows a thread that is held before its exec, at which it is judged.
    fn follow_exec(&mut self, tid: i32) -> Result<(), Error>;

    /// Lets go of all that is followed and not traced.
    fn dismiss_followed(&mut self);

    /// For any target but a command: takes hold of what is running, and says `ready`.
    fn get_ready(&mut self) -> Result<(), Error> {
        let target = self.catcher().target;
        let ready = if let Some(Root::Pids(pids)) = &target.root {
            let listed = pids
                .iter()
                .map(i32::to_string)
                .collect::<Vec<_>>()
                .join(", ");
            if target.names.is_empty() {
                pids.iter()
                    .try_for_each(|&pid| self.attach(pid).map(drop))?;
                format!("attached to process {listed}")
            } else {
                pids.iter().try_for_each(|&pid| self.follow_tree(pid))?;
                format!(
                    "waiting for {} under process {listed}",
                    self.catcher().names
                )
            }
        } else {
            let description = self
                .catcher()
                .watcher
                .as_ref()
                .map(Watcher::describe)
                .unwrap_or_default();
            if target.running {
                wait::running(&self.catcher().names)
                    .into_iter()
                    .for_each(|pid| self.catch_running(pid));
            }
            description
        };
        crate::base::remark(format_args!("ready: {ready}"));
        Ok(())
    }

    fn count_catch(&mut self) {
        let catcher = self.catcher();
        catcher.caught += 1;
        if !catcher.wants_more() {
            catcher.watcher = None;
            self.dismiss_followed();
        }
    }

    fn meet_candidates(&mut self) {
        let Some(mut watcher) = self.catcher().watcher.take() else {
            return;
        };
        let mut started = Vec::new();
        for candidate in watcher.candidates() {
            let tid = candidate.tid;
            if !candidate.is_held() {
                started.push(tid);
                continue;
            }
            let followed = self.follow_exec(tid);
            let in_time = watcher.release(candidate);
            followed.unwrap_or_else(crate::base::remark);
            if !in_time {
                crate::base::remark(format_args!(
                    "process {tid} could not be held any longer, and may have been missed"
                ));
            }
        }
        watcher
            .near_misses()
            .into_iter()
            .for_each(crate::base::remark);
        self.catcher().watcher = Some(watcher);
        started.into_iter().for_each(|pid| self.catch_running(pid));
    }

    fn catch_running(&mut self, pid: i32) {
        if !self.catcher().wants_more() || self.has(pid) {
            return;
        }
        match self.attach(pid) {
            Ok(true) => self.count_catch(),
            Ok(false) => {}
            Err(Error::NoSuchProcess(_)) => crate::base::remark(format_args!(
                "process {pid} ended before it could be traced"
            )),
            Err(error) => crate::base::remark(error),
        }
    }
}

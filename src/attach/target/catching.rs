//! The rules that say which processes are traced, from when and until when.
//!
//! They are the same under every engine. A process is *traced* if its events are wanted, and only
//! *followed* if we hold on to it to see what it starts. `Catcher` makes the decisions, and an
//! engine's loop implements `Catching` to say how it takes hold of one process.

use super::wait::{self, ExecCandidate, Names, Seizer, Watcher};
use super::workers::running_workers;
use crate::attach::error::Error;
use crate::base::{procfs, remark};
use crate::probe::{Process, Root, Target};
use crate::trace::raw::TaskId;
use tracing::debug;

/// A process, and the program that it runs.
#[derive(Clone, Debug)]
pub struct Described {
    /// What the observer is told.
    pub about: Process,
    /// It matched a name as a `#!` script, which may be only a wrapper around the program that is
    /// meant. So it keeps its names across its next exec.
    pub is_script: bool,
}

impl Described {
    /// A forked child runs the same program under the same names.
    pub fn forked(&self, pid: i32) -> Described {
        let mut child = self.clone();
        child.about.pid = pid;
        child
    }
}

/// Decides which processes become the target: those given by pid, and those caught by name, up to
/// their count.
pub struct Catcher<'a> {
    target: &'a Target,
    names: Names,
    /// Present while a name alone is waited for.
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

    /// Starts watching for execs, if the target is a name alone.
    pub fn watch(&mut self, seizer: Seizer) -> Result<(), Error> {
        if self.target.root.is_none() && !self.target.names.is_empty() {
            self.watcher = Some(Watcher::start(self.target, seizer)?);
        }
        Ok(())
    }

    /// Whether a process that is not traced yet may still be caught.
    pub fn wants_more(&self) -> bool {
        self.target.names.is_empty() || self.target.count.is_none_or(|count| self.caught < count)
    }

    /// Whether a process that is not traced is worth following. Under a root, any descendant may
    /// start what we wait for. Without one, a process is followed through a single exec.
    pub fn keeps_following(&self) -> bool {
        self.target.root.is_some() && self.wants_more()
    }

    /// Looks at a process through one of its live threads.
    pub fn describe(&self, pid: i32, tid: i32) -> Described {
        let invoked_as = procfs::invoked_as(tid);
        let matches = self.names.matching(tid, invoked_as.as_deref());
        Described {
            about: Process {
                pid,
                program: procfs::program(tid),
                invoked_as,
                names: matches.iter().map(|found| found.index).collect(),
            },
            is_script: matches.iter().any(|found| found.script),
        }
    }

    /// Decides on a process that has just run an exec. `before` is what it was, if it was traced.
    /// Returns what it is now, if it is to be traced from here on.
    pub fn after_exec(&self, pid: i32, before: Option<&Described>) -> Option<Described> {
        let mut now = self.describe(pid, pid);
        if let Some(wrapper) = before
            && wrapper.is_script
            && now.about.names.is_empty()
        {
            now.about.names = wrapper.about.names.clone();
        }
        let program = &now.about.program;
        let is_descendant = before.is_some() && self.target.with_descendants;
        if !self.target.names.is_empty() && now.about.names.is_empty() && !is_descendant {
            debug!(pid, ?program, "not traced: it goes by none of the names");
            return None;
        }
        if before.is_none() && self.target.passes_over_command && self.runs_the_command(pid) {
            debug!(pid, ?program, "not traced: it only runs the line for us");
            return None;
        }
        if before.is_none() && !self.wants_more() {
            debug!(pid, ?program, "not traced: enough processes were caught");
            return None;
        }
        debug!(pid, ?program, "traced from its exec");
        Some(now)
    }

    /// Whether a process has the very arguments with which we started the command.
    fn runs_the_command(&self, pid: i32) -> bool {
        let Some(Root::Command(words)) = &self.target.root else {
            return false;
        };
        let mut expected = Vec::new();
        for word in words {
            expected.extend_from_slice(word.as_encoded_bytes());
            expected.push(0);
        }
        std::fs::read(procfs::path(pid, "cmdline")).is_ok_and(|given| given == expected)
    }
}

/// Numbers the tasks of a run in the order in which they begin.
#[derive(Default)]
pub struct TaskNumbers {
    begun: u32,
}

impl TaskNumbers {
    pub fn take(&mut self) -> TaskId {
        self.begun += 1;
        TaskId(self.begun - 1)
    }
}

/// An engine's loop implements the first five methods, and calls the others.
pub trait Catching<'a> {
    fn catcher(&mut self) -> &mut Catcher<'a>;

    /// Whether the process is traced or followed already.
    fn has(&self, pid: i32) -> bool;

    /// Starts tracing the running process of which this is a thread. Returns whether it has begun
    /// any task.
    fn attach(&mut self, thread: i32) -> Result<bool, Error>;

    /// Follows all threads of a running process, and what they start from now on.
    fn follow_process(&mut self, pid: i32) -> Result<(), Error>;

    /// Follows a thread that is held before its exec, at which it is judged.
    fn follow_exec(&mut self, tid: i32) -> Result<(), Error>;

    /// Lets go of all that is followed and not traced.
    fn dismiss_followed(&mut self);

    /// Follows a thread whose held exec is locked. Only an engine that watches with
    /// `Seizer::ThisThread` is given one, and has to implement this.
    fn follow_locked_exec(
        &mut self,
        watcher: &mut Watcher,
        candidate: ExecCandidate,
    ) -> Result<(), Error> {
        watcher.release(candidate);
        Ok(())
    }

    /// Follows a process and the descendants that it has now, except for stepdiff's own processes.
    fn follow_tree(&mut self, root: i32) -> Result<(), Error> {
        let back_and_front = [std::process::id() as i32, nix::unistd::getppid().as_raw()];
        self.follow_process(root)?;
        let mut remaining = procfs::children(root);
        while let Some(pid) = remaining.pop() {
            if back_and_front.contains(&pid) {
                continue;
            }
            // One that began after its parent was followed is followed already.
            if !self.has(pid) {
                match self.follow_process(pid) {
                    // One that has ended meanwhile starts nothing more.
                    Ok(()) | Err(Error::NoSuchProcess(_)) => {}
                    Err(error) => remark(error),
                }
            }
            remaining.extend(procfs::children(pid));
        }
        Ok(())
    }

    /// For any target but a command: takes hold of what is running, and says `ready`.
    fn get_ready(&mut self) -> Result<(), Error> {
        let target = self.catcher().target;
        let Some(Root::Pids(pids)) = &target.root else {
            let waiting = match &self.catcher().watcher {
                Some(watcher) => watcher.describe(),
                None => String::new(),
            };
            self.catch_running_by_name();
            remark(format_args!("ready: {waiting}"));
            return Ok(());
        };
        let listed: Vec<String> = pids.iter().map(i32::to_string).collect();
        let listed = listed.join(", ");
        if target.names.is_empty() {
            for &pid in pids {
                self.attach(pid)?;
            }
            let workers = match self.attach_to_workers(pids) {
                0 => String::new(),
                1 => " and its worker".to_owned(),
                count => format!(" and its {count} workers"),
            };
            remark(format_args!("ready: attached to process {listed}{workers}"));
        } else {
            for &pid in pids {
                self.follow_tree(pid)?;
            }
            let names = &self.catcher().names;
            remark(format_args!(
                "ready: waiting for {names} under process {listed}"
            ));
        }
        Ok(())
    }

    /// Returns how many it has attached to. The masters are traced already, so a worker that one of
    /// them starts meanwhile is not missed.
    fn attach_to_workers(&mut self, masters: &[i32]) -> usize {
        if !self.catcher().target.with_workers {
            return 0;
        }
        let mut count = 0;
        for pid in masters.iter().flat_map(|&pid| running_workers(pid)) {
            if self.has(pid) {
                continue;
            }
            match self.attach(pid) {
                Ok(_) => count += 1,
                Err(Error::NoSuchProcess(_)) => {}
                Err(error) => remark(format_args!("warning: a worker is not traced: {error}")),
            }
        }
        count
    }

    /// Attaches to the processes of another engine, and to those that have started since it let go.
    fn take_over(&mut self, pids: &[i32]) {
        for &pid in pids {
            self.catch_running(pid);
        }
        self.attach_to_workers(pids);
        self.catch_running_by_name();
    }

    /// Does nothing unless the target includes processes that are running already.
    fn catch_running_by_name(&mut self) {
        if self.catcher().target.running {
            for pid in wait::running(&self.catcher().names) {
                self.catch_running(pid);
            }
        }
    }

    /// Counts one process as caught, and stops waiting if it was the last that is wanted.
    fn count_catch(&mut self) {
        let catcher = self.catcher();
        catcher.caught += 1;
        if !catcher.wants_more() {
            catcher.watcher = None;
            self.dismiss_followed();
        }
    }

    /// Takes hold of the processes that the watcher has found since the last call.
    fn meet_candidates(&mut self) {
        let Some(mut watcher) = self.catcher().watcher.take() else {
            return;
        };
        let mut already_running = Vec::new();
        for candidate in watcher.candidates() {
            let tid = candidate.tid;
            if !candidate.is_held() {
                already_running.push(tid);
                continue;
            }
            if candidate.is_locked() {
                if let Err(error) = self.follow_locked_exec(&mut watcher, candidate) {
                    remark(error);
                }
                continue;
            }
            let followed = self.follow_exec(tid);
            let in_time = watcher.release(candidate);
            if let Err(error) = followed {
                remark(error);
            }
            if !in_time {
                remark(format_args!(
                    "process {tid} could not be held any longer, and may have been missed"
                ));
            }
        }
        for near_miss in watcher.near_misses() {
            remark(near_miss);
        }
        self.catcher().watcher = Some(watcher);
        for pid in already_running {
            self.catch_running(pid);
        }
    }

    /// Attaches to a process that goes by one of the names, if more are wanted.
    fn catch_running(&mut self, pid: i32) {
        if !self.catcher().wants_more() || self.has(pid) {
            return;
        }
        match self.attach(pid) {
            Ok(true) => self.count_catch(),
            Ok(false) => {}
            Err(Error::NoSuchProcess(_)) => remark(format_args!(
                "process {pid} ended before it could be traced"
            )),
            Err(error) => remark(error),
        }
    }
}

//! Getting hold of the target: starting it, attaching to it, waiting for it, or probing a library everywhere.

use super::arming::Occasion;
use super::{Process, Reader, now};
use crate::attach::procfs::{self, Status};
use crate::attach::uprobe::channel::Following;
use crate::attach::wait::{self, Watcher};
use crate::attach::{Error, front};
use crate::probe::Root;
use crate::trace::note::Birth;

impl Reader<'_> {
    pub(super) fn start(&mut self) -> Result<(), Error> {
        let target = &self.options.target;
        let root = match &target.root {
            Some(Root::Pids(pids)) => pids.first().copied(),
            _ => self.command.as_ref().map(|(launched, _)| launched.pid),
        };
        self.observer.started(root, self.timebase.nanos(now()));
        let ready = match &target.root {
            Some(Root::Command(_)) => return self.start_command(),
            Some(Root::Pids(pids)) => {
                for &pid in pids {
                    if target.names.is_empty() { self.attach(pid)? } else { self.follow_tree(pid)? }
                }
                let pids = pids.iter().map(i32::to_string).collect::<Vec<_>>().join(", ");
                match target.names.is_empty() {
                    true => format!("attached to process {pids}"),
                    false => format!("waiting for {} under process {pids}", self.names),
                }
            }
            None if target.names.is_empty() => self.probe_everywhere()?,
            None => {
                let description = self.watcher.insert(Watcher::start(target)?).describe();
                for pid in if target.running { wait::running(&self.names) } else { Vec::new() } {
                    self.catch_running(pid);
                }
                description
            }
        };
        front::remark(format_args!("ready: {ready}"));
        Ok(())
    }

    fn start_command(&mut self) -> Result<(), Error> {
        let Some(pid) = self.command.as_ref().map(|(launched, _)| launched.pid) else { return Ok(()) };
        self.follow(pid)?;
        self.command.iter().for_each(|(launched, _)| launched.release());
        Ok(())
    }

    /// Whether a process that is not traced yet may still be caught.
    pub(super) fn wants_more(&self) -> bool {
        self.options.target.wants_more_than(self.caught)
    }

    pub(super) fn count_catch(&mut self) {
        self.caught += 1;
        if !self.wants_more() {
            self.watcher = None;
            let bystanders = self.processes.extract_if(.., |_, process| process.about.is_none());
            bystanders.for_each(|(pid, _)| self.channel.unfollow(pid));
        }
    }

    pub(super) fn meet_candidates(&mut self) {
        let Some(mut watcher) = self.watcher.take() else { return };
        let mut started = Vec::new();
        for candidate in watcher.candidates() {
            let Some(pid) = Status::of(candidate.tid).and_then(|status| status.number("Tgid")) else {
                watcher.release(candidate);
                continue;
            };
            if !candidate.is_held() {
                started.push(pid);
                continue;
            }
            let followed = if self.channel.is_followed(pid) { Ok(()) } else { self.follow(pid) };
            if !watcher.release(candidate) {
                front::remark(format_args!("process {pid} could not be held any longer, and may have been missed"));
            }
            followed.unwrap_or_else(front::remark);
        }
        watcher.near_misses().into_iter().for_each(front::remark);
        self.watcher = Some(watcher);
        started.into_iter().for_each(|pid| self.catch_running(pid));
    }

    fn catch_running(&mut self, pid: i32) {
        if self.wants_more() && !self.channel.is_followed(pid) {
            match self.attach(pid) {
                Ok(()) => self.count_catch(),
                Err(Error::NoSuchProcess(_)) => {
                    front::remark(format_args!("process {pid} ended before it could be traced"))
                }
                Err(error) => front::remark(error),
            }
        }
    }

    /// From now on the kernel reports on the process, and if ptrace is to be had, the holder keeps it from running ahead.
    fn follow(&mut self, pid: i32) -> Result<(), Error> {
        let follow = |held| {
            self.channel
                .follow(pid, Following { generation: 0, held })
                .map_err(Error::system("follow one more process"))
        };
        follow(false)?;
        let seized = self.holder.as_ref().map_or(Ok(()), |holder| holder.seize(pid));
        let is_alive = |&tid: &i32| Status::of(tid).is_some_and(|status| !status.is_dead());
        let threads = procfs::threads(pid).into_iter().filter(is_alive).map(|tid| (tid, None)).collect();
        let process =
            Process { threads, held: seized.is_ok(), debugged: self.debugger_of(pid).is_some(), ..Process::default() };
        if process.threads.is_empty() {
            self.channel.unfollow(pid);
            return Err(Error::NoSuchProcess(pid));
        }
        follow(process.held)?;
        if let Err(error) = seized {
            let why = self.debugger_of(pid).map_or(error.to_string(), |tracer| format!("process {tracer} traces it"));
            front::remark(format_args!("process {pid} cannot be held ({why}), so its trace may have gaps"));
        }
        self.processes.insert(pid, process);
        Ok(())
    }

    pub(super) fn debugger_of(&self, pid: i32) -> Option<i32> {
        let ours = self.holder.as_ref().map(|holder| holder.pid());
        Status::of(pid)?.number("TracerPid").filter(|&tracer| tracer != 0 && Some(tracer) != ours)
    }

    fn follow_tree(&mut self, root: i32) -> Result<(), Error> {
        let ourselves = [std::process::id() as i32, nix::unistd::getppid().as_raw()];
        let holder = self.holder.as_ref().map(|holder| holder.pid());
        self.follow(root)?;
        let mut processes = procfs::children(root);
        while let Some(pid) = processes.pop() {
            let is_ours = ourselves.contains(&pid) || Some(pid) == holder;
            // One that has ended meanwhile starts nothing more.
            if !is_ours && !self.channel.is_followed(pid) && self.follow(pid).is_ok() {
                processes.extend(procfs::children(pid));
            }
        }
        Ok(())
    }

    fn attach(&mut self, thread: i32) -> Result<(), Error> {
        let pid = Status::of(thread).and_then(|status| status.number("Tgid")).ok_or(Error::NoSuchProcess(thread))?;
        if self.processes.contains_key(&pid) {
            return Ok(());
        }
        let (about, is_script) = self.describe(pid);
        self.prepare(&about)?;
        self.follow(pid)?;
        self.ticks = self.ticks.max(now());
        self.begin_process(about, is_script, Birth::Attached, procfs::name(pid));
        self.update_modules(pid, Occasion::Attach);
        Ok(())
    }
}

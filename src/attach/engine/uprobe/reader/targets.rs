//! Getting hold of the target: starting it, attaching to it, waiting for it, or probing a library everywhere.

use super::arming::Occasion;
use super::{Process, Reader, now};
use crate::attach::Error;
use crate::attach::engine::uprobe::channel::Following;
use crate::attach::engine::uprobe::holder;
use crate::attach::target::catching::{Catcher, Catching};
use crate::attach::target::wait::Seizer;
use crate::base::procfs;
use crate::base::procfs::Status;
use crate::probe::Root;
use crate::trace::note::Birth;

fn tracer_of(pid: i32) -> Option<i32> {
    Status::of(pid)?
        .number("TracerPid")
        .filter(|&tracer| tracer != 0)
}

/// Whether a trap in the process may be somebody's breakpoint. Another uprobe is no obstacle.
pub fn is_debugged(pid: i32) -> bool {
    tracer_of(pid).is_some_and(|tracer| !holder::is_holder(tracer))
}

impl Reader<'_> {
    pub(super) fn start(&mut self) -> Result<(), Error> {
        let target = &self.options.target;
        let root = match &target.root {
            Some(Root::Pids(pids)) => pids.first().copied(),
            _ => self.command.as_ref().map(|(launched, _)| launched.pid),
        };
        self.catcher.watch(Seizer::OtherProcess)?;
        self.observer.started(root, self.timebase.nanos(now()));
        match &target.root {
            Some(Root::Command(_)) => self.start_command(),
            None if target.names.is_empty() => self.probe_everywhere(),
            _ => self.get_ready(),
        }
    }

    fn start_command(&mut self) -> Result<(), Error> {
        let Some(pid) = self.command.as_ref().map(|(launched, _)| launched.pid) else {
            return Ok(());
        };
        self.follow(pid)?;
        self.command
            .iter()
            .for_each(|(launched, _)| launched.release());
        Ok(())
    }

    /// From now on the kernel reports on the process, and if ptrace is to be had, the holder keeps it from running ahead.
    fn follow(&mut self, pid: i32) -> Result<(), Error> {
        let follow = |held| {
            self.channel
                .follow(
                    pid,
                    Following {
                        generation: 0,
                        held,
                    },
                )
                .map_err(Error::system("follow one more process"))
        };
        follow(false)?;
        let seized = self
            .holder
            .as_ref()
            .map_or(Ok(()), |holder| holder.seize(pid));
        let threads = procfs::live_threads(pid).map(|tid| (tid, None)).collect();
        let process = Process {
            threads,
            held: seized.is_ok(),
            debugged: is_debugged(pid),
            ..Process::default()
        };
        if process.threads.is_empty() {
            self.channel.unfollow(pid);
            return Err(Error::NoSuchProcess(pid));
        }
        follow(process.held)?;
        if let Err(error) = seized {
            let why = tracer_of(pid).map_or(error.to_string(), |tracer| {
                format!("process {tracer} traces it")
            });
            crate::base::remark(format_args!(
                "process {pid} cannot be held ({why}), so its trace may have gaps"
            ));
        }
        self.processes.insert(pid, process);
        Ok(())
    }
}

impl<'a> Catching<'a> for Reader<'a> {
    fn catcher(&mut self) -> &mut Catcher<'a> {
        &mut self.catcher
    }

    fn has(&self, pid: i32) -> bool {
        self.channel.is_followed(pid)
    }

    fn follow_exec(&mut self, tid: i32) -> Result<(), Error> {
        let pid = procfs::process_of(tid);
        if self.has(pid) {
            Ok(())
        } else {
            self.follow(pid)
        }
    }

    fn dismiss_followed(&mut self) {
        let untraced = self
            .processes
            .extract_if(.., |_, process| process.about.is_none());
        untraced.for_each(|(pid, _)| self.channel.unfollow(pid));
    }

    fn follow_process(&mut self, pid: i32) -> Result<(), Error> {
        self.follow(pid)
    }

    fn attach(&mut self, thread: i32) -> Result<bool, Error> {
        let pid = Status::of(thread)
            .and_then(|status| status.number("Tgid"))
            .ok_or(Error::NoSuchProcess(thread))?;
        if self.processes.contains_key(&pid) {
            return Ok(false);
        }
        let (about, is_script) = self.describe(pid);
        self.prepare(&about)?;
        self.follow(pid)?;
        self.ticks = self.ticks.max(now());
        self.begin_process(about, is_script, Birth::Attached, procfs::name(pid));
        self.update_modules(pid, Occasion::Attach);
        Ok(true)
    }
}

//! How this engine takes hold of a process, for the rules in `Catching`.

use super::arming::Occasion;
use super::process::live_thread;
use super::tracker::ProcessTracker;
use crate::attach::engine::uprobe::holder::Holder;
use crate::attach::error::Error;
use crate::attach::target::catching::{Catcher, Catching};
use crate::base::monotonic_nanos;
use crate::base::procfs;
use crate::trace::note::Birth;

impl<'a> Catching<'a> for ProcessTracker<'a> {
    fn catcher(&mut self) -> &mut Catcher<'a> {
        &mut self.catcher
    }

    /// The holder counts too, since it would wait for itself if it were followed.
    fn has(&self, pid: i32) -> bool {
        self.channel.entry(pid).is_some() || self.holder.as_ref().map(Holder::pid) == Some(pid)
    }

    fn attach(&mut self, thread: i32) -> Result<bool, Error> {
        let status = procfs::status(thread).ok_or(Error::NoSuchProcess(thread))?;
        let pid = status.tgid;
        if self.processes.contains_key(&pid) {
            return Ok(false);
        }
        let traced = self.catcher.describe(pid, live_thread(pid));
        self.armer.prepare(&traced.about, &mut self.events)?;
        self.follow(pid)?;
        self.events.advance_to(monotonic_nanos());
        self.begin_process(traced, Birth::Attached, procfs::name(pid));
        self.update_modules(pid, Occasion::Attach);
        Ok(true)
    }

    fn follow_process(&mut self, pid: i32) -> Result<(), Error> {
        self.follow(pid)
    }

    fn follow_exec(&mut self, tid: i32) -> Result<(), Error> {
        let pid = procfs::process_of(tid);
        if self.has(pid) {
            return Ok(());
        }
        self.follow(pid)
    }

    fn dismiss_followed(&mut self) {
        let untraced = self
            .processes
            .extract_if(.., |_, process| process.traced.is_none());
        for (pid, _) in untraced {
            self.channel.unfollow(pid);
        }
    }
}

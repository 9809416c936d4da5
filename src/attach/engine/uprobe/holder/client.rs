//! The reader's end of the holder.

use super::protocol::{HolderRequest, receive_number};
use super::server;
use crate::attach::engine::uprobe::channel::Channel;
use crate::attach::engine::uprobe::programs::Reporter;
use crate::attach::sys::helper;
use crate::base::procfs;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::ffi::CStr;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};
use tracing::debug;

const NAME: &CStr = c"stepdiff-hold";
/// How long the holder may take to answer, or to end. An answer takes microseconds for each thread,
/// unless a seize has to wait for an exec, which may be reading from a slow disk.
const ANSWER_LIMIT: Duration = Duration::from_secs(3);
/// How often we look whether the holder has ended. It is no child of ours, so we cannot wait.
const END_POLL: Duration = Duration::from_micros(100);

/// Dropping it lets every process go.
pub struct Holder {
    socket: UnixStream,
    pid: i32,
}

impl Holder {
    pub fn start(channel: &Channel) -> io::Result<Holder> {
        let reporter = Reporter::load(channel)?;
        let (socket, theirs) = UnixStream::pair()?;
        let kept = [
            theirs.as_fd(),
            reporter.as_fd(),
            channel.hold_requests.map.as_fd(),
            channel.followed.as_fd(),
        ];
        helper::detach(&kept, || {
            // The helper has nobody to report to. The reader notices its end.
            let _ = nix::sys::prctl::set_name(NAME);
            let _ = server::serve(channel, &reporter, &theirs);
        })?;
        drop(theirs);
        socket.set_read_timeout(Some(ANSWER_LIMIT))?;
        let pid = receive_number(&socket)?;
        Ok(Holder { socket, pid })
    }

    /// Seizes all threads of a process, whose `FollowEntry` must say that it is held.
    pub fn seize(&self, pid: i32) -> io::Result<()> {
        self.ask(HolderRequest::Seize(pid))
    }

    /// Lets go of a process whose `FollowEntry` no longer says that it is held. None of its threads
    /// runs another instruction under ptrace.
    pub fn release(&self, pid: i32) {
        // If it fails, the holder is gone and holds nothing.
        let _ = self.ask(HolderRequest::Release(pid));
    }

    fn ask(&self, request: HolderRequest) -> io::Result<()> {
        request.send(&self.socket)?;
        match receive_number(&self.socket) {
            Ok(0) => Ok(()),
            Ok(errno) => Err(io::Error::from_raw_os_error(errno)),
            Err(error) => {
                debug!(?request, %error, "the holder does not answer, and is killed");
                self.kill();
                Err(io::Error::other("the helper for that did not answer"))
            }
        }
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// Between requests the holder sends nothing, so a socket that is readable has been closed.
    pub fn is_alive(&self) -> bool {
        let mut socket = [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)];
        poll(&mut socket, PollTimeout::ZERO) != Ok(1)
    }

    fn kill(&self) {
        // Once it has ended, its pid may be another's.
        if is_holder(self.pid) {
            let _ = kill(Pid::from_raw(self.pid), Signal::SIGKILL);
        }
    }
}

impl Drop for Holder {
    /// Waits for its end, so that the target is free for another tracer when we return.
    fn drop(&mut self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        let start = Instant::now();
        while procfs::is_alive(self.pid) {
            if start.elapsed() > ANSWER_LIMIT {
                self.kill();
                return;
            }
            std::thread::sleep(END_POLL);
        }
    }
}

/// Whether a trap in the process may be somebody's breakpoint. The holder of this run or of another
/// sets none, and another uprobe is no obstacle.
pub fn is_debugged(pid: i32) -> bool {
    procfs::tracer_of(pid).is_some_and(|tracer| !is_holder(tracer))
}

fn is_holder(pid: i32) -> bool {
    procfs::name(pid).as_bytes() == NAME.to_bytes()
}

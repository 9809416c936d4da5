//! The process that keeps threads waiting, with ptrace, until the reader has caught up.
//!
//! It seizes without stopping, writes nothing to the target, and sends no signal. It lets go by exiting, at which the
//! kernel resumes whatever it held; so its sudden death is no different from a clean end. It is a process of its own,
//! in a session of its own, so that a reader who is suspended or blocked on its output delays no signal of the target's,
//! and holds no thread beyond `Shared::Patience`.
//!
//! It needs to be told little. A process that is not in the map of followed ones is let go at its next stop, and a held
//! thread runs on once the ring has been read up to where it was when the thread stopped.

use super::channel::{Channel, Shared};
use crate::attach::sys::helper;
use crate::attach::sys::ptrace::{self, Resume};
use crate::attach::target::restart::hide_interruption;
use crate::attach::target::stops::Stop;
use crate::base::procfs;
use crate::base::procfs::process_of;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustc_hash::FxHashMap;
use std::ffi::CStr;
use std::io::{self, Read, Write};
use std::os::{fd::AsFd, unix::net::UnixStream};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

const NAME: &CStr = c"stepdiff-hold";
const OPTIONS: i32 = libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACEEXEC;
/// While a thread is held, the reader's position is looked at this often at first, and ever more seldom.
const GLANCE: Duration = Duration::from_micros(100);
const LONGEST_GLANCE: Duration = Duration::from_millis(10);

/// The reader's end. Dropping it lets every process go.
pub struct Holder {
    socket: UnixStream,
    pid: i32,
}

impl Holder {
    pub fn start(channel: &Channel) -> io::Result<Holder> {
        let (socket, theirs) = UnixStream::pair()?;
        helper::detach(
            &[
                theirs.as_fd(),
                channel.bell.map.as_fd(),
                channel.followed.as_fd(),
            ],
            || {
                let _ = nix::sys::prctl::set_name(NAME);
                let (asked, held) = Default::default();
                let _ = Holding {
                    channel,
                    asked,
                    held,
                    progress: (0, Instant::now()),
                }
                .serve(&theirs);
            },
        )?;
        drop(theirs);
        Ok(Holder {
            pid: receive(&socket)?,
            socket,
        })
    }

    /// Seizes all the threads of a process, which must be among those followed.
    pub fn seize(&self, pid: i32) -> io::Result<()> {
        send(&self.socket, pid)?;
        match receive(&self.socket)? {
            0 => Ok(()),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    pub fn is_alive(&self) -> bool {
        procfs::is_alive(self.pid)
    }
}

impl Drop for Holder {
    /// Waits a while for its end, so that the target is free for another tracer when we return.
    fn drop(&mut self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        let start = Instant::now();
        while self.is_alive() && start.elapsed() < Duration::from_secs(5) {
            std::thread::sleep(GLANCE);
        }
    }
}

/// Whether a tracer is the holder of this run or of another, and so sets no breakpoints.
pub fn is_holder(pid: i32) -> bool {
    procfs::name(pid).as_bytes() == NAME.to_bytes()
}

fn send(mut socket: &UnixStream, number: i32) -> io::Result<()> {
    socket.write_all(&number.to_ne_bytes())
}

fn receive(mut socket: &UnixStream) -> io::Result<i32> {
    let mut bytes = [0; 4];
    socket
        .read_exact(&mut bytes)
        .map(|()| i32::from_ne_bytes(bytes))
}

struct Holding<'a> {
    channel: &'a Channel,
    /// Threads that have rung and not yet stopped, and those that have, each with the position that it waits for.
    asked: FxHashMap<i32, u64>,
    held: FxHashMap<i32, u64>,
    /// The reader's position, and since when it has kept a thread waiting there.
    progress: (u64, Instant),
}

impl Holding<'_> {
    fn serve(mut self, socket: &UnixStream) -> io::Result<()> {
        let sigchld = SigSet::from(Signal::SIGCHLD);
        sigchld.thread_block()?;
        let stops = SignalFd::with_flags(&sigchld, SfdFlags::SFD_NONBLOCK)?;
        send(socket, nix::unistd::getpid().as_raw())?;
        loop {
            let glance = (self.progress.1.elapsed() / 8).clamp(GLANCE, LONGEST_GLANCE);
            let mut fds = [socket.as_fd(), self.channel.bell.map.as_fd(), stops.as_fd()]
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let _ = ppoll(
                &mut fds,
                (!self.held.is_empty()).then(|| glance.into()),
                None,
            );
            if fds[0].any().unwrap_or(true) {
                let outcome = seize_threads(receive(socket)?);
                send(
                    socket,
                    outcome.map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO), |()| 0),
                )?;
            }
            if self.held.is_empty() {
                self.progress.1 = Instant::now();
            }
            self.answer_bell();
            if let Some((tid, status)) =
                ptrace::peek().or_else(|| stops.read_signal().ok().and_then(|_| ptrace::peek()))
            {
                self.on_stop(tid, Stop::decode(status));
                // There may be more, and one signal stands for them all.
                nix::sys::signal::raise(Signal::SIGCHLD)?;
            }
            self.release();
        }
    }

    fn answer_bell(&mut self) {
        let mut record = Vec::new();
        while let Some(next) = self.channel.bell.peek(&mut record) {
            if let [ids, until] = record[..]
                && self.must_wait(until)
                && ptrace::interrupt(ids as i32).is_ok()
            {
                self.asked.insert(ids as i32, until);
            }
            // Only now does the thread leave its trap.
            self.channel.bell.consume(next);
        }
    }

    fn must_wait(&self, until: u64) -> bool {
        self.channel.ring.consumed() < until
            && self.channel.shared(Shared::Stalled).load(SeqCst) == 0
    }

    fn on_stop(&mut self, tid: i32, stop: Stop) {
        let asked = self.asked.remove(&tid);
        if let Stop::Signal(signal) = stop {
            return self.resume(tid, Resume::Run, signal);
        }
        // Only a fatal signal can have changed its state since we looked.
        let stop = ptrace::wait(tid, false)
            .ok()
            .flatten()
            .map_or(stop, |(_, status)| Stop::decode(status));
        let is_new_process = || process_of(tid) == tid;
        match stop {
            Stop::Ended(_) => drop(self.held.remove(&tid)),
            Stop::Group => self.resume(tid, Resume::Listen, 0),
            Stop::Signal(signal) => self.resume(tid, Resume::Run, signal),
            Stop::Exec => drop(self.held.insert(tid, self.channel.ring.produced())),
            Stop::Interrupted if asked.is_some() || is_new_process() => {
                self.held
                    .insert(tid, asked.unwrap_or(self.channel.ring.produced()));
            }
            _ => self.resume(tid, Resume::Run, 0),
        }
    }

    fn release(&mut self) {
        let consumed = self.channel.ring.consumed();
        let patience = Duration::from_nanos(self.channel.shared(Shared::Patience).load(SeqCst));
        if consumed != self.progress.0 {
            self.progress = (consumed, Instant::now());
        } else if self.progress.1.elapsed() > patience {
            self.channel.shared(Shared::Stalled).store(1, SeqCst);
        }
        let free: Vec<i32> = self
            .held
            .iter()
            .filter(|&(_, &until)| !self.must_wait(until))
            .map(|(&tid, _)| tid)
            .collect();
        for tid in free {
            self.held.remove(&tid);
            self.resume(tid, Resume::Run, 0);
        }
    }

    /// These requests fail only if the thread has been killed.
    fn resume(&self, tid: i32, how: Resume, signal: i32) {
        if how == Resume::Run {
            let _ = ptrace::registers(tid)
                .and_then(|mut registers| hide_interruption(tid, &mut registers));
        }
        let how = if self.channel.is_followed(process_of(tid)) {
            how
        } else {
            Resume::Detach
        };
        let _ = ptrace::resume(tid, how, signal);
    }
}

/// A seized thread's new threads are seized with it, so the list comes to an end.
fn seize_threads(pid: i32) -> io::Result<()> {
    let mut tried = rustc_hash::FxHashSet::default();
    loop {
        let new: Vec<i32> = procfs::threads(pid)
            .into_iter()
            .filter(|&tid| tried.insert(tid))
            .collect();
        if new.is_empty() {
            return Ok(());
        }
        for tid in new {
            let is_moot = || procfs::is_our_tracee(tid) || !procfs::is_alive(tid);
            ptrace::seize(tid, OPTIONS)
                .or_else(|error| if is_moot() { Ok(()) } else { Err(error) })?;
        }
    }
}

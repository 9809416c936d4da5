//! The holder's own process: its loop, and what it does at each kind of stop.
//!
//! It is a fork of a process with threads, so it must not log.

use super::protocol::{HolderRequest, send_number};
use crate::arch::uprobe_state::is_other_trap;
use crate::arch::{TRAP, TRAP_SIGNAL_CODE, trap_before};
use crate::attach::engine::uprobe::channel::{Channel, ControlWord};
use crate::attach::engine::uprobe::programs::Reporter;
use crate::attach::engine::uprobe::record::{RecordKind, ThreadIds};
use crate::attach::sys::ptrace::{self, Resume};
use crate::attach::target::memory::Memory;
use crate::attach::target::restart::{hide_interruption, is_restarted_connect, mend_connect};
use crate::attach::target::seizing::seize_threads;
use crate::attach::target::stops::Stop;
use crate::base::procfs;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustc_hash::FxHashMap;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

/// The reader does not say when it moves on. While a thread is held, we look at its position this
/// often at first, and less often the longer it stands still.
const SHORTEST_POLL: Duration = Duration::from_micros(100);
const LONGEST_POLL: Duration = Duration::from_millis(10);
/// How long an exit is held. It may be that of a process which somebody has killed.
const EXIT_LIMIT: Duration = Duration::from_secs(2);
/// How long a thread is held at a stray trap. Going on without the reader may kill it, so this is
/// as long as a reader ever waits for its output.
const STRAY_TRAP_LIMIT: Duration = Duration::from_secs(60);
/// The most stops that are handled between two looks at the socket and at the held threads.
const STOPS_AT_ONCE: usize = 256;

/// Serves until the reader hangs up.
pub fn serve(channel: &Channel, reporter: &Reporter, socket: &UnixStream) -> io::Result<()> {
    let sigchld = SigSet::from(Signal::SIGCHLD);
    sigchld.thread_block()?;
    let stop_signals = SignalFd::with_flags(&sigchld, SfdFlags::SFD_NONBLOCK)?;
    send_number(socket, nix::unistd::getpid().as_raw())?;
    let mut threads = SeizedThreads {
        channel,
        reporter,
        interrupted: FxHashMap::default(),
        held: FxHashMap::default(),
        reader_position: 0,
        reader_still_since: Instant::now(),
    };
    let mut has_more_stops = false;
    loop {
        let timeout = if has_more_stops {
            Some(Duration::ZERO)
        } else {
            threads.next_poll()
        };
        let requests = channel.hold_requests.map.as_fd();
        let mut fds = [socket.as_fd(), requests, stop_signals.as_fd()]
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        // An interruption only shortens the sleep.
        let _ = ppoll(&mut fds, timeout.map(Into::into), None);
        if fds[0].any().unwrap_or(true) && answer(socket, &mut threads).is_err() {
            // A thread may have stopped at a stray trap that the reader has removed since. It must
            // not get that signal when we go.
            threads.handle_stops();
            return Ok(());
        }
        if threads.held.is_empty() {
            threads.reader_still_since = Instant::now();
        }
        // A stop from now on leaves the descriptor readable.
        let _ = stop_signals.read_signal();
        threads.take_hold_requests();
        has_more_stops = threads.handle_stops();
        threads.resume_held();
    }
}

fn answer(socket: &UnixStream, threads: &mut SeizedThreads) -> io::Result<()> {
    let outcome = match HolderRequest::receive(socket)? {
        HolderRequest::Seize(pid) => {
            let seizure = seize_threads(pid, || {
                threads.handle_stops();
                threads.resume_exiting();
            });
            match seizure.refusal {
                Some((_, error)) => Err(error),
                None => Ok(()),
            }
        }
        HolderRequest::Release(pid) => {
            for tid in procfs::threads(pid) {
                // It fails for a thread that has ended, or that is not ours.
                let _ = ptrace::interrupt(tid);
            }
            Ok(())
        }
    };
    match outcome {
        Ok(()) => send_number(socket, 0),
        Err(error) => send_number(socket, error.raw_os_error().unwrap_or(libc::EIO)),
    }
}

/// A thread that is stopped until the reader has caught up.
#[derive(Clone, Copy)]
struct Hold {
    /// The position in the ring that the reader must reach.
    until: u64,
    since: Instant,
    reason: HoldReason,
}

#[derive(Clone, Copy)]
enum HoldReason {
    /// It would run code that has no uprobes yet, or the ring is too full.
    RunsAhead,
    /// The reader may look at its memory for the last time, and closes its links.
    Exits,
    /// It has run a trap that is no uprobe. That may be a copy of one, which the reader then
    /// removes. Its pc has been put back to this address, so that it is safe to let it run.
    StrayTrap(u64),
}

struct SeizedThreads<'a> {
    channel: &'a Channel,
    reporter: &'a Reporter,
    /// The threads that have asked to be held and have not stopped yet, each with the position that
    /// it waits for.
    interrupted: FxHashMap<i32, u64>,
    held: FxHashMap<i32, Hold>,
    reader_position: u64,
    /// Since when the reader has stood there while some thread was held.
    reader_still_since: Instant,
}

impl SeizedThreads<'_> {
    /// `None` if only a stop or a request can give us something to do.
    fn next_poll(&self) -> Option<Duration> {
        if self.held.is_empty() {
            return None;
        }
        Some((self.reader_still_since.elapsed() / 8).clamp(SHORTEST_POLL, LONGEST_POLL))
    }

    fn take_hold_requests(&mut self) {
        let requests = &self.channel.hold_requests;
        let mut request = Vec::new();
        while let Some(next) = requests.peek(&mut request) {
            if let [ids, until] = request[..] {
                let tid = ThreadIds::from_word(ids).tid;
                if self.is_worth_waiting(until) && ptrace::interrupt(tid).is_ok() {
                    self.interrupted.insert(tid, until);
                }
            }
            // Only now does the thread leave its trap.
            requests.consume(next);
        }
    }

    fn is_worth_waiting(&self, until: u64) -> bool {
        self.channel.ring.consumed() < until
            && !self.channel.is_set(ControlWord::Stalled)
            && !self.channel.is_set(ControlWord::Stopped)
    }

    /// Returns whether there may be more.
    fn handle_stops(&mut self) -> bool {
        for _ in 0..STOPS_AT_ONCE {
            let Some((tid, status)) = ptrace::peek() else {
                return false;
            };
            self.handle_stop(tid, Stop::decode(status));
        }
        true
    }

    /// `peeked` has not been waited for yet.
    fn handle_stop(&mut self, tid: i32, peeked: Stop) {
        self.held.remove(&tid);
        let asked_until = self.interrupted.remove(&tid);
        if let Stop::Signal(signal) = peeked {
            // Waiting for it would cancel the signal if we died before passing it on.
            if signal != libc::SIGTRAP || !self.hold_at_stray_trap(tid) {
                self.resume(tid, signal);
            }
            return;
        }
        // Only a fatal signal can have changed its state since we looked.
        let stop = match ptrace::wait(tid, false) {
            Ok(Some((_, status))) => Stop::decode(status),
            _ => return,
        };
        let is_first_thread = || procfs::process_of(tid) == tid;
        match stop {
            Stop::Ended(_) => {}
            Stop::Group => self.resume_as(tid, Resume::Listen, 0),
            Stop::Signal(signal) => self.resume(tid, signal),
            Stop::Syscall => self.follow_connect(tid),
            Stop::Exec => self.hold(tid, HoldReason::RunsAhead),
            Stop::Exiting if is_first_thread() => self.hold_at_exit(tid),
            Stop::Interrupted => match asked_until {
                Some(until) => self.hold_until(tid, until, HoldReason::RunsAhead),
                // This may be a new child's first stop.
                None if is_first_thread() => self.hold(tid, HoldReason::RunsAhead),
                None => self.resume(tid, 0),
            },
            Stop::Exiting | Stop::Spawned => self.resume(tid, 0),
        }
    }

    fn hold(&mut self, tid: i32, reason: HoldReason) {
        self.hold_until(tid, self.channel.ring.produced(), reason);
    }

    fn hold_until(&mut self, tid: i32, until: u64, reason: HoldReason) {
        let hold = Hold {
            until,
            since: Instant::now(),
            reason,
        };
        self.held.insert(tid, hold);
    }

    /// The first thread ends with its process, unless it has asked to end alone.
    fn hold_at_exit(&mut self, pid: i32) {
        let ends_alone = ptrace::registers(pid)
            .is_ok_and(|registers| registers.syscall_number() == Some(libc::SYS_exit));
        let ids = ThreadIds { pid, tid: pid };
        // Without the record, the hold only waits for those before it.
        let _ = self
            .reporter
            .report(RecordKind::Exiting, ids, u64::from(!ends_alone));
        self.hold(pid, HoldReason::Exits);
    }

    /// For a thread that has stopped for SIGTRAP. Returns whether that came from a trap instruction,
    /// and the thread is now held.
    fn hold_at_stray_trap(&mut self, tid: i32) -> bool {
        let (Ok(signal), Ok(registers)) = (ptrace::signal_info(tid), ptrace::registers(tid)) else {
            return false;
        };
        let pc = registers.pc();
        if signal.code != TRAP_SIGNAL_CODE
            || read_bytes(tid, pc.wrapping_sub(2)).is_some_and(is_other_trap)
        {
            return false;
        }
        let addr = trap_before(pc);
        let pid = procfs::process_of(tid);
        let reported = self
            .reporter
            .report(RecordKind::StrayTrap, ThreadIds { pid, tid }, addr);
        if reported.is_err() || ptrace::set_pc(tid, addr).is_err() {
            return false;
        }
        // From here on our death cancels the signal, and the thread runs the instruction again.
        match ptrace::wait(tid, false) {
            Ok(Some((_, status))) if Stop::decode(status) == Stop::Signal(libc::SIGTRAP) => {
                self.hold(tid, HoldReason::StrayTrap(addr));
            }
            // It has been killed.
            _ => self.resume(tid, 0),
        }
        true
    }

    /// For a seize that waits for an exec. The reader waits for us meanwhile, and so would never let them go.
    fn resume_exiting(&mut self) {
        let is_exiting = |_: &i32, hold: &mut Hold| matches!(hold.reason, HoldReason::Exits);
        let exiting: Vec<_> = self.held.extract_if(is_exiting).collect();
        for (tid, _) in exiting {
            self.resume(tid, 0);
        }
        self.reader_still_since = Instant::now();
    }

    /// Resumes the held threads whose wait is over.
    fn resume_held(&mut self) {
        let position = self.channel.ring.consumed();
        let limit = Duration::from_nanos(self.channel.get(ControlWord::HoldLimit));
        if position != self.reader_position {
            self.reader_position = position;
            self.reader_still_since = Instant::now();
        } else if !self.held.is_empty() && self.reader_still_since.elapsed() > limit {
            self.channel.set(ControlWord::Stalled, 1);
        }
        let mut finished = self.held.clone();
        finished.retain(|_, hold| !self.goes_on(hold));
        for (tid, hold) in finished {
            self.held.remove(&tid);
            match hold.reason {
                HoldReason::StrayTrap(addr) if read_bytes(tid, addr) == Some(TRAP) => {
                    // It is the program's own trap.
                    let _ = ptrace::set_pc(tid, addr + TRAP.len() as u64);
                    self.resume(tid, libc::SIGTRAP);
                }
                _ => self.resume(tid, 0),
            }
        }
    }

    fn goes_on(&self, hold: &Hold) -> bool {
        let waited = hold.since.elapsed();
        match hold.reason {
            HoldReason::RunsAhead => self.is_worth_waiting(hold.until),
            HoldReason::Exits => self.is_worth_waiting(hold.until) && waited < EXIT_LIMIT,
            HoldReason::StrayTrap(_) => {
                self.channel.ring.consumed() < hold.until && waited < STRAY_TRAP_LIMIT
            }
        }
    }

    /// Lets a thread run on, and has it repeat a system call that its stop has interrupted.
    fn resume(&self, tid: i32, signal: i32) {
        let mut how = Resume::Run;
        if let Ok(mut registers) = ptrace::registers(tid) {
            let _ = hide_interruption(tid, &mut registers);
            if is_restarted_connect(&registers) {
                how = Resume::ToSyscall;
            }
        }
        self.resume_as(tid, how, signal);
    }

    /// System calls stop a thread only after an interrupted `connect`. If the next call is that one
    /// again, it is followed to its exit.
    fn follow_connect(&self, tid: i32) {
        let mut how = Resume::Run;
        if let Ok(mut registers) = ptrace::registers(tid)
            && registers.syscall_number() == Some(libc::SYS_connect)
        {
            if registers.may_be_syscall_entry() {
                how = Resume::ToSyscall;
            } else {
                let _ = mend_connect(tid, &mut registers);
            }
        }
        self.resume_as(tid, how, 0);
    }

    /// A thread of a process that is no longer to be held is let go instead.
    fn resume_as(&self, tid: i32, how: Resume, signal: i32) {
        let entry = self.channel.entry(procfs::process_of(tid));
        let how = match entry {
            Some(entry) if entry.held => how,
            _ => Resume::Detach,
        };
        // It fails only if the thread has been killed.
        let _ = ptrace::resume(tid, how, signal);
    }
}

fn read_bytes<const COUNT: usize>(tid: i32, addr: u64) -> Option<[u8; COUNT]> {
    let mut bytes = [0; COUNT];
    Memory::open(tid).ok()?.read(addr, &mut bytes).ok()?;
    Some(bytes)
}

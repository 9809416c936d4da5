//! Yields the processes that may go by one of the names, by the best method that the machine
//! allows.

use super::exec::Exec;
use super::folders::Folders;
use super::listener::{ExecListener, ListenerReport, MAX_REMARKS, Ticket};
use super::locked::Precedence;
use super::names::{Names, running};
use super::notifier::Notifier;
use super::scan::ProcScanner;
use super::trial::{Obstacle, Seizer, can_hold};
use crate::attach::sys::ptrace;
use crate::attach::sys::seize::seize;
use crate::attach::target::stops::{OPTIONS, Stops, is_gone};
use crate::base::procfs;
use crate::probe::Target;
use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// While execs are held, `/proc` is scanned only to mention programs that start in a folder that is
/// not watched. That need not be quick.
const UNWATCHED_SCAN_INTERVAL: Duration = Duration::from_millis(500);
/// How long `/proc` is scanned without a pause once an exec is known to be under way. An exec takes
/// about a millisecond, and a program that is opened but not run should not cost much more.
const BUSY_SCAN_LIMIT: Duration = Duration::from_millis(20);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot watch {0}: it is not a folder; give --watch the folder that holds the program")]
    NotAFolder(PathBuf),
}

/// A process that may go by one of the names.
#[derive(Debug)]
pub struct ExecCandidate {
    /// The thread that is about to exec if it is held; otherwise the process.
    pub tid: i32,
    ticket: Option<Ticket>,
    is_locked: bool,
}

impl ExecCandidate {
    /// Whether it waits before its exec, until `Watcher::release`. If not, it has started, and its
    /// name is confirmed.
    pub fn is_held(&self) -> bool {
        self.ticket.is_some()
    }

    /// Whether it is held in such a way that only `Watcher::seize_locked` can seize it. That
    /// happens only with `Seizer::ThisThread`.
    pub fn is_locked(&self) -> bool {
        self.is_locked
    }
}

/// Dropping it removes all marks, and lets go whatever is held.
pub struct Watcher {
    names: Names,
    folders: Folders,
    method: WaitMethod,
    scanner: ProcScanner,
    /// Processes whose exec the listener saw and could not hold. They are looked for in `/proc`.
    unheld: BTreeSet<i32>,
    all_remarks: BTreeSet<String>,
    new_remarks: Vec<String>,
}

enum WaitMethod {
    Holding {
        listener: ExecListener,
        next_scan: Instant,
    },
    Scanning {
        notifier: Notifier,
        because: Obstacle,
    },
}

impl Watcher {
    pub fn start(target: &Target, seizer: Seizer) -> Result<Watcher, Error> {
        if let Some(file) = target
            .watch
            .iter()
            .find(|path| path.exists() && !path.is_dir())
        {
            return Err(Error::NotAFolder(file.clone()));
        }
        let names = Names::new(&target.names).also_in(&target.watch);
        let folders = Folders::new(&names, target.everywhere);
        let scanner = ProcScanner::new();
        let holding = can_hold(seizer);
        tracing::debug!(?holding, "tried to hold an exec");
        let method =
            match holding.and_then(|holding| ExecListener::start(&names, &folders, holding)) {
                Ok(listener) => WaitMethod::Holding {
                    listener,
                    next_scan: Instant::now() + UNWATCHED_SCAN_INTERVAL,
                },
                Err(because) => WaitMethod::Scanning {
                    notifier: Notifier::for_opens(&folders),
                    because,
                },
            };
        let mut watcher = Watcher {
            names,
            folders,
            method,
            scanner,
            unheld: BTreeSet::new(),
            all_remarks: BTreeSet::new(),
            new_remarks: Vec::new(),
        };
        if !target.running
            && let Some(pid) = running(&watcher.names).first()
        {
            watcher.remark(format!(
                "process {pid} runs under that name now; --pid {pid} would attach to it"
            ));
        }
        Ok(watcher)
    }

    /// Readable when `candidates` may have something. It can change at each call of `candidates`.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        match &self.method {
            WaitMethod::Holding { listener, .. } => Some(listener.as_fd()),
            WaitMethod::Scanning { notifier, .. } => notifier.fd(),
        }
    }

    /// The longest that the caller should sleep before it asks for candidates again.
    pub fn interval(&self) -> Duration {
        match self.method {
            WaitMethod::Holding { .. } if self.unheld.is_empty() => UNWATCHED_SCAN_INTERVAL,
            _ => self.scanner.interval(),
        }
    }

    /// Never blocks for long, and is cheap when there is nothing new. Each held candidate must be
    /// given to `release` or `seize_locked`.
    pub fn candidates(&mut self) -> Vec<ExecCandidate> {
        let mut found = Vec::new();
        let mut exec_under_way = false;
        let mut scan_is_due = false;
        match &mut self.method {
            WaitMethod::Scanning { notifier, .. } => {
                exec_under_way = notifier.read(&self.folders).opened;
                scan_is_due = self.scanner.is_due();
            }
            WaitMethod::Holding {
                listener,
                next_scan,
            } => {
                if Instant::now() >= *next_scan {
                    *next_scan = Instant::now() + UNWATCHED_SCAN_INTERVAL;
                    scan_is_due = true;
                }
                let reports = listener.reports();
                let unheld_before = self.unheld.len();
                for report in reports {
                    found.extend(self.on_report(report));
                }
                exec_under_way |= self.unheld.len() > unheld_before;
                scan_is_due |= !self.unheld.is_empty() && self.scanner.is_due();
            }
        }
        if exec_under_way || scan_is_due {
            let start = Instant::now();
            self.scan(&mut found);
            while exec_under_way && found.is_empty() && start.elapsed() < BUSY_SCAN_LIMIT {
                std::thread::yield_now();
                self.scan(&mut found);
            }
        }
        found
    }

    /// Lets the exec go on. Returns whether it was held until now. If not, the deadline came first,
    /// and the exec may have happened before the caller seized the thread.
    pub fn release(&mut self, candidate: ExecCandidate) -> bool {
        let (WaitMethod::Holding { listener, .. }, Some(ticket)) = (&self.method, candidate.ticket)
        else {
            return false;
        };
        let in_time = ticket.is_valid();
        listener.release(ticket);
        in_time
    }

    /// Lets a locked exec go on, and seizes and interrupts its thread before that returns to user
    /// space. Gives the id that the thread has by then.
    ///
    /// Its next stop is as a rule the exec's. It is the interruption instead if the exec has
    /// failed, or if the kernel had passed the point where it reports an exec.
    pub fn seize_locked(&mut self, candidate: ExecCandidate, stops: &mut Stops) -> io::Result<i32> {
        let tid = candidate.tid;
        let pid = procfs::process_of(tid);
        let precedence = Precedence::over(tid);
        let pinning = precedence
            .as_ref()
            .map(|precedence| &precedence.pinning)
            .map_err(|&errno| errno);
        // The listener hears of the pinning first, so that it can undo it whenever we die.
        if let (WaitMethod::Holding { listener, .. }, Some(ticket)) =
            (&self.method, candidate.ticket)
        {
            listener.allow_when_asleep(ticket, pinning.ok().cloned());
        }
        let pinned = pinning.and_then(|pinning| pinning.apply());
        let seized = seize_and_interrupt(tid, pid, stops);
        drop(precedence);

        let in_time = self.release(candidate);
        tracing::debug!(tid, ?pinned, ?seized, in_time, "seized a locked exec");
        if seized.is_ok() && (pinned.is_err() || !in_time) {
            self.new_remarks.push(format!(
                "process {pid} could not be held, and its start may have been missed"
            ));
        }
        seized
    }

    /// What follows `ready: ` in the line that says so.
    pub fn describe(&self) -> String {
        let names = &self.names;
        match &self.method {
            WaitMethod::Holding { .. } => format!("waiting for {names} {}", self.folders),
            WaitMethod::Scanning { because, .. } => {
                format!(
                    "waiting for {names} by scanning /proc, which may miss the start ({because})"
                )
            }
        }
    }

    /// Lines for the user, each given once: what nearly matched, and what may have been missed.
    pub fn near_misses(&mut self) -> Vec<String> {
        std::mem::take(&mut self.new_remarks)
    }

    fn on_report(&mut self, report: ListenerReport) -> Option<ExecCandidate> {
        match report {
            ListenerReport::Held {
                tid,
                ticket,
                is_locked,
            } => {
                return self.on_held(ExecCandidate {
                    tid,
                    ticket: Some(ticket),
                    is_locked,
                });
            }
            ListenerReport::Passed { tid } => self.look_for(tid),
            ListenerReport::Remark(text) => self.remark(text),
            ListenerReport::Armed => {}
            ListenerReport::Failed(reason) => {
                let notifier = Notifier::for_opens(&self.folders);
                self.method = WaitMethod::Scanning {
                    notifier,
                    because: Obstacle::Failed(reason),
                };
                self.new_remarks.push(format!("now {}", self.describe()));
            }
        }
        None
    }

    fn on_held(&mut self, candidate: ExecCandidate) -> Option<ExecCandidate> {
        let tid = candidate.tid;
        if procfs::is_our_tracee(tid) {
            // The supervisor will hear of this exec by itself.
            self.release(candidate);
            return None;
        }
        let pid = procfs::process_of(tid);
        if !candidate.ticket.is_some_and(Ticket::is_valid) {
            self.release(candidate);
            self.look_for(tid);
            return None;
        }
        tracing::debug!(tid, candidate.is_locked, "an exec is held");
        self.scanner.mark_handled(pid);
        Some(candidate)
    }

    /// Has the scans look for a process whose exec was not held.
    fn look_for(&mut self, tid: i32) {
        if procfs::is_our_tracee(tid) {
            return;
        }
        let pid = procfs::process_of(tid);
        if self.scanner.is_handled(pid) {
            return;
        }
        tracing::debug!(pid, "an exec was let through");
        self.scanner.look_again(pid);
        self.unheld.insert(pid);
    }

    fn scan(&mut self, found: &mut Vec<ExecCandidate>) {
        for pid in self.scanner.scan() {
            let Some(exec) = Exec::of_process(pid, None) else {
                continue;
            };
            if self.names.matches(&exec).is_empty() {
                if let Some(text) = self.names.near_miss(&exec) {
                    self.remark(text);
                }
                continue;
            }
            let was_unheld = self.unheld.remove(&pid);
            if !self.scanner.mark_handled(pid) || procfs::is_our_tracee(pid) {
                continue;
            }
            if was_unheld || matches!(self.method, WaitMethod::Scanning { .. }) {
                found.push(ExecCandidate {
                    tid: pid,
                    ticket: None,
                    is_locked: false,
                });
            } else if let Some(folder) = exec.started().path.parent()
                && !self.folders.covers(folder)
            {
                self.remark(format!(
                    "a process of that name started in {folder:?}; --watch it, or use --everywhere"
                ));
            }
        }
        let ended: Vec<i32> = self
            .unheld
            .extract_if(.., |&pid| !self.scanner.has_seen(pid))
            .collect();
        for pid in ended {
            self.remark(format!(
                "process {pid} could not be held, and ended before it could be traced"
            ));
        }
    }

    fn remark(&mut self, text: String) {
        if self.all_remarks.len() < MAX_REMARKS && self.all_remarks.insert(text.clone()) {
            self.new_remarks.push(text);
        }
    }
}

/// A thread other than the first takes over its process's id during the exec.
fn seize_and_interrupt(tid: i32, pid: i32, stops: &mut Stops) -> io::Result<i32> {
    match seize(tid, OPTIONS, || stops.let_threads_end()) {
        Err(error) if is_gone(&error) && tid != pid => {
            seize(pid, OPTIONS, || stops.let_threads_end())?;
        }
        result => result?,
    }
    if ptrace::interrupt(tid).is_ok() {
        return Ok(tid);
    }
    ptrace::interrupt(pid)?;
    Ok(pid)
}

//! Waiting for a process by name, whoever starts it.
//!
//! With privileges, fanotify makes each exec in the watched folders wait for an answer. That lets the supervisor seize
//! a process before its first instruction, and it is also a way to freeze a machine. So the answers come from the
//! `doorman`, a process that does nothing else, and that never waits for the supervisor beyond a deadline.
//!
//! Without privileges, or on a kernel where seizing would block, `/proc` is scanned, at once when inotify says that
//! the program was opened. That is a race, and `Watcher::describe` says so.

mod doorman;
mod exec;
mod folders;
mod holding;
mod names;
mod scan;

pub use holding::can_hold;
pub use names::{Names, running};

use crate::base::procfs;
use crate::probe::Target;
use doorman::{Doorman, Report};
use folders::{Folders, Lookout};
use holding::Obstacle;
use scan::Scanner;
use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// How often `/proc` is scanned, while the doorman works, for programs that start where it isn't looking.
const STRAY_INTERVAL: Duration = Duration::from_millis(500);
/// How long `/proc` is scanned without a pause once an exec is known to be under way.
const SPRINT: Duration = Duration::from_millis(20);
/// Near misses beyond this many would only bury the first ones.
const MAX_REMARKS: usize = 10;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot watch {0}: it is not a folder; give --watch the folder that holds the program")]
    NotAFolder(PathBuf),
    #[error("cannot wait for a process: {0}; `stepdiff doctor` tells what this machine allows")]
    System(#[from] io::Error),
}

/// A process that may go by one of the names.
#[derive(Debug)]
pub struct Candidate {
    /// The thread that is about to exec if it is held; otherwise the process.
    pub tid: i32,
    ticket: Option<doorman::Ticket>,
}

impl Candidate {
    /// Whether it waits before its exec, until `Watcher::release`. If not, it has started, and its name is confirmed.
    pub fn is_held(&self) -> bool {
        self.ticket.is_some()
    }
}

/// Dropping it removes all marks, and lets go whatever is held.
pub struct Watcher {
    names: Names,
    folders: Folders,
    way: Way,
    scanner: Scanner,
    /// Processes whose exec the doorman saw and could not hold.
    unheld: BTreeSet<i32>,
    said: BTreeSet<String>,
    unsaid: Vec<String>,
}

enum Way {
    Holding {
        doorman: Doorman,
        next_scan: Instant,
    },
    Scanning {
        lookout: Lookout,
        because: Obstacle,
    },
}

impl Watcher {
    pub fn start(target: &Target) -> Result<Watcher, Error> {
        if let Some(file) = target
            .watch
            .iter()
            .find(|path| path.exists() && !path.is_dir())
        {
            return Err(Error::NotAFolder(file.clone()));
        }
        let names = Names::new(&target.names).also_in(&target.watch);
        let folders = Folders::new(&names, target.everywhere);
        let scanner = Scanner::new();
        let way = match can_hold().and_then(|()| Doorman::start(&names, &folders)) {
            Ok(doorman) => Way::Holding {
                doorman,
                next_scan: Instant::now() + STRAY_INTERVAL,
            },
            Err(because) => Way::Scanning {
                lookout: Lookout::for_opens(&folders)?,
                because,
            },
        };
        let (unheld, said, unsaid) = Default::default();
        let mut watcher = Watcher {
            names,
            folders,
            way,
            scanner,
            unheld,
            said,
            unsaid,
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

    /// Readable when `candidates` may have something. It can change from one call of `candidates` to the next.
    pub fn fd(&self) -> BorrowedFd<'_> {
        match &self.way {
            Way::Holding { doorman, .. } => doorman.as_fd(),
            Way::Scanning { lookout, .. } => lookout.as_fd(),
        }
    }

    /// The longest that the caller should sleep before it asks for candidates again.
    pub fn interval(&self) -> Duration {
        match self.way {
            Way::Holding { .. } if self.unheld.is_empty() => STRAY_INTERVAL,
            _ => self.scanner.interval(),
        }
    }

    /// Never blocks for long, and is cheap when there is nothing new. Each held candidate must be released.
    pub fn candidates(&mut self) -> Vec<Candidate> {
        let mut found = Vec::new();
        let mut under_way = false;
        let due = match &mut self.way {
            Way::Scanning { lookout, .. } => {
                under_way = lookout.stirred(&self.folders);
                self.scanner.is_due()
            }
            Way::Holding { doorman, next_scan } => {
                let due = Instant::now() >= *next_scan;
                if due {
                    *next_scan = Instant::now() + STRAY_INTERVAL;
                }
                for report in doorman.reports() {
                    under_way |= self.hear(report, &mut found);
                }
                due || (!self.unheld.is_empty() && self.scanner.is_due())
            }
        };
        if under_way || due {
            let end = Instant::now() + SPRINT;
            self.scan(&mut found);
            while under_way && found.is_empty() && Instant::now() < end {
                std::thread::yield_now();
                self.scan(&mut found);
            }
        }
        found
    }

    /// Lets the exec go on. Returns whether it was held until now: if not, the deadline came first, and the exec may
    /// have happened before the caller seized the thread.
    pub fn release(&mut self, candidate: Candidate) -> bool {
        match (&self.way, candidate.ticket) {
            (Way::Holding { doorman, .. }, Some(ticket)) => doorman.release(ticket),
            _ => false,
        }
    }

    /// What follows `ready: ` in the line that says so.
    pub fn describe(&self) -> String {
        let names = &self.names;
        match &self.way {
            Way::Holding { .. } => format!("waiting for {names} {}", self.folders),
            Way::Scanning { because, .. } => {
                format!(
                    "waiting for {names} by scanning /proc, which may miss the start ({because})"
                )
            }
        }
    }

    /// Lines for the user, each given once: what nearly matched, and why it didn't.
    pub fn near_misses(&mut self) -> Vec<String> {
        std::mem::take(&mut self.unsaid)
    }

    /// Returns whether an exec is under way that could not be held.
    fn hear(&mut self, report: Report, found: &mut Vec<Candidate>) -> bool {
        match report {
            Report::Held { tid, ticket } => {
                let candidate = Candidate {
                    tid,
                    ticket: Some(ticket),
                };
                if procfs::is_our_tracee(tid) {
                    // The supervisor will hear of this exec by itself.
                    self.release(candidate);
                } else if ticket.is_valid() {
                    self.scanner.pass_over(procfs::process_of(tid));
                    found.push(candidate);
                } else {
                    self.release(candidate);
                    return self.hear(Report::Passed { tid }, found);
                }
            }
            Report::Passed { tid } => {
                let pid = procfs::process_of(tid);
                self.scanner.look_again(pid);
                self.unheld.insert(pid);
                return true;
            }
            Report::Remark(text) => self.remark(text),
            Report::Armed => {}
            Report::Failed(reason) => {
                if let Ok(lookout) = Lookout::for_opens(&self.folders) {
                    self.way = Way::Scanning {
                        lookout,
                        because: Obstacle::Failed(reason),
                    };
                    self.remark(format!("now {}", self.describe()));
                }
            }
        }
        false
    }

    fn scan(&mut self, found: &mut Vec<Candidate>) {
        for pid in self.scanner.fresh_execs() {
            let Some(exec) = exec::Exec::of_process(pid, None) else {
                continue;
            };
            if self.names.matches(&exec).is_empty() {
                self.names
                    .near_miss(&exec)
                    .into_iter()
                    .for_each(|text| self.remark(text));
                continue;
            }
            let expected = self.unheld.remove(&pid) || matches!(self.way, Way::Scanning { .. });
            if !self.scanner.pass_over(pid) || procfs::is_our_tracee(pid) {
                continue;
            }
            if expected {
                found.push(Candidate {
                    tid: pid,
                    ticket: None,
                });
            } else if let Some(folder) = exec.folder().filter(|folder| !self.folders.covers(folder))
            {
                self.remark(format!(
                    "a process of that name started in {folder:?}; --watch it, or use --everywhere"
                ));
            }
        }
        self.unheld.retain(|&pid| self.scanner.knows(pid));
    }

    fn remark(&mut self, text: String) {
        if self.said.len() < MAX_REMARKS && self.said.insert(text.clone()) {
            self.unsaid.push(text);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_is_offered_once_and_runs_when_released() {
        let folder = tempfile::tempdir().unwrap();
        let program = folder.path().join("a-name-of-more-than-15-bytes");
        assert!(
            std::process::Command::new("cp")
                .arg("/bin/sleep")
                .arg(&program)
                .status()
                .unwrap()
                .success()
        );
        let target = Target {
            names: vec![program.clone().into()],
            ..Target::default()
        };
        let mut watcher = Watcher::start(&target).unwrap();
        let starter = std::thread::spawn(move || {
            std::process::Command::new(program)
                .arg("600")
                .spawn()
                .unwrap()
        });
        let candidate = loop {
            match watcher.candidates().pop() {
                Some(candidate) => break candidate,
                None => std::thread::sleep(Duration::from_millis(1)),
            }
        };
        let tid = candidate.tid;
        assert_eq!(
            candidate.is_held(),
            can_hold().is_ok(),
            "{}",
            watcher.describe()
        );
        watcher.release(candidate);
        let mut child = starter.join().unwrap();
        assert_eq!(child.id(), tid as u32);
        while running(&watcher.names).is_empty() {
            std::thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(
            watcher.names.matching(tid, None),
            [names::Match {
                index: 0,
                script: false
            }]
        );
        assert!(watcher.candidates().is_empty());
        child.kill().unwrap();
        child.wait().unwrap();
    }
}

//! Finds, by reading `/proc`, the processes that have run an exec since the last look.

use crate::base::procfs;
use ::procfs::process::StatFlags;
use rustc_hash::{FxHashMap, FxHashSet};
use std::time::{Duration, Instant};

/// Scanning more often would catch little more, since the supervisor sleeps in milliseconds.
const MIN_INTERVAL: Duration = Duration::from_millis(2);
/// The pause between scans, in lengths of a scan. It keeps a long wait to 5% of one processor.
const PAUSE_PER_SCAN: u32 = 20;

pub struct ProcScanner {
    programs: FxHashMap<i32, LoadedProgram>,
    /// Processes that have been offered already, or that are caught in another way.
    handled: FxHashSet<i32>,
    last_scan: Instant,
    interval: Duration,
}

/// What an exec changes, out of what `/proc/PID/stat` shows.
#[derive(PartialEq)]
struct LoadedProgram {
    name: String,
    /// The process has run no exec since it was forked.
    is_inherited: bool,
    code: u64,
    stack: u64,
    /// It is set last in an exec, so a process that was seen half-way is seen again.
    environment_end: Option<u64>,
}

impl LoadedProgram {
    fn of(pid: i32) -> Option<LoadedProgram> {
        let stat = procfs::stat(pid)?;
        Some(LoadedProgram {
            name: stat.comm,
            is_inherited: stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0,
            code: stat.startcode,
            stack: stat.startstack,
            environment_end: stat.env_end,
        })
    }
}

impl ProcScanner {
    /// What runs now will not be reported.
    pub fn new() -> ProcScanner {
        let mut scanner = ProcScanner {
            programs: FxHashMap::default(),
            handled: FxHashSet::default(),
            last_scan: Instant::now(),
            interval: MIN_INTERVAL,
        };
        scanner.scan();
        scanner
    }

    /// The pause that is due between two scans.
    pub fn interval(&self) -> Duration {
        self.interval
    }

    pub fn is_due(&self) -> bool {
        self.last_scan.elapsed() >= self.interval
    }

    /// The processes that have run an exec since the last scan.
    pub fn scan(&mut self) -> Vec<i32> {
        let start = cpu_time();
        let before = std::mem::take(&mut self.programs);
        let mut started = Vec::new();
        for pid in procfs::processes() {
            let Some(program) = LoadedProgram::of(pid) else {
                continue;
            };
            if !program.is_inherited && before.get(&pid) != Some(&program) {
                started.push(pid);
            }
            self.programs.insert(pid, program);
        }
        self.handled.retain(|pid| self.programs.contains_key(pid));
        self.last_scan = Instant::now();
        self.interval = MIN_INTERVAL.max(cpu_time().saturating_sub(start) * PAUSE_PER_SCAN);
        started
    }

    /// Notes that a process has been dealt with. Returns false if that was known.
    pub fn mark_handled(&mut self, pid: i32) -> bool {
        self.handled.insert(pid)
    }

    pub fn is_handled(&self, pid: i32) -> bool {
        self.handled.contains(&pid)
    }

    /// Makes the next scan report the process, whether it has changed or not.
    pub fn look_again(&mut self, pid: i32) {
        self.programs.remove(&pid);
    }

    /// Whether the process existed at the last scan.
    pub fn has_seen(&self, pid: i32) -> bool {
        self.programs.contains_key(&pid)
    }
}

fn cpu_time() -> Duration {
    nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID
        .now()
        .map_or(Duration::ZERO, Duration::from)
}

/// Whether the process still runs the program of the one that forked it.
pub fn is_fork(pid: i32) -> bool {
    LoadedProgram::of(pid).is_some_and(|program| program.is_inherited)
}

//! Finds, by reading `/proc`, the processes that have run an exec since the last look.

use crate::base::procfs;
use crate::base::procfs::Stat;
use rustc_hash::{FxHashMap, FxHashSet};
use std::time::{Duration, Instant};

/// `PF_FORKNOEXEC`: the process has run no exec since it was forked.
const FORKED: u64 = 0x40;
const MIN_INTERVAL: Duration = Duration::from_millis(2);
/// The pause between scans, in lengths of a scan, which keeps a wait of hours to a few percent of one core.
const REST: u32 = 20;

pub struct Scanner {
    images: FxHashMap<i32, Image>,
    passed_over: FxHashSet<i32>,
    last: Instant,
    interval: Duration,
}

/// What an exec changes, out of what `/proc/PID/stat` shows.
#[derive(PartialEq)]
struct Image {
    name: Vec<u8>,
    forked: bool,
    code: u64,
    stack: u64,
    /// Set last in an exec, so a process that was seen half-way is seen again.
    environment: u64,
}

impl Scanner {
    pub fn new() -> Scanner {
        let (images, passed_over) = Default::default();
        let mut scanner = Scanner {
            images,
            passed_over,
            last: Instant::now(),
            interval: MIN_INTERVAL,
        };
        scanner.fresh_execs();
        scanner
    }

    pub fn interval(&self) -> Duration {
        self.interval
    }

    pub fn is_due(&self) -> bool {
        self.last.elapsed() >= self.interval
    }

    pub fn fresh_execs(&mut self) -> Vec<i32> {
        let start = cpu_time();
        let images: FxHashMap<i32, Image> = procfs::processes()
            .into_iter()
            .filter_map(|pid| Some((pid, image(pid)?)))
            .collect();
        let fresh = images
            .iter()
            .filter(|&(pid, now)| !now.forked && self.images.get(pid) != Some(now));
        let fresh = fresh.map(|(&pid, _)| pid).collect();
        self.images = images;
        self.passed_over.retain(|pid| self.images.contains_key(pid));
        self.last = Instant::now();
        self.interval = MIN_INTERVAL.max(cpu_time().saturating_sub(start) * REST);
        fresh
    }

    /// Notes that a process has been dealt with. Returns false if that was known.
    pub fn pass_over(&mut self, pid: i32) -> bool {
        self.passed_over.insert(pid)
    }

    /// Makes the next scan report the process whether it has changed or not.
    pub fn look_again(&mut self, pid: i32) {
        self.images.remove(&pid);
    }

    pub fn knows(&self, pid: i32) -> bool {
        self.images.contains_key(&pid)
    }
}

fn cpu_time() -> Duration {
    nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID
        .now()
        .map_or(Duration::ZERO, Duration::from)
}

pub fn is_fork(pid: i32) -> bool {
    image(pid).is_some_and(|image| image.forked)
}

fn image(pid: i32) -> Option<Image> {
    let stat = Stat::of(pid)?;
    let field = |number| stat.field(number)?.parse::<u64>().ok();
    let (forked, code, stack, environment) =
        (field(9)? & FORKED != 0, field(26)?, field(28)?, field(51)?);
    Some(Image {
        name: stat.head,
        forked,
        code,
        stack,
        environment,
    })
}

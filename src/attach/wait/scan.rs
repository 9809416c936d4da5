//! Finds, by reading `/proc`, the processes that have run an exec since the last look.

use rustc_hash::{FxHashMap, FxHashSet};
use std::fs;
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
        let mut scanner = Scanner { images, passed_over, last: Instant::now(), interval: MIN_INTERVAL };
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
        let images: FxHashMap<i32, Image> =
            processes().into_iter().filter_map(|pid| Some((pid, image(pid)?))).collect();
        let fresh = images.iter().filter(|&(pid, now)| !now.forked && self.images.get(pid) != Some(now));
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
    nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from)
}

pub fn processes() -> Vec<i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

pub fn is_fork(pid: i32) -> bool {
    image(pid).is_some_and(|image| image.forked)
}

/// The name in a task's `stat` file, and the fields after it, of which the first is its state.
pub fn stat(tid: i32) -> Option<(Vec<u8>, String)> {
    let mut text = fs::read(format!("/proc/{tid}/stat")).ok()?;
    let fields = text.split_off(memchr::memrchr(b')', &text)? + 1);
    Some((text, String::from_utf8(fields).ok()?.trim().to_owned()))
}

fn image(pid: i32) -> Option<Image> {
    let (name, fields) = stat(pid)?;
    let fields: Vec<&str> = fields.split(' ').collect();
    // Numbered as in proc(5), where the state is the third.
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    Some(Image { name, forked: field(9)? & FORKED != 0, code: field(26)?, stack: field(28)?, environment: field(51)? })
}

/// The process of a thread, and whether we trace that thread.
pub fn process_and_tracing(tid: i32) -> (i32, bool) {
    let status = fs::read(format!("/proc/{tid}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<i32>().ok());
    (field("Tgid:").unwrap_or(tid), field("TracerPid:") == Some(nix::unistd::getpid().as_raw()))
}

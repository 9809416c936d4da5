//! Running processes. Every wait here has a time limit, so a test fails and never hangs.

use super::fixtures::cache_folder;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

/// Only there to end a test that hangs; no test depends on being quick.
const TIME_LIMIT: Duration = Duration::from_secs(180);

/// A killed process lingers only while a stopped tracer holds it, and then waiting is of no use.
const TIME_TO_DIE: Duration = Duration::from_secs(5);

/// A process name that nothing else on the machine has.
pub fn unique_name(stem: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    format!("{stem}{}x{number}", std::process::id())
}

/// Tries the condition until it holds. `what` completes "gave up waiting until".
#[track_caller]
pub fn wait_until(what: &str, holds: impl FnMut() -> bool) {
    assert!(
        holds_within(TIME_LIMIT, holds),
        "gave up waiting until {what}"
    );
}

fn holds_within(limit: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !holds() {
        if start.elapsed() > limit {
            return false;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    true
}

/// Runs a command to its end. Use it in place of `Command::output` and `Command::status`, which
/// can wait for ever.
#[track_caller]
pub fn run(command: &mut Command) -> Ran {
    Running::start(command).finish()
}

/// What a process that has ended left behind.
#[derive(Debug)]
pub struct Ran {
    /// 128 plus the signal, if it was killed.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn success(self) -> Ran {
        self.exits(0)
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Ran {
        assert_eq!(
            self.status, status,
            "stdout:\n{}\nstderr:\n{}",
            self.stdout, self.stderr
        );
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Ran {
        assert!(
            self.stderr.contains(text),
            "no {text:?} in stderr:\n{}",
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

/// A process of ours, which is killed if the test ends first.
pub struct Running {
    pub child: Child,
    stdout: tempfile::NamedTempFile,
    stderr: ChildStderr,
    /// What has been read from `stderr` so far.
    said: Vec<u8>,
}

impl Running {
    #[track_caller]
    pub fn start(command: &mut Command) -> Running {
        // No test may fill the cache in the real home, and all gain by sharing one.
        if !command.get_envs().any(|(name, _)| name == "XDG_CACHE_HOME") {
            command.env("XDG_CACHE_HOME", cache_folder("cache"));
        }
        let stdout = tempfile::NamedTempFile::new().unwrap();
        command
            .stdout(stdout.reopen().unwrap())
            .stderr(Stdio::piped());
        let mut child = match command.spawn() {
            Ok(child) => child,
            Err(error) => panic!("{command:?}: {error}"),
        };
        let stderr = child.stderr.take().unwrap();
        Running {
            child,
            stdout,
            stderr,
            said: Vec::new(),
        }
    }

    /// Reads stderr up to a line that contains the word `ready`.
    #[track_caller]
    pub fn until_ready(self) -> Running {
        self.until_stderr("ready", |said| {
            let mut words = said.split(|c: char| !c.is_alphabetic());
            words.any(|word| word == "ready")
        })
    }

    /// Reads stderr until `is_enough` accepts all that it has said.
    #[track_caller]
    pub fn until_stderr(mut self, what: &str, is_enough: impl Fn(&str) -> bool) -> Running {
        let deadline = Instant::now() + TIME_LIMIT;
        while !is_enough(&self.stderr_so_far()) {
            let is_open = self.read_stderr(deadline);
            assert!(
                is_open,
                "it ended before it said {what}:\n{}",
                self.stderr_so_far()
            );
        }
        self
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid()), signal).unwrap();
    }

    pub fn stdout_so_far(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.stdout.path()).unwrap()).into_owned()
    }

    fn stderr_so_far(&self) -> String {
        String::from_utf8_lossy(&self.said).into_owned()
    }

    /// Waits for the process alone, and returns its status: 128 plus the signal, if it was killed.
    #[track_caller]
    pub fn exit_status(&mut self) -> i32 {
        drop(self.child.stdin.take());
        wait_until("it has exited", || self.child.try_wait().unwrap().is_some());
        let status = self.child.wait().unwrap();
        match status.signal() {
            Some(signal) => 128 + signal,
            None => status.code().unwrap(),
        }
    }

    /// Closes its standard input, and waits for the process and for all who share its stderr.
    #[track_caller]
    pub fn finish(mut self) -> Ran {
        drop(self.child.stdin.take());
        let deadline = Instant::now() + TIME_LIMIT;
        while self.read_stderr(deadline) {}
        Ran {
            status: self.exit_status(),
            stdout: self.stdout_so_far(),
            stderr: self.stderr_so_far(),
        }
    }

    /// Reads what comes next on stderr. Returns false at its end.
    #[track_caller]
    fn read_stderr(&mut self, deadline: Instant) -> bool {
        let left = deadline.saturating_duration_since(Instant::now());
        let mut pipe = [PollFd::new(self.stderr.as_fd(), PollFlags::POLLIN)];
        let ready = match poll(&mut pipe, PollTimeout::try_from(left).unwrap()) {
            Err(Errno::EINTR) => return true,
            result => result.unwrap(),
        };
        assert!(
            ready > 0 && !left.is_zero(),
            "it hangs; stdout:\n{}\nstderr:\n{}",
            self.stdout_so_far(),
            self.stderr_so_far()
        );
        let mut buffer = [0; 1 << 16];
        let length = self.stderr.read(&mut buffer).unwrap();
        self.said.extend(&buffer[..length]);
        length > 0
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        holds_within(TIME_TO_DIE, || !matches!(self.child.try_wait(), Ok(None)));
    }
}

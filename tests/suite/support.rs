//! Scratch folders, fixtures built from source, and the binary under test.

use serde_json::Value;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

pub const STEPDIFF: &str = env!("CARGO_BIN_EXE_stepdiff");

/// Only there to end a test that hangs; no test depends on being quick.
const PATIENCE: Duration = Duration::from_secs(180);

/// Returns from the test, saying why, unless the condition holds. Under `CI` a skip is a failure.
#[macro_export]
macro_rules! require {
    ($condition:expr, $reason:expr) => {
        if !$condition {
            return $crate::support::skip($reason);
        }
    };
}

pub fn skip(reason: &str) {
    use std::io::Write;
    assert!(
        std::env::var_os("CI").is_none(),
        "a test may not be skipped in CI: {reason}"
    );
    // Written past the harness's capture, which would hide it.
    let line = format!(
        "skipped {}: {reason}\n",
        std::thread::current().name().unwrap_or("")
    );
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

pub fn installed(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|dir| dir.join(program).is_file())
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/fixtures")
        .join(name)
}

/// The number of the fixture's line that ends with `/* @marker */` or `// @marker`.
pub fn marked_line(name: &str, marker: &str) -> u64 {
    let source = std::fs::read_to_string(fixture(name)).unwrap();
    let endings = [format!("/* @{marker} */"), format!("// @{marker}")];
    let index = source
        .lines()
        .position(|line| endings.iter().any(|ending| line.ends_with(ending)));
    index.unwrap_or_else(|| panic!("{name} has no line marked @{marker}")) as u64 + 1
}

/// A process name that nothing else on the machine has.
pub fn unique_name(stem: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!(
        "{stem}{}x{}",
        std::process::id(),
        NEXT.fetch_add(1, Ordering::Relaxed)
    )
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// A folder that is removed at the end of the test. Commands run in it.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Scratch {
        Scratch(
            tempfile::Builder::new()
                .prefix("stepdiff-test")
                .tempdir()
                .unwrap(),
        )
    }

    pub fn dir(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, contents).unwrap();
        path
    }

    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command
            .args(args)
            .current_dir(self.dir())
            .stdin(Stdio::null())
            .env_remove("DEBUGINFOD_URLS")
            .env_remove("LD_LIBRARY_PATH");
        command
    }

    /// Builds a fixture with debug info as `output`. `compiler` is a program and its flags: `"clang -O2"`.
    pub fn build(&self, compiler: &str, source: &str, output: &str) -> PathBuf {
        let words: Vec<&str> = compiler.split_whitespace().collect();
        let mut command = self.command(words[0], &["-g", "-o", output]);
        run(command.arg(fixture(source)).args(&words[1..])).success();
        self.path(output)
    }

    /// Runs a shell line, which must succeed.
    pub fn shell(&self, line: &str) -> Ran {
        run(&mut self.command("bash", &["-ec", line])).success()
    }

    pub fn stepdiff(&self, args: &[&str]) -> Ran {
        run(&mut self.command(STEPDIFF, args))
    }

    /// stepdiff as `nobody`, from a copy that it can reach. The folder becomes that user's.
    pub fn unprivileged(&self) -> Command {
        let copy = self.path("stepdiff");
        if !copy.exists() {
            // By another process, or a fork of ours could hold it open for writing when we run it.
            run(self.command("cp", &[STEPDIFF]).arg(&copy)).success();
            std::os::unix::fs::chown(self.dir(), Some(65534), Some(65534)).unwrap();
        }
        let mut command = self.command(
            "setpriv",
            &["--reuid=65534", "--regid=65534", "--clear-groups"],
        );
        command.arg(copy);
        command
    }

    /// Starts stepdiff, and waits for its `ready` line.
    pub fn stepdiff_ready(&self, args: &[&str]) -> Running {
        Running::start(&mut self.command(STEPDIFF, args)).until_ready()
    }

    /// The events of a trace, from `show --json`.
    pub fn events(&self, trace: &str) -> Vec<Value> {
        let shown = self.stepdiff(&["show", "--json", trace]).success();
        shown
            .stdout
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    pub fn summary(&self, trace: &str) -> Value {
        self.stepdiff(&["show", "--summary", "--json", trace])
            .success()
            .json()
    }
}

pub fn run(command: &mut Command) -> Ran {
    Running::start(command).finish()
}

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
    stderr: Option<BufReader<ChildStderr>>,
    said: String,
}

impl Running {
    pub fn start(command: &mut Command) -> Running {
        let stdout = tempfile::NamedTempFile::new().unwrap();
        command
            .stdout(stdout.reopen().unwrap())
            .stderr(Stdio::piped());
        let mut child = command
            .spawn()
            .unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let stderr = child.stderr.take().map(BufReader::new);
        Running {
            child,
            stdout,
            stderr,
            said: String::new(),
        }
    }

    /// Reads stderr up to a line that contains `ready`.
    pub fn until_ready(mut self) -> Running {
        while !self.said.lines().any(|line| {
            line.split(|c: char| !c.is_alphabetic())
                .any(|word| word == "ready")
        }) {
            let read = self
                .stderr
                .as_mut()
                .unwrap()
                .read_line(&mut self.said)
                .unwrap();
            assert!(read > 0, "it ended before it was ready:\n{}", self.said);
        }
        self
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn signal(&self, signal: nix::sys::signal::Signal) {
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.pid()), signal).unwrap();
    }

    pub fn stdout_so_far(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.stdout.path()).unwrap()).into_owned()
    }

    /// Waits for the process, and for all who share its stderr.
    pub fn finish(mut self) -> Ran {
        use std::os::unix::process::ExitStatusExt;
        let mut stderr = self.stderr.take().unwrap();
        let (send, receive) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            let mut rest = Vec::new();
            stderr.read_to_end(&mut rest).unwrap();
            let _ = send.send(rest);
        });
        let rest = receive
            .recv_timeout(PATIENCE)
            .unwrap_or_else(|_| panic!("it hangs:\n{}", self.stdout_so_far()));
        let status = self.child.wait().unwrap();
        Ran {
            status: status
                .code()
                .unwrap_or_else(|| 128 + status.signal().unwrap()),
            stdout: self.stdout_so_far(),
            stderr: self.said.clone() + &String::from_utf8_lossy(&rest),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

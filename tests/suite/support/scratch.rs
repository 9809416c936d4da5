//! A test's own folder, and the commands that run in it.

use super::fixtures::{Compilation, cache_folder, fixture};
use super::process::{Ran, Running, run};
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// The binary under test.
pub const STEPDIFF: &str = env!("CARGO_BIN_EXE_stepdiff");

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

    /// Builds a fixture with debug info as `output`. `compiler` is a program and its flags, as in
    /// `"clang -O2"`.
    ///
    /// The result is always a file of this test's own, so the test may change it, wait for it or
    /// put uprobes on it. It is copied from an earlier build where that gives the same program.
    pub fn build(&self, compiler: &str, source: &str, output: &str) -> PathBuf {
        let compilation = Compilation::new(compiler, source);
        if compilation.is_self_contained() {
            self.copy_in(&compilation.cached(), output);
        } else {
            compilation.run_in(self.dir(), output);
        }
        self.path(output)
    }

    /// Builds a Go fixture as `output`, with a build cache that outlasts the test.
    pub fn build_go(&self, flags: &[&str], source: &str, output: &str) -> PathBuf {
        let mut command = self.command("go", &["build", "-o", output]);
        command.args(flags).arg(fixture(source));
        run(command.env("GOCACHE", cache_folder("go"))).success();
        self.path(output)
    }

    /// Copies by another process. If we wrote the file ourselves, a child that another test forks
    /// meanwhile would hold it open for writing, and running it would fail with `ETXTBSY`.
    fn copy_in(&self, file: &Path, name: &str) {
        let mut command = self.command("cp", &["--remove-destination"]);
        run(command.arg(file).arg(name)).success();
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
            self.copy_in(Path::new(STEPDIFF), "stepdiff");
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

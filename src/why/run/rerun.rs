//! One run: how it is started, and what comes of it.

use super::survey::TraceSurvey;
use crate::attach::context::Changes;
use crate::base::Bytes;
use crate::record::Selection;
use crate::trace::Trace;
use crate::trace::context::signal_name;
use crate::trace::steps::{ForcedStep, StepLog};
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// A shell reports a command that a signal killed with this status plus the signal's number.
pub const KILLED: i32 = 128;
/// Of a longer file only this much is hashed, since it is read again after every run.
const MAX_HASHED: u64 = 16 << 20;

/// How to start one run.
#[derive(Clone, Debug, Default)]
pub struct Launch {
    pub command: Vec<Bytes>,
    /// The target's name. With none, the target is the command itself.
    pub name: Option<OsString>,
    pub changes: Changes,
    /// Run it without address-space randomisation.
    pub fixed_addresses: bool,
    /// Let it choose its own seeds for hashing even if its statements are traced.
    pub has_own_seed: bool,
    /// Note the state of each path that it names, and keep what it reads.
    pub keeps_files: bool,
}

impl Launch {
    /// Has a shell run one of the user's commands.
    pub fn shell(command: &OsStr) -> Launch {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let has_bash = std::env::split_paths(&path).any(|folder| folder.join("bash").is_file());
        let shell = if has_bash { "bash" } else { "/bin/sh" };
        Launch {
            command: vec![shell.into(), "-c".into(), command.to_owned().into()],
            ..Launch::default()
        }
    }
}

/// What is traced in a run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// Only what shows from outside: the context and the inputs.
    Outside,
    /// Also these statements.
    Statements {
        selection: Selection,
        /// It is no error if the selection matches nothing.
        allow_empty: bool,
    },
    /// Also the steps at these positions in the run.
    Steps(Range<u64>),
    /// Nothing more, but this step is taken otherwise.
    Forced(ForcedStep),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RunStatus {
    /// As a shell has it; see `KILLED`.
    Exited(i32),
    TimedOut,
    /// Enough was recorded, and it went on untraced to an end that we did not see.
    LetGo,
}

impl fmt::Display for RunStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            RunStatus::Exited(status) if (KILLED + 1..=KILLED + libc::SIGSYS).contains(&status) => {
                write!(f, "exit status {status} ({})", signal_name(status - KILLED))
            }
            RunStatus::Exited(status) => write!(f, "exit status {status}"),
            RunStatus::TimedOut => f.write_str("no end in time"),
            RunStatus::LetGo => f.write_str("let go"),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Hash)]
pub enum OutputStream {
    Stdout,
    Stderr,
}

impl OutputStream {
    pub fn name(self) -> &'static str {
        match self {
            OutputStream::Stdout => "stdout",
            OutputStream::Stderr => "stderr",
        }
    }
}

#[derive(Clone, Default)]
pub struct RunOutput {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl RunOutput {
    /// The lines of a stream that are not blank.
    pub fn lines(&self, stream: OutputStream) -> impl DoubleEndedIterator<Item = &[u8]> {
        let lines = self.of(stream).split(|&byte| byte == b'\n');
        lines.filter(|line| !line.trim_ascii().is_empty())
    }

    pub fn of(&self, stream: OutputStream) -> &[u8] {
        match stream {
            OutputStream::Stdout => &self.stdout,
            OutputStream::Stderr => &self.stderr,
        }
    }
}

pub struct WrittenFile {
    pub path: PathBuf,
    /// `None` if the file was gone by the end of the run.
    pub state: Option<LeftFile>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct LeftFile {
    pub mode: u32,
    /// Of the contents.
    pub hash: u64,
}

impl LeftFile {
    pub fn of(path: &Path) -> Option<LeftFile> {
        let metadata = std::fs::metadata(path).ok()?;
        let mut contents = Vec::new();
        if metadata.is_file() {
            // A file that we may not read still has its mode.
            let _ = File::open(path).and_then(|it| it.take(MAX_HASHED).read_to_end(&mut contents));
        }
        Some(LeftFile {
            mode: metadata.permissions().mode(),
            hash: xxhash_rust::xxh3::xxh3_64(&contents),
        })
    }
}

/// What a run showed from outside.
pub struct ObservedRun {
    pub status: RunStatus,
    pub output: RunOutput,
    /// Whether the user's check succeeded, if it was run.
    pub passed_check: Option<bool>,
    /// In the order in which the run came to them.
    pub written: Vec<WrittenFile>,
    pub survey: TraceSurvey,
}

impl ObservedRun {
    /// A copy of its status and output, which is all that is judged of a recording.
    pub fn without_survey(&self) -> ObservedRun {
        ObservedRun {
            status: self.status,
            output: self.output.clone(),
            passed_check: self.passed_check,
            written: Vec::new(),
            survey: TraceSurvey::default(),
        }
    }

    /// The same, with the output that the trace has noted.
    pub fn as_noted(&self) -> ObservedRun {
        ObservedRun {
            output: self.noted_output(),
            ..self.without_survey()
        }
    }

    /// Takes what the trace has noted for the output, which may not have come to our pipes.
    pub fn use_noted_output(&mut self) {
        self.output = self.noted_output();
    }

    fn noted_output(&self) -> RunOutput {
        let [_, stdout, stderr] = &self.survey.streams;
        RunOutput {
            stdout: stdout.bytes.clone(),
            stderr: stderr.bytes.clone(),
        }
    }
}

pub struct Rerun {
    pub observed: ObservedRun,
    pub trace: Trace,
    /// With `Coverage::Steps`, unless the recorder was killed.
    pub steps: Option<StepLog>,
}

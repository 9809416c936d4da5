//! What a process was given at its exec, and what it asked for as it ran.
//!
//! These types are stored in traces as JSON. Every field has a default and unknown fields are skipped, so fields may
//! be added, but never renamed or given another meaning.

mod difference;
mod input;

pub use crate::base::Bytes;
pub use difference::{Difference, Kind, differences, looks_secret, paired_arguments, signal_name};
pub use input::Input;

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Context {
    /// The ELF file that runs; for a script, its interpreter.
    pub program: Bytes,
    /// The path that was passed to exec.
    pub invoked_as: Option<Bytes>,
    pub arguments: Vec<Bytes>,
    /// `NAME=value` entries, in order.
    pub environment: Vec<Bytes>,
    pub directory: Option<Bytes>,
    pub umask: Option<u32>,
    /// By name, such as `RLIMIT_NOFILE`.
    pub limits: BTreeMap<String, Limit>,
    pub ids: Option<Ids>,
    pub descriptors: Vec<Descriptor>,
    /// Bit 0 is signal 1.
    pub ignored_signals: u64,
    pub blocked_signals: u64,
    /// What is only ever compared and shown: `seccomp`, `capabilities`, `controlling terminal` and the like.
    pub other: BTreeMap<String, String>,
    /// The wall clock when this was read, in nanoseconds since 1970.
    pub wall_clock: u64,
}

impl Context {
    /// The names and values of the environment. Of two entries with one name the first counts, as for `getenv`.
    pub fn variables(&self) -> BTreeMap<&[u8], &[u8]> {
        self.environment
            .iter()
            .rev()
            .map(|entry| entry.split_variable())
            .collect()
    }

    pub fn descriptor(&self, number: i32) -> Option<&Descriptor> {
        self.descriptors
            .iter()
            .find(|descriptor| descriptor.number == number)
    }
}

/// The names of the resource limits, by their number in the kernel.
pub const LIMIT_NAMES: [&str; 16] = [
    "RLIMIT_CPU",
    "RLIMIT_FSIZE",
    "RLIMIT_DATA",
    "RLIMIT_STACK",
    "RLIMIT_CORE",
    "RLIMIT_RSS",
    "RLIMIT_NPROC",
    "RLIMIT_NOFILE",
    "RLIMIT_MEMLOCK",
    "RLIMIT_AS",
    "RLIMIT_LOCKS",
    "RLIMIT_SIGPENDING",
    "RLIMIT_MSGQUEUE",
    "RLIMIT_NICE",
    "RLIMIT_RTPRIO",
    "RLIMIT_RTTIME",
];

/// `None` is unlimited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limit {
    pub soft: Option<u64>,
    pub hard: Option<u64>,
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |limit: Option<u64>| {
            limit.map_or_else(|| "unlimited".to_owned(), |limit| limit.to_string())
        };
        f.write_str(&text(self.soft))?;
        if self.hard != self.soft {
            write!(f, " (hard {})", text(self.hard))?;
        }
        Ok(())
    }
}

/// These have no defaults, since 0 would mean root.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ids {
    pub uid: u32,
    pub euid: u32,
    pub gid: u32,
    pub egid: u32,
    pub groups: Vec<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Descriptor {
    pub number: i32,
    pub kind: FileKind,
    /// What `/proc/PID/fd` shows: a path, or the likes of `pipe:[4711]`.
    pub path: Bytes,
    /// As `open` takes them.
    pub flags: i32,
}

impl Descriptor {
    /// What it refers to, without the numbers that are new in each run.
    pub fn referent(&self) -> Bytes {
        match self.kind {
            FileKind::Terminal | FileKind::Pipe | FileKind::Socket => self.kind.name().into(),
            _ => self.path.clone(),
        }
    }
}

impl fmt::Display for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.referent())?;
        if self.flags & libc::O_NONBLOCK != 0 {
            f.write_str(", non-blocking")?;
        }
        if self.flags & libc::O_APPEND != 0 && self.kind == FileKind::File {
            f.write_str(", appending")?;
        }
        match (self.number, self.flags & libc::O_ACCMODE) {
            (0, libc::O_WRONLY) => f.write_str(", write-only"),
            (1 | 2, libc::O_RDONLY) => f.write_str(", read-only"),
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    File,
    Directory,
    Symlink,
    Terminal,
    Device,
    Pipe,
    Socket,
    #[default]
    #[serde(other)]
    Other,
}

impl FileKind {
    /// From the `st_mode` and `st_rdev` of a `stat`.
    pub fn of(mode: u32, device: u64) -> FileKind {
        match mode & libc::S_IFMT {
            libc::S_IFREG => FileKind::File,
            libc::S_IFDIR => FileKind::Directory,
            libc::S_IFLNK => FileKind::Symlink,
            // Consoles and serial lines, /dev/tty and /dev/ptmx, and pseudo-terminals.
            libc::S_IFCHR if matches!(libc::major(device), 4 | 5 | 136..=143) => FileKind::Terminal,
            libc::S_IFCHR | libc::S_IFBLK => FileKind::Device,
            libc::S_IFIFO => FileKind::Pipe,
            libc::S_IFSOCK => FileKind::Socket,
            _ => FileKind::Other,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            FileKind::File => "file",
            FileKind::Directory => "directory",
            FileKind::Symlink => "symlink",
            FileKind::Terminal => "terminal",
            FileKind::Device => "device",
            FileKind::Pipe => "pipe",
            FileKind::Socket => "socket",
            FileKind::Other => "other",
        }
    }
}

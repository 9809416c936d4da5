//! What a process was given at its exec.

use super::confinement::Confinement;
use super::mount::MountedFileSystem;
use crate::base::Bytes;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;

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
    /// These two are sets of signals; see `signal_bit`.
    pub ignored_signals: u64,
    pub blocked_signals: u64,
    /// Attributes that are only ever compared and shown: `seccomp`, `capabilities`,
    /// `controlling terminal` and the like.
    pub other: BTreeMap<String, String>,
    /// Absent from the traces of stepdiff 0.1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub confinement: Option<Confinement>,
    /// The wall clock when this was read, in nanoseconds since 1970.
    pub wall_clock: u64,
    /// What `CLOCK_MONOTONIC` and `CLOCK_BOOTTIME` read for the process then, in nanoseconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub monotonic_clock: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boot_clock: Option<i64>,
    /// As `personality` takes it. Among other things it turns address-space randomisation off.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub personality: Option<u32>,
    /// Empty if they are as at the trace's last exec, or were not recorded.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<MountedFileSystem>,
}

impl Context {
    /// The names and values of the environment. Of two entries with one name the first counts, as
    /// it does for `getenv`.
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

    /// Makes `number` refer to `descriptor`, or closes it.
    pub fn set_descriptor(&mut self, number: i32, descriptor: Option<Descriptor>) {
        self.descriptors.retain(|old| old.number != number);
        self.descriptors.extend(descriptor);
    }

    /// Whether this process runs as another user than `parent`, or is confined in a way that
    /// `parent` is not.
    pub fn is_set_apart_from(&self, parent: &Context) -> bool {
        let user = |context: &Context| context.ids.as_ref().map(|ids| ids.uid);
        user(self) != user(parent) || self.is_more_confined_than(parent)
    }

    /// For two processes of one run. It is false if either's confinement is unknown.
    pub fn is_more_confined_than(&self, other: &Context) -> bool {
        let (Some(own), Some(other)) = (&self.confinement, &other.confinement) else {
            return false;
        };
        own.as_set_up_under(other)
            .missing_from(&other.as_set_up_under(other))
            .is_some()
    }

    /// The effective capabilities. Bit `n` is capability `n`.
    pub fn capabilities(&self) -> Option<u64> {
        u64::from_str_radix(self.other.get("capabilities")?, 16).ok()
    }

    /// The path of the program as the process itself sees it, which differs under `chroot`.
    pub fn program_inside_root(&self) -> Bytes {
        let root = self.other.get("root directory").map_or("/", String::as_str);
        match self.program.as_path().strip_prefix(root) {
            Ok(rest) => std::path::Path::new("/").join(rest).into(),
            Err(_) => self.program.clone(),
        }
    }

    pub fn signal_state(&self, signal: i32) -> SignalState {
        SignalState {
            ignored: self.ignored_signals & signal_bit(signal) != 0,
            blocked: self.blocked_signals & signal_bit(signal) != 0,
        }
    }

    pub fn set_signal_state(&mut self, signal: i32, state: SignalState) {
        let bit = signal_bit(signal);
        self.ignored_signals &= !bit;
        self.blocked_signals &= !bit;
        if state.ignored {
            self.ignored_signals |= bit;
        }
        if state.blocked {
            self.blocked_signals |= bit;
        }
    }
}

/// All the signals of Linux, the real-time ones included.
pub const SIGNALS: RangeInclusive<i32> = 1..=64;

/// The bit that stands for one of `SIGNALS` in a set of them.
pub fn signal_bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// `SIGCHLD`, or `SIG34` for a signal without a name.
pub fn signal_name(number: i32) -> String {
    match nix::sys::signal::Signal::try_from(number) {
        Ok(signal) => signal.to_string(),
        Err(_) => format!("SIG{number}"),
    }
}

/// What a program inherits about one signal. Handlers do not survive an exec.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SignalState {
    pub ignored: bool,
    pub blocked: bool,
}

impl fmt::Display for SignalState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match (self.ignored, self.blocked) {
            (false, false) => "default",
            (true, false) => "ignored",
            (false, true) => "blocked",
            (true, true) => "ignored and blocked",
        })
    }
}

/// A user or a group of a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RealAndEffective {
    pub real: u32,
    pub effective: u32,
}

impl fmt::Display for RealAndEffective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.real)?;
        if self.effective != self.real {
            write!(f, " (effective {})", self.effective)?;
        }
        Ok(())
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

impl Ids {
    pub fn user(&self) -> RealAndEffective {
        RealAndEffective {
            real: self.uid,
            effective: self.euid,
        }
    }

    pub fn group(&self) -> RealAndEffective {
        RealAndEffective {
            real: self.gid,
            effective: self.egid,
        }
    }

    pub fn is_root(&self) -> bool {
        self.uid == 0 && self.euid == 0
    }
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
    /// Of a pseudo-terminal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<TerminalSize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub columns: u16,
    pub rows: u16,
}

impl Descriptor {
    pub fn is_read_only(&self) -> bool {
        self.flags & libc::O_ACCMODE == libc::O_RDONLY
    }

    /// Whether the two differ at most in the flags that `fcntl` can change.
    pub fn is_same_file(&self, other: &Descriptor) -> bool {
        (self.kind, self.referent(), self.size) == (other.kind, other.referent(), other.size)
            && self.flags & libc::O_ACCMODE == other.flags & libc::O_ACCMODE
    }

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
        if let Some(TerminalSize { columns, rows }) = self.size {
            write!(f, " of {columns}x{rows}")?;
        }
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

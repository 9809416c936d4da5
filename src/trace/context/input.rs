//! One thing that a process asked for, and the answer.

use super::call::InputCall;
use super::item::ContextItem;
use super::process::signal_name;
use crate::base::Bytes;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

/// The `value` of a `wait` that would not block, and found no child that had ended.
pub const NO_CHILD_YET: &str = "none yet";
/// What is read from under these paths is expected to be new in each run.
const VOLATILE_PATHS: [&[u8]; 4] = [b"/proc/", b"/sys/", b"/dev/urandom", b"/dev/random"];
/// How the names of a control group's limits end. Its other files are counters.
const LIMIT_ENDINGS: [&[u8]; 5] = [b".max", b".high", b"limit_in_bytes", b"_quota_us", b".cpus"];

/// Two inputs ask the same if their `call` and `name` are equal, and were told the same if their
/// `outcome` is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Input {
    pub call: InputCall,
    /// The variable, the path as the program gave it, the descriptor as `fd 1`, or a socket's
    /// address. May be empty.
    pub name: Bytes,
    /// The descriptor that was asked about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fd: Option<i32>,
    /// What the system call returned; -1 if it failed.
    pub result: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub errno: Option<i32>,
    /// The answer, without what is new in each run (pids, inodes, times): a variable's value,
    /// `file 0644`, `exit 1`. For `readdir`, the sorted names with `/` between them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<Bytes>,
    /// Of the bytes that were read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hash: Option<u64>,
    /// From a `stat` of a regular file. These are no part of `outcome`, since any log or output
    /// file changes them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<u64>,
    /// In seconds since 1970.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub modified: Option<i64>,
    /// The whole `st_mode` of a `stat`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<u32>,
    /// The absolute path that it is about, where that is not `name`. Of calls on a descriptor, only
    /// those that fail have it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<Bytes>,
    /// The system call's own name, such as `clone3`, if it failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub syscall: Option<String>,
    /// If it failed and takes no path: how many such calls of the process had succeeded before, on
    /// the same descriptor if it takes one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub earlier: Option<u64>,
    /// A seccomp filter killed the process for it. `errno` is then `ENOSYS`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_fatal: bool,
    /// The value of each `AnswerField` of the call, by the field's name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub answers: BTreeMap<String, Bytes>,
}

impl Input {
    /// `value` is `None` if the variable is not set.
    pub fn getenv(name: &[u8], value: Option<&[u8]>) -> Input {
        Input {
            call: InputCall::Getenv,
            name: name.into(),
            value: value.map(Bytes::from),
            ..Input::default()
        }
    }

    pub fn is_getenv(&self) -> bool {
        self.call == InputCall::Getenv
    }

    /// Whether the answer is expected to be new in each run.
    pub fn is_volatile(&self) -> bool {
        if self.errno.is_some() {
            return false;
        }
        let is_under = |path: &&[u8]| self.name.starts_with(path);
        self.call == InputCall::Getrandom
            || VOLATILE_PATHS.iter().any(is_under) && !self.is_setting()
    }

    /// Whether it is about a sysctl or a limit of a control group, which change only when they are set.
    fn is_setting(&self) -> bool {
        let name = &self.name;
        let is_sysctl =
            name.starts_with(b"/proc/sys/") && !name.starts_with(b"/proc/sys/kernel/random/");
        let is_limit = LIMIT_ENDINGS.iter().any(|ending| name.ends_with(ending));
        is_sysctl || name.starts_with(b"/sys/fs/cgroup/") && is_limit
    }

    /// Whether the program has to make the call again. How often that happens depends on timing.
    pub fn is_retry(&self) -> bool {
        match self.call {
            _ if self.errno == Some(libc::EINTR) => true,
            InputCall::Read => self.errno == Some(libc::EAGAIN),
            InputCall::Wait => self.value.as_deref() == Some(NO_CHILD_YET.as_bytes()),
            _ => false,
        }
    }

    /// Whether `name` is a descriptor's number, such as `fd 1`.
    pub fn names_descriptor(&self) -> bool {
        self.name.starts_with(b"fd ")
    }

    /// Whether `name` is a path.
    pub fn is_about_file(&self) -> bool {
        match self.call {
            InputCall::Getenv | InputCall::Getrlimit | InputCall::Sigaction => false,
            InputCall::Bind | InputCall::Connect => false,
            _ => !self.name.is_empty() && !self.names_descriptor(),
        }
    }

    /// What it is about: an absolute path if that is known, and otherwise `name`.
    pub fn subject(&self) -> &Bytes {
        self.path.as_ref().unwrap_or(&self.name)
    }

    /// The name of the system call, as far as the trace tells it.
    pub fn syscall_name(&self) -> &str {
        self.syscall.as_deref().unwrap_or(self.call.name())
    }

    /// Whether this is the same call as `other`, and failed in the same way.
    pub fn fails_as(&self, other: &Input) -> bool {
        (&self.call, &self.name, self.errno) == (&other.call, &other.name, other.errno)
    }

    /// Whether it made a file or a folder, or may have.
    pub fn creates_file(&self) -> bool {
        use InputCall::{Create, Mkdir, Rename};
        self.errno.is_none() && matches!(self.call, Create | Mkdir | Rename)
    }

    /// Whether this is a way in which the program could notice a difference in `item`.
    pub fn reveals(&self, item: &ContextItem) -> bool {
        match item {
            ContextItem::Variable(name) => self.is_getenv() && self.name == *name,
            ContextItem::Directory => {
                let is_relative = self.is_about_file() && !self.name.starts_with(b"/");
                self.call == InputCall::Getcwd || is_relative
            }
            ContextItem::Umask => self.call == InputCall::Umask,
            ContextItem::Limit(name) => self.reveals_limit(name),
            ContextItem::Descriptor(number) => self.fd == Some(*number),
            ContextItem::Signal(signal) => self.reveals_signal(*signal),
            ContextItem::File(path) | ContextItem::Library(path) => self.reveals_file(path),
            ContextItem::User | ContextItem::Group | ContextItem::Groups => {
                use InputCall::{Getegid, Geteuid, Getgid, Getuid};
                matches!(self.call, Getuid | Geteuid | Getgid | Getegid)
                    || matches!(self.errno, Some(libc::EACCES | libc::EPERM))
            }
            ContextItem::Syscall(name) => {
                self.syscall_name() == name && (self.errno.is_some() || !self.answers.is_empty())
            }
            ContextItem::Mount(point) => {
                let is_of_a_mount = matches!(
                    self.errno,
                    Some(libc::EROFS | libc::ENOSPC | libc::EXDEV | libc::EPERM)
                );
                is_of_a_mount && self.subject().as_path().starts_with(point.as_path())
            }
            ContextItem::Argument(_)
            | ContextItem::Program
            | ContextItem::Personality
            | ContextItem::Attribute(_) => false,
        }
    }

    fn reveals_limit(&self, name: &str) -> bool {
        if self.call == InputCall::Getrlimit {
            return *self.name == *name.as_bytes();
        }
        match name {
            "RLIMIT_NOFILE" => self.errno == Some(libc::EMFILE),
            "RLIMIT_FSIZE" => self.errno == Some(libc::EFBIG),
            "RLIMIT_NPROC" => self.call == InputCall::Clone,
            "RLIMIT_AS" | "RLIMIT_DATA" | "RLIMIT_STACK" => self.errno == Some(libc::ENOMEM),
            _ => false,
        }
    }

    fn reveals_signal(&self, signal: i32) -> bool {
        match (&self.call, signal) {
            (InputCall::Sigaction, _) => *self.name == *signal_name(signal).as_bytes(),
            (InputCall::Wait, libc::SIGCHLD) => true,
            (InputCall::Wait, _) => self.outcome() == signal_name(signal),
            // A write gives these errors only while the signal is ignored or blocked.
            (_, libc::SIGPIPE) => self.errno == Some(libc::EPIPE),
            (_, libc::SIGXFSZ) => self.errno == Some(libc::EFBIG),
            _ => false,
        }
    }

    fn reveals_file(&self, path: &Bytes) -> bool {
        if self.call == InputCall::Readdir {
            let folder = path.as_path().parent();
            return is_same_path(self.name.as_path(), path.as_path())
                || folder.is_some_and(|folder| is_same_path(self.name.as_path(), folder));
        }
        self.is_about_file() && is_same_path(self.subject().as_path(), path.as_path())
    }

    /// The request as a report shows it, such as `getenv("TZ")`.
    pub fn question(&self) -> String {
        if self.name.is_empty() || self.names_descriptor() {
            format!("{}({})", self.call, self.name)
        } else {
            format!("{}(\"{}\")", self.call, self.name)
        }
    }

    /// The answer as a report shows it, such as `"UTC"`, `NULL`, `ENOENT` or `ok`.
    pub fn outcome(&self) -> String {
        if self.is_fatal {
            return "killed by a seccomp filter".into();
        }
        if let Some(errno) = self.errno {
            return format!("{:?}", nix::errno::Errno::from_raw(errno));
        }
        match (&self.call, &self.value, self.hash) {
            (InputCall::Getenv, Some(value), _) => format!("\"{value}\""),
            (InputCall::Getenv, None, _) => "NULL".into(),
            (InputCall::Readdir, Some(names), _) => format!("[{names}]").replace('/', ", "),
            (_, Some(value), _) => value.to_string(),
            (_, None, Some(hash)) => format!("{} bytes, hash {:08x}", self.result, hash >> 32),
            (_, None, None) => "ok".into(),
        }
    }
}

/// Whether one path ends in the other, component by component. A program opens a file by any path,
/// but its reads are recorded under the full one.
pub fn is_same_path(a: &Path, b: &Path) -> bool {
    let a = a.strip_prefix(".").unwrap_or(a);
    let b = b.strip_prefix(".").unwrap_or(b);
    if a.as_os_str().is_empty() || b.as_os_str().is_empty() {
        return false;
    }
    a.ends_with(b) || b.ends_with(a)
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} = {}", self.question(), self.outcome())
    }
}

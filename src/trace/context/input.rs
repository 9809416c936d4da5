//! One thing that a process asked for, and the answer.

use super::{Difference, Kind};
use crate::base::Bytes;
use serde::{Deserialize, Serialize};
use std::fmt;

/// Two inputs ask the same if their `call` and `name` are equal, and were told the same if their `outcome` is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Input {
    /// `getenv`, or a family of system calls: `open`, `create`, `stat`, `read`, `readdir`, `wait`, `isatty`, `umask`…
    pub call: String,
    /// The variable, the path as the program gave it, or the descriptor as `fd 1`. May be empty.
    pub name: Bytes,
    /// The descriptor that was asked about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fd: Option<i32>,
    /// What the system call returned; -1 if it failed.
    pub result: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub errno: Option<i32>,
    /// The answer, without what is new in each run (pids, inodes, times): a variable's value, `file 0644`, `exit 1`.
    /// For `readdir`, the sorted names with `/` between them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<Bytes>,
    /// Of the bytes that were read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hash: Option<u64>,
    /// From a `stat` of a regular file. These are no part of `outcome`, since any log or output file changes them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<u64>,
    /// In seconds since 1970.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub modified: Option<i64>,
}

impl Input {
    /// `value` is `None` if the variable is not set.
    pub fn getenv(name: &[u8], value: Option<&[u8]>) -> Input {
        Input {
            call: "getenv".into(),
            name: name.into(),
            value: value.map(Bytes::from),
            ..Input::default()
        }
    }

    pub fn is_getenv(&self) -> bool {
        self.call == "getenv"
    }

    /// Whether the answer is expected to be new in each run.
    pub fn is_volatile(&self) -> bool {
        let sources: [&[u8]; 4] = [b"/proc/", b"/sys/", b"/dev/urandom", b"/dev/random"];
        self.errno.is_none()
            && (self.call == "getrandom"
                || sources.iter().any(|source| self.name.starts_with(source)))
    }

    /// Whether `name` is a path.
    pub fn is_about_file(&self) -> bool {
        let has_other_name = matches!(self.call.as_str(), "getenv" | "getrlimit" | "sigaction");
        !self.name.is_empty() && !self.name.starts_with(b"fd ") && !has_other_name
    }

    /// Whether this is a way in which the program could notice that difference.
    pub fn reads(&self, difference: &Difference) -> bool {
        let (call, name) = (self.call.as_str(), difference.name.as_str());
        let failed_with = |errnos: &[i32]| self.errno.is_some_and(|errno| errnos.contains(&errno));
        let is_named = || self.name.to_string() == name;
        match difference.kind {
            Kind::Env => self.is_getenv() && is_named(),
            Kind::Cwd => call == "getcwd" || (self.is_about_file() && !self.name.starts_with(b"/")),
            Kind::Umask => call == "umask",
            Kind::Rlimit if call == "getrlimit" => is_named(),
            Kind::Rlimit => match name {
                "RLIMIT_NOFILE" => failed_with(&[libc::EMFILE]),
                "RLIMIT_FSIZE" => failed_with(&[libc::EFBIG]),
                "RLIMIT_NPROC" => call == "clone",
                "RLIMIT_AS" | "RLIMIT_DATA" | "RLIMIT_STACK" => failed_with(&[libc::ENOMEM]),
                _ => false,
            },
            Kind::Fd => self.fd.is_some_and(|fd| fd.to_string() == name),
            Kind::Signal => match call {
                "sigaction" => is_named(),
                "wait" => name == "SIGCHLD" || self.outcome() == name,
                _ => {
                    (name == "SIGPIPE" && failed_with(&[libc::EPIPE]))
                        || (name == "SIGXFSZ" && failed_with(&[libc::EFBIG]))
                }
            },
            Kind::File | Kind::Library if call == "readdir" => name
                .rsplit_once('/')
                .is_some_and(|(folder, _)| same_path(&self.name.to_string(), folder)),
            Kind::File | Kind::Library => {
                self.is_about_file() && same_path(&self.name.to_string(), name)
            }
            Kind::Id => {
                matches!(call, "getuid" | "geteuid" | "getgid" | "getegid")
                    || failed_with(&[libc::EACCES, libc::EPERM])
            }
            Kind::Arg | Kind::Other => false,
        }
    }

    /// `getenv("TZ")`
    pub fn question(&self) -> String {
        if self.name.is_empty() || self.name.starts_with(b"fd ") {
            format!("{}({})", self.call, self.name)
        } else {
            format!("{}(\"{}\")", self.call, self.name)
        }
    }

    /// `"UTC"`, `NULL`, `ENOENT`, `ok`
    pub fn outcome(&self) -> String {
        match (self.errno, &self.value, self.hash) {
            (Some(errno), ..) => format!("{:?}", nix::errno::Errno::from_raw(errno)),
            (_, Some(value), _) if self.is_getenv() => format!("\"{value}\""),
            (_, None, _) if self.is_getenv() => "NULL".into(),
            (_, Some(value), _) if self.call == "readdir" => {
                format!("[{value}]").replace('/', ", ")
            }
            (_, Some(value), _) => value.to_string(),
            (_, None, Some(hash)) => format!("{} bytes, hash {:08x}", self.result, hash >> 32),
            (_, None, None) => "ok".into(),
        }
    }
}

/// A program opens a file by any path, but reads it by the one that `/proc` gives.
fn same_path(a: &str, b: &str) -> bool {
    let [a, b] = [a, b].map(|path| std::path::Path::new(path.trim_start_matches("./")));
    !a.as_os_str().is_empty() && !b.as_os_str().is_empty() && (a.ends_with(b) || b.ends_with(a))
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} = {}", self.question(), self.outcome())
    }
}

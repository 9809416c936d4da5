//! The files and answers that a re-run gets in place of its own. `why` writes this, and
//! `target/boundary/` carries it out at the system calls of the target and its descendants.

use crate::base::Bytes;
use crate::trace::context::{ClockKind, FileOwner};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Swaps {
    /// An empty folder in which the stand-ins are made.
    pub folder: Bytes,
    /// At most one for each path.
    pub files: Vec<FileSwap>,
    pub failures: Vec<FailureSwap>,
    pub answers: Vec<AnswerSwap>,
    pub clocks: Vec<ClockSwap>,
    pub guard: Option<GuardRules>,
}

impl Swaps {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
            && self.failures.is_empty()
            && self.answers.is_empty()
            && self.clocks.is_empty()
            && self.guard.is_none()
    }

    /// The swap of a path, which is added if there is none.
    pub fn file(&mut self, path: &Bytes) -> &mut FileSwap {
        let known = self.files.iter().position(|swap| swap.path == *path);
        let index = known.unwrap_or_else(|| {
            self.files.push(FileSwap {
                path: path.clone(),
                ..FileSwap::default()
            });
            self.files.len() - 1
        });
        &mut self.files[index]
    }
}

/// What is `None` stays as it really is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileSwap {
    pub path: Bytes,
    pub stand_in: Option<StandIn>,
    /// These four are what `stat` tells. They grant and deny nothing.
    pub mode: Option<u32>,
    pub owner: Option<FileOwner>,
    pub size: Option<u64>,
    pub modified: Option<i64>,
    /// What `readlink` tells.
    pub link: Option<Bytes>,
    /// The order in which a folder lists its entries.
    pub order: Option<Vec<Bytes>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum StandIn {
    Missing,
    /// A symbolic link to nothing: its folder lists it, and it cannot be opened.
    DanglingLink,
    /// An empty one, unless there really is a folder.
    Folder,
    File {
        /// The file of which it is a copy. With none it is empty, unless there really is a file.
        source: Option<Bytes>,
        mode: u32,
        modified: Option<i64>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FailureSwap {
    /// The file name of the program whose calls fail.
    pub program: Bytes,
    pub syscall: String,
    pub subject: FailureSubject,
    /// So many such calls succeed first, as `Input::earlier` counts them.
    pub earlier: u64,
    pub errno: i32,
    /// The thread is killed as a seccomp filter would kill it.
    pub is_fatal: bool,
}

/// Which calls fail, by their path, their address or their descriptor.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum FailureSubject {
    Any,
    Exactly(Bytes),
    /// For a file whose name is new in each run.
    Beneath(Bytes),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AnswerSwap {
    /// The name of an `AnswerField`.
    pub field: String,
    /// The path that is asked about, if the call takes one.
    pub path: Option<Bytes>,
    pub value: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClockSwap {
    pub clock: ClockKind,
    /// What it reads at the target's exec, in nanoseconds.
    pub start: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GuardRules {
    /// The paths that the command changes by itself, and the addresses that it uses.
    pub changed: BTreeSet<Bytes>,
    /// It is kept only from changing files that are there, and may do all else.
    pub guards_only_files: bool,
}

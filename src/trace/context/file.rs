//! What a run found at a path, before it changed anything there.

use super::process::FileKind;
use crate::base::Bytes;
use serde::{Deserialize, Serialize};

/// A path may be noted again when the run goes on to read or list it. The later note then has the
/// `contents` or the `entries`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FoundFile {
    /// Absolute, as the process sees it, and without `.` or `..`. Symbolic links are not resolved.
    pub path: Bytes,
    pub state: FileState,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FileState {
    /// That of what a symbolic link leads to. `None` if there is no such file.
    pub kind: Option<FileKind>,
    /// The permission bits. This and the next three are `None` if they are not known.
    pub mode: Option<u32>,
    pub owner: Option<FileOwner>,
    /// In nanoseconds since 1970.
    pub modified: Option<i64>,
    pub size: Option<u64>,
    /// The text of the symbolic link, if it is one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub contents: Option<ContentId>,
    /// A folder's entries, in the order in which the kernel lists them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entries: Option<Vec<FolderEntry>>,
    /// The name and version of the package that installed it, for a library.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub package: Option<String>,
}

impl FileState {
    pub fn is_missing(&self) -> bool {
        self.kind.is_none()
    }

    /// Takes from a later note of the same path what this one lacks.
    pub fn complete_with(&mut self, later: &FileState) {
        self.mode = self.mode.or(later.mode);
        self.owner = self.owner.or(later.owner);
        self.modified = self.modified.or(later.modified);
        self.size = self.size.or(later.size);
        self.contents = self.contents.or(later.contents);
        if self.entries.is_none() {
            self.entries.clone_from(&later.entries);
        }
        if self.package.is_none() {
            self.package.clone_from(&later.package);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileOwner {
    pub user: u32,
    pub group: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FolderEntry {
    pub name: Bytes,
    pub kind: FileKind,
}

/// Names the contents of a file, so that equal contents are stored once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ContentId {
    /// XXH3, 64 bits.
    pub hash: u64,
    pub size: u64,
}

impl ContentId {
    /// The largest file whose contents are kept. It has room for libLLVM, at 150 MB.
    pub const MAX_BYTES: u64 = 256 << 20;
    /// The contents of one run. A compiler with all its libraries and headers takes a third of it.
    pub const MAX_TOTAL_BYTES: u64 = 1 << 30;

    pub fn of(bytes: &[u8]) -> ContentId {
        ContentId {
            hash: xxhash_rust::xxh3::xxh3_64(bytes),
            size: bytes.len() as u64,
        }
    }

    /// Its name in a folder of contents.
    pub fn file_name(self) -> String {
        format!("{:016x}-{}", self.hash, self.size)
    }
}

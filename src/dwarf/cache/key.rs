//! Says which entry is wanted.

use crate::base::hex;
use crate::dwarf::elf::copy::FileStamp;
use std::os::unix::fs::MetadataExt;
use xxhash_rust::xxh3::xxh3_64;

/// A build-id can have any length, and a file's name cannot. The usual ones have this many bytes.
const NAMING_BYTES: usize = 20;

pub struct CacheKey {
    /// It is the same for every stepdiff, so that one replaces the entry of another.
    pub(super) name: String,
    /// All that the contents depend on. The entry holds a copy, which must be equal.
    pub(super) identity: String,
}

impl CacheKey {
    /// The key of the entry of some `kind` that is made from `files`.
    pub fn new(kind: &str, build_id: Option<&[u8]>, files: &[FileStamp]) -> Option<CacheKey> {
        // The version is not enough, since all builds between two releases share it.
        let ourselves = std::fs::metadata("/proc/self/exe").ok()?;
        let sources = format!("{kind} of {files:?}");
        let build_id = build_id.unwrap_or(&[0]);
        Some(CacheKey {
            name: format!(
                "{}-{:016x}-{kind}",
                hex(&build_id[..build_id.len().min(NAMING_BYTES)]),
                xxh3_64(sources.as_bytes())
            ),
            identity: format!(
                "{sources} by stepdiff {}, inode {}, {} bytes, changed {}.{:09}",
                env!("CARGO_PKG_VERSION"),
                ourselves.ino(),
                ourselves.len(),
                ourselves.ctime(),
                ourselves.ctime_nsec()
            ),
        })
    }
}

//! Gets entries from the cache, and puts them there.

use super::entry::{self, EntryWriter, PartSource};
use super::folder::CacheFolder;
use super::key::CacheKey;
use super::mapping::map_entry;
use crate::base::{remark, user_cache_folder};
use serde::{Serialize, de::DeserializeOwned};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;

const LIMIT_VARIABLE: &str = "STEPDIFF_CACHE_MB";

/// Room for the largest programs that distributions ship, or for a few dozen usual ones.
const DEFAULT_LIMIT_MB: u64 = 2048;

/// The parts of an entry, which stay mapped until the process ends.
type Parts = Vec<&'static [u8]>;

pub struct DebugCache {
    /// `None` if the cache is switched off, or there is no place for it.
    folder: Option<PathBuf>,
    limit: u64,
}

impl DebugCache {
    pub fn from_environment() -> DebugCache {
        let limit = limit_in_megabytes().saturating_mul(1 << 20);
        let mut folder = None;
        if limit > 0 && !cfg!(any(test, fuzzing)) {
            folder = user_cache_folder().map(|caches| caches.join("stepdiff"));
        }
        DebugCache { folder, limit }
    }

    /// The parts of an entry. If it is not there, it is written first: `source` gives each part,
    /// which has the size that `sizes` says.
    pub fn get_or_copy(
        &self,
        key: &CacheKey,
        sizes: Vec<u64>,
        source: &PartSource,
    ) -> Option<Parts> {
        let folder = self.open_folder()?;
        get(&folder, key).or_else(|| self.put(&folder, key, sizes, source))
    }

    /// The parts of an entry. If it is not there, it is written first, with the parts that `make`
    /// gives, if it gives any. Without a cache, `make` is not called.
    pub fn get_or_make(
        &self,
        key: &CacheKey,
        make: impl FnOnce() -> Option<Vec<Vec<u8>>>,
    ) -> Option<Parts> {
        let folder = self.open_folder()?;
        get(&folder, key).or_else(|| {
            let parts = make()?;
            let sizes = parts.iter().map(|part| part.len() as u64).collect();
            let stored = self.put(&folder, key, sizes, &|index| Box::new(&parts[index][..]));
            // This run need not make them again.
            stored.or_else(|| Some(parts.into_iter().map(|part| &*part.leak()).collect()))
        })
    }

    fn open_folder(&self) -> Option<CacheFolder> {
        let path = self.folder.as_ref()?;
        CacheFolder::open(path)
            .inspect_err(|error| tracing::debug!(?path, %error, "the cache cannot be used"))
            .ok()
    }

    fn put(
        &self,
        folder: &CacheFolder,
        key: &CacheKey,
        sizes: Vec<u64>,
        source: &PartSource,
    ) -> Option<Parts> {
        let write = || {
            let writer = EntryWriter::new(&key.identity, sizes)?;
            let file = folder.start_entry(writer.size, self.limit)?;
            writer.write(file.as_file(), source)?;
            let parts = mapped(file.as_file(), &writer.parts)?;
            folder.finish_entry(file, &key.name)?;
            io::Result::Ok(parts)
        };
        write()
            .inspect(|_| tracing::debug!(entry = key.name, "written to the cache"))
            .inspect_err(|error| tracing::debug!(entry = key.name, %error, "cannot be cached"))
            .ok()
    }
}

fn get(folder: &CacheFolder, key: &CacheKey) -> Option<Parts> {
    let read = |file: File| mapped(&file, &entry::check(&file, &key.identity)?);
    folder
        .open_entry(&key.name)
        .and_then(read)
        .inspect(|_| tracing::debug!(entry = key.name, "found in the cache"))
        .inspect_err(|error| tracing::debug!(entry = key.name, %error, "not in the cache"))
        .ok()
}

fn mapped(file: &File, ranges: &[Range<u64>]) -> io::Result<Parts> {
    let bytes = map_entry(file)?;
    let mut parts = Vec::new();
    for range in ranges {
        let part = bytes.get(range.start as usize..range.end as usize);
        parts.push(part.ok_or(io::ErrorKind::UnexpectedEof)?);
    }
    Ok(parts)
}

fn limit_in_megabytes() -> u64 {
    let text = std::env::var_os(LIMIT_VARIABLE).unwrap_or_default();
    if text.is_empty() {
        return DEFAULT_LIMIT_MB;
    }
    text.to_string_lossy().parse().unwrap_or_else(|_| {
        remark(format_args!(
            "{LIMIT_VARIABLE} is {text:?}, so no cache is used; give a number of megabytes, or 0 for none"
        ));
        0
    })
}

/// A value as a part of an entry.
pub fn encoded(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, Vec::new()).expect("plain data can be encoded")
}

pub fn decoded<T: DeserializeOwned>(part: &[u8]) -> Option<T> {
    postcard::from_bytes(part).ok()
}

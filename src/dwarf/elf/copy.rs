//! Our own copy of a file's bytes.
//!
//! A module's files are read and closed, and never mapped. A mapping would show whatever is written
//! into the file later, as by `cp new old`, and would kill us with SIGBUS once the file was
//! truncated. A mapping or a descriptor would also keep the file's mount busy, and a deleted file's
//! space in use, long after its program had ended.
//!
//! A copy can leave parts of the file out. They take address space but no memory, so offsets stay
//! as they are in the file. Whoever needs such a part opens the file again, and `is_of` tells
//! whether it is still the same one.
//!
//! Copies live until the process ends; `read::unit` gives the reason. Equal bytes are kept once, so
//! a program that is installed and run again and again does not add up.

use memmap2::{MmapMut, MmapOptions};
use rustc_hash::FxHashMap;
use std::fs::{File, Metadata};
use std::io;
use std::ops::{Deref, Range};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};
use std::time::{Duration, SystemTime};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The code, data and symbols of the largest programs take a tenth of this. It keeps a sparse file
/// that claims to be enormous from filling the memory.
const MAX_COPIED_BYTES: usize = 4 << 30;

/// File systems round times, FAT to two seconds. A file that was changed more recently than this
/// can be changed again without its times showing it.
const TIME_GRANULARITY: Duration = Duration::from_secs(2);

/// A file is compared with its copy in pieces of this size, which fit in the processor's cache.
const COMPARED_BYTES: usize = 64 << 10;

/// Kept bytes are looked up by this many of their first. In an ELF file those hold the build-id.
const HASHED_BYTES: usize = 4096;

/// Opens a regular file, and refuses anything else without waiting, as it would on a pipe.
pub fn open_file(path: &Path) -> io::Result<File> {
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    require_regular(file)
}

pub fn require_regular(file: File) -> io::Result<File> {
    if file.metadata()?.is_file() {
        Ok(file)
    } else {
        Err(io::Error::other("not a regular file"))
    }
}

/// Tells files apart for as long as they exist.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct InodeId {
    pub device: u64,
    pub number: u64,
}

impl InodeId {
    pub fn of(status: &Metadata) -> InodeId {
        InodeId {
            device: status.dev(),
            number: status.ino(),
        }
    }
}

/// When a file's inode was last changed. Unlike the time of modification, nobody can set it back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct ChangeTime(Duration);

impl ChangeTime {
    /// `None` if it is too recent to prove anything later.
    fn settled(status: &Metadata) -> Option<ChangeTime> {
        let time = Duration::new(status.ctime().try_into().ok()?, status.ctime_nsec() as u32);
        let age = SystemTime::UNIX_EPOCH.elapsed().ok()?.checked_sub(time)?;
        if age < TIME_GRANULARITY {
            None
        } else {
            Some(ChangeTime(time))
        }
    }
}

/// Tells one state of one file from all others, also in a later run.
#[derive(Clone, Copy, Debug)]
#[expect(dead_code, reason = "the cache's keys have the fields as text")]
pub struct FileStamp {
    inode: InodeId,
    size: usize,
    changed: ChangeTime,
    /// A hash of what was copied. Disk images can be mounted on one device in turn, and have equal
    /// inodes and times.
    contents: u64,
}

pub struct FileCopy {
    /// As long as the file, with zeros in the parts that were left out.
    bytes: &'static [u8],
    /// The parts that were read, in rising order.
    copied: Vec<Range<usize>>,
    /// `None` for bytes that were never a file of their own.
    inode: Option<InodeId>,
    pub modified: Option<SystemTime>,
    /// The file's time when it was last seen to equal the copy.
    verified_at: Mutex<Option<ChangeTime>>,
    hash: OnceLock<u64>,
}

impl FileCopy {
    /// Copies all of the file but the ranges in `left_out`, which may overlap or lie past its end.
    pub fn read(file: &File, left_out: Vec<Range<usize>>) -> io::Result<FileCopy> {
        let status = file.metadata()?;
        let verified_at = ChangeTime::settled(&status);
        let len = status.len() as usize;
        let copied = complement(left_out, len);
        if copied.iter().map(Range::len).sum::<usize>() > MAX_COPIED_BYTES {
            let limit = MAX_COPIED_BYTES >> 30;
            return Err(io::Error::other(format!(
                "it has over {limit} GiB of code and data"
            )));
        }
        let mut bytes = address_space(len)?;
        for range in &copied {
            file.read_exact_at(&mut bytes[range.clone()], range.start as u64)?;
        }
        require_unwritten(file, &status)?;
        Ok(FileCopy {
            bytes: keep(bytes),
            copied,
            inode: Some(InodeId::of(&status)),
            modified: status.modified().ok(),
            verified_at: Mutex::new(verified_at),
            hash: OnceLock::new(),
        })
    }

    /// For an ELF file that was stored inside another.
    pub fn of_bytes(bytes: Vec<u8>) -> FileCopy {
        FileCopy {
            copied: complement(Vec::new(), bytes.len()),
            bytes: keep(bytes),
            inode: None,
            modified: None,
            verified_at: Mutex::new(None),
            hash: OnceLock::new(),
        }
    }

    /// The whole file, with zeros in the parts that were left out.
    pub fn padded(&self) -> &'static [u8] {
        self.bytes
    }

    /// The bytes from `offset` up to the next part that was left out.
    pub fn bytes_from(&self, offset: usize) -> &'static [u8] {
        match self.copied.iter().find(|range| range.contains(&offset)) {
            Some(range) => &self.bytes[offset..range.end],
            None => &[],
        }
    }

    /// Whether this is a copy of that very file, as it is now.
    pub fn is_of(&self, file: &File) -> bool {
        let Ok(status) = file.metadata() else {
            return false;
        };
        if self.inode != Some(InodeId::of(&status)) || status.len() != self.bytes.len() as u64 {
            return false;
        }
        let now = ChangeTime::settled(&status);
        let mut verified_at = self
            .verified_at
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if now.is_some() && now == *verified_at {
            return true;
        }
        // A rename, an unlink or a `touch` changes the time too, so the bytes decide.
        let is_equal = self.equals(file);
        if is_equal {
            *verified_at = now;
        }
        is_equal
    }

    /// That of the file when it was last seen to equal the copy. `None` if it had only just changed.
    pub fn stamp(&self) -> Option<FileStamp> {
        let changed = (*self.verified_at.lock().ok()?)?;
        let contents = *self.hash.get_or_init(|| {
            let add =
                |hash, range: &Range<usize>| xxh3_64_with_seed(&self.bytes[range.clone()], hash);
            self.copied.iter().fold(0, add)
        });
        Some(FileStamp {
            inode: self.inode?,
            size: self.bytes.len(),
            changed,
            contents,
        })
    }

    fn equals(&self, file: &File) -> bool {
        let mut buffer = vec![0; COMPARED_BYTES];
        for range in &self.copied {
            let mut offset = range.start;
            for ours in self.bytes[range.clone()].chunks(COMPARED_BYTES) {
                let theirs = &mut buffer[..ours.len()];
                if file.read_exact_at(theirs, offset as u64).is_err() || theirs != ours {
                    return false;
                }
                offset += ours.len();
            }
        }
        true
    }
}

/// Zeroed memory that costs nothing until it is written to. This fails only where the allocator
/// would too: under `ulimit -v` or `-d`, or if the kernel does not overcommit.
pub fn address_space(len: usize) -> io::Result<MmapMut> {
    MmapOptions::new().len(len).no_reserve_swap().map_anon()
}

/// Keeps the bytes until the process ends, unless equal ones are kept already.
pub fn keep(bytes: impl Deref<Target = [u8]> + 'static) -> &'static [u8] {
    type KeptByHash = FxHashMap<u64, Vec<&'static [u8]>>;
    static KEPT: LazyLock<Mutex<KeptByHash>> = LazyLock::new(Mutex::default);
    let first = &bytes[..bytes.len().min(HASHED_BYTES)];
    let hash = xxh3_64_with_seed(first, bytes.len() as u64);
    let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
    let similar = kept.entry(hash).or_default();
    if let Some(equal) = similar.iter().find(|known| ***known == *bytes) {
        return equal;
    }
    let leaked: &'static [u8] = Box::leak(Box::new(bytes));
    similar.push(leaked);
    leaked
}

/// Fails if the file has been written to since it had the status `before`.
pub fn require_unwritten(file: &File, before: &Metadata) -> io::Result<()> {
    let after = file.metadata()?;
    if after.len() != before.len() || after.modified()? != before.modified()? {
        return Err(io::Error::other(
            "it was written to while it was being read",
        ));
    }
    Ok(())
}

/// What is left of `0..len` without `ranges`, in rising order.
fn complement(mut ranges: Vec<Range<usize>>, len: usize) -> Vec<Range<usize>> {
    ranges.retain(|range| !range.is_empty() && range.start < len);
    ranges.sort_by_key(|range| range.start);
    let mut rest = Vec::new();
    let mut next = 0;
    for range in ranges {
        if next < range.start {
            rest.push(next..range.start);
        }
        next = next.max(range.end);
    }
    if next < len {
        rest.push(next..len);
    }
    rest
}

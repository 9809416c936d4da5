//! Memory shared with a target.

use memmap2::{MmapOptions, MmapRaw};
use std::sync::atomic::AtomicU64;
use std::{fs::File, io, ops::Range};

/// A mapping of a memory file. The file must be sealed against shrinking, or whoever shortens it
/// ends us with SIGBUS.
pub struct SharedMemory(MmapRaw);

impl SharedMemory {
    pub fn map(file: &File, bytes: usize) -> io::Result<SharedMemory> {
        MmapOptions::new()
            .len(bytes)
            .map_raw(file)
            .map(SharedMemory)
    }

    /// The word at this offset, which must be aligned and within the mapping.
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && offset + 8 <= self.0.len());
        // SAFETY: the word is aligned and lies in the mapping, which lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.0.as_mut_ptr().add(offset).cast()) }
    }

    /// Words that the target has finished writing.
    pub fn finished(&self, bytes: Range<usize>) -> &[u64] {
        assert!(
            bytes.start.is_multiple_of(8) && bytes.start <= bytes.end && bytes.end <= self.0.len()
        );
        // SAFETY: the range is aligned and lies in the mapping, and our code in the target writes
        // only beyond it. That is as far as the guarantee goes. A target with a wild pointer can
        // write here while we read, and Rust leaves that undefined: a length might be loaded again
        // after it was checked. We accept the risk, as readers of mapped files do, because copying
        // every record first would add a pass over the memory that bounds the speed of tracing.
        unsafe {
            std::slice::from_raw_parts(self.0.as_ptr().add(bytes.start).cast(), bytes.len() / 8)
        }
    }
}

//! Memory shared with a target.

use memmap2::{MmapOptions, MmapRaw};
use std::sync::atomic::AtomicU64;
use std::{fs::File, io, ops::Range};

/// A mapping of a memory file to which only we and the target's mappings refer, so that nobody can shorten it.
pub struct Shared(MmapRaw);

impl Shared {
    pub fn map(file: &File, bytes: usize) -> io::Result<Shared> {
        MmapOptions::new().len(bytes).map_raw(file).map(Shared)
    }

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
        // SAFETY: the range is aligned and lies in the mapping. Stubs write only beyond it. A target that scribbles
        // here changes numbers under the reader, who checks each against its bounds after reading it.
        unsafe {
            std::slice::from_raw_parts(self.0.as_ptr().add(bytes.start).cast(), bytes.len() / 8)
        }
    }
}

//! Maps entries into memory.
//!
//! A large program has hundreds of megabytes of debug info, of which a run needs a little here and
//! there. Mapped, the rest costs no memory, and what has been used can be given back.
#![allow(unsafe_code)]

use crate::base::monotonic_nanos;
use memmap2::{Mmap, UncheckedAdvice};
use std::fs::File;
use std::io;
use std::sync::{Mutex, PoisonError};

/// How much of mapped files may stay in our address space. To map this much anew takes about 10 ms.
const MAX_RESIDENT_BYTES: u64 = 96 << 20;

/// How often that is checked. A check takes about 20 µs.
const CHECK_NANOS: u64 = 5_000_000;

struct Mappings {
    all: Vec<&'static Mmap>,
    total_bytes: u64,
    next_check: u64,
}

static MAPPINGS: Mutex<Mappings> = Mutex::new(Mappings {
    all: Vec::new(),
    total_bytes: 0,
    next_check: 0,
});

/// Maps an entry of the cache until the process ends.
pub(super) fn map_entry(file: &File) -> io::Result<&'static [u8]> {
    // SAFETY: the file must not change. Only its owner, who is our user, can write to it, and
    // stepdiff only ever replaces or removes an entry, which leaves a mapping as it is.
    let mapping: &'static Mmap = Box::leak(Box::new(unsafe { Mmap::map(file) }?));
    let mut mappings = MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner);
    mappings.all.push(mapping);
    mappings.total_bytes += mapping.len() as u64;
    Ok(mapping)
}

/// Gives the pages of all entries back to the kernel, if many are in use. They come back when they
/// are read. Whoever goes through much debug info calls this as it goes.
pub fn release_pages() {
    let Ok(mut mappings) = MAPPINGS.try_lock() else {
        return;
    };
    if mappings.total_bytes <= MAX_RESIDENT_BYTES || monotonic_nanos() < mappings.next_check {
        return;
    }
    if resident_file_bytes().is_some_and(|bytes| bytes > MAX_RESIDENT_BYTES) {
        for mapping in &mappings.all {
            // SAFETY: the mapping is shared and read-only, so the next read gets the same bytes
            // from the file. A failure only leaves the pages where they are.
            let _ = unsafe { mapping.unchecked_advise(UncheckedAdvice::DontNeed) };
        }
    }
    mappings.next_check = monotonic_nanos() + CHECK_NANOS;
}

fn resident_file_bytes() -> Option<u64> {
    let memory = procfs::process::Process::myself().ok()?.statm().ok()?;
    Some(memory.shared * procfs::page_size())
}

//! The memory that one thread's stubs share with us. `layout` says what is in it.
//!
//! The thread writes records at the cursor while we read those before it. The buffer is not a ring:
//! it is emptied whenever the thread is stopped anyway, and when a stub faults at its end.

use super::layout::{
    AREA_BYTES, BAD_PAGES, BUFFER_END, BUFFER_START, CURSOR, HIGH_BITS, LAST_STAMP, LOW_BITS,
    MULTIPLIER, PAGE_TABLE_ENTRIES, STAMP_COUNT, WORD_BYTES, element,
};
use super::shared_clock::NO_STAMP;
use crate::arch::PAGE_BYTES;
use crate::attach::sys::shared::Shared;
use crate::attach::target::inject::Injector;
use crate::vars::capture::DIGEST_MULTIPLIER;
use std::cell::Cell;
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

pub struct Area {
    /// Its address in the target.
    pub base: u64,
    shared: Shared,
    /// The offset up to which records have been handed over.
    taken: Cell<usize>,
    has_bad_pages: Cell<bool>,
}

impl Area {
    /// Maps an empty area into the injector's process.
    pub fn create(injector: &mut Injector) -> io::Result<Area> {
        let (base, shared) = injector.share(AREA_BYTES)?;
        let area = Area {
            base,
            shared,
            taken: Cell::new(BUFFER_START),
            has_bad_pages: Cell::new(false),
        };
        injector.call(
            libc::SYS_mprotect,
            &[area.guard_page(), PAGE_BYTES, libc::PROT_NONE as u64],
        )?;
        // A forked child gets areas of its own.
        injector.call(
            libc::SYS_madvise,
            &[base, AREA_BYTES as u64, libc::MADV_DONTFORK as u64],
        )?;
        area.set(LOW_BITS, 0x0101_0101_0101_0101);
        area.set(HIGH_BITS, 0x8080_8080_8080_8080);
        area.set(MULTIPLIER, DIGEST_MULTIPLIER);
        area.rewind();
        Ok(area)
    }

    /// Removes the area from the target. No thread may use it any more.
    pub fn unmap(&self, injector: &mut Injector) -> io::Result<u64> {
        injector.call(libc::SYS_munmap, &[self.base, AREA_BYTES as u64])
    }

    /// The control word at an offset from `layout`.
    pub(super) fn get(&self, offset: i32) -> u64 {
        self.shared.word(offset as usize).load(Acquire)
    }

    fn set(&self, offset: i32, value: u64) {
        debug_assert!((offset as usize) < BUFFER_START, "only stubs write records");
        self.shared.word(offset as usize).store(value, Relaxed);
    }

    fn guard_page(&self) -> u64 {
        self.base + BUFFER_END as u64
    }

    /// Whether a fault at this address means that the buffer is full.
    pub fn is_guard(&self, addr: u64) -> bool {
        addr.wrapping_sub(self.guard_page()) < PAGE_BYTES
    }

    /// The records that are new since the last call, or `None` if the target has written over the
    /// cursor.
    pub fn take(&self) -> Option<&[u64]> {
        let start = self.taken.get();
        let end = self.get(CURSOR).wrapping_sub(self.base) as usize;
        if !end.is_multiple_of(WORD_BYTES as usize) || !(start..=BUFFER_END).contains(&end) {
            return None;
        }
        self.taken.set(end);
        Some(self.shared.finished(start..end))
    }

    /// Empties the buffer, and has the next hit stamped. The thread must be stopped outside any
    /// stub, and its records must have been taken.
    pub fn rewind(&self) {
        self.taken.set(BUFFER_START);
        self.set(CURSOR, self.base + BUFFER_START as u64);
        self.set(LAST_STAMP, NO_STAMP);
    }

    /// How many stamps have been taken in this area.
    pub fn stamps(&self) -> u64 {
        self.get(STAMP_COUNT)
    }

    /// Has stubs treat the page around `addr` as unreadable without trying it.
    pub fn note_bad_page(&self, addr: u64) {
        let page = addr / PAGE_BYTES;
        self.set(element(BAD_PAGES, page as usize % PAGE_TABLE_ENTRIES), page);
        self.has_bad_pages.set(true);
    }

    /// To be called whenever the process may have made more memory readable.
    pub fn forget_bad_pages(&self) {
        if self.has_bad_pages.replace(false) {
            for index in 0..PAGE_TABLE_ENTRIES {
                self.set(element(BAD_PAGES, index), 0);
            }
        }
    }
}

//! The memory that one thread's stubs share with us. `layout` says what is in it.
//!
//! The thread writes records at the cursor while we read those before it. The buffer is not a ring:
//! it is emptied whenever the thread is stopped anyway, and when a stub faults at its end. A ring would
//! spare those faults, but they are about 3% of a recording with locals, which waits for the encoder.

use super::layout::{
    AREA_BYTES, BAD_PAGES, BUFFER_END, BUFFER_START, CURSOR, GUARDED_RANGES, HIGH_BITS, LAST_STAMP,
    LOG_START, LOW_BITS, MAX_GUARDED_RANGES, MULTIPLIER, ORDINARY_LIMIT, PAGE_TABLE_ENTRIES,
    READ_END, READ_START, SAFE_PAGES, SHADOW_START, STAMP_COUNT, WORD_BYTES, element,
};
use super::mapping;
use super::shared_clock::NO_STAMP;
use crate::arch::{PAGE_BYTES, USER_ADDRESS_END};
use crate::attach::sys::shared::SharedMemory;
use crate::attach::target::inject::Injector;
use crate::trace::shadow::{self, CellChange, Mirror, ShadowLayout};
use crate::vars::capture::DIGEST_MULTIPLIER;
use crate::vars::plan::MAX_SCAN_BYTES;
use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

pub struct Area {
    /// Its address in the target.
    pub base: u64,
    shared: SharedMemory,
    /// The offset up to which records have been handed over.
    taken: Cell<usize>,
    has_bad_pages: Cell<bool>,
    /// Records that wait for their turn keep it too.
    pub mirror: Rc<RefCell<Mirror>>,
}

impl Area {
    /// How much of the target's address space an area takes, with its sentinel.
    pub const MAPPED_BYTES: u64 = AREA_BYTES as u64 + PAGE_BYTES;

    /// Maps an empty area into the injector's process.
    pub fn create(injector: &mut Injector) -> io::Result<Area> {
        let (base, shared) = mapping::map(injector)?;
        let area = Area {
            base,
            shared,
            taken: Cell::new(BUFFER_START),
            has_bad_pages: Cell::new(false),
            mirror: Rc::default(),
        };
        area.set(LOW_BITS, 0x0101_0101_0101_0101);
        area.set(HIGH_BITS, 0x8080_8080_8080_8080);
        area.set(MULTIPLIER, DIGEST_MULTIPLIER);
        area.rewind();
        Ok(area)
    }

    /// Removes the area from the target. No thread may use it any more.
    pub fn unmap(&self, injector: &mut Injector) -> io::Result<()> {
        mapping::unmap(injector, self.base)
    }

    /// Takes the area out of the memory that the target has locked, which is limited.
    pub fn unlock(&self, injector: &mut Injector) -> io::Result<()> {
        mapping::unlock(injector, self.base)
    }

    /// The control word at an offset from `layout`.
    pub(super) fn get(&self, offset: i32) -> u64 {
        self.shared.word(offset as usize).load(Acquire)
    }

    pub(super) fn set(&self, offset: i32, value: u64) {
        debug_assert!((offset as usize) < LOG_START, "only stubs write records");
        self.shared.word(offset as usize).store(value, Relaxed);
    }

    /// Words that stubs have finished writing.
    pub(super) fn words(&self, offsets: Range<usize>) -> &[u64] {
        self.shared.finished(offsets)
    }

    fn guard_page(&self) -> u64 {
        self.base + BUFFER_END as u64
    }

    /// Whether a fault at this address means that the buffer is full.
    pub fn is_guard(&self, addr: u64) -> bool {
        addr.wrapping_sub(self.guard_page()) < PAGE_BYTES
    }

    /// The address up to which the thread has written records.
    pub fn cursor(&self) -> u64 {
        self.get(CURSOR)
    }

    /// The records from those that were taken last to a value that the cursor has had. `None` means that
    /// the target has written over that value, or over earlier records.
    pub fn take_up_to(&self, cursor: u64) -> Option<&[u64]> {
        let start = self.taken.get();
        let end = cursor.wrapping_sub(self.base) as usize;
        let is_right =
            end.is_multiple_of(WORD_BYTES as usize) && (start..=BUFFER_END).contains(&end);
        let mirror = &mut self.mirror.borrow_mut();
        mirror.is_lost |= !is_right;
        if mirror.is_lost {
            return None;
        }
        self.taken.set(end);
        Some(self.shared.finished(start..end))
    }

    /// What a stub that was not finished has done to the shadow. The thread must be stopped or gone, and its records
    /// must have been taken.
    pub fn abandoned_changes(&self, layout: &ShadowLayout) -> Vec<CellChange> {
        let beyond_cursor = self.shared.finished(self.taken.get()..BUFFER_END);
        let shadow = self.shared.finished(SHADOW_START..BUFFER_START);
        shadow::abandoned_changes(beyond_cursor, shadow, layout)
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
        self.enter_page(BAD_PAGES, addr);
        self.has_bad_pages.set(true);
    }

    /// To be called whenever the process may have made more memory readable.
    pub fn forget_bad_pages(&self) {
        if self.has_bad_pages.replace(false) {
            self.clear_pages(BAD_PAGES);
        }
    }

    /// Whether the stubs know which memory is guarded. Until they do, they read through no pointer.
    pub fn knows_guarded_memory(&self) -> bool {
        self.get(ORDINARY_LIMIT) != 0
    }

    /// To be called whenever guarded memory has changed. The thread may be running.
    pub fn forget_guarded_memory(&self) {
        self.shared.word(ORDINARY_LIMIT as usize).store(0, SeqCst);
    }

    /// Tells the stubs which memory is guarded. The ranges are in rising order, and the thread must
    /// be stopped outside any stub.
    pub fn set_guarded_memory(&self, ranges: &[Range<u64>]) {
        let ranges = join_closest(ranges, MAX_GUARDED_RANGES);
        let bounds = ranges.iter().flat_map(|range| [range.start, range.end]);
        for (index, bound) in bounds.chain([u64::MAX]).enumerate() {
            self.set(element(GUARDED_RANGES, index), bound);
        }
        self.clear_pages(SAFE_PAGES);
        let limit = match ranges.first() {
            Some(lowest) => lowest.start.saturating_sub(MAX_SCAN_BYTES + 2 * PAGE_BYTES),
            None => USER_ADDRESS_END,
        };
        self.set(ORDINARY_LIMIT, limit.max(1));
    }

    /// What a stub that has stopped at guarded memory was about to read. The target can write to its
    /// area, so this may be any range.
    pub fn wanted_read(&self) -> Range<u64> {
        self.get(READ_START)..self.get(READ_END)
    }

    /// Lets stubs read the page around `addr`, although it lies in a guarded range.
    pub fn note_safe_page(&self, addr: u64) {
        self.enter_page(SAFE_PAGES, addr);
    }

    fn enter_page(&self, table: i32, addr: u64) {
        let page = addr / PAGE_BYTES;
        self.set(element(table, page as usize % PAGE_TABLE_ENTRIES), page);
    }

    fn clear_pages(&self, table: i32) {
        for index in 0..PAGE_TABLE_ENTRIES {
            self.set(element(table, index), 0);
        }
    }
}

/// At most `most` ranges that cover these, which are in rising order. The widest gaps are kept.
fn join_closest(ranges: &[Range<u64>], most: usize) -> Vec<Range<u64>> {
    debug_assert!(ranges.is_sorted_by(|a, b| a.end <= b.start));
    let mut gaps: Vec<u64> = ranges
        .array_windows()
        .map(|[below, above]| above.start - below.end)
        .collect();
    gaps.sort_unstable_by(|a, b| b.cmp(a));
    let widest_to_close = gaps.get(most - 1).copied().unwrap_or(0);

    let mut joined: Vec<Range<u64>> = Vec::new();
    for range in ranges {
        match joined.last_mut() {
            Some(last) if range.start - last.end <= widest_to_close => last.end = range.end,
            _ => joined.push(range.clone()),
        }
    }
    joined
}

#[test]
fn too_many_ranges_are_joined_across_the_narrowest_gaps() {
    let ranges = [0..1, 1..2, 10..11, 13..14, 30..31];
    assert_eq!(join_closest(&ranges, 5), [0..2, 10..11, 13..14, 30..31]);
    assert_eq!(join_closest(&ranges, 3), [0..2, 10..14, 30..31]);
    assert_eq!(join_closest(&ranges, 2), [0..14, 30..31]);
}

//! The memory that stubs share with us: an area for each thread, and a clock for each program.
//!
//! Reading the time costs more than a hit, yet threads must come out in an order that respects whatever they
//! synchronise with, plain loads and stores included. So the clock is one word that holds the latest stamp. A thread
//! that finds there the stamp which it took itself knows that nobody has recorded anything since, and needs no new
//! one. Otherwise it takes a later stamp and publishes that. If one hit happens before another, then the second
//! thread sees the first one's stamp or a later one, and so its own is later still.
//!
//! Threads that really run side by side would fight over that word at every hit. We then set it to `ALWAYS`, which
//! makes each of them read the processor's counter instead, and write nothing shared.

use crate::attach::sys::shared::Shared;
use crate::attach::target::inject::Injector;
use crate::vars::plan::{MAX_CAPTURE_BYTES, MAX_NESTING, TEMPS};
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

const PAGE: usize = 4096;

// Offsets from `%gs`. The cursor has a cache line to itself, as we read it while the thread runs.
/// Where the next record goes.
pub const CURSOR: i32 = 0;
/// The stamp that this thread last took.
pub const SEEN: i32 = 64;
/// How many it has taken.
pub const STAMPS: i32 = 72;
/// Where the stamping routine returns to.
pub const RETURN: i32 = 80;
/// Where an indirect jump goes.
pub const TARGET: i32 = 88;
/// The flags, as `lahf` and `seto` leave them in `ax`.
pub const FLAGS: i32 = 96;
/// Constants for finding a NUL in a word, and for the digest.
pub const ONES: i32 = 104;
pub const HIGHS: i32 = 112;
pub const MULTIPLIER: i32 = 120;
/// The general registers, by DWARF number.
pub const SAVED: i32 = 128;
/// `rdx` and `rcx`, saved by the stamping routine.
pub const STAMP_SAVED: i32 = SAVED + 16 * 8;
pub const TURNS: i32 = STAMP_SAVED + 2 * 8;
pub const TEMPORARIES: i32 = TURNS + MAX_NESTING as i32 * 8;
/// Numbers of pages that a plan failed to read, by their low byte, so that a wild pointer faults only once.
pub const BAD_PAGES: i32 = 2048;
const _: () = assert!(TEMPORARIES + TEMPS as i32 * 8 <= BAD_PAGES);

/// Large enough that the stop at its end costs a few percent, and small enough to stay in the last-level cache.
const BUFFER_BYTES: usize = 4 << 20;
const _: () = assert!(BUFFER_BYTES > 2 * MAX_CAPTURE_BYTES);
/// The control page, the buffer, and a guard page, at which a stub faults when the buffer is full.
const AREA_BYTES: usize = PAGE + BUFFER_BYTES + PAGE;

/// The clock's value while every check takes a stamp.
const ALWAYS: u64 = 0;
/// A value that the clock never has.
const NEVER_SEEN: u64 = 1;
/// The least distance between two stamps, in ticks: enough to tell them apart in nanoseconds.
pub const STAMP_STEP: i32 = 8;

pub struct Area {
    /// Its address in the target.
    pub base: u64,
    shared: Shared,
    /// The offset up to which records have been handed over.
    read: usize,
    has_bad_pages: bool,
}

impl Area {
    pub fn create(injector: &mut Injector) -> io::Result<Area> {
        let (base, shared) = injector.share(AREA_BYTES)?;
        let mut area = Area {
            base,
            shared,
            read: PAGE,
            has_bad_pages: false,
        };
        injector.call(
            libc::SYS_mprotect,
            &[area.guard(), PAGE as u64, libc::PROT_NONE as u64],
        )?;
        // A forked child gets areas of its own.
        injector.call(
            libc::SYS_madvise,
            &[base, AREA_BYTES as u64, libc::MADV_DONTFORK as u64],
        )?;
        area.set(ONES, 0x0101_0101_0101_0101);
        area.set(HIGHS, 0x8080_8080_8080_8080);
        area.set(MULTIPLIER, crate::vars::capture::DIGEST_MULTIPLIER);
        area.rewind();
        Ok(area)
    }

    pub fn unmap(self, injector: &mut Injector) -> io::Result<u64> {
        injector.call(libc::SYS_munmap, &[self.base, AREA_BYTES as u64])
    }

    pub fn get(&self, offset: i32) -> u64 {
        self.shared.word(offset as usize).load(Acquire)
    }

    fn set(&self, offset: i32, value: u64) {
        self.shared.word(offset as usize).store(value, Relaxed);
    }

    fn guard(&self) -> u64 {
        self.base + (PAGE + BUFFER_BYTES) as u64
    }

    pub fn is_guard(&self, addr: u64) -> bool {
        addr.wrapping_sub(self.guard()) < PAGE as u64
    }

    /// The records that are new since the last call, or `None` if the target has written over the cursor.
    pub fn take(&mut self) -> Option<&[u64]> {
        let end = self.get(CURSOR).wrapping_sub(self.base) as usize;
        let sound = end.is_multiple_of(8) && (self.read..=PAGE + BUFFER_BYTES).contains(&end);
        sound.then(|| {
            self.shared
                .finished(std::mem::replace(&mut self.read, end)..end)
        })
    }

    /// Empties the buffer, and has the next hit stamped. The thread must be stopped outside any stub.
    pub fn rewind(&mut self) {
        self.read = PAGE;
        self.set(CURSOR, self.base + PAGE as u64);
        self.set(SEEN, NEVER_SEEN);
    }

    pub fn stamps(&self) -> u64 {
        self.get(STAMPS)
    }

    pub fn note_bad_page(&mut self, addr: u64) {
        let page = addr / PAGE as u64;
        self.set(BAD_PAGES + (page % 256) as i32 * 8, page);
        self.has_bad_pages = true;
    }

    /// For whenever the process may have made more memory readable.
    pub fn forget_bad_pages(&mut self) {
        if std::mem::take(&mut self.has_bad_pages) {
            (0..256).for_each(|index| self.set(BAD_PAGES + index * 8, 0));
        }
    }
}

/// The clock word. Forked children share it.
pub struct SharedClock {
    /// Its address in the target.
    pub addr: u64,
    shared: Shared,
}

impl SharedClock {
    /// It starts as `ALWAYS`.
    pub fn create(injector: &mut Injector) -> io::Result<SharedClock> {
        injector
            .share(PAGE)
            .map(|(addr, shared)| SharedClock { addr, shared })
    }

    pub fn unmap(&self, injector: &mut Injector) -> io::Result<u64> {
        injector.call(libc::SYS_munmap, &[self.addr, PAGE as u64])
    }

    /// Every hit from now on has a stamp later than `ticks`.
    pub fn advance(&self, ticks: u64) {
        let later = |old: u64| Some(ticks.max(old.wrapping_add(1)));
        let _ = self.shared.word(0).fetch_update(SeqCst, SeqCst, later);
    }

    /// Has every check take a stamp, until the next `advance`.
    pub fn stamp_always(&self) {
        self.shared.word(0).store(ALWAYS, SeqCst);
    }
}

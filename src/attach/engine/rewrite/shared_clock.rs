//! The clock by which the stubs of one program put their records in order.
//!
//! Reading the time costs more than a hit, yet threads must come out in an order that respects
//! whatever they synchronise with, plain loads and stores included. So the clock is one word that
//! holds the latest stamp. A thread that finds there the stamp which it took itself knows that
//! nobody has recorded anything since, and needs no new one. Otherwise it takes a later stamp and
//! publishes that. If one hit happens before another, then the second thread sees the first one's
//! stamp or a later one, and so its own is later still.
//!
//! Threads that really run side by side would contend for that word at every hit. We then set it to
//! `ALWAYS`, which makes each of them read the processor's counter instead, and write nothing shared.

use crate::arch::PAGE_BYTES;
use crate::attach::sys::shared::SharedMemory;
use crate::attach::target::inject::Injector;
use std::io;
use std::sync::atomic::Ordering::SeqCst;

/// The clock's value while every look at it takes a stamp. Stubs test for it as zero.
const ALWAYS: u64 = 0;
/// A value that the clock never has. A thread with this as its last stamp takes a new one.
pub const NO_STAMP: u64 = 1;
/// The least distance between two stamps, in ticks: enough to tell them apart in nanoseconds.
pub const STAMP_STEP: i32 = 8;

/// The clock word. Forked children share it.
pub struct SharedClock {
    /// Its address in the target.
    pub addr: u64,
    shared: SharedMemory,
}

impl SharedClock {
    /// Maps a clock into the injector's process. It starts as `ALWAYS`.
    pub fn create(injector: &mut Injector) -> io::Result<SharedClock> {
        let (addr, shared) = injector.share(0, PAGE_BYTES as usize)?;
        let clock = SharedClock { addr, shared };
        clock.unlock(injector)?;
        Ok(clock)
    }

    /// Takes the clock out of the memory that the target has locked.
    pub fn unlock(&self, injector: &mut Injector) -> io::Result<()> {
        injector.unlock(self.addr, PAGE_BYTES)
    }

    pub fn unmap(&self, injector: &mut Injector) -> io::Result<u64> {
        injector.call(libc::SYS_munmap, &[self.addr, PAGE_BYTES])
    }

    /// Every hit from now on has a stamp later than `ticks`.
    pub fn advance(&self, ticks: u64) {
        // The word must change even if a thread's stamp is ahead of `ticks`.
        let later = |old: u64| ticks.max(old.wrapping_add(1));
        self.shared.word(0).update(SeqCst, SeqCst, later);
    }

    /// Has every look at the clock take a stamp, until the next `advance`.
    pub fn stamp_always(&self) {
        self.shared.word(0).store(ALWAYS, SeqCst);
    }
}

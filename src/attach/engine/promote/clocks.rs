//! Keeps the clocks of all traced programs ahead of our own notes, and chooses how they run.
//!
//! `rewrite::SharedClock` explains the two ways: threads share one word that holds the latest stamp,
//! or each reads the processor's counter.

use crate::attach::engine::rewrite::SharedClock;
use std::rc::{Rc, Weak};

/// Threads that take more stamps than this between two flushes are contending for the shared word.
const CONTENDED_STAMPS: u64 = 256;
/// How long they then read the processor's counter, before the shared word is tried again.
const BACK_OFF_NANOS: u64 = 200_000_000;

#[derive(Default)]
pub struct Clocks {
    all: Vec<Weak<SharedClock>>,
    /// Threads read the processor's counter, so `advance` has nothing to do.
    uses_counter: bool,
    back_off_until: u64,
}

impl Clocks {
    pub fn add(&mut self, clock: &Rc<SharedClock>) {
        self.all.push(Rc::downgrade(clock));
        self.use_counter();
    }

    fn use_counter(&mut self) {
        self.uses_counter = true;
        for clock in self.all.iter().filter_map(Weak::upgrade) {
            clock.stamp_always();
        }
    }

    /// Hits from now on are stamped later than `ticks`.
    pub fn advance(&self, ticks: u64) {
        if self.uses_counter {
            return;
        }
        for clock in self.all.iter().filter_map(Weak::upgrade) {
            clock.advance(ticks);
        }
    }

    /// Chooses between the shared word and the counter, given the number of stamps since the last
    /// call. Programs that share no clock may still share memory, so several clocks need the counter.
    pub fn review(&mut self, nanos: u64, stamps: u64, exact_time: bool) {
        self.all.retain(|clock| clock.strong_count() > 0);
        if !self.uses_counter && stamps > CONTENDED_STAMPS {
            self.back_off_until = nanos + BACK_OFF_NANOS;
            self.use_counter();
        }
        let needs_counter = exact_time || self.all.len() > 1 || nanos < self.back_off_until;
        if !needs_counter {
            self.uses_counter = false;
        }
    }
}

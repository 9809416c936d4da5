//! Draining the threads' buffers, and keeping their clocks.
//!
//! We read a buffer while its thread goes on writing, so encoding runs beside the target. Only a thread that reaches
//! the end of its buffer waits for us.

use super::Supervisor;
use super::clock;
use super::delivery::Delivery;
use super::task::Task;
use crate::attach::engine::rewrite::SharedClock;
use crate::trace::note::Note;
use std::rc::{Rc, Weak};

/// Threads that take more stamps than this between two flushes are fighting over the clock.
const CONTENDED_STAMPS: u64 = 256;
/// How long they then read the processor's counter instead, before we try again.
const TRUCE_NANOS: u64 = 200_000_000;
/// A drain of fewer words than this is no sign that more is coming.
const BUSY_WORDS: usize = 512;

#[derive(Default)]
pub struct Clocks {
    all: Vec<Weak<SharedClock>>,
    /// Every check takes a stamp, and `advance` has nothing to do.
    always: bool,
    truce_until: u64,
}

impl Clocks {
    pub fn add(&mut self, clock: &Rc<SharedClock>) {
        self.all.push(Rc::downgrade(clock));
        self.set_always();
    }

    fn set_always(&mut self) {
        self.always = true;
        self.all
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|clock| clock.stamp_always());
    }

    /// Hits from now on are stamped later than `ticks`.
    pub fn advance(&self, ticks: u64) {
        self.all
            .iter()
            .filter(|_| !self.always)
            .filter_map(Weak::upgrade)
            .for_each(|clock| clock.advance(ticks));
    }

    /// Chooses between the shared word and the processor's counter. Programs that share no clock may still share
    /// memory, so several clocks call for the counter too.
    fn review(&mut self, nanos: u64, stamps: u64, exact: bool) {
        self.all.retain(|clock| clock.strong_count() > 0);
        if !self.always && stamps > CONTENDED_STAMPS {
            self.truce_until = nanos + TRUCE_NANOS;
            self.set_always();
        }
        self.always &= exact || self.all.len() > 1 || nanos < self.truce_until;
    }
}

/// Returns the number of words that were handed over.
fn drain(task: &mut Task, delivery: &mut Delivery) -> usize {
    let Some(area) = &mut task.area else { return 0 };
    let words = area.take().unwrap_or_default();
    if !words.is_empty() {
        delivery.hits(task.id, words);
    }
    words.len()
}

impl Supervisor<'_> {
    pub(super) fn drain(&mut self, task: &mut Task) {
        drain(task, &mut self.delivery);
        if task.area.as_mut().is_some_and(|area| area.take().is_none()) {
            let gap = Note::Gap {
                lost: 0,
                reason: "the program wrote over its trace buffer".to_owned(),
            };
            self.delivery.note(task.id, clock::now(), gap);
            self.demote(task, "the program wrote over its trace buffer");
        }
    }

    /// Returns whether the target is busy filling its buffers.
    pub(super) fn drain_all(&mut self) -> bool {
        let words: usize = self
            .tasks
            .values_mut()
            .map(|task| drain(task, &mut self.delivery))
            .sum();
        words >= BUSY_WORDS
    }

    /// Hands over everything up to now, and returns that time. The task being handled must have been drained.
    pub(super) fn flush(&mut self) -> u64 {
        let new_stamps = |task: &mut Task| {
            let stamps = task.area.as_ref().map_or(0, |area| area.stamps());
            stamps.wrapping_sub(std::mem::replace(&mut task.stamps_seen, stamps))
        };
        let stamps = self
            .tasks
            .values_mut()
            .map(new_stamps)
            .fold(0, u64::saturating_add);
        let ticks = clock::now();
        let nanos = self.delivery.timebase.nanos(ticks);
        self.clocks.review(nanos, stamps, self.needs.exact_time);
        self.clocks.advance(ticks);
        self.drain_all();
        self.delivery.release(ticks);
        nanos
    }

    /// Puts a note after all that the stopped task has recorded.
    pub(super) fn note(&mut self, task: &mut Task, note: Note) {
        self.drain(task);
        let ticks = clock::now();
        self.delivery.note(task.id, ticks, note);
        self.clocks.advance(ticks);
    }
}

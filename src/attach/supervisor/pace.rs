//! When the supervisor stays awake, sleeps, and does its chores. Times are in nanoseconds.
//!
//! Waking a sleeping processor costs more than serving a hit, so after a stop we poll a little for the next. On a
//! crowded machine that backfires: yielding hands a whole time slice to a stranger, whereas a sleeper is woken at
//! once. So a slow yield turns polling off for a while.

use std::time::Duration;

const ALERT: u64 = 100_000;
const SLOW_YIELD: u64 = 1_000_000;
const CROWDED: u64 = 500_000_000;
/// Buffers are flushed and the observer ticked this often while anything happens.
const CHORE_PERIOD: u64 = 1_000_000;
/// It bounds how late a stop request is seen, and how long events lie in a quiet buffer.
const LONGEST_SLEEP: u64 = 20_000_000;

#[derive(Default)]
pub struct Pace {
    last_active: u64,
    next_chores: u64,
    /// When the observer or the sampler wants its next turn.
    deadline: Option<u64>,
    crowded_until: u64,
}

impl Pace {
    pub fn active(&mut self, now: u64) {
        self.last_active = now;
    }

    pub fn chores_due(&self, now: u64) -> bool {
        now >= self.next_chores.min(self.deadline.unwrap_or(u64::MAX))
    }

    pub fn did_chores(&mut self, now: u64, deadline: Option<u64>) {
        (self.next_chores, self.deadline) = (now + CHORE_PERIOD, deadline);
    }

    pub fn hurry_chores(&mut self) {
        self.next_chores = 0;
    }

    /// How long to sleep, or `None` to yield and look again. The longer nothing has happened, the longer the sleep.
    pub fn rest(&self, now: u64) -> Option<Duration> {
        let idle = now.saturating_sub(self.last_active);
        let until_due = self.deadline.unwrap_or(u64::MAX).saturating_sub(now);
        let sleeps = idle >= ALERT || now < self.crowded_until;
        sleeps.then(|| Duration::from_nanos(idle.clamp(ALERT, LONGEST_SLEEP).min(until_due)))
    }

    pub fn yielded(&mut self, from: u64, to: u64) {
        if to.saturating_sub(from) > SLOW_YIELD {
            self.crowded_until = to + CROWDED;
        }
    }
}

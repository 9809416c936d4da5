//! When the supervisor stays awake, sleeps, and does its chores. Times are in nanoseconds.
//!
//! Waking a sleeping processor costs more than serving a hit, so after a stop we poll for a little
//! while for the next. On a busy machine that does harm: yielding hands a whole time slice to another
//! program, whereas a sleeper is woken at once. So a slow yield turns polling off for some time.

use std::time::Duration;

/// How long we poll after a stop. It is also the shortest sleep.
const POLLING_TIME: u64 = 100_000;
/// A yield that takes longer than this has run another program.
const SLOW_YIELD: u64 = 1_000_000;
/// How long polling then stays off.
const BACK_OFF: u64 = 500_000_000;
/// Buffers are flushed and the observer is ticked this often while anything happens.
const CHORE_PERIOD: u64 = 1_000_000;
/// It bounds how late a stop request is seen, and how long events lie in a quiet buffer.
const LONGEST_SLEEP: u64 = 20_000_000;

#[derive(Default)]
pub struct Pace {
    last_active: u64,
    next_chores: u64,
    /// When the observer or the sampler wants to be called next.
    deadline: Option<u64>,
    no_polling_until: u64,
}

impl Pace {
    /// Notes that a thread has stopped, or that buffers are filling.
    pub fn active(&mut self, now: u64) {
        self.last_active = now;
    }

    pub fn chores_due(&self, now: u64) -> bool {
        now >= self.next_chores || self.deadline.is_some_and(|deadline| now >= deadline)
    }

    /// Notes that the chores were done, and by when they must be done again.
    pub fn did_chores(&mut self, now: u64, deadline: Option<u64>) {
        self.next_chores = now + CHORE_PERIOD;
        self.deadline = deadline;
    }

    /// Makes the chores due at once.
    pub fn hurry_chores(&mut self) {
        self.next_chores = 0;
    }

    /// How long to sleep, or `None` to yield and look again. The longer nothing has happened, the
    /// longer the sleep.
    pub fn sleep_time(&self, now: u64) -> Option<Duration> {
        let idle = now.saturating_sub(self.last_active);
        if idle < POLLING_TIME && now >= self.no_polling_until {
            return None;
        }
        let until_due = self.deadline.unwrap_or(u64::MAX).saturating_sub(now);
        let nanos = idle.clamp(POLLING_TIME, LONGEST_SLEEP).min(until_due);
        Some(Duration::from_nanos(nanos))
    }

    /// Notes how long a yield took.
    pub fn yielded(&mut self, from: u64, to: u64) {
        if to.saturating_sub(from) > SLOW_YIELD {
            self.no_polling_until = to + BACK_OFF;
        }
    }
}

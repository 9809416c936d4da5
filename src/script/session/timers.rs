//! When the script's timers are due, and when `-T` is up. Times are nanoseconds since tracing
//! began.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

const NEVER: u64 = u64::MAX;

/// The next firing of one timer. Timers that are due together fire in the order of the script.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct DueTimer {
    pub nanos: u64,
    /// The index of its handler among those that fire at no site.
    pub handler: usize,
}

pub struct TimerQueue {
    timers: BinaryHeap<Reverse<DueTimer>>,
    /// When `-T` is up.
    deadline: u64,
    /// The earliest of all those. It is kept ready, since every stamp is compared with it.
    earliest: u64,
}

impl TimerQueue {
    pub fn new() -> TimerQueue {
        TimerQueue {
            timers: BinaryHeap::new(),
            deadline: NEVER,
            earliest: NEVER,
        }
    }

    pub fn set_deadline(&mut self, nanos: u64) {
        self.deadline = nanos;
        self.update_earliest();
    }

    pub fn push(&mut self, timer: DueTimer) {
        self.timers.push(Reverse(timer));
        self.update_earliest();
    }

    /// Takes the timer that is due next, or gives `None` if the deadline comes before any.
    pub fn pop(&mut self) -> Option<DueTimer> {
        let Reverse(timer) = *self.timers.peek()?;
        if timer.nanos > self.deadline {
            return None;
        }
        self.timers.pop();
        self.update_earliest();
        Some(timer)
    }

    /// Whether a timer or the deadline is due by this time.
    #[inline]
    pub fn is_due(&self, nanos: u64) -> bool {
        nanos >= self.earliest
    }

    /// When the next timer or the deadline is due, if ever.
    pub fn next_due(&self) -> Option<u64> {
        if self.earliest == NEVER {
            return None;
        }
        Some(self.earliest)
    }

    fn update_earliest(&mut self) {
        self.earliest = match self.timers.peek() {
            Some(Reverse(timer)) => timer.nanos.min(self.deadline),
            None => self.deadline,
        };
    }
}

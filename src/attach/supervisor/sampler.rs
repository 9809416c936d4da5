//! Interrupting running threads at a fixed period, for an observer that profiles them.

use super::tracer::Tracer;
use crate::attach::sys::ptrace;
use rustc_hash::FxHashSet;

#[derive(Default)]
pub struct Sampler {
    next_nanos: u64,
    /// The threads that were asked to stop for the latest sample.
    asked: FxHashSet<i32>,
}

impl Sampler {
    /// Interrupts the running threads if a sample is due. Returns when the next one is.
    pub fn interrupt_if_due(&mut self, tracer: &mut Tracer, nanos: u64) -> Option<u64> {
        let period = tracer.needs.sample_every?;
        if nanos >= self.next_nanos {
            self.next_nanos = nanos + period;
            self.asked.clear();
            tracer.stops.collect();
            for task in tracer.others.iter() {
                if task.may_be_running()
                    && !tracer.stops.has(task.tid)
                    && ptrace::interrupt(task.tid).is_ok()
                {
                    self.asked.insert(task.tid);
                }
            }
        }
        Some(self.next_nanos)
    }

    pub fn is_due(&self, tid: i32) -> bool {
        self.asked.contains(&tid)
    }

    /// Returns whether a sample of the thread was due.
    pub fn take(&mut self, tid: i32) -> bool {
        self.asked.remove(&tid)
    }
}

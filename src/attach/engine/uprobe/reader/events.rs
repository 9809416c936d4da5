//! The way to the observer. Hits go in batches, and everything goes in the order of the ring.

use crate::attach::engine::uprobe::record::ThreadIds;
use crate::attach::overhead::ProbeCosts;
use crate::attach::tally::Tally;
use crate::attach::target::catching::TaskNumbers;
use crate::base::monotonic_nanos;
use crate::probe::{EngineClock, Observer};
use crate::trace::note::{Birth, Note};
use crate::trace::raw::{Batch, STAMP, TaskId, Timebase};
use std::time::Duration;

/// A batch is handed over once it has this many words, so that it stays in the processor's cache.
const BATCH_WORDS: usize = 8 << 10;

pub struct EventSink<'a> {
    pub observer: &'a mut dyn Observer,
    pub tally: Tally,
    pub timebase: Timebase,
    /// The time of the latest event.
    ticks: u64,
    pub task_numbers: TaskNumbers,
    /// `None` if the probes may cost what they will.
    pub costs: Option<ProbeCosts>,
    /// Hits of `batch_task` that have not been handed over yet.
    batch: Vec<u64>,
    batch_task: TaskId,
}

impl<'a> EventSink<'a> {
    pub fn new(observer: &'a mut dyn Observer) -> EventSink<'a> {
        let timebase = Timebase {
            origin: monotonic_nanos(),
            // One, with 32 bits of fraction.
            nanos_per_tick: 1 << 32,
        };
        observer.use_clock(EngineClock {
            timebase,
            ticks: monotonic_nanos,
        });
        EventSink {
            observer,
            tally: Tally::default(),
            timebase,
            ticks: timebase.origin,
            task_numbers: TaskNumbers::default(),
            costs: None,
            batch: Vec::new(),
            batch_task: TaskId(0),
        }
    }

    /// Sets the time of the events that follow. It never goes back, although two threads can read
    /// the clock in one order and write to the ring in the other.
    pub fn advance_to(&mut self, ticks: u64) {
        self.ticks = self.ticks.max(ticks);
    }

    pub fn hits(&mut self, task: TaskId, words: &[u64]) {
        if self.batch_task != task || self.batch.len() >= BATCH_WORDS {
            self.flush();
            self.batch_task = task;
        }
        if let Some(costs) = &mut self.costs {
            costs.add_uprobe(task);
        }
        if !words.is_empty() {
            self.batch.extend([u64::from(STAMP), self.ticks]);
            self.batch.extend_from_slice(words);
        }
    }

    pub fn note(&mut self, task: TaskId, note: Note) {
        self.flush();
        let nanos = self.timebase.nanos(self.ticks);
        self.observer.note(task, nanos, note);
    }

    /// Notes that an unknown number of events is missing.
    pub fn gap(&mut self, task: TaskId, reason: &str) {
        tracing::debug!(?task, reason, "gap");
        let reason = reason.to_owned();
        self.note(task, Note::Gap { lost: 0, reason });
    }

    /// As `gap`, for a loss that the user should also hear of at once.
    pub fn gap_with_warning(&mut self, task: TaskId, reason: String) {
        self.gap(task, &reason);
        self.tally.warn(reason);
    }

    /// Notes the hits that did not fit into the ring, if there are any.
    pub fn lost_hits(&mut self, task: TaskId, lost: u64) {
        if lost > 0 {
            let reason = "the kernel's buffer was full, and the thread could not wait".to_owned();
            self.note(task, Note::Gap { lost, reason });
        }
    }

    pub fn begin_task(
        &mut self,
        ids: ThreadIds,
        parent: Option<TaskId>,
        birth: Birth,
        name: String,
    ) -> TaskId {
        let task = self.task_numbers.take();
        if let Some(parent) = parent {
            self.note(parent, Note::Spawn { child: task });
        }
        let begin = Note::Begin {
            pid: ids.pid,
            tid: ids.tid,
            parent,
            birth,
            name,
        };
        self.note(task, begin);
        task
    }

    /// Hands over the hits that are waiting.
    pub fn flush(&mut self) {
        if self.batch.is_empty() {
            return;
        }
        let batch = Batch {
            words: &self.batch,
            timebase: self.timebase,
        };
        self.observer.hits(self.batch_task, batch);
        self.batch.clear();
    }

    /// Lets the observer act on the time. Returns how soon it wants to be called again.
    pub fn tick(&mut self) -> Option<Duration> {
        self.flush();
        let due = self.observer.tick(self.timebase.nanos(self.ticks))?;
        let nanos_left = due.saturating_sub(self.timebase.nanos(monotonic_nanos()));
        Some(Duration::from_nanos(nanos_left))
    }
}

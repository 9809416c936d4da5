//! Hands hits and notes to the observer, merged by time if it asks for that.
//!
//! Each task's events arrive in order, but tasks are drained one after another. So an observer that
//! needs one order gets nothing until the engine names a watermark: a time up to which every task
//! has been drained.

use crate::probe::Observer;
use crate::trace::note::Note;
use crate::trace::raw::{Batch, Record, TaskId, Timebase};
use crate::trace::shadow::ChangeBatch;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};

pub struct Delivery<'o> {
    pub observer: &'o mut dyn Observer,
    pub timebase: Timebase,
    is_ordered: bool,
    /// Tasks that have begun and not yet ended. One alone needs no merging.
    live_tasks: usize,
    queues: BTreeMap<TaskId, HeldEvents>,
}

/// The events of one task that wait for a watermark.
#[derive(Default)]
struct HeldEvents {
    events: VecDeque<HeldEvent>,
    /// The time of the last event that was handed over.
    nanos: u64,
}

enum HeldEvent {
    /// The words before `sent` have been handed over.
    Hits {
        words: Vec<u64>,
        sent: usize,
    },
    Note {
        nanos: u64,
        note: Box<Note>,
    },
}

impl<'o> Delivery<'o> {
    pub fn new(observer: &'o mut dyn Observer, timebase: Timebase) -> Delivery<'o> {
        Delivery {
            is_ordered: observer.needs().ordered,
            observer,
            timebase,
            live_tasks: 0,
            queues: BTreeMap::new(),
        }
    }

    /// Whether events are being held back for a watermark.
    fn is_merging(&self) -> bool {
        self.is_ordered && (self.live_tasks > 1 || !self.queues.is_empty())
    }

    fn hold(&mut self, task: TaskId, event: HeldEvent) {
        self.queues.entry(task).or_default().events.push_back(event);
    }

    /// `words` are whole records.
    pub fn hits(&mut self, task: TaskId, words: &[u64]) {
        if self.is_merging() {
            let words = words.to_vec();
            self.hold(task, HeldEvent::Hits { words, sent: 0 });
        } else {
            let timebase = self.timebase;
            self.observer.hits(task, Batch { words, timebase });
        }
    }

    pub fn changes(&mut self, task: TaskId, batch: &mut ChangeBatch) {
        if self.is_merging() {
            batch.expand(|whole| self.hits(task, whole.words));
        } else {
            self.observer.changes(task, batch);
        }
    }

    pub fn note(&mut self, task: TaskId, ticks: u64, note: Note) {
        let nanos = self.timebase.nanos(ticks);
        let is_end = matches!(note, Note::End { .. });
        if matches!(note, Note::Begin { .. }) {
            self.live_tasks += 1;
        }
        if self.is_merging() {
            let note = Box::new(note);
            self.hold(task, HeldEvent::Note { nanos, note });
        } else {
            self.observer.note(task, nanos, note);
        }
        if is_end {
            self.live_tasks = self.live_tasks.saturating_sub(1);
        }
    }

    /// Hands over, in time order, all that was held back up to the watermark `ticks`.
    pub fn release(&mut self, ticks: u64) {
        let timebase = self.timebase;
        let watermark = timebase.nanos(ticks);
        // Each task with the time of its next event, the earliest on top.
        let mut due = BinaryHeap::new();
        for (&task, queue) in &self.queues {
            if let Some(nanos) = queue.next_nanos(timebase) {
                due.push(Reverse((nanos, task)));
            }
        }
        while let Some(Reverse((nanos, task))) = due.pop()
            && nanos <= watermark
        {
            let limit = match due.peek() {
                Some(&Reverse((next_other, _))) => next_other.min(watermark),
                None => watermark,
            };
            let queue = self.queues.entry(task).or_default();
            queue.send_next(task, limit, timebase, self.observer);
            if let Some(nanos) = queue.next_nanos(timebase) {
                due.push(Reverse((nanos, task)));
            }
        }
        self.queues.retain(|_, queue| !queue.events.is_empty());
    }
}

impl HeldEvents {
    /// The time of the first event.
    fn next_nanos(&self, timebase: Timebase) -> Option<u64> {
        let words = match self.events.front()? {
            HeldEvent::Note { nanos, .. } => return Some(*nanos),
            HeldEvent::Hits { words, sent } => &words[*sent..],
        };
        let mut records = Batch { words, timebase };
        match records.next() {
            Some(Record::Stamp { nanos }) => Some(nanos),
            _ => Some(self.nanos),
        }
    }

    /// Sends one note, or the hits up to the first stamp later than `limit`.
    fn send_next(
        &mut self,
        task: TaskId,
        limit: u64,
        timebase: Timebase,
        observer: &mut dyn Observer,
    ) {
        match self.events.pop_front() {
            None => {}
            Some(HeldEvent::Note { nanos, note }) => {
                self.nanos = nanos;
                observer.note(task, nanos, *note);
            }
            Some(HeldEvent::Hits { words, sent }) => {
                let end = sent + self.words_up_to(&words[sent..], limit, timebase);
                let batch = Batch {
                    words: &words[sent..end],
                    timebase,
                };
                observer.hits(task, batch);
                if end < words.len() {
                    self.events.push_front(HeldEvent::Hits { words, sent: end });
                }
            }
        }
    }

    /// The number of words before the first stamp later than `limit`. Notes the last stamp in them.
    fn words_up_to(&mut self, words: &[u64], limit: u64, timebase: Timebase) -> usize {
        let mut rest = Batch { words, timebase };
        loop {
            let position = words.len() - rest.words.len();
            match rest.next() {
                Some(Record::Stamp { nanos }) if nanos > limit => return position,
                Some(Record::Stamp { nanos }) => self.nanos = nanos,
                Some(Record::Hit { .. }) => {}
                None => return words.len(),
            }
        }
    }
}

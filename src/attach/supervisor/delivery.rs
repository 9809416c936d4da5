//! Hands hits and notes to the observer, merged by time if it asks for that.
//!
//! Each task's events arrive in order, but tasks are drained one after another. So an observer that
//! needs one order gets nothing until the engine names a watermark: a time up to which every task
//! has been drained.

use crate::probe::Observer;
use crate::trace::note::Note;
use crate::trace::raw::{Batch, Record, TaskId, Timebase};
use crate::trace::shadow::{CellChange, ChangeBatch, Mirror, ShadowLayout, skip_record};
use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::rc::Rc;

type SharedMirror = Rc<RefCell<Mirror>>;

pub struct Delivery<'o> {
    pub observer: &'o mut dyn Observer,
    pub timebase: Timebase,
    pub shadow: ShadowLayout,
    is_ordered: bool,
    /// Tasks that have begun and not yet ended. One alone needs no merging.
    live_tasks: usize,
    queues: BTreeMap<TaskId, HeldEvents>,
}

/// The observer, with what is needed to make batches for it.
struct Recipient<'a> {
    observer: &'a mut dyn Observer,
    timebase: Timebase,
    shadow: &'a ShadowLayout,
}

impl Recipient<'_> {
    fn take_changes(self, task: TaskId, words: &[u64], mirror: &SharedMirror) {
        let mirror = &mut mirror.borrow_mut();
        // The task's next drain notes a gap.
        if mirror.is_lost {
            return;
        }
        let timebase = self.timebase;
        let mut batch = ChangeBatch::new(Batch { words, timebase }, self.shadow, mirror);
        self.observer.changes(task, &mut batch);
        mirror.is_lost = !batch.words.is_empty();
    }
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
        /// Set if they are the records of stubs.
        mirror: Option<SharedMirror>,
    },
    Mend {
        nanos: u64,
        changes: Vec<CellChange>,
        mirror: SharedMirror,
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
            shadow: ShadowLayout::default(),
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
            self.hold(
                task,
                HeldEvent::Hits {
                    words,
                    sent: 0,
                    mirror: None,
                },
            );
        } else {
            let timebase = self.timebase;
            self.observer.hits(task, Batch { words, timebase });
        }
    }

    /// `words` are whole records of stubs. They wait in this form, since whole captures may be thousands of times
    /// as large.
    pub fn changes(&mut self, task: TaskId, words: &[u64], mirror: &SharedMirror) {
        if self.is_merging() {
            let (words, mirror) = (words.to_vec(), Some(mirror.clone()));
            self.hold(
                task,
                HeldEvent::Hits {
                    words,
                    sent: 0,
                    mirror,
                },
            );
        } else {
            self.recipient().take_changes(task, words, mirror);
        }
    }

    /// Applies the changes of an abandoned stub, after all that has come before `ticks`.
    pub fn mend(
        &mut self,
        task: TaskId,
        ticks: u64,
        changes: Vec<CellChange>,
        mirror: &SharedMirror,
    ) {
        if self.is_merging() {
            let (nanos, mirror) = (self.timebase.nanos(ticks), mirror.clone());
            self.hold(
                task,
                HeldEvent::Mend {
                    nanos,
                    changes,
                    mirror,
                },
            );
        } else {
            mirror.borrow_mut().mend(&changes, &self.shadow);
        }
    }

    fn recipient(&mut self) -> Recipient<'_> {
        Recipient {
            observer: self.observer,
            timebase: self.timebase,
            shadow: &self.shadow,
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
            let recipient = Recipient {
                observer: self.observer,
                timebase,
                shadow: &self.shadow,
            };
            queue.send_next(task, limit, recipient);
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
            HeldEvent::Note { nanos, .. } | HeldEvent::Mend { nanos, .. } => return Some(*nanos),
            HeldEvent::Hits { words, sent, .. } => &words[*sent..],
        };
        let mut records = Batch { words, timebase };
        match records.next() {
            Some(Record::Stamp { nanos }) => Some(nanos),
            _ => Some(self.nanos),
        }
    }

    /// Sends one note, or the hits up to the first stamp later than `limit`.
    fn send_next(&mut self, task: TaskId, limit: u64, recipient: Recipient) {
        let timebase = recipient.timebase;
        match self.events.pop_front() {
            None => {}
            Some(HeldEvent::Note { nanos, note }) => {
                self.nanos = nanos;
                recipient.observer.note(task, nanos, *note);
            }
            Some(HeldEvent::Mend {
                changes, mirror, ..
            }) => {
                mirror.borrow_mut().mend(&changes, recipient.shadow);
            }
            Some(HeldEvent::Hits {
                words,
                sent,
                mirror,
            }) => {
                let unsent = Batch {
                    words: &words[sent..],
                    timebase,
                };
                let end = sent + self.words_up_to(unsent, mirror.is_some(), limit);
                let due = &words[sent..end];
                match &mirror {
                    Some(mirror) => recipient.take_changes(task, due, mirror),
                    None => recipient.observer.hits(
                        task,
                        Batch {
                            words: due,
                            timebase,
                        },
                    ),
                }
                if end < words.len() {
                    self.events.push_front(HeldEvent::Hits {
                        words,
                        sent: end,
                        mirror,
                    });
                }
            }
        }
    }

    /// The number of words before the first stamp later than `limit`. Notes the last stamp in them.
    fn words_up_to(&mut self, all: Batch, is_from_stubs: bool, limit: u64) -> usize {
        let mut rest = all;
        while !rest.words.is_empty() {
            let position = all.words.len() - rest.words.len();
            let stamp = if is_from_stubs {
                skip_record(&mut rest.words).map(|ticks| all.timebase.nanos(ticks))
            } else {
                match rest.next() {
                    Some(Record::Stamp { nanos }) => Some(nanos),
                    Some(Record::Hit { .. }) => None,
                    None => break,
                }
            };
            match stamp {
                Some(nanos) if nanos > limit => return position,
                Some(nanos) => self.nanos = nanos,
                None => {}
            }
        }
        all.words.len()
    }
}

//! Hands hits and notes to the observer, merged by time if it asks for that.
//!
//! Each task's events arrive in order, but tasks are drained one after another. So an observer that needs one order
//! gets nothing until the engine names a watermark: a time up to which every task has been drained.

use crate::base::LoadBias;
use crate::dwarf::Module;
use crate::probe::{Armed, Needs, Observer, Process};
use crate::trace::note::Note;
use crate::trace::raw::{Batch, Record, SiteId, TaskId, Timebase};
use crate::vars::plan::Plan;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::sync::Arc;

pub struct Delivery<'o> {
    pub observer: &'o mut dyn Observer,
    pub timebase: Timebase,
    ordered: bool,
    /// Tasks that have begun and not yet ended. One alone needs no merging.
    live: usize,
    queues: BTreeMap<TaskId, Queue>,
}

#[derive(Default)]
struct Queue {
    items: VecDeque<Item>,
    /// The time of the last event that was handed over.
    nanos: u64,
}

enum Item {
    Hits { words: Vec<u64>, sent: usize },
    Note(u64, Note),
}

impl<'o> Delivery<'o> {
    pub fn new(observer: &'o mut dyn Observer, timebase: Timebase) -> Delivery<'o> {
        let ordered = observer.needs().ordered;
        Delivery {
            observer,
            timebase,
            ordered,
            live: 0,
            queues: BTreeMap::new(),
        }
    }

    /// After a panic the observer may be broken, and must not keep us from letting the target go.
    pub fn mute(&mut self) {
        self.observer = Box::leak(Box::new(Mute));
    }

    /// Whether events are being held back for a watermark.
    pub fn is_merging(&self) -> bool {
        self.ordered && (self.live > 1 || !self.queues.is_empty())
    }

    /// `words` are whole records.
    pub fn hits(&mut self, task: TaskId, words: &[u64]) {
        if self.is_merging() {
            self.queues
                .entry(task)
                .or_default()
                .items
                .push_back(Item::Hits {
                    words: words.to_vec(),
                    sent: 0,
                });
        } else {
            self.observer.hits(
                task,
                Batch {
                    words,
                    timebase: self.timebase,
                },
            );
        }
    }

    pub fn note(&mut self, task: TaskId, ticks: u64, note: Note) {
        let nanos = self.timebase.nanos(ticks);
        let (begins, ends) = (
            matches!(note, Note::Begin { .. }),
            matches!(note, Note::End { .. }),
        );
        self.live += usize::from(begins);
        if self.is_merging() {
            self.queues
                .entry(task)
                .or_default()
                .items
                .push_back(Item::Note(nanos, note));
        } else {
            self.observer.note(task, nanos, note);
        }
        self.live = self.live.saturating_sub(usize::from(ends));
    }

    /// Hands over, in time order, all that was held back up to the watermark `ticks`.
    pub fn release(&mut self, ticks: u64) {
        let (timebase, watermark) = (self.timebase, self.timebase.nanos(ticks));
        let head = |task: TaskId, queue: &Queue| {
            queue
                .next_nanos(timebase)
                .filter(|&nanos| nanos <= watermark)
                .map(|nanos| Reverse((nanos, task)))
        };
        let mut heads: BinaryHeap<_> = self
            .queues
            .iter()
            .filter_map(|(&task, queue)| head(task, queue))
            .collect();
        while let Some(Reverse((_, task))) = heads.pop() {
            let limit = heads.peek().map_or(watermark, |Reverse((nanos, _))| *nanos);
            if let Some(queue) = self.queues.get_mut(&task) {
                queue.send_next(task, limit, timebase, self.observer);
                heads.extend(head(task, queue));
            }
        }
        self.queues.retain(|_, queue| !queue.items.is_empty());
    }
}

struct Mute;

impl Observer for Mute {
    fn needs(&self) -> Needs {
        Needs::default()
    }

    fn sites(&mut self, _: &Process, _: &Arc<Module>, _: LoadBias) -> Arc<[Armed]> {
        Arc::default()
    }

    fn plan(&mut self, _: SiteId) -> Arc<Plan> {
        Arc::default()
    }

    fn hits(&mut self, _: TaskId, _: Batch<'_>) {}

    fn note(&mut self, _: TaskId, _: u64, _: Note) {}

    fn tick(&mut self, _: u64) -> Option<u64> {
        None
    }

    fn is_done(&self) -> bool {
        true
    }
}

impl Queue {
    fn next_nanos(&self, timebase: Timebase) -> Option<u64> {
        Some(match self.items.front()? {
            Item::Note(nanos, _) => *nanos,
            Item::Hits { words, sent } => match (Batch {
                words: &words[*sent..],
                timebase,
            })
            .next()
            {
                Some(Record::Stamp { nanos }) => nanos,
                _ => self.nanos,
            },
        })
    }

    /// Sends one note, or the hits up to the first stamp later than `limit`.
    fn send_next(
        &mut self,
        task: TaskId,
        limit: u64,
        timebase: Timebase,
        observer: &mut dyn Observer,
    ) {
        match self.items.pop_front() {
            None => {}
            Some(Item::Note(nanos, note)) => {
                self.nanos = nanos;
                observer.note(task, nanos, note);
            }
            Some(Item::Hits { words, sent }) => {
                let mut rest = Batch {
                    words: &words[sent..],
                    timebase,
                };
                let end = loop {
                    let position = words.len() - rest.words.len();
                    match rest.next() {
                        Some(Record::Stamp { nanos }) if nanos > limit => break position,
                        Some(Record::Stamp { nanos }) => self.nanos = nanos,
                        Some(Record::Hit { .. }) => {}
                        None => break words.len(),
                    }
                };
                observer.hits(
                    task,
                    Batch {
                        words: &words[sent..end],
                        timebase,
                    },
                );
                if end < words.len() {
                    self.items.push_front(Item::Hits { words, sent: end });
                }
            }
        }
    }
}

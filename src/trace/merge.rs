//! All tasks' streams as one, in time order.
//!
//! Items of one time keep together, and the older task goes first, so a `Spawn` precedes the child's `Begin`. A
//! stream is opened when its task begins and dropped when it ends, so memory follows the number of live tasks.

use super::reader::{RecordedTask, Trace};
use super::stream::{Found, Stream, StreamItem};
use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Past this much in the blocks of waiting streams, more are decoded again at their turn.
const MAX_HELD_BYTES: usize = 512 << 20;

struct Lane<'t> {
    stream: Stream<'t>,
    /// What the stream has come to, and has not yet handed out.
    found: Found,
    is_unloaded: bool,
}

pub struct Merged<'t> {
    trace: &'t Trace,
    tasks: Vec<&'t RecordedTask>,
    lanes: Vec<Option<Box<Lane<'t>>>>,
    /// The time of each waiting lane's next item, and its index.
    waiting: BinaryHeap<Reverse<(u64, usize)>>,
    current: Option<usize>,
    held_bytes: usize,
}

impl Trace {
    pub fn merged<'t>(&'t self, tasks: impl IntoIterator<Item = &'t RecordedTask>) -> Merged<'t> {
        let tasks: Vec<&RecordedTask> = tasks.into_iter().collect();
        let starts = tasks
            .iter()
            .map(|task| task.facts.first().map_or(0, |begin| begin.nanos));
        let waiting = starts.zip(0..).map(Reverse).collect();
        Merged {
            trace: self,
            lanes: tasks.iter().map(|_| None).collect(),
            tasks,
            waiting,
            current: None,
            held_bytes: 0,
        }
    }
}

impl<'t> Merged<'t> {
    /// The next item, and its stream, which knows its task and time.
    pub fn next(&mut self) -> Option<(&Stream<'t>, StreamItem<'_>)> {
        let index = self.choose()?;
        self.current = Some(index);
        let lane = self.lanes[index].as_ref()?;
        Some((&lane.stream, lane.stream.item(lane.found)))
    }

    fn choose(&mut self) -> Option<usize> {
        if let Some(index) = self.current.take()
            && let Some(nanos) = self.advance(index)
        {
            if self
                .waiting
                .peek()
                .is_none_or(|&Reverse(other)| (nanos, index) < other)
            {
                return Some(index);
            }
            self.waiting.push(Reverse((nanos, index)));
            let lane = self.lanes[index].as_mut()?;
            if self.held_bytes > MAX_HELD_BYTES && lane.stream.block_bytes() > 0 {
                lane.stream.unload();
                lane.is_unloaded = true;
            }
            self.held_bytes += lane.stream.block_bytes();
        }
        loop {
            let Reverse((_, index)) = self.waiting.pop()?;
            if let Some(lane) = &mut self.lanes[index] {
                self.held_bytes -= lane.stream.block_bytes();
                if std::mem::take(&mut lane.is_unloaded) {
                    lane.stream.reload();
                    if lane.stream.block_bytes() == 0 {
                        lane.found = lane.stream.damaged();
                    }
                }
            } else {
                let mut stream = self.trace.stream(self.tasks[index]);
                let Some(found) = stream.advance() else {
                    continue;
                };
                self.lanes[index] = Some(Box::new(Lane {
                    stream,
                    found,
                    is_unloaded: false,
                }));
            }
            return Some(index);
        }
    }

    fn advance(&mut self, index: usize) -> Option<u64> {
        let lane = self.lanes[index].as_mut()?;
        let Some(found) = lane.stream.advance() else {
            self.lanes[index] = None;
            return None;
        };
        lane.found = found;
        Some(lane.stream.nanos())
    }
}

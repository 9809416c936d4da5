//! All tasks' streams as one, in time order.
//!
//! Items of one time keep together, and the older task goes first, so a `Spawn` precedes the
//! child's `Begin`. A stream is opened when its task begins and dropped when it ends, so memory
//! follows the number of live tasks.

use super::reader::Trace;
use super::stream::{ItemRef, Stream, StreamItem};
use super::tasks::RecordedTask;
use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Once the blocks of waiting streams take this much memory, further ones are freed while they
/// wait, and decoded again when they are needed.
const MAX_HELD_BYTES: usize = 512 << 20;

/// The stream of a task that has begun and not yet ended.
struct OpenStream<'t> {
    stream: Stream<'t>,
    /// What the stream has come to, and has not yet handed out.
    pending: ItemRef,
    is_unloaded: bool,
}

/// Orders the tasks: by the time of the next item, and then by age.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct NextItem {
    nanos: u64,
    task: usize,
}

pub struct Merged<'t> {
    trace: &'t Trace,
    tasks: Vec<&'t RecordedTask>,
    /// By index into `tasks`.
    streams: Vec<Option<Box<OpenStream<'t>>>>,
    waiting: BinaryHeap<Reverse<NextItem>>,
    /// The task of the last item. It is not among the waiting ones.
    current: Option<usize>,
    held_bytes: usize,
}

impl Trace {
    pub fn merged<'t>(&'t self, tasks: impl IntoIterator<Item = &'t RecordedTask>) -> Merged<'t> {
        let tasks: Vec<&RecordedTask> = tasks.into_iter().collect();
        let mut waiting = BinaryHeap::new();
        for (index, task) in tasks.iter().enumerate() {
            let nanos = task.facts.first().map_or(0, |begin| begin.nanos);
            waiting.push(Reverse(NextItem { nanos, task: index }));
        }
        Merged {
            trace: self,
            streams: tasks.iter().map(|_| None).collect(),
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
        let task = self.choose_task()?;
        self.current = Some(task);
        let open = self.streams[task].as_ref()?;
        Some((&open.stream, open.stream.item(open.pending)))
    }

    fn choose_task(&mut self) -> Option<usize> {
        if let Some(task) = self.current.take()
            && let Some(next) = self.advance(task)
        {
            let earliest_other = self.waiting.peek();
            if earliest_other.is_none_or(|&Reverse(other)| next < other) {
                return Some(task);
            }
            self.put_to_wait(next);
        }
        loop {
            let Reverse(NextItem { task, .. }) = self.waiting.pop()?;
            if self.wake(task) {
                return Some(task);
            }
        }
    }

    /// Drops the stream if it has ended.
    fn advance(&mut self, task: usize) -> Option<NextItem> {
        let open = self.streams[task].as_mut()?;
        let Some(item) = open.stream.advance() else {
            self.streams[task] = None;
            return None;
        };
        open.pending = item;
        let nanos = open.stream.nanos();
        Some(NextItem { nanos, task })
    }

    fn put_to_wait(&mut self, next: NextItem) {
        self.waiting.push(Reverse(next));
        let Some(open) = &mut self.streams[next.task] else {
            return;
        };
        if self.held_bytes > MAX_HELD_BYTES && open.stream.block_bytes() > 0 {
            open.stream.unload();
            open.is_unloaded = true;
        }
        self.held_bytes += open.stream.block_bytes();
    }

    /// Makes a task's next item ready. Returns false if it has none.
    fn wake(&mut self, task: usize) -> bool {
        if let Some(open) = &mut self.streams[task] {
            self.held_bytes -= open.stream.block_bytes();
            if open.is_unloaded {
                open.is_unloaded = false;
                if let Some(gap) = open.stream.reload() {
                    open.pending = gap;
                }
            }
            return true;
        }
        let mut stream = self.trace.stream(self.tasks[task]);
        let Some(pending) = stream.advance() else {
            return false;
        };
        self.streams[task] = Some(Box::new(OpenStream {
            stream,
            pending,
            is_unloaded: false,
        }));
        true
    }
}

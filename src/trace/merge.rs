//! All tasks' streams as one, in time order.
//!
//! Items of one time keep together, and the older task goes first, so a `Spawn` precedes the
//! child's `Begin`. A stream is opened when its task begins and dropped when it ends, so memory
//! follows the number of live tasks.

use super::index::Moment;
use super::position::EventPosition;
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

pub struct Merged<'t> {
    trace: &'t Trace,
    tasks: Vec<&'t RecordedTask>,
    /// By index into `tasks`.
    streams: Vec<Option<Box<OpenStream<'t>>>>,
    waiting: BinaryHeap<Reverse<Moment>>,
    /// The task of the last item. It is not among the waiting ones.
    current: Option<usize>,
    held_bytes: usize,
    /// The events before the last item, and those with it.
    earlier_events: u64,
    events: u64,
    /// The last item is to be handed out again.
    repeats: bool,
}

impl Trace {
    pub fn merged<'t>(&'t self, tasks: impl IntoIterator<Item = &'t RecordedTask>) -> Merged<'t> {
        let tasks: Vec<&RecordedTask> = tasks.into_iter().collect();
        let mut waiting = BinaryHeap::new();
        for (index, task) in tasks.iter().enumerate() {
            let nanos = task.first_nanos();
            waiting.push(Reverse(Moment { nanos, task: index }));
        }
        Merged {
            trace: self,
            streams: tasks.iter().map(|_| None).collect(),
            tasks,
            waiting,
            current: None,
            held_bytes: 0,
            earlier_events: 0,
            events: 0,
            repeats: false,
        }
    }

    /// All tasks, from the item that has the event with this number. From 1, that is from the start.
    pub fn merged_from(&self, number: u64) -> Merged<'_> {
        let mut merged = self.merged(self.tasks());
        if number <= 1 {
            return merged;
        }
        if let Some((moment, checkpoint)) = self.checkpoint_within(number - 1) {
            merged.waiting.clear();
            for (order, task) in self.tasks().iter().enumerate() {
                let is_before = |nanos| Moment { nanos, task: order } < moment;
                if order == moment.task {
                    merged.resume(order, self.stream_from(task, Some(checkpoint)), moment);
                } else if !is_before(task.first_nanos()) {
                    let nanos = task.first_nanos();
                    merged.waiting.push(Reverse(Moment { nanos, task: order }));
                } else if is_before(self.last_nanos_of(task)) {
                    merged.events = merged.events.wrapping_add(self.events_of(task));
                } else {
                    let nearest = self.checkpoints(task).last_that(|it| is_before(it.nanos));
                    merged.resume(order, self.stream_from(task, nearest), moment);
                }
            }
        }
        while merged.events < number && merged.next().is_some() {}
        merged.repeats = merged.events >= number;
        merged
    }

    /// `None` if there is no event with this number.
    pub fn position_of(&self, number: u64) -> Option<EventPosition> {
        let mut merged = self.merged_from(number);
        loop {
            let mut position = merged.next()?.0.position();
            if merged.events >= number {
                let within_item = number.checked_sub(merged.number())?;
                position.index = position.index.wrapping_add(within_item);
                return Some(position);
            }
        }
    }
}

impl<'t> Merged<'t> {
    /// The next item, and its stream, which knows its task and time.
    pub fn next(&mut self) -> Option<(&Stream<'t>, StreamItem<'_>)> {
        let (_, stream, item) = self.next_numbered()?;
        Some((stream, item))
    }

    /// The same, with the number of the item's first event, or else of the next event to come. That
    /// holds only if all tasks are merged.
    #[inline]
    pub fn next_numbered(&mut self) -> Option<(u64, &Stream<'t>, StreamItem<'_>)> {
        if !std::mem::take(&mut self.repeats) {
            self.current = self.choose_task();
            let stream = &self.streams[self.current?].as_ref()?.stream;
            let events = stream.events().wrapping_sub(stream.position().index);
            self.earlier_events = self.events;
            self.events = self.events.wrapping_add(events);
        }
        let open = self.streams[self.current?].as_ref()?;
        Some((self.number(), &open.stream, open.stream.item(open.pending)))
    }

    fn number(&self) -> u64 {
        self.earlier_events.wrapping_add(1)
    }

    /// Reads a task on to its first item that is not before `moment`, and has it wait there.
    fn resume(&mut self, task: usize, mut stream: Stream<'t>, moment: Moment) {
        while let Some(pending) = stream.advance() {
            let next = Moment {
                nanos: stream.nanos(),
                task,
            };
            if next >= moment {
                self.events = self.events.wrapping_add(stream.position().index);
                self.streams[task] = Some(Box::new(OpenStream {
                    stream,
                    pending,
                    is_unloaded: false,
                }));
                return self.put_to_wait(next);
            }
        }
        self.events = self.events.wrapping_add(stream.events());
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
            let Reverse(Moment { task, .. }) = self.waiting.pop()?;
            if self.wake(task) {
                return Some(task);
            }
        }
    }

    /// Drops the stream if it has ended.
    fn advance(&mut self, task: usize) -> Option<Moment> {
        let open = self.streams[task].as_mut()?;
        let Some(item) = open.stream.advance() else {
            self.streams[task] = None;
            return None;
        };
        open.pending = item;
        let nanos = open.stream.nanos();
        Some(Moment { nanos, task })
    }

    fn put_to_wait(&mut self, next: Moment) {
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

//! Random access: from an event's number to its position, and back.
//!
//! Events are numbered in the order of `Merged`, which is by time, then by the age of the task, and
//! then by index. So an event's number is its own index plus, for every other task, how many events
//! that has had by then. A task that has ended by then is counted whole, and one that is running is read
//! from its last checkpoint before that time.
//!
//! A recording stores checkpoints up to the end of each task. Where they are missing, as in a trace that
//! was cut short or that an early release wrote, the rest of the task is read once to make them.

use super::checkpoint::{self, Checkpoint};
use super::position::{EventPosition, SiteSet};
use super::reader::Trace;
use super::stream::{ItemRef, Stream};
use super::tasks::{RecordedTask, TaskIndex};
use rayon::prelude::*;

/// A moment in the order of all events. Of those at `nanos`, it follows all of older tasks, and
/// precedes all of younger ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Moment {
    pub nanos: u64,
    /// A place in `Trace::tasks`.
    pub task: usize,
}

/// All the checkpoints of one task, in order.
#[derive(Clone, Copy)]
pub(super) struct Checkpoints<'t> {
    stored: &'t [Checkpoint],
    later: &'t [Checkpoint],
}

impl<'t> Checkpoints<'t> {
    pub fn get(self, index: usize) -> Option<&'t Checkpoint> {
        let later = || self.later.get(index - self.stored.len());
        self.stored.get(index).or_else(later)
    }

    /// How many of them pass a test that the earlier ones pass and the later ones fail.
    pub fn count_while(self, passes: impl Fn(&Checkpoint) -> bool) -> usize {
        self.stored.partition_point(&passes) + self.later.partition_point(&passes)
    }

    /// The last of those that `count_while` counts.
    pub fn last_that(self, passes: impl Fn(&Checkpoint) -> bool) -> Option<&'t Checkpoint> {
        self.get(self.count_while(passes).checked_sub(1)?)
    }

    pub fn iter(self) -> impl Iterator<Item = &'t Checkpoint> {
        self.stored.iter().chain(self.later)
    }
}

impl Trace {
    /// How many events all tasks have, which is the number of the last.
    pub fn event_count(&self) -> u64 {
        // Indexing a child waits for its parent's frames, but never for the pool of threads.
        let counts = self.tasks().par_iter().map(|task| self.events_of(task));
        counts.reduce(|| 0, u64::saturating_add)
    }

    pub fn events_of(&self, task: &RecordedTask) -> u64 {
        self.task_index(task).events
    }

    /// The time of a task's last item.
    pub fn last_nanos_of(&self, task: &RecordedTask) -> u64 {
        self.task_index(task).last_nanos
    }

    /// A stream that has yet to come to the event with this index, and is not far from it.
    pub fn stream_before<'t>(&'t self, task: &'t RecordedTask, index: u64) -> Stream<'t> {
        if index == 0 {
            return self.stream(task);
        }
        self.stream_from(
            task,
            self.checkpoints(task).last_that(|it| it.events <= index),
        )
    }

    /// The numbers of the events at these positions.
    pub fn numbers(&self, positions: &[EventPosition]) -> Vec<u64> {
        let moment = |position: &EventPosition| Moment {
            nanos: position.nanos,
            task: self.order_of(position.task).unwrap_or_default(),
        };
        let mut in_order: Vec<(Moment, usize)> = positions.iter().map(moment).zip(0..).collect();
        in_order.sort_unstable();
        let mut numbers: Vec<u64> = positions
            .iter()
            .map(|it| it.index.saturating_add(1))
            .collect();
        for (order, task) in self.tasks().iter().enumerate() {
            let mut reader = None;
            for &(moment, at) in in_order.iter().filter(|(it, _)| it.task != order) {
                let earlier = self.events_before(task, order, moment, &mut reader);
                numbers[at] = numbers[at].saturating_add(earlier);
            }
        }
        numbers
    }

    /// How many events `task` has had when another task has the event at `position`.
    pub fn events_by(&self, task: &RecordedTask, position: EventPosition) -> u64 {
        let order = |id| self.order_of(id).unwrap_or_default();
        let moment = Moment {
            nanos: position.nanos,
            task: order(position.task),
        };
        self.events_before(task, order(task.id), moment, &mut None)
    }

    /// `reader` is kept between calls, whose moments must not go back. It has just read an item that is
    /// not before the last of them.
    fn events_before<'t>(
        &'t self,
        task: &'t RecordedTask,
        order: usize,
        moment: Moment,
        reader: &mut Option<Stream<'t>>,
    ) -> u64 {
        let is_before = |nanos| Moment { nanos, task: order } < moment;
        if !is_before(task.first_nanos()) {
            return 0;
        }
        if is_before(self.last_nanos_of(task)) {
            return self.events_of(task);
        }
        let nearest = self.checkpoints(task).last_that(|it| is_before(it.nanos));
        reader.take_if(|stream| nearest.is_some_and(|it| it.events > stream.events()));
        let stream = reader.get_or_insert_with(|| self.stream_from(task, nearest));
        while is_before(stream.nanos()) {
            if stream.advance().is_none() {
                return stream.events();
            }
        }
        stream.position().index
    }

    pub(super) fn checkpoints<'t>(&self, task: &'t RecordedTask) -> Checkpoints<'t> {
        Checkpoints {
            stored: &task.checkpoints,
            later: &self.task_index(task).later_checkpoints,
        }
    }

    fn task_index<'t>(&self, task: &'t RecordedTask) -> &'t TaskIndex {
        task.index.get_or_init(|| self.read_rest_of(task))
    }

    fn read_rest_of(&self, task: &RecordedTask) -> TaskIndex {
        let mut stream = self.stream_from(task, task.checkpoints.last());
        let so_far = |stream: &Stream| stream.hits().wrapping_add(stream.events());
        let mut at_checkpoint = so_far(&stream);
        let mut sites = SiteSet::default();
        let mut later_checkpoints = Vec::new();
        let mut last_nanos = stream.nanos();
        while let Some(item) = stream.advance() {
            if let ItemRef::Hit(site, _) = item {
                sites.insert(site);
            }
            last_nanos = stream.nanos();
            // Other items may stand for blocks that are missing, after the one that has ended.
            if matches!(item, ItemRef::Hit(..) | ItemRef::Note(_))
                && let Some(block) = stream.finished_block()
                && let distance = so_far(&stream).wrapping_sub(at_checkpoint)
                && checkpoint::is_due(distance, stream.frames().count())
            {
                later_checkpoints.push(stream.checkpoint(block, std::mem::take(&mut sites)));
                at_checkpoint = so_far(&stream);
            }
        }
        TaskIndex {
            later_checkpoints,
            events: stream.events(),
            last_nanos,
        }
    }

    /// The last checkpoint of any task before which there are surely no more than so many events in
    /// all, and its moment.
    pub(super) fn checkpoint_within(&self, events: u64) -> Option<(Moment, &Checkpoint)> {
        self.event_count();
        // Each stretch between two checkpoints, by the moment at which it starts.
        let mut stretches = Vec::new();
        for (order, task) in self.tasks().iter().enumerate() {
            let checkpoints = self.checkpoints(task);
            let starts = [None].into_iter().chain(checkpoints.iter().map(Some));
            let ends = checkpoints.iter().map(|it| it.events);
            for (start, end) in starts.zip(ends.chain([self.events_of(task)])) {
                let nanos = start.map_or(task.first_nanos(), |it| it.nanos);
                let len = end.saturating_sub(start.map_or(0, |it| it.events));
                stretches.push((Moment { nanos, task: order }, start, len));
            }
        }
        stretches.sort_by_key(|&(moment, ..)| moment);
        let mut most_so_far = 0u64;
        let mut found = None;
        for (moment, start, len) in stretches {
            if most_so_far > events {
                break;
            }
            if let Some(checkpoint) = start {
                found = Some((moment, checkpoint));
            }
            most_so_far = most_so_far.saturating_add(len);
        }
        found
    }
}

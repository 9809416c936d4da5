//! Which events of two runs pair, kept so that a reader can move about in both at once.

use crate::base::{Pair, Side};
use crate::trace::raw::TaskId;
use rustc_hash::FxHashMap;

/// Each takes 24 bytes, once for each side. Runs that part more often have little to show side by side.
const MAX_STRETCHES: usize = 1 << 20;

/// Events that pair one by one, from these indexes on.
#[derive(Clone, Copy)]
struct PairedStretch {
    first: Pair<u64>,
    len: u64,
}

#[derive(Clone)]
struct PairedTask {
    other: TaskId,
    stretches: Vec<PairedStretch>,
}

/// The event of the other run that goes with one.
pub struct Counterpart {
    pub task: TaskId,
    pub index: u64,
    /// If not, the runs are apart there, and this is the last event before that which pairs.
    pub is_paired: bool,
}

#[derive(Default)]
pub struct Alignment {
    by_task: Pair<FxHashMap<TaskId, PairedTask>>,
    /// Those of the tasks that are being aligned.
    stretches: Vec<PairedStretch>,
    is_apart: bool,
    count: usize,
}

impl Alignment {
    /// Takes the indexes of the next events that pair.
    #[inline]
    pub(in crate::diff) fn add(&mut self, indexes: Pair<u64>) {
        if let Some(last) = self.stretches.last_mut()
            && !self.is_apart
            && let Some(offset) = indexes.good.checked_sub(last.first.good)
            && indexes.bad.checked_sub(last.first.bad) == Some(offset)
        {
            last.len = offset + 1;
        } else if self.count < MAX_STRETCHES {
            self.stretches.push(PairedStretch {
                first: indexes,
                len: 1,
            });
            self.count += 1;
            self.is_apart = false;
        }
    }

    /// Events that do not pair come next.
    pub(in crate::diff) fn part(&mut self) {
        self.is_apart = true;
    }

    pub(in crate::diff) fn finish_tasks(&mut self, tasks: Pair<TaskId>) {
        let mut stretches = std::mem::take(&mut self.stretches);
        for side in Side::BOTH {
            // Signal handlers are aligned after the rest.
            stretches.sort_by_key(|stretch| stretch.first[side]);
            let paired = PairedTask {
                other: tasks[side.other()],
                stretches: stretches.clone(),
            };
            self.by_task[side].insert(tasks[side], paired);
        }
    }

    /// Whether some events that pair are not in it.
    pub fn is_full(&self) -> bool {
        self.count == MAX_STRETCHES
    }

    /// `None` if the other run has no such task.
    pub fn counterpart(&self, side: Side, task: TaskId, index: u64) -> Option<Counterpart> {
        let PairedTask { other, stretches } = self.by_task[side].get(&task)?;
        let mut counterpart = Counterpart {
            task: *other,
            index: 0,
            is_paired: false,
        };
        let begun = &stretches[..stretches.partition_point(|it| it.first[side] <= index)];
        if let Some(stretch) = begun.last() {
            let offset = index - stretch.first[side];
            counterpart.index = stretch.first[side.other()] + offset.min(stretch.len - 1);
            counterpart.is_paired = offset < stretch.len;
        }
        Some(counterpart)
    }
}

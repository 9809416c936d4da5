//! Keeps the notes of mappings from filling a flight recorder, which never drops them.
//!
//! Readers use those notes only to tell whether a number is an address. So it is enough to note each stretch of the
//! address space once.

use crate::trace::note::{Mapping, Note};
use crate::trace::raw::TaskId;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// Anonymous mappings are widened to multiples of this, so that a process whose memory grows slowly needs few notes.
const GRAIN: u64 = 1 << 20;

#[derive(Default)]
pub struct NotedMappings {
    pid_of: FxHashMap<TaskId, i32>,
    /// By pid: the end of each noted stretch by its start. No two touch.
    noted: FxHashMap<i32, BTreeMap<u64, u64>>,
}

impl NotedMappings {
    /// Takes any note, and returns what is worth keeping of it.
    pub fn filter(&mut self, task: TaskId, note: Note) -> Option<Note> {
        let pid = self.pid_of.get(&task).copied().unwrap_or_default();
        match note {
            Note::Begin { pid, .. } => _ = self.pid_of.insert(task, pid),
            Note::Exec { .. } => _ = self.noted.remove(&pid),
            Note::End { last, .. } => {
                self.pid_of.remove(&task);
                if last {
                    self.noted.remove(&pid);
                }
            }
            Note::Mapped(mut mappings) => {
                let noted = self.noted.entry(pid).or_default();
                mappings.retain_mut(|mapping| add(noted, mapping));
                return (!mappings.is_empty()).then_some(Note::Mapped(mappings));
            }
            _ => {}
        }
        Some(note)
    }
}

/// Returns whether any of the mapping is new.
fn add(noted: &mut BTreeMap<u64, u64>, mapping: &mut Mapping) -> bool {
    let nearest = noted.range(..=mapping.start).next_back();
    if nearest.is_some_and(|(_, &end)| mapping.end <= end) {
        return false;
    }
    if mapping.name.is_empty() {
        mapping.start -= mapping.start % GRAIN;
        mapping.end = mapping
            .end
            .checked_next_multiple_of(GRAIN)
            .unwrap_or(mapping.end);
    }
    let (mut start, mut end) = (mapping.start, mapping.end);
    while let Some((&other_start, &other_end)) = noted.range(..=end).next_back()
        && other_end >= start
    {
        noted.remove(&other_start);
        (start, end) = (start.min(other_start), end.max(other_end));
    }
    noted.insert(start, end);
    true
}

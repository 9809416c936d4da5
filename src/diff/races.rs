//! Sets aside the differences that come only from the order in which threads ran.
//!
//! Two signs are trusted. Several threads see the same memory differ, each in another way, as with a shared counter.
//! Or part of a struct comes to differ with no statement of the thread naming it, and always agrees again later, as
//! when one run has merely seen another thread's result sooner. Neither is known until all tasks have been read.

use super::ledger::{Entry, EntryId};
use super::report::Certainty;
use rustc_hash::FxHashMap;

const MAX_CELLS: usize = 1 << 16;

/// A process, an address in it, and the name of the part there.
pub type Cell = (i32, u64, String);

/// What an entry's value has to do with other threads.
#[derive(Default)]
pub struct Sharing {
    pub cell: Option<Cell>,
    /// It is part of a struct or array, and the statement to blame does not name it.
    pub changed_unasked: bool,
    /// How often the runs came to agree on it again.
    pub healed: u64,
}

#[derive(Default)]
pub struct Races {
    /// The first thread to see each cell differ, a digest of what it saw, and whether others saw something else.
    cells: FxHashMap<Cell, (i32, u64, bool)>,
}

impl Races {
    pub fn see(&mut self, cell: &Cell, thread: i32, values: u64) {
        if let Some((first, seen, is_racy)) = self.cells.get_mut(cell) {
            *is_racy |= *first != thread && *seen != values;
        } else if self.cells.len() < MAX_CELLS {
            self.cells.insert(cell.clone(), (thread, values, false));
        }
    }

    /// Removes the racy entries and those that are seen to follow from them alone, and returns them.
    pub fn remove(&self, entries: &mut Vec<Entry>) -> Vec<Entry> {
        let (mut removed, mut places) = (Vec::new(), Vec::<Option<EntryId>>::new());
        for mut entry in std::mem::take(entries) {
            let Sharing { cell, changed_unasked, healed } = &entry.sharing;
            let is_shared = cell.as_ref().and_then(|cell| self.cells.get(cell)).is_some_and(|&(.., is_racy)| is_racy);
            let observed = || entry.reasons.iter().filter(|reason| reason.certainty == Certainty::Observed);
            let follows = observed().next().is_some() && observed().all(|reason| places[reason.from].is_none());
            if entry.reveals.is_none() && (is_shared || follows || *changed_unasked && *healed >= entry.finding.count) {
                places.push(None);
                removed.push(entry);
            } else {
                entry.reasons.retain_mut(|reason| places[reason.from].inspect(|&place| reason.from = place).is_some());
                places.push(Some(entries.len()));
                entries.push(entry);
            }
        }
        removed
    }
}

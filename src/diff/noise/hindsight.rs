//! Sets aside the findings that can be seen to be noise only once both runs have been read to the end.
//!
//! **Races.** Several threads see the same memory differ, each in another way, as with a shared counter. Or part of a
//! struct comes to differ with no statement of the thread naming it, and always agrees again later, as when one run has
//! merely seen another thread's result sooner.
//!
//! **Twins.** If the runs were given the same, were told the same and ended alike, then no difference between them was
//! caused from outside. What only looked like noise is then taken to be so. So is whatever differs in a source file
//! that further runs showed to be unstable, since a few runs never show all the ways in which such code can go.

use super::calibration::Unstable;
use crate::diff::ledger::{Entry, EntryId};
use crate::diff::report::model::{Certainty, Noise};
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

    fn explain(&self, entry: &Entry) -> bool {
        let Sharing {
            cell,
            changed_unasked,
            healed,
        } = &entry.sharing;
        let is_shared = cell
            .as_ref()
            .and_then(|cell| self.cells.get(cell))
            .is_some_and(|&(.., is_racy)| is_racy);
        is_shared || *changed_unasked && *healed >= entry.finding.count
    }
}

/// Removes the entries that are noise, and those that are seen to follow from them alone. `twins` is what further
/// runs taught, if the runs are twins.
pub fn remove_noise(
    entries: &mut Vec<Entry>,
    races: &Races,
    twins: Option<&Unstable>,
) -> Vec<(Entry, Noise)> {
    let (mut removed, mut places) = (Vec::new(), Vec::<Result<EntryId, Noise>>::new());
    for mut entry in std::mem::take(entries) {
        let of_twins = twins.and_then(|unstable| {
            let is_in_unstable_file = entry
                .finding
                .location
                .as_ref()
                .is_some_and(|it| unstable.files.contains(&it.file));
            entry
                .doubt
                .or(is_in_unstable_file.then_some(Noise::Unstable))
        });
        let observed = entry
            .reasons
            .iter()
            .filter(|reason| reason.certainty == Certainty::Observed);
        let inherited = observed
            .map(|reason| places[reason.from].err())
            .reduce(Option::and)
            .flatten();
        let noise = races
            .explain(&entry)
            .then_some(Noise::Scheduling)
            .or(of_twins)
            .or(inherited);
        match noise.filter(|_| entry.reveals.is_none()) {
            Some(noise) => {
                places.push(Err(noise));
                removed.push((entry, noise));
            }
            None => {
                entry.reasons.retain_mut(|reason| {
                    places[reason.from]
                        .inspect(|&place| reason.from = place)
                        .is_ok()
                });
                places.push(Ok(entries.len()));
                entries.push(entry);
            }
        }
    }
    removed
}

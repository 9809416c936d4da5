//! What is known of how values came about, beyond the frame that holds them.
//!
//! A trace has no record of reads and writes. So the observers of flow and of inputs leave here
//! what they have seen, and the judge of values looks here for the origin of a new difference.

use crate::base::{Pair, Side};
use crate::diff::align::{KeyedProbe, PlacedInput};
use crate::diff::finding::FindingId;
use crate::diff::report::model::Noise;
use crate::diff::source;
use crate::trace::EventPosition;
use crate::trace::context::InputCall;
use crate::vars::Variable;
use rustc_hash::FxHashMap;

/// Bounds the memory for pairs of noisy numbers, of which a clock gives a new one at each reading.
const MAX_NOISY_NUMBERS: usize = 1 << 16;
/// Numbers up to this turn up by chance, so two of them prove no copy.
const MAX_EVERYDAY_NUMBER: u128 = 255;
/// glibc's `malloc` asks for this many random bytes the first time that it is called.
const MALLOC_KEY_BYTES: i64 = 8;
/// Clearing a table takes time in proportion to its capacity, so it is cut back to this.
const KEPT_CAPACITY: usize = 32;

/// What a difference has been taken for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Classification {
    /// Without an id if the ledger was full.
    Finding(Option<FindingId>),
    Noise(Noise),
}

impl Classification {
    pub fn finding(self) -> Option<FindingId> {
        match self {
            Classification::Finding(id) => id,
            Classification::Noise(_) => None,
        }
    }

    pub fn noise(self) -> Option<Noise> {
        match self {
            Classification::Finding(_) => None,
            Classification::Noise(noise) => Some(noise),
        }
    }
}

/// The last statement to change a variable while the runs were apart.
#[derive(Clone, Copy)]
pub struct LastWriter<'t> {
    pub side: Side,
    pub statement: &'t KeyedProbe<'t>,
    pub position: Option<EventPosition>,
}

#[derive(Clone, Copy)]
pub(super) struct RandomRead {
    pub row: u64,
    /// That of the frame that asked.
    pub depth: usize,
    /// The program asked, and not the C library for its own use.
    pub is_deliberate: bool,
}

/// The first finding to have had some pair of values, and the name that they had there.
pub(super) struct FirstHolder {
    pub finding: FindingId,
    pub name: String,
}

#[derive(Default)]
pub struct Provenance<'t> {
    /// The divergence that has just ended. It is set only while the first events after it are
    /// compared.
    pub just_rejoined: Option<Classification>,
    /// By slot key, for the latest divergence.
    pub last_writers: FxHashMap<u64, LastWriter<'t>>,
    /// The latest in the current pair of tasks.
    pub(super) random_read: Option<RandomRead>,
    /// Names that were assigned under a finding. A global is captured only where it is used, so this
    /// is the only link from the line that sets it.
    pub(super) assigned: FxHashMap<&'t str, FindingId>,
    pub(super) first_holders: FxHashMap<Pair<String>, FirstHolder>,
    noisy_numbers: FxHashMap<Pair<i128>, Noise>,
}

impl<'t> Provenance<'t> {
    pub fn begin_tasks(&mut self) {
        self.random_read = None;
    }

    pub fn begin_divergence(&mut self) {
        self.last_writers.clear();
        self.last_writers.shrink_to(KEPT_CAPACITY);
    }

    /// Notices an input that gives random bytes.
    pub fn note_input(&mut self, placed: &PlacedInput, row: u64) {
        let input = &placed.input;
        let is_deliberate = match input.call {
            InputCall::Getrandom => input.result != MALLOC_KEY_BYTES,
            InputCall::Read if input.is_volatile() && input.name.ends_with(b"random") => true,
            _ => return,
        };
        self.random_read = Some(RandomRead {
            row,
            depth: placed.depth,
            is_deliberate,
        });
    }

    /// Whatever `line` assigns to, apart from `locals`, now depends on `finding`.
    pub fn note_assignments(&mut self, line: &'t str, finding: FindingId, locals: &[Variable]) {
        for name in source::assigned(line) {
            if locals.iter().all(|local| local.name != name) {
                self.assigned.insert(name, finding);
            }
        }
    }

    /// Remembers two numbers that are noise, so that their copies can be known as noise too.
    pub(super) fn note_noisy_numbers(&mut self, numbers: Pair<i128>, noise: Noise) {
        if is_inherited_by_copies(noise)
            && numbers.all(|number| number.unsigned_abs() > MAX_EVERYDAY_NUMBER)
            && self.noisy_numbers.len() < MAX_NOISY_NUMBERS
        {
            self.noisy_numbers.insert(numbers, noise);
        }
    }

    pub(super) fn noise_of_numbers(&self, numbers: Pair<i128>) -> Option<Noise> {
        self.noisy_numbers.get(&numbers).copied()
    }
}

/// Whether this noise is a property of the value, and not of the memory that it was found in.
pub(super) fn is_inherited_by_copies(noise: Noise) -> bool {
    use Noise::{Clock, FileIdentity, Pid, Random, Unstable};
    matches!(noise, Pid | Clock | Random | Unstable | FileIdentity)
}

//! What further runs teach: whatever differs between two good runs, or between two bad ones,
//! explains nothing.
//!
//! Instability is learnt for a variable at a statement. It extends to the variable's whole function
//! only for large values, and never to a kind of value that the like runs did not show: a result
//! that varies may still be -1 or null in the bad run alone.

use crate::diff::finding::{DraftFinding, FindingKey, ValueKinds};
use crate::diff::report::model::FindingKind;
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Default)]
pub struct Instability {
    /// The kinds of value that were seen to vary, both at each statement and `anywhere`.
    kinds: FxHashMap<FindingKey, ValueKinds>,
    files: FxHashSet<String>,
}

impl Instability {
    /// Takes a finding from a comparison of like runs.
    pub fn learn(&mut self, draft: DraftFinding) {
        if let Some(location) = draft.finding.location {
            self.files.insert(location.file);
        }
        for key in [anywhere(&draft.key), draft.key] {
            let known = self.kinds.entry(key).or_default();
            *known = known.with(draft.kinds);
        }
    }

    /// Whether a difference with this key, between values of these kinds, is to be expected.
    pub fn covers(&self, key: &FindingKey, kinds: ValueKinds) -> bool {
        if self.kinds.is_empty() {
            return false;
        }
        // A number that varies may well be small now and then.
        if let Some(known) = self.kinds.get(key)
            && known
                .with(ValueKinds::SMALL)
                .with(ValueKinds::OTHER)
                .covers(kinds)
        {
            return true;
        }
        if key.kind == FindingKind::Flow || kinds != ValueKinds::OTHER {
            return false;
        }
        let elsewhere = self.kinds.get(&anywhere(key));
        elsewhere.is_some_and(|known| known.covers(kinds))
    }

    /// Whether anything in this source file was unstable.
    pub fn touches_file(&self, file: &str) -> bool {
        self.files.contains(file)
    }
}

/// The key of the same variable at any line of its function, or of the same input in any function.
fn anywhere(key: &FindingKey) -> FindingKey {
    let mut key = key.clone();
    key.line = 0;
    if key.kind == FindingKind::Input {
        key.function.clear();
    }
    key
}

//! Sets aside the findings that can be seen to be noise only once both runs have been read to the
//! end.
//!
//! **Races.** Several threads see the same memory differ, each in another way, as with a shared
//! counter. Or part of a struct comes to differ with no statement of the thread naming it, and
//! always agrees again later, as when one run has merely seen another thread's result sooner.
//!
//! **Runs with the same inputs.** If the runs were given the same, were told the same and ended
//! alike, then no difference between them was caused from outside. What only looked like noise is
//! then taken to be so. So is whatever differs in a source file that further runs showed to be
//! unstable, since a few runs never show all the ways in which such code can go.

use super::calibration::Instability;
use crate::diff::finding::{DraftFinding, FindingId, FindingKey, MemoryCell};
use crate::diff::report::model::{Certainty, Noise};
use rustc_hash::{FxHashMap, FxHashSet};

/// Bounds memory. A race on a further cell stays a finding.
const MAX_CELLS: usize = 1 << 16;

/// What threads have seen of one cell.
struct CellHistory {
    /// The first thread to see it differ, and a digest of the two values that it saw.
    first_tid: i32,
    first_digest: u64,
    /// Another thread saw other values.
    is_racy: bool,
}

#[derive(Default)]
pub struct Races {
    cells: FxHashMap<MemoryCell, CellHistory>,
}

impl Races {
    pub fn note(&mut self, cell: &MemoryCell, tid: i32, digest: u64) {
        if let Some(history) = self.cells.get_mut(cell) {
            history.is_racy |= history.first_tid != tid && history.first_digest != digest;
        } else if self.cells.len() < MAX_CELLS {
            let history = CellHistory {
                first_tid: tid,
                first_digest: digest,
                is_racy: false,
            };
            self.cells.insert(cell.clone(), history);
        }
    }

    fn explain(&self, draft: &DraftFinding) -> bool {
        let sharing = &draft.sharing;
        let history = sharing.cell.as_ref().and_then(|cell| self.cells.get(cell));
        let always_reconverged = sharing.reconverged >= draft.finding.count;
        history.is_some_and(|history| history.is_racy)
            || (sharing.changed_unnamed && always_reconverged)
    }
}

/// What the review made of a finding.
#[derive(Clone, Copy)]
enum Reviewed {
    /// With its new id.
    Kept(FindingId),
    Removed(Noise),
}

/// Removes the findings that are noise, and those that are seen to follow from them alone.
/// `instability` is given only if the runs had the same inputs.
pub fn remove_noise(
    findings: &mut Vec<DraftFinding>,
    races: &Races,
    instability: Option<&Instability>,
) -> Vec<(DraftFinding, Noise)> {
    remove_where(findings, |draft, reviewed| {
        noise_of(draft, races, instability, reviewed)
    })
}

/// Removes the findings whose keys are not among these, as unstable.
pub fn keep_only(
    findings: &mut Vec<DraftFinding>,
    keys: &FxHashSet<FindingKey>,
) -> Vec<(DraftFinding, Noise)> {
    remove_where(findings, |draft, _| {
        (!keys.contains(&draft.key)).then_some(Noise::Unstable)
    })
}

/// `noise_of` is also given what became of the earlier findings.
fn remove_where(
    findings: &mut Vec<DraftFinding>,
    noise_of: impl Fn(&DraftFinding, &[Reviewed]) -> Option<Noise>,
) -> Vec<(DraftFinding, Noise)> {
    let mut removed = Vec::new();
    let mut reviewed = Vec::new();
    for mut draft in std::mem::take(findings) {
        if let Some(noise) = noise_of(&draft, &reviewed) {
            reviewed.push(Reviewed::Removed(noise));
            removed.push((draft, noise));
            continue;
        }
        draft
            .reasons
            .retain_mut(|reason| match reviewed[reason.from] {
                Reviewed::Kept(id) => {
                    reason.from = id;
                    true
                }
                Reviewed::Removed(_) => false,
            });
        reviewed.push(Reviewed::Kept(findings.len()));
        findings.push(draft);
    }
    removed
}

/// `reviewed` has the earlier findings, by their old ids.
fn noise_of(
    draft: &DraftFinding,
    races: &Races,
    instability: Option<&Instability>,
    reviewed: &[Reviewed],
) -> Option<Noise> {
    if draft.reveals.is_some() {
        return None;
    }
    if draft.later_noise.is_some() {
        return draft.later_noise;
    }
    if races.explain(draft) {
        return Some(Noise::Scheduling);
    }
    if let Some(instability) = instability {
        if draft.doubt.is_some() {
            return draft.doubt;
        }
        if let Some(location) = &draft.finding.location
            && instability.touches_file(&location.file)
        {
            return Some(Noise::Unstable);
        }
    }
    let mut inherited = None;
    for reason in &draft.reasons {
        if reason.certainty == Certainty::Observed {
            match reviewed[reason.from] {
                Reviewed::Kept(_) => return None,
                Reviewed::Removed(noise) => inherited = Some(noise),
            }
        }
    }
    inherited
}

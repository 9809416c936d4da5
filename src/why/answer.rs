//! What `why` hands to the command line.

use super::proof::Proof;
use crate::base::Pair;
use crate::diff::{Cause, ContextEntry, Report};
use crate::trace::Trace;
use crate::trace::context::ContextDifference;

pub struct Answer {
    pub report: Report,
    pub proof: Proof,
    /// The two traces to which the findings refer.
    pub traces: Pair<Trace>,
}

/// The cause that re-runs have proved. `differences` is not empty.
pub fn confirmed_cause(differences: &[ContextDifference]) -> Cause {
    Cause {
        item: differences[0].item(),
        confirmed: true,
        with: differences[1..]
            .iter()
            .map(ContextDifference::item)
            .collect(),
    }
}

pub fn suspected_cause(difference: &ContextDifference) -> Cause {
    Cause {
        item: difference.item(),
        confirmed: false,
        with: Vec::new(),
    }
}

/// Puts a suspect at the head of the list of what differs, unless the list has it.
pub fn add_to_context(report: &mut Report, suspect: &ContextDifference) {
    let item = suspect.item();
    if !report.context.iter().any(|entry| entry.item == item) {
        report.context.insert(0, ContextEntry::new(suspect, true));
    }
}

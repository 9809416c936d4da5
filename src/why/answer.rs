//! What `why` hands to the command line.

use super::proof::Proof;
use crate::base::Pair;
use crate::diff::Report;
use crate::trace::Trace;

pub struct Answer {
    pub report: Report,
    pub proof: Proof,
    /// The two traces to which the findings refer.
    pub traces: Pair<Trace>,
}

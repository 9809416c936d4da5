//! How a comparison is asked for.

use super::align::CallSpan;
use super::report::model::Cause;
use crate::base::Pair;
use crate::matcher::CodeScope;
use std::time::Duration;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// What is known or suspected of the cause. Without it, the report names the difference in
    /// context that its first finding shows.
    pub cause: Option<Cause>,
    pub show_noise: bool,
    pub show_secrets: bool,
    /// Set nothing aside but locals that have no value yet.
    pub no_mask: bool,
    pub bound: Option<TimeBound>,
    /// The events of other code are left out.
    pub scope: CodeScope,
    /// Compare these two calls, and nothing else of the runs.
    pub calls: Option<Pair<CallSpan>>,
}

impl Options {
    /// Whether values that differ only in addresses must be decoded all the same.
    pub(super) fn looks_at_addresses(&self) -> bool {
        self.show_noise || self.no_mask
    }
}

/// When a pass over two traces stops short of their ends. Only with a bound does a report depend on
/// the machine that made it.
#[derive(Clone, Copy, Debug)]
pub struct TimeBound {
    pub time: Duration,
    pub is_interrupted: fn() -> bool,
}

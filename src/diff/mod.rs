//! Comparing two runs: alignment, noise, ranking and reports.

mod api;
mod report;

pub use api::*;
pub use report::*;

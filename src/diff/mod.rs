//! Comparing two runs: alignment, noise, ranking and reports.

mod api;
pub mod html;
mod report;
pub mod words;

pub use api::*;
pub use report::*;

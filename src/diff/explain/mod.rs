//! Orders the findings, and says what limits a comparison.

pub mod advice;
pub mod rank;

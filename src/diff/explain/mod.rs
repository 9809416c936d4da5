//! Orders the findings, and says what limits a comparison.

pub mod advice;
pub mod chain;
pub mod events;
pub mod rank;
pub mod uncaught;

//! From the variables at a place to the plan that captures them.
//!
//! `ops` says what a plan is, and `interpret` what it means. `builder` assembles the ops of one slot,
//! `fetch` chooses them for a type, and `walks` for a container. `planner` does so for all variables
//! at a place, and `resolve` for a script's `expression`.

mod builder;
pub mod expression;
mod fetch;
pub mod interpret;
mod ops;
pub mod planner;
#[cfg(test)]
pub mod random;
mod resolve;
mod walks;

pub use ops::*;

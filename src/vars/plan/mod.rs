//! From variables at a place to the plan that captures them.

pub mod builder;
pub mod expression;
pub mod fetch;
pub mod interpret;
mod ops;
pub mod planner;
#[cfg(test)]
pub mod random;
pub mod walks;

pub use ops::*;

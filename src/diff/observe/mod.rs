//! Finds the differences between events that pair.

pub mod flow;
pub mod inputs;
pub mod values;

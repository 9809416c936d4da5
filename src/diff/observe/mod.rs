//! Finds the differences between events that pair: in their `flow`, their `inputs` and their
//! `values/`.

pub mod crash;
pub mod flow;
pub mod inputs;
pub mod values;

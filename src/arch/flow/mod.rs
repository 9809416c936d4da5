//! Control flow within one function, for any processor.

pub mod graph;
pub mod loops;

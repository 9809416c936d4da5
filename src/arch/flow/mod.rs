//! Control flow within one function, for any processor.

pub mod graph;
pub mod instruction;
pub mod jump_tables;
pub mod loops;
pub mod operation;

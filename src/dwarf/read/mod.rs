//! Reads DWARF: units, entries, line tables and functions.

pub mod die;
pub mod info;
pub mod lines;
pub mod naming;
pub mod routine;
pub mod unit;

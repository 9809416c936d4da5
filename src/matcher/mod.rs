//! Probe points, globs and process names: parsing and matching, with no I/O.

mod point;

pub use point::*;

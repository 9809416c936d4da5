//! Reads DWARF.
//!
//! `unit` and `die` read entries in any file, and `sections` and `split` load those files. `lines`
//! and `routine` index one unit, and `info` holds those indexes for a whole module.

pub mod declaration;
pub mod die;
pub mod info;
pub mod inline_chain;
pub mod lines;
pub mod routine;
pub mod sections;
pub mod split;
pub mod unit;

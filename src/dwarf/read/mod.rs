//! Reads DWARF.
//!
//! `walk`, `unit` and `die` read entries in any file, and `sections` and `split` load those files.
//! `scan` makes the `entry_index` of a unit, from which `routine` has its functions. `lines` has its
//! rows, from `line_program`. `info` holds all of that for a whole module, and `stored` keeps it in
//! the cache.

pub mod declaration;
pub mod die;
pub mod entry_index;
pub mod info;
pub mod inline_chain;
pub mod line_program;
pub mod lines;
pub mod routine;
pub mod scan;
pub mod sections;
pub mod split;
pub mod stored;
pub mod unit;
pub mod walk;

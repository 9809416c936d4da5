//! The variables, subroutines and actions of D.
//!
//! Each is one entry of a table, as SystemTap's are, but its signature has C's types. A parameter
//! whose type ends in `?` may be left out. The checker converts each argument to its parameter's
//! type. A string that is null arrives as the number 0.
//!
//! `support` has what the checker calls for D's own operators and statements.

mod actions;
mod common;
mod files;
mod probe;
mod strings;
mod subroutines;
pub mod support;
mod variables;

pub use probe::{full_name, probe_id};

use super::entry::Builtin;

pub const VARIABLES: &[Builtin] = variables::TABLE;

/// An action adds to the clause's record, and so can only be a statement.
pub const ACTIONS: &[Builtin] = actions::TABLE;

/// Those that steer speculations. They are statements too, but record nothing.
pub const SPECULATIONS: &[Builtin] = actions::SPECULATIONS;

/// The tables, under the headings of the reference page.
pub static TABLES: [(&str, &[Builtin]); 6] = [
    ("Variables", VARIABLES),
    ("Actions", ACTIONS),
    ("Speculations", SPECULATIONS),
    ("Strings", strings::TABLE),
    ("Files", files::TABLE),
    ("Other subroutines", subroutines::TABLE),
];

/// All that can be called.
pub fn functions() -> impl Iterator<Item = &'static Builtin> {
    TABLES[1..].iter().flat_map(|(_, table)| *table)
}

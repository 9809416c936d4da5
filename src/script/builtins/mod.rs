//! The built-in functions.
//!
//! Each is one entry of a table: its signature, its documentation, what it needs from the engine,
//! and what it does. The checker, the interpreter and the reference page all go by these entries.
//! `d/` has the tables of D.

mod context;
pub mod d;
mod entry;
mod kernel;
mod kernel_symbols;
mod memory;
mod numbers;
mod output;
#[cfg(test)]
mod reference;
mod registers;
mod state;
mod strings;
mod symbols;
mod time;

pub use entry::{Builtin, BuiltinCall, BuiltinNeeds, KernelUse};
pub use kernel::LOADS as KERNEL_LOADS;
pub use memory::MEMORY;
pub use state::BuiltinState;
pub use time::JIFFY_NANOS;

/// The tables, under the headings of the reference page.
static TABLES: [(&str, &[Builtin]); 11] = [
    ("The probe and the process", context::TABLE),
    ("Output and control", output::TABLE),
    ("Strings", strings::TABLE),
    ("Numbers", numbers::TABLE),
    ("Time", time::TABLE),
    ("Strings and buffers in the target", memory::TABLE),
    ("Numbers in the target", memory::NUMBERS),
    ("Registers", registers::TABLE),
    ("Symbols and backtraces", symbols::TABLE),
    ("The kernel", kernel::TABLE),
    ("The kernel's symbols and backtraces", kernel_symbols::TABLE),
];

pub fn all() -> impl Iterator<Item = &'static Builtin> {
    TABLES.iter().flat_map(|(_, table)| *table)
}

/// Whether it works on its arguments and the script's own state alone, and so needs no thread.
pub fn needs_no_thread(builtin: &Builtin) -> bool {
    let mut entries = [output::TABLE, strings::TABLE, numbers::TABLE, time::TABLE]
        .into_iter()
        .flatten();
    !builtin.name().starts_with("thread_")
        && entries.any(|entry| entry.signature == builtin.signature)
}

/// The entries of this name, which differ in the number of their parameters.
pub fn named(name: &str) -> impl Iterator<Item = &'static Builtin> {
    // The first test is the quicker, and rules out nearly all.
    all().filter(move |builtin| builtin.signature.starts_with(name) && builtin.name() == name)
}

//! SystemTap's syntax.
//!
//! ```text
//! text -> lexer -> preprocessor (macros, conditionals, arguments) -> parser -> syntax tree
//! ```
//!
//! `library` does that for a script and for each file that it may draw on.

mod condition;
mod expression;
mod lexer;
mod library;
mod parser;
mod points;
mod preprocessor;
mod statement;
mod syscalls;

pub use library::{StapInput, parse_with_libraries};

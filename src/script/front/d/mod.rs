//! The syntax of D, DTrace's language.
//!
//! ```text
//! text -> cpp (only with -C) -> lexer -> parser -> syntax tree
//! ```
//!
//! D has C's declarations and types, which SystemTap's tree has no place for. So `ast` is a tree of
//! its own, and the two languages meet in the checked program. `provider` reads the files from which
//! `dtrace -h` and `-G` make static probes.

pub mod ast;
mod cpp;
mod declaration;
mod expression;
mod lexer;
mod parser;
mod provider;

pub use cpp::{CppCommand, preprocess};
pub use lexer::{Lexed, lex_whole};
pub use parser::parse;
pub use provider::{ProviderDefinition, providers};

//! Front ends: from the text of a script to its syntax tree.
//!
//! Each language has a folder here, and keeps its tokens, macros and library files to itself. `stap/`
//! is SystemTap's, and produces the tree of `ast`. `d/` is DTrace's, and has a tree of its own.

pub mod ast;
pub mod d;
mod scanner;
pub mod stap;

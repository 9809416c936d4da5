//! Front ends: from the text of a script to its syntax tree.
//!
//! `ast` is the tree, and is all that the checker sees of a script. Each language has a folder here
//! that produces it, and keeps its tokens, macros and library files to itself. `stap/` is
//! SystemTap's.

pub mod ast;
pub mod stap;

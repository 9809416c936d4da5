//! What an ELF file says without DWARF: segments, symbols, marks and unwind tables.
//!
//! `copy` gets the bytes, `file` finds sections in them, `section` unpacks those, and `layout` gives
//! them addresses. Most of the other files read one table each, and `binary` joins those for one
//! program or library.

pub mod binary;
pub mod cfa;
pub mod cfi;
pub mod copy;
pub mod demangle;
pub mod extents;
pub mod file;
pub mod layout;
pub mod lsda;
pub mod marks;
pub mod plt;
pub mod relocations;
pub mod section;
pub mod symbols;

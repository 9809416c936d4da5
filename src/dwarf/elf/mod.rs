//! What an ELF file says without DWARF: segments, symbols, marks and unwind tables.

pub mod cfi;
pub mod file;
pub mod lsda;
pub mod marks;
pub mod module;
pub mod plt;
pub mod symbols;

//! Finds the files that belong to a module: its debug info and its source.

pub mod debug_files;
pub mod debuginfod;
pub mod download;
pub mod locator;
pub mod root;
pub mod source;
pub mod source_file;

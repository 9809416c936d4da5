//! Finds files: modules, their libraries, their debug info and their source.

pub mod debuginfod;
pub mod libraries;
pub mod loader;
pub mod packages;
pub mod search;
pub mod source;
pub mod split;

//! ELF files and their debug info: answers a probe point with places in a module.

mod api;

pub use api::*;

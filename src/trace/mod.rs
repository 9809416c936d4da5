//! Events, the process context, and the trace file.

mod api;
pub mod context;
pub mod note;
pub mod raw;

pub use api::*;

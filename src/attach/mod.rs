//! Finding processes, holding them, and getting their hits.

mod api;
pub mod context;

pub use api::*;

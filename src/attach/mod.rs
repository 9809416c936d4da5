//! Finding processes, holding them, and getting their hits.

mod api;
pub mod context;
pub mod wait;

pub use api::*;

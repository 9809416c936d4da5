//! Finding processes, holding them, and getting their hits.

mod api;

pub use api::*;

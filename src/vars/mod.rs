//! Variables: from DWARF to capture plans, and from captured bytes to values.

mod api;
pub mod capture;
mod interpret;
pub mod plan;

pub use api::*;
pub use interpret::Machine;

//! Variables: from DWARF to capture plans, and from captured bytes to values.

mod api;
pub mod capture;
mod decode;
mod float;
mod interpret;
pub mod plan;
mod snapshot;
mod types;
mod value;
mod variable;

pub use api::*;
pub use interpret::Machine;
pub use types::{Type, TypeId, Types};
pub use value::{Absence, Data, Rest, UNKNOWN_LEN, Value};
pub use variable::{Captured, NoCapture, Role, Variable, join};

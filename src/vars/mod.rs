//! Variables: from DWARF to capture plans, and from captured bytes to values.
//!
//! ```text
//! source type -lower-> Type -fetch-> Plan -engine-> capture -snapshot, decode-> Value
//! ```
//!
//! A trace keeps only the `Type`s, the `Variable`s and the captures, so the right half needs no debug info.

mod builder;
pub mod capture;
mod decode;
mod expression;
mod fetch;
mod float;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod interpret;
mod lower;
pub mod plan;
mod planner;
mod snapshot;
mod types;
mod value;
mod variable;
mod walks;

pub use expression::{Expr, Want};
#[cfg(any(test, fuzzing))]
pub use fuzz::fuzz;
pub use interpret::Machine;
pub use planner::{Depth, Group, Planner};
pub use types::{Type, Types};
pub use value::{Absence, Data, Rest, UNKNOWN_LEN, Value};
pub use variable::{Captured, Role, Variable, join};

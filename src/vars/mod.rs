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
mod interpret;
mod lower;
pub mod plan;
mod planner;
mod snapshot;
mod types;
mod value;
mod variable;
mod walks;

pub use expression::{Expr, ExprError, Want};
pub use interpret::Machine;
pub use planner::{Depth, Group, Planner};
pub use types::{Type, TypeId, Types};
pub use value::{Absence, Data, Rest, UNKNOWN_LEN, Value};
pub use variable::{Captured, NoCapture, Role, Variable, join};

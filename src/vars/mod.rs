//! Variables: from DWARF to capture plans, and from captured bytes to values.
//!
//! ```text
//! source type -lower-> Type -fetch-> Plan -engine-> capture -snapshot, decode-> Value
//! ```
//!
//! A trace keeps only the `Type`s, the `Variable`s and the captures, so the right half needs no debug info.

#[cfg(any(test, fuzzing))]
mod fuzz;
mod lower;
pub mod plan;
mod value;

#[cfg(any(test, fuzzing))]
pub use fuzz::fuzz;
pub use lower::Depth;
pub use plan::expression::{Expr, Want};
pub use plan::interpret::Machine;
pub use plan::planner::{Group, Planner};
pub use value::capture::{self, Captured};
pub use value::script::decode::script_value;
pub use value::script::display::{index_path, item_path, missing_item};
pub use value::script::syntax::{ScriptLanguage, ValueSyntax};
pub use value::texts::ValueTexts;
pub use value::tree::{Absence, Data, Field, Rest, Value};
pub use value::types::{Type, TypeKind, Types, UNKNOWN_LEN};
pub use value::variable::{Role, Variable};

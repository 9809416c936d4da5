//! Types and variables, and where a variable is at one place.

pub mod abi;
pub mod evaluate;
pub mod locations;
pub mod lookup;
pub mod operands;
pub mod scopes;
pub mod term;
pub mod tls;
pub mod types;

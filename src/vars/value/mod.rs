//! From captured bytes to values. Nothing here needs debug info.

pub mod capture;
pub mod decode;
pub mod float;
pub mod snapshot;
pub mod tree;
pub mod types;
pub mod variable;

//! From captured bytes to values. Nothing here needs debug info.
//!
//! `snapshot` sees a slot of a `capture` as sparse memory. `decode` walks one of the stored `types`
//! over it to build a `tree`, which `display` writes out. `variable` joins these steps.
//! `script/` does the same for the values of scripts, which have no stored types.

pub mod capture;
mod decode;
mod display;
pub mod float;
mod path;
pub mod script;
pub mod snapshot;
pub mod texts;
pub mod tree;
pub mod types;
pub mod variable;
pub mod walk;

//! The values of scripts.
//!
//! A script's variable has no fixed type, so its slot describes itself: `decode` reads it into the
//! same tree as any other value, which is compared in the same way. Only the printing differs, and
//! `display` does that in the language's own syntax. `syntax` says which language a value is of.

pub mod decode;
pub mod display;
pub mod syntax;

//! Replacing a function's traps with a rewritten copy, at its first hit.
//!
//! `build` decides whether a function can be copied, and has `rewrite` generate the copy. `copies`
//! holds the copies of one address space, and the buffers to which they write. `clocks` orders the
//! hits of different threads.

mod build;
mod clocks;
mod copies;

pub use build::Promotion;
pub use clocks::Clocks;
pub use copies::Copies;

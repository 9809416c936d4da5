//! The experiments that prove a cause.
//!
//! `target` chooses the program at which the process tree starts. `judge` learns to tell good runs
//! from bad, and `complaint` one failure from another. `search` then runs `hybrid`s of the two sides
//! as `trials`, `shrink`s the set of `suspect`s, and makes the one that is left `narrow`. A hybrid is
//! made by `swap` and `give`, within the rules of `mixing`, and `changes` says how a re-run gets its
//! context. Before the line is looked for, `closest` makes the innocent words of two inputs equal.

mod changes;
pub mod closest;
pub mod complaint;
pub mod give;
pub mod hybrid;
pub mod judge;
pub mod mixing;
mod narrow;
pub mod search;
mod shrink;
pub mod suspect;
mod swap;
pub mod target;
pub mod trials;

//! The experiments that prove a cause.
//!
//! `target` chooses the program whose context is compared, and `judge` learns to tell good runs
//! from bad. `search` then runs `hybrid`s of the two contexts and `shrink`s the set of differences.
//! A hybrid is made by `swap`, within the rules of `mixing`, and `changes` says how a re-run gets
//! it. Where no experiment finds the cause, `suspect` names one.

mod changes;
pub mod hybrid;
pub mod judge;
pub mod mixing;
pub mod search;
mod shrink;
pub mod suspect;
mod swap;
pub mod target;

//! Finding the line at which the cause acts.
//!
//! `follow` finds the chain of dependences in the steps of two runs. `examine` traces and compares
//! their statements: along that chain, or else where `profile` and `focus` expect the runs to part.

pub mod examine;
mod focus;
pub mod follow;
mod profile;
pub mod scripts;

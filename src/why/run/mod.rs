//! Running a command again, and collecting what it did.
//!
//! `runner` is the way in. It has the `keeper` process start a `recorder`, and gives that one run
//! after another. `job` reads a run's output through `streams`, and ends the run when `timing` or
//! `watch` says so. `survey` and `files` sum up its trace, `modules` knows which of its code has
//! debug info, and `store` has the contents of the files that it read.

pub mod files;
mod job;
pub mod keeper;
mod modules;
mod progress;
mod recorder;
pub mod rerun;
pub mod runner;
pub mod store;
pub mod streams;
pub mod survey;
mod timing;
pub mod watch;

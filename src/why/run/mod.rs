//! Running a command again, and collecting what it did.
//!
//! `runner` is the way in. It has the `keeper` process start a recorder for each run, reads the
//! run's output through `streams`, and ends the run when `timing` or `watch` says so. `survey` and
//! `files` sum up its trace, and `store` has the contents of the files that it read.

pub mod files;
pub mod keeper;
mod progress;
pub mod rerun;
pub mod runner;
pub mod store;
pub mod streams;
pub mod survey;
mod timing;
pub mod watch;

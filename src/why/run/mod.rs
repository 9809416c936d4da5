//! Running a command again, and collecting what it did.

pub mod runner;
pub mod streams;
pub mod survey;
pub mod watch;

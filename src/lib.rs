//! The way in for the fuzz targets. In any other build this library is empty: the crate exports no Rust API.
#![cfg(fuzzing)]

mod attach;
mod cli;
mod code;
mod diff;
mod dwarf;
mod matcher;
mod probe;
mod record;
mod script;
mod show;
mod trace;
mod vars;
mod why;

pub use attach::fuzz as btf;
pub use cli::run;
pub use diff::words::fuzz as words;
pub use dwarf::fuzz as module;
pub use matcher::fuzz as probe_point;
pub use script::fuzz as script;
pub use show::fuzz as log;
pub use trace::fuzz as trace;
pub use vars::fuzz as values;

//! What stepdiff says on stderr: remarks for the user, and a debug log for whoever looks inside.
//!
//! The debug log is written with the macros of `tracing`. `STEPDIFF_LOG=debug` turns it on for the whole program, and
//! `STEPDIFF_LOG=stepdiff::why=debug` for one folder. The level `trace` adds each system call and each trap.

use super::escape::escaped_lines;
use std::io::{self, Write};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

/// The environment variable that turns the debug log on.
pub const VARIABLE: &str = "STEPDIFF_LOG";

/// Says one line on stderr, in a single write, since the target may share it. Control characters are escaped,
/// because names and paths in the text may come from the target.
pub fn remark(text: impl std::fmt::Display) {
    let line = format!("stepdiff: {}\n", escaped_lines(&text.to_string()));
    // There is nowhere to report a failure to print.
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Starts the debug log, if the environment asks for it.
pub fn start() {
    let Some(setting) = std::env::var_os(VARIABLE) else {
        return;
    };
    let setting = setting.to_string_lossy();
    if setting.is_empty() {
        return;
    }
    let filter: Targets = match setting.parse() {
        Ok(filter) => filter,
        Err(error) => {
            remark(format_args!(
                "{VARIABLE}={setting} is ignored: {error}; try {VARIABLE}=debug"
            ));
            return;
        }
    };
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr);
    tracing_subscriber::registry()
        .with(filter)
        .with(lines)
        .init();
}

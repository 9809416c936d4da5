//! A debug log on stderr, for whoever looks inside.
//!
//! It is written with the macros of `tracing`. `STEPDIFF_LOG=debug` turns it on for the whole
//! program, and `STEPDIFF_LOG=stepdiff::why=debug` for one folder. The level `trace` adds each
//! system call and each trap.

use super::escape::escaped;
use super::stderr;
use std::io::{self, Write};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

/// The environment variable that turns the debug log on.
pub const VARIABLE: &str = "STEPDIFF_LOG";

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
            stderr::remark(format_args!(
                "{VARIABLE}={setting} is ignored: {error}; try {VARIABLE}=debug"
            ));
            return;
        }
    };
    let lines = tracing_subscriber::fmt::layer().with_writer(LogEntry::default);
    tracing_subscriber::registry()
        .with(filter)
        .with(lines)
        .init();
}

/// Collects the text of one entry, and writes it as one line when it is dropped.
#[derive(Default)]
struct LogEntry(Vec<u8>);

impl Write for LogEntry {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for LogEntry {
    fn drop(&mut self) {
        let text = String::from_utf8_lossy(&self.0);
        // A newline in a name must not start a line of its own.
        let line = escaped(text.trim_end_matches('\n'));
        stderr::write(&(line + "\n"));
    }
}

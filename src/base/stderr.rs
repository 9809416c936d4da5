//! The one way to stderr.
//!
//! Messages hold names, paths and strings that come from the target, from a trace or from the
//! command line. A terminal would obey the control characters in them, so everything is escaped
//! here, and callers pass their text as it is. Each message is a single write, since the target may
//! share the stream.
//!
//! Colours are control sequences too, and in finished text ours cannot be told from the target's.
//! So a message is given plain, with a way to make it in colour, and that is used only if the plain
//! text has nothing to escape.

use super::escape::escaped_lines;
use anstream::{AutoStream, ColorChoice};
use owo_colors::OwoColorize;
use std::backtrace::{Backtrace, BacktraceStatus};
use std::fmt::Display;
use std::io::{self, Write};

const PREFIX: &str = "stepdiff:";

/// Says something to the user, in a line that starts with our name.
pub fn remark(text: impl Display) {
    write(&format!("{PREFIX} {}\n", indent_further_lines(text)));
}

/// The same as `remark`, for the reason why a command fails.
pub fn error(text: impl Display) {
    let text = indent_further_lines(text);
    write_in_colour(&format!("{PREFIX} {text}\n"), || {
        format!("{} {text}\n", PREFIX.red().bold())
    });
}

/// A name may hold a newline, and what follows that must not pass for a message of its own.
fn indent_further_lines(text: impl Display) -> String {
    let mut indented = String::new();
    for line in text.to_string().split_inclusive('\n') {
        if !indented.is_empty() && !line.starts_with([' ', '\n']) {
            indented += "  ";
        }
        indented += line;
    }
    indented
}

/// Makes the message of a panic come this way too, since it can quote the data that caused it.
pub fn escape_panics() {
    std::panic::set_hook(Box::new(|panic| {
        error(format_args!("internal error: {panic}"));
        let backtrace = Backtrace::capture();
        if backtrace.status() == BacktraceStatus::Captured {
            write(&backtrace.to_string());
        }
    }));
}

/// Writes whole lines, with all control characters escaped except newlines and tabs.
pub fn write(text: &str) {
    write_unescaped(&escaped_lines(text));
}

/// The same as `write`, in colour if that is wanted and safe. `coloured` must give the same text as
/// `plain`, with only colours added.
pub fn write_in_colour(plain: &str, coloured: impl FnOnce() -> String) {
    let escaped = escaped_lines(plain);
    let wants_colour = AutoStream::choice(&io::stderr()) != ColorChoice::Never;
    if wants_colour && escaped == plain {
        write_unescaped(&coloured());
    } else {
        write_unescaped(&escaped);
    }
}

fn write_unescaped(text: &str) {
    // There is nowhere to report a failure to print.
    let _ = io::stderr().write_all(text.as_bytes());
}

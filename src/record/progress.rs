//! How large the trace has grown, on a terminal that the target may be writing to as well.
//!
//! The figure stands at the right edge of the cursor's line and the cursor is put back, so the target's own lines
//! are not disturbed. A progress bar of the usual kind would erase them.

use indicatif::HumanBytes;
use nix::sys::termios::{LocalFlags, tcgetattr};
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

const FIRST: Duration = Duration::from_secs(1);
const EVERY: Duration = Duration::from_millis(200);
const WIDTH: usize = 32;

pub struct Progress {
    /// `None` if nothing is ever shown.
    due: Option<Instant>,
    shown: bool,
}

impl Progress {
    pub fn new(wanted: bool) -> Progress {
        let capable = io::stderr().is_terminal()
            && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
        Progress {
            due: (wanted && capable).then(|| Instant::now() + FIRST),
            shown: false,
        }
    }

    pub fn show(&mut self, bytes: u64) {
        if self.due.is_some_and(|due| due <= Instant::now()) {
            self.due = Some(Instant::now() + EVERY);
            // Without line editing, a program has the whole screen, or a shell has its prompt there.
            if tcgetattr(io::stderr())
                .is_ok_and(|modes| modes.local_flags.contains(LocalFlags::ICANON))
            {
                self.shown = true;
                draw(&format!("stepdiff: recording, {}", HumanBytes(bytes)));
            }
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.shown {
            draw("");
        }
    }
}

fn draw(text: &str) {
    // Progress that cannot be shown is no loss.
    let _ = io::stderr()
        .write_all(format!("\x1b7\x1b[999C\x1b[{WIDTH}D{text:>WIDTH$}\x1b8").as_bytes());
}

//! How large the trace has grown, on a terminal that the target may be writing to as well.
//!
//! The figure stands at the right edge of the cursor's line and the cursor is put back, so the
//! target's own lines are not disturbed. A progress bar of the usual kind would erase them.

use indicatif::HumanBytes;
use nix::sys::termios::{LocalFlags, tcgetattr};
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

/// A shorter recording needs no progress.
const FIRST_DELAY: Duration = Duration::from_secs(1);
/// Often enough to look alive, and seldom enough to be read.
const INTERVAL: Duration = Duration::from_millis(200);
/// Room for the longest text.
const WIDTH: usize = 32;

const SAVE_CURSOR: &str = "\x1b7";
const TO_RIGHT_EDGE: &str = "\x1b[999C";
const RESTORE_CURSOR: &str = "\x1b8";

pub struct SizeProgress {
    /// When to draw next. `None` if stderr cannot show it.
    due: Option<Instant>,
    is_shown: bool,
}

impl SizeProgress {
    pub fn new() -> SizeProgress {
        let is_dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
        let mut due = None;
        if io::stderr().is_terminal() && !is_dumb {
            due = Some(Instant::now() + FIRST_DELAY);
        }
        SizeProgress {
            due,
            is_shown: false,
        }
    }

    /// Draws the size, if it is time to.
    pub fn show(&mut self, bytes: u64) {
        if self.due.is_none_or(|due| Instant::now() < due) {
            return;
        }
        self.due = Some(Instant::now() + INTERVAL);
        // Without line editing, a program has the whole screen, or a shell has its prompt there.
        if tcgetattr(io::stderr()).is_ok_and(|it| it.local_flags.contains(LocalFlags::ICANON)) {
            self.is_shown = true;
            draw(&format!("stepdiff: recording, {}", HumanBytes(bytes)));
        }
    }
}

impl Drop for SizeProgress {
    fn drop(&mut self) {
        if self.is_shown {
            draw("");
        }
    }
}

fn draw(text: &str) {
    let go_left = format!("\x1b[{WIDTH}D");
    let all = format!("{SAVE_CURSOR}{TO_RIGHT_EDGE}{go_left}{text:>WIDTH$}{RESTORE_CURSOR}");
    // Progress that cannot be shown is no loss.
    let _ = io::stderr().write_all(all.as_bytes());
}

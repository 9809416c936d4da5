//! The line on a terminal that says what `why` is doing.

use indicatif::{ProgressBar, ProgressStyle};
use std::time::Duration;

/// Often enough for the elapsed time to be seen to move.
const REDRAW: Duration = Duration::from_millis(200);

/// It draws nothing unless stderr is a terminal, and leaves nothing behind.
pub struct RunProgress(ProgressBar);

impl RunProgress {
    pub fn new(is_wanted: bool) -> RunProgress {
        if !is_wanted {
            return RunProgress(ProgressBar::hidden());
        }
        let style = ProgressStyle::with_template("{spinner} {wide_msg} run {pos}, {elapsed}");
        let bar = ProgressBar::new_spinner().with_style(style.expect("the template is a constant"));
        if !bar.is_hidden() {
            bar.enable_steady_tick(REDRAW);
        }
        RunProgress(bar)
    }

    pub fn begin_step(&self, step: &'static str) {
        self.0.set_message(step);
    }

    pub fn begin_run(&self) {
        self.0.inc(1);
    }

    /// Says something on stderr, above the line.
    pub fn remark(&self, text: impl std::fmt::Display) {
        self.0.suspend(|| crate::base::remark(text));
    }
}

impl Drop for RunProgress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

//! Progress of work that prints nothing until it is done.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar on stderr, if that is a terminal. It goes when it is dropped. Without `len` it counts
/// bytes.
pub fn progress_bar(work: &'static str, len: Option<u64>) -> ProgressBar {
    let (bar, template) = match len {
        Some(len) => (ProgressBar::new(len), "{msg} {bar:30} {percent}%"),
        None => (ProgressBar::no_length(), "{msg} {bytes}"),
    };
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    bar.with_style(style)
        .with_message(work)
        .with_finish(ProgressFinish::AndClear)
}

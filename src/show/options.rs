//! What the command line asks to be shown, and how.

use super::filter::EventFilter;
use super::highlight::Highlighter;
use std::path::PathBuf;

#[derive(Default)]
pub enum OutputFormat {
    #[default]
    Text,
    Json,
    Summary {
        json: bool,
    },
    /// A timeline, written to this file.
    Perfetto(PathBuf),
}

#[derive(Default)]
pub struct ShowOptions {
    pub format: OutputFormat,
    pub filter: EventFilter,
    pub highlighter: Highlighter,
    /// Leave out the values of a trace, or the data under each header of a log.
    pub headers_only: bool,
    /// Of a trace's values, show only those that have changed.
    pub changes: bool,
    /// Sort a log by its timestamps. A trace is always in time order.
    pub sort: bool,
    /// Where a log's timestamps are, if that is not to be guessed.
    pub stamp: Option<regex::bytes::Regex>,
}

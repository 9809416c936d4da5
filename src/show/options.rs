//! What the command line asks to be shown, and how.

use super::error::Error;
use super::filter::EventFilter;
use super::highlight::Highlighter;
use crate::trace::{EventPosition, Trace};
use std::path::PathBuf;
use std::str::FromStr;

/// An event, as the user names it.
#[derive(Clone, Copy, Debug)]
pub enum EventName {
    Number(u64),
    Last,
}

impl FromStr for EventName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<EventName, &'static str> {
        match text.trim_start_matches('#').replace(',', "").parse() {
            Ok(number) => Ok(EventName::Number(number)),
            Err(_) if text == "last" => Ok(EventName::Last),
            Err(_) => Err("write the number that `show` gives an event, or `last`"),
        }
    }
}

impl EventName {
    pub fn number_in(self, trace: &Trace) -> Result<u64, Error> {
        match (self, trace.event_count()) {
            (_, 0) => Err(Error::NoEvents),
            (EventName::Last, count) => Ok(count),
            (EventName::Number(number), count) if (1..=count).contains(&number) => Ok(number),
            (EventName::Number(number), count) => Err(Error::NoEvent { number, count }),
        }
    }

    pub fn position_in(self, trace: &Trace) -> Result<EventPosition, Error> {
        let (number, count) = (self.number_in(trace)?, trace.event_count());
        trace
            .position_of(number)
            .ok_or(Error::NoEvent { number, count })
    }
}

/// Which part of the events that pass the filters is shown.
#[derive(Clone, Copy, Default)]
pub enum Extent {
    #[default]
    All,
    Tail(u64),
    /// So many on either side.
    Around(EventName, u64),
}

/// What is asked of the events.
#[derive(Clone, Default)]
pub enum Question {
    #[default]
    Events,
    /// Those at which a variable, or a part of one, has a new value.
    History(String),
    /// Those at which calls begin, down to this depth.
    Tree(usize),
    /// The frames at one of them.
    Stack(EventName),
}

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
    pub question: Question,
    pub extent: Extent,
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

impl ShowOptions {
    /// Whether it asks for something that only a trace can tell.
    pub fn needs_trace(&self) -> bool {
        !matches!(
            (&self.format, &self.question, self.extent),
            (OutputFormat::Text, Question::Events, Extent::All)
        )
    }
}

//! One trace, for the eye or for another tool: as text, as JSON, in figures, or in `perfetto/` as a
//! timeline.
//!
//! `walk` goes through the events that `options` and `filter` ask for, with `history` and `stack` for
//! those two questions. `text` and `json` print them, with the `values` of each.
//!
//! The options, the highlighting and the pager also serve `logs::view`, which shows text logs.

mod error;
mod filter;
mod highlight;
mod history;
mod input;
mod json;
mod options;
mod pager;
mod perfetto;
mod progress;
mod stack;
mod summary;
mod text;
mod values;
mod walk;

pub use error::Error;
pub use filter::{EventFilter, FilePattern};
pub use highlight::{HighlightRule, Highlighter};
pub use history::path_within;
pub use input::ShowInput;
pub use options::{EventName, Extent, OutputFormat, Question, ShowOptions};
pub use pager::Pager;
pub use progress::progress_bar;
pub use stack::{StackFrame, frames_at};
pub use text::describe_note;
pub use values::shown_variables;

use crate::trace::Trace;
use std::io::Write;

/// Shows a trace. Returns remarks for the user, to be made once the output is complete.
pub fn show(
    input: ShowInput<'_>,
    options: &ShowOptions,
    out: &mut dyn Write,
) -> Result<Vec<String>, Error> {
    let path = input.path;
    let trace = input.into_trace()?;
    let filter = options.filter.for_trace(&trace)?;
    let walk = walk::EventWalk {
        trace: &trace,
        filter: &filter,
        options,
    };
    let mut printed = None;
    match &options.format {
        OutputFormat::Text => {
            printed = Some(walk.print(&mut text::TextPrinter::new(&trace, options), out)?)
        }
        OutputFormat::Json => {
            printed = Some(walk.print(&mut json::JsonPrinter::new(&filter), out)?)
        }
        OutputFormat::Summary { json } => summary::write(&trace, &filter, *json, out)?,
        OutputFormat::Perfetto(file) if Trace::is_at(file) => {
            return Err(Error::ExportIsTrace(file.clone()));
        }
        OutputFormat::Perfetto(file) => {
            let exported = perfetto::export(&trace, &filter, file);
            exported.map_err(|source| Error::Export {
                path: file.clone(),
                source,
            })?;
        }
    }

    let mut remarks = options.filter.explain_no_match(&trace);
    if printed == Some(0) && remarks.is_empty() {
        remarks.extend(explain_no_events(&trace, options));
    }
    for omission in trace.omissions() {
        remarks.push(format!("{} {omission}", path.display()));
    }
    match (&options.format, trace.cut()) {
        // A summary has a row for the cut.
        (OutputFormat::Summary { .. }, _) => {}
        (_, Some(why)) => remarks.push(format!("{} was cut short: {why}", path.display())),
        (OutputFormat::Perfetto(_), None) if !trace.recording().exact_time => {
            remarks.push("for the true length of each call, record with --time exact".into());
        }
        _ => {}
    }
    Ok(remarks)
}

/// Why nothing was printed, though each filter matches something. `None` if nothing was asked for.
fn explain_no_events(trace: &Trace, options: &ShowOptions) -> Option<String> {
    match (&options.question, options.extent) {
        (_, Extent::Tail(0)) => None,
        (Question::History(name), _) => {
            Some(history::History::new(trace, name).explain_no_change())
        }
        (Question::Stack(_), _) => Some("no traced function is running at that event".to_owned()),
        _ if options.filter.is_empty() => None,
        _ => {
            let ends = trace.tasks().iter().map(|task| trace.last_nanos_of(task));
            Some(format!(
                "no event matches all of the filters; the trace has {} events in {:.6} s",
                trace.event_count(),
                ends.max().unwrap_or_default() as f64 / 1e9
            ))
        }
    }
}

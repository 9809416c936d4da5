//! One trace, for the eye or for another tool: as text, as JSON, in figures, or in `perfetto/` as a
//! timeline.
//!
//! The options, the highlighting and the pager also serve `logs::view`, which shows text logs.

mod error;
mod filter;
mod highlight;
mod input;
mod json;
mod options;
mod pager;
mod perfetto;
mod progress;
mod summary;
mod text;

pub use error::Error;
pub use filter::EventFilter;
pub use highlight::{HighlightRule, Highlighter};
pub use input::ShowInput;
pub use options::{OutputFormat, ShowOptions};
pub use pager::Pager;
pub use progress::progress_bar;

use crate::trace::Trace;
use std::io::Write;

/// Shows a trace. Returns remarks for the user, to be made once the output is complete.
pub fn show(
    input: ShowInput<'_>,
    options: &ShowOptions,
    out: &mut dyn Write,
) -> Result<Vec<String>, Error> {
    let path = input.path;
    let is_regular_file = input.size.is_some();
    let trace = if is_regular_file {
        Trace::open(path)?
    } else {
        Trace::read(input.reader, path)?
    };
    let filter = options.filter.for_trace(&trace)?;
    match &options.format {
        OutputFormat::Text => text::write(&trace, &filter, options, out)?,
        OutputFormat::Json => json::write(&trace, &filter, options.headers_only, out)?,
        OutputFormat::Summary { json } => summary::write(&trace, &filter, *json, out)?,
        OutputFormat::Perfetto(file) => {
            let exported = perfetto::export(&trace, &filter, file);
            exported.map_err(|source| Error::Export {
                path: file.clone(),
                source,
            })?;
        }
    }

    let mut remarks = Vec::new();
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

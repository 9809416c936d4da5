//! One trace or text log, for the eye: colour, sort, filter, export.

mod filter;
mod highlight;
mod json;
mod pager;
mod perfetto;
mod summary;
mod text;

pub use filter::Filter;
pub use highlight::{Painter, Rule};
pub use pager::Pager;

use crate::trace::{self, Trace};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::io::{self, BufRead, BufReader, Write};
use std::{fs::File, os::fd::AsFd, path::Path, path::PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Trace(#[from] trace::Error),
    #[error("cannot read {}: {source}", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("cannot write {}: {source}", path.display())]
    Export { path: PathBuf, source: io::Error },
    #[error("cannot write the output: {0}")]
    Output(#[from] io::Error),
    #[error(
        "cannot use a temporary file to sort: {0}; set TMPDIR to a folder with room for the log"
    )]
    Scratch(io::Error),
    #[error("{}:{line}: {reason}", path.display())]
    Rule {
        path: PathBuf,
        line: usize,
        reason: String,
    },
    #[error("{} has no timestamps of a known form; say where they are with --stamp REGEX", path.display())]
    NoStamps { path: PathBuf },
    #[error(
        "{0:?} is not a time; for a trace write the likes of 1.5s or 20ms, and for a log what its lines have"
    )]
    Time(String),
}

pub enum Form {
    Text,
    Json,
    Summary { json: bool },
    Perfetto(PathBuf),
}

pub struct Options {
    pub form: Form,
    pub filter: Filter,
    pub painter: Painter,
    pub headers_only: bool,
    /// Of a trace's values, only those that have changed.
    pub changes: bool,
    /// A trace is always in time order.
    pub sort: bool,
    /// Where a log's timestamps are, if that is not to be guessed.
    pub stamp: Option<regex::bytes::Regex>,
}

/// A file to show, which may be a trace or a text log.
pub struct Source<'p> {
    pub path: &'p Path,
    pub reader: BufReader<File>,
    /// `None` for a pipe or a device.
    pub size: Option<u64>,
}

impl Source<'_> {
    /// Opens the file at `path`, or standard input for `-`, and reads its first bytes.
    pub fn open(path: &Path) -> Result<Source<'_>, Error> {
        let unreadable = |source| Error::Read {
            path: path.into(),
            source,
        };
        // Opening /dev/stdin fails for a socket, and for a pipe that another user made.
        let file = if path == "-" {
            io::stdin().as_fd().try_clone_to_owned().map(File::from)
        } else {
            File::open(path)
        };
        let file = file.map_err(unreadable)?;
        let size = match file.metadata() {
            Ok(about) if about.is_file() && path != "-" => Some(about.len()),
            _ => None,
        };
        let mut reader = BufReader::with_capacity(64 << 10, file);
        reader.fill_buf().map_err(unreadable)?;
        Ok(Source { path, reader, size })
    }

    /// Whether the signature or the name says that this is a trace.
    pub fn claims_to_be_trace(&self) -> bool {
        Trace::has_signature(self.reader.buffer())
            || self.path.extension() == Some("trace".as_ref())
    }
}

/// Shows a trace. Returns a remark for the user, if one is due.
pub fn show(
    source: Source<'_>,
    options: &Options,
    out: &mut dyn Write,
) -> Result<Option<String>, Error> {
    let Source {
        path,
        reader: input,
        size,
    } = source;
    let trace = if size.is_some() {
        Trace::open(path)
    } else {
        Trace::read(input, path)
    }?;
    let filter = options.filter.for_trace(&trace)?;
    match &options.form {
        Form::Text => text::write(&trace, &filter, options, out)?,
        Form::Json => json::write(&trace, &filter, options.headers_only, out)?,
        &Form::Summary { json } => summary::write(&trace, &filter, json, out)?,
        Form::Perfetto(path) => {
            perfetto::export(&trace, &filter, path).map_err(|source| Error::Export {
                path: path.clone(),
                source,
            })?;
        }
    }
    for omission in trace.omissions() {
        crate::base::remark(format_args!("{} {omission}", path.display()));
    }
    // A summary has a row for the cut.
    if matches!(options.form, Form::Summary { .. }) {
        return Ok(None);
    }
    let is_coarse = matches!(options.form, Form::Perfetto(_)) && !trace.recording().exact_time;
    let coarse =
        is_coarse.then(|| "for the true length of each call, record with --time exact".into());
    Ok(trace
        .cut()
        .map(|why| format!("{} was cut short: {why}", path.display()))
        .or(coarse))
}

/// A bar on a terminal's stderr, which goes when it is dropped.
pub fn progress(work: &'static str, len: Option<u64>) -> ProgressBar {
    let (bar, template) = match len {
        Some(len) => (ProgressBar::new(len), "{msg} {bar:30} {percent}%"),
        None => (ProgressBar::no_length(), "{msg} {bytes}"),
    };
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    bar.with_style(style)
        .with_message(work)
        .with_finish(ProgressFinish::AndClear)
}

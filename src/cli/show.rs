//! `stepdiff show`

use super::common::{fail, glob_parser};
use crate::base::remark;
use crate::logs::view;
use crate::matcher::Glob;
use crate::show::{
    self, Error, EventFilter, HighlightRule, Highlighter, OutputFormat, Pager, ShowInput,
    ShowOptions,
};
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

/// As much as a pipe holds.
const OUTPUT_BUFFER_BYTES: usize = 64 << 10;

const EXAMPLES: &str = "\
Examples:
  stepdiff show run.trace --function 'parse_*' --changes
  stepdiff show --sort --headers-only --highlight 'lock-\\w+=red' dtrace.log";

/// Print one run: a trace, or a text log from any tracer
#[derive(clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Args {
    /// The trace or log; - for standard input
    #[arg(value_name = "TRACE|LOG")]
    input: PathBuf,
    /// Print one JSON object for each event
    #[arg(long)]
    json: bool,
    /// Print only how much there is, and whether anything is missing
    #[arg(long)]
    summary: bool,
    /// Write calls and marks to FILE, as a timeline for Perfetto
    #[arg(long, value_name = "FILE", conflicts_with_all = ["json", "summary"])]
    perfetto: Option<PathBuf>,
    /// Colour what matches, by name or as #RRGGBB; may be repeated
    #[arg(long, value_name = "REGEX=COLOR", allow_hyphen_values = true)]
    highlight: Vec<HighlightRule>,
    /// Read such rules from FILE, one a line
    #[arg(long, value_name = "FILE")]
    highlight_file: Vec<PathBuf>,
    /// Drop the data under each header: values, dumps and backtraces
    #[arg(long)]
    headers_only: bool,
    /// Of a trace's values, print only those that have changed
    #[arg(long, conflicts_with = "json")]
    changes: bool,
    /// Sort a log's records by their timestamps; a trace is always sorted
    #[arg(long)]
    sort: bool,
    /// Take the lines of a log that match as headers, and the first group as their time
    #[arg(long, value_name = "REGEX")]
    stamp: Option<regex::bytes::Regex>,
    /// Print straight to the terminal
    #[arg(long)]
    no_pager: bool,
    #[command(flatten)]
    filter: FilterArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
struct FilterArgs {
    /// Only these processes
    #[arg(long, value_name = "PID", value_delimiter = ',')]
    pid: Vec<i32>,
    /// Only these threads
    #[arg(long, value_name = "TID", value_delimiter = ',')]
    thread: Vec<i32>,
    /// Only these functions
    #[arg(long, value_name = "GLOB", value_parser = glob_parser())]
    function: Vec<String>,
    /// Only these source files
    #[arg(long, value_name = "GLOB", value_parser = glob_parser())]
    file: Vec<String>,
    /// Only from this time on: 1.5s or 20ms into a trace, or a timestamp of a log
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Only up to this time
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
}

impl FilterArgs {
    fn into_filter(self) -> EventFilter {
        let globs = |patterns: &[String]| patterns.iter().map(|text| Glob::new(text)).collect();
        EventFilter {
            pids: self.pid,
            threads: self.thread,
            functions: globs(&self.function),
            files: globs(&self.file),
            since: self.since,
            until: self.until,
        }
    }
}

pub fn run(args: Args) -> u8 {
    match print(args) {
        Ok(remarks) => {
            for text in remarks {
                remark(text);
            }
            0
        }
        // A reader that has gone wants no more.
        Err(Error::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => 0,
        Err(error) => fail(error, 2),
    }
}

/// Returns the remarks that are due once the pager has gone.
fn print(args: Args) -> Result<Vec<String>, Error> {
    let mut rules = args.highlight;
    for path in &args.highlight_file {
        rules.extend(HighlightRule::read_all(path)?);
    }
    // The pager's pipe is no terminal, so the choice is made for the stream behind it.
    let colour = anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never;
    let format = match args.perfetto {
        Some(path) => OutputFormat::Perfetto(path),
        None if args.summary => OutputFormat::Summary { json: args.json },
        None if args.json => OutputFormat::Json,
        None => OutputFormat::Text,
    };
    let options = ShowOptions {
        format,
        filter: args.filter.into_filter(),
        highlighter: Highlighter { rules, colour },
        headers_only: args.headers_only,
        changes: args.changes,
        sort: args.sort,
        stamp: args.stamp,
    };
    let pager = Pager::new(!args.no_pager && !args.summary);
    let mut out = BufWriter::with_capacity(OUTPUT_BUFFER_BYTES, pager);
    let input = ShowInput::open(&args.input)?;
    let mut remarks = Vec::new();
    if matches!(options.format, OutputFormat::Text) && view::is_log(&input) {
        view::show_log(input, &options, &mut out)?;
    } else {
        remarks = show::show(input, &options, &mut out)?;
    }
    out.flush()?;
    Ok(remarks)
}

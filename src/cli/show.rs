//! `stepdiff show`

use super::common::{fail, glob_parser};
use crate::base::remark;
use crate::logs::view;
use crate::matcher::Glob;
use crate::show::{
    self, Error, EventFilter, EventName, Extent, FilePattern, HighlightRule, Highlighter,
    OutputFormat, Pager, Question, ShowInput, ShowOptions,
};
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

/// As much as a pipe holds.
const OUTPUT_BUFFER_BYTES: usize = 64 << 10;

const EXAMPLES: &str = "\
Examples:
  stepdiff show run.trace --function 'parse_*' --changes
  stepdiff show crash.trace --stack last
  stepdiff show run.trace --history 'con->flags'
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
    question: QuestionArgs,
    #[command(flatten)]
    filter: FilterArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Questions about a trace")]
#[group(id = "questions", conflicts_with_all = ["summary", "perfetto"])]
struct QuestionArgs {
    /// Only the last N events
    #[arg(long, value_name = "N")]
    tail: Option<u64>,
    /// Only the events around this one, given by its number or as `last`
    #[arg(long, value_name = "EVENT", conflicts_with = "tail")]
    around: Option<EventName>,
    /// How many events --around shows on either side
    #[arg(long, value_name = "N", default_value_t = 10, requires = "around")]
    context: u64,
    /// The frames at this event, innermost first, each with its variables
    #[arg(long, value_name = "EVENT", conflicts_with_all = ["tail", "around", "history", "tree"])]
    stack: Option<EventName>,
    /// Each change of a variable, or of a part of one such as `con->flags`
    #[arg(long, value_name = "VARIABLE", conflicts_with = "tree")]
    history: Option<String>,
    /// The call tree: one line for each call, with its parameters
    #[arg(long)]
    tree: bool,
    /// Only the calls down to this depth
    #[arg(long, value_name = "N", requires = "tree")]
    depth: Option<usize>,
}

impl QuestionArgs {
    fn question(&self) -> Question {
        match (self.stack, &self.history) {
            (Some(event), _) => Question::Stack(event),
            (_, Some(name)) => Question::History(name.clone()),
            _ if self.tree => Question::Tree(self.depth.unwrap_or(usize::MAX)),
            _ => Question::Events,
        }
    }

    fn extent(&self) -> Extent {
        match (self.tail, self.around) {
            (Some(count), _) => Extent::Tail(count),
            (_, Some(event)) => Extent::Around(event, self.context),
            _ => Extent::All,
        }
    }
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
    /// Only these source files, or lines of them: `main.c:40`, `main.c:40-52`
    #[arg(long, value_name = "GLOB[:LINE]", value_parser = glob_parser())]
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
        EventFilter {
            pids: self.pid,
            threads: self.thread,
            functions: self.function.iter().map(|text| Glob::new(text)).collect(),
            files: self
                .file
                .iter()
                .map(|text| FilePattern::new(text))
                .collect(),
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
        question: args.question.question(),
        extent: args.question.extent(),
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
    let remarks = if !options.needs_trace() && view::is_log(&input) {
        view::show_log(input, &options, &mut out)?
    } else {
        show::show(input, &options, &mut out)?
    };
    out.flush()?;
    Ok(remarks)
}

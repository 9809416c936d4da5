//! `stepdiff view`

use super::common::fail;
use super::report::TROUBLE;
use super::scope::{ScopeArgs, ScopeError};
use crate::base::{Pair, remark};
use crate::diff::{self, Options};
use crate::show::{self, EventName, ShowInput, progress_bar};
use crate::trace::{self, Trace};
use crate::view::{self, Browser, ComparedRuns, NamedTrace};
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

const EXAMPLES: &str = "\
Examples:
  stepdiff view crash.trace --event last
  stepdiff view good.trace bad.trace
  stepdiff view --call handle_request:1,2 server.trace";

/// Browse one run, or two side by side, in the terminal; `?` lists the keys
#[derive(clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Args {
    /// The trace; with a second, that of the run that works
    trace: PathBuf,
    /// The trace of the run that fails
    #[arg(conflicts_with = "call")]
    bad: Option<PathBuf>,
    /// Open at this event, given by its number or as `last`; of two runs, it is the bad one's
    #[arg(long, value_name = "EVENT")]
    event: Option<EventName>,
    #[command(flatten)]
    scope: ScopeArgs,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("view needs a terminal; `stepdiff show` and `stepdiff diff` print the same to a pipe")]
    NoTerminal,
    #[error("--function, --file and --exclude choose what is compared; give two traces, or --call")]
    NothingCompared,
    #[error(transparent)]
    Show(#[from] show::Error),
    #[error(transparent)]
    Trace(#[from] trace::Error),
    #[error(transparent)]
    Scope(#[from] ScopeError),
    #[error("cannot use the terminal: {0}")]
    Terminal(#[from] io::Error),
}

pub fn run(args: Args) -> u8 {
    match browse(&args) {
        Ok(()) => 0,
        Err(error) => fail(error, TROUBLE),
    }
}

fn browse(args: &Args) -> Result<(), Error> {
    let first = open(&args.trace)?;
    let second = args.bad.as_deref().map(open).transpose()?;
    let is_compared = second.is_some() || args.scope.call.is_some();
    if !is_compared && args.scope.is_given() {
        return Err(Error::NothingCompared);
    }
    if !io::stdout().is_terminal() {
        return Err(Error::NoTerminal);
    }
    let traces = Pair::new(&first, second.as_ref().unwrap_or(&first));
    let paths = Pair::new(&args.trace, args.bad.as_ref().unwrap_or(&args.trace));
    let mut named = Pair::of(|side| NamedTrace {
        name: paths[side].display().to_string(),
        trace: traces[side],
    });
    let mut browser = if is_compared {
        // Like `show`, it is for the eyes of whoever can read the traces.
        let mut options = Options {
            show_secrets: true,
            ..Options::default()
        };
        for warning in args.scope.apply(traces, &mut options)? {
            remark(format_args!("warning: {warning}"));
        }
        for (run, call) in named
            .iter_mut()
            .zip(options.calls.iter().flat_map(Pair::iter))
        {
            run.name.clone_from(&call.label);
        }
        let progress = progress_bar("comparing", Some(1));
        progress.tick();
        let (report, alignment) = diff::align(traces, &options);
        drop(progress);
        Browser::of_two(named, ComparedRuns { report, alignment })?
    } else {
        Browser::of_one(named.bad)?
    };
    if let Some(event) = args.event {
        browser.go_to_event(event)?;
    }
    Ok(view::run(browser)?)
}

fn open(path: &Path) -> Result<Trace, Error> {
    Ok(ShowInput::open(path)?.into_trace()?)
}

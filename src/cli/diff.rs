//! `stepdiff diff`

use super::common;
use super::report::{self, ReportArgs, TROUBLE};
use super::scope::{ScopeArgs, ScopeError};
use crate::base::{Pair, Side, remark};
use crate::diff::html::{Compared, HtmlPage};
use crate::diff::{self, Options};
use crate::logs::words::{self, Log};
use crate::show::{self, ShowInput};
use crate::trace::{self, Trace};
use std::path::{Path, PathBuf};

const EXAMPLES: &str = "\
Examples:
  stepdiff diff good.trace bad.trace
  stepdiff diff --also-good good2.trace good.trace bad.trace --html report.html
  stepdiff diff --call handle_request:1,2 server.trace
  stepdiff diff -3 good.log bad.log";

const TRY_WHY: &str =
    "`stepdiff why GOOD BAD` re-runs the program to find which difference in context matters";

/// Compare two traces, or two text logs; exits with 0 if they agree, 1 if they diverge, 2 on trouble
#[derive(clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Args {
    /// The run that works: a trace or a text log, or - for standard input
    good: PathBuf,
    /// The run that fails; with --call there is none
    #[arg(required_unless_present = "call", conflicts_with = "call")]
    bad: Option<PathBuf>,
    /// Another run that works, to learn what is noise; may be repeated
    #[arg(long, value_name = "TRACE", conflicts_with = "call")]
    also_good: Vec<PathBuf>,
    /// Another run that fails, to learn what is noise; may be repeated
    #[arg(long, value_name = "TRACE", conflicts_with = "call")]
    also_bad: Vec<PathBuf>,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    scope: ScopeArgs,
    #[command(flatten)]
    words: words::WordFlags,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Read(#[from] show::Error),
    #[error(transparent)]
    Scope(#[from] ScopeError),
    #[error(
        "--call, --function, --file and --exclude work only with traces; cut a text log with grep"
    )]
    ScopedLogs,
    #[error("{} is a trace and {} is not a stepdiff trace; give two traces, or two text logs", trace.display(), log.display())]
    Mixed { trace: PathBuf, log: PathBuf },
    #[error("--also-good and --also-bad work only with traces; for text logs, add a --mask")]
    CalibratedLogs,
    #[error("{} cannot be read to its end, so it is not known whether the runs agree; record that run again", .0.display())]
    Broken(PathBuf),
    #[error("{} has no process, because none was caught; check the name that was waited for, and record that run again", .0.display())]
    NoProcess(PathBuf),
    #[error(transparent)]
    Trace(#[from] trace::Error),
    #[error(transparent)]
    Log(#[from] words::LogError),
    #[error(transparent)]
    Report(#[from] report::Error),
}

enum DiffOperand {
    Trace(Box<Trace>),
    Log(Log),
}

pub fn run(args: Args) -> u8 {
    args.compare()
        .unwrap_or_else(|error| common::fail(error, TROUBLE))
}

impl Args {
    fn paths(&self) -> Pair<&PathBuf> {
        Pair::new(&self.good, self.bad.as_ref().unwrap_or(&self.good))
    }

    /// Returns the exit status.
    fn compare(&self) -> Result<u8, Error> {
        let paths = self.paths();
        self.report.check(
            paths
                .into_iter()
                .chain(&self.also_good)
                .chain(&self.also_bad),
        )?;
        if self.bad.is_none() {
            let trace = ShowInput::open(&self.good)?.into_trace()?;
            return self.compare_traces(Pair::new(&trace, &trace));
        }
        let Pair { good, bad } = Pair::in_parallel(|side| open(paths[side]));
        let mixed = |trace: Side| Error::Mixed {
            trace: paths[trace].clone(),
            log: paths[trace.other()].clone(),
        };
        match (good?, bad?) {
            (DiffOperand::Trace(good), DiffOperand::Trace(bad)) => {
                self.compare_traces(Pair::new(&good, &bad))
            }
            (DiffOperand::Trace(_), DiffOperand::Log(_)) => Err(mixed(Side::Good)),
            (DiffOperand::Log(_), DiffOperand::Trace(_)) => Err(mixed(Side::Bad)),
            _ if !self.also_good.is_empty() || !self.also_bad.is_empty() => {
                Err(Error::CalibratedLogs)
            }
            _ if self.scope.is_given() => Err(Error::ScopedLogs),
            (DiffOperand::Log(good), DiffOperand::Log(bad)) => {
                self.compare_logs(&Pair::new(good, bad))
            }
        }
    }

    fn compare_traces(&self, traces: Pair<&Trace>) -> Result<u8, Error> {
        for side in Side::BOTH {
            require_process(traces[side], self.paths()[side])?;
        }
        let status = self.compare_events_or_words(traces)?;
        for side in Side::BOTH {
            if traces[side].is_broken() && status == 0 {
                return Err(Error::Broken(self.paths()[side].clone()));
            }
        }
        Ok(status)
    }

    fn compare_events_or_words(&self, traces: Pair<&Trace>) -> Result<u8, Error> {
        let mut options = Options {
            no_mask: self.words.no_mask,
            ..self.report.options()
        };
        for warning in self.scope.apply(traces, &mut options)? {
            remark(format_args!("warning: {warning}"));
        }
        if self.words.is_given() {
            if !self.also_good.is_empty() || !self.also_bad.is_empty() {
                remark("warning: --also-good and --also-bad are not used when words are compared");
            }
            let names = self.paths().map(|path| path.display().to_string());
            let logs = words::logs_of(
                names.each_ref().map(String::as_str),
                traces,
                &options,
                &self.words,
            )?;
            for side in Side::BOTH {
                for omission in traces[side].omissions() {
                    remark(format_args!("{} {omission}", names[side]));
                }
            }
            return self.compare_logs(&logs);
        }
        let (also_good, also_bad) = (open_all(&self.also_good)?, open_all(&self.also_bad)?);
        let mut report = diff::compare(traces.good, traces.bad, &also_good, &also_bad, &options);
        if !report.look_next.is_empty() && !report.context.is_empty() && options.calls.is_none() {
            report.look_next.push(TRY_WHY.to_owned());
        }
        let page = HtmlPage {
            report: &report,
            compared: Compared::Traces(traces),
            options: &options,
            proof: &[],
        };
        Ok(self
            .report
            .deliver(&page, &report, |mut out| diff::render(&report, &mut out))?)
    }

    fn compare_logs(&self, logs: &Pair<Log>) -> Result<u8, Error> {
        let comparison = words::compare(&logs.good, &logs.bad, &self.words);
        if let Some(caveat) = comparison.caveat() {
            common::fail(caveat, 0);
        }
        let report = comparison.report();
        let page = HtmlPage {
            report: &report,
            compared: Compared::Logs(logs.each_ref().map(|log| (log.name(), log.text()))),
            options: &self.report.options(),
            proof: &[],
        };
        Ok(self
            .report
            .deliver(&page, &report, |out| comparison.write(out, &self.words))?)
    }
}

fn open(path: &Path) -> Result<DiffOperand, Error> {
    let input = ShowInput::open(path)?;
    if input.has_trace_signature() {
        return Ok(DiffOperand::Trace(input.into_trace()?.into()));
    }
    Ok(DiffOperand::Log(Log::read(
        &path.display().to_string(),
        input.reader,
    )?))
}

fn open_all(paths: &[PathBuf]) -> Result<Vec<Trace>, Error> {
    let mut traces = Vec::new();
    for path in paths {
        let trace = ShowInput::open(path)?.into_trace()?;
        require_process(&trace, path)?;
        traces.push(trace);
    }
    Ok(traces)
}

fn require_process(trace: &Trace, path: &Path) -> Result<(), Error> {
    // A file that was cut may have lost its processes, and the report says that it was cut.
    if !trace.tasks().is_empty() || trace.is_broken() {
        return Ok(());
    }
    Err(Error::NoProcess(path.into()))
}

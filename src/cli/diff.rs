//! `stepdiff diff`

use super::common::{self, Common};
use super::report::{self, ReportArgs, TROUBLE};
use crate::diff;
use crate::diff::html;
use crate::diff::{Options, Report};
use crate::logs::words;
use crate::logs::words::Log;
use crate::trace::{self, Trace};
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

const EXAMPLES: &str = "\
Examples:
  stepdiff diff good.trace bad.trace
  stepdiff diff --also-good good2.trace good.trace bad.trace --html report.html
  stepdiff diff -3 good.log bad.log";

const TRY_WHY: &str =
    "`stepdiff why GOOD BAD` re-runs the program to find which difference in context matters";

/// Compare two traces, or two text logs; exits with 0 if they agree, 1 if they diverge, 2 on trouble
#[derive(clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Args {
    /// The run that works: a trace or a text log, or - for standard input
    good: PathBuf,
    /// The run that fails
    bad: PathBuf,
    /// Another run that works, to learn what is noise; may be repeated
    #[arg(long, value_name = "TRACE")]
    also_good: Vec<PathBuf>,
    /// Another run that fails, to learn what is noise; may be repeated
    #[arg(long, value_name = "TRACE")]
    also_bad: Vec<PathBuf>,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    words: words::WordFlags,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("cannot read {}: {source}", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("{} is a trace and {} is not a stepdiff trace; give two traces, or two text logs", trace.display(), log.display())]
    Mixed { trace: PathBuf, log: PathBuf },
    #[error("--also-good and --also-bad work only with traces; for text logs, add a --mask")]
    CalibratedLogs,
    #[error("{} cannot be read to its end, so it is not known whether the runs agree; record that run again", .0.display())]
    Broken(PathBuf),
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

pub fn run(args: Args, _common: &Common) -> u8 {
    args.compare()
        .unwrap_or_else(|error| common::fail(error, TROUBLE))
}

impl Args {
    /// Returns the exit status.
    fn compare(&self) -> Result<u8, Error> {
        let (good, bad) = rayon::join(|| open(&self.good), || open(&self.bad));
        let mixed = |trace: &Path, log: &Path| {
            Err(Error::Mixed {
                trace: trace.into(),
                log: log.into(),
            })
        };
        match (good?, bad?) {
            (DiffOperand::Trace(good), DiffOperand::Trace(bad)) => {
                self.compare_traces([&good, &bad])
            }
            (DiffOperand::Trace(_), DiffOperand::Log(_)) => mixed(&self.good, &self.bad),
            (DiffOperand::Log(_), DiffOperand::Trace(_)) => mixed(&self.bad, &self.good),
            _ if !self.also_good.is_empty() || !self.also_bad.is_empty() => {
                Err(Error::CalibratedLogs)
            }
            (DiffOperand::Log(good), DiffOperand::Log(bad)) => self.compare_logs(&[good, bad]),
        }
    }

    fn options(&self) -> Options {
        Options {
            no_mask: self.words.no_mask,
            ..self.report.options()
        }
    }

    fn compare_traces(&self, [good, bad]: [&Trace; 2]) -> Result<u8, Error> {
        if self.words.is_given() {
            let names = [&self.good, &self.bad].map(|path| path.display().to_string());
            let logs = words::logs_of(
                [(&names[0], good), (&names[1], bad)],
                &self.options(),
                &self.words,
            )?;
            for (name, trace) in names.iter().zip([good, bad]) {
                for omission in trace.omissions() {
                    crate::base::remark(format_args!("{name} {omission}"));
                }
            }
            return self.compare_logs(&logs);
        }
        let open_all = |paths: &[PathBuf]| {
            paths
                .iter()
                .map(|path| Trace::open(path))
                .collect::<Result<Vec<_>, _>>()
        };
        let (also_good, also_bad) = (open_all(&self.also_good)?, open_all(&self.also_bad)?);
        let mut report = diff::compare(good, bad, &also_good, &also_bad, &self.options());
        if !report.look_next.is_empty() && !report.context.is_empty() {
            report.look_next.push(TRY_WHY.to_owned());
        }
        let status = self.deliver(&report, Some([good, bad]), |mut out| {
            diff::render(&report, &mut out)
        })?;
        for (path, trace) in [(&self.good, good), (&self.bad, bad)] {
            if trace.is_broken() && !report.diverged {
                return Err(Error::Broken(path.clone()));
            }
        }
        Ok(status)
    }

    fn compare_logs(&self, [good, bad]: &[Log; 2]) -> Result<u8, Error> {
        let comparison = words::compare(good, bad, &self.words)?;
        if let Some(caveat) = comparison.caveat() {
            common::fail(caveat, 0);
        }
        self.deliver(&comparison.report(), None, |out| {
            comparison.write(out, &self.words)
        })
    }

    fn deliver(
        &self,
        report: &Report,
        traces: Option<[&Trace; 2]>,
        as_text: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<u8, Error> {
        let page = html::HtmlPage {
            report,
            traces,
            options: &self.options(),
            proof: &[],
        };
        Ok(self.report.deliver(&page, report, as_text)?)
    }
}

/// A pipe can be read only once, so its first bytes are handed on with the rest.
fn open(path: &Path) -> Result<DiffOperand, Error> {
    let failed = |source| Error::Read {
        path: path.into(),
        source,
    };
    let is_stdin = path == Path::new("-");
    let mut source: Box<dyn Read> = if is_stdin {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path).map_err(failed)?)
    };
    let mut start = Vec::new();
    source
        .by_ref()
        .take(16)
        .read_to_end(&mut start)
        .map_err(failed)?;
    let is_trace = Trace::has_signature(&start);
    let whole = start.chain(source);
    if !is_trace {
        return Ok(DiffOperand::Log(Log::read(
            &path.display().to_string(),
            whole,
        )?));
    }
    let trace = if !is_stdin && path.is_file() {
        Trace::open(path)?
    } else {
        Trace::read(whole, path)?
    };
    Ok(DiffOperand::Trace(trace.into()))
}

//! `stepdiff why`

use super::common::{Common, fail};
use super::report::{ReportArgs, TROUBLE};
use super::selection::SelectionArgs;
use crate::attach;
use crate::diff;
use crate::diff::html::Page;
use crate::diff::{Bound, Report};
use crate::why::{self, Answer, Options, Pair, Proof};
use clap::ValueEnum;
use owo_colors::OwoColorize;
use std::io::{self, Write};
use std::{ffi::OsString, path::PathBuf, time::Duration};

const EXAMPLES: &str = "\
Examples:
  stepdiff why --good 'ls d -A' --bad 'POSIXLY_CORRECT=1 ls d -A'
  stepdiff why by-hand.trace from-cron.trace
  stepdiff why --good ./job --bad 'env -i ./job' --check 'test -s out.csv' --html why.html";

/// Run a good and a bad command again and again, and prove what makes them differ
#[derive(clap::Args)]
#[command(before_help = EXAMPLES)]
#[command(
    override_usage = "stepdiff why [OPTIONS] --good <CMD> --bad <CMD>\n       stepdiff why [OPTIONS] <GOOD> <BAD>"
)]
pub struct Args {
    /// The trace of a run that went well; its command is run again
    #[arg(value_name = "GOOD", requires = "bad_trace", conflicts_with_all = ["good", "bad"], required_unless_present_any = ["good", "bad"])]
    good_trace: Option<PathBuf>,
    /// The trace of a run that went wrong
    #[arg(value_name = "BAD")]
    bad_trace: Option<PathBuf>,
    /// A shell line that goes well
    #[arg(long, value_name = "CMD", requires = "bad")]
    good: Option<OsString>,
    /// A shell line that goes wrong
    #[arg(long, value_name = "CMD", requires = "good")]
    bad: Option<OsString>,
    /// The process whose context to compare and change [default: the one that goes differently]
    #[arg(long, value_name = "NAME")]
    name: Option<OsString>,
    /// A shell line that follows each run, reads its output, and succeeds if the run was good
    #[arg(long, value_name = "CMD")]
    check: Option<OsString>,
    /// Show what the traces ask to run, compare them, and run nothing
    #[arg(long, conflicts_with = "good")]
    dry_run: bool,
    #[command(flatten)]
    report: ReportArgs,
    /// Tell of each run, and of the code that was chosen for tracing
    #[arg(short, long)]
    verbose: bool,
    /// How often each side runs, to learn what is new in each run
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..), help_heading = "Bounds")]
    runs: u16,
    /// The most runs in all
    #[arg(long, value_name = "N", default_value_t = 120, help_heading = "Bounds")]
    max_runs: usize,
    /// End a run after this long [default: ten times the longest so far, and at least 5]
    #[arg(long, value_name = "SECONDS", value_parser = seconds, help_heading = "Bounds")]
    timeout: Option<Duration>,
    /// The most time in all
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = seconds, help_heading = "Bounds")]
    max_time: Duration,
    /// Stop tracing a run after about this many hits with values, or five times as many without
    #[arg(
        long,
        value_name = "N",
        default_value_t = 10_000_000,
        help_heading = "Bounds"
    )]
    max_hits: u64,
    #[command(flatten)]
    selection: SelectionArgs,
}

#[derive(serde::Serialize)]
struct Json<'a> {
    #[serde(flatten)]
    report: &'a Report,
    proof: &'a Proof,
}

pub fn run(args: Args, common: &Common) -> u8 {
    attach::catch_interrupts();
    let options = args.options(common);
    let answer = match (args.good, args.bad, args.good_trace, args.bad_trace) {
        (Some(good), Some(bad), ..) => why::from_lines(&Pair { good, bad }, &options),
        (.., Some(good), Some(bad)) => why::from_traces(&Pair { good, bad }, &options),
        _ => unreachable!("clap asks for two lines or two traces"),
    };
    let answer = match answer {
        Ok(_) if attach::stop_requested() => return fail(why::Error::Interrupted, TROUBLE),
        Ok(answer) => answer,
        Err(error) => return fail(error, TROUBLE),
    };
    let Answer {
        report,
        proof,
        traces,
    } = &answer;
    let page = Page {
        report,
        traces: Some([&traces.good, &traces.bad]),
        options: &options.diff,
        proof: &proof.rows(),
    };
    let delivered = args
        .report
        .deliver(&page, &Json { report, proof }, |mut out| {
            print(&answer, &mut out)
        });
    delivered.unwrap_or_else(|error| fail(error, TROUBLE))
}

impl Args {
    fn options(&self, common: &Common) -> Options {
        let engine = self
            .selection
            .engine
            .to_possible_value()
            .expect("no engine is hidden");
        let mut record_flags = vec![format!("--engine={}", engine.get_name()).into()];
        for (flag, folders) in [
            ("--debug-dir", &common.debug_dir),
            ("--source-dir", &common.source_dir),
        ] {
            record_flags.extend(
                folders
                    .iter()
                    .flat_map(|folder| [flag.into(), folder.into()]),
            );
        }
        for (old, new) in &common.source_map {
            record_flags.extend([
                "--source-map".into(),
                [old.as_os_str(), new.as_os_str()].join("=".as_ref()),
            ]);
        }
        let bound = Bound {
            time: why::longest_step(self.max_time),
            is_interrupted: attach::stop_requested,
        };
        Options {
            name: self.name.clone(),
            selection: self.selection.selection(),
            record_flags,
            check: self.check.clone(),
            runs: self.runs.into(),
            max_runs: self.max_runs,
            timeout: self.timeout,
            max_time: self.max_time,
            max_hits: self.max_hits,
            dry_run: self.dry_run,
            verbose: self.verbose,
            diff: diff::Options {
                bound: Some(bound),
                ..self.report.options()
            },
        }
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    // Times are multiplied and added to the clock, which must not overflow.
    let duration = duration.map(|duration| duration.min(Duration::from_secs(u32::MAX.into())));
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or("write a number of seconds above 0, such as 2.5")
}

fn print(answer: &Answer, out: &mut impl Write) -> io::Result<()> {
    let verdict = match &answer.report.cause {
        Some(cause) if cause.confirmed => format!(
            "{} {}",
            cause.phrase().bold(),
            "(confirmed by re-runs)".green()
        ),
        Some(cause) => format!(
            "probably {} {}",
            cause.phrase().bold(),
            "(not proved)".yellow()
        ),
        None if answer.proof.flaky => format!("unknown: the failure is {}", "flaky".yellow()),
        None if answer.report.diverged => "unknown".to_owned(),
        None if answer.proof.bounded => {
            "none: the runs do not diverge as far as they were compared".to_owned()
        }
        None => "none: the runs do not diverge".to_owned(),
    };
    for (label, text) in [("cause", verdict)].into_iter().chain(answer.proof.rows()) {
        writeln!(out, "{:<9}{text}", label.bold())?;
    }
    writeln!(out)?;
    diff::render(&answer.report, out)
}

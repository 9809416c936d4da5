//! `stepdiff why`

use super::common::{Common, fail};
use super::selection::SelectionArgs;
use crate::diff::{self, Report, html::Page};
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

const TROUBLE: u8 = 2;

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
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
    /// Also write the report as a web page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// List the differences that were set aside, and why
    #[arg(long)]
    show_noise: bool,
    /// Show the values of variables that look like secrets
    #[arg(long)]
    show_secrets: bool,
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
    #[command(flatten)]
    selection: SelectionArgs,
}

pub fn run(args: Args, common: &Common) -> u8 {
    crate::attach::catch_interrupts();
    let options = args.options(common);
    let answer = match (args.good, args.bad, args.good_trace, args.bad_trace) {
        (Some(good), Some(bad), ..) => why::from_lines(&Pair { good, bad }, &options),
        (.., Some(good), Some(bad)) => why::from_traces(&Pair { good, bad }, &options),
        _ => unreachable!("clap asks for two lines or two traces"),
    };
    let answer = match answer {
        Ok(answer) => answer,
        Err(error) => return fail(error, TROUBLE),
    };
    let mut out = anstream::stdout().lock();
    let printed = if args.json { print_json(&answer, &mut out) } else { print(&answer, &mut out) };
    let traces = Some([&answer.traces.good, &answer.traces.bad]);
    let page = Page { report: &answer.report, traces, options: &options.diff, proof: &answer.proof.rows() };
    match (printed, args.html.map_or(Ok(()), |path| page.save(&path))) {
        (Err(error), _) if error.kind() != io::ErrorKind::BrokenPipe => {
            fail(format_args!("cannot write the report: {error}"), TROUBLE)
        }
        (_, Err(error)) => fail(error, TROUBLE),
        _ => u8::from(answer.report.diverged),
    }
}

impl Args {
    fn options(&self, common: &Common) -> Options {
        let engine = self.selection.engine.to_possible_value().expect("no engine is hidden");
        let mut record_flags = vec![format!("--engine={}", engine.get_name()).into()];
        for (flag, folders) in [("--debug-dir", &common.debug_dir), ("--source-dir", &common.source_dir)] {
            record_flags.extend(folders.iter().flat_map(|folder| [flag.into(), folder.into()]));
        }
        for (old, new) in &common.source_map {
            record_flags.extend(["--source-map".into(), [old.as_os_str(), new.as_os_str()].join("=".as_ref())]);
        }
        Options {
            name: self.name.clone(),
            selection: self.selection.selection(),
            record_flags,
            check: self.check.clone(),
            runs: self.runs.into(),
            max_runs: self.max_runs,
            timeout: self.timeout,
            max_time: self.max_time,
            dry_run: self.dry_run,
            verbose: self.verbose,
            diff: diff::Options {
                show_noise: self.show_noise,
                show_secrets: self.show_secrets,
                ..diff::Options::default()
            },
        }
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("write a number of seconds above 0, such as 2.5")
}

fn print_json(answer: &Answer, out: &mut impl Write) -> io::Result<()> {
    #[derive(serde::Serialize)]
    struct Json<'a> {
        #[serde(flatten)]
        report: &'a Report,
        proof: &'a Proof,
    }
    serde_json::to_writer(&mut *out, &Json { report: &answer.report, proof: &answer.proof })?;
    writeln!(out)
}

fn print(answer: &Answer, out: &mut impl Write) -> io::Result<()> {
    let verdict = match &answer.report.cause {
        Some(cause) if cause.confirmed => format!("{} {}", cause.phrase().bold(), "(confirmed by re-runs)".green()),
        Some(cause) => format!("probably {} {}", cause.phrase().bold(), "(not proved)".yellow()),
        None if answer.proof.flaky => format!("unknown: the failure is {}", "flaky".yellow()),
        None if answer.report.diverged => "unknown".to_owned(),
        None => "none: the runs do not diverge".to_owned(),
    };
    for (label, text) in [("cause", verdict)].into_iter().chain(answer.proof.rows()) {
        writeln!(out, "{:<9}{text}", label.bold())?;
    }
    writeln!(out)?;
    diff::render(&answer.report, out)
}

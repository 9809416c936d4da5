//! `stepdiff why`

use super::common::{Common, fail, positive_seconds};
use super::report::{ReportArgs, TROUBLE};
use super::selection::SelectionArgs;
use crate::attach;
use crate::base::{Bytes, Pair, base_name, check_output, create_output};
use crate::diff::html::{Compared, HtmlPage};
use crate::diff::{self, Report, TimeBound};
use crate::probe::Engine;
use crate::record::{self, RecorderSettings, RerunEngine, Selection};
use crate::why::{self, Answer, Proof, WhyHelper, WhyOptions};
use owo_colors::OwoColorize;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

const NO_UPROBES: &str = "\
why cannot use --engine uprobe: it changes a process's context at its exec, and only the rewrite \
and ptrace engines can do that; leave the flag out";

const EXAMPLES: &str = "\
Examples:
  stepdiff why --good 'ls d -A' --bad 'POSIXLY_CORRECT=1 ls d -A'
  stepdiff why by-hand.trace from-cron.trace
  stepdiff why --flaky './test_queue'
  stepdiff why --good ./job --bad 'env -i ./job' --check 'test -s out.csv' --html why.html";

/// Run a good and a bad command again and again, and prove what makes them differ
#[derive(clap::Args)]
#[command(before_help = EXAMPLES)]
#[command(
    override_usage = "stepdiff why [OPTIONS] --good <CMD> --bad <CMD>\n       stepdiff why [OPTIONS] <GOOD> <BAD>\n       stepdiff why [OPTIONS] --flaky <CMD>"
)]
pub struct Args {
    /// The trace of a run that went well; its command is run again
    #[arg(value_name = "GOOD", requires = "bad_trace", conflicts_with_all = ["good", "bad"], required_unless_present_any = ["good", "bad", "flaky", "helper"])]
    good_trace: Option<PathBuf>,
    /// The trace of a run that went wrong
    #[arg(value_name = "BAD")]
    bad_trace: Option<PathBuf>,
    /// A shell command that goes well
    #[arg(long, value_name = "CMD", requires = "bad")]
    good: Option<OsString>,
    /// A shell command that goes wrong
    #[arg(long, value_name = "CMD", requires = "good")]
    bad: Option<OsString>,
    /// A shell command that sometimes fails: run it until it has gone both ways, and compare those runs
    #[arg(long, value_name = "CMD", conflicts_with_all = ["good_trace", "good", "bad", "dry_run", "cause_only"])]
    flaky: Option<OsString>,
    /// Save the two traces that the findings refer to in this folder, for `show` and `view`
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    /// The process to start from, with its descendants [default: the one that goes differently]
    #[arg(long, value_name = "NAME")]
    name: Option<OsString>,
    /// A shell command that follows each run, reads its output, and succeeds if the run was good
    #[arg(long, value_name = "CMD")]
    check: Option<OsString>,
    /// Show what the traces ask to run, compare them, and run nothing
    #[arg(long, conflicts_with = "good")]
    dry_run: bool,
    /// Prove the cause, and look for no line
    #[arg(long)]
    cause_only: bool,
    #[command(flatten)]
    report: ReportArgs,
    /// Tell of each run, and of the code that was chosen for tracing
    #[arg(short, long)]
    verbose: bool,
    /// How often each side runs, to learn what is new in each run
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..), help_heading = "Bounds")]
    runs: u16,
    /// The most runs in all
    #[arg(long, value_name = "N", default_value_t = 300, help_heading = "Bounds")]
    max_runs: usize,
    /// End a run after this long [default: ten times the longest so far, and at least 5]
    #[arg(long, value_name = "SECONDS", value_parser = positive_seconds, help_heading = "Bounds")]
    timeout: Option<Duration>,
    /// The most time in all
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = positive_seconds, help_heading = "Bounds")]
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
    /// Act as one of the processes that `why` starts, with requests on standard input
    #[arg(long, hide = true, exclusive = true)]
    helper: Option<WhyHelper>,
}

#[derive(serde::Serialize)]
struct WhyJson<'a> {
    #[serde(flatten)]
    report: &'a Report,
    proof: &'a Proof,
}

pub fn run(args: Args, common: &Common) -> u8 {
    match args.helper {
        Some(WhyHelper::Keeper) => return why::serve_as_keeper(),
        Some(WhyHelper::Recorder) => return record::serve_reruns(),
        None => {}
    }
    let engine = match args.selection.engine {
        Engine::Auto => RerunEngine::Auto,
        Engine::Rewrite => RerunEngine::Rewrite,
        Engine::Ptrace => RerunEngine::Ptrace,
        Engine::Uprobe => return fail(NO_UPROBES, TROUBLE),
    };
    if let Err(error) = args
        .report
        .check(args.good_trace.iter().chain(&args.bad_trace))
    {
        return fail(error, TROUBLE);
    }
    let kept = match args.keep.as_deref().map(prepare_folder).transpose() {
        Ok(paths) => paths,
        Err(error) => return fail(error, TROUBLE),
    };
    attach::catch_interrupts();
    let options = args.options(engine, common);
    let commands = Pair::new(args.good, args.bad).transpose();
    let paths = Pair::new(args.good_trace, args.bad_trace).transpose();
    let answer = match (commands, paths, &args.flaky) {
        (Some(commands), ..) => why::from_commands(&commands, &options),
        (_, Some(paths), _) => why::from_traces(&paths, &options),
        (.., Some(command)) => why::from_flaky(command, &options),
        _ => unreachable!("clap asks for two commands, two traces or a flaky command"),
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
    let page = HtmlPage {
        report,
        compared: Compared::Traces(traces.each_ref()),
        options: &options.diff,
        proof: &proof.rows(report.cause.as_ref()),
    };
    let json = WhyJson { report, proof };
    let delivered = args
        .report
        .deliver(&page, &json, |mut out| print(&answer, &options, &mut out));
    let mut status = delivered.unwrap_or_else(|error| fail(error, TROUBLE));
    for (path, trace) in kept.iter().flat_map(Pair::iter).zip(traces.iter()) {
        if let Err(error) = create_output(path).and_then(|mut file| trace.copy_to(&mut file)) {
            status = fail(
                format_args!("cannot write {}: {error}", path.display()),
                TROUBLE,
            );
        }
    }
    status
}

/// Makes the folder for `--keep`, and returns the paths of the two traces in it.
fn prepare_folder(folder: &Path) -> Result<Pair<PathBuf>, String> {
    Pair::try_of(|side| {
        let path = folder.join(format!("{}.trace", side.name()));
        if path.exists() {
            return Err(format!(
                "{} is there already; remove it, or give --keep another folder",
                path.display()
            ));
        }
        match std::fs::create_dir_all(folder).and_then(|()| check_output(&path)) {
            Ok(()) => Ok(path),
            Err(error) => Err(format!("cannot write {}: {error}", path.display())),
        }
    })
}

impl Args {
    fn options(&self, engine: RerunEngine, common: &Common) -> WhyOptions {
        let bytes = |path: &PathBuf| Bytes::from(path.clone());
        let recorder = RecorderSettings {
            engine,
            debug_dirs: common.debug_dir.iter().map(bytes).collect(),
            source_dirs: common.source_dir.iter().map(bytes).collect(),
            source_maps: common
                .source_map
                .iter()
                .map(|(old, new)| (bytes(old), bytes(new)))
                .collect(),
        };
        let bound = TimeBound {
            time: why::longest_step(self.max_time),
            is_interrupted: attach::stop_requested,
        };
        WhyOptions {
            name: self.name.clone(),
            selection: Selection {
                prefers_scripts: true,
                ..self.selection.selection()
            },
            recorder,
            check: self.check.clone(),
            runs: self.runs.into(),
            max_runs: self.max_runs,
            timeout: self.timeout,
            max_time: self.max_time,
            max_hits: self.max_hits,
            dry_run: self.dry_run,
            cause_only: self.cause_only,
            verbose: self.verbose,
            diff: diff::Options {
                bound: Some(bound),
                ..self.report.options()
            },
        }
    }
}

fn print(answer: &Answer, options: &WhyOptions, out: &mut impl Write) -> io::Result<()> {
    let rows = answer.proof.rows(answer.report.cause.as_ref());
    let mut last_label = "";
    for (label, text) in [("cause", headline(answer))].into_iter().chain(rows) {
        let shown = if label == last_label { "" } else { label };
        writeln!(out, "{:<9}{text}", shown.bold())?;
        last_label = label;
    }
    if options.cause_only {
        for caveat in &answer.report.caveats {
            writeln!(out, "{:<9}{caveat}", "caveat".bold())?;
        }
        return Ok(());
    }
    if answer.proof.has_one_kind_of_run() {
        return Ok(());
    }
    writeln!(out)?;
    diff::render(&answer.report, out)
}

/// What follows `cause` on the first line.
fn headline(Answer { report, proof, .. }: &Answer) -> String {
    /// More would not fit on the line. All of them follow with their details.
    const SUSPECTS_NAMED: usize = 2;

    if let Some(cause) = report.cause.as_ref().filter(|it| it.confirmed) {
        let confirmed = "(confirmed by re-runs)";
        let mut text = format!("{} {}", cause.phrase().bold(), confirmed.green());
        if let Some(edit) = report.findings.first().filter(|it| it.is_edit)
            && let Some(place) = &edit.location
        {
            let line = edit.bad_line.unwrap_or(place.line);
            let place = format!("{}:{line}", base_name(&place.file));
            // No experiment tells one edit from another.
            let is_one_of_several = report.findings.get(1).is_some_and(|it| it.is_edit);
            let which = if is_one_of_several {
                "the likeliest edit"
            } else {
                "this edit"
            };
            text += &format!("; {which}: {}", place.bold());
        }
        return text;
    }
    if let Some(lost) = &report.lost_update {
        return format!(
            "a lost update of {}, between two threads",
            lost.variable.bold()
        );
    }
    if let Some(counts) = proof.flaky_runs {
        return match (counts.passed, counts.failed, report.findings.len()) {
            (0, ..) => "unknown: the command never passed".to_owned(),
            (_, 0, _) => "unknown: the command never failed".to_owned(),
            (.., 0) => {
                "unknown: nothing that was traced separates the passing runs from the failing ones"
                    .to_owned()
            }
            _ => {
                "not proved: the findings are what separates the passing runs from the failing ones"
                    .to_owned()
            }
        };
    }
    if proof.flaky {
        return format!("unknown: the failure is {}", "flaky".yellow());
    }
    if !report.diverged && proof.bounded {
        return "none: the runs do not diverge as far as they were compared".to_owned();
    }
    if !report.diverged {
        return "none: the runs do not diverge".to_owned();
    }
    let mut text = "unknown".yellow().to_string();
    if proof.runs == 0 {
        text += ": nothing was run again";
    } else if !proof.reproduced {
        text += ": the bad run was not reproduced";
    }
    let named = proof.suspects.iter().take(SUSPECTS_NAMED);
    let named: Vec<String> = named.map(|it| it.phrase().bold().to_string()).collect();
    if !named.is_empty() {
        text += &format!("; suspect {}", named.join(", then "));
    }
    text
}

//! `stepdiff record`

use super::common::{Common, fail};
use super::selection::{SelectionArgs, TargetArgs};
use crate::attach;
use crate::base::{Bytes, remark};
use crate::probe::Root;
use crate::record::{self, KeptFiles, RecordOptions, Recorded};
use crate::trace::SizeLimit;
use indicatif::{HumanBytes, HumanCount};
use std::io::IsTerminal;
use std::path::PathBuf;

const EXAMPLES: &str = "\
Examples:
  stepdiff record -o good.trace -- ./prog --flag
  stepdiff record -o bad.trace --name smbstatus
  stepdiff record -o ci.trace --files -- make check
  stepdiff record -o live.trace --pid 4711 --function 'handle_*' --last 64M";

const USAGE: &str = "\
stepdiff record [OPTIONS] -o <TRACE> -- <CMD>...
       stepdiff record [OPTIONS] -o <TRACE> --pid <N>
       stepdiff record [OPTIONS] -o <TRACE> --name <NAME> [--pid <N> | -- <CMD>...]";

/// Room for a process's context, and some events.
const SMALLEST_LIMIT: u64 = 4 << 10;

/// Record one run: each line, with its variables
#[derive(clap::Args)]
#[command(before_help = EXAMPLES, override_usage = USAGE)]
pub struct Args {
    /// The trace to write; only you can read it
    #[arg(short, long, value_name = "TRACE")]
    output: PathBuf,
    /// Stop recording at this size, such as 500K or 10G, and let the target go [default: 2G]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_size: Option<u64>,
    /// Keep only this much of the end of the run, as a flight recorder
    #[arg(long, value_name = "SIZE", value_parser = size, conflicts_with = "max_size")]
    last: Option<u64>,
    /// Record what getenv and system calls answer [default: on, but off for --pid without --name]
    #[arg(long, value_name = "on|off", value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    inputs: Option<bool>,
    /// Also keep the files and libraries that the run reads, so that `why` can use them elsewhere
    #[arg(long, conflicts_with_all = ["inputs", "last"])]
    files: bool,
    /// Under --engine auto, drop the hottest sites if the probes take more of a thread's time
    #[arg(long, value_name = "PERCENT", value_parser = super::common::percent)]
    max_overhead: Option<f64>,
    /// Record context and inputs even if there is no debug info, or nothing matches
    #[arg(long)]
    allow_empty: bool,
    /// Say which engine runs, what is probed, and what was written
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    selection: SelectionArgs,
}

pub fn run(args: Args, common: &Common) -> u8 {
    let options = args.into_options();
    attach::in_back_process(|| match record::record(&options, &common.loader()) {
        Ok(recorded) => {
            report(&recorded, &options);
            if let Some(error) = &recorded.failure {
                fail(error, error.exit_status());
            }
            recorded.await_exit_status()
        }
        Err(error) => fail(&error, error.exit_status()),
    })
}

impl Args {
    fn into_options(self) -> RecordOptions {
        let mut target = self.target.target();
        target.with_descendants = self.files;
        let is_already_running =
            matches!(target.root, Some(Root::Pids(_))) && target.names.is_empty();
        let limit = match (self.last, self.max_size) {
            (Some(bytes), _) => SizeLimit::Last(bytes),
            (None, Some(bytes)) => SizeLimit::First(bytes),
            (None, None) => record::DEFAULT_LIMIT,
        };
        RecordOptions {
            attach: attach::Options {
                target,
                engine: self.selection.engine,
                max_overhead: self.max_overhead,
                user: self.target.user,
                verbose: self.verbose,
                changes: None,
                process_group: None,
            },
            selection: self.selection.selection(),
            output: self.output,
            limit,
            max_hits: u64::MAX,
            inputs: self.inputs.unwrap_or(self.files || !is_already_running),
            files: self.files.then_some(KeptFiles::InTrace),
            allow_empty: self.allow_empty,
            steps: None,
        }
    }
}

/// Says on stderr what the trace lacks, and on a terminal also what it holds.
fn report(recorded: &Recorded, options: &RecordOptions) {
    let path = options.output.display();
    let service = &recorded.outcome.service;
    let failure = recorded.failure.as_ref().map(ToString::to_string);
    for warning in &service.warnings {
        if !failure.as_ref().is_some_and(|text| text.contains(warning)) {
            remark(format_args!("warning: {warning}"));
        }
    }
    for (reason, count) in &service.skipped {
        let sites = if *count == 1 {
            "site was"
        } else {
            "sites were"
        };
        remark(format_args!(
            "warning: {count} {sites} not probed: {reason}"
        ));
    }
    if let Some(cut) = &recorded.cut {
        remark(format_args!(
            "recording stopped early and the target was let go: {cut}; {path} has what came before"
        ));
    }
    if failure.is_some() {
        return;
    }
    if options.files.is_some() {
        tell_of_kept_files(&recorded.kept_files, options);
    }
    if recorded.processes == 0 {
        remark(format_args!(
            "no process was caught, so {path} is empty; check that --name is the name of the \
             program's file, and that the program starts while stepdiff waits"
        ));
    } else if options.attach.verbose || std::io::stderr().is_terminal() {
        let (hits, bytes) = (HumanCount(recorded.hits), HumanBytes(recorded.bytes));
        remark(format_args!("wrote {path}: {hits} hits, {bytes}"));
    }
}

/// Names the files that may hold secrets: those that no package manager has put there.
fn tell_of_kept_files(kept: &[Bytes], options: &RecordOptions) {
    // Not all of `/usr`, since containers keep their programs' own files in `/usr/src` and `/usr/local`.
    const INSTALLED: [&str; 11] = [
        "/usr/bin",
        "/usr/sbin",
        "/usr/lib",
        "/usr/lib64",
        "/usr/libexec",
        "/usr/share",
        "/usr/include",
        "/lib",
        "/lib64",
        "/bin",
        "/sbin",
    ];
    /// More would push the program's own last lines off the screen.
    const MOST_NAMED: usize = 12;

    let trace = options.output.display();
    let is_installed = |path: &&Bytes| INSTALLED.iter().any(|it| path.as_path().starts_with(it));
    let others: Vec<&Bytes> = kept.iter().filter(|path| !is_installed(path)).collect();
    let mut text = format!(
        "{trace} holds {} files that the run read; `stepdiff show --summary {trace}` lists them",
        kept.len()
    );
    if !others.is_empty() {
        text += "\ncheck these for secrets before you pass it on:";
    }
    for path in others.iter().take(MOST_NAMED) {
        text += &format!("\n{path}");
    }
    if others.len() > MOST_NAMED {
        text += &format!("\nand {} more", others.len() - MOST_NAMED);
    }
    remark(text);
}

/// Reads a size such as `4096`, `64K` or `1.5GiB`. All units are powers of 1024.
fn size(text: &str) -> Result<u64, &'static str> {
    const FORM: &str =
        "write a number of bytes, with K, M, G or T after it if you like, such as 64M";
    const PREFIXES: [&str; 5] = ["", "K", "M", "G", "T"];

    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let number: f64 = number.trim().parse().map_err(|_| FORM)?;
    let unit = unit.to_ascii_uppercase();
    let prefix = unit
        .strip_suffix("IB")
        .or(unit.strip_suffix('B'))
        .unwrap_or(&unit);
    let power = PREFIXES
        .iter()
        .position(|&known| known == prefix)
        .ok_or(FORM)?;
    let bytes = (number * 1024f64.powi(power as i32)) as u64;
    if bytes < SMALLEST_LIMIT {
        return Err("a trace needs at least 4K");
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::size;

    #[test]
    fn sizes_take_binary_units() {
        assert_eq!(["8192", "8k", "8KB", "8 KiB"].map(size), [Ok(8192); 4]);
        assert_eq!(size("1.5G"), Ok(3 << 29));
        assert!(
            ["", "M", "-1M", "12Q", "nan", "100"]
                .iter()
                .all(|text| size(text).is_err())
        );
    }
}

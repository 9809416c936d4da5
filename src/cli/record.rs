//! `stepdiff record`

use super::common::{Common, fail};
use super::selection::{SelectionArgs, TargetArgs};
use crate::attach;
use crate::attach::context::Changes;
use crate::base::remark;
use crate::probe::Root;
use crate::record::{self, Options, Recorded};
use crate::trace::{Limit, note::Ending};
use clap::builder::{PathBufValueParser, TypedValueParser};
use indicatif::{HumanBytes, HumanCount};
use std::{io::IsTerminal, path::PathBuf};

const EXAMPLES: &str = "\
Examples:
  stepdiff record -o good.trace -- ./prog --flag
  stepdiff record -o bad.trace --name smbstatus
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
    /// Record context and inputs even if there is no debug info, or nothing matches
    #[arg(long)]
    allow_empty: bool,
    /// Say which engine runs, what is probed, and what was written
    #[arg(short, long)]
    verbose: bool,
    /// For `why`: record context and inputs only
    #[arg(long, hide = true)]
    no_sites: bool,
    /// For `why`: change the target's context as this JSON file says
    #[arg(long, hide = true, value_parser = PathBufValueParser::new().try_map(changes))]
    change_context: Option<Changes>,
    /// For `why`: let the target go after about this many hits
    #[arg(long, hide = true, default_value_t = u64::MAX)]
    max_hits: u64,
    /// For `why`: leave stderr to the target, except for a failure
    #[arg(long, hide = true)]
    quiet: bool,
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    selection: SelectionArgs,
}

pub fn run(args: Args, common: &Common) -> u8 {
    let target = args.target.target();
    let is_running = matches!(target.root, Some(Root::Pids(_))) && target.names.is_empty();
    let (engine, user, verbose) = (args.selection.engine, args.target.user, args.verbose);
    let options = Options {
        attach: attach::Options {
            target,
            engine,
            user,
            verbose,
            changes: args.change_context,
        },
        selection: record::Selection {
            nothing: args.no_sites,
            ..args.selection.selection()
        },
        output: args.output,
        limit: args
            .last
            .map(Limit::Last)
            .or(args.max_size.map(Limit::First))
            .unwrap_or(record::DEFAULT_LIMIT),
        max_hits: args.max_hits,
        inputs: args.inputs.unwrap_or(!is_running),
        allow_empty: args.allow_empty || args.no_sites,
        progress: true,
    };
    attach::in_back_process(|| match record::record(&options, &common.loader()) {
        Ok(recorded) => conclude(recorded, &options, args.quiet),
        Err(error) => fail(&error, error.exit_status()),
    })
}

fn conclude(mut recorded: Recorded, options: &Options, quiet: bool) -> u8 {
    if !quiet {
        report(&recorded, options);
    }
    let failed = recorded
        .failure
        .map(|error| fail(&error, error.exit_status()));
    recorded.outcome.await_command();
    failed.unwrap_or(match recorded.outcome.command {
        Some(Ending::Exited(status)) => status as u8,
        Some(Ending::Killed(signal)) => 128 + signal as u8,
        Some(Ending::Detached) => recorded
            .outcome
            .interrupted
            .map_or(0, |signal| 128 + signal as u8),
        None => 0,
    })
}

fn report(recorded: &Recorded, options: &Options) {
    let (path, service) = (options.output.display(), &recorded.outcome.service);
    service
        .warnings
        .iter()
        .for_each(|warning| remark(format_args!("warning: {warning}")));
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
    if recorded.processes == 0 {
        remark(format_args!("no process was caught, so {path} is empty"));
    } else if recorded.failure.is_none()
        && (options.attach.verbose || std::io::stderr().is_terminal())
    {
        remark(format_args!(
            "wrote {path}: {} hits, {}",
            HumanCount(recorded.hits),
            HumanBytes(recorded.bytes)
        ));
    }
}

fn changes(path: PathBuf) -> std::io::Result<Changes> {
    Ok(serde_json::from_reader(std::io::BufReader::new(
        std::fs::File::open(path)?,
    ))?)
}

/// `4096`, `64K`, `1.5GiB`. All units are powers of 1024.
fn size(text: &str) -> Result<u64, &'static str> {
    const FORM: &str =
        "write a number of bytes, with K, M, G or T after it if you like, such as 64M";
    let (number, unit) =
        text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let unit = unit.to_ascii_uppercase();
    let unit = unit
        .strip_suffix("IB")
        .or(unit.strip_suffix('B'))
        .unwrap_or(&unit);
    let power = ["", "K", "M", "G", "T"]
        .iter()
        .position(|&known| known == unit)
        .ok_or(FORM)?;
    let bytes =
        (number.trim().parse::<f64>().map_err(|_| FORM)? * 1024f64.powi(power as i32)) as u64;
    if bytes < SMALLEST_LIMIT {
        Err("a trace needs at least 4K")
    } else {
        Ok(bytes)
    }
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

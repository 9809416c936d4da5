//! The command line: one thin file a command.

mod common;
mod demo;
mod diff;
mod doctor;
mod generate;
mod list;
mod record;
mod report;
mod script;
mod selection;
mod show;
mod why;

use clap::{CommandFactory, Parser, Subcommand};
use std::process::ExitCode;

const EXAMPLES: &str = "\
Examples:
  stepdiff why --good 'ls d -A' --bad 'POSIXLY_CORRECT=1 ls d -A'
  stepdiff record -o bad.trace --name smbstatus
  stepdiff -e 'probe process.statement(\"*@*:*\") { println(pp(), \" \", $$vars$) }' -c ./prog";

/// Trace a process line by line, and find where two runs part and why
#[derive(Parser)]
#[command(name = "stepdiff", version, before_help = EXAMPLES, args_conflicts_with_subcommands = false)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    script: script::Args,
    #[command(flatten)]
    list: list::Args,
    #[command(flatten)]
    common: common::Common,
}

#[derive(Subcommand)]
enum Command {
    Demo(demo::Args),
    Why(Box<why::Args>),
    Record(Box<record::Args>),
    Show(show::Args),
    Diff(diff::Args),
    Doctor(doctor::Args),
    Generate(generate::Args),
}

pub fn run() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return ExitCode::from(usage_status(&error)),
    };
    let common = &cli.common;
    common.choose_colour();
    ExitCode::from(match cli.command {
        Some(Command::Demo(args)) => demo::run(args, common),
        Some(Command::Why(args)) => why::run(*args, common),
        Some(Command::Record(args)) => record::run(*args, common),
        Some(Command::Show(args)) => show::run(args, common),
        Some(Command::Diff(args)) => diff::run(args, common),
        Some(Command::Doctor(args)) => doctor::run(args, common),
        Some(Command::Generate(args)) => generate::run(args, Cli::command()),
        None if cli.list.is_given() => list::run(cli.list, &cli.script, common),
        None if cli.script.is_given() => script::run(cli.script, common),
        None => common::fail(Cli::command().render_help(), 2),
    })
}

/// Prints clap's message. A mistake in the flags has the status that its command gives to its own failures.
fn usage_status(error: &clap::Error) -> u8 {
    // There is nowhere to report a failure to print.
    let _ = error.print();
    if !error.use_stderr() {
        return 0;
    }
    let partial = Cli::command().ignore_errors(true).try_get_matches().ok();
    match partial.as_ref().and_then(|matches| matches.subcommand_name()) {
        Some("record") => 125,
        Some(_) => 2,
        None => 1,
    }
}

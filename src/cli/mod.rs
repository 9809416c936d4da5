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

use clap::{
    CommandFactory, FromArgMatches, Parser, Subcommand, error::ErrorKind, parser::ValueSource,
};
use std::process::ExitCode;

const EXAMPLES: &str = "\
Examples:
  stepdiff why --good 'ls d -A' --bad 'POSIXLY_CORRECT=1 ls d -A'
  stepdiff record -o bad.trace --name smbstatus
  stepdiff -e 'probe process.statement(\"*@*:*\") { println(pp(), \" \", $$vars$) }' -c ./prog";

const USAGE: &str = "\
stepdiff <COMMAND> [OPTIONS]
       stepdiff [OPTIONS] <FILE.stp | -e SCRIPT> [ARG]...
       stepdiff [OPTIONS] <-l | -L> <POINT>";

/// Trace a process line by line, and find where two runs part and why
#[derive(Parser)]
#[command(name = "stepdiff", version, before_help = EXAMPLES, override_usage = USAGE, arg_required_else_help = true)]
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
    let cli = match parse() {
        Ok(cli) => cli,
        Err(error) => return ExitCode::from(usage_status(&error)),
    };
    let common = &cli.common;
    common.choose_colour();
    ExitCode::from(match cli.command {
        Some(Command::Demo(args)) => demo::run(args, common),
        Some(Command::Why(args)) => why::run(*args, common),
        Some(Command::Record(args)) => record::run(*args, common),
        Some(Command::Show(args)) => show::run(args),
        Some(Command::Diff(args)) => diff::run(args, common),
        Some(Command::Doctor(args)) => doctor::run(args),
        Some(Command::Generate(args)) => generate::run(args, Cli::command()),
        None if cli.list.is_given() => list::run(cli.list, &cli.script, common),
        None if cli.script.is_given() => script::run(cli.script, common),
        None => common::fail(
            "there is no script to run; name a .stp file, or give its text with -e",
            1,
        ),
    })
}

/// A command's name is only a word where it follows a script.
fn parse() -> Result<Cli, clap::Error> {
    let without_commands = Cli::command()
        .args_conflicts_with_subcommands(true)
        .try_get_matches();
    if let Ok(cli) = without_commands.and_then(|matches| Cli::from_arg_matches(&matches))
        && (cli.command.is_some() || cli.script.has_script())
    {
        return Ok(cli);
    }
    let mut definition = Cli::command();
    let matches = definition.try_get_matches_from_mut(std::env::args_os())?;
    let is_given = |flag: &&clap::Arg| {
        matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
    };
    let misplaced = definition
        .get_arguments()
        .filter(|flag| !flag.is_global_set())
        .find(is_given)
        .map(ToString::to_string);
    match matches.subcommand_name().zip(misplaced) {
        Some((command, flag)) => Err(definition.error(
            ErrorKind::ArgumentConflict,
            format!("`{flag}` is for scripts; the flags of `{command}` go after its name"),
        )),
        None => Cli::from_arg_matches(&matches),
    }
}

/// Prints clap's message. A mistake in the flags has the status that its command gives to its own failures.
fn usage_status(error: &clap::Error) -> u8 {
    let printed = error.print();
    if !error.use_stderr() {
        return common::printed(printed, 2);
    }
    let partial = Cli::command().ignore_errors(true).try_get_matches().ok();
    match partial
        .as_ref()
        .and_then(|matches| matches.subcommand_name())
    {
        Some("record") => 125,
        Some(_) => 2,
        None => 1,
    }
}

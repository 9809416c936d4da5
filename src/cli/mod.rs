//! The command line: one thin file a command, or a folder for `dtrace/`.

mod common;
mod demo;
mod diff;
mod doctor;
mod dtrace;
mod generate;
mod list;
mod record;
mod report;
mod scope;
mod script;
mod selection;
mod show;
mod view;
mod why;

use crate::base::{exit::OUR_FAILURE, stderr};
use clap::builder::Styles;
use clap::{
    CommandFactory, FromArgMatches, Parser, Subcommand, error::ErrorKind, parser::ValueSource,
};
use std::process::ExitCode;

const EXAMPLES: &str = "\
Examples:
  stepdiff why --good 'ls d -A' --bad 'POSIXLY_CORRECT=1 ls d -A'
  stepdiff record -o bad.trace --name smbstatus
  stepdiff -e 'probe process.statement(\"*@*:*\") { println(pp(), \" \", $$vars$) }' -c ./prog";

const ENVIRONMENT: &str = "\
Environment:
  STEPDIFF_LOG=debug   Log what stepdiff does, and why, on stderr
  STEPDIFF_CACHE_MB=N  Keep the cache of debug info within N MiB; 0 turns it off";

const USAGE: &str = "\
stepdiff <COMMAND> [OPTIONS]
       stepdiff [OPTIONS] <FILE.stp | -e SCRIPT> [ARG]...
       stepdiff [OPTIONS] <-l | -L> <POINT>";

/// Trace a process line by line, and find where two runs part and why
#[derive(Parser)]
#[command(name = "stepdiff", version, arg_required_else_help = true)]
#[command(before_help = EXAMPLES, override_usage = USAGE, after_help = ENVIRONMENT)]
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
    View(view::Args),
    Doctor(doctor::Args),
    Dtrace(Box<dtrace::Args>),
    Generate(generate::Args),
}

pub fn run() -> ExitCode {
    if let Some(words) = dtrace::own_words(&std::env::args_os().collect::<Vec<_>>()) {
        return ExitCode::from(dtrace::run(words));
    }
    let cli = match parse(Cli::command()) {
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
        Some(Command::Diff(args)) => diff::run(args),
        Some(Command::View(args)) => view::run(args),
        Some(Command::Doctor(args)) => doctor::run(args),
        Some(Command::Dtrace(_)) => {
            common::fail("`dtrace` must be the first word; put the flags after it", 2)
        }
        Some(Command::Generate(args)) => generate::run(args, Cli::command()),
        None if cli.list.is_given() => list::run(cli.list, &cli.script, common),
        None if cli.script.is_given() => script::run(cli.script, common, &Cli::command()),
        None => common::fail(
            "there is no script to run; name a .stp file, or give its text with -e",
            1,
        ),
    })
}

/// Parses our own command line by this definition of it.
fn parse(mut definition: clap::Command) -> Result<Cli, clap::Error> {
    // After a script, a command's name is only one of that script's arguments.
    let as_script = definition.clone().args_conflicts_with_subcommands(true);
    if let Ok(matches) = as_script.try_get_matches()
        && let Ok(cli) = Cli::from_arg_matches(&matches)
        && (cli.command.is_some() || cli.script.has_script(&definition))
    {
        return Ok(cli);
    }
    let matches = definition.try_get_matches_from_mut(std::env::args_os())?;
    if let Some(command) = matches.subcommand_name()
        && let Some(flag) = script_flag_given(&definition, &matches)
    {
        let message =
            format!("`{flag}` is for scripts; the flags of `{command}` go after its name");
        return Err(definition.error(ErrorKind::ArgumentConflict, message));
    }
    Cli::from_arg_matches(&matches)
}

/// The first flag on the command line that only a script takes.
fn script_flag_given(definition: &clap::Command, matches: &clap::ArgMatches) -> Option<String> {
    for flag in definition.get_arguments() {
        let source = matches.value_source(flag.get_id().as_str());
        if !flag.is_global_set() && source == Some(ValueSource::CommandLine) {
            return Some(flag.to_string());
        }
    }
    None
}

/// Prints clap's message. A mistake in the flags has the status that its command gives to its own
/// failures.
fn usage_status(error: &clap::Error) -> u8 {
    let is_help_or_version = !error.use_stderr();
    if is_help_or_version {
        return common::printed(error.print(), 2);
    }
    // The message repeats arguments, in which there may be anything. clap puts its colours in as it
    // goes, so the plain message comes from parsing again without them.
    if let Err(plain) = parse(Cli::command().styles(Styles::plain())) {
        stderr::write_in_colour(&plain.render().ansi().to_string(), || {
            error.render().ansi().to_string()
        });
    }
    let Ok(partial) = Cli::command().ignore_errors(true).try_get_matches() else {
        return 1;
    };
    match partial.subcommand_name() {
        Some("record") => OUR_FAILURE,
        Some(_) => 2,
        None => 1,
    }
}

//! stepdiff: a statement-level process tracer and differential debugger.

mod attach;
mod cli;
mod code;
mod diff;
mod dwarf;
mod matcher;
mod probe;
mod record;
mod script;
mod show;
mod trace;
mod vars;
mod why;

fn main() -> std::process::ExitCode {
    cli::run()
}

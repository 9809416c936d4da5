//! stepdiff: a statement-level process tracer and differential debugger.

mod arch;
mod attach;
mod base;
mod cli;
mod diff;
mod dwarf;
mod kernel;
mod language;
mod logs;
mod matcher;
mod probe;
mod record;
mod script;
mod show;
mod trace;
mod vars;
mod view;
mod why;

fn main() -> std::process::ExitCode {
    base::stderr::escape_panics();
    base::log::start();
    cli::run()
}

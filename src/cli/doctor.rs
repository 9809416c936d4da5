//! `stepdiff doctor`

use super::common::Common;
use crate::attach::doctor::{Check, examine};
use owo_colors::OwoColorize;
use std::io::Write;

/// Tell what this machine allows, and how to get the rest
#[derive(clap::Args)]
#[command(before_help = "Example:\n  stepdiff doctor")]
pub struct Args {}

pub fn run(_args: Args, _common: &Common) -> u8 {
    let checks = examine();
    let width = checks.iter().map(|check| check.subject.len()).max().unwrap_or(0);
    let mut out = anstream::stdout().lock();
    for Check { subject, outcome } in checks {
        // A reader that has gone wants no more.
        let _ = match outcome {
            Ok(remark) => writeln!(out, "{subject:width$}  {}: {remark}", "available".green()),
            Err(remedy) => writeln!(out, "{subject:width$}  {}: {remedy}", "not available".red()),
        };
    }
    0
}

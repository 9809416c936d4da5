//! `stepdiff doctor`

use super::common::printed;
use crate::attach::doctor::{Check, examine};
use owo_colors::OwoColorize;
use std::io::Write;

/// Tell what this machine allows, and how to get the rest
#[derive(clap::Args)]
#[command(before_help = "Example:\n  stepdiff doctor")]
pub struct Args {}

pub fn run(_args: Args) -> u8 {
    let checks = examine();
    let width = checks
        .iter()
        .map(|check| check.subject.len())
        .max()
        .unwrap_or(0);
    let mut out = anstream::stdout().lock();
    let line = |Check { subject, outcome }| match outcome {
        Ok(remark) => writeln!(out, "{subject:width$}  {}: {remark}", "available".green()),
        Err(remedy) => writeln!(out, "{subject:width$}  {}: {remedy}", "not available".red()),
    };
    printed(checks.into_iter().try_for_each(line), 2)
}

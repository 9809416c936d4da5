//! `stepdiff demo`

use super::common::{Common, fail};
use super::report::TROUBLE;
use crate::why::demo::{self, Error};
use std::{io::ErrorKind, path::PathBuf};

const EXAMPLES: &str = "\
Examples:
  stepdiff demo
  stepdiff demo --keep story && stepdiff show story/bad.trace";

/// Watch the whole job on a bundled program that fails only under a daemon
#[derive(clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Args {
    /// Build and record in this folder, and leave the sources and traces there
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
}

pub fn run(args: Args, _common: &Common) -> u8 {
    // Our own stream takes the colours out again where they are not wanted.
    match demo::run(
        &mut anstream::stdout(),
        args.keep.as_deref(),
        &["--color=always"],
    ) {
        Ok(()) => 0,
        Err(Error::Io(error)) if error.kind() == ErrorKind::BrokenPipe => 0,
        Err(error) => fail(error, TROUBLE),
    }
}

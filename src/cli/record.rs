//! `stepdiff record`

use super::common::Common;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_args: Args, _common: &Common) -> u8 {
    todo!()
}

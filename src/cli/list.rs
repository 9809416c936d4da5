//! `stepdiff -l POINT` and `stepdiff -L POINT`

use super::common::Common;

#[derive(clap::Args)]
#[group(id = "list-flags")]
pub struct Args {
    /// List the probe points that match
    #[arg(short = 'l', value_name = "POINT")]
    points: Option<String>,
}

impl Args {
    pub fn is_given(&self) -> bool {
        self.points.is_some()
    }
}

pub fn run(_args: Args, _script: &super::script::Args, _common: &Common) -> u8 {
    todo!()
}

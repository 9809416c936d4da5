//! `stepdiff -e SCRIPT` and `stepdiff FILE.stp`

use super::common::Common;

#[derive(clap::Args)]
#[group(id = "script-flags")]
pub struct Args {
    /// Run this script
    #[arg(short = 'e', value_name = "SCRIPT")]
    pub text: Option<String>,
    /// Start this command, and trace it and its descendants
    #[arg(short = 'c', value_name = "CMD")]
    pub command: Option<String>,
    /// Trace this running process
    #[arg(short = 'x', value_name = "PID")]
    pub pid: Option<i32>,
}

impl Args {
    pub fn is_given(&self) -> bool {
        self.text.is_some()
    }
}

pub fn run(_args: Args, _common: &Common) -> u8 {
    todo!()
}

//! One run of the tracer.

use crate::dwarf::Loader;
use crate::probe::{Engine, Observer, Target};
use crate::trace::{Service, note::Ending};

#[derive(Debug, thiserror::Error)]
pub enum Error {}

#[derive(Default)]
pub struct Options {
    pub target: Target,
    pub engine: Engine,
    /// The user as whom a command is run.
    pub user: Option<String>,
    pub verbose: bool,
}

pub struct Outcome {
    /// How the command ended, if we started one.
    pub command: Option<Ending>,
    /// The signal that made us let go, if one did.
    pub interrupted: Option<i32>,
    pub service: Service,
}

/// Forks, and runs `work` in the back process, whose result is the exit status. The front process only waits and
/// passes signals on. No thread may have been started yet.
pub fn in_back_process(_work: impl FnOnce() -> u8) -> u8 {
    todo!()
}

/// Whether SIGINT or SIGTERM has come, or the front process has died.
pub fn stop_requested() -> bool {
    todo!()
}

/// Traces until the target has ended, the observer is done, or a stop is requested. Says `ready` when armed.
/// Must run under `in_back_process`.
pub fn trace(_options: &Options, _loader: &Loader, _observer: &mut dyn Observer) -> Result<Outcome, Error> {
    todo!()
}

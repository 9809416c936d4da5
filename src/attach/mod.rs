//! Finding processes, holding them, and getting their hits.

mod catching;
mod clock;
pub mod context;
mod delivery;
pub mod doctor;
mod error;
mod front;
mod inject;
mod launch;
mod memory;
mod modules;
mod procfs;
mod ptrace;
mod restart;
mod rewrite;
mod rseq;
mod run;
mod stops;
mod sys;
mod tally;
mod uprobe;
pub mod wait;

pub use error::Error;
pub use front::{in_back_process, remark, stop_requested};
pub use run::{Options, Outcome};
pub use sys::process::catch_interrupts;
#[cfg(fuzzing)]
pub use uprobe::fuzz;

use crate::dwarf::Loader;
use crate::probe::Observer;

/// Traces until the target has ended, the observer is done, or a stop is requested. Says `ready` when armed.
/// Must run under `in_back_process`.
pub fn trace(
    options: &Options,
    loader: &Loader,
    observer: &mut dyn Observer,
) -> Result<Outcome, Error> {
    match uprobe::choose(options, observer.needs())? {
        Some(kernel) => uprobe::trace(kernel, options, loader, observer),
        None => ptrace::trace(options, loader, observer),
    }
}

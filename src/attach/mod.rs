//! Finding processes, holding them, and getting their hits.
//!
//! `trace` is the way in. It runs one of two loops: `supervisor/` for the engines that use ptrace,
//! or the uprobe engine's own. `engine/` has the ways of serving a site, `target/` what every engine
//! needs to get hold of processes, and `sys/` the raw system calls. `kernel/` serves tracepoints, alone or
//! beside either loop. `front` splits the tracer into two processes, and `doctor` tries what a
//! machine allows.

pub mod doctor;
mod engine;
mod error;
mod front;
mod kernel;
mod limits;
mod overhead;
mod run;
mod supervisor;
mod sys;
mod tally;
mod target;

pub use error::Error;
pub use front::{in_back_process, stop_requested};
pub use kernel::can_probe_kernel;
pub use run::{Options, TraceOutcome};
pub use sys::process::catch_interrupts;
pub use target::context;

use crate::base::procfs;
use crate::dwarf::Loader;
use crate::probe::Observer;
use engine::uprobe;

/// Traces until the target has ended, the observer is done, or a stop is requested. Says `ready` when armed.
/// Must run under `in_back_process`.
pub fn trace(
    options: &Options,
    loader: &Loader,
    observer: &mut dyn Observer,
) -> Result<TraceOutcome, Error> {
    if !procfs::is_our_namespace() {
        // Each pid would lead to the memory of some bystander.
        return Err(Error::ForeignProc);
    }
    let needs = observer.needs();
    if needs.only_kernel {
        return kernel::trace(options, observer);
    }
    if !needs.kernel {
        return run_engine(options, loader, observer);
    }
    let mut merger = kernel::KernelMerger::open(observer, &options.target)?;
    let outcome = run_engine(options, loader, &mut merger);
    merger.finish();
    outcome
}

fn run_engine(
    options: &Options,
    loader: &Loader,
    observer: &mut dyn Observer,
) -> Result<TraceOutcome, Error> {
    let Some(kernel) = uprobe::choose(options, observer.needs())? else {
        return supervisor::trace(options, loader, observer, None);
    };
    match uprobe::trace(kernel, options, loader, observer)? {
        uprobe::UprobesEnded::ForGood(outcome) => Ok(outcome),
        uprobe::UprobesEnded::TooExpensive(handover) => {
            let mut outcome = supervisor::trace(options, loader, observer, Some(handover))?;
            outcome.service.engines.insert(0, "uprobe".to_owned());
            Ok(outcome)
        }
    }
}

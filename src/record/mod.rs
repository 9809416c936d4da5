//! Records one run into a trace file.
//!
//! `recording` drives it. Before the target starts, `preflight` judges the user's `selection`. The
//! engine then asks the `recorder` for the sites of each module, which the `selector` finds by the
//! selection's `rule`s. The recorder encodes the hits, and the `spool` writes them on a thread of
//! its own. Afterwards `unmatched` explains whatever has selected nothing. `rerun` is the way in
//! for `why`, which may also ask for `steps/`. `scripts/` does the recorder's work for the lines of
//! scripts.

mod error;
mod getenv;
mod goroutines;
mod mapped;
mod options;
mod preflight;
mod progress;
mod recorder;
mod recording;
mod rerun;
mod rule;
mod scripts;
mod selection;
mod selector;
mod spool;
mod steps;
mod tracepoints;
mod unmatched;

pub use options::{DEFAULT_LIMIT, KeptFiles, RecordOptions, StepWork};
pub use recording::{Recorded, record};
pub use rerun::{RecorderSettings, RerunEngine, RerunReply, RerunRequest, serve_reruns};
#[cfg(fuzzing)]
pub use scripts::fuzz::trace_of_messages;
pub use selection::{ScriptReach, Selection, Vars, WhoseLines};
pub use steps::{StepRequest, identity_of};

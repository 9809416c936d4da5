//! Finds the difference in context that makes a run go wrong, and proves it by running the program
//! again.
//!
//! 1. Each side runs a few times with no statement traced (`run/`), which is cheap and needs no
//!    debug info. That gives the contexts, and a way to tell a good run from a bad one
//!    (`prove/judge`).
//! 2. Hybrids of the two contexts are run (`prove/hybrid`) until the fewest differences are left
//!    that still make the good side go bad (`prove/shrink`). The result is tried again, against a
//!    placebo, and in reverse (`prove/search`).
//! 3. Only then are statements traced (`locate/`), in two runs that differ in nothing but the cause.
//!
//! The cause is proved before it is explained, because the proof rests on nothing that the tracer
//! infers, and because it takes every innocent difference out of the traces. Files and libraries
//! cannot be swapped, so a cause among those is named from the program's inputs, and is not called
//! confirmed (`prove/suspect`). Only the last step grows with the length of a run, so it has bounds
//! of its own. Reaching one leaves the explanation partial, and never costs the cause.
//!
//! `from_commands` and `from_traces` take these steps for the two ways of calling `why`, with the
//! experiments of `prove/`. `demo/` shows the whole job on a bundled program.
//!
//! # What may be run
//!
//! Only a command that the user gave, whole, or the program that a trace names (`trust`). A hybrid
//! never takes one side's values out of that side's confinement, or to another user
//! (`prove/mixing`). The `repro` command is composed to be printed, and is never run (`repro/`).
//! Every run is started by a helper process that outlives us and cleans up (`run/keeper`).
//!
//! # Adding a kind of cause
//!
//! 1. Give it a variant of `ContextItem` and one of `ContextDifference` in `trace/context`, with
//!    both values as the payload. The compiler then names each place that must describe it.
//! 2. Give it an arm in `prove/swap`, which puts one side's value into a hybrid.
//! 3. If a re-run cannot yet bring such a value about, add a field to `attach::context::Changes`,
//!    fill it in `prove/changes`, and carry it out in the recorder.
//!
//! Shrinking, confirming and reporting take differences as they come, and need no change.

mod answer;
pub mod demo;
mod error;
mod from_commands;
mod from_traces;
mod locate;
mod options;
mod proof;
mod prove;
mod repro;
mod run;
mod trust;

pub use answer::Answer;
pub use error::Error;
pub use from_commands::from_commands;
pub use from_traces::from_traces;
pub use options::{WhyOptions, longest_step};
pub use proof::Proof;
pub use run::keeper::{WhyHelper, serve_as_keeper};

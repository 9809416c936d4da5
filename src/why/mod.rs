//! Finds what makes a run go wrong, and proves it by running the program again.
//!
//! A run is a tree of processes: the target and its descendants. A cause is something that enters this
//! tree from outside. What the tree computes itself, such as a child's argument or a file that it
//! wrote, is an effect.
//!
//! 1. Each side runs a few times with no statement traced (`run/`), which is cheap and needs no
//!    debug info. That gives all the `differences/` in what enters, and a way to tell a good run from
//!    a bad one (`prove/judge`).
//! 2. Hybrids of the two sides are run (`prove/hybrid`) until the fewest differences are left that
//!    still make the good side fail as the bad one does. The result is made narrow, and tried again
//!    against a control and in reverse (`prove/search`).
//! 3. Only then is the line looked for (`locate/`), in two runs that differ in nothing but the cause.
//!    Their steps give the chain from the cause to the symptom, and the statements along that chain are
//!    traced for their variables. Without a chain, the statements of the whole program are compared.
//!
//! The cause is proved before it is explained, because the proof rests on nothing that the tracer
//! infers, and because it takes every innocent difference out of the traces. Only the last step grows
//! with the length of a run, so it has bounds of its own. Reaching one leaves the explanation partial,
//! and never costs the cause.
//!
//! `from_commands` and `from_traces` take these steps for the two ways of calling `why`, and the
//! second has its re-runs in `recorded`. `verdict` and `proof` put the result into words. `demo/`
//! shows the whole job on a bundled program. `from_flaky` proves nothing: it has one command, and only
//! compares its runs.
//!
//! # What may be run
//!
//! Only a command that the user gave, whole, or the program that a trace names (`trust`). A hybrid
//! never takes one side's values to another user, and takes them out of that side's confinement only
//! under a guard (`prove/mixing`). The `repro` command is composed to be printed, and is never run
//! (`repro/`). Every run is started by a helper process that outlives us and cleans up (`run/keeper`).
//!
//! # Adding a kind of cause
//!
//! - **A fact that a system call tells** is a row of `ANSWER_FIELDS` in `trace/context/answer.rs`.
//! - **Something given at the exec** is a variant of `ContextDifference`, an arm in `prove/swap`, and a
//!   field of `attach::context::Changes`.
//! - **Anything else** is a variant of `Difference`, an arm in `prove/give`, and a field of
//!   `attach::context::Swaps`, which `attach/target/boundary/` carries out.
//!
//! The compiler then names each place that must describe it. Shrinking and confirming take differences
//! as they come, and need no change.

mod answer;
mod commands;
pub mod demo;
mod differences;
mod error;
mod from_commands;
mod from_flaky;
mod from_traces;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod locate;
mod options;
mod proof;
mod prove;
mod recorded;
mod repro;
mod run;
mod trust;
mod verdict;

pub use answer::Answer;
pub use error::Error;
pub use from_commands::from_commands;
pub use from_flaky::from_flaky;
pub use from_traces::from_traces;
pub use options::{WhyOptions, longest_step};
pub use proof::Proof;
pub use run::keeper::{WhyHelper, serve_as_keeper};

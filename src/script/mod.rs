//! Scripts, in SystemTap's language and in DTrace's D.
//!
//! ```text
//! text -> front (tokens, macros) -> syntax tree -> check (names, types, points, reads) -> program
//! program + places -> bind (plans) -> session (an Observer) -> run (the interpreter) -> builtins
//! ```
//!
//! No code of a script runs in the target. The checker splits each handler into what it reads from
//! the target and the rest. The reads become part of the site's plan, which any engine can run. The
//! rest is interpreted here, later and in order, on what was captured. Everything that can be known
//! to be wrong is refused before a process is touched.
//!
//! At a probe in the kernel no thread can wait. `prefetch` foresees what a handler will read there,
//! and `kernel_plan` makes the probes that copy it. `counting` finds where they need copy nothing.
//!
//! | Folder | Its job |
//! |---|---|
//! | `front/` | Makes a syntax tree. Nothing else knows how a script is spelt. |
//! | `check/` | Makes a `program` of that tree. `compile` joins these two steps. |
//! | `session/` | Turns an engine's hits, and the passing of time, into runs of handlers. |
//! | `run/` | Interprets one handler for one event. |
//! | `builtins/` | The functions that a handler can call. |
//! | `dtrace/` | What the built-ins of D work on: aggregations, formats, options and memory. |

mod bind;
mod bound;
mod builtins;
mod capture;
mod check;
pub mod command;
mod compile;
mod counting;
mod diagnostic;
mod dialect;
mod dtrace;
mod event;
mod filter;
mod find;
mod format;
mod front;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod header;
mod kernel_plan;
mod limits;
mod operator;
mod prefetch;
mod process;
mod program;
mod run;
mod session;
mod target;
mod value;

pub use check::Listed;
pub use check::d::{DRequest, DSource, DescriptionEnd, ListedProbe, read_providers};
pub use compile::{CompileRequest, Script, ScriptTarget, list};
pub use diagnostic::{SourceMap, read_source};
pub use dialect::Dialect;
pub use find::Finder;
pub use front::d::ProviderDefinition;
#[cfg(fuzzing)]
pub use fuzz::{fuzz, fuzz_d};
pub use session::{NothingTraced, ScriptOutput, Session, SessionSettings};

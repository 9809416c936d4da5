//! Comparing two runs: alignment, noise, ranking and reports.
//!
//! Both traces are read once, side by side, so memory grows with the code that ran and never with
//! the length of the runs. `compare` has the steps in order:
//!
//! 1. `align/` pairs the tasks and events of the two traces.
//! 2. `comparer` hands each pair of events to `observe/`, which looks at their values, at the flow
//!    where the runs diverge, and at the inputs between them.
//! 3. `noise/` explains the differences that any two runs would have, by its rules and by what
//!    further runs of one side show to be unstable.
//! 4. The rest goes into the `ledger` as findings, each with the earlier ones that it may follow
//!    from.
//! 5. `explain/` ranks the findings, and `report/` prints them.
//!
//! `why` also has the steps of both runs: every instruction, with what it read. `slice/` finds the exact
//! chain of dependences in those, and `explain/` puts it in front of the other findings.
//!
//! `kinds` compares several passing runs with several failing ones, and has `lost_update` look for a race.
//!
//! The first five share `context` (what the runs were given), `parts` (two values, compared by
//! structure), `addresses` (two captures, compared as raw words), `source` (what a line of source
//! names) and `finding` (a finding before it is ranked). `row` is for views of the aligned runs.

mod addresses;
mod align;
mod compare;
mod comparer;
mod context;
mod explain;
mod finding;
mod kinds;
mod ledger;
mod lost_update;
mod noise;
mod observe;
mod options;
mod parts;
mod report;
mod row;
mod slice;
mod source;

pub use align::{Alignment, CallError, NamedCalls};
pub use compare::{align, compare, walk};
pub use explain::chain::put_chain_first;
pub use explain::events::cite_events;
pub use kinds::compare_kinds;
pub use options::{Options, TimeBound};
pub use parts::{ShownPart, shown_parts};
pub use report::html;
pub use report::model::*;
pub use report::secrets::{HIDDEN, Secrets, is_secret_file};
pub use report::text::render;
pub use row::{AlignedRow, ValueVerdict};
pub use slice::{DependenceChain, LibraryStep, find_chain};

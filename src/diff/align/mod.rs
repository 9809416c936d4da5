//! Pairs the events of two runs.
//!
//! A flat sequence diff would match a line in iteration 3 of a loop with the same line in iteration
//! 900, or at another depth of recursion, and every variable compared there would be a false
//! difference. Here two events pair only if they are the same statement, reached through the same
//! calls, in the same iteration of each loop.
//!
//! Nearly all events of two runs do pair, so both streams are read once, in lock-step, and nothing
//! is kept but their stacks. Structure is consulted only when the runs diverge, to find where they
//! rejoin. Pairs never cross, and no decision depends on a clock, so the same traces give the same
//! result on every machine.
//!
//! | File | Its job |
//! |---|---|
//! | `builds`, `keys` | say which probes of two traces are the same statement |
//! | `tasks` | says which threads and processes pair |
//! | `walker` | reads one task's events, and follows its calls and loops |
//! | `aligner` | moves two walkers in lock-step |
//! | `rejoin`, `insertion`, `gaps` | find where to go on once they are out of step |
//! | `calls` | finds two calls in one trace, which are then aligned as two tasks are |
//! | `table` | keeps which events pair, for `view` |

mod aligner;
mod builds;
mod calls;
mod gaps;
#[cfg(test)]
mod generated;
mod insertion;
mod keys;
mod rejoin;
mod table;
mod tasks;
mod walker;

pub use aligner::{Aligner, AlignmentVisitor};
pub use calls::{CallError, CallSpan, NamedCalls};
pub use keys::{KeyedProbe, KeyedTraces, ProbeKey, intern};
pub use rejoin::{Divergence, Rejoining};
pub use table::Alignment;
pub use tasks::{TaskPair, execs, is_thread, pair_tasks};
pub use walker::{AlignmentPass, PlacedInput, TaskEvent, TaskWalker, WalkerAt};

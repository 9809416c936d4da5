//! The engine's loop: it reads the ring, tells the observer, and keeps each process's links up to
//! date.
//!
//! A record is given back to the ring only when all that follows from it has been done, because the
//! reader's position is what waiting threads wait for.
//!
//! Each part uses only those below it:
//!
//! | File | Its job |
//! |---|---|
//! | `run.rs` | setting up, the loop, and letting go |
//! | `targets.rs` | how the shared rules of `Catching` take hold of a process |
//! | `overhead.rs` | what is done when the hits cost too much |
//! | `tracker.rs` | what each record means for the processes and their tasks |
//! | `system_wide.rs` | probing a library in every process |
//! | `arming.rs` | keeping a process's links in step with its modules |
//! | `repairs.rs` | acting on what the next two find |
//! | `audit.rs`, `copies.rs` | traps that have vanished, and traps that have been copied |
//! | `linker.rs`, `closer.rs` | the probe sets of the run, and opening and closing their links |
//! | `process.rs`, `events.rs` | what we know of one process, and the way to the observer |

mod arming;
mod audit;
mod closer;
mod copies;
mod events;
mod linker;
mod overhead;
mod process;
mod repairs;
mod run;
mod system_wide;
mod targets;
mod tracker;

pub use run::{UprobesEnded, trace};

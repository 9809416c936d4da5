//! The uprobe engine: the kernel owns the traps, so no death of ours can harm the target.
//!
//! Three parts work together. The `programs/` in the kernel run the plans, and report forks, execs
//! and exits, all through one ring (`channel`, `record`). The `reader/` turns that into events, and
//! links uprobes into each process and module as it appears. Those two are enough to trace, but a
//! new child or library would run ahead of its links. So where ptrace is to be had, a third part,
//! the `holder/`, keeps a thread waiting until the reader has caught up. Where it cannot hold, the
//! trace has a gap.
//!
//! A module's sites become a `probe_set`: `placement` finds a `trap` for each, and `bytecode` holds
//! their plans. A *link* is the kernel's object that plants a set's uprobes until it is closed.
//! `engine/bpf/` has the assembler and the system call.
//!
//! Links name one process each. A link for all processes, filtered by our program, would follow
//! forks for free, but would make every other user of the file take the traps too. Only probes that
//! are meant system-wide do that.
//!
//! The kernel knows a uprobe by its file and offset. It does not notice when a process drops a page
//! with traps, or copies one. `reader/audit.rs` and `reader/copies.rs` make up for that.

mod bytecode;
mod channel;
mod choice;
mod holder;
mod live_code;
mod placement;
mod probe_set;
mod programs;
mod reader;
mod record;
mod scratch;
#[cfg(test)]
mod tests;
mod trap;
mod trial;

pub use choice::choose;
pub use reader::{UprobesEnded, trace};
pub use trial::Unavailable;

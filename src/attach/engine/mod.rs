//! The ways of serving a site.
//!
//! `trap/` stops the thread at each hit. `rewrite/` generates a copy of a function with its plans
//! compiled in, and `promote/` puts such copies in place of traps. Both change the target's memory,
//! and `patcher` holds all those changes for one address space. They have no loop of their own: the
//! supervisor calls them when a thread stops. `stray` repairs patches that the program has copied.
//!
//! `agent/` gets a script's own lines, from code that it loads into the interpreter.
//!
//! `uprobe/` leaves the traps to the kernel, and has its own loop.

pub mod agent;
pub mod bpf;
pub mod patcher;
pub mod promote;
pub mod rewrite;
pub mod stray;
pub mod trap;
pub mod uprobe;

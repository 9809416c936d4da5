//! Getting hold of processes, and reading and changing them. Every engine uses this.
//!
//! `catching` decides which processes are traced, `workers` finds those of a master, `launch` starts a command, and `wait/` waits for a
//! name. `seizing` takes all threads of a running process. `stops` and `restart` deal with ptrace's stops. `memory`, `modules` and `context/` read a
//! process, and `inject` makes it run system calls, where `seccomp` allows. `boundary/` notes and
//! swaps what its system calls bring in.

pub mod boundary;
pub mod catching;
pub mod context;
pub mod guarded;
pub mod inject;
pub mod launch;
pub mod memory;
pub mod modules;
pub mod restart;
pub mod rseq;
pub mod seccomp;
pub mod seizing;
pub mod stops;
pub mod wait;
mod workers;

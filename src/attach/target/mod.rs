//! Getting hold of processes, and reading and changing them. Every engine uses this.

pub mod catching;
pub mod context;
pub mod inject;
pub mod launch;
pub mod memory;
pub mod modules;
pub mod restart;
pub mod rseq;
pub mod seccomp;
pub mod stops;
pub mod wait;

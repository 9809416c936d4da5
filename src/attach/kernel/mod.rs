//! Probes in the kernel: tracepoints, and system calls by way of two of them.
//!
//! Each probe is a raw tracepoint with a BPF program that `program` assembles. It tests the thread,
//! copies what the observer has asked for, and puts a `record` into one ring, which `source` reads.
//! The programs never sleep, since most kernels refuse that at a tracepoint. So a page of the
//! process that is not resident cannot be read, and a full ring loses events, which are counted.
//! A probe whose events need only be counted adds to a word of its own, and writes no record.
//!
//! With no other probes, `alone` is the loop, and no process is stopped or changed. Beside an
//! engine, `merge` stands between that engine and the observer, and hands over each event of the
//! kernel just before the first hit or note that is later.

mod alone;
mod maps;
mod merge;
mod program;
mod record;
mod source;

pub use alone::trace;
pub use merge::KernelMerger;
pub use source::can_probe_kernel;

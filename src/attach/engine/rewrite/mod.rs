//! The rewrite engine: a function runs as a copy, with each site's plan compiled in front of its instruction.
//!
//! Every site starts as a trap. The first hit in a function promotes it: the supervisor has it copied (`copy`) and
//! covers the original (`overlay`). So code that never runs costs nothing, and a function that cannot be moved
//! simply keeps its traps.
//!
//! Three invariants keep the target unaware, and let us leave at any moment:
//!
//! 1. No stack holds an address of ours. Calls are made from their original place, or push their original return
//!    address, so unwinders, `longjmp` and `dlsym` see what they always did.
//! 2. Every address in our code has a `Landmark` that says which original instruction it stands for, and how to get
//!    that state back. A signal is delivered, and the target let go, only from original addresses.
//! 3. A stub's record counts only once the cursor has moved past it, in a single store. Until then the stub can be
//!    abandoned and run again, which is how a full buffer, a missing one and a signal are all handled.
//!
//! Stubs keep their state in a per-thread `Area` behind `%gs`, which user code on Linux leaves alone, and never
//! touch the stack. Not promised: code that reads its own instructions through a pointer sees ours.

mod area;
mod x86_64;

pub use area::{Area, SharedClock};
pub use x86_64::copy::{Copied, Patch, Setting, Stubbed};
pub use x86_64::function::Decoded;
pub use x86_64::landmark::{Code, Position};
pub use x86_64::overlay::INT3;
pub use x86_64::relocate::{SLOT_BYTES, slot};
pub use x86_64::survey::Survey;

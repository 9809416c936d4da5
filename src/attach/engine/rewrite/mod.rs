//! The rewrite engine: a function runs as a copy, with each site's plan compiled in front of its
//! instruction.
//!
//! Every site starts as a trap. The first hit in a function *promotes* it: the function is copied,
//! and its original text is covered with an *overlay* of jumps to the copy. So code that never runs
//! costs nothing, and a function that cannot be moved simply keeps its traps. The code in front of
//! a site is its *stub*, which appends one hit to the thread's buffer. Of the variables it records only the
//! words that have changed, as `trace::shadow` explains.
//!
//! Three invariants keep the target unaware, and let us leave at any moment:
//!
//! 1. No stack holds an address of ours. Calls are made from their original place, or push their
//!    original return address, so unwinders, `longjmp` and `dlsym` see what they always did.
//! 2. Every address in our code has a *landmark* that says which original instruction it stands
//!    for, and how to get that state back. A signal is delivered, and the target let go, only from
//!    original addresses.
//! 3. A stub's record counts only once the cursor has moved past it, in a single store. Until then
//!    the stub can be abandoned and run again, which is how a full buffer, a missing one and a
//!    signal are all handled. What it has done to the shadow by then stays, and whoever abandons it
//!    must hand over `Area::abandoned_changes`.
//!
//! Stubs never touch the stack. They keep their state in the thread's `Area`, which they find
//! through a register that programs seldom use. Whatever a stub cannot deal with makes it fault,
//! and the supervisor takes over:
//!
//! | The fault | What the supervisor does |
//! |---|---|
//! | at the area's sentinel | gives the thread an area, or goes back to traps if the program has taken the register |
//! | at the area's guard page | empties the buffer, and runs the stub again |
//! | at a wild pointer | sends the thread to that read's recovery |
//! | on purpose, before a read of guarded memory | interprets the plan, and skips the stub |
//! | on purpose, after a logged system call has failed | notes that call as any other; see `call_log` |
//!
//! It is not promised that code which reads its own instructions through a pointer sees the original
//! ones, nor that code which is not traced finds the area register unused.
//!
//! This folder only makes code and reads buffers; it has no loop of its own. The files beside this
//! one hold for any processor. A processor's code generator is the folder `native`, and provides:
//!
//! | Item | Its job |
//! |---|---|
//! | `MovableFunction` | decodes a function, or says why it cannot be moved |
//! | `FunctionCopy` | the copy with its stubs, and where each original instruction is in it |
//! | `CodeMap` | the landmarks of a piece of our code, and the way back from each |
//! | `slot`, `SLOT_BYTES` | runs one instruction at another address, which traps need too |

mod area;
mod branches;
mod call_log;
mod function;
mod layout;
mod mapping;
mod refusal;
mod shared_clock;

#[cfg(target_arch = "x86_64")]
mod x86_64;
#[cfg(target_arch = "x86_64")]
use x86_64 as native;

pub use area::Area;
pub use branches::BranchIndex;
pub use call_log::{CallLog, LoggedCall, Permit};
pub use function::{CopyOptions, CopyPatch, CopySite, ProgramPoint};
pub use native::{CodeMap, FunctionCopy, MovableFunction, SLOT_BYTES, slot};
pub use refusal::CopyRefusal;
pub use shared_clock::SharedClock;

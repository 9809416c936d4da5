//! The process that keeps threads waiting, with ptrace, until the reader has caught up.
//!
//! It seizes without stopping, writes nothing to the target's memory, and sends no signal. It lets
//! go by exiting, at which the kernel resumes whatever it held. So its sudden death is no different
//! from a clean end. It is a process of its own, in a session of its own, so that a reader which is
//! suspended or blocked on its output delays no signal of the target's.
//!
//! It needs to be told little. A process whose `FollowEntry` does not say that it is held is let go
//! at its next stop. A held thread runs on once the ring has been read up to where it was when the
//! thread stopped, or when its time limit is over.
//!
//! `client` is the reader's end, and `server` is the process itself. `ptrace_users` finds the
//! processes that must not be held.

mod client;
mod protocol;
mod ptrace_users;
mod server;

pub use client::{Holder, is_debugged};
pub use ptrace_users::{program_uses_ptrace, uses_ptrace};

//! The process that answers fanotify, and the supervisor's end of it.
//!
//! Every exec in a watched folder waits for this process. So it has a session of its own, which job
//! control does not reach. It writes to no terminal, and its messages to the supervisor are dropped
//! if they do not fit. It alone holds the fanotify descriptor, so its death lets everything
//! through, and it exits when the supervisor's end of the socket closes.
//!
//! It has three kinds of thread, so that nothing slow delays an exec that it does not concern:
//!
//! - The main thread takes the supervisor's answers, and keeps the deadlines of the held execs. It
//!   touches no file system but `/proc`.
//! - One thread sets marks as folders and mounts appear.
//! - Readers take one event at a time, and judge it. Reading an event opens its file, which waits
//!   if someone has a lease on it, just as the exec itself would. Opening without waiting is no way
//!   out, since the kernel then refuses the exec. So a reader first makes sure that another is
//!   idle.

mod handle;
mod held;
mod process;
mod protocol;
mod verdict;

pub use handle::ExecListener;
pub use protocol::{ListenerReport, MAX_REMARKS, Ticket};

//! What crosses the boundary of a process tree at its system calls: noting it, and swapping it.
//!
//! **Noting.** Every recording gets the tree's inputs and output (`descriptors`, `streams`). One
//! that keeps files also gets the state of each path as the tree first finds it (`snapshot`). What
//! the tree has changed itself is its own from then on, and is never noted.
//!
//! **Swapping.** A re-run can be given another run's files and answers, as `Swaps` describes them.
//! There are only three things that we can do to a call, all from its two ptrace stops, and none
//! needs privileges or changes a file:
//!
//! | We can | For |
//! |---|---|
//! | change its arguments | a path that leads to a stand-in (`stand_ins`), and a deadline (`clock`) |
//! | skip it, and make its result up | a failure (`failures`), a listing (`listing`), and what the `guard` forbids |
//! | write over its answer | a file's status (`status`), a clock, and facts of the machine (`answers`) |
//!
//! `paths` says which calls name paths, and `thread` is the stopped thread. `crossing` puts the steps
//! in order. `repeatable` has the calls that can be noted without a stop.
//!
//! Not covered are calls through `io_uring`, and the dynamic loader, which the kernel opens itself.

mod answers;
mod clock;
mod crossing;
mod descriptors;
mod failures;
mod guard;
mod listing;
mod paths;
mod repeatable;
mod snapshot;
mod stand_ins;
mod status;
mod streams;
mod subject;
mod thread;

pub use crossing::Boundary;
pub use descriptors::OpenFiles;
pub use repeatable::RepeatableCall;
pub use thread::{CallInProgress, CallingThread};

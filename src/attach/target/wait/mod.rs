//! Waiting for a process by name, whoever starts it.
//!
//! With privileges, fanotify makes each exec in the watched folders wait for an answer. That lets
//! the supervisor seize a process before its first instruction. It is also a way to freeze a
//! machine, so the answers come from a process that does nothing else, and that never waits for the
//! supervisor beyond a deadline.
//!
//! Without privileges `/proc` is scanned, at once when inotify says that the program was opened.
//! That is a race, and `Watcher::describe` says so.
//!
//! | Module | Its job |
//! |---|---|
//! | `watcher` | What the engines use: it yields candidates, by either method. |
//! | `listener/` | The process that answers fanotify, and its messages. |
//! | `locked` | Seizing a thread whose exec has locked its credentials, as before Linux 6.8. |
//! | `trial` | Finding out which of these the machine allows. |
//! | `scan` | Finding new programs in `/proc`. |
//! | `names`, `exec` | Whether what a process runs goes by one of the names. |
//! | `folders`, `notifier` | Where such a program can be, and hearing when that changes. |

mod exec;
mod folders;
mod listener;
mod locked;
mod names;
mod notifier;
mod scan;
mod trial;
mod watcher;

pub use names::{Names, running};
pub use trial::{Seizer, can_hold};
pub use watcher::{Error, ExecCandidate, Watcher};

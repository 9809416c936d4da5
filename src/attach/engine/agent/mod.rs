//! Puts an agent into an interpreter, and reads its mailbox. `language/` says what an agent is for.
//!
//! We do the dynamic loader's work ourselves (`link`), in anonymous memory. So the agent is no module
//! of the process, no file is opened for it, and it works under any C library and in any root.
//!
//! An agent stays when we let its process go, since the interpreter holds its addresses.

mod link;
mod mailbox;

pub use link::{AgentFile, LinkError};
pub use mailbox::Mailbox;

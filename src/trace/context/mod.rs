//! What a process was given at its exec, what it asked for as it ran, and how two runs differ in
//! those.
//!
//! `Context` and `Input` are stored in traces as JSON. Every field has a default and unknown fields
//! are skipped, so fields may be added, but never renamed or given another meaning.

mod call;
mod confinement;
mod difference;
mod input;
mod item;
mod process;
mod secret;

pub use call::InputCall;
pub use confinement::{Confinement, Namespace, ROOT_DIRECTORY};
pub use difference::{ContextDifference, compare_contexts, paired_arguments};
pub use input::{Input, NO_CHILD_YET, is_same_path};
pub use item::{ContextItem, ContextKind};
pub use process::{
    Context, Descriptor, FileKind, Ids, LIMIT_NAMES, Limit, SIGNALS, signal_bit, signal_name,
};
pub use secret::looks_secret;

//! What a process was given at its exec, what it asked for as it ran, and how two runs differ in
//! those.
//!
//! `Context` and `Input` are stored in traces as JSON. Every field has a default and unknown fields
//! are skipped, so fields may be added, but never renamed or given another meaning.

mod answer;
mod call;
mod capability;
mod clock;
mod confinement;
mod difference;
mod file;
mod input;
mod item;
mod mount;
mod process;
mod secret;

pub use answer::{ANSWER_FIELDS, AnswerField, AnswerPlace};
pub use call::InputCall;
pub use capability::capability_names;
pub use clock::ClockKind;
pub use confinement::{Confinement, Namespace, ROOT_DIRECTORY};
pub use difference::{ContextDifference, compare_contexts, paired_arguments};
pub use file::{ContentId, FileOwner, FileState, FolderEntry, FoundFile};
pub use input::{Input, NO_CHILD_YET, is_same_path};
pub use item::{ContextItem, ContextKind};
pub use mount::MountedFileSystem;
pub use process::{
    Context, Descriptor, FileKind, Ids, LIMIT_NAMES, Limit, SIGNALS, TerminalSize, signal_bit,
    signal_name,
};
pub use secret::{is_named_as_secret, looks_secret, names_secret};

//! Events, the process context, and the trace file.
//!
//! Writing goes `raw` hits, `TraceWriter`, `BlockStore`. Reading starts at `Trace::open`, and goes
//! on with one task's `Stream` or with all of them `Merged`.
//!
//! | Files | Their job |
//! |---|---|
//! | `site`, `note`, `context/` | what a trace says: about code, about tasks, and about what a process was given |
//! | `raw`, `shadow/` | hits as an engine hands them over: whole, or as changes |
//! | `block`, `encode/`, `decode` | the bytes of the file, which docs/trace-format.md describes |
//! | `writer`, `store` | from hits to blocks, and from blocks to a file |
//! | `reader`, `tasks`, `images` | opening a file, and indexing its tasks and modules |
//! | `unknown`, `damage` | what the reader passes over, and what it refuses |
//! | `stream`, `merge` | reading events in order |
//! | `position`, `checkpoint`, `tally`, `index` | numbering events, and starting in the middle |
//! | `cursor`, `calls`, `last_seen`, `source` | questions: searches, calls, earlier values and source text |
//! | `steps` | the log of every instruction, which `why` takes beside a trace |
//! | `frames`, `suspended` | rebuilding stacks from hits, for streams and for scripts |

mod block;
mod calls;
mod checkpoint;
pub mod context;
mod cursor;
mod damage;
mod decode;
mod encode;
mod frames;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod images;
mod index;
mod last_seen;
mod merge;
pub mod note;
mod position;
pub mod raw;
mod reader;
pub mod shadow;
mod site;
mod source;
pub mod steps;
mod store;
mod stream;
mod suspended;
#[cfg(any(test, fuzzing))]
mod synthetic;
mod tally;
mod tasks;
#[cfg(test)]
mod tests;
mod unknown;
mod writer;

pub use block::{Block, Trailer};
pub use calls::{Call, CallCounter};
pub use cursor::{Event, EventKind, EventSearch, FiredProbe};
pub use encode::RawHit;
pub use frames::{FrameChange, FrameContents, Frames, SiteShape};
pub use last_seen::LastSeen;
pub use merge::Merged;
pub use position::{EventPosition, FrameStart, SiteSet};
pub use reader::{Error, Trace};
pub use site::*;
pub use source::SourceText;
pub use store::{BlockStore, SizeLimit, StoreError};
pub use stream::{Hit, Stream, StreamItem};
#[cfg(any(test, fuzzing))]
pub use synthetic::Synthetic;
pub use tasks::RecordedTask;
pub use writer::{BlockSink, TraceWriter};

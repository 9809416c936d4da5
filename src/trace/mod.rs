//! Events, the process context, and the trace file.
//!
//! Writing goes `raw` hits, `TraceWriter`, `BlockStore`. Reading starts at `Trace::open`, and goes on with one task's `Stream`
//! or with all of them `Merged`.

mod block;
pub mod context;
mod damage;
mod decode;
mod encode;
mod frames;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod images;
mod merge;
pub mod note;
pub mod raw;
mod reader;
mod site;
mod store;
mod stream;
#[cfg(test)]
mod synthetic;
mod tasks;
#[cfg(test)]
mod tests;
mod unknown;
mod writer;

pub use block::{Block, Trailer};
pub use encode::RawHit;
pub use frames::{FrameChange, Frames, SiteShape};
pub use merge::Merged;
pub use reader::{Error, Trace};
pub use site::*;
pub use store::{BlockStore, SizeLimit, StoreError};
pub use stream::{Hit, Stream, StreamItem};
#[cfg(test)]
pub use synthetic::Synthetic;
pub use tasks::RecordedTask;
pub use writer::{BlockSink, TraceWriter};

pub use {
    BlockStore as Store, FrameChange as Step, RecordedTask as Task, SiteShape as Shape,
    SizeLimit as Limit, StreamItem as Item, TraceWriter as Writer,
};

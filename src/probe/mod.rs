//! Between those who want events and the engines that get them: what to arm, and how hits are handed over.

mod catalog;
mod goroutine;
mod kernel;
mod observer;
mod script;
mod source;
mod target;

pub use catalog::{Catalog, body, build_id};
pub use goroutine::{GoroutineHit, GoroutineId, Goroutines};
pub use kernel::*;
pub use observer::*;
pub use script::{ScriptBatch, ScriptFiles, ScriptRequest};
pub use target::*;

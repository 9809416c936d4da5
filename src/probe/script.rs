//! What passes between an observer and an engine about a script's own lines.

use crate::trace::raw::Timebase;
use crate::vars::Depth;
use std::path::{Path, PathBuf};

/// What an observer wants of a script.
#[derive(Clone, Copy, Debug)]
pub struct ScriptRequest {
    /// `None` for no values.
    pub values: Option<Depth>,
}

/// Consecutive messages of one thread, as `language::message` reads them.
#[derive(Clone, Copy)]
pub struct ScriptBatch<'w> {
    pub words: &'w [u64],
    pub timebase: Timebase,
}

/// Files as the script's process sees them.
pub trait ScriptFiles {
    /// A relative path starts from the process's present directory.
    fn absolute(&self, path: &Path) -> PathBuf;

    /// `None` unless the absolute `path` is an ordinary file of a moderate size.
    fn read(&mut self, path: &Path) -> Option<Vec<u8>>;
}

//! What one recording is asked to do.

use super::selection::Selection;
use super::steps::StepRequest;
use crate::attach;
use crate::trace::SizeLimit;
use crate::trace::steps::ForcedStep;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// Hours of a busy program's lines, or minutes with their values, and little of a disk.
pub const DEFAULT_LIMIT: SizeLimit = SizeLimit::First(2 << 30);

/// Where the contents of files go.
pub enum KeptFiles {
    InTrace,
    /// Each under its `ContentId::file_name`. The runs of one `why` share such a folder.
    InFolder(PathBuf),
}

pub struct RecordOptions {
    pub attach: attach::Options,
    pub selection: Selection,
    pub output: PathBuf,
    pub limit: SizeLimit,
    /// The target is let go once there are more.
    pub max_hits: u64,
    /// Record `getenv` and system calls.
    pub inputs: bool,
    /// Keep the state of each path that the run names, with the contents of what it reads.
    pub files: Option<KeptFiles>,
    /// A trace without statements is no error: context and inputs are recorded all the same.
    pub allow_empty: bool,
    /// It takes the place of the selection.
    pub steps: Option<StepWork>,
}

/// What `why` can have done with single instructions.
#[derive(Serialize, Deserialize)]
pub enum StepWork {
    Record(StepRequest),
    Force(ForcedStep),
}

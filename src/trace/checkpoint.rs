//! What a reader needs to start in the middle of a task.
//!
//! A block of events decodes on its own, but the stack and the count of events at its start depend on
//! all that came before. A checkpoint has those. It lies between two blocks, and holds no values: its
//! frames only say where their events are.

use super::frames::Frames;
use super::position::{FrameHistory, SiteSet};
use super::raw::TaskId;
use serde::{Deserialize, Serialize};

/// Reading this many hits takes about as long as unpacking their block, so closer checkpoints would
/// gain nothing.
const MIN_DISTANCE: u64 = 4096;
/// A deep stack makes a large checkpoint. Spacing those further apart keeps all of them a small part
/// of the trace.
const DISTANCE_PER_FRAME: u64 = 512;
/// A frame takes about 300 bytes of JSON, and a checkpoint must fit in a block.
const MAX_FRAMES: usize = 100_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    pub task: TaskId,
    /// The serial of the block that it follows.
    pub block: u32,
    pub hits: u64,
    pub events: u64,
    pub nanos: u64,
    /// The last item was a gap.
    pub in_gap: bool,
    /// Those that were hit since the previous checkpoint. A search passes over a stretch that has
    /// none of its sites.
    pub sites: SiteSet,
    pub frames: Frames<FrameHistory>,
}

/// Whether another is worth making, so many hits and events after the last.
pub fn is_due(distance: u64, frames: usize) -> bool {
    frames <= MAX_FRAMES && distance >= MIN_DISTANCE.max(DISTANCE_PER_FRAME * frames as u64)
}

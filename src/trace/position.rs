//! Where an event lies in its task, and what is kept of that for each frame.
//!
//! An *event* is a probe that fires, an input, a tracepoint or a gap.
//! Its *index* counts the events of its own task
//! from 0. Its *number*, which users see, counts those of all tasks in time order from 1.

use super::frames::{FrameChange, FrameContents};
use super::note::Note;
use super::raw::{SiteId, TaskId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EventPosition {
    pub task: TaskId,
    pub index: u64,
    pub nanos: u64,
}

/// Whether a note counts as an event.
pub fn is_event(note: &Note) -> bool {
    matches!(
        note,
        Note::Input(_) | Note::Tracepoint { .. } | Note::Gap { .. }
    )
}

/// The hit that opened a frame. It tells the frame from all others of the run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FrameStart {
    /// For a frame that a child has inherited, this is its parent.
    pub task: TaskId,
    pub hits_before: u64,
    pub events_before: u64,
}

/// The last event of a frame. In a caller, that is the statement that made the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LatestEvent {
    pub task: TaskId,
    pub index: u64,
    pub site: SiteId,
}

/// Both are absent in the frames of a goroutine that has just come to the thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FrameHistory {
    pub start: Option<FrameStart>,
    pub latest: Option<LatestEvent>,
}

impl FrameContents for FrameHistory {}

impl FrameHistory {
    /// Takes a hit of the frame that gives so many events. `here` says what came before that hit.
    #[inline(always)]
    pub(super) fn follow(
        &mut self,
        here: FrameStart,
        site: SiteId,
        step: FrameChange,
        events: u64,
    ) {
        if step.opened {
            self.start = Some(here);
        }
        if events > 0 {
            self.latest = Some(LatestEvent {
                task: here.task,
                index: here.events_before.wrapping_add(events - 1),
                site,
            });
        }
    }
}

/// A set of sites that may hold more than was put in: sites whose numbers are `BITS` apart share a bit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SiteSet([u64; SiteSet::BITS / 64]);

impl SiteSet {
    /// Each checkpoint has one, so it must be small. This is exact for a small program, and for the
    /// hot loops of a large one it is still mostly empty.
    pub const BITS: usize = 1024;
    pub const ALL: SiteSet = SiteSet([u64::MAX; SiteSet::BITS / 64]);

    #[inline]
    pub fn insert(&mut self, site: SiteId) {
        let bit = site.0 as usize % SiteSet::BITS;
        self.0[bit / 64] |= 1 << (bit % 64);
    }

    /// `ALL` meets even an empty set, so that a search for anything finds inputs and gaps too.
    pub fn meets(&self, other: &SiteSet) -> bool {
        let mut words = self.0.iter().zip(&other.0);
        *self == SiteSet::ALL || words.any(|(own, other)| own & other != 0)
    }
}

impl FromIterator<SiteId> for SiteSet {
    fn from_iter<I: IntoIterator<Item = SiteId>>(sites: I) -> SiteSet {
        let mut set = SiteSet::default();
        for site in sites {
            set.insert(site);
        }
        set
    }
}

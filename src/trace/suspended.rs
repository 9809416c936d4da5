//! A table of suspended frames by their address, which is cheap to clone.
//!
//! `diff` clones a stream each time that it looks ahead, and the table can hold thousands of
//! frames. So clones share most of it, and each has a short list of its own for what it has added
//! lately.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// A clone copies the shared part only once it has added this many frames, by when it has read
/// enough events to pay for that.
const MAX_RECENT: usize = 32;
/// Frames that have in fact ended stay in the table until their address is used again. To bound
/// memory, it is emptied when it holds this many.
const MAX_FRAMES: usize = 1 << 18;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SuspendedFrames<F> {
    /// Oldest first. Each takes the place of any earlier frame at its address.
    recent: Vec<(u32, F)>,
    older: Arc<FxHashMap<u32, F>>,
}

impl<F> Default for SuspendedFrames<F> {
    fn default() -> SuspendedFrames<F> {
        SuspendedFrames {
            recent: Vec::new(),
            older: Arc::default(),
        }
    }
}

impl<F: Clone> SuspendedFrames<F> {
    pub fn insert(&mut self, address: u32, frame: F) {
        // A loop that makes one call adds the same address again and again.
        self.recent.pop_if(|(last, _)| *last == address);
        self.recent.push((address, frame));
        if self.recent.len() > MAX_RECENT {
            self.merge();
        }
    }

    pub fn get(&self, address: u32) -> Option<&F> {
        match self.recent.iter().rfind(|(other, _)| *other == address) {
            Some((_, frame)) => Some(frame),
            None => self.older.get(&address),
        }
    }

    pub fn remove(&mut self, address: u32) -> Option<F> {
        self.merge().remove(&address)
    }

    /// A frame whose address has been used again may be among them.
    pub fn frames(&self) -> impl Iterator<Item = &F> {
        let recent = self.recent.iter().map(|(_, frame)| frame);
        self.older.values().chain(recent)
    }

    pub fn len(&self) -> usize {
        self.older.len() + self.recent.len()
    }

    pub fn map<G>(&self, convert: impl Fn(&F) -> G) -> SuspendedFrames<G> {
        let recent = self.recent.iter().map(|(at, frame)| (*at, convert(frame)));
        let older = self.older.iter().map(|(at, frame)| (*at, convert(frame)));
        SuspendedFrames {
            recent: recent.collect(),
            older: Arc::new(older.collect()),
        }
    }

    fn merge(&mut self) -> &mut FxHashMap<u32, F> {
        if self.older.len() >= MAX_FRAMES {
            self.older = Arc::default();
        }
        let all = Arc::make_mut(&mut self.older);
        all.extend(self.recent.drain(..));
        all
    }
}

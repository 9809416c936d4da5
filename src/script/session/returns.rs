//! Pairs each return with its call, so that a `.return` handler gets the values that were saved at
//! the call, and runs only for a call that does return.
//!
//! Most functions return in the frame that they were entered in, and the values are kept in that
//! frame's `FrameData`. If an exception or `longjmp` leaves the frame, they go with it. Two kinds
//! of call return somewhere else:
//!
//! - A function that leaves by a tail call returns when the function that it jumped to does. Every
//!   jump on the way is probed, and so is its target, so the waiting handlers are handed from frame
//!   to frame. A frame that is opened in any other way has none, though it be at the same address.
//! - A call through a PLT stub returns in its caller. The stack pointer is then what it was at the
//!   call, and by that the values are found in the task's `PltCalls`.

use crate::base::LinkAddr;
use crate::script::event::SavedValue;
use crate::trace::FrameContents;
use rustc_hash::FxHashMap;

/// Functions that call each other in tail position can do so for ever, in one frame. And calls
/// through the PLT that were unwound stay until their address is used again.
const MAX_PENDING_RETURNS: usize = 1 << 16;

/// What the entry routine of a `.return` handler computed: one value for each of its roots.
pub type SavedValues = Vec<SavedValue>;

/// What one frame keeps from its entry.
#[derive(Clone, Default)]
pub struct FrameData {
    /// The registers of the call, for variables that survive only there.
    pub entry_slot: Option<Box<[u64]>>,
    pub saved: SavedByHandler,
    /// The functions that came here by tail calls, and return when this frame does. Innermost last.
    pub tail_callers: Vec<PendingReturn>,
    /// Its latest hit was at a tail call that is followed.
    pub is_jumping: bool,
}

impl FrameContents for FrameData {
    fn successor(&mut self) -> FrameData {
        let mut next = FrameData::default();
        if self.is_jumping {
            next.tail_callers = std::mem::take(&mut self.tail_callers);
        }
        next
    }

    fn awaits_return(&self) -> bool {
        !self.saved.0.is_empty() || !self.tail_callers.is_empty()
    }
}

/// The saved values of one frame, each with the index of its handler.
#[derive(Clone, Default)]
pub struct SavedByHandler(Vec<(usize, SavedValues)>);

impl SavedByHandler {
    pub fn set(&mut self, handler: usize, values: SavedValues) {
        self.0.retain(|(owner, _)| *owner != handler);
        self.0.push((handler, values));
    }

    /// `None` if the call was not seen, as when it began before we attached.
    pub fn get(&self, handler: usize) -> Option<SavedValues> {
        let (_, values) = self.0.iter().find(|(owner, _)| *owner == handler)?;
        Some(values.clone())
    }
}

/// A `.return` handler, and the function whose return it waits for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ReturnKey {
    pub handler: usize,
    /// The function's entry.
    pub function: LinkAddr,
}

/// A call that has left its frame by a tail call.
#[derive(Clone)]
pub struct PendingReturn {
    pub key: ReturnKey,
    pub saved: SavedValues,
}

impl PendingReturn {
    /// Adds it to a frame's tail callers, and says whether there was room.
    ///
    /// `position` is their number before the hit. They are taken from the end, so inserting each of
    /// a hit's calls there lets their handlers run in the order of the script.
    pub fn defer(self, tail_callers: &mut Vec<PendingReturn>, position: usize) -> bool {
        if tail_callers.len() >= MAX_PENDING_RETURNS {
            return false;
        }
        tail_callers.insert(position, self);
        true
    }
}

/// One task's calls through PLT stubs that have not returned, by the frame address of the stub.
#[derive(Clone, Default)]
pub struct PltCalls(FxHashMap<(ReturnKey, u32), SavedValues>);

impl PltCalls {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn enter(&mut self, key: ReturnKey, frame: u32, saved: SavedValues) {
        // The returns of the calls that are forgotten here are counted as not paired.
        if self.0.len() >= MAX_PENDING_RETURNS {
            self.0.clear();
        }
        self.0.insert((key, frame), saved);
    }

    /// Takes the values of the call that has just returned with this stack pointer.
    pub fn leave(&mut self, key: ReturnKey, stack_pointer: u64) -> Option<SavedValues> {
        self.0.remove(&(key, stack_pointer as u32))
    }
}

//! Pairs each return with its call, so that a `.return` handler gets the values that were saved at
//! the call.
//!
//! Most functions return in the frame that they were entered in, and the values are kept in that
//! frame's `FrameData`. Two kinds of call return somewhere else. A function that leaves by a tail
//! call returns when the function that it jumped to does, and a call through a PLT stub returns in
//! its caller. Those are kept in the task's `PendingReturns`, by the address of their frame.

use crate::base::LinkAddr;
use crate::script::event::SavedValue;

/// Functions that call each other in tail position can do so for ever, in one frame.
const MAX_PENDING_RETURNS: usize = 1 << 16;

/// What the entry routine of a `.return` handler computed: one value for each of its roots.
pub type SavedValues = Vec<SavedValue>;

/// What one frame keeps from its entry.
#[derive(Clone, Default)]
pub struct FrameData {
    /// The registers of the call, for variables that survive only there.
    pub entry_slot: Option<Box<[u64]>>,
    pub saved: SavedByHandler,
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
#[derive(Clone, Copy, PartialEq)]
pub struct ReturnKey {
    pub handler: usize,
    /// The function's entry.
    pub function: LinkAddr,
}

/// A call that will return outside the frame that it began in.
#[derive(Clone)]
pub struct PendingReturn {
    pub key: ReturnKey,
    /// The address of the frame in which it began.
    pub frame: u32,
    pub saved: SavedValues,
}

/// The pending returns of one task, innermost last.
#[derive(Clone, Default)]
pub struct PendingReturns(Vec<PendingReturn>);

impl PendingReturns {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Notes a call through a PLT stub. Calls from deeper frames can no longer return.
    pub fn enter_plt(&mut self, call: PendingReturn) {
        self.0
            .retain(|earlier| !is_deeper(earlier.frame, call.frame));
        self.0.push(call);
    }

    /// Takes the values of the innermost call through a PLT stub that this handler waits for.
    pub fn leave_plt(&mut self, key: ReturnKey) -> Option<SavedValues> {
        let index = self.0.iter().rposition(|call| call.key == key)?;
        Some(self.0.remove(index).saved)
    }

    /// Notes a tail call, and says whether there was room for it.
    ///
    /// `position` is what `len` was before the hit. Calls are taken from the end, so inserting each
    /// of a hit's calls there lets their handlers run in the order of the script.
    pub fn defer(&mut self, position: usize, call: PendingReturn) -> bool {
        if self.0.len() >= MAX_PENDING_RETURNS {
            return false;
        }
        self.0.insert(position.min(self.0.len()), call);
        true
    }

    /// Forgets the calls of frames deeper than `frame`, which an exception or a jump has left.
    pub fn forget_deeper_than(&mut self, frame: u32) {
        while self
            .0
            .last()
            .is_some_and(|call| is_deeper(call.frame, frame))
        {
            self.0.pop();
        }
    }

    /// What the innermost call waits for, if it began in `frame`.
    pub fn innermost_in(&self, frame: u32) -> Option<ReturnKey> {
        match self.0.last() {
            Some(call) if call.frame == frame => Some(call.key),
            _ => None,
        }
    }

    /// Takes the values of the innermost call.
    pub fn pop(&mut self) -> SavedValues {
        self.0.pop().map(|call| call.saved).unwrap_or_default()
    }
}

/// Frame addresses are the low halves of real ones, and are compared by their difference.
fn is_deeper(frame: u32, other: u32) -> bool {
    (frame.wrapping_sub(other) as i32) < 0
}

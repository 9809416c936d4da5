//! Tells which goroutine a hit is of, and where its frame lies in that goroutine's stack.
//!
//! A frame's address is no identity in Go. The runtime copies a stack to grow or shrink it, hands
//! the old one to another goroutine, and moves goroutines from thread to thread. What does last is
//! the goroutine's `runtime.g` and the frame's distance from the top of the stack. So each site of
//! a Go module captures the first two words of the `g`, which are the bounds of its stack.
//!
//! Assembly, C code and old releases of Go do not keep the `g` in its register. There the bounds
//! that are read do not hold the frame, and the hit counts as one of its thread.

use crate::arch::GOROUTINE_REGISTER;
use crate::trace::note::Note;
use crate::vars::capture::{ChunkKind, Header};
use crate::vars::plan::{Address, Op, Operand, Slot};
use rustc_hash::FxHashMap;

/// `stack.lo` and `stack.hi`.
const BOUNDS_BYTES: u16 = 16;
/// Go ends a program whose stack outgrows 1 GB, and doubles a stack each time.
const MAX_STACK_BYTES: u64 = 1 << 31;

/// The address of a goroutine's `g`. Go uses it again for a later goroutine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GoroutineId(u64);

#[derive(Clone, Copy)]
pub struct GoroutineHit {
    pub goroutine: GoroutineId,
    /// Takes the place of the hit's frame address: the same, if the stack's top were at address 0.
    pub frame: u32,
}

impl GoroutineHit {
    /// What to add to the plan of each site in a Go module.
    pub fn slot() -> Slot {
        let bounds = Op::EmitBytes {
            from: Address {
                base: Operand::Reg(GOROUTINE_REGISTER),
                offset: 0,
            },
            len: Operand::Const(BOUNDS_BYTES.into()),
            max: BOUNDS_BYTES,
        };
        Slot {
            key: 0,
            ops: vec![bounds],
        }
    }

    /// Reads what that slot captured at a hit with this frame address.
    pub fn read(slot: &[u64], frame: u32) -> Option<GoroutineHit> {
        let &[header, low, high] = slot else {
            return None;
        };
        let size = high.checked_sub(low)?;
        let below_top = (high as u32).wrapping_sub(frame);
        let is_stack = size <= MAX_STACK_BYTES && u64::from(below_top) < size;
        if Header(header).kind() != ChunkKind::Memory || !is_stack {
            return None;
        }
        Some(GoroutineHit {
            goroutine: GoroutineId(Header(header).addr()),
            frame: below_top.wrapping_neg(),
        })
    }
}

/// Something for each goroutine of each process. Go never frees a `g`, so there are no more of
/// these than a process has had goroutines at one time.
#[derive(Default)]
pub struct Goroutines<T>(FxHashMap<i32, FxHashMap<GoroutineId, T>>);

impl<T: Default> Goroutines<T> {
    pub fn of(&mut self, pid: i32, goroutine: GoroutineId) -> &mut T {
        self.0.entry(pid).or_default().entry(goroutine).or_default()
    }

    /// Takes a note of any thread of the process, and forgets its goroutines if they are gone.
    /// After a gap they are forgotten too, since the thread may have run any of them in it.
    pub fn note(&mut self, pid: i32, note: &Note) {
        if let Note::Exec { .. } | Note::End { last: true, .. } | Note::Gap { .. } = note {
            self.0.remove(&pid);
        }
    }
}

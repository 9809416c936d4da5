//! What covers a function's original text once it has a copy.
//!
//! Control still arrives there: at the function's start, after each call, and at landing pads. Each
//! such *entry* gets a near jump to the copy. Where the next entry is too close for that, it gets a
//! short jump to spare room nearby, which holds the near one. Calls are kept where their bytes are
//! not needed, and the copy jumps back to make them, so that the processor still predicts returns.
//! Every other byte becomes `int3`: an arrival that we did not foresee traps, and the supervisor
//! redirects it.

use super::asm::{Emitted, JMP_NEAR, distance};
use std::ops::Range;

pub const INT3: u8 = 0xcc;
const JMP_SHORT: u8 = 0xeb;
const NEAR_JUMP_BYTES: u64 = 5;
const SHORT_JUMP_BYTES: u64 = 2;
/// A short jump reaches this far backwards from its end, and one byte less forwards.
const SHORT_JUMP_REACH: u64 = 128;

/// What a byte of the original text is used for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ByteUse {
    Free,
    /// Part of a call, which we would like to keep.
    Call,
    /// Part of a jump, or an entry that has no room for one.
    Taken,
}

/// The bytes that a jump may use, if it is to spare all calls, and if it need not.
const FREE: &[ByteUse] = &[ByteUse::Free];
const FREE_OR_CALL: &[ByteUse] = &[ByteUse::Free, ByteUse::Call];

/// The way from an entry to the copy.
#[derive(Clone, Copy)]
pub struct EntryJump {
    pub entry: u64,
    /// The address of the near jump. If that is not the entry, a short jump leads to it.
    pub near_jump: u64,
}

/// The layout for one part of a function.
pub struct Overlay {
    start: u64,
    bytes: Vec<ByteUse>,
    /// An entry for which no room was found is not among these. It stays a trap.
    pub jumps: Vec<EntryJump>,
}

impl Overlay {
    /// `entries` are in rising order. They and `calls` lie in `range`.
    pub fn lay_out(
        range: Range<u64>,
        entries: &[u64],
        calls: impl Iterator<Item = Range<u64>>,
    ) -> Overlay {
        debug_assert!(entries.is_sorted() && entries.iter().all(|entry| range.contains(entry)));
        let mut overlay = Overlay {
            start: range.start,
            bytes: vec![ByteUse::Free; (range.end - range.start) as usize],
            jumps: Vec::new(),
        };
        for call in calls {
            // A call that is itself an entry must give way to that entry's jump.
            if entries.binary_search(&call.start).is_err() {
                overlay.set(call, ByteUse::Call);
            }
        }

        // Every entry reserves its own bytes before any looks for room elsewhere.
        let mut without_room = Vec::new();
        for (index, &entry) in entries.iter().enumerate() {
            let room = entries.get(index + 1).unwrap_or(&range.end) - entry;
            if room >= NEAR_JUMP_BYTES && overlay.all(entry..entry + NEAR_JUMP_BYTES, FREE) {
                overlay.add_jump(entry, entry);
                continue;
            }
            overlay.set(entry..entry + room.min(SHORT_JUMP_BYTES), ByteUse::Taken);
            if room >= SHORT_JUMP_BYTES {
                without_room.push(entry);
            }
        }
        for entry in without_room {
            if let Some(near_jump) = overlay.find_room(entry) {
                overlay.add_jump(entry, near_jump);
            }
        }
        overlay
    }

    /// A place for the near jump of an entry that has only two bytes of its own. A call is given up
    /// only if there is no other way.
    fn find_room(&self, entry: u64) -> Option<u64> {
        if let Some(addr) = self.room_near(entry, FREE) {
            return Some(addr);
        }
        let rest_of_jump = entry + SHORT_JUMP_BYTES..entry + NEAR_JUMP_BYTES;
        if self.all(rest_of_jump, FREE_OR_CALL) {
            return Some(entry);
        }
        self.room_near(entry, FREE_OR_CALL)
    }

    /// Room for a near jump within reach of a short one at `entry`.
    fn room_near(&self, entry: u64, usable: &[ByteUse]) -> Option<u64> {
        let from = entry + SHORT_JUMP_BYTES;
        let lowest = from.saturating_sub(SHORT_JUMP_REACH).max(self.start);
        (lowest..from + SHORT_JUMP_REACH)
            .find(|&addr| self.all(addr..addr + NEAR_JUMP_BYTES, usable))
    }

    fn indices(&self, range: Range<u64>) -> Range<usize> {
        (range.start - self.start) as usize..(range.end - self.start) as usize
    }

    fn set(&mut self, range: Range<u64>, to: ByteUse) {
        let indices = self.indices(range);
        self.bytes[indices].fill(to);
    }

    /// Whether the range lies within this part, and each of its bytes has one of the uses.
    fn all(&self, range: Range<u64>, uses: &[ByteUse]) -> bool {
        self.bytes
            .get(self.indices(range))
            .is_some_and(|bytes| bytes.iter().all(|byte| uses.contains(byte)))
    }

    fn add_jump(&mut self, entry: u64, near_jump: u64) {
        self.set(near_jump..near_jump + NEAR_JUMP_BYTES, ByteUse::Taken);
        self.jumps.push(EntryJump { entry, near_jump });
    }

    /// Whether the call with these bytes stays in the original text.
    pub fn keeps(&self, call: Range<u64>) -> bool {
        self.all(call, &[ByteUse::Call])
    }

    /// The new text. `original` is the old, `kept` the calls that stay, and `copy_of` says where an
    /// entry leads.
    pub fn text(
        &self,
        original: &[u8],
        kept: impl Iterator<Item = Range<u64>>,
        copy_of: impl Fn(u64) -> u64,
    ) -> Emitted<Vec<u8>> {
        let mut text = vec![INT3; self.bytes.len()];
        for call in kept {
            debug_assert!(self.keeps(call.clone()));
            let call = self.indices(call);
            text[call.clone()].copy_from_slice(&original[call]);
        }
        for &EntryJump { entry, near_jump } in &self.jumps {
            if near_jump != entry {
                let end = entry + SHORT_JUMP_BYTES;
                let displacement = near_jump.wrapping_sub(end) as u8;
                text[self.indices(entry..end)].copy_from_slice(&[JMP_SHORT, displacement]);
            }
            let end = near_jump + NEAR_JUMP_BYTES;
            let jump = &mut text[self.indices(near_jump..end)];
            jump[0] = JMP_NEAR;
            jump[1..].copy_from_slice(&distance(end, copy_of(entry))?.to_le_bytes());
        }
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const START: u64 = 0x1000;
    const NOP: u8 = 0x90;

    fn copy_of(entry: u64) -> u64 {
        entry << 8
    }

    /// Follows the jumps from an entry as the processor would. `None` means that it is a trap.
    fn destination(text: &[u8], entry: u64) -> Option<u64> {
        let at = |pc: u64| &text[(pc - START) as usize..];
        let pc = match *at(entry) {
            [INT3, ..] => return None,
            [JMP_SHORT, by, ..] => (entry + 2).wrapping_add_signed((by as i8).into()),
            _ => entry,
        };
        let [JMP_NEAR, a, b, c, d, ..] = *at(pc) else {
            panic!("no jump at {pc:#x}");
        };
        Some(pc + 5 + u64::from(u32::from_le_bytes([a, b, c, d])))
    }

    /// `shape` has the length of each instruction, and 0 if it is an entry or 1 if it is a call.
    fn check(shape: &[(u64, u8)]) {
        let mut end = START;
        let mut entries = vec![START];
        let mut calls: Vec<Range<u64>> = Vec::new();
        for &(len, kind) in shape {
            if kind == 0 || calls.last().is_some_and(|call| call.end == end) {
                entries.push(end);
            }
            if kind == 1 && len >= 2 {
                calls.push(end..end + len);
            }
            end += len;
        }
        entries.dedup();

        let overlay = Overlay::lay_out(START..end, &entries, calls.iter().cloned());
        calls.retain(|call| overlay.keeps(call.clone()));
        let original = vec![NOP; (end - START) as usize];
        let text = overlay
            .text(&original, calls.iter().cloned(), copy_of)
            .unwrap();
        for entry in entries {
            if let Some(destination) = destination(&text, entry) {
                assert_eq!(destination, copy_of(entry));
            }
        }
        for pc in calls.into_iter().flatten() {
            assert_eq!(text[(pc - START) as usize], NOP);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_entry_reaches_its_copy_or_a_trap(shape in vec((1u64..8, 0u8..4), 1..80)) {
            check(&shape);
        }
    }
}

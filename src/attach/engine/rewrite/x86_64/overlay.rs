//! What covers a function's original text once it has a copy.
//!
//! Control still arrives there: at the entry, after each call, at landing pads. Each such *entry* gets a jump to the
//! copy, of 5 bytes, or of 2 bytes to spare room nearby where the next entry is too close. Calls are kept where
//! their bytes are not needed, and the copy jumps back to make them, so that the processor still predicts returns.
//! Every other byte becomes `int3`: an arrival that we did not foresee traps, and the supervisor redirects it.

use super::asm::{Emitted, distance};
use std::ops::Range;

pub const INT3: u8 = 0xcc;
const NEAR: u64 = 5;
const SHORT: u64 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Byte {
    Free,
    /// Part of a call, which we would like to keep.
    Call,
    Taken,
}

/// The layout for one range of a function.
pub struct Overlay {
    start: u64,
    bytes: Vec<Byte>,
    /// Each entry that has a jump, and where its 5-byte jump is.
    pub jumps: Vec<(u64, u64)>,
}

impl Overlay {
    /// `entries` are in rising order. They and `calls` lie in `range`.
    pub fn lay_out(
        range: Range<u64>,
        entries: &[u64],
        calls: impl Iterator<Item = Range<u64>>,
    ) -> Overlay {
        let bytes = vec![Byte::Free; (range.end - range.start) as usize];
        let mut overlay = Overlay {
            start: range.start,
            bytes,
            jumps: Vec::new(),
        };
        for call in calls.filter(|call| entries.binary_search(&call.start).is_err()) {
            overlay.set(call, Byte::Call);
        }
        let mut cramped = Vec::new();
        for (index, &entry) in entries.iter().enumerate() {
            let room = entries.get(index + 1).unwrap_or(&range.end) - entry;
            if room >= NEAR && overlay.all(entry..entry + NEAR, |byte| byte == Byte::Free) {
                overlay.take(entry, entry);
            } else {
                overlay.set(entry..entry + room.min(SHORT), Byte::Taken);
                cramped.extend((room >= SHORT).then_some(entry));
            }
        }
        for entry in cramped {
            let (free, untaken) = (|byte| byte == Byte::Free, |byte| byte != Byte::Taken);
            let in_place = || {
                overlay
                    .all(entry + SHORT..entry + NEAR, untaken)
                    .then_some(entry)
            };
            if let Some(spot) = overlay
                .spare(entry, free)
                .or_else(in_place)
                .or_else(|| overlay.spare(entry, untaken))
            {
                overlay.take(entry, spot);
            }
        }
        overlay
    }

    fn span(&self, range: Range<u64>) -> Range<usize> {
        range.start.wrapping_sub(self.start) as usize..range.end.wrapping_sub(self.start) as usize
    }

    fn set(&mut self, range: Range<u64>, to: Byte) {
        let span = self.span(range);
        self.bytes[span].fill(to);
    }

    fn all(&self, range: Range<u64>, test: impl Fn(Byte) -> bool) -> bool {
        self.bytes
            .get(self.span(range))
            .is_some_and(|bytes| bytes.iter().copied().all(test))
    }

    fn take(&mut self, entry: u64, spot: u64) {
        self.set(spot..spot + NEAR, Byte::Taken);
        self.jumps.push((entry, spot));
    }

    /// Room for a near jump within reach of a short one at `entry`.
    fn spare(&self, entry: u64, usable: impl Fn(Byte) -> bool + Copy) -> Option<u64> {
        let from = entry + SHORT;
        (from.saturating_sub(128).max(self.start)..from + 128)
            .find(|&spot| self.all(spot..spot + NEAR, usable))
    }

    pub fn keeps(&self, call: Range<u64>) -> bool {
        self.all(call, |byte| byte == Byte::Call)
    }

    /// The new text. `original` is the old, `kept` the calls that stay, and `copy_of` says where an entry leads.
    pub fn text(
        &self,
        original: &[u8],
        kept: impl Iterator<Item = Range<u64>>,
        copy_of: impl Fn(u64) -> u64,
    ) -> Emitted<Vec<u8>> {
        let mut text = vec![INT3; self.bytes.len()];
        for call in kept.map(|call| self.span(call)) {
            text[call.clone()].copy_from_slice(&original[call]);
        }
        for &(entry, spot) in &self.jumps {
            if spot != entry {
                let hop = spot.wrapping_sub(entry + SHORT) as u8;
                text[self.span(entry..entry + SHORT)].copy_from_slice(&[0xeb, hop]);
            }
            let jump = &mut text[self.span(spot..spot + NEAR)];
            jump[0] = 0xe9;
            jump[1..].copy_from_slice(&distance(spot + NEAR, copy_of(entry))?.to_le_bytes());
        }
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        /// Follows each entry through the new text, as the processor would.
        #[test]
        fn every_entry_reaches_its_copy_or_a_trap(shape in prop::collection::vec((1u64..8, 0u8..4), 1..80)) {
            let (start, mut end) = (0x1000, 0x1000);
            let (mut entries, mut calls) = (vec![start], Vec::new());
            for (len, kind) in shape {
                if kind == 0 || calls.last().is_some_and(|call: &Range<u64>| call.end == end) {
                    entries.push(end);
                }
                if kind == 1 && len >= 2 {
                    calls.push(end..end + len);
                }
                end += len;
            }
            entries.dedup();
            let overlay = Overlay::lay_out(start..end, &entries, calls.iter().cloned());
            calls.retain(|call| overlay.keeps(call.clone()));
            let text = overlay.text(&vec![0x90; (end - start) as usize], calls.iter().cloned(), |pc| pc << 8).unwrap();
            let at = |pc: u64| &text[(pc - start) as usize..];
            for &entry in &entries {
                let pc = if at(entry)[0] == 0xeb { (entry + 2).wrapping_add(at(entry)[1] as i8 as u64) } else { entry };
                if at(pc)[0] != INT3 || pc != entry {
                    prop_assert_eq!(at(pc)[0], 0xe9);
                    prop_assert_eq!(pc + 5 + u64::from(u32::from_le_bytes(at(pc)[1..5].try_into().unwrap())), entry << 8);
                }
            }
            prop_assert!(calls.into_iter().flatten().all(|pc| at(pc)[0] == 0x90));
        }
    }
}

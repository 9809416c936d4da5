//! The bytes of hits and edits, as docs/trace-format.md lists them.

/// A byte below this is a hit in the same frame, at the site that many steps on, less `NEAR_BACK`.
pub const NEAR_LIMIT: u8 = 0xf0;
pub const NEAR_BACK: u32 = 0x78;
/// A hit: the site in 3 bytes, and the change of frame in 2, signed.
pub const MOVE: u8 = 0xf0;
/// A hit: the site and the frame in 4 bytes each.
pub const FAR: u8 = 0xf1;
/// The nanoseconds that have passed, as a varint.
pub const STAMP: u8 = 0xf2;
/// A varint, and that many bytes of JSON.
pub const NOTE: u8 = 0xf3;
/// The place of the task's next `Fact`.
pub const FACT: u8 = 0xf4;

/// An edit's first byte has the words to pass over in its top five bits, up to this many less one.
pub const EDIT_SPAN: usize = 31;
pub const EDITS_END: u8 = 0xf8;
/// Passes over `EDIT_SPAN` words.
pub const EDITS_SKIP: u8 = 0xf9;

/// Each hit is written as its difference from this one.
#[derive(Clone, Copy, Default)]
pub struct LastHit {
    site: u32,
    frame: u32,
}

pub struct ByteWriter<'a> {
    pub bytes: &'a mut [u8],
    pub len: usize,
}

impl ByteWriter<'_> {
    #[inline(always)]
    pub fn byte(&mut self, byte: u8) {
        self.bytes[self.len] = byte;
        self.len += 1;
    }

    /// Writes a whole word and keeps `len` bytes of it, which needs no branch.
    #[inline(always)]
    pub fn low_bytes(&mut self, word: u64, len: usize) {
        self.bytes[self.len..self.len + 8].copy_from_slice(&word.to_le_bytes());
        self.len += len;
    }

    #[inline(always)]
    pub fn varint(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.byte(number as u8 | 0x80);
            number >>= 7;
        }
        self.byte(number as u8);
    }

    /// Advances `time` to `nanos`. Time never runs backwards within a task.
    #[inline(always)]
    pub fn stamp(&mut self, time: &mut u64, nanos: u64) {
        if nanos > *time {
            self.byte(STAMP);
            self.varint(nanos - *time);
            *time = nanos;
        }
    }

    #[inline(always)]
    pub fn hit(&mut self, last: &mut LastHit, site: u32, frame: u32) {
        let step = site.wrapping_sub(last.site).wrapping_add(NEAR_BACK);
        let shift = frame.wrapping_sub(last.frame);
        *last = LastHit { site, frame };
        if shift == 0 && step < u32::from(NEAR_LIMIT) {
            self.byte(step as u8);
        } else if site >> 24 == 0 && shift.wrapping_add(0x8000) <= 0xffff {
            self.low_bytes(
                u64::from(MOVE) | u64::from(site) << 8 | u64::from(shift) << 32,
                6,
            );
        } else {
            self.byte(FAR);
            self.low_bytes(u64::from(site) | u64::from(frame) << 32, 8);
        }
    }

    /// Writes a slot of any length as its difference from `old`, or afresh. Returns whether it differs.
    #[inline(always)]
    pub fn slot(&mut self, old: Option<&[u64]>, new: &[u64]) -> bool {
        self.varint((new.len() as u64) << 1 | u64::from(old.is_none()));
        let has_same_length = old.is_some_and(|old| old.len() == new.len());
        let old = old.unwrap_or_default();
        let mut next = 0;
        for (at, &word) in new.iter().enumerate() {
            let old_word = old.get(at).copied().unwrap_or(0);
            if old_word != word {
                self.edit(at - next, old_word, word);
                next = at + 1;
            }
        }
        self.byte(EDITS_END);
        next > 0 || !has_same_length
    }

    /// Writes a slot that is as long as `old`, and differs from it in the words whose bits are set.
    #[inline(always)]
    pub fn patch(&mut self, old: &mut [u64], new: &[u64], mut differing: u64) {
        self.varint((new.len() as u64) << 1);
        let mut next = 0;
        while differing != 0 {
            let at = differing.trailing_zeros() as usize;
            self.edit(at - next, old[at], new[at]);
            old[at] = new[at];
            next = at + 1;
            differing &= differing - 1;
        }
        self.byte(EDITS_END);
    }

    /// Writes the change of one word, which lies `passed` words after the last edit.
    #[inline(always)]
    pub fn edit(&mut self, mut passed: usize, old: u64, new: u64) {
        while passed >= EDIT_SPAN {
            self.byte(EDITS_SKIP);
            passed -= EDIT_SPAN;
        }
        let change = new.wrapping_sub(old) as i64;
        let zigzag = (change << 1 ^ change >> 63) as u64;
        let last_byte = (zigzag | 1).ilog2() as usize / 8;
        // All eight bytes are written, and those that are not needed will be written over.
        let bytes = &mut self.bytes[self.len..][..9];
        bytes[0] = (passed << 3 | last_byte) as u8;
        bytes[1..].copy_from_slice(&zigzag.to_le_bytes());
        self.len += 2 + last_byte;
    }
}

//! Hits as an engine hands them over: runs of 8-byte words. The rewrite engine's stubs write a
//! shorter form, which `shadow` describes.
//!
//! A record starts with a word whose low half is a tag and whose high half is a frame: the low 32
//! bits of the canonical frame address, or of the stack pointer where the site has no rule for
//! that.
//!
//! | Tag | Record | Words that follow |
//! |---|---|---|
//! | `site * 2` | a hit whose plan is empty | none |
//! | `site * 2 + 1` | a hit with a capture | the capture's length in bytes, then its chunks |
//! | `STAMP` | the time of the hits that follow | ticks of the batch's `Timebase` |
//!
//! An observer that needs steps gets a further kind of record, whose first word is `step_head`. The
//! words that follow are those of the instruction's `arch::MachineOperation`.

use serde::{Deserialize, Serialize};

pub const STAMP: u32 = u32::MAX;
/// The top byte of a step's tag. No module has so many sites that their tags would reach it.
const STEP: u8 = 0xf0;

/// The first word of a step's record: `STEP`, the number of words that follow, and the 48 bits of
/// the instruction's address.
pub fn step_head(pc: u64, words: usize) -> u64 {
    pc << 32 | u64::from(STEP) << 24 | (words as u64) << 16 | (pc >> 32) & 0xffff
}

/// One probed address of one module. Ids count up from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SiteId(pub u32);

/// One thread, for as long as it lives: unlike a tid, never used twice. Ids count up from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TaskId(pub u32);

impl SiteId {
    pub fn tag(self, has_capture: bool) -> u32 {
        self.0 * 2 + u32::from(has_capture)
    }
}

/// Turns an engine's ticks into nanoseconds since tracing began.
#[derive(Clone, Copy, Debug)]
pub struct Timebase {
    pub origin: u64,
    /// With 32 bits after the point.
    pub nanos_per_tick: u64,
}

impl Timebase {
    #[inline]
    pub fn nanos(self, ticks: u64) -> u64 {
        ((u128::from(ticks.saturating_sub(self.origin)) * u128::from(self.nanos_per_tick)) >> 32)
            as u64
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record<'a> {
    Hit {
        site: SiteId,
        frame: u32,
        capture: &'a [u64],
    },
    Stamp {
        nanos: u64,
    },
}

/// Consecutive records of one task. Hits before the first stamp have the time of the task's
/// previous stamp or note.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub words: &'a [u64],
    pub timebase: Timebase,
}

impl<'a> Batch<'a> {
    /// The address and the words of the next step. Other records are passed over.
    #[inline]
    pub fn next_step(&mut self) -> Option<(u64, &'a [u64])> {
        loop {
            let (&head, rest) = self.words.split_first()?;
            let [.., count, tag] = (head as u32).to_le_bytes();
            if tag != STEP {
                self.next()?;
                continue;
            }
            let (words, rest) = rest.split_at_checked(count.into())?;
            self.words = rest;
            return Some((head >> 32 | (head & 0xffff) << 32, words));
        }
    }
}

impl<'a> Iterator for Batch<'a> {
    type Item = Record<'a>;

    /// Ends early, with `words` not empty, at a record that overruns the batch: the target wrote
    /// over its buffer.
    #[inline]
    fn next(&mut self) -> Option<Record<'a>> {
        let (&first, rest) = self.words.split_first()?;
        let (tag, frame) = (first as u32, (first >> 32) as u32);
        if tag & 1 == 0 {
            self.words = rest;
            return Some(Record::Hit {
                site: SiteId(tag / 2),
                frame,
                capture: &[],
            });
        }
        let (&second, rest) = rest.split_first()?;
        if tag == STAMP {
            self.words = rest;
            return Some(Record::Stamp {
                nanos: self.timebase.nanos(second),
            });
        }
        let (capture, rest) = rest.split_at_checked((second / 8) as usize)?;
        self.words = rest;
        Some(Record::Hit {
            site: SiteId(tag / 2),
            frame,
            capture,
        })
    }
}

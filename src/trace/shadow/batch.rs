//! The records that stubs write. Stamps are as in `raw`, and every hit is one word, as a hit without a
//! capture is there. After it come the changes that its stub has made, slot by slot.
//!
//! A change is two words. The first has `change_tag` in its low half and the start of the cell in its high
//! half, and the second is the new value.

use super::layout::{Cell, ShadowLayout};
use super::mirror::{CellChange, Mirror};
use crate::trace::raw::{Batch, STAMP, SiteId, Timebase};

pub const CHANGE_BYTES: i32 = 16;
/// No site has a tag this high. It is odd, as the tag of every record of several words is.
const CHANGE: u32 = 0x8000_0001;
/// The bits of a change's tag that say which word of its cell it is about.
const OFFSET_BITS: u32 = 0x00ff_fff8;
/// Whole records are handed on in pieces of this many words, which stay in the processor's cache.
const EXPANDED_WORDS: usize = 8 << 10;

/// The tag of a change to the word that lies so many bytes into its cell. A stub may add further bytes to it.
pub fn change_tag(offset: i32) -> u32 {
    CHANGE.wrapping_add_signed(offset)
}

/// The start of the cell and the word in it, if the record that begins with `head` is a change.
fn changed_word(head: u64) -> Option<(usize, usize)> {
    let tag = head as u32;
    if tag & !OFFSET_BITS != CHANGE {
        return None;
    }
    Some(((head >> 32) as usize, (tag & OFFSET_BITS) as usize / 8))
}

/// If the first of `words` is a change to this cell, takes it off, and returns the word in the cell and its value.
#[inline(always)]
pub fn next_change(words: &mut &[u64], cell: Cell) -> Option<(usize, u64)> {
    let (&[head, value], rest) = words.split_first_chunk()?;
    let offset = head ^ (u64::from(cell.start) << 32 | u64::from(CHANGE));
    if offset & !u64::from(OFFSET_BITS) != 0 {
        return None;
    }
    *words = rest;
    Some((offset as usize / 8, value))
}

/// The start of the cell that the first of `words` changes, or `u32::MAX` if a hit or the end comes next.
/// For speed it does not tell a stamp from a change, so `next_change` must confirm its answer.
#[inline(always)]
pub fn next_changed_cell(words: &[u64]) -> u32 {
    match words.first() {
        Some(&head) if head & 1 == 1 => (head >> 32) as u32,
        _ => u32::MAX,
    }
}

pub enum ChangeRecord {
    Hit { site: SiteId, frame: u32 },
    Stamp { ticks: u64 },
}

/// Consecutive records of one task, with the mirror as it was before them. All of them must be read, or the
/// mirror is wrong from then on.
pub struct ChangeBatch<'a> {
    pub words: &'a [u64],
    pub timebase: Timebase,
    pub layout: &'a ShadowLayout,
    pub mirror: &'a mut Mirror,
}

impl<'a> ChangeBatch<'a> {
    pub fn new(batch: Batch<'a>, layout: &'a ShadowLayout, mirror: &'a mut Mirror) -> Self {
        mirror.grow(layout);
        ChangeBatch {
            words: batch.words,
            timebase: batch.timebase,
            layout,
            mirror,
        }
    }

    /// Reads the next stamp, or the next hit and its changes, which it applies to the mirror. It ends early, with
    /// `words` not empty, if the target has written over its buffer.
    pub fn next_record(&mut self) -> Option<ChangeRecord> {
        let (&head, mut rest) = self.words.split_first()?;
        let tag = head as u32;
        if tag & 1 == 1 {
            let (&ticks, rest) = rest.split_first().filter(|_| tag == STAMP)?;
            self.words = rest;
            return Some(ChangeRecord::Stamp { ticks });
        }
        while let Some((&[change, value], after)) = rest.split_first_chunk()
            && let Some((start, word)) = changed_word(change)
        {
            self.mirror.cells().set(start, word, value)?;
            rest = after;
        }
        self.words = rest;
        Some(ChangeRecord::Hit {
            site: SiteId(tag / 2),
            frame: (head >> 32) as u32,
        })
    }

    /// The site of the next record, if that is a hit.
    pub fn next_site(&self) -> Option<SiteId> {
        let tag = *self.words.first()? as u32;
        (tag & 1 == 0).then_some(SiteId(tag / 2))
    }

    /// Appends the capture of the hit that was read last, which was at this site.
    pub fn append_capture(&mut self, site: SiteId, words: &mut Vec<u64>) {
        for &cell in self.layout.cells(site) {
            words.extend_from_slice(self.mirror.cells().slot(cell));
        }
    }

    /// Hands all the records to `take` as `raw` describes them, with whole captures.
    pub fn expand(&mut self, mut take: impl FnMut(Batch<'_>)) {
        let timebase = self.timebase;
        let mut words = Vec::new();
        while let Some(record) = self.next_record() {
            match record {
                ChangeRecord::Stamp { ticks } => words.extend([u64::from(STAMP), ticks]),
                ChangeRecord::Hit { site, frame } => {
                    let has_capture = !self.layout.cells(site).is_empty();
                    words.push(u64::from(frame) << 32 | u64::from(site.tag(has_capture)));
                    if has_capture {
                        let length_at = words.len();
                        words.push(0);
                        self.append_capture(site, &mut words);
                        words[length_at] = 8 * (words.len() - length_at - 1) as u64;
                    }
                }
            }
            if words.len() >= EXPANDED_WORDS {
                take(Batch {
                    words: &words,
                    timebase,
                });
                words.clear();
            }
        }
        if !words.is_empty() {
            take(Batch {
                words: &words,
                timebase,
            });
        }
    }

    /// Tells of the site of each hit that is left, with the words that its slots have now. Nothing is read.
    pub fn preview(&mut self, mut tell: impl FnMut(SiteId, usize)) {
        let mut rest = self.words;
        while let Some(&head) = rest.first() {
            skip_record(&mut rest);
            if head & 1 == 1 {
                continue;
            }
            let site = SiteId(head as u32 / 2);
            let mut captured = 0;
            for &cell in self.layout.cells(site) {
                captured += self.mirror.cells().slot(cell).len();
            }
            tell(site, captured);
        }
    }
}

/// A stub that was abandoned has made its changes in the shadow, and has left their records beyond the cursor.
/// Old records may follow those, so only the places are taken from them, and the values from `shadow`.
pub fn abandoned_changes(
    beyond_cursor: &[u64],
    shadow: &[u64],
    layout: &ShadowLayout,
) -> Vec<CellChange> {
    let mut changes = Vec::new();
    let after_hit = beyond_cursor.get(1..).unwrap_or_default();
    for &[head, _] in after_hit.as_chunks().0 {
        let Some((start, word)) = changed_word(head) else {
            break;
        };
        if layout.is_put_by_stubs(start, word) {
            let value = shadow[start + word];
            changes.push(CellChange { start, word, value });
        }
    }
    changes
}

/// Takes the first hit, change or stamp off `words`. Returns the ticks if it was a stamp.
pub fn skip_record(words: &mut &[u64]) -> Option<u64> {
    let head = *words.split_off_first()?;
    if head & 1 == 0 {
        return None;
    }
    let second = *words.split_off_first()?;
    (head as u32 == STAMP).then_some(second)
}

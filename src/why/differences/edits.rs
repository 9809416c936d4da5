//! Cuts two values into the pieces in which they differ, so that some can be swapped without the rest.

use crate::base::{Bytes, Pair, Side};
use std::time::{Duration, Instant};

/// A larger value is not cut. Each experiment writes a whole copy of it.
pub const MAX_BYTES: u64 = 16 << 20;
/// After this long, the comparison of two long texts settles for longer edits.
const LONGEST_COMPARISON: Duration = Duration::from_secs(2);
/// A longer binary value is compared in blocks, so that it has no more pieces than this.
const MAX_BLOCKS: usize = 1 << 16;
/// What separates the elements of a list in a variable, the likeliest first.
const SEPARATORS: [u8; 3] = [b':', b' ', b','];
/// How many new lines may stand before a changed one, for that to be paired with its old form.
const LOOKAHEAD: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EditUnit {
    Line,
    Byte,
    /// Of a list with this separator.
    Element(u8),
}

/// What each side has at one place. Those that differ are one line, one element, or a run of bytes.
#[derive(Debug)]
pub struct Piece {
    pub texts: Pair<Option<Bytes>>,
    /// How many units come before it on each side.
    pub positions: Pair<usize>,
}

#[derive(Debug)]
pub struct Edits {
    pub unit: EditUnit,
    pub pieces: Vec<Piece>,
}

impl Edits {
    pub fn of_contents(contents: Pair<&[u8]>) -> Edits {
        if contents.any(|bytes| bytes.contains(&0)) {
            return Edits::of_bytes(contents);
        }
        let lines = contents.map(|text| text.split_inclusive(|&byte| byte == b'\n').collect());
        Edits::of_units(lines, EditUnit::Line)
    }

    /// For two texts. Each word, and each run of signs between words, is a piece.
    pub fn of_words(texts: Pair<&[u8]>) -> Edits {
        let are_alike = |a: &u8, b: &u8| a.is_ascii_alphanumeric() == b.is_ascii_alphanumeric();
        let words = texts.map(|text| text.chunk_by(are_alike).collect());
        Edits::of_units(words, EditUnit::Byte)
    }

    /// `None` unless one of the values is a list.
    pub fn of_list(values: Pair<Option<&[u8]>>) -> Option<Edits> {
        let is_used = |separator: &u8| values.iter().flatten().any(|it| it.contains(separator));
        let separator = SEPARATORS.into_iter().find(is_used)?;
        let elements = values.map(|value| match value {
            Some(value) => value.split(|&byte| byte == separator).collect(),
            None => Vec::new(),
        });
        Some(Edits::of_units(elements, EditUnit::Element(separator)))
    }

    fn of_units(units: Pair<Vec<&[u8]>>, unit: EditUnit) -> Edits {
        let mut edits = Edits {
            unit,
            pieces: Vec::new(),
        };
        let operations = similar::capture_diff_slices_deadline(
            similar::Algorithm::Myers,
            &units.good,
            &units.bad,
            Some(Instant::now() + LONGEST_COMPARISON),
        );
        for operation in operations {
            let mut ranges = Pair::new(operation.old_range(), operation.new_range());
            if operation.tag() == similar::DiffTag::Equal {
                let text = Bytes(edits.joined(&units.good[ranges.good.clone()]));
                edits.pieces.push(Piece {
                    texts: Pair::of(|_| Some(text.clone())),
                    positions: ranges.map(|range| range.start),
                });
                continue;
            }
            while ranges.any(|range| !range.is_empty()) {
                let positions = ranges.each_ref().map(|range| range.start);
                let is_paired = pairing(&units, &ranges);
                let texts = Pair::of(|side| {
                    let index = is_paired[side].then(|| ranges[side].next())??;
                    Some(units[side][index].into())
                });
                edits.pieces.push(Piece { texts, positions });
            }
        }
        edits
    }

    /// Binary formats mostly keep their fields in place, so bytes are compared by their offsets.
    fn of_bytes(contents: Pair<&[u8]>) -> Edits {
        let common = contents.good.len().min(contents.bad.len());
        let block = common.div_ceil(MAX_BLOCKS).max(1);
        let is_same = |offset: usize| {
            let range = offset..common.min(offset + block);
            contents.good[range.clone()] == contents.bad[range]
        };
        let mut ranges = Vec::new();
        let mut start = 0;
        for offset in (block..common).step_by(block).chain([common]) {
            if offset == common || is_same(offset) != is_same(start) {
                ranges.push(Pair::of(|_| start..offset));
                start = offset;
            }
        }
        ranges.push(contents.map(|bytes| common..bytes.len()));
        let piece = |range: Pair<std::ops::Range<usize>>| Piece {
            texts: Pair::of(|side| Some(contents[side][range[side].clone()].into())),
            positions: range.map(|range| range.start),
        };
        Edits {
            unit: EditUnit::Byte,
            pieces: ranges.into_iter().map(piece).collect(),
        }
    }

    /// The indexes of the pieces that differ.
    pub fn differing(&self) -> Vec<usize> {
        let mut indexes = Vec::from_iter(0..self.pieces.len());
        indexes.retain(|&index| self.pieces[index].texts.good != self.pieces[index].texts.bad);
        indexes
    }

    /// The value of `base`, with the other side's text in the pieces `chosen`, which are sorted.
    /// `None` for a list without any element.
    pub fn mixed(&self, base: Side, chosen: &[usize]) -> Option<Vec<u8>> {
        let mut texts: Vec<&[u8]> = Vec::new();
        for (index, piece) in self.pieces.iter().enumerate() {
            let side = match chosen.binary_search(&index) {
                Ok(_) => base.other(),
                Err(_) => base,
            };
            texts.extend(piece.texts[side].as_deref());
        }
        if texts.is_empty() && matches!(self.unit, EditUnit::Element(_)) {
            return None;
        }
        Some(self.joined(&texts))
    }

    fn joined(&self, texts: &[&[u8]]) -> Vec<u8> {
        match self.unit {
            EditUnit::Element(separator) => texts.join(&separator),
            EditUnit::Line | EditUnit::Byte => texts.concat(),
        }
    }
}

/// Which sides give their next unit to the next piece, within a stretch that differs. Where one side
/// has more units, it gives one alone if a later one is more like the other side's next.
fn pairing(units: &Pair<Vec<&[u8]>>, ranges: &Pair<std::ops::Range<usize>>) -> Pair<bool> {
    for side in Side::BOTH {
        let (own, other) = (&ranges[side], &ranges[side.other()]);
        if other.is_empty() || own.len() <= other.len() {
            continue;
        }
        let theirs = units[side.other()][other.start];
        let likeness = |index: usize| {
            let bytes = units[side][index].iter().zip(theirs);
            bytes.take_while(|(own, other)| own == other).count()
        };
        let spare = own.start + 1..=own.start + own.len() - other.len();
        if spare
            .take(LOOKAHEAD)
            .any(|it| likeness(it) > likeness(own.start))
        {
            return Pair::seen_from(side, true, false);
        }
    }
    Pair::new(true, true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_edit_gives_one_side_and_all_of_them_the_other() {
        let cases: [[&[u8]; 2]; 4] = [
            [b"a\nb\nc\n", b"x\na\nc\nd"],
            [b"", b"a\n"],
            [b"\0abcdef", b"\0aXcYYfgh"],
            [b"a\r\n", b"\xef\xbb\xbfa\n"],
        ];
        for [good, bad] in cases {
            let edits = Edits::of_contents(Pair::new(good, bad));
            assert_eq!(edits.mixed(Side::Good, &[]).unwrap(), good);
            assert_eq!(edits.mixed(Side::Good, &edits.differing()).unwrap(), bad);
            assert_eq!(edits.mixed(Side::Bad, &edits.differing()).unwrap(), good);
        }
    }

    #[test]
    fn a_changed_line_pairs_with_its_old_form_and_not_with_a_new_neighbour() {
        let edits = Edits::of_contents(Pair::new(b"size=1\n", b"# note\nsize=2\n"));
        let last = edits.differing()[1];
        assert_eq!(edits.mixed(Side::Good, &[last]).unwrap(), b"size=2\n");
    }

    #[test]
    fn one_element_of_a_list_is_swapped_alone() {
        let edits = Edits::of_list(Pair::new(Some(b"/a:/b"), Some(b"/x:/a:/b:/y"))).unwrap();
        let first = edits.differing()[0];
        assert_eq!(edits.mixed(Side::Good, &[first]).unwrap(), b"/x:/a:/b");
        let unset = Edits::of_list(Pair::new(None, Some(b"a b"))).unwrap();
        assert_eq!(unset.mixed(Side::Bad, &unset.differing()), None);
    }
}

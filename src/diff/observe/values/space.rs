//! Tells addresses from numbers, and so compares two captures without decoding them.
//!
//! With address randomisation most captures differ, and nearly always in addresses alone. Looking at raw words also
//! finds the addresses that no type reveals: in integers, in unions, and left over in memory that was never set.

use crate::base::base_name;
use crate::diff::align::{BAD, GOOD};
use crate::trace::note::Note;
use crate::trace::raw::TaskId;
use crate::trace::{Task, Trace};
use crate::vars::capture::Header;
use std::ops::Range;

/// Where Linux puts position-independent programs, their heaps, mappings and stacks.
const RANDOMISED: Range<u64> = 0x5500_0000_0000..0x8000_0000_0000;
/// Two numbers that merely lie in that range are addresses only if they are at least this far apart.
const FAR: u64 = 1 << 20;
/// How far the heap of a program at a fixed address may have grown, if system calls were not watched.
const HEAP_GROWTH: u64 = 64 << 20;
/// A process inherits from all its ancestors, but a daemon that forks anew for each turn has them without end. Without
/// the older ones an address is still known by its range.
const MAX_GENERATIONS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Likeness {
    Equal,
    /// Only addresses differ.
    Addresses,
    Different,
}

/// What one process had mapped, at any time.
#[derive(Default)]
struct Space<'t> {
    /// Sorted, each with its file's name.
    modules: Vec<(Range<u64>, &'t str)>,
    mappings: Vec<Range<u64>>,
    /// Heaps that lie so low that their addresses look like everyday numbers.
    low_heaps: Vec<Range<u64>>,
}

#[derive(Default)]
pub struct Spaces<'t> {
    processes: Option<[TaskId; 2]>,
    sides: [Space<'t>; 2],
    /// The distances between the two runs' regions that were seen last.
    shifts: [u64; 4],
    next_shift: usize,
}

/// The words in which two captures differ.
#[derive(Default)]
pub struct Words {
    pub addresses: Vec<[u64; 2]>,
    /// The good run's addresses of blocks that are free in both.
    pub freed: Vec<u64>,
    /// Each with its index in the good run's capture.
    pub others: Vec<(usize, [u64; 2])>,
    /// The chunks differ in number, kind or length.
    pub reshaped: bool,
}

impl<'t> Space<'t> {
    fn new(trace: &'t Trace, task: &'t Task) -> Space<'t> {
        let parent = |task: &&Task| trace.task(trace.task(task.process)?.parent?);
        let lineage: Vec<_> = std::iter::successors(Some(task), parent)
            .take(MAX_GENERATIONS)
            .collect();
        let mut space = Space::default();
        let growth = if trace.service().inputs {
            0
        } else {
            HEAP_GROWTH
        };
        let relatives = lineage
            .into_iter()
            .rev()
            .flat_map(|task| trace.process_of(task));
        for fact in relatives.flat_map(|task| &task.facts) {
            match &fact.note {
                Note::Load {
                    path, start, end, ..
                } => space.modules.push((*start..*end, base_name(path))),
                Note::Mapped(mappings) => {
                    for mapping in mappings {
                        if mapping.start >> 32 != 0 {
                            space.mappings.push(mapping.start..mapping.end);
                        } else if mapping.name == "[heap]" {
                            space
                                .low_heaps
                                .push(mapping.start..mapping.end.saturating_add(growth));
                        }
                    }
                }
                _ => {}
            }
        }
        space.modules.sort_by_key(|(range, _)| range.start);
        merge(&mut space.mappings);
        merge(&mut space.low_heaps);
        space
    }

    fn module(&self, addr: u64) -> Option<(&str, u64)> {
        let (range, name) = self.modules[..self
            .modules
            .partition_point(|(range, _)| range.start <= addr)]
            .last()?;
        range.contains(&addr).then(|| (*name, addr - range.start))
    }

    /// glibc starts a free block with the address of the next, or null, mixed with its own page number. A random key
    /// follows, which `malloc` clears.
    fn is_free_link(&self, header: Header, data: &[u64]) -> bool {
        let (addr, page) = (header.addr(), header.addr() >> 12);
        let next = data.first().map_or(1, |link| link ^ page);
        let is_near = if addr >> 32 == 0 {
            self.is_in_low_heap(next)
        } else {
            next.abs_diff(addr) < 1 << 30
        };
        page != 0 && (addr | next).is_multiple_of(16) && (next == 0 || is_near)
    }

    fn is_in_low_heap(&self, addr: u64) -> bool {
        holds(&self.low_heaps, addr)
    }
}

impl<'t> Spaces<'t> {
    /// Turns to the processes of these tasks.
    pub fn enter(&mut self, traces: [&'t Trace; 2], tasks: [&'t Task; 2]) {
        let processes = Some(tasks.map(|task| task.process));
        if self.processes != processes {
            let sides = [GOOD, BAD].map(|side| Space::new(traces[side], tasks[side]));
            *self = Spaces {
                processes,
                sides,
                ..Spaces::default()
            };
        }
    }

    #[inline]
    pub fn likeness(&mut self, good: &[u64], bad: &[u64]) -> Likeness {
        if good.len() != bad.len() {
            return Likeness::Different;
        }
        let (mut likeness, mut next_header) = (Likeness::Equal, 0);
        for (index, (&good, &bad)) in good.iter().zip(bad).enumerate() {
            if index == next_header {
                if shape(good) != shape(bad) {
                    return Likeness::Different;
                }
                next_header += 1 + Header(good).data_words();
            } else if good != bad {
                if !self.has_known_shift([good, bad]) && !self.learn([good, bad]) {
                    return Likeness::Different;
                }
                likeness = Likeness::Addresses;
            }
        }
        likeness
    }

    #[inline]
    fn has_known_shift(&self, [good, bad]: [u64; 2]) -> bool {
        RANDOMISED.contains(&good) && self.shifts.contains(&good.wrapping_sub(bad))
    }

    fn learn(&mut self, words: [u64; 2]) -> bool {
        let are_addresses = self.are_addresses(words);
        if are_addresses && words[GOOD].abs_diff(words[BAD]) >= FAR {
            self.shifts[self.next_shift % self.shifts.len()] = words[GOOD].wrapping_sub(words[BAD]);
            self.next_shift += 1;
        }
        are_addresses
    }

    /// Whether two words that differ are both addresses, and not known to be those of different things.
    pub fn are_addresses(&self, words: [u64; 2]) -> bool {
        let [good, bad] = &self.sides;
        if words.iter().any(|word| word >> 32 == 0) {
            let in_heap = |side: usize| self.sides[side].is_in_low_heap(words[side]);
            // Heaps that overlap hold everyday numbers too, so there the addresses must also lie alike in their pages.
            let lie_alike = words[GOOD] & 0xfff == words[BAD] & 0xfff && words[GOOD] & 0xfff != 0;
            let lie_apart = || !good.is_in_low_heap(words[BAD]) && !bad.is_in_low_heap(words[GOOD]);
            return in_heap(GOOD) && in_heap(BAD) && (lie_alike || lie_apart());
        }
        if words.iter().any(|word| word >> 47 != 0) {
            return false;
        }
        if let (Some(good), Some(bad)) = (good.module(words[GOOD]), bad.module(words[BAD])) {
            return good.1 == bad.1;
        }
        let is_text = |word: &u64| {
            word.to_le_bytes()[..6]
                .iter()
                .all(|byte| matches!(byte, b' '..=b'~' | b'\n' | b'\t'))
        };
        let is_likely = words.iter().all(|word| RANDOMISED.contains(word))
            && words[GOOD].abs_diff(words[BAD]) >= FAR
            && !words.iter().all(is_text)
            && !words.iter().any(|word| word % 1_000_000 == 0);
        is_likely || holds(&good.mappings, words[GOOD]) && holds(&bad.mappings, words[BAD])
    }

    /// Whether each is an address whose lower half has been overwritten alike, or whose upper half has.
    fn are_halves(&self, [good, bad]: [u64; 2]) -> bool {
        let is_top = |side: usize, word: u64| {
            let mappings = &self.sides[side].mappings;
            mappings.iter().any(|range| range.start >> 32 == word >> 32)
        };
        good as u32 == bad as u32 && is_top(GOOD, good) && is_top(BAD, bad)
            || good >> 32 == bad >> 32
                && self.are_addresses([good, bad].map(|word| word & 0xffff_ffff))
    }

    /// Whether both lie in modules, where `are_addresses` wants them at the same offset.
    pub fn are_static(&self, words: [u64; 2]) -> bool {
        [GOOD, BAD]
            .iter()
            .all(|&side| words[side] >> 32 != 0 && self.sides[side].module(words[side]).is_some())
    }

    pub fn differing(&self, good: &[u64], bad: &[u64], masks: bool) -> Words {
        let mut words = Words {
            reshaped: good.len() != bad.len(),
            ..Words::default()
        };
        for ((start, good_head, good), (_, bad_head, bad)) in chunks(good).zip(chunks(bad)) {
            words.reshaped |= shape(good_head.0) != shape(bad_head.0);
            let is_freed = self.sides[GOOD].is_free_link(good_head, good)
                && self.sides[BAD].is_free_link(bad_head, bad);
            words.freed.extend(is_freed.then_some(good_head.addr()));
            for index in 0..good.len().max(bad.len()) {
                let pair = [good, bad].map(|data| data.get(index).copied().unwrap_or(0));
                if pair[GOOD] == pair[BAD] {
                } else if masks
                    && (is_freed && index < 2 || self.are_addresses(pair) || self.are_halves(pair))
                {
                    words.addresses.push(pair);
                } else {
                    words.others.push((start + index, pair));
                }
            }
        }
        words
    }
}

/// Sorts ranges, and joins those that touch.
fn merge(ranges: &mut Vec<Range<u64>>) {
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        if touches {
            last.end = last.end.max(next.end);
        }
        touches
    });
}

/// A pointer may point just past the end.
fn holds(merged: &[Range<u64>], addr: u64) -> bool {
    merged[..merged.partition_point(|range| range.start <= addr)]
        .last()
        .is_some_and(|range| addr <= range.end)
}

/// A header without its address.
#[inline]
fn shape(header: u64) -> u64 {
    header - Header(header).addr()
}

/// Each chunk's header and data, after the index of its data.
fn chunks(words: &[u64]) -> impl Iterator<Item = (usize, Header, &[u64])> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let (header, start) = (Header(*words.get(at)?), at + 1);
        at = words.len().min(start + header.data_words());
        Some((start, header, &words[start..at]))
    })
}

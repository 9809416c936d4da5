//! Tells addresses from numbers, and so compares two captures without decoding them.
//!
//! With address randomisation most captures differ, and nearly always in addresses alone. Looking
//! at raw words also finds the addresses that no type reveals: in integers, in unions, and left
//! over in memory that was never set.

use crate::arch::{ADDRESS_BYTES, PAGE_BYTES, RANDOMISED_ADDRESSES, is_user_address};
use crate::base::{Pair, Side, base_name};
use crate::trace::note::Note;
use crate::trace::raw::TaskId;
use crate::trace::{RecordedTask, Trace};
use crate::vars::capture::{self, Chunk, Header};
use std::ops::Range;

/// Two numbers that merely lie among the randomised addresses are taken as addresses only if they
/// are at least this far apart. Randomisation moves things much further, and counters much less.
const MIN_RANDOM_DISTANCE: u64 = 1 << 20;
/// How far the heap of a program at a fixed address may have grown, if system calls were not
/// watched.
const HEAP_GROWTH: u64 = 64 << 20;
/// A process inherits from all its ancestors, but a daemon that forks anew for each request has
/// them without end. Without the older ones an address is still known by its range.
const MAX_GENERATIONS: usize = 64;
/// glibc mixes the link in a free block with the block's own address, shifted right by this much.
const SAFE_LINKING_SHIFT: u32 = 12;
const MALLOC_ALIGNMENT: u64 = 16;
/// A free block links to another of the same heap, which lies no further away than this.
const MAX_LINK_DISTANCE: u64 = 1 << 30;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CaptureLikeness {
    Equal,
    /// Only addresses differ.
    Addresses,
    Different,
}

/// What one process had mapped, at any time. Each list is sorted.
#[derive(Default)]
struct MappedRanges<'t> {
    /// Each with its file's name.
    modules: Vec<(Range<u64>, &'t str)>,
    mappings: Vec<Range<u64>>,
    /// Heaps that lie so low that their addresses look like everyday numbers.
    low_heaps: Vec<Range<u64>>,
}

/// The address spaces of the two processes that are being compared.
#[derive(Default)]
pub struct AddressSpaces<'t> {
    processes: Option<Pair<TaskId>>,
    sides: Pair<MappedRanges<'t>>,
    /// The latest distances between an address of the good run and its counterpart. There is one
    /// for each region, such as the program, the heap, the libraries and the stack.
    shifts: [u64; 4],
    next_shift: usize,
}

/// The words in which two captures differ.
#[derive(Default)]
pub struct DifferingWords {
    pub addresses: Vec<Pair<u64>>,
    /// The good run's addresses of blocks that are free in both.
    pub freed: Vec<u64>,
    /// Each with its index in the good run's capture.
    pub others: Vec<(usize, Pair<u64>)>,
    /// The chunks differ in number, kind or length.
    pub reshaped: bool,
}

impl<'t> MappedRanges<'t> {
    fn new(trace: &'t Trace, task: &'t RecordedTask) -> MappedRanges<'t> {
        let creator = |task: &&RecordedTask| trace.task(trace.task(task.process)?.parent?);
        let lineage: Vec<_> = std::iter::successors(Some(task), creator)
            .take(MAX_GENERATIONS)
            .collect();
        let heap_growth = if trace.service().inputs {
            0
        } else {
            HEAP_GROWTH
        };
        let mut ranges = MappedRanges::default();
        for ancestor in lineage.into_iter().rev() {
            for fact in trace.process_of(ancestor).flat_map(|task| &task.facts) {
                ranges.add(&fact.note, heap_growth);
            }
        }
        ranges.modules.sort_by_key(|(range, _)| range.start);
        merge(&mut ranges.mappings);
        merge(&mut ranges.low_heaps);
        ranges
    }

    fn add(&mut self, note: &'t Note, heap_growth: u64) {
        match note {
            Note::Load {
                path, start, end, ..
            } => self.modules.push((*start..*end, base_name(path))),
            Note::Mapped(mappings) => {
                for mapping in mappings {
                    if !is_low(mapping.start) {
                        self.mappings.push(mapping.start..mapping.end);
                    } else if mapping.name == "[heap]" {
                        let end = mapping.end.saturating_add(heap_growth);
                        self.low_heaps.push(mapping.start..end);
                    }
                }
            }
            _ => {}
        }
    }

    /// The offset of an address within its module, if it lies in one.
    fn offset_in_module(&self, addr: u64) -> Option<u64> {
        let above = self
            .modules
            .partition_point(|(range, _)| range.start <= addr);
        let (range, _) = self.modules[..above].last()?;
        if addr < range.end {
            Some(addr - range.start)
        } else {
            None
        }
    }

    /// glibc starts a free block with the address of the next, or null, mixed with its own address.
    /// A random key follows, which `malloc` clears.
    fn is_free_block(&self, chunk: &Chunk) -> bool {
        let Some(link) = chunk.data.first() else {
            return false;
        };
        let addr = chunk.header.addr();
        let mask = addr >> SAFE_LINKING_SHIFT;
        let next = link ^ mask;
        let is_near = if is_low(addr) {
            self.is_in_low_heap(next)
        } else {
            next.abs_diff(addr) < MAX_LINK_DISTANCE
        };
        mask != 0 && (addr | next).is_multiple_of(MALLOC_ALIGNMENT) && (next == 0 || is_near)
    }

    fn is_in_low_heap(&self, addr: u64) -> bool {
        holds(&self.low_heaps, addr)
    }
}

impl<'t> AddressSpaces<'t> {
    /// Turns to the processes of these tasks.
    pub fn enter(&mut self, traces: Pair<&'t Trace>, tasks: Pair<&'t RecordedTask>) {
        let processes = Some(tasks.map(|task| task.process));
        if self.processes != processes {
            *self = AddressSpaces {
                processes,
                sides: Pair::of(|side| MappedRanges::new(traces[side], tasks[side])),
                ..AddressSpaces::default()
            };
        }
    }

    /// This runs for most variables of most events, so it stops at the first real difference.
    #[inline]
    pub fn likeness(&mut self, good: &[u64], bad: &[u64]) -> CaptureLikeness {
        if good.len() != bad.len() {
            return CaptureLikeness::Different;
        }
        if is_script_value(good) && good != bad {
            return CaptureLikeness::Different;
        }
        let mut likeness = CaptureLikeness::Equal;
        // One loop over the words of both is faster here than two walks from chunk to chunk.
        let mut next_header = 0;
        for (index, (&good, &bad)) in good.iter().zip(bad).enumerate() {
            if index == next_header {
                if !have_same_shape(Header(good), Header(bad)) {
                    return CaptureLikeness::Different;
                }
                next_header += 1 + Header(good).data_words();
            } else if good != bad {
                let words = Pair::new(good, bad);
                if !self.has_known_shift(words) && !self.learn_shift(words) {
                    return CaptureLikeness::Different;
                }
                likeness = CaptureLikeness::Addresses;
            }
        }
        likeness
    }

    #[inline]
    fn has_known_shift(&self, Pair { good, bad }: Pair<u64>) -> bool {
        RANDOMISED_ADDRESSES.contains(&good) && self.shifts.contains(&good.wrapping_sub(bad))
    }

    /// Returns `are_addresses`, and remembers their distance for `has_known_shift`.
    fn learn_shift(&mut self, words: Pair<u64>) -> bool {
        let are_addresses = self.are_addresses(words);
        if are_addresses && words.good.abs_diff(words.bad) >= MIN_RANDOM_DISTANCE {
            self.shifts[self.next_shift % self.shifts.len()] = words.good.wrapping_sub(words.bad);
            self.next_shift += 1;
        }
        are_addresses
    }

    /// Whether two words that differ are both addresses, and not known to be of different things.
    pub fn are_addresses(&self, words: Pair<u64>) -> bool {
        if words.any(|&word| is_low(word)) {
            return self.are_in_low_heaps(words);
        }
        if !words.all(|&word| is_user_address(word)) {
            return false;
        }
        if let Some(offsets) = self.offsets_in_modules(words) {
            return offsets.good == offsets.bad;
        }
        let is_text = |word: &u64| {
            let bytes = &word.to_le_bytes()[..ADDRESS_BYTES];
            bytes
                .iter()
                .all(|byte| matches!(byte, b' '..=b'~' | b'\n' | b'\t'))
        };
        let is_round = |word: &u64| word.is_multiple_of(1_000_000);
        let look_randomised = words.all(|word| RANDOMISED_ADDRESSES.contains(word))
            && words.good.abs_diff(words.bad) >= MIN_RANDOM_DISTANCE
            && !words.all(is_text)
            && !words.any(is_round);
        let is_mapped = |side: Side| holds(&self.sides[side].mappings, words[side]);
        look_randomised || Side::BOTH.into_iter().all(is_mapped)
    }

    fn are_in_low_heaps(&self, words: Pair<u64>) -> bool {
        let Pair { good, bad } = &self.sides;
        if !good.is_in_low_heap(words.good) || !bad.is_in_low_heap(words.bad) {
            return false;
        }
        // Heaps that overlap hold everyday numbers too, so there the two addresses must also have
        // the same place in their pages.
        let in_page = words.map(|word| word % PAGE_BYTES);
        let lie_alike = in_page.good == in_page.bad && in_page.good != 0;
        lie_alike || (!good.is_in_low_heap(words.bad) && !bad.is_in_low_heap(words.good))
    }

    fn offsets_in_modules(&self, words: Pair<u64>) -> Option<Pair<u64>> {
        Pair::of(|side| self.sides[side].offset_in_module(words[side])).transpose()
    }

    /// Whether each is an address whose lower half has been overwritten alike, or whose upper half
    /// has.
    fn are_halves_of_addresses(&self, words: Pair<u64>) -> bool {
        let upper = words.map(|word| word >> 32);
        let lower = words.map(|word| word & 0xffff_ffff);
        let is_upper_half = |side: Side| {
            let mut mappings = self.sides[side].mappings.iter();
            mappings.any(|range| range.start >> 32 == upper[side])
        };
        (lower.good == lower.bad && Side::BOTH.into_iter().all(is_upper_half))
            || (upper.good == upper.bad && self.are_addresses(lower))
    }

    /// Whether both lie in modules, where `are_addresses` wants them at the same offset.
    pub fn are_static(&self, words: Pair<u64>) -> bool {
        !words.any(|&word| is_low(word)) && self.offsets_in_modules(words).is_some()
    }

    /// Sorts the words in which two slots differ. Unless it `masks`, none counts as an address.
    pub fn differing_words(&self, slots: Pair<&[u64]>, masks: bool) -> DifferingWords {
        let masks = masks && !is_script_value(slots.good);
        let mut found = DifferingWords {
            reshaped: slots.good.len() != slots.bad.len(),
            ..DifferingWords::default()
        };
        for (good, bad) in capture::chunks(slots.good).zip(capture::chunks(slots.bad)) {
            found.reshaped |= !have_same_shape(good.header, bad.header);
            let is_freed =
                self.sides.good.is_free_block(&good) && self.sides.bad.is_free_block(&bad);
            if is_freed {
                found.freed.push(good.header.addr());
            }
            for index in 0..good.data.len().max(bad.data.len()) {
                let words = Pair::new(good.data, bad.data)
                    .map(|data| data.get(index).copied().unwrap_or(0));
                if words.good == words.bad {
                    continue;
                }
                let is_link_or_key = is_freed && index < 2;
                if masks
                    && (is_link_or_key
                        || self.are_addresses(words)
                        || self.are_halves_of_addresses(words))
                {
                    found.addresses.push(words);
                } else {
                    found.others.push((good.index + 1 + index, words));
                }
            }
        }
        found
    }
}

/// No word of such a slot is an address, whatever it looks like.
#[inline]
fn is_script_value(slot: &[u64]) -> bool {
    slot.first()
        .is_some_and(|&word| Header(word).is_script_value())
}

/// Whether it fits in 32 bits, as everyday numbers do.
fn is_low(word: u64) -> bool {
    word >> 32 == 0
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

/// Whether two headers are equal but for their addresses.
#[inline]
fn have_same_shape(a: Header, b: Header) -> bool {
    a.0 - a.addr() == b.0 - b.addr()
}

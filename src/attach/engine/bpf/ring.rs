//! The reader's side of a BPF ring buffer.
//!
//! Positions count bytes from the ring's creation and never wrap, so they also serve to say "once
//! this has been read".

use super::sys::{BpfMap, MapKind, MappedWords};
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const PAGE: usize = crate::arch::PAGE_BYTES as usize;
/// In a record's first word, above its length: it is still being written.
const BUSY: u64 = 1 << 31;
const LENGTH_MASK: u64 = (1 << 30) - 1;

/// Flags for writing to a ring. Waking the reader costs several times what the rest of a hit does.
pub const NO_WAKE_UP: i32 = 1;
pub const WAKE_UP: i32 = 2;

pub struct Ring {
    pub map: BpfMap,
    consumer: MappedWords,
    /// A page with the producers' position, and then the data twice, so that no record wraps.
    producer: MappedWords,
    bytes: usize,
}

impl Ring {
    /// `bytes` is a power of two, and at least a page.
    pub fn new(bytes: usize) -> io::Result<Ring> {
        let map = BpfMap::new(MapKind::Ring, 0, 0, bytes)?;
        Ok(Ring {
            consumer: MappedWords::writable(&map, PAGE)?,
            producer: MappedWords::read_only(&map, PAGE, PAGE + 2 * bytes)?,
            map,
            bytes,
        })
    }

    /// The position after the newest record.
    pub fn produced(&self) -> u64 {
        self.producer[0].load(Acquire)
    }

    /// The position of the oldest record that has not been given back.
    pub fn consumed(&self) -> u64 {
        self.consumer[0].load(Acquire)
    }

    /// Copies the oldest record, if it is complete. Returns the position to pass to `consume`.
    pub fn peek(&self, into: &mut Vec<u64>) -> Option<u64> {
        let position = self.consumed();
        if position >= self.produced() {
            return None;
        }
        self.peek_at(position, into)
    }

    /// The same for the record at `position`, which lies between `consumed` and `produced`.
    #[inline]
    pub fn peek_at(&self, position: u64, into: &mut Vec<u64>) -> Option<u64> {
        let words = &self.producer[(PAGE + position as usize % self.bytes) / 8..];
        let header = words[0].load(Acquire);
        if header & BUSY != 0 {
            return None;
        }
        let count = (header & LENGTH_MASK).div_ceil(8);
        into.clear();
        into.extend(
            words[1..=count as usize]
                .iter()
                .map(|word| word.load(Relaxed)),
        );
        Some(position + 8 + 8 * count)
    }

    /// Gives the records before `position` back to the kernel.
    pub fn consume(&self, position: u64) {
        self.consumer[0].store(position, Release);
    }
}

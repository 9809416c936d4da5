//! The scratch area, in which the interpreter in the kernel keeps its state and builds a record.

use super::record::header;
use crate::arch::PAGE_BYTES;
use crate::vars::capture::MAX_CHUNK_BYTES;
use crate::vars::plan::MAX_CAPTURE_BYTES;

/// The indices of the cells, which are the interpreter's variables. The general registers and the
/// pc come first, under their DWARF numbers.
pub mod cell {
    use crate::arch::Reg;
    use crate::vars::plan;

    /// A power of two, so that a mask proves to the verifier that an index is within bounds.
    pub const COUNT: u8 = (HASH + 1).next_power_of_two();
    pub const FIRST_TEMP: u8 = Reg::PC.0 as u8 + 1;
    /// The iterations that are left of each open loop.
    pub const FIRST_COUNTER: u8 = FIRST_TEMP + plan::TEMPS;
    /// Never written, so that a constant is this cell plus that constant.
    pub const ZERO: u8 = FIRST_COUNTER + plan::MAX_NESTING as u8;
    pub const BIAS: u8 = ZERO + 1;
    /// The offset of the next instruction.
    pub const NEXT: u8 = ZERO + 2;
    /// The offset at which `Finish` goes on.
    pub const RETURN: u8 = ZERO + 3;
    /// The number of bytes emitted so far.
    pub const CURSOR: u8 = ZERO + 4;
    /// Where among those bytes the length of the current capture belongs.
    pub const CAPTURE_START: u8 = ZERO + 5;
    /// The number of hits in the record.
    pub const HITS: u8 = ZERO + 6;
    /// The `RecordKind` of the record. It starts as that of plain hits, which is 0.
    pub const RECORD_KIND: u8 = ZERO + 7;
    /// Not zero once the trap's code has run to its end.
    pub const HALTED: u8 = ZERO + 8;
    /// A string's length, as far as it has been measured.
    pub const LENGTH: u8 = ZERO + 9;
    /// The number of bytes that have gone into `HASH`.
    pub const HASHED: u8 = ZERO + 10;
    pub const HASH: u8 = ZERO + 11;
}

/// What a hit takes besides its capture: a word for its tag and frame, and one for the length.
pub const HIT_OVERHEAD_BYTES: usize = 16;
/// The most that the hits of one trap may take.
pub const MAX_HITS_BYTES: i32 = (MAX_CAPTURE_BYTES + HIT_OVERHEAD_BYTES) as i32;

// The offsets of the area's parts.

/// Not zero while a thread uses the area.
pub const LOCK: i32 = 0;
pub const CELLS: i32 = 8;
/// A page for memory that is read and not emitted.
pub const WORK: i32 = CELLS + 8 * cell::COUNT as i32;
pub const RECORD: i32 = WORK + PAGE_BYTES as i32;
pub const HITS: i32 = RECORD + header::END;
/// The verifier does not know that the last chunk ends within `MAX_HITS_BYTES`, so there is room
/// for one more, with its header and padding.
pub const END: i32 = HITS + MAX_HITS_BYTES + MAX_CHUNK_BYTES as i32 + 32;

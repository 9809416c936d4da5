//! The layout of a thread's area, on which stubs and the supervisor must agree.
//!
//! An area is two pages of control words, the log of system calls, the shadow, the buffer of records, and then a
//! guard page, at which a stub faults when the buffer is full. The constants of type `i32` are the offsets of words.

use crate::arch::{PAGE_BYTES, Reg};
use crate::trace::shadow::SHADOW_BYTES;
use crate::vars::plan::{MAX_CAPTURE_BYTES, MAX_NESTING, TEMPS};

pub const WORD_BYTES: i32 = 8;

/// The offset of the word with this index in the array at `array`.
pub const fn element(array: i32, index: usize) -> i32 {
    array + index as i32 * WORD_BYTES
}

/// The address of the next record. It has a cache line to itself, as we read it while the thread
/// runs.
pub const CURSOR: i32 = 0;
/// The stamp that this thread last took.
pub const LAST_STAMP: i32 = 64;
/// How many stamps it has taken.
pub const STAMP_COUNT: i32 = 72;
/// Where a subroutine of the stubs returns to. The stack cannot be used for that.
pub const RETURN_ADDRESS: i32 = 80;
/// Where an indirect jump of the program goes.
pub const JUMP_TARGET: i32 = 88;
/// The program's condition flags, in whatever form the code generator saves them.
pub const SAVED_FLAGS: i32 = 96;
/// The lowest bit of each byte, a constant for finding a NUL in a word.
pub const LOW_BITS: i32 = 104;
/// The highest bit of each byte, likewise.
pub const HIGH_BITS: i32 = 112;
/// The constant of the digest's hash.
pub const MULTIPLIER: i32 = 120;
/// The program's general registers, by their DWARF numbers.
pub const SAVED_REGISTERS: i32 = 128;
/// Two more registers, which a subroutine saves for its caller.
pub const SUBROUTINE_SAVED: i32 = element(SAVED_REGISTERS, Reg::GENERAL_COUNT);
/// No read that starts below this, less one page, can reach guarded memory. It is 0 while the
/// supervisor has yet to fill in `GUARDED_RANGES` and `SAFE_PAGES`.
pub const ORDINARY_LIMIT: i32 = element(SUBROUTINE_SAVED, 2);
/// The addresses that a plan is about to read, if they may be guarded.
pub const READ_START: i32 = element(ORDINARY_LIMIT, 1);
pub const READ_END: i32 = element(READ_START, 1);
/// For each open loop of a plan, the iterations that are left.
pub const ITERATIONS_LEFT: i32 = element(READ_END, 1);
/// The temporaries of a plan.
pub const TEMPORARIES: i32 = element(ITERATIONS_LEFT, MAX_NESTING);
/// Two words that a plan's code uses for a moment.
pub const SCRATCH: i32 = element(TEMPORARIES, TEMPS as usize);
/// The numbers of pages that a plan failed to read, so that a wild pointer faults only once.
pub const BAD_PAGES: i32 = element(SCRATCH, 2);
/// The start and end of each range of guarded memory, in rising order, and then `u64::MAX`.
pub const GUARDED_RANGES: i32 = element(BAD_PAGES, PAGE_TABLE_ENTRIES);
/// The numbers of pages in those ranges that can be read without any effect.
pub const SAFE_PAGES: i32 = element(GUARDED_RANGES, 2 * MAX_GUARDED_RANGES + 1);
/// The byte by which the kernel decides whether a system call runs, or raises SIGSYS.
pub const SELECTOR: i32 = element(SAFE_PAGES, PAGE_TABLE_ENTRIES);
/// What a stub puts back there after its call.
pub const SELECTOR_AFTER_CALL: i32 = element(SELECTOR, 1);
/// The offset in the area of the log's next entry.
pub const LOG_CURSOR: i32 = element(SELECTOR_AFTER_CALL, 1);
/// It equals `LOG_CURSOR` while a call that has been permitted lacks its entry.
pub const PENDING_ENTRY: i32 = element(LOG_CURSOR, 1);
/// The original address at which the program goes on after that call.
pub const PENDING_RETURN: i32 = element(PENDING_ENTRY, 1);
/// How many bytes of `PERMITS` are in use.
pub const PERMITS_LENGTH: i32 = element(PENDING_RETURN, 1);
/// The calls that may run without a stop. Each has the `PERMIT_` words.
pub const PERMITS: i32 = element(PERMITS_LENGTH, 1);
const CONTROL_END: i32 = PERMITS + MAX_PERMITS as i32 * PERMIT_BYTES;

/// The call's number, its descriptor, and the most that its third argument may be.
pub const PERMIT_NUMBER: i32 = 0;
pub const PERMIT_DESCRIPTOR: i32 = 8;
pub const PERMIT_MAX_BYTES: i32 = 16;
/// All ones if the bytes that the call has moved go into its entry, and otherwise 0.
pub const PERMIT_DATA_MASK: i32 = 24;
pub const PERMIT_BYTES: i32 = 32;
/// Stubs search them one by one. A loop seldom works on more than a few descriptors.
pub const MAX_PERMITS: usize = 8;

/// The words of an entry of the log: the offset of its permit from `PERMITS`, the call's result,
/// `CURSOR` and `LAST_STAMP` at its end, and then its data, padded to words.
pub const ENTRY_PERMIT: i32 = 0;
pub const ENTRY_RESULT: i32 = 8;
pub const ENTRY_CURSOR: i32 = 16;
pub const ENTRY_STAMP: i32 = 24;
pub const ENTRY_DATA: i32 = 32;

/// Stubs search the ranges one by one. If there are more, the closest are joined.
pub const MAX_GUARDED_RANGES: usize = 32;

/// A table of page numbers is indexed by their low byte, which one instruction extracts.
pub const PAGE_TABLE_ENTRIES: usize = 256;

pub const LOG_START: usize = 2 * PAGE_BYTES as usize;
/// Holds some thousand small calls, beside which the stops at its end cost little.
const LOG_BYTES: usize = 256 << 10;
pub const LOG_END: usize = LOG_START + LOG_BYTES;
/// See `trace::shadow`. Only the pages that are used take memory.
pub const SHADOW_START: usize = LOG_END;
pub const BUFFER_START: usize = SHADOW_START + SHADOW_BYTES.next_multiple_of(PAGE_BYTES as usize);
/// Large enough that the stop at its end costs a few percent, and small enough to stay in the
/// last-level cache.
const BUFFER_BYTES: usize = 2 << 20;
/// Also the offset of the guard page.
pub const BUFFER_END: usize = BUFFER_START + BUFFER_BYTES;
pub const AREA_BYTES: usize = BUFFER_END + PAGE_BYTES as usize;

/// How far below each area lies its *sentinel*, a page to which every stub first stores a byte.
///
/// A program can load the area register without a system call. That store then faults, before the
/// stub has written to what it takes for its area, unless the program has writable memory just this
/// far below the address that it loaded. So the distance is more than most programs map in all, and
/// 3 GiB off the multiples of 4 GiB at which WebAssembly runtimes place their memories. It is still
/// small enough to stay among the addresses that the sanitizers leave to a program.
pub const SENTINEL_DISTANCE: u64 = 67 << 30;

const _: () = assert!(CONTROL_END as usize <= LOG_START);
// A stub that is run again after the buffer was emptied must succeed. A change is twice as long as its word,
// and a word may be changed twice.
const _: () = assert!(BUFFER_BYTES > 8 * MAX_CAPTURE_BYTES);

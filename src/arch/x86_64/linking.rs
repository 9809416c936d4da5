//! How programs for x86-64 are linked and loaded.

use super::decode::Sweep;
use crate::arch::flow::instruction::Image;
use crate::base::LinkAddr;
use std::ops::Range;

/// No address in a program has more bits than this, even with five levels of page tables.
pub const LINK_ADDRESS_BITS: u32 = 56;

/// How far the CFA lies above the stack pointer while a function has no frame. The call has pushed
/// the return address.
pub const FRAMELESS_CFA_OFFSET: i64 = 8;

/// Where the dynamic loaders of the common distributions look last.
pub const DEFAULT_LIBRARY_FOLDERS: [&str; 6] = [
    "/lib/x86_64-linux-gnu",
    "/usr/lib/x86_64-linux-gnu",
    "/lib64",
    "/usr/lib64",
    "/lib",
    "/usr/lib",
];

/// What `$PLATFORM` can stand for in a search path. The kernel gives the first, and some versions
/// of glibc replace it on Intel's processors.
pub const LOADER_PLATFORMS: [&str; 3] = ["x86_64", "haswell", "xeon_phi"];

/// The sections that hold PLT stubs.
pub const PLT_SECTIONS: [&str; 3] = [".plt", ".plt.sec", ".plt.got"];

/// Only bfd's `.plt.got` has stubs of this size, and its section header says so.
const SHORT_STUB_BYTES: u64 = 8;
const STUB_BYTES: u64 = 16;

/// A PLT stub, and the word of the global offset table through which it jumps.
pub struct PltEntry {
    pub code: Range<LinkAddr>,
    pub slot: LinkAddr,
}

/// The stubs in one of `PLT_SECTIONS`, whose header gives `entry_size`.
///
/// Linkers lay stubs out in many ways, but each has a `jmp *slot(%rip)`. So a stub is known by that
/// jump, and starts at the stub-sized boundary before it.
pub fn plt_entries(image: &dyn Image, section: &Range<LinkAddr>, entry_size: u64) -> Vec<PltEntry> {
    let size = if entry_size == SHORT_STUB_BYTES {
        SHORT_STUB_BYTES
    } else {
        STUB_BYTES
    };
    let mut entries = Vec::new();
    for instruction in Sweep::new(image, section) {
        let is_indirect = instruction.is_jmp_near_indirect() || instruction.is_call_near_indirect();
        if is_indirect && instruction.is_ip_rel_memory_operand() {
            let start = instruction.ip() - (instruction.ip() - section.start.0) % size;
            entries.push(PltEntry {
                code: LinkAddr(start)..LinkAddr(start + size),
                slot: LinkAddr(instruction.ip_rel_memory_address()),
            });
        }
    }
    entries
}

//! Finds the traps that have vanished from a process.
//!
//! A uprobe's trap is in a private copy of a page of code. A process loses that copy when it drops
//! the page with `madvise`, or maps other memory with the same code over it. The kernel tells
//! nobody and plants no new trap, and no tracepoint sees these calls without a cost to the whole
//! machine. So the reader looks: several times a second, before an exec or an exit, and before it
//! lets go.
//!
//! Traps vanish a whole page at a time, so one trap stands for its page.

use crate::arch::{PAGE_BYTES, TRAP};
use crate::attach::engine::uprobe::probe_set::{LinkStage, ProbeSet};
use crate::attach::target::memory::Memory;
use crate::base::{LinkAddr, LoadBias};
use std::collections::BTreeSet;

/// The aligned block of this size around a trap is compared with the file. That is enough to tell
/// the module's code from whatever may have taken its place since it was unloaded.
const BLOCK_BYTES: u64 = 32;

/// The numbers of the module's pages that should have traps, and have the file's own bytes.
pub fn pages_without_traps(memory: &Memory, set: &ProbeSet, bias: LoadBias) -> BTreeSet<u64> {
    let module = set.module();
    let mut pages = BTreeSet::new();
    let mut last_page = None;
    for trap in set.traps_of(LinkStage::AtLoad) {
        let page = trap.addr.0 / PAGE_BYTES;
        if last_page.replace(page) == Some(page) {
            continue;
        }
        let start = trap.addr.0 - trap.addr.0 % BLOCK_BYTES;
        let mut compared = LinkAddr(start)..LinkAddr(start + BLOCK_BYTES);
        if module.bytes(compared.clone()).is_none() {
            // The block reaches beyond the segment.
            compared = trap.addr..LinkAddr(trap.addr.0 + TRAP.len() as u64);
        }
        let Some(in_file) = module.bytes(compared.clone()) else {
            continue;
        };
        let mut block = [0; BLOCK_BYTES as usize];
        let in_memory = &mut block[..in_file.len()];
        let addr = compared.start.loaded_at(bias).0;
        if memory.read(addr, in_memory).is_ok() && in_memory == in_file {
            pages.insert(page);
        }
    }
    pages
}

//! Memory for our code, within reach of a module's 32-bit displacements.
//!
//! It is never writable in the target, so it passes policies against writable code; we write through `/proc`.

use crate::attach::engine::rewrite::SLOT_BYTES;
use crate::attach::target::inject::Injector;
use crate::base::procfs;
use crate::base::procfs::Map;
use std::{io, ops::Range};

const PAGE: u64 = 4096;
/// How far from any byte of the module an arena may lie.
const REACH: u64 = 0x7000_0000;
/// Null pointers with large offsets should go on faulting.
const LOWEST: u64 = 1 << 28;
const HIGHEST: u64 = 0x7fff_ffff_f000;
/// The first mapping for copies; each later one is twice as large as the one before.
const FIRST_COPIES_BYTES: u64 = 256 << 10;

#[derive(Clone, Default)]
pub struct Arena {
    mappings: Vec<Range<u64>>,
    /// Mapped before the first trap is planted, with a slot for each: a thread at a trap has no other way on.
    free_slots: Range<u64>,
    pub free_for_copies: Range<u64>,
}

impl Arena {
    pub fn with_slots(
        injector: &mut Injector,
        module: &Range<u64>,
        sites: usize,
    ) -> io::Result<Arena> {
        let free_slots = map_near(injector, module, sites as u64 * SLOT_BYTES)?;
        Ok(Arena {
            mappings: vec![free_slots.clone()],
            free_slots,
            free_for_copies: 0..0,
        })
    }

    pub fn take_slot(&mut self) -> Option<u64> {
        self.free_slots
            .nth(SLOT_BYTES as usize - 1)
            .map(|last| last + 1 - SLOT_BYTES)
    }

    /// Makes `free_for_copies` at least this large.
    pub fn grow(
        &mut self,
        injector: &mut Injector,
        module: &Range<u64>,
        bytes: u64,
    ) -> io::Result<()> {
        let usual = FIRST_COPIES_BYTES << self.mappings.len().saturating_sub(1).min(8);
        self.free_for_copies = map_near(injector, module, bytes.max(usual))?;
        self.mappings.push(self.free_for_copies.clone());
        Ok(())
    }

    pub fn contains(&self, addr: u64) -> bool {
        self.mappings.iter().any(|mapping| mapping.contains(&addr))
    }

    pub fn is_empty(&self) -> bool {
        self.mappings.is_empty()
    }

    pub fn unmap(&self, injector: &mut Injector) -> io::Result<()> {
        let mut unmap = |range: &Range<u64>| {
            injector.call(libc::SYS_munmap, &[range.start, range.end - range.start])
        };
        self.mappings
            .iter()
            .try_for_each(|range| unmap(range).map(drop))
    }
}

fn map_near(injector: &mut Injector, module: &Range<u64>, bytes: u64) -> io::Result<Range<u64>> {
    let bytes = bytes.next_multiple_of(PAGE);
    let protection = (libc::PROT_READ | libc::PROT_EXEC) as u64;
    let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE) as u64;
    // Another thread may take the room between our look and our call.
    for _ in 0..8 {
        let Some(addr) = find_room(&procfs::maps(injector.tid)?, module, bytes) else {
            break;
        };
        match injector.call(libc::SYS_mmap, &[addr, bytes, protection, flags, u64::MAX]) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            mapped => return mapped.map(|addr| addr..addr + bytes),
        }
    }
    Err(io::Error::other("no addresses are free near the module"))
}

/// As far below the module as possible, out of the way of the program's own mappings. Under a program linked to
/// low addresses there is no room, so then as far above, out of the way of its heap.
fn find_room(maps: &[Map], module: &Range<u64>, bytes: u64) -> Option<u64> {
    let lowest = module
        .end
        .saturating_sub(REACH)
        .max(LOWEST)
        .next_multiple_of(PAGE);
    let highest = (module.start + REACH).min(HIGHEST) / PAGE * PAGE;
    let starts = std::iter::once(0).chain(maps.iter().map(|map| map.range.end));
    let ends = maps.iter().map(|map| map.range.start).chain([u64::MAX]);
    let mut gaps = (starts
        .zip(ends)
        .map(|(start, end)| start.max(lowest)..end.min(highest)))
    .filter(|gap| gap.end.saturating_sub(gap.start) >= bytes);
    if lowest < module.start {
        gaps.next().map(|gap| gap.start)
    } else {
        gaps.last().map(|gap| gap.end - bytes)
    }
}

#[test]
fn there_is_room_beside_modules_at_either_end_of_the_address_space() {
    for module in [0x40_0000..0x80_0000, 0x7fff_f7d0_0000..0x7fff_f7f0_0000] {
        let map = Map {
            range: module.clone(),
            executable: true,
            shared: false,
            offset: 0,
            inode: 1,
            name: "".into(),
        };
        let addr = find_room(&[map], &module, 1 << 20).unwrap();
        assert!(
            !module.contains(&addr) && addr.abs_diff(module.start) < 1 << 31,
            "{addr:#x}"
        );
    }
}

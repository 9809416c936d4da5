//! Memory for our code, near enough to a module for relative branches and operands to reach.
//!
//! It is never writable in the target, so it passes policies against writable code. We write to it
//! through `/proc`.

use crate::arch::{CODE_REACH, FUNCTION_ALIGNMENT, PAGE_BYTES, USER_ADDRESS_END};
use crate::attach::engine::rewrite::SLOT_BYTES;
use crate::attach::target::inject::Injector;
use crate::base::procfs::{self, Map};
use std::{io, ops::Range};

/// Nothing of ours lies below this, so that a null pointer with a large offset goes on faulting.
const LOWEST_ADDRESS: u64 = 1 << 28;
/// The size of the first mapping for copies. Each later one is twice as large as the one before, so
/// that a large program needs few of them.
const FIRST_COPIES_BYTES: u64 = 256 << 10;
/// The doubling ends at 64 MiB.
const MOST_DOUBLINGS: usize = 8;
/// Another thread may take the room between our look at the mappings and our call.
const ATTEMPTS: usize = 8;

#[derive(Clone, Default)]
pub struct Arena {
    mappings: Vec<Range<u64>>,
    /// One slot for each site. They are mapped before the first trap is planted, because a thread at
    /// a trap has no other way to go on.
    slots: Range<u64>,
    next_slot: u64,
    free_for_copies: Range<u64>,
}

impl Arena {
    /// Maps the slots for a module with this many sites.
    pub fn with_slots(
        injector: &mut Injector,
        module: &Range<u64>,
        sites: usize,
    ) -> io::Result<Arena> {
        let slots = map_near(injector, module, sites as u64 * SLOT_BYTES)?;
        Ok(Arena {
            mappings: vec![slots.clone()],
            next_slot: slots.start,
            slots,
            free_for_copies: 0..0,
        })
    }

    /// The address of a slot that is not in use.
    pub fn take_slot(&mut self) -> Option<u64> {
        let slot = self.next_slot;
        if slot + SLOT_BYTES > self.slots.end {
            return None;
        }
        self.next_slot += SLOT_BYTES;
        Some(slot)
    }

    /// Makes every slot free again. No thread may be in one.
    pub fn free_slots(&mut self) {
        self.next_slot = self.slots.start;
    }

    /// Where the next copy would go, and how far it could reach.
    pub fn room_for_copies(&self) -> Range<u64> {
        self.free_for_copies.clone()
    }

    /// Takes the room for copies up to this address.
    pub fn use_up_to(&mut self, end: u64) {
        self.free_for_copies.start = end.next_multiple_of(FUNCTION_ALIGNMENT);
    }

    /// Maps more room for copies, of at least this size. Mostly it follows the room that is left, and extends that.
    pub fn grow(
        &mut self,
        injector: &mut Injector,
        module: &Range<u64>,
        bytes: u64,
    ) -> io::Result<()> {
        let doublings = self.mappings.len().saturating_sub(1).min(MOST_DOUBLINGS);
        let usual = FIRST_COPIES_BYTES << doublings;
        let added = map_near(injector, module, bytes.max(usual))?;
        if added.start != self.free_for_copies.end {
            self.free_for_copies.start = added.start;
        }
        self.free_for_copies.end = added.end;
        self.mappings.push(added);
        Ok(())
    }

    pub fn contains(&self, addr: u64) -> bool {
        self.mappings.iter().any(|mapping| mapping.contains(&addr))
    }

    /// Whether nothing is mapped.
    pub fn is_empty(&self) -> bool {
        self.mappings.is_empty()
    }

    pub fn bytes_for_slots(&self) -> u64 {
        self.slots.end - self.slots.start
    }

    pub fn bytes_for_copies(&self) -> u64 {
        let mappings = self.mappings.iter();
        let all: u64 = mappings.map(|range| range.end - range.start).sum();
        all - self.bytes_for_slots()
    }

    /// Unmaps all but the slots. No thread may be in a copy.
    pub fn unmap_copies(&mut self, injector: &mut Injector) -> io::Result<()> {
        self.free_for_copies = 0..0;
        while let Some(range) = self.mappings.pop_if(|range| *range != self.slots) {
            injector.call(libc::SYS_munmap, &[range.start, range.end - range.start])?;
        }
        Ok(())
    }

    /// Takes it out of the memory that the process has locked.
    pub fn unlock(&self, injector: &mut Injector) -> io::Result<()> {
        for range in &self.mappings {
            injector.unlock(range.start, range.end - range.start)?;
        }
        Ok(())
    }

    pub fn unmap(&self, injector: &mut Injector) -> io::Result<()> {
        for range in &self.mappings {
            injector.call(libc::SYS_munmap, &[range.start, range.end - range.start])?;
        }
        Ok(())
    }
}

/// Maps memory for code within reach of the module.
pub fn map_near(
    injector: &mut Injector,
    module: &Range<u64>,
    bytes: u64,
) -> io::Result<Range<u64>> {
    let bytes = bytes.next_multiple_of(PAGE_BYTES);
    // This guess spares reading the list of mappings, which is long in a program with many libraries. It keeps to the
    // farther half of the reach, for the reason that `find_room` gives.
    let reach = within_reach(module);
    let mut guess = Some(injector.memory.end_of_our_code.get())
        .filter(|&addr| reach.start <= addr && addr + bytes + CODE_REACH / 2 <= module.start);
    for _ in 0..ATTEMPTS {
        let room = match guess.take() {
            None => find_room(&procfs::maps(injector.tid)?, module, bytes),
            guess => guess,
        };
        let Some(addr) = room else {
            break;
        };
        match map_code(injector, addr, bytes) {
            Ok(addr) => {
                injector.memory.end_of_our_code.set(addr + bytes);
                injector.unlock(addr, bytes)?;
                return Ok(addr..addr + bytes);
            }
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
    }
    Err(io::Error::other("no addresses are free near the module"))
}

/// SELinux forbids anonymous executable memory to a process without `execmem`, as it does to most
/// confined daemons. A private mapping of a memory file needs another permission, so it is tried next.
fn map_code(injector: &mut Injector, addr: u64, bytes: u64) -> io::Result<u64> {
    let protection = (libc::PROT_READ | libc::PROT_EXEC) as u64;
    let flags = (libc::MAP_PRIVATE | libc::MAP_FIXED_NOREPLACE) as u64;
    let is_refused = |result: &io::Result<u64>| match result {
        Err(error) => error.kind() == io::ErrorKind::PermissionDenied,
        Ok(_) => false,
    };
    let anonymous = flags | libc::MAP_ANONYMOUS as u64;
    let mut result = injector.call(
        libc::SYS_mmap,
        &[addr, bytes, protection, anonymous, u64::MAX],
    );
    if is_refused(&result) {
        result = injector.with_memory_file(|injector, fd| {
            injector.size_memory_file(fd, bytes)?;
            injector.call(libc::SYS_mmap, &[addr, bytes, protection, flags, fd])
        });
    }
    if is_refused(&result) {
        return Err(io::Error::other(
            "a security policy forbids it new executable memory, as SELinux does without \
             `execmem`; allow that, or use --engine uprobe as root",
        ));
    }
    result
}

/// The whole pages from which all of a module can be reached.
fn within_reach(module: &Range<u64>) -> Range<u64> {
    let lowest = module.end.saturating_sub(CODE_REACH).max(LOWEST_ADDRESS);
    let highest = module
        .start
        .saturating_add(CODE_REACH)
        .min(USER_ADDRESS_END);
    lowest.next_multiple_of(PAGE_BYTES)..highest - highest % PAGE_BYTES
}

/// As far below the module as possible, out of the way of the program's own mappings. Under a
/// program that is linked to low addresses there is no room, so then as far above, out of the way of
/// its heap.
fn find_room(maps: &[Map], module: &Range<u64>, bytes: u64) -> Option<u64> {
    let Range {
        start: lowest,
        end: highest,
    } = within_reach(module);
    let mut gaps = Vec::new();
    let mut free_from = lowest;
    for taken in maps
        .iter()
        .map(|map| &map.range)
        .chain([&(highest..highest)])
    {
        let free_up_to = taken.start.min(highest);
        if free_up_to.saturating_sub(free_from) >= bytes {
            gaps.push(free_from..free_up_to);
        }
        free_from = free_from.max(taken.end);
    }
    if lowest < module.start {
        Some(gaps.first()?.start)
    } else {
        Some(gaps.last()?.end - bytes)
    }
}

#[test]
fn there_is_room_beside_modules_at_either_end_of_the_address_space() {
    for start in [0x40_0000, USER_ADDRESS_END - (128 << 20)] {
        let module = start..start + (4 << 20);
        let map = Map {
            range: module.clone(),
            executable: true,
            writable: false,
            shared: false,
            offset: 0,
            device: 1,
            inode: 1,
            flags: String::new(),
            deleted: false,
            name: "".into(),
        };
        let addr = find_room(&[map], &module, 1 << 20).unwrap();
        assert!(!module.contains(&addr), "{addr:#x}");
        assert!(addr.abs_diff(module.start) <= CODE_REACH, "{addr:#x}");
    }
}

//! Mapping an area and its sentinel into the target, and taking them out again.

use super::layout::{AREA_BYTES, BUFFER_END, SENTINEL_DISTANCE};
use crate::arch::PAGE_BYTES;
use crate::attach::sys::shared::SharedMemory;
use crate::attach::target::inject::Injector;
use crate::base::procfs::{self, Map};
use std::io;
use std::os::unix::ffi::OsStrExt;

/// Maps an area, and returns its address in the target and our own view of it.
pub fn map(injector: &mut Injector) -> io::Result<(u64, SharedMemory)> {
    match map_near(injector, 0) {
        // The kernel's choice had no room for the sentinel: the program has reserved a vast range.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            let maps = procfs::maps(injector.tid)?;
            map_near(injector, find_room(&maps).ok_or(error)?)
        }
        result => result,
    }
}

/// A `hint` of 0 leaves the address to the kernel.
fn map_near(injector: &mut Injector, hint: u64) -> io::Result<(u64, SharedMemory)> {
    let (base, shared) = injector.share(hint, AREA_BYTES)?;
    let protection = (libc::PROT_READ | libc::PROT_WRITE) as u64;
    let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE) as u64;
    let arguments = [sentinel_of(base), PAGE_BYTES, protection, flags, u64::MAX];
    if let Err(error) = injector.call(libc::SYS_mmap, &arguments) {
        injector.call(libc::SYS_munmap, &[base, AREA_BYTES as u64])?;
        return Err(error);
    }
    let guard_page = [base + BUFFER_END as u64, PAGE_BYTES, libc::PROT_NONE as u64];
    injector.call(libc::SYS_mprotect, &guard_page)?;
    // A forked child gets areas of its own.
    for [addr, len] in parts(base) {
        injector.call(libc::SYS_madvise, &[addr, len, libc::MADV_DONTFORK as u64])?;
    }
    unlock(injector, base)?;
    Ok((base, shared))
}

pub fn unlock(injector: &mut Injector, base: u64) -> io::Result<()> {
    for [addr, len] in parts(base) {
        injector.unlock(addr, len)?;
    }
    Ok(())
}

pub fn unmap(injector: &mut Injector, base: u64) -> io::Result<()> {
    for part in parts(base) {
        injector.call(libc::SYS_munmap, &part)?;
    }
    Ok(())
}

fn sentinel_of(base: u64) -> u64 {
    base.wrapping_sub(SENTINEL_DISTANCE)
}

/// The address and length of the area at `base`, and those of its sentinel.
fn parts(base: u64) -> [[u64; 2]; 2] {
    [[base, AREA_BYTES as u64], [sentinel_of(base), PAGE_BYTES]]
}

/// The highest address for an area that lies just below a mapping, and whose sentinel is free too.
fn find_room(maps: &[Map]) -> Option<u64> {
    let is_free = |[addr, len]: [u64; 2]| {
        let next = maps.partition_point(|map| map.range.end <= addr);
        maps.get(next)
            .is_some_and(|next| addr + len <= next.range.start)
    };
    // The stack needs the room below it, and the kernel's own mappings may lie above it.
    for above in maps
        .iter()
        .rev()
        .filter(|map| !map.name.as_bytes().starts_with(b"["))
    {
        let base = above.range.start.checked_sub(AREA_BYTES as u64)?;
        if base > SENTINEL_DISTANCE && parts(base).into_iter().all(is_free) {
            return Some(base);
        }
    }
    None
}

//! Takes our traps out of code that a process has copied.
//!
//! A server copies its text to anonymous memory to get huge pages, and a JIT compiler copies
//! routines of its own. The copy has the traps too, but the kernel knows no uprobe there, and sends
//! SIGTRAP. The holder keeps such a thread waiting, and this puts the file's bytes back. It is the
//! only write that this engine ever makes to a target.
//!
//! A program may have traps of its own, which must stay. So a trap counts as a copy only if the
//! bytes around it are those around one of ours. The *evidence* is the number of such bytes, up to
//! the first that differs on each side. Zeros and traps do not count, since they fill free space.
//!
//! Once one trap is certain, the distance from the original is known, and gives the others.

use crate::arch::TRAP;
use crate::attach::engine::uprobe::probe_set::ProbeSet;
use crate::attach::target::memory::Memory;
use crate::base::procfs::{self, Map};
use crate::base::{LinkAddr, LoadBias};
use rustc_hash::FxHashMap;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

/// How far the evidence is sought on each side of a trap.
const REACH_BYTES: u64 = 32;
/// Enough for a trap that has been run, or that lies where a certain one predicts it. The smallest
/// functions that anybody would copy have about this many bytes.
const LIKELY: usize = 8;
/// Enough with no other reason to suspect a trap.
const CERTAIN: usize = 24;
/// How much of each anonymous executable mapping is searched before we leave. Compilers reserve far
/// more than they use, and fill it from its start.
const SEARCHED_BYTES: u64 = 4 << 20;
/// The bytes after a trap by which the search looks for its original.
const KEY_BYTES: usize = 3;

/// A linked probe set, and where its module is loaded.
pub struct ProbedModule<'a> {
    pub set: &'a ProbeSet,
    pub bias: LoadBias,
}

/// A process in which copies are sought.
pub struct CopySearch<'a> {
    pub tid: i32,
    pub memory: &'a Memory,
    pub maps: &'a [Map],
    pub modules: Vec<ProbedModule<'a>>,
}

/// One of our traps, of which a trap in memory may be the copy.
#[derive(Clone, Copy)]
struct Original {
    /// An index into `CopySearch::modules`.
    module: usize,
    addr: LinkAddr,
}

/// The bytes on both sides of a trap in memory.
struct Surroundings<'a> {
    before: &'a [u8],
    after: &'a [u8],
}

impl<'a> Surroundings<'a> {
    /// `None` if there is no trap at `index`.
    fn of(bytes: &'a [u8], index: usize) -> Option<Surroundings<'a>> {
        let (before, rest) = bytes.split_at_checked(index)?;
        let after = rest.strip_prefix(&TRAP)?;
        Some(Surroundings { before, after })
    }
}

/// A piece of the target's memory.
struct Window {
    start: u64,
    bytes: Vec<u8>,
}

impl Window {
    fn around(&self, addr: u64) -> Option<Surroundings<'_>> {
        Surroundings::of(&self.bytes, (addr - self.start) as usize)
    }
}

impl CopySearch<'_> {
    /// For a trap that a thread has run. If it is a copy, removes it and those that were copied
    /// with it, and returns the index of the module that they came from.
    pub fn remove_copy_at(&self, addr: u64) -> io::Result<Option<usize>> {
        let Some(map) = self.maps.iter().find(|map| map.range.contains(&addr)) else {
            return Ok(None);
        };
        if self.is_module_file(map) {
            return Ok(None);
        }
        let window = self.window(map, addr)?;
        // Another thread may have run it first.
        let Some(around) = window.around(addr) else {
            return Ok(None);
        };
        let mut best = None;
        let mut best_evidence = LIKELY - 1;
        for original in self.originals() {
            let is_in_place = original
                .addr
                .loaded_at(self.modules[original.module].bias)
                .0
                == addr;
            let evidence = if is_in_place {
                usize::MAX
            } else {
                self.evidence(original, &around)
            };
            if evidence > best_evidence {
                best = Some(original);
                best_evidence = evidence;
            }
        }
        let Some(original) = best else {
            return Ok(None);
        };
        self.restore(map, addr, original)?;
        if best_evidence >= CERTAIN {
            self.remove_shifted(map, original.module, addr.wrapping_sub(original.addr.0))?;
        }
        Ok(Some(original.module))
    }

    /// Removes the copies that have not been run, since nobody will be there when they are. Returns
    /// how many it found.
    pub fn remove_all_copies(&self) -> io::Result<usize> {
        let mut removed = 0;
        let mut by_key = None;
        for map in self.maps {
            if !map.executable || self.is_module_file(map) {
                continue;
            }
            for (index, module) in self.modules.iter().enumerate() {
                removed += self.remove_shifted(map, index, module.bias.0)?;
            }
            // The kernel's own mappings have names. Reading a memory file would fill its holes.
            let is_anonymous = map.name.is_empty() || map.name.as_bytes().starts_with(b"[anon:");
            if is_anonymous && !map.shared {
                let by_key = by_key.get_or_insert_with(|| self.originals_by_key());
                removed += self.search(map, by_key)?;
            }
        }
        Ok(removed)
    }

    fn search(
        &self,
        map: &Map,
        by_key: &FxHashMap<[u8; KEY_BYTES], Vec<Original>>,
    ) -> io::Result<usize> {
        let start = map.range.start;
        let searched = start..map.range.end.min(start + SEARCHED_BYTES);
        // It may have been unmapped meanwhile.
        let Ok(mut bytes) = self.memory.bytes(searched.clone()) else {
            return Ok(0);
        };
        let mut removed = 0;
        let traps: Vec<usize> = memchr::memmem::find_iter(&bytes, &TRAP).collect();
        for index in traps {
            let Some(around) = Surroundings::of(&bytes, index) else {
                continue;
            };
            let candidates = around.after.first_chunk().and_then(|key| by_key.get(key));
            let is_certain = |original: &&Original| self.evidence(**original, &around) >= CERTAIN;
            if let Some(original) = candidates.into_iter().flatten().find(is_certain) {
                let shift = (start + index as u64).wrapping_sub(original.addr.0);
                removed += self.remove_shifted(map, original.module, shift)?;
                bytes = self.memory.bytes(searched.clone())?;
            }
        }
        Ok(removed)
    }

    /// Removes the copies in `map` that lie `shift` bytes from their originals in one module.
    fn remove_shifted(&self, map: &Map, module: usize, shift: u64) -> io::Result<usize> {
        let mut removed = 0;
        for trap in self.modules[module].set.traps() {
            let addr = trap.addr.0.wrapping_add(shift);
            if !map.range.contains(&addr) {
                continue;
            }
            let original = Original {
                module,
                addr: trap.addr,
            };
            if let Some(around) = self.window(map, addr)?.around(addr)
                && self.evidence(original, &around) >= LIKELY
            {
                self.restore(map, addr, original)?;
                removed += 1;
            }
        }
        Ok(removed)
    }

    /// The kernel looks after the traps in any mapping of a file that has uprobes.
    fn is_module_file(&self, map: &Map) -> bool {
        let mut paths = self.modules.iter().map(|module| module.set.module().path());
        paths.any(|path| path.as_os_str() == map.name)
    }

    fn originals(&self) -> impl Iterator<Item = Original> {
        let modules = self.modules.iter().enumerate();
        modules.flat_map(|(module, armed)| {
            let traps = armed.set.traps().iter();
            traps.map(move |trap| Original {
                module,
                addr: trap.addr,
            })
        })
    }

    /// Our traps, by the bytes that follow each in a copy.
    fn originals_by_key(&self) -> FxHashMap<[u8; KEY_BYTES], Vec<Original>> {
        let mut by_key: FxHashMap<_, Vec<Original>> = FxHashMap::default();
        for original in self.originals() {
            let set = self.modules[original.module].set;
            let key = std::array::from_fn(|index| {
                let addr = original.addr.0 + (TRAP.len() + index) as u64;
                trap_byte(set, addr).or(file_byte(set, addr)).unwrap_or(0)
            });
            // Padding looks like this, and there is much of it.
            if !key.iter().all(|byte| TRAP.contains(byte)) {
                by_key.entry(key).or_default().push(original);
            }
        }
        by_key
    }

    fn window(&self, map: &Map, addr: u64) -> io::Result<Window> {
        let start = map.range.start.max(addr.saturating_sub(REACH_BYTES));
        let end = map.range.end.min(addr + TRAP.len() as u64 + REACH_BYTES);
        let bytes = self.memory.bytes(start..end)?;
        Ok(Window { start, bytes })
    }

    fn evidence(&self, original: Original, around: &Surroundings<'_>) -> usize {
        let set = self.modules[original.module].set;
        let backwards = (0..original.addr.0).rev().zip(around.before.iter().rev());
        let forwards = (original.addr.0 + TRAP.len() as u64..).zip(around.after);
        agreeing_bytes(set, backwards) + agreeing_bytes(set, forwards)
    }

    fn restore(&self, map: &Map, addr: u64, original: Original) -> io::Result<()> {
        let module = self.modules[original.module].set.module();
        let end = LinkAddr(original.addr.0 + TRAP.len() as u64);
        let bytes = module.bytes(original.addr..end).unwrap_or_default();
        if !(map.shared && map.name.as_bytes().starts_with(b"/memfd:")) {
            return self.memory.write(addr, bytes);
        }
        // The kernel lets no tracer write through a shared mapping that is read-only.
        let entry = format!("map_files/{:x}-{:x}", map.range.start, map.range.end);
        let file = File::options()
            .write(true)
            .open(procfs::path(self.tid, &entry))?;
        file.write_all_at(bytes, map.offset + (addr - map.range.start))
    }
}

/// Counts the evidence on one side. Each item is an address in the module, and the byte that a copy
/// has in its place.
fn agreeing_bytes<'b>(set: &ProbeSet, bytes: impl Iterator<Item = (u64, &'b u8)>) -> usize {
    let mut count = 0;
    for (addr, &byte) in bytes.take(REACH_BYTES as usize) {
        if file_byte(set, addr) == Some(byte) {
            count += usize::from(byte != 0 && !TRAP.contains(&byte));
        } else if trap_byte(set, addr) != Some(byte) {
            break;
        }
    }
    count
}

fn file_byte(set: &ProbeSet, addr: u64) -> Option<u8> {
    let bytes = set.module().bytes(LinkAddr(addr)..LinkAddr(addr + 1))?;
    bytes.first().copied()
}

/// The byte that one of the set's traps puts at an address.
fn trap_byte(set: &ProbeSet, addr: u64) -> Option<u8> {
    let traps = set.traps();
    let before = traps
        .partition_point(|trap| trap.addr.0 <= addr)
        .checked_sub(1)?;
    TRAP.get((addr - traps[before].addr.0) as usize).copied()
}

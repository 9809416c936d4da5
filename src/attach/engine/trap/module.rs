//! One module of a process, and the traps that we have planted in it.
//!
//! Memory is the truth, not the file. A trap is planted only where a private, executable mapping
//! holds the byte that the file has there, at the start of an instruction. It is taken out only
//! where memory still holds a trap. Pages that the program has made writable get none, because it is
//! about to change them, or to copy them.

use super::arena::Arena;
use crate::arch::{self, Image, LONGEST_INSTRUCTION, PAGE_BYTES, TRAP};
use crate::attach::target::memory::Memory;
use crate::attach::target::modules::{Mapped, maps_in, overlap};
use crate::attach::target::rseq::Sequences;
use crate::base::procfs::Map;
use crate::base::{LinkAddr, RuntimeAddr};
use crate::dwarf::Module;
use crate::probe::Armed;
use object::read::elf::{Dyn, ProgramHeader};
use std::collections::BTreeSet;
use std::{io, ops::Range, rc::Rc};

const TRAP_BYTES: u64 = TRAP.len() as u64;

#[derive(Clone)]
pub struct ArmedModule {
    pub mapped: Mapped,
    /// The sites that should have a trap, by rising address.
    pub wanted: Rc<[Armed]>,
    /// Those of them that have one.
    planted: Rc<[Armed]>,
    /// The addresses of the semaphores that we raised.
    semaphores: Vec<u64>,
    pub arena: Arena,
    pub sequences: Rc<Sequences>,
    /// Some thread has run into one of its traps.
    pub was_hit: bool,
    /// The program may have changed its code, or what is mapped there, since the traps were planted.
    pub is_stale: bool,
}

/// The sites that got no trap, although their code can run.
#[derive(Default)]
pub struct Unplanted {
    /// Memory holds other instructions than the file.
    pub changed: Vec<Armed>,
    /// The program has made their pages writable, or shares them with others.
    pub writable: Vec<Armed>,
}

/// A stretch of a module's code, as it is in memory.
struct CodeInMemory {
    start: LinkAddr,
    bytes: Vec<u8>,
}

impl Image for CodeInMemory {
    fn bytes_from(&self, addr: LinkAddr) -> &[u8] {
        let offset = addr.0.wrapping_sub(self.start.0) as usize;
        self.bytes.get(offset..).unwrap_or_default()
    }
}

impl CodeInMemory {
    /// The bytes that a trap at this site replaces.
    fn head_of(&mut self, site: &Armed) -> &mut [u8] {
        &mut self.bytes[(site.addr.0 - self.start.0) as usize..][..TRAP.len()]
    }
}

impl ArmedModule {
    /// A module with no sites yet.
    pub fn new(mapped: Mapped) -> ArmedModule {
        ArmedModule {
            sequences: Rc::new(Sequences::of(&mapped.module)),
            mapped,
            wanted: Rc::default(),
            planted: Rc::default(),
            semaphores: Vec::new(),
            arena: Arena::default(),
            was_hit: false,
            is_stale: false,
        }
    }

    pub fn pc_of(&self, addr: LinkAddr) -> u64 {
        addr.loaded_at(self.mapped.bias).0
    }

    pub fn linked(&self, pc: u64) -> LinkAddr {
        RuntimeAddr(pc).linked(self.mapped.bias)
    }

    /// The sites in `range` that have a trap.
    pub fn sites_in(&self, range: &Range<LinkAddr>) -> &[Armed] {
        within(&self.planted, range)
    }

    /// Whether every wanted site in `range` has its trap.
    pub fn has_all_traps_in(&self, range: &Range<LinkAddr>) -> bool {
        self.sites_in(range).len() == within(&self.wanted, range).len()
    }

    /// The site at `pc`, if it has a trap.
    pub fn site_at(&self, pc: u64) -> Option<Armed> {
        let addr = self.linked(pc);
        let found = self.planted.binary_search_by_key(&addr, |site| site.addr);
        Some(self.planted[found.ok()?])
    }

    /// Whether a change to these addresses can touch a site or a copied function.
    pub fn has_code_in(&self, range: &Range<u64>) -> bool {
        let mut code = self.mapped.code_ranges();
        let is_changed = !self.wanted.is_empty() || !self.arena.is_empty();
        is_changed && code.any(|code| overlap(&code, range))
    }

    /// Whether it can only be the dynamic loader that changes the code: the module has relocations
    /// there, and has not run yet.
    pub fn is_being_relocated(&self) -> bool {
        !self.was_hit && has_text_relocations(&self.mapped.module)
    }

    /// The bytes of the file that a trap at this address replaces.
    pub fn original_at(&self, addr: LinkAddr) -> Option<&[u8]> {
        let end = LinkAddr(addr.0.checked_add(TRAP_BYTES)?);
        self.mapped.module.bytes(addr..end)
    }

    /// Reads code from memory as the program would have it, without our traps.
    pub fn code_without_traps(&self, memory: &Memory, range: Range<u64>) -> io::Result<Vec<u8>> {
        let mut code = self.read(memory, range.clone())?;
        let whole_sites = code.start..self.linked(range.end.saturating_sub(TRAP_BYTES - 1));
        self.take_out(&mut code, self.sites_in(&whole_sites));
        Ok(code.bytes)
    }

    fn read(&self, memory: &Memory, range: Range<u64>) -> io::Result<CodeInMemory> {
        Ok(CodeInMemory {
            start: self.linked(range.start),
            bytes: memory.bytes(range)?,
        })
    }

    /// The addresses from the first of `sites` to the end of the last one's trap.
    fn span_of(&self, sites: &[Armed]) -> Range<u64> {
        match (sites.first(), sites.last()) {
            (Some(first), Some(last)) => self.pc_of(first.addr)..self.pc_of(last.addr) + TRAP_BYTES,
            _ => 0..0,
        }
    }

    /// Gives each site in `code` that holds a trap its own bytes back. Returns whether any did.
    fn take_out(&self, code: &mut CodeInMemory, sites: &[Armed]) -> bool {
        let mut found_any = false;
        for site in sites {
            let head = code.head_of(site);
            if *head == TRAP
                && let Some(original) = self.original_at(site.addr)
            {
                head.copy_from_slice(original);
                found_any = true;
            }
        }
        found_any
    }

    /// Takes the traps of `sites` out of memory. One failure does not keep it from trying the rest.
    pub fn lift(&self, memory: &Memory, sites: &[Armed]) -> io::Result<()> {
        let mut result = Ok(());
        for run in runs(sites) {
            let span = self.span_of(run);
            // Memory that is no longer mapped holds no trap.
            if let Ok(mut code) = self.read(memory, span.clone())
                && self.take_out(&mut code, run)
            {
                result = result.and(memory.write(span.start, &code.bytes));
            }
        }
        result
    }

    /// Takes every trap out, also those that the program has copied back from elsewhere.
    pub fn lift_all(&self, memory: &Memory, maps: &[Map]) -> io::Result<()> {
        let mut result = Ok(());
        for map in maps_in(maps, &self.mapped.range) {
            if !map.shared {
                let linked = self.linked_part(map);
                result = result.and(self.lift(memory, self.sites_in(&linked)));
            }
        }
        result
    }

    /// The part of a mapping that lies in the module.
    fn linked_part(&self, map: &Map) -> Range<LinkAddr> {
        let module = &self.mapped.range;
        self.linked(map.range.start.max(module.start))..self.linked(map.range.end.min(module.end))
    }

    /// Plants a trap at each wanted site where that is safe. `maps` are the process's mappings.
    pub fn plant(&mut self, memory: &Memory, maps: &[Map]) -> io::Result<Unplanted> {
        let wanted = self.wanted.clone();
        let is_again = self.is_stale;
        let mut unplanted = Unplanted::default();
        let mut planted = Vec::new();
        let mut writes = Vec::new();
        for map in maps_in(maps, &self.mapped.range) {
            let sites = within(&wanted, &self.linked_part(map));
            if !map.executable || sites.is_empty() {
                continue;
            }
            let is_plantable = !map.shared && (!map.writable || self.is_linked_writable(map));
            for run in runs(sites) {
                let mut code = self.read(memory, self.span_of(run))?;
                if map.shared {
                    // Traps that the program has copied here cannot be taken out, so they are served.
                    for site in run {
                        if is_again && *code.head_of(site) == TRAP {
                            planted.push(*site);
                        } else {
                            unplanted.writable.push(*site);
                        }
                    }
                    continue;
                }
                // The program may have brought traps back from a copy that it made earlier.
                let found_traps = is_again && self.take_out(&mut code, run);
                if is_plantable {
                    self.plant_in(&mut code, run, &mut planted, &mut unplanted.changed);
                } else {
                    unplanted.writable.extend(run);
                }
                if is_plantable || found_traps {
                    writes.push(code);
                }
            }
        }
        // The books come first, so that even a write that fails halfway is undone.
        self.planted = planted.into();
        self.is_stale = false;
        for code in writes {
            memory.write(self.pc_of(code.start), &code.bytes)?;
        }
        Ok(unplanted)
    }

    /// Whether the file itself asks for its code to be writable here, as `ld -N` makes it.
    fn is_linked_writable(&self, map: &Map) -> bool {
        self.mapped.module.segments().iter().any(|segment| {
            let start = self.pc_of(segment.addr);
            let span = start..start.saturating_add(segment.file_size);
            segment.executable && segment.writable && overlap(&span, &map.range)
        })
    }

    fn plant_in(
        &self,
        code: &mut CodeInMemory,
        sites: &[Armed],
        planted: &mut Vec<Armed>,
        changed: &mut Vec<Armed>,
    ) {
        let end = LinkAddr(code.start.0 + code.bytes.len() as u64);
        let is_pristine = self.mapped.module.bytes(code.start..end) == Some(&code.bytes);
        let first_new = planted.len();
        let mut last_sound = code.start;
        for site in sites {
            if is_pristine || self.starts_instruction(code, last_sound, site.addr) {
                planted.push(*site);
                last_sound = site.addr;
            } else {
                changed.push(*site);
            }
        }
        for site in &planted[first_new..] {
            code.head_of(site).copy_from_slice(&TRAP);
        }
    }

    /// Whether an instruction still starts at `site` with the file's byte. One starts at `before`.
    /// A relocation changes only operands, but a patch may have put a longer instruction across it.
    fn starts_instruction(&self, code: &CodeInMemory, before: LinkAddr, site: LinkAddr) -> bool {
        let end = LinkAddr(site.0 + TRAP_BYTES);
        let is_unchanged = |start: LinkAddr| match self.mapped.module.bytes(start..end) {
            Some(file) => code.bytes_from(start).starts_with(file),
            None => false,
        };
        if !is_unchanged(site) {
            return false;
        }
        let reach = LinkAddr(site.0.saturating_sub(LONGEST_INSTRUCTION)).max(before);
        if is_unchanged(reach) {
            return true;
        }
        let leading_up = before..site;
        arch::sweep(code, &leading_up)
            .last()
            .is_some_and(|last| last.end() == site && last.effect != arch::Effect::Stop)
    }

    /// Raises the semaphore of each wanted site that has one. Returns the sites whose semaphore is
    /// not in writable memory of the module's own.
    pub fn raise_semaphores(&mut self, memory: &Memory, maps: &[Map]) -> io::Result<Vec<Armed>> {
        let mut addresses = BTreeSet::new();
        let mut misplaced = Vec::new();
        for site in self.wanted.iter() {
            let Some(semaphore) = site.semaphore else {
                continue;
            };
            let addr = self.pc_of(semaphore);
            let around = maps_in(maps, &(addr..addr.saturating_add(1)));
            if self.mapped.range.contains(&addr) && around.iter().any(|map| !map.shared) {
                addresses.insert(addr);
            } else {
                misplaced.push(*site);
            }
        }
        for addr in addresses {
            add_to_semaphore(memory, addr, 1)?;
            self.semaphores.push(addr);
        }
        Ok(misplaced)
    }

    /// Takes out the traps and lowers the semaphores. One failure does not keep it from trying the
    /// rest.
    pub fn restore(&self, memory: &Memory) -> io::Result<()> {
        let mut result = self.lift(memory, &self.planted);
        for &addr in &self.semaphores {
            result = result.and(add_to_semaphore(memory, addr, -1));
        }
        result
    }
}

/// The part of `sites`, which are in rising order, that lies in `range`.
fn within<'s>(sites: &'s [Armed], range: &Range<LinkAddr>) -> &'s [Armed] {
    let first = sites.partition_point(|site| site.addr < range.start);
    let end = sites.partition_point(|site| site.addr < range.end);
    &sites[first..end.max(first)]
}

/// Splits sites into runs that are read and written in one go. Every page of a run has a site, so
/// no page is copied on write for nothing.
fn runs(sites: &[Armed]) -> impl Iterator<Item = &[Armed]> {
    sites.chunk_by(|first, next| next.addr.0 - first.addr.0 <= PAGE_BYTES)
}

fn has_text_relocations(module: &Module) -> bool {
    let elf = module.elf();
    for header in elf.elf_program_headers() {
        if let Ok(Some(entries)) = header.dynamic(elf.endian(), elf.data()) {
            let mut tags = entries.iter().map(|entry| entry.d_tag(elf.endian()));
            return tags.any(|tag| tag == object::elf::DT_TEXTREL);
        }
    }
    false
}

fn add_to_semaphore(memory: &Memory, addr: u64, amount: i16) -> io::Result<()> {
    let mut bytes = [0; 2];
    memory.read(addr, &mut bytes)?;
    let count = u16::from_ne_bytes(bytes).saturating_add_signed(amount);
    memory.write(addr, &count.to_ne_bytes())
}

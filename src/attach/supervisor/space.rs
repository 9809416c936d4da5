//! One address space: its modules, and all that we have changed in it.

use super::arena::Arena;
use crate::attach::engine::rewrite::{Area, Code, Copied, INT3, Position, SharedClock};
use crate::attach::sys::ptrace::Registers;
use crate::attach::target::inject::find_gadget;
use crate::attach::target::memory::Memory;
use crate::attach::target::modules::Mapped;
use crate::attach::target::rseq::Sequences;
use crate::base::{LinkAddr, LoadBias, RuntimeAddr};
use crate::dwarf::CfaRule;
use crate::probe::Armed;
use crate::vars::plan::Plan;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::{io, ops::Range, rc::Rc, sync::Arc};

/// Sites at most this far apart are written in one go.
const RUN_GAP: u64 = 4096;

/// A module, with our changes to it.
#[derive(Clone)]
pub struct Loaded {
    pub mapped: Mapped,
    /// The sites that have a trap, by rising address.
    pub sites: Rc<[Armed]>,
    /// The addresses of the semaphores that we raised.
    pub semaphores: Vec<u64>,
    pub arena: Arena,
    pub sequences: Rc<Sequences>,
}

/// A site that is served by its trap.
pub struct Trap {
    pub armed: Armed,
    pub plan: Arc<Plan>,
    pub cfa: CfaRule,
    pub bias: LoadBias,
    pub slot: u64,
}

#[derive(Clone)]
pub enum Piece {
    Slot(Rc<Code>),
    Function(Rc<Copied>),
}

/// One range of a promoted function's original text.
#[derive(Clone)]
pub struct Covered {
    pub end: u64,
    pub function: Rc<Copied>,
    /// The space's epoch from which on it was covered.
    pub since: u64,
}

/// Why all tasks of a space are being brought to a stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    /// To go back from copies to traps.
    Demote,
    Leave,
}

pub struct Space {
    pub memory: Rc<Memory>,
    pub gadget: u64,
    pub modules: Vec<Loaded>,
    /// By address, for the sites that have been hit.
    pub traps: FxHashMap<u64, Rc<Trap>>,
    /// Our code, by its first address.
    pub pieces: BTreeMap<u64, Piece>,
    pub covered: BTreeMap<u64, Covered>,
    /// The entries of functions that keep their traps.
    pub refused: FxHashSet<u64>,
    /// The number of promotions so far.
    pub epoch: u64,
    /// Why no function is promoted here, if that is so although the engine is `rewrite`.
    pub traps_only: Option<String>,
    pub clock: Option<Rc<SharedClock>>,
    pub spare_areas: Vec<Area>,
    /// The stack pointer and pc of each signal frame whose site has fired already, the latest last.
    pub fired_frames: Vec<(u64, u64)>,
    pub gathering: Option<Purpose>,
}

impl Loaded {
    pub fn pc_of(&self, addr: LinkAddr) -> u64 {
        addr.loaded_at(self.mapped.bias).0
    }

    pub fn linked(&self, pc: u64) -> LinkAddr {
        RuntimeAddr(pc).linked(self.mapped.bias)
    }

    pub fn sites_in(&self, range: &Range<LinkAddr>) -> &[Armed] {
        let [first, end] = [range.start, range.end]
            .map(|addr| self.sites.partition_point(|site| site.addr < addr));
        &self.sites[first..end.max(first)]
    }

    pub fn site_at(&self, pc: u64) -> Option<Armed> {
        let index = self
            .sites
            .binary_search_by_key(&self.linked(pc), |site| site.addr)
            .ok()?;
        Some(self.sites[index])
    }

    /// Lets `edit` see the first byte of each site, in memory and in the file, and writes back what it leaves.
    pub fn edit_sites(
        &self,
        memory: &Memory,
        sites: &[Armed],
        mut edit: impl FnMut(&Armed, &mut u8, u8),
    ) -> io::Result<()> {
        for run in sites.chunk_by(|a, b| b.addr.0 - a.addr.0 <= RUN_GAP) {
            let (first, end) = (run[0].addr, LinkAddr(run[run.len() - 1].addr.0 + 1));
            let mut text = memory.bytes(self.pc_of(first)..self.pc_of(end))?;
            for site in run {
                let file = self
                    .mapped
                    .module
                    .bytes(site.addr..LinkAddr(site.addr.0 + 1));
                let original =
                    file.ok_or_else(|| io::Error::other("a site lies outside its file"))?[0];
                edit(site, &mut text[(site.addr.0 - first.0) as usize], original);
            }
            memory.write(self.pc_of(first), &text)?;
        }
        Ok(())
    }
}

impl Space {
    pub fn new(tid: i32) -> io::Result<Space> {
        let memory = Rc::new(Memory::open(tid)?);
        Ok(Space {
            gadget: find_gadget(tid, &memory)?,
            memory,
            modules: Vec::new(),
            traps: FxHashMap::default(),
            pieces: BTreeMap::new(),
            covered: BTreeMap::new(),
            refused: FxHashSet::default(),
            epoch: 0,
            traps_only: None,
            clock: None,
            spare_areas: Vec::new(),
            fired_frames: Vec::new(),
            gathering: None,
        })
    }

    /// The space of a forked child, which has all that its parent has but the areas.
    pub fn forked(&self, child: i32) -> io::Result<Space> {
        Ok(Space {
            memory: Rc::new(Memory::open(child)?),
            modules: self.modules.clone(),
            traps: self.traps.clone(),
            pieces: self.pieces.clone(),
            covered: self.covered.clone(),
            refused: self.refused.clone(),
            traps_only: self.traps_only.clone(),
            clock: self.clock.clone(),
            spare_areas: Vec::new(),
            fired_frames: self.fired_frames.clone(),
            ..*self
        })
    }

    pub fn module_at(&self, pc: u64) -> Option<usize> {
        self.modules
            .iter()
            .position(|loaded| loaded.mapped.range.contains(&pc))
    }

    pub fn code_at(&self, addr: u64) -> Option<&Code> {
        let code = match self.pieces.range(..=addr).next_back()?.1 {
            Piece::Slot(code) => code,
            Piece::Function(function) => &function.code,
        };
        code.range.contains(&addr).then_some(code)
    }

    pub fn covered_at(&self, pc: u64) -> Option<&Covered> {
        self.covered
            .range(..=pc)
            .next_back()
            .map(|(_, covered)| covered)
            .filter(|covered| pc < covered.end)
    }

    /// Whether an `int3` at this address is ours.
    pub fn has_trap_at(&self, pc: u64) -> bool {
        self.traps.contains_key(&pc) || self.covered_at(pc).is_some() || self.has_site_at(pc)
    }

    pub fn has_site_at(&self, pc: u64) -> bool {
        self.module_at(pc)
            .is_some_and(|index| self.modules[index].site_at(pc).is_some())
    }

    /// Turns a thread's registers into the program's own, and says where it is.
    pub fn roll_back(&self, registers: &mut Registers, area: Option<&Area>) -> Position {
        let pc = registers.rip;
        let position = (self
            .code_at(pc)
            .and_then(|code| code.roll_back(registers, area)))
        .or_else(|| {
            self.covered_at(pc)
                .map(|covered| covered.function.position_in_overlay(pc))
        })
        .unwrap_or(Position { pc, fired: false });
        registers.rip = position.pc;
        position
    }

    /// The address at which a thread goes on from a position in the program.
    pub fn continuation(&self, position: Position) -> u64 {
        let in_copy = self
            .covered_at(position.pc)
            .and_then(|covered| covered.function.continuation(position));
        let in_slot = || {
            self.traps
                .get(&position.pc)
                .filter(|_| position.fired)
                .map(|trap| trap.slot)
        };
        in_copy.or_else(in_slot).unwrap_or(position.pc)
    }

    /// Gives promoted functions their text back, with a trap at each site. No thread may be in them.
    pub fn demote(&mut self) -> io::Result<()> {
        for (start, covered) in std::mem::take(&mut self.covered) {
            let (Some(index), texts) = (self.module_at(start), &covered.function.texts) else {
                continue;
            };
            let loaded = &self.modules[index];
            for text in texts.iter().filter(|text| text.start == start) {
                let (mut bytes, first) = (text.original.clone(), loaded.linked(start));
                for site in loaded.sites_in(&(first..loaded.linked(covered.end))) {
                    bytes[(site.addr.0 - first.0) as usize] = INT3;
                }
                self.memory.write(start, &bytes)?;
            }
        }
        self.pieces
            .retain(|_, piece| matches!(piece, Piece::Slot(_)));
        Ok(())
    }

    /// Puts text and semaphores back. One failure does not keep it from trying the rest.
    pub fn restore(&mut self) -> io::Result<()> {
        let mut result = self.demote();
        for loaded in &self.modules {
            result = result.and(loaded.edit_sites(
                &self.memory,
                &loaded.sites,
                |_, byte, original| *byte = original,
            ));
            for &semaphore in &loaded.semaphores {
                result = result.and(add_to_semaphore(&self.memory, semaphore, -1));
            }
        }
        result
    }

    /// Drops all that we know of a module that has been unmapped, and returns it.
    pub fn forget(&mut self, index: usize) -> Loaded {
        let loaded = self.modules.remove(index);
        let outside = |pc: &u64| !loaded.mapped.range.contains(pc);
        self.traps.retain(|pc, _| outside(pc));
        self.covered.retain(|pc, _| outside(pc));
        self.refused.retain(outside);
        self.pieces.retain(|&addr, _| !loaded.arena.contains(addr));
        loaded
    }
}

pub fn add_to_semaphore(memory: &Memory, addr: u64, amount: i16) -> io::Result<()> {
    let mut count = [0; 2];
    memory.read(addr, &mut count)?;
    memory.write(
        addr,
        &u16::from_le_bytes(count)
            .saturating_add_signed(amount)
            .to_le_bytes(),
    )
}

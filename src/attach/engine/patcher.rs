//! All that the trap and rewrite engines have changed in one address space, and the way back.

use super::promote::Copies;
use super::rewrite::{CodeMap, ProgramPoint};
use super::trap::{ArmedModule, Traps, Unplanted};
use crate::arch::{Registers, TRAP};
use crate::attach::target::inject::Injector;
use crate::attach::target::memory::Memory;
use crate::base::procfs::Map;
use std::{io, ops::Range, rc::Rc};

/// A program that changes its code more often than this is served by traps. Each change discards
/// all copies, and their memory is not used again.
const MOST_CODE_CHANGES: u32 = 8;

#[derive(Clone)]
pub struct Patcher {
    pub memory: Rc<Memory>,
    pub traps: Traps,
    pub copies: Copies,
    code_changes: u32,
}

impl Patcher {
    pub fn new(memory: Memory) -> Patcher {
        Patcher {
            memory: Rc::new(memory),
            traps: Traps::default(),
            copies: Copies::default(),
            code_changes: 0,
        }
    }

    /// The same changes, in the memory of a forked child.
    pub fn forked(&self, child: i32) -> io::Result<Patcher> {
        Ok(Patcher {
            memory: Rc::new(self.memory.forked(child)?),
            traps: self.traps.clone(),
            copies: self.copies.forked(),
            code_changes: self.code_changes,
        })
    }

    /// The slot or the copy around an address.
    pub fn code_at(&self, addr: u64) -> Option<&CodeMap> {
        self.copies.code_at(addr).or(self.traps.code_at(addr))
    }

    /// Whether a trap at this address is ours: a site's, or part of a cover.
    pub fn has_trap_at(&self, pc: u64) -> bool {
        self.traps.has_trap_at(pc) || self.copies.cover_at(pc).is_some()
    }

    /// Whether the instruction at this address exists only for our sake.
    pub fn is_stub(&self, pc: u64) -> bool {
        self.code_at(pc).is_some_and(|code| code.is_stub(pc))
    }

    /// Turns a thread's registers into the program's own, and says where it is.
    pub fn roll_back(&self, registers: &mut Registers) -> ProgramPoint {
        let pc = registers.pc();
        let mut position = ProgramPoint { pc, fired: false };
        if let Some(code) = self.code_at(pc) {
            let area = self.copies.area_at(registers.area_base());
            position = code.roll_back(registers, area).unwrap_or(position);
        } else if let Some(cover) = self.copies.cover_at(pc) {
            position = cover.function.position_in_overlay(pc);
        }
        registers.set_pc(position.pc);
        position
    }

    /// As `roll_back`, for a thread that must not use its area again.
    pub fn roll_back_for_good(&self, registers: &mut Registers) -> ProgramPoint {
        let position = self.roll_back(registers);
        if self.copies.area_at(registers.area_base()).is_some() {
            registers.set_area_base(0);
        }
        position
    }

    /// The address at which a thread goes on from a position in the program.
    pub fn continuation(&self, position: ProgramPoint) -> u64 {
        if let Some(in_copy) = self.copies.continuation(position) {
            return in_copy;
        }
        match self.traps.served_at(position.pc) {
            Some(trap) if position.fired => trap.slot,
            _ => position.pc,
        }
    }

    /// Whether the program's changing these addresses can touch a trap or a cover.
    pub fn has_code_in(&self, range: &Range<u64>) -> bool {
        let mut modules = self.traps.modules.iter();
        modules.any(|module| module.has_code_in(range))
    }

    /// Notes that the program has changed what is at these addresses, or what it may do there.
    pub fn mark_stale(&mut self, range: &Range<u64>) {
        for module in &mut self.traps.modules {
            if module.has_code_in(range) {
                module.is_stale = true;
                self.code_changes += u32::from(!module.is_being_relocated());
            }
        }
        if self.code_changes > MOST_CODE_CHANGES && self.copies.traps_only.is_none() {
            self.copies.traps_only = Some("the program keeps changing its code".to_owned());
        }
    }

    /// Gives promoted functions their code back, with a trap at each site. No thread may be in a
    /// copy. One failure does not keep it from trying the rest.
    pub fn take_copies_out(&mut self) -> io::Result<()> {
        let mut result = Ok(());
        for cover in self.copies.covers() {
            let mut bytes = cover.original.clone();
            if let Some(index) = self.traps.module_at(cover.start) {
                let module = &self.traps.modules[index];
                let range = module.linked(cover.start)..module.linked(cover.range().end);
                for site in module.sites_in(&range) {
                    let offset = (site.addr.0 - range.start.0) as usize;
                    bytes[offset..][..TRAP.len()].copy_from_slice(&TRAP);
                }
            }
            result = result.and(cover.replace(&self.memory, &bytes));
        }
        self.copies.clear();
        result
    }

    /// Takes everything of ours out of a stale module, and plants its traps afresh from what memory
    /// holds now. The copies must be out, and no thread may be in a slot.
    pub fn replant(&mut self, index: usize, maps: &[Map]) -> io::Result<Unplanted> {
        self.traps.drop_slots(index);
        let module = &mut self.traps.modules[index];
        for cover in self.copies.former_covers() {
            if module.mapped.range.contains(&cover.start) {
                cover.replace(&self.memory, &cover.original)?;
            }
        }
        module.lift_all(&self.memory, maps)?;
        module.plant(&self.memory, maps)
    }

    /// Puts code and semaphores back, for good. No thread may be in our code. One failure does not
    /// keep it from trying the rest.
    pub fn restore(&self) -> io::Result<()> {
        self.copies.allow_all_calls();
        let mut result = Ok(());
        for cover in self.copies.covers().chain(self.copies.former_covers()) {
            result = result.and(cover.replace(&self.memory, &cover.original));
        }
        for module in &self.traps.modules {
            result = result.and(module.restore(&self.memory));
        }
        result
    }

    /// Drops all that we know of a module that has been unmapped, and returns it.
    pub fn forget(&mut self, index: usize) -> ArmedModule {
        self.traps.drop_slots(index);
        let module = self.traps.modules.remove(index);
        self.copies.forget(&module.mapped.range);
        module
    }

    /// Whether the process has any mapping of ours.
    pub fn has_mappings(&self) -> bool {
        let mut modules = self.traps.modules.iter();
        self.copies.has_shared_memory() || modules.any(|module| !module.arena.is_empty())
    }

    /// The size of all our mappings in the process.
    pub fn mapped_bytes(&self) -> u64 {
        let modules = self.traps.modules.iter();
        let slots: u64 = modules.map(|module| module.arena.bytes_for_slots()).sum();
        slots + self.bytes_for_copies()
    }

    /// The size of those that `unmap_copies` removes.
    pub fn bytes_for_copies(&self) -> u64 {
        let modules = self.traps.modules.iter();
        let code: u64 = modules.map(|module| module.arena.bytes_for_copies()).sum();
        code + self.copies.shared_bytes()
    }

    /// Unmaps what only the rewrite engine needs, once the copies are out for good.
    pub fn unmap_copies(&mut self, injector: &mut Injector) -> io::Result<()> {
        self.copies.unmap_shared_memory(injector)?;
        for module in &mut self.traps.modules {
            module.arena.unmap_copies(injector)?;
        }
        Ok(())
    }

    /// Takes all our mappings out of the memory that the process has locked.
    pub fn unlock_all(&self, injector: &mut Injector) -> io::Result<()> {
        self.copies.unlock_shared_memory(injector)?;
        for module in &self.traps.modules {
            module.arena.unlock(injector)?;
        }
        Ok(())
    }

    /// Unmaps all memory of ours, once `restore` has succeeded.
    pub fn unmap_all(&mut self, injector: &mut Injector) -> io::Result<()> {
        self.copies.unmap_shared_memory(injector)?;
        for module in &self.traps.modules {
            module.arena.unmap(injector)?;
        }
        Ok(())
    }
}

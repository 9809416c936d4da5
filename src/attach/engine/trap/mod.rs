//! The trap engine, which users know as `--engine ptrace`: the thread stops at each hit.
//!
//! A site is a trap instruction that stays in place, so no thread can slip past it while another is
//! being served. The instruction that it displaced runs in a slot elsewhere, which is made at the
//! site's first hit from the bytes that are in memory then.
//!
//! The rewrite engine starts from the same traps, and keeps them where it cannot copy a function.

mod arena;
mod module;

pub use arena::{Arena, map_near};
pub use module::{ArmedModule, Unplanted};

use super::rewrite::{self, CodeMap};
use crate::arch::{LONGEST_INSTRUCTION, PAGE_BYTES};
use crate::attach::target::memory::Memory;
use crate::base::LoadBias;
use crate::dwarf::CfaRule;
use crate::probe::Armed;
use crate::trace::raw::STAMP;
use crate::vars::{Machine, plan::Plan};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::{io, rc::Rc, sync::Arc};

/// What is done at each hit of a site that is served by its trap.
pub struct TrapSite {
    pub armed: Armed,
    pub plan: Arc<Plan>,
    pub frame_rule: CfaRule,
    pub bias: LoadBias,
}

impl TrapSite {
    /// Appends the record of one hit, as a stub would have written it.
    pub fn record(&self, thread: &dyn Machine, ticks: u64, words: &mut Vec<u64>) {
        let has_capture = !self.plan.slots.is_empty();
        let tag = self.armed.site.tag(has_capture);
        words.extend([STAMP.into(), ticks]);
        words.push(u64::from(tag) | self.frame(thread) << 32);
        if has_capture {
            let length_at = words.len();
            words.push(0);
            self.plan.run(thread, self.bias, &[], words);
            words[length_at] = size_of_val(&words[length_at + 1..]) as u64;
        }
    }

    fn frame(&self, thread: &dyn Machine) -> u64 {
        let rule = self.frame_rule;
        let addr = thread.register(rule.reg).wrapping_add_signed(rule.offset);
        match rule.after_load {
            Some(addend) => thread
                .read_word(addr)
                .unwrap_or(addr)
                .wrapping_add_signed(addend),
            None => addr,
        }
    }
}

/// A site that has been hit, and where a thread goes on from it.
pub struct ServedTrap {
    pub site: TrapSite,
    pub slot: u64,
}

/// Why a site cannot be served.
pub enum SlotError {
    /// Its instruction is unknown, or cannot run at another address.
    Unmovable(String),
    Memory(io::Error),
}

/// The modules of one address space, with their traps and slots.
#[derive(Clone, Default)]
pub struct Traps {
    pub modules: Vec<ArmedModule>,
    /// By the address of the site.
    served: FxHashMap<u64, Rc<ServedTrap>>,
    /// By the address of the slot.
    slots: BTreeMap<u64, Rc<CodeMap>>,
    /// Sites whose trap was taken out at its first hit. Other threads may have run into it already.
    lifted: FxHashSet<u64>,
}

impl Traps {
    /// The index of the module around an address.
    pub fn module_at(&self, pc: u64) -> Option<usize> {
        let mut modules = self.modules.iter();
        modules.position(|module| module.mapped.range.contains(&pc))
    }

    /// The site at `pc` with the index of its module, if it has a trap.
    pub fn site_at(&self, pc: u64) -> Option<(usize, Armed)> {
        let index = self.module_at(pc)?;
        Some((index, self.modules[index].site_at(pc)?))
    }

    /// Whether a trap at this address is ours.
    pub fn has_trap_at(&self, pc: u64) -> bool {
        self.served.contains_key(&pc) || self.site_at(pc).is_some()
    }

    pub fn served_at(&self, pc: u64) -> Option<&Rc<ServedTrap>> {
        self.served.get(&pc)
    }

    pub fn is_lifted(&self, pc: u64) -> bool {
        self.lifted.contains(&pc)
    }

    /// The slot around an address.
    pub fn code_at(&self, addr: u64) -> Option<&CodeMap> {
        let (_, code) = self.slots.range(..=addr).next_back()?;
        if code.range.contains(&addr) {
            Some(code)
        } else {
            None
        }
    }

    /// Writes the slot of a site in the module at `index`, and serves the site from now on.
    pub fn serve(
        &mut self,
        memory: &Memory,
        index: usize,
        site: TrapSite,
    ) -> Result<Rc<ServedTrap>, SlotError> {
        let module = &mut self.modules[index];
        let pc = module.pc_of(site.armed.addr);
        // The next page may not be mapped, and then the instruction ends before it.
        let page_end = (pc + 1).next_multiple_of(PAGE_BYTES);
        let instruction = module
            .code_without_traps(memory, pc..pc + LONGEST_INSTRUCTION)
            .or_else(|_| module.code_without_traps(memory, pc..page_end))
            .map_err(SlotError::Memory)?;
        let Some(slot) = module.arena.take_slot() else {
            return Err(SlotError::Unmovable("no slot is left for it".to_owned()));
        };
        let (bytes, code) = rewrite::slot(&instruction, pc, slot)
            .map_err(|error| SlotError::Unmovable(error.to_string()))?;
        memory.write(slot, &bytes).map_err(SlotError::Memory)?;
        let served = Rc::new(ServedTrap { site, slot });
        self.slots.insert(slot, Rc::new(code));
        self.served.insert(pc, served.clone());
        Ok(served)
    }

    /// Takes out the trap of one site that cannot be served.
    pub fn lift(&mut self, memory: &Memory, index: usize, site: Armed) -> io::Result<()> {
        let module = &self.modules[index];
        module.lift(memory, &[site])?;
        self.lifted.insert(module.pc_of(site.addr));
        Ok(())
    }

    /// Forgets the slots of a module, so that each is made afresh. No thread may be in one.
    pub fn drop_slots(&mut self, index: usize) {
        let module = &mut self.modules[index];
        module.arena.free_slots();
        let range = &module.mapped.range;
        self.served.retain(|pc, _| !range.contains(pc));
        self.lifted.retain(|pc| !range.contains(pc));
        self.slots.retain(|&addr, _| !module.arena.contains(addr));
    }
}

//! The rewritten functions of one address space, and the memory that they share with us.

use crate::arch::PAGE_BYTES;
use crate::attach::engine::rewrite::{
    Area, CallLog, CodeMap, CopyPatch, FunctionCopy, ProgramPoint, SharedClock,
};
use crate::attach::target::inject::Injector;
use crate::attach::target::memory::Memory;
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;
use std::{io, ops::Range, rc::Rc};

/// One range of a promoted function's original code, and what we wrote over it.
pub struct Cover {
    pub start: u64,
    pub original: Vec<u8>,
    pub overlay: Vec<u8>,
    pub function: Rc<FunctionCopy>,
    /// The epoch from which on it was covered.
    since: u64,
}

impl Cover {
    pub fn range(&self) -> Range<u64> {
        self.start..self.start + self.original.len() as u64
    }

    /// Writes `bytes` in place of the overlay, in each page that still holds it. The program can
    /// drop or replace its code only in whole pages.
    pub fn replace(&self, memory: &Memory, bytes: &[u8]) -> io::Result<()> {
        let mut offset = 0;
        while offset < self.overlay.len() {
            let addr = self.start + offset as u64;
            let in_page = (PAGE_BYTES - addr % PAGE_BYTES) as usize;
            let part = offset..self.overlay.len().min(offset + in_page);
            if let Ok(found) = memory.bytes(addr..addr + part.len() as u64)
                && found == self.overlay[part.clone()]
            {
                memory.write(addr, &bytes[part.clone()])?;
            }
            offset = part.end;
        }
        Ok(())
    }
}

#[derive(Clone, Default)]
pub struct Copies {
    /// By the address of the copy.
    functions: BTreeMap<u64, Rc<FunctionCopy>>,
    /// By the address of the original.
    covers: BTreeMap<u64, Rc<Cover>>,
    /// Covers that were taken away. The program may have kept their bytes, and put them back.
    former_covers: Vec<Rc<Cover>>,
    /// The entries of functions that keep their traps.
    pub refused: FxHashSet<u64>,
    /// The number of promotions so far.
    epoch: u64,
    /// Why no function is promoted here, if that is so although the engine is `rewrite`.
    pub traps_only: Option<String>,
    pub clock: Option<Rc<SharedClock>>,
    /// Every area that is mapped, and those of them that no thread has.
    areas: Vec<Rc<Area>>,
    spare_areas: Vec<Rc<Area>>,
}

impl Copies {
    /// A forked child has all that its parent has, but the areas.
    pub fn forked(&self) -> Copies {
        Copies {
            areas: Vec::new(),
            spare_areas: Vec::new(),
            ..self.clone()
        }
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// The copy around an address.
    pub fn code_at(&self, addr: u64) -> Option<&CodeMap> {
        let (_, function) = self.functions.range(..=addr).next_back()?;
        let code = &function.code;
        if code.range.contains(&addr) {
            Some(code)
        } else {
            None
        }
    }

    /// The cover around an address of the original code.
    pub fn cover_at(&self, pc: u64) -> Option<&Cover> {
        let (_, cover) = self.covers.range(..=pc).next_back()?;
        if cover.range().contains(&pc) {
            Some(cover)
        } else {
            None
        }
    }

    pub fn covers_any_of(&self, range: &Range<u64>) -> bool {
        let last = self.covers.range(..range.end).next_back();
        last.is_some_and(|(_, cover)| cover.range().end > range.start)
    }

    /// Whether the code at `pc` was covered later than `epoch`.
    pub fn is_covered_since(&self, pc: u64, epoch: u64) -> bool {
        self.cover_at(pc).is_some_and(|cover| cover.since > epoch)
    }

    /// The covers that are in place.
    pub fn covers(&self) -> impl Iterator<Item = &Cover> {
        self.covers.values().map(Rc::as_ref)
    }

    pub fn former_covers(&self) -> impl Iterator<Item = &Cover> {
        self.former_covers.iter().map(Rc::as_ref)
    }

    /// Where a thread at this position goes on in a copy, if its function has one.
    pub fn continuation(&self, position: ProgramPoint) -> Option<u64> {
        self.cover_at(position.pc)?.function.continuation(position)
    }

    /// Writes a copy, and covers the original. No other thread of the space may be running.
    pub fn install(
        &mut self,
        memory: &Memory,
        function: FunctionCopy,
        patch: CopyPatch,
    ) -> io::Result<()> {
        let function = Rc::new(function);
        let at = function.code.range.start;
        memory.write(at, &patch.copy)?;
        self.functions.insert(at, function.clone());
        self.epoch += 1;
        for (text, overlay) in function.texts.iter().zip(patch.overlays) {
            debug_assert!(
                !self.covers_any_of(&text.range()),
                "covers must not overlap"
            );
            let cover = Rc::new(Cover {
                start: text.start,
                original: text.original.clone(),
                overlay,
                function: function.clone(),
                since: self.epoch,
            });
            self.covers.insert(cover.start, cover.clone());
            memory.write(cover.start, &cover.overlay)?;
        }
        Ok(())
    }

    /// Forgets every copy, once the originals are back and no thread is in one.
    pub fn clear(&mut self) {
        let covers = std::mem::take(&mut self.covers);
        self.former_covers.extend(covers.into_values());
        self.functions.clear();
        self.refused.clear();
    }

    /// Forgets the functions of a module that was unmapped.
    pub fn forget(&mut self, module: &Range<u64>) {
        let functions = &mut self.functions;
        for (_, cover) in self.covers.extract_if(module.clone(), |_, _| true) {
            functions.remove(&cover.function.code.range.start);
        }
        self.former_covers
            .retain(|cover| !module.contains(&cover.start));
        self.refused.retain(|entry| !module.contains(entry));
    }

    /// The area at this address.
    pub fn area_at(&self, base: u64) -> Option<&Area> {
        let found = self.areas.iter().find(|area| area.base == base);
        found.map(Rc::as_ref)
    }

    /// Whether this is the address of the selector in one of the areas.
    pub fn has_selector_at(&self, addr: u64) -> bool {
        self.areas
            .iter()
            .any(|area| CallLog(area).selector() == addr)
    }

    /// Keeps a thread that we could not stop from getting SIGSYS after we have left.
    pub fn allow_all_calls(&self) {
        for area in &self.areas {
            CallLog(area).allow_all();
        }
    }

    /// Whether the code at this address is a copy with stubs around its system calls.
    pub fn logs_calls_at(&self, addr: u64) -> bool {
        let last = self.functions.range(..=addr).next_back();
        last.is_some_and(|(_, copy)| copy.logs_calls && copy.code.range.contains(&addr))
    }

    pub fn add_area(&mut self, area: Area) -> Rc<Area> {
        let area = Rc::new(area);
        self.areas.push(area.clone());
        area
    }

    pub fn take_spare_area(&mut self) -> Option<Rc<Area>> {
        self.spare_areas.pop()
    }

    /// Keeps the area of a thread that no longer needs it for the next one that does.
    pub fn give_back(&mut self, area: Rc<Area>) {
        self.spare_areas.push(area);
    }

    /// For whenever the process may have made more memory readable.
    pub fn forget_bad_pages(&self) {
        for area in &self.areas {
            area.forget_bad_pages();
        }
    }

    /// For whenever guarded memory may have changed.
    pub fn forget_guarded_memory(&self) {
        for area in &self.areas {
            area.forget_guarded_memory();
        }
    }

    /// The size of the areas and the clock.
    pub fn shared_bytes(&self) -> u64 {
        let clock = if self.clock.is_some() { PAGE_BYTES } else { 0 };
        clock + self.areas.len() as u64 * Area::MAPPED_BYTES
    }

    pub fn unlock_shared_memory(&self, injector: &mut Injector) -> io::Result<()> {
        for area in &self.areas {
            area.unlock(injector)?;
        }
        if let Some(clock) = &self.clock {
            clock.unlock(injector)?;
        }
        Ok(())
    }

    pub fn has_shared_memory(&self) -> bool {
        self.clock.is_some() || !self.areas.is_empty()
    }

    /// Unmaps the areas and the clock. No thread may use them any more.
    pub fn unmap_shared_memory(&mut self, injector: &mut Injector) -> io::Result<()> {
        self.spare_areas.clear();
        for area in std::mem::take(&mut self.areas) {
            area.unmap(injector)?;
        }
        if let Some(clock) = self.clock.take() {
            clock.unmap(injector)?;
        }
        Ok(())
    }
}

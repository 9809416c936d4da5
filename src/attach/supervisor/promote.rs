//! Replacing a function's traps with a rewritten copy, at its first hit.

use super::Supervisor;
use super::space::{Covered, Loaded, Piece};
use super::task::Task;
use crate::attach::engine::rewrite::{
    Copied, Decoded, INT3, Patch, Position, Setting, SharedClock, Stubbed, Survey,
};
use crate::attach::sys::ptrace::{self, Registers};
use crate::attach::target::modules::frame_rule;
use crate::base::LinkAddr;
use crate::dwarf::{Body, Module};
use crate::probe::Armed;
use iced_x86::{Decoder, DecoderOptions, Mnemonic};
use std::{io, rc::Rc, sync::Arc};

/// Compilers align functions to this, with padding that we may use for jumps.
const FUNCTION_ALIGNMENT: u64 = 16;

/// Made once for each module, however many processes map it.
#[derive(Default)]
pub struct Surveys(Vec<(Arc<Module>, Survey)>);

impl Surveys {
    fn of(&mut self, module: &Arc<Module>) -> &Survey {
        let index = self
            .0
            .iter()
            .position(|(known, _)| Arc::ptr_eq(known, module))
            .unwrap_or_else(|| {
                self.0.push((module.clone(), Survey::of(module)));
                self.0.len() - 1
            });
        &self.0[index].1
    }
}

/// Why a function keeps its traps.
type Reason = Box<dyn std::error::Error>;

impl Supervisor<'_> {
    /// Returns whether the function around the site at `pc` now has a copy.
    pub(super) fn promote(&mut self, task: &Task, pc: u64) -> io::Result<bool> {
        let Some(index) = task.space.borrow().module_at(pc) else {
            return Ok(false);
        };
        let mut loaded = task.space.borrow().modules[index].clone();
        let Some(body) = loaded.mapped.module.body_at(loaded.linked(pc)) else {
            self.tally.fall_back(
                loaded.site_at(pc).as_slice(),
                "the bounds of the function are unknown",
            );
            return Ok(false);
        };
        let entry = loaded.pc_of(body.entry);
        if task.space.borrow().refused.contains(&entry) {
            return Ok(false);
        }
        let sites: Vec<Armed> = body
            .ranges
            .iter()
            .flat_map(|range| loaded.sites_in(range))
            .copied()
            .collect();
        let built = self.build(task, &mut loaded, body, &sites);
        task.space.borrow_mut().modules[index].arena = loaded.arena;
        match built {
            Ok((function, patch)) => self.install(task, function, &patch).map(|()| true),
            Err(reason) => {
                self.tally.fall_back(&sites, &reason.to_string());
                task.space.borrow_mut().refused.insert(entry);
                Ok(false)
            }
        }
    }

    fn build(
        &mut self,
        task: &Task,
        loaded: &mut Loaded,
        body: Body,
        sites: &[Armed],
    ) -> Result<(Copied, Patch), Reason> {
        if let Some(reason) = &task.space.borrow().traps_only {
            return Err(reason.as_str().into());
        }
        if sites.iter().any(|site| site.stopping) {
            return Err("a handler in the function must stop the thread".into());
        }
        if body
            .ranges
            .iter()
            .any(|range| loaded.sequences.overlap(range))
        {
            return Err("the function holds a restartable sequence".into());
        }
        let decoded = self.decode(task, loaded, body)?;
        let how = Setting {
            bias: loaded.mapped.bias,
            clock: self.clock_of(task)?,
            exact_time: self.needs.exact_time,
        };
        let stubbed = |site: &Armed| Stubbed {
            pc: loaded.pc_of(site.addr),
            site: site.site,
            plan: self.delivery.observer.plan(site.site),
            cfa: frame_rule(&loaded.mapped.module, site.addr),
        };
        let sites: Vec<Stubbed> = sites.iter().map(stubbed).collect();
        // The size is known only afterwards, so a copy that doesn't fit is built again.
        let (mut needed, arena, near) = (1, &mut loaded.arena, &loaded.mapped.range);
        loop {
            if arena
                .free_for_copies
                .end
                .saturating_sub(arena.free_for_copies.start)
                < needed
            {
                task.inject(&mut self.stops, |injector| {
                    arena.grow(injector, near, needed + FUNCTION_ALIGNMENT)
                })?;
            }
            let (function, patch) = decoded.copy(arena.free_for_copies.start, &sites, how)?;
            if function.code.range.end <= arena.free_for_copies.end {
                arena.free_for_copies.start =
                    function.code.range.end.next_multiple_of(FUNCTION_ALIGNMENT);
                return Ok((function, patch));
            }
            needed = patch.copy.len() as u64;
        }
    }

    fn decode(&mut self, task: &Task, loaded: &Loaded, mut body: Body) -> Result<Decoded, Reason> {
        let (space, module) = (task.space.borrow(), &loaded.mapped.module);
        let survey = self.surveys.of(module);
        let mut entries = body
            .landing_pads
            .take()
            .ok_or("the function's exception table cannot be read")?;
        for range in &mut body.ranges {
            let padding = [range.end..LinkAddr(range.end.0.next_multiple_of(FUNCTION_ALIGNMENT))];
            let unused = survey.ways_into(&padding).next().is_none()
                && loaded.sites_in(&padding[0]).is_empty();
            if unused && is_padding(module, &padding[0]) {
                range.end = padding[0].end;
            }
        }
        entries.extend(survey.ways_into(&body.ranges).chain([body.entry]));
        let mut texts = Vec::new();
        for range in &body.ranges {
            let (start, end) = (loaded.pc_of(range.start), loaded.pc_of(range.end));
            let overlaps = texts
                .last()
                .is_some_and(|(last, text): &(u64, Vec<u8>)| last + text.len() as u64 > start);
            if overlaps
                || space
                    .covered
                    .range(..end)
                    .next_back()
                    .is_some_and(|(_, other)| other.end > start)
            {
                return Err("the function overlaps another".into());
            }
            let original = module
                .bytes(range.clone())
                .ok_or("the function lies outside its file")?;
            let mut expected = original.to_vec();
            for site in loaded.sites_in(range) {
                expected[(site.addr.0 - range.start.0) as usize] = INT3;
            }
            if space.memory.bytes(start..end)? != expected {
                return Err("the function's code differs from its file".into());
            }
            let symbols = module.symbols();
            let inside = &symbols[symbols.partition_point(|symbol| symbol.addr < range.start)..];
            entries.extend(
                inside
                    .iter()
                    .map(|symbol| symbol.addr)
                    .take_while(|&addr| addr < range.end),
            );
            texts.push((start, original.to_vec()));
        }
        Ok(Decoded::new(
            texts,
            entries.into_iter().map(|addr| loaded.pc_of(addr)).collect(),
            body.compiled,
        )?)
    }

    fn clock_of(&mut self, task: &Task) -> io::Result<u64> {
        if let Some(clock) = &task.space.borrow().clock {
            return Ok(clock.addr);
        }
        let clock = Rc::new(task.inject(&mut self.stops, SharedClock::create)?);
        self.clocks.add(&clock);
        Ok(task.space.borrow_mut().clock.insert(clock).addr)
    }

    fn install(&mut self, task: &Task, function: Copied, patch: &Patch) -> io::Result<()> {
        // No thread may run in text while it changes.
        self.pause_others(task)?;
        let (function, space) = (Rc::new(function), &mut *task.space.borrow_mut());
        space.memory.write(function.code.range.start, &patch.copy)?;
        space
            .pieces
            .insert(function.code.range.start, Piece::Function(function.clone()));
        space.epoch += 1;
        for (text, overlay) in function.texts.iter().zip(&patch.overlays) {
            let covered = Covered {
                end: text.range().end,
                function: function.clone(),
                since: space.epoch,
            };
            space.covered.insert(text.start, covered);
            space.memory.write(text.start, overlay)?;
        }
        Ok(())
    }

    /// Keeps the space's other threads from running until their stops are handled. Those in system calls are left
    /// alone: they stop on their way out.
    pub(super) fn pause_others(&mut self, task: &Task) -> io::Result<()> {
        let others = self
            .tasks
            .values()
            .filter(|other| other.is_in(&task.space) && other.may_be_running());
        let mut running: Vec<i32> = others.map(|other| other.tid).collect();
        running.retain(|&tid| !self.stops.collect().has(tid) && ptrace::interrupt(tid).is_ok());
        for tid in running {
            let stop = self.stops.next_of(tid)?;
            self.stops.put_back(tid, stop);
        }
        Ok(())
    }

    /// Moves a stopped thread into the copy if its function was promoted since it last ran.
    pub(super) fn catch_up(&self, task: &mut Task, registers: &mut Registers) -> io::Result<()> {
        let (space, pc) = (task.space.borrow(), registers.rip);
        let seen = std::mem::replace(&mut task.epoch, space.epoch);
        if seen != space.epoch
            && space
                .covered_at(pc)
                .is_some_and(|covered| covered.since > seen)
        {
            registers.rip = space.continuation(Position { pc, fired: false });
            ptrace::set_pc(task.tid, registers.rip)?;
        }
        Ok(())
    }
}

fn is_padding(module: &Module, range: &std::ops::Range<LinkAddr>) -> bool {
    let filler =
        |next: iced_x86::Instruction| matches!(next.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
    module.symbol_at(range.start).is_none()
        && module.bytes(range.clone()).is_some_and(|bytes| {
            Decoder::new(64, bytes, DecoderOptions::NONE)
                .iter()
                .all(filler)
        })
}

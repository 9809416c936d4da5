//! The signals that our own code raises: traps at sites, and faults in stubs.

use super::clock;
use super::space::{Piece, Purpose, Trap};
use super::task::Task;
use super::{Next, Supervisor};
use crate::attach::Error;
use crate::attach::engine::rewrite;
use crate::attach::engine::rewrite::{Area, Position};
use crate::attach::sys::ptrace::{self, Registers, SignalInfo};
use crate::attach::target::memory::Stopped;
use crate::attach::target::modules::frame_rule;
use crate::base::LinkAddr;
use crate::trace::raw::{Batch, STAMP};
use crate::vars::Machine;
use std::{io, rc::Rc};

const LONGEST_INSTRUCTION: u64 = 15;

impl Supervisor<'_> {
    /// The thread has run into an `int3` of ours, just before its pc.
    pub(super) fn trapped(
        &mut self,
        task: &mut Task,
        mut registers: Registers,
    ) -> io::Result<Next> {
        registers.rip -= 1;
        let pc = registers.rip;
        let known = task.space.borrow().traps.get(&pc).cloned();
        // Whatever fails from here on, the thread must not resume in mid-instruction.
        let served = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            self.repair_signal(task, libc::SIGTRAP)?;
            match known.map_or_else(|| self.first_hit(task, pc), |trap| Ok(Some(trap)))? {
                Some(trap) => {
                    if task.skips_site.take() != Some(pc) {
                        self.serve(task, &trap, &registers);
                    }
                    Ok(trap.slot)
                }
                None => Ok(task
                    .space
                    .borrow()
                    .continuation(Position { pc, fired: false })),
            }
        }));
        task.epoch = task.space.borrow().epoch;
        ptrace::set_pc(task.tid, if let Ok(Ok(addr)) = served { addr } else { pc })?;
        served
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            .map(|_: u64| Next::Run(0))
    }

    /// Decides how a site is served. `None` means that the thread goes on in its function's copy.
    fn first_hit(&mut self, task: &mut Task, pc: u64) -> io::Result<Option<Rc<Trap>>> {
        let covered = task.space.borrow().covered_at(pc).cloned();
        if let Some(covered) = covered {
            if covered
                .function
                .continuation(Position { pc, fired: false })
                .is_none()
            {
                self.demote(task, "the program jumps into the middle of an instruction");
            }
            return Ok(None);
        }
        if matches!(self.failure, Some(Error::Panicked)) {
            // The thread is about to be let go from this pc.
            return Ok(None);
        }
        if self.rewrites() && self.promote(task, pc)? {
            return Ok(None);
        }
        self.make_slot(task, pc).map(Some)
    }

    fn make_slot(&mut self, task: &Task, pc: u64) -> io::Result<Rc<Trap>> {
        let space = &mut *task.space.borrow_mut();
        let unknown = || io::Error::other(format!("the trap at {pc:#x} has no site"));
        let index = space.module_at(pc).ok_or_else(unknown)?;
        let loaded = &mut space.modules[index];
        let (armed, slot) = loaded
            .site_at(pc)
            .zip(loaded.arena.take_slot())
            .ok_or_else(unknown)?;
        let (module, bias) = (&loaded.mapped.module, loaded.mapped.bias);
        let mut lengths = (1..=LONGEST_INSTRUCTION).rev();
        let bytes = lengths
            .find_map(|len| module.bytes(armed.addr..LinkAddr(armed.addr.0 + len)))
            .ok_or_else(unknown)?;
        let (bytes, code) = rewrite::slot(bytes, pc, slot).map_err(|error| {
            io::Error::other(format!(
                "at {:#x} in {}, {error}",
                armed.addr.0,
                module.path().display()
            ))
        })?;
        space.memory.write(slot, &bytes)?;
        let plan = self.delivery.observer.plan(armed.site);
        let trap = Rc::new(Trap {
            armed,
            plan,
            cfa: frame_rule(module, armed.addr),
            bias,
            slot,
        });
        space.pieces.insert(slot, Piece::Slot(Rc::new(code)));
        space.traps.insert(pc, trap.clone());
        Ok(trap)
    }

    fn serve(&mut self, task: &mut Task, trap: &Trap, registers: &Registers) {
        self.drain(task);
        let (thread, ticks) = (Stopped::new(task.tid, registers), clock::now());
        let frame = thread
            .register(trap.cfa.reg)
            .wrapping_add_signed(trap.cfa.offset);
        let captures = !trap.plan.slots.is_empty();
        let mut record = std::mem::take(&mut self.record);
        record.clear();
        record.extend([
            STAMP.into(),
            ticks,
            u64::from(trap.armed.site.tag(captures)) | frame << 32,
        ]);
        if captures {
            record.push(0);
            trap.plan.run(&thread, trap.bias, &[], &mut record);
            record[3] = (record.len() as u64 - 4) * 8;
        }
        if trap.armed.stopping {
            self.flush();
            let batch = Batch {
                words: &record,
                timebase: self.delivery.timebase,
            };
            self.delivery.observer.stopped(task.id, batch, &thread);
        } else {
            self.delivery.hits(task.id, &record);
        }
        self.clocks.advance(ticks);
        self.record = record;
    }

    /// A stub has faulted: it has no area yet, its buffer is full, or a plan met a wild pointer.
    pub(super) fn faulted(
        &mut self,
        task: &mut Task,
        mut registers: Registers,
        info: &SignalInfo,
    ) -> io::Result<Next> {
        self.repair_signal(task, info.number)?;
        let recovery = task
            .space
            .borrow()
            .code_at(registers.rip)
            .and_then(|code| code.recovery(registers.rip));
        match (&mut task.area, recovery) {
            (Some(area), Some(recovery)) => {
                // Only a page fault tells the address.
                if info.code != libc::SI_KERNEL {
                    area.note_bad_page(info.addr);
                }
                registers.rip = recovery;
            }
            (Some(area), None) if area.is_guard(info.addr) => {
                self.drain(task);
                let space = task.space.borrow();
                let position = space.roll_back(&mut registers, task.area.as_ref());
                registers.rip = space.continuation(position);
                task.area.iter().for_each(Area::rewind);
            }
            (Some(_), None) => {
                self.demote(task, "the program forbids an instruction that stubs use")
            }
            (None, _) => match self.find_area(task) {
                Ok(area) => {
                    (registers.gs_base, task.stamps_seen) = (area.base, area.stamps());
                    task.area = Some(area);
                }
                Err(error) => {
                    self.demote(task, &format!("a thread cannot be given a buffer: {error}"))
                }
            },
        }
        ptrace::set_registers(task.tid, &registers)?;
        Ok(Next::Run(0))
    }

    fn find_area(&mut self, task: &Task) -> io::Result<Area> {
        let spare = task.space.borrow_mut().spare_areas.pop();
        let area = spare.map_or_else(|| task.inject(&mut self.stops, Area::create), Ok)?;
        area.rewind();
        area.forget_bad_pages();
        Ok(area)
    }

    /// Has the task's whole space go back to traps.
    pub(super) fn demote(&mut self, task: &Task, reason: &str) {
        task.space
            .borrow_mut()
            .traps_only
            .get_or_insert_with(|| reason.to_owned());
        self.gather(&task.space, Purpose::Demote);
    }
}

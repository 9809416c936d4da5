//! What the rewrite engine's stubs need of the supervisor, and keeping them out of the program's sight.
//!
//! A stub faults whenever it cannot go on by itself. `engine::rewrite` lists the cases.

use super::task::{Next, Task};
use super::tracer::Tracer;
use super::traps::{repair_signal, trap_site};
use crate::arch::{self, PAGE_BYTES, Registers};
use crate::attach::engine::rewrite::{Area, ProgramPoint};
use crate::attach::sys::ptrace::{self, SignalInfo};
use crate::attach::target::guarded::PageAccess;
use crate::attach::target::stops::is_gone;
use crate::probe::Syscall;
use std::{io, rc::Rc};

/// How many pages of one read are looked at for the stubs. The largest chunk lies in three.
const MOST_SAFE_PAGES: usize = 3;

/// Handles a thread that has faulted in a stub.
pub fn faulted(
    tracer: &mut Tracer,
    task: &mut Task,
    mut registers: Registers,
    info: &SignalInfo,
) -> io::Result<Next> {
    repair_signal(tracer, task, info.number)?;
    if registers.area_base() != task.area.as_ref().map_or(0, |area| area.base) {
        let mut space = task.space.borrow_mut();
        space.fall_back_to_traps(arch::AREA_REGISTER_IS_TAKEN);
        return Ok(Next::Run(0));
    }
    let Some(area) = task.area.clone() else {
        give_area(tracer, task, &mut registers)?;
        return Ok(Next::Run(0));
    };
    let pc = registers.pc();
    let (is_guard_stop, recovery) = match task.space.borrow().patcher.code_at(pc) {
        Some(code) => (code.is_guard_stop(pc), code.recovery(pc)),
        None => (false, None),
    };
    // The program has had the processor check alignment, which plans do not observe.
    let is_misaligned = info.number == libc::SIGBUS && info.code == libc::BUS_ADRALN;

    if is_guard_stop && !area.knows_guarded_memory() {
        let ranges = task.memory().guarded.borrow_mut().ranges(task.tid);
        area.set_guarded_memory(&ranges);
        restart_stub(tracer, task, &mut registers);
    } else if is_guard_stop {
        note_safe_pages(task, &area);
        record_in_place_of_stub(tracer, task, &mut registers);
    } else if is_misaligned {
        record_in_place_of_stub(tracer, task, &mut registers);
    } else if let Some(recovery) = recovery {
        // Only a page fault tells the address.
        if info.code != libc::SI_KERNEL {
            area.note_bad_page(info.addr);
        }
        registers.set_pc(recovery);
    } else if area.is_guard(info.addr) {
        restart_stub(tracer, task, &mut registers);
    } else {
        let reason = "the program forbids an instruction that stubs use";
        task.space.borrow_mut().fall_back_to_traps(reason);
    }
    ptrace::set_registers(task.tid, &registers)?;
    Ok(Next::Run(0))
}

fn restart_stub(tracer: &mut Tracer, task: &Task, registers: &mut Registers) {
    tracer.output.abandon_stub(task);
    let patcher = &task.space.borrow().patcher;
    let point = patcher.roll_back(registers);
    registers.set_pc(patcher.continuation(point));
}

/// Abandons the stub that the thread is in, records its hit as at a trap, and goes on behind it.
fn record_in_place_of_stub(tracer: &mut Tracer, task: &Task, registers: &mut Registers) {
    tracer.output.abandon_stub(task);
    let point = task.space.borrow().patcher.roll_back(registers);
    let found = task.space.borrow().patcher.traps.site_at(point.pc);
    if let Some((index, armed)) = found
        && !point.fired
    {
        let site = trap_site(
            tracer,
            &task.space.borrow().patcher.traps.modules[index],
            armed,
        );
        tracer
            .output
            .hit(task, &site, registers, &mut tracer.others);
    }
    let next = ProgramPoint::after_site(point.pc);
    registers.set_pc(task.space.borrow().patcher.continuation(next));
}

/// Spares a stub the next stop at the same guarded pages, if the program has touched them.
fn note_safe_pages(task: &Task, area: &Area) {
    let memory = task.memory();
    let read = area.wanted_read();
    let pages = (read.start - read.start % PAGE_BYTES..read.end).step_by(PAGE_BYTES as usize);
    for page in pages.take(MOST_SAFE_PAGES) {
        if memory.guarded.borrow_mut().access(task.tid, page) == PageAccess::Safe {
            area.note_safe_page(page);
        }
    }
}

/// Gives a thread its area, or has the space go back to traps.
fn give_area(tracer: &mut Tracer, task: &mut Task, registers: &mut Registers) -> io::Result<()> {
    let area = match find_area(tracer, task) {
        Ok(area) => area,
        Err(error) if is_gone(&error) => return Err(error),
        Err(error) => {
            let reason = format!("a thread cannot be given a buffer: {error}");
            task.space.borrow_mut().fall_back_to_traps(&reason);
            return Ok(());
        }
    };
    tracer.output.start_afresh(task.id, &area);
    area.forget_bad_pages();
    registers.set_area_base(area.base);
    task.stamps_seen = area.stamps();
    task.area = Some(area);
    ptrace::set_registers(task.tid, registers)
}

fn find_area(tracer: &mut Tracer, task: &Task) -> io::Result<Rc<Area>> {
    if let Some(spare) = task.space.borrow_mut().patcher.copies.take_spare_area() {
        return Ok(spare);
    }
    let area = task.injectable(&mut tracer.stops).inject(Area::create)?;
    Ok(task.space.borrow_mut().patcher.copies.add_area(area))
}

/// At the exit of a call that has succeeded with `result`.
pub fn after_syscall(
    task: &Task,
    call: &Syscall,
    result: u64,
    registers: &Registers,
) -> io::Result<()> {
    let number = call.number as i64;
    let patcher = &task.space.borrow().patcher;
    let guarded = &mut patcher.memory.guarded.borrow_mut();
    if guarded.after_syscall(task.tid, number, &call.arguments, result) {
        patcher.copies.forget_guarded_memory();
    }
    // A program that asks for the area register is told what that would hold without us.
    if let Some(addr) = arch::area_register_report(number, &call.arguments)
        && patcher.copies.area_at(registers.area_base()).is_some()
    {
        patcher.memory.write(addr, &0u64.to_ne_bytes())?;
    }
    Ok(())
}

/// For a thread that single-steps itself, and has come to `pc`: whether the instruction that it has
/// just run was ours, so that the program must not hear of the step.
///
/// Each step in a stub would cost a stop, so the process goes back to traps.
pub fn is_step_of_ours(task: &Task, pc: u64) -> bool {
    let mut space = task.space.borrow_mut();
    if space.patcher.copies.traps_only.is_none() {
        space.fall_back_to_traps("the program single-steps itself");
    }
    if let Some(code) = space.patcher.code_at(pc) {
        return !code.ends_program_step(pc);
    }
    // Only a jump of ours leads to a call that was kept in the cover.
    let cover = space.patcher.copies.cover_at(pc);
    cover.is_some_and(|cover| cover.function.position_in_overlay(pc).fired)
}

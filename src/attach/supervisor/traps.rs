//! Traps at sites: serving a hit, and deciding at the first how the site is served.

use super::rescue::{self, TrapInHand};
use super::task::{Next, Task};
use super::tracer::Tracer;
use crate::arch::{self, Reg, Registers};
use crate::attach::engine::promote::Promotion;
use crate::attach::engine::rewrite::{
    CopyOptions, CopyPatch, CopyRefusal, CopySite, FunctionCopy, ProgramPoint, SharedClock,
};
use crate::attach::engine::trap::{ArmedModule, ServedTrap, SlotError, TrapSite};
use crate::attach::sys::ptrace;
use crate::attach::target::modules::frame_rule;
use crate::base::LinkAddr;
use crate::probe::Armed;
use crate::trace::steps::ForcedChange;
use std::{io, rc::Rc};
use tracing::{debug, trace};

/// Puts back what the kernel changed when our code raised `signal`.
pub fn repair_signal(tracer: &mut Tracer, task: &Task, signal: i32) -> io::Result<()> {
    let Some(action) = task.process.borrow().actions.of(signal) else {
        return Ok(());
    };
    let was_blocked = task.blocks(signal);
    if was_blocked {
        ptrace::set_signal_mask(task.tid, task.mask)?;
    }
    if action.is_ignored() || (was_blocked && action.has_handler()) {
        task.injectable(&mut tracer.stops)
            .inject(|injector| action.install(injector, signal))?;
    }
    Ok(())
}

/// The thread has just run a trap of ours.
pub fn trapped(tracer: &mut Tracer, task: &mut Task, mut registers: Registers) -> io::Result<Next> {
    let pc = arch::trap_before(registers.pc());
    registers.set_pc(pc);
    trace!(tid = task.tid, pc = format_args!("{pc:#x}"), "a trap");
    rescue::set_trap_in_hand(Some(TrapInHand { tid: task.tid, pc }));
    let goes_on_at = serve(tracer, task, &registers);
    task.epoch = task.space.borrow().patcher.copies.epoch();
    // Whatever has failed, the thread must not resume in the middle of an instruction.
    let moved = ptrace::set_pc(task.tid, *goes_on_at.as_ref().unwrap_or(&pc));
    rescue::set_trap_in_hand(None);
    goes_on_at.and(moved)?;
    Ok(Next::Run(0))
}

/// Records the hit, unless a copy will. Returns the address at which the thread goes on.
fn serve(tracer: &mut Tracer, task: &mut Task, registers: &Registers) -> io::Result<u64> {
    let pc = registers.pc();
    repair_signal(tracer, task, libc::SIGTRAP)?;
    let has_fired = task.skips_site.take() == Some(pc);
    let mut trap = task.space.borrow().patcher.traps.served_at(pc).cloned();
    if trap.is_none() {
        trap = first_hit(tracer, task, pc)?;
    }
    let Some(trap) = trap else {
        let position = ProgramPoint {
            pc,
            fired: has_fired,
        };
        return Ok(task.space.borrow().patcher.continuation(position));
    };
    if !has_fired {
        let others = &mut tracer.others;
        tracer.output.hit(task, &trap.site, registers, others);
        match tracer.output.observer().take_forced_change() {
            Some(ForcedChange::GoTo(addr)) => return Ok(addr.loaded_at(trap.site.bias).0),
            Some(ForcedChange::Register { number, value }) => {
                let mut changed = *registers;
                changed.set(Reg(number), value);
                ptrace::set_registers(task.tid, &changed)?;
            }
            None => {}
        }
    }
    Ok(trap.slot)
}

/// Decides how the site at `pc` is served. `None` means that it is not by its trap.
fn first_hit(tracer: &mut Tracer, task: &Task, pc: u64) -> io::Result<Option<Rc<ServedTrap>>> {
    let mut space = task.space.borrow_mut();
    let patcher = &mut space.patcher;
    if patcher.copies.cover_at(pc).is_some() {
        if patcher
            .copies
            .continuation(ProgramPoint { pc, fired: false })
            .is_none()
        {
            space.fall_back_to_traps("the program jumps into the middle of an instruction");
        }
        return Ok(None);
    }
    if patcher.traps.is_lifted(pc) {
        return Ok(None);
    }
    let Some((index, armed)) = patcher.traps.site_at(pc) else {
        return Err(io::Error::other(format!("the trap at {pc:#x} has no site")));
    };
    patcher.traps.modules[index].was_hit = true;
    let module = patcher.traps.modules[index].clone();
    // A copy would be taken out again at once, and the code may be changing.
    let is_changing = space.gathering.is_some() && space.patcher.copies.traps_only.is_none();
    // Only a stop puts a hit in its place among the lines of a script.
    let may_promote = tracer.rewrites() && !is_changing && space.agent.is_none();
    // Reading debug info may run out of memory, and the rescue then needs the space.
    drop(space);
    if may_promote && promote(tracer, task, module.clone(), CopyReason::Site(armed))? {
        return Ok(None);
    }
    make_slot(tracer, task, index, &module, armed)
}

/// What the interpreter needs to record a hit of the site.
pub fn trap_site(tracer: &mut Tracer, module: &ArmedModule, armed: Armed) -> TrapSite {
    TrapSite {
        armed,
        plan: tracer.output.observer().plan(armed.site),
        frame_rule: frame_rule(&module.mapped.module, armed.addr),
        bias: module.mapped.bias,
    }
}

fn make_slot(
    tracer: &mut Tracer,
    task: &Task,
    index: usize,
    module: &ArmedModule,
    armed: Armed,
) -> io::Result<Option<Rc<ServedTrap>>> {
    let site = trap_site(tracer, module, armed);
    let patcher = &mut task.space.borrow_mut().patcher;
    match patcher.traps.serve(&patcher.memory, index, site) {
        Ok(trap) => Ok(Some(trap)),
        Err(SlotError::Memory(error)) => Err(error),
        Err(SlotError::Unmovable(reason)) => {
            debug!(
                addr = format_args!("{:#x}", armed.addr.0),
                reason, "a site is skipped"
            );
            patcher.traps.lift(&patcher.memory, index, armed)?;
            tracer.output.tally.skip(&[armed], &reason);
            Ok(None)
        }
    }
}

/// Why a function is copied.
#[derive(Clone, Copy)]
enum CopyReason {
    /// This site of it has been hit.
    Site(Armed),
    /// It makes system calls that could be logged, at this address.
    Calls(LinkAddr),
}

/// Copies the function that has made a system call and goes on at `pc`. Returns whether it has done so.
pub fn promote_for_calls(tracer: &mut Tracer, task: &Task, pc: u64) -> io::Result<bool> {
    let module = {
        let patcher = &task.space.borrow().patcher;
        match patcher.traps.module_at(pc) {
            Some(index) => patcher.traps.modules[index].clone(),
            None => return Ok(false),
        }
    };
    // Go's runtime inspects the pc of each thread.
    if module.mapped.module.is_go() {
        return Ok(false);
    }
    let addr = module.linked(pc);
    promote(tracer, task, module, CopyReason::Calls(addr))
}

/// Returns whether the function now has a copy.
fn promote(
    tracer: &mut Tracer,
    task: &Task,
    mut module: ArmedModule,
    why: CopyReason,
) -> io::Result<bool> {
    let (CopyReason::Site(Armed { addr, .. }) | CopyReason::Calls(addr)) = why;
    let Some(mut body) = module.mapped.module.body_at(addr) else {
        if let CopyReason::Site(site) = why {
            let reason = "the bounds of the function are unknown";
            tracer.output.tally.fall_back(&[site], reason);
        }
        return Ok(false);
    };
    // The C library's formatting functions take the addresses of their labels, and its assembly has no
    // tables among its code. Without their steps, no value could be followed through `printf`.
    body.compiled |= tracer.needs.steps && module.mapped.module.is_runtime();
    let entry = module.pc_of(body.entry);
    if task.space.borrow().patcher.copies.refused.contains(&entry) {
        return Ok(false);
    }
    let mut sites = Vec::new();
    for range in &body.ranges {
        sites.extend_from_slice(module.sites_in(range));
    }
    let examined = {
        let patcher = &task.space.borrow().patcher;
        Promotion::examine(&patcher.memory, &patcher.copies, &module, body, &sites)
    };
    let generated =
        examined.and_then(|function| generate(tracer, task, &mut module, &function, &sites, why));
    {
        // The arena may have grown, even if the copy has failed.
        let traps = &mut task.space.borrow_mut().patcher.traps;
        if let Some(index) = traps.module_at(entry) {
            traps.modules[index].arena = module.arena;
        }
    }
    let entry_text = format_args!("{entry:#x}");
    match generated {
        Ok((function, patch)) => {
            debug!(pid = task.pid, entry = entry_text, "a function is promoted");
            tracer.pause_others(task)?;
            let patcher = &mut task.space.borrow_mut().patcher;
            patcher.copies.install(&patcher.memory, function, patch)?;
            Ok(true)
        }
        Err(reason) => {
            debug!(pid = task.pid, entry = entry_text, %reason, "a function keeps its traps");
            tracer.output.tally.fall_back(&sites, &reason.to_string());
            let mut space = task.space.borrow_mut();
            space.patcher.copies.refused.insert(entry);
            if let Some(CopyRefusal::UsesAreaRegister) = reason.downcast_ref() {
                space.fall_back_to_traps(arch::AREA_REGISTER_IS_TAKEN);
            }
            Ok(false)
        }
    }
}

fn generate(
    tracer: &mut Tracer,
    task: &Task,
    module: &mut ArmedModule,
    function: &Promotion,
    sites: &[Armed],
    why: CopyReason,
) -> Result<(FunctionCopy, CopyPatch), Box<dyn std::error::Error>> {
    let options = CopyOptions {
        bias: module.mapped.bias,
        clock: clock_address(tracer, task)?,
        exact_time: tracer.needs.exact_time,
        steps: tracer.needs.steps,
        logs_calls: matches!(why, CopyReason::Calls(_)),
    };
    // With steps, a site only brings about the copy.
    let sites = if options.steps { &[] } else { sites };
    let mut stubs = Vec::with_capacity(sites.len());
    for site in sites {
        let plan = tracer.output.observer().plan(site.site);
        let Some(cells) = tracer.output.shadow_layout().assign(site.site, &plan) else {
            return Err("a line of the function has too many variables".into());
        };
        stubs.push(CopySite {
            pc: module.pc_of(site.addr),
            site: site.site,
            cells: cells.to_vec(),
            plan,
            cfa: frame_rule(&module.mapped.module, site.addr),
        });
    }
    let mut thread = task.injectable(&mut tracer.stops);
    function.generate(
        &stubs,
        options,
        &mut module.arena,
        &module.mapped.range,
        &mut thread,
    )
}

/// The address of the space's clock, which is mapped for its first copy.
fn clock_address(tracer: &mut Tracer, task: &Task) -> io::Result<u64> {
    if let Some(clock) = &task.space.borrow().patcher.copies.clock {
        return Ok(clock.addr);
    }
    let clock = Rc::new(
        task.injectable(&mut tracer.stops)
            .inject(SharedClock::create)?,
    );
    tracer.output.clocks.add(&clock);
    let addr = clock.addr;
    task.space.borrow_mut().patcher.copies.clock = Some(clock);
    Ok(addr)
}

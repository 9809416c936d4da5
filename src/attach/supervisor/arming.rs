//! Keeping a space's traps in step with the modules that it has mapped.

use super::agents;
use super::space::MappedFiles;
use super::task::Task;
use super::tracer::Tracer;
use crate::attach::engine::trap::{Arena, ArmedModule, Unplanted};
use crate::attach::sys::maps::maps_within;
use crate::attach::target::modules::{Mapped, ModuleChanges, overlap};
use crate::attach::target::rseq::IN_SEQUENCE;
use crate::attach::target::stops::is_gone;
use crate::base::procfs::{self, Map};
use crate::base::remark;
use crate::dwarf::Module;
use crate::probe::Armed;
use crate::trace::note::Note;
use std::io;
use std::sync::Arc;
use tracing::debug;

const CHANGED: &str = "the code differs from its file, as under another tracer's breakpoint";
const WRITABLE: &str = "the program has made the code writable, or shares it";

/// Forgets the modules that are gone, and arms the new ones. Returns the process's mappings.
pub fn update_modules(tracer: &mut Tracer, task: &mut Task) -> io::Result<Vec<Map>> {
    let engine = if tracer.rewrites() {
        "rewrite"
    } else {
        "ptrace"
    };
    tracer.output.tally.engine = Some(engine);
    let maps = procfs::maps(task.tid)?;
    let changes = {
        let space = task.space.borrow();
        let modules = space.patcher.traps.modules.iter();
        let known: Vec<&Mapped> = modules.map(|module| &module.mapped).collect();
        ModuleChanges::find(task.tid, &maps, &known, tracer.loader)
    };
    task.space.borrow_mut().mapped_files = MappedFiles::of(&maps);
    for start in changes.gone {
        unload(tracer, task, start);
    }
    for warning in changes.warnings {
        tracer.output.tally.warn(warning);
    }
    add_modules(tracer, task, changes.new, &maps)?;
    task.has_scattered_code = false;
    // What another thread has mapped may be a load that is still under way.
    if let Some(addr) = task.new_code.take() {
        for partial in changes.partial {
            if partial.range.contains(&addr) {
                report_partial(tracer, task, &partial.module);
            }
        }
    }
    Ok(maps)
}

/// Arms the module that a loader has just mapped around `addr`, without a look at the other mappings, of which a
/// program with many libraries has thousands. Returns false, and does nothing, unless the case is that plain.
pub fn add_one_module(tracer: &mut Tracer, task: &mut Task, addr: u64) -> io::Result<bool> {
    let space = task.space.borrow();
    let Some(range) = space
        .mapped_files
        .around(addr)
        .filter(|_| !task.has_scattered_code)
    else {
        return Ok(false);
    };
    let mut known = space.patcher.traps.modules.iter();
    if known.any(|module| overlap(&module.mapped.range, &range)) {
        return Ok(false);
    }
    drop(space);
    let Ok(maps) = maps_within(task.tid, &range) else {
        return Ok(false);
    };
    let changes = ModuleChanges::find(task.tid, &maps, &[], tracer.loader);
    if changes.new.len() != 1 || !changes.partial.is_empty() || !changes.warnings.is_empty() {
        return Ok(false);
    }
    task.new_code = None;
    add_modules(tracer, task, changes.new, &maps)?;
    Ok(true)
}

fn add_modules(
    tracer: &mut Tracer,
    task: &mut Task,
    new: Vec<Mapped>,
    maps: &[Map],
) -> io::Result<()> {
    if new.is_empty() {
        return Ok(());
    }
    for mapped in new {
        tracer.output.note(task, mapped.note());
        agents::meet_module(tracer, task, &mapped);
        arm(tracer, task, mapped, maps)?;
    }
    agents::load_if_ready(tracer, task)
}

fn unload(tracer: &mut Tracer, task: &Task, start: u64) {
    let Some(index) = task.space.borrow().patcher.traps.module_at(start) else {
        return;
    };
    let module = task.space.borrow_mut().patcher.forget(index);
    debug!(pid = task.pid, path = ?module.mapped.module.path(), "a module is unloaded");
    if !module.arena.is_empty() {
        // At worst some addresses stay taken.
        let _ = task
            .injectable(&mut tracer.stops)
            .inject(|injector| module.arena.unmap(injector));
    }
    tracer.output.note(task, Note::Unload { start });
}

/// Says that code which has sites elsewhere in the process can now run without them.
fn report_partial(tracer: &mut Tracer, task: &Task, module: &Arc<Module>) {
    let has_sites =
        |armed: &ArmedModule| Arc::ptr_eq(&armed.mapped.module, module) && !armed.wanted.is_empty();
    if task
        .space
        .borrow()
        .patcher
        .traps
        .modules
        .iter()
        .any(has_sites)
    {
        let warning = format!(
            "process {} has mapped a part of {} a second time, and what runs there is not traced",
            task.pid,
            module.path().display()
        );
        tracer.output.note_gap(task, warning);
    }
}

fn arm(tracer: &mut Tracer, task: &Task, mapped: Mapped, maps: &[Map]) -> io::Result<()> {
    let mut module = ArmedModule::new(mapped);
    let sites = choose_sites(tracer, task, &module);
    let path = module.mapped.module.path().display().to_string();
    debug!(pid = task.pid, path, sites = sites.len(), "arming a module");
    let visible_sites = sites.iter().filter(|site| !site.internal).count();
    if !sites.is_empty() {
        let range = &module.mapped.range;
        let arena = task
            .injectable(&mut tracer.stops)
            .inject(|injector| Arena::with_slots(injector, range, sites.len()));
        match arena {
            Ok(arena) => {
                module.arena = arena;
                module.wanted = sites.into();
            }
            Err(error) if is_gone(&error) => {}
            Err(error) => {
                let reason = format!("{path} cannot be armed: {error}");
                tracer.output.tally.skip(&sites, &reason);
            }
        }
    }
    let has_sites = !module.wanted.is_empty();
    let is_go = has_sites && module.mapped.module.is_go();

    // The module is on the books before memory changes, so that even a failed write is undone.
    let (unplanted, misplaced) = {
        let patcher = &mut task.space.borrow_mut().patcher;
        if is_go {
            let reason = "Go's runtime inspects the pc of each thread";
            patcher.copies.traps_only = Some(reason.to_owned());
        }
        let module = patcher.traps.modules.push_mut(module);
        let unplanted = module.plant(&patcher.memory, maps)?;
        (unplanted, module.raise_semaphores(&patcher.memory, maps)?)
    };
    let tally = &mut tracer.output.tally;
    tally.skip(&unplanted.changed, CHANGED);
    tally.skip(&unplanted.writable, WRITABLE);
    tally.skip(
        &misplaced,
        "the mark's semaphore is not in its module's memory",
    );
    if has_sites && tracer.options.verbose {
        let pid = task.pid;
        remark(format_args!(
            "process {pid}: {visible_sites} sites in {path}"
        ));
    }
    Ok(())
}

/// The sites that the observer wants in a module and that can take a trap, by rising address.
fn choose_sites(tracer: &mut Tracer, task: &Task, armed: &ArmedModule) -> Vec<Armed> {
    let Mapped { module, bias, .. } = &armed.mapped;
    let about = &task.process.borrow().described.about;
    let observer = tracer.output.observer();
    let mut sites = if task.space.borrow().agent.is_some() {
        observer.sites_beside_script(about, module).to_vec()
    } else {
        observer.sites(about, module, *bias).to_vec()
    };
    sites.retain(|site| !tracer.dropped_sites.contains(&site.site));
    sites.sort_by_key(|site| site.addr);

    let code: Vec<_> = armed.mapped.code_ranges().collect();
    let is_outside = |site: &mut Armed| {
        let pc = armed.pc_of(site.addr);
        !code
            .iter()
            .any(|code| overlap(code, &(pc..pc.saturating_add(1))))
    };
    let outside: Vec<Armed> = sites.extract_if(.., is_outside).collect();
    let is_forbidden = |site: &mut Armed| armed.sequences.forbid_trap_at(module, site.addr);
    let forbidden: Vec<Armed> = sites.extract_if(.., is_forbidden).collect();
    let tally = &mut tracer.output.tally;
    tally.skip(
        &outside,
        "the debug info puts the site outside the module's code",
    );
    tally.skip(&forbidden, IN_SEQUENCE);
    sites
}

/// Plants the traps of each stale module afresh. Every task of the space must be parked, and the
/// copies be out.
pub fn replant(tracer: &mut Tracer, task: &mut Task) -> io::Result<()> {
    let is_stale = |module: &ArmedModule| module.is_stale;
    if !task
        .space
        .borrow()
        .patcher
        .traps
        .modules
        .iter()
        .any(is_stale)
    {
        return Ok(());
    }
    let maps = update_modules(tracer, task)?;
    loop {
        let mut space = task.space.borrow_mut();
        let Some(index) = space.patcher.traps.modules.iter().position(is_stale) else {
            return Ok(());
        };
        let wanted = &mut space.patcher.traps.modules[index].wanted;
        let is_kept = |site: &&Armed| !tracer.dropped_sites.contains(&site.site);
        *wanted = wanted.iter().filter(is_kept).copied().collect();
        let unplanted = space.patcher.replant(index, &maps)?;
        let module = &space.patcher.traps.modules[index];
        let path = module.mapped.module.path().display().to_string();
        let is_relocation = module.is_being_relocated();
        drop(space);
        debug!(pid = task.pid, path, "planted its traps afresh");
        if !is_relocation {
            report_unplanted(tracer, task, &path, &unplanted);
        }
    }
}

fn report_unplanted(tracer: &mut Tracer, task: &Task, path: &str, unplanted: &Unplanted) {
    let pid = task.pid;
    if !unplanted.writable.is_empty() {
        let warning = format!(
            "process {pid} has made code of {path} writable, and it is not traced while it is so"
        );
        tracer.output.note_gap(task, warning);
    }
    if !unplanted.changed.is_empty() {
        let warning = format!(
            "process {pid} has changed code of {path}, and some lines are no longer traced"
        );
        tracer.output.note_gap(task, warning);
    }
}

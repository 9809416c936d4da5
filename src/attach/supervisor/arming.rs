//! Planting traps in modules as they are mapped.

use super::Supervisor;
use super::arena::Arena;
use super::space::{Loaded, add_to_semaphore};
use super::task::Task;
use crate::attach::engine::rewrite::INT3;
use crate::attach::target::modules;
use crate::attach::target::modules::Mapped;
use crate::attach::target::rseq::{IN_SEQUENCE, Sequences};
use crate::base::procfs;
use crate::probe::{Armed, Engine};
use crate::trace::note::Note;
use std::collections::BTreeSet;
use std::{io, rc::Rc};

impl Supervisor<'_> {
    pub(super) fn rewrites(&self) -> bool {
        self.options.engine != Engine::Ptrace
    }

    /// Brings the task's space up to date with what is mapped. Returns the note of all mappings.
    pub(super) fn arm_modules(&mut self, task: &mut Task) -> io::Result<Note> {
        self.tally.engine = Some(if self.rewrites() { "rewrite" } else { "ptrace" });
        let maps = procfs::maps(task.tid)?;
        loop {
            let gone = task
                .space
                .borrow()
                .modules
                .iter()
                .position(|loaded| !loaded.mapped.is_in(&maps));
            let Some(index) = gone else { break };
            let loaded = task.space.borrow_mut().forget(index);
            if !loaded.arena.is_empty() {
                // At worst some addresses stay taken.
                let _ = task.inject(&mut self.stops, |injector| loaded.arena.unmap(injector));
            }
            self.note(
                task,
                Note::Unload {
                    start: loaded.mapped.range.start,
                },
            );
        }
        let mut warnings = Vec::new();
        let new = {
            let space = task.space.borrow();
            let known: Vec<&Mapped> = space.modules.iter().map(|loaded| &loaded.mapped).collect();
            modules::discover(task.tid, &maps, &known, self.loader, &mut warnings)
        };
        warnings
            .into_iter()
            .for_each(|warning| self.tally.warn(warning));
        for mapped in new {
            self.note(task, mapped.note());
            self.arm(task, mapped)?;
        }
        Ok(modules::mappings_note(&maps))
    }

    fn arm(&mut self, task: &Task, mapped: Mapped) -> io::Result<()> {
        let mut sites = self
            .delivery
            .observer
            .sites(&task.process.borrow().about, &mapped.module, mapped.bias)
            .to_vec();
        sites.sort_by_key(|site| site.addr);
        let sequences = Rc::new(Sequences::of(&mapped.module));
        let forbidden = sites.extract_if(.., |site| {
            sequences.forbid_trap_at(&mapped.module, site.addr)
        });
        self.tally.skip(&forbidden.collect::<Vec<_>>(), IN_SEQUENCE);
        let mut loaded = Loaded {
            mapped,
            sites: [].into(),
            semaphores: Vec::new(),
            arena: Arena::default(),
            sequences,
        };
        let result = if sites.is_empty() {
            Ok(())
        } else {
            self.plant(task, &mut loaded, sites)
        };
        task.space.borrow_mut().modules.push(loaded);
        result
    }

    fn plant(&mut self, task: &Task, loaded: &mut Loaded, mut sites: Vec<Armed>) -> io::Result<()> {
        let (range, path) = (
            loaded.mapped.range.clone(),
            loaded.mapped.module.path().display().to_string(),
        );
        match task.inject(&mut self.stops, |injector| {
            Arena::with_slots(injector, &range, sites.len())
        }) {
            Ok(arena) => loaded.arena = arena,
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => return Ok(()),
            Err(error) => {
                self.tally
                    .skip(&sites, &format!("{path} cannot be armed: {error}"));
                return Ok(());
            }
        }
        if loaded.mapped.module.is_go() {
            task.space.borrow_mut().traps_only =
                Some("Go's runtime inspects the pc of each thread".to_owned());
        }
        let (memory, mut changed) = (task.space.borrow().memory.clone(), Vec::new());
        // First on the books, so that even a write that fails halfway is undone.
        loaded.sites = sites.as_slice().into();
        loaded.edit_sites(&memory, &sites, |site, byte, original| {
            match *byte == original {
                true => *byte = INT3,
                false => changed.push(*site),
            }
        })?;
        if !changed.is_empty() {
            self.tally.skip(
                &changed,
                "the code differs from its file, as under another tracer's breakpoint",
            );
            sites.retain(|site| {
                changed
                    .binary_search_by_key(&site.addr, |other| other.addr)
                    .is_err()
            });
            loaded.sites = sites.as_slice().into();
        }
        let semaphores: BTreeSet<u64> = sites
            .iter()
            .filter_map(|site| Some(loaded.pc_of(site.semaphore?)))
            .collect();
        for semaphore in semaphores {
            add_to_semaphore(&memory, semaphore, 1)?;
            loaded.semaphores.push(semaphore);
        }
        if self.options.verbose {
            let count = sites.iter().filter(|site| !site.internal).count();
            crate::base::remark(format_args!(
                "process {}: {count} sites in {path}",
                task.pid
            ));
        }
        Ok(())
    }
}

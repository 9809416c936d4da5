//! Keeping each process's links in step with what it has mapped.

use super::{Process, Reader, targets::is_debugged};
use crate::attach::Error;
use crate::attach::engine::rewrite::INT3;
use crate::attach::engine::uprobe::channel::{Following, Shared};
use crate::attach::engine::uprobe::hit::Audience;
use crate::attach::engine::uprobe::image::{Image, Wish, Workshop};
use crate::attach::target::memory::Memory;
use crate::attach::target::modules;
use crate::attach::target::modules::Mapped;
use crate::base::procfs;
use crate::base::{LinkAddr, LoadBias};
use crate::probe;
use crate::trace::note::Note;
use std::io;
use std::sync::atomic::Ordering::SeqCst;

/// Dynamic loaders call this for debuggers, after they have mapped a library and before its constructors run.
const LOADER_HOOK: &str = "_dl_debug_state";

#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    /// Nothing is promised about what came before.
    Attach,
    /// A record told of it, and a thread waits for us if it could be held.
    Record,
    /// We look of our own accord, and late.
    Round,
}

impl Reader<'_> {
    pub(super) fn describe(&self, pid: i32) -> (probe::Process, bool) {
        let described = self.catcher.describe(pid, live_thread(pid));
        (described.about, described.is_script)
    }

    /// Reads debug info and loads our programs while the process is still untouched.
    pub(super) fn prepare(&mut self, about: &probe::Process) -> Result<(), Error> {
        let tid = live_thread(about.pid);
        let maps = procfs::maps(tid).map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => {
                Error::of_seize(about.pid, io::Error::from_raw_os_error(libc::EPERM))
            }
            _ => Error::NoSuchProcess(about.pid),
        })?;
        let hooked = !is_debugged(about.pid);
        for mapped in modules::discover(tid, &maps, &[], self.loader, &mut Vec::new()) {
            self.image_for(about, &mapped, hooked);
        }
        Ok(())
    }

    /// Tells the observer what the process has mapped and unmapped, and links what is new.
    pub(super) fn update_modules(&mut self, pid: i32, occasion: Occasion) {
        let Some(mut process) = self.processes.remove(&pid) else {
            return;
        };
        self.set_patience(true);
        // A process that runs meanwhile may load more before our hook is in place.
        while self.update_once(&mut process, occasion)
            && (occasion == Occasion::Attach || !process.held)
        {}
        self.set_patience(false);
        self.processes.insert(pid, process);
    }

    /// Returns whether there were new modules.
    fn update_once(&mut self, process: &mut Process, occasion: Occasion) -> bool {
        let (Some(about), Some(task)) = (
            process.about.clone(),
            process.threads.values().find_map(|task| *task),
        ) else {
            return false;
        };
        let tid = live_thread(about.pid);
        let Some(maps) = procfs::maps(tid).ok().filter(|maps| !maps.is_empty()) else {
            if occasion == Occasion::Record && self.ran_ahead(process) && !self.is_system_wide() {
                self.note(task, unarmed_gap());
            }
            return false;
        };
        for gone in process
            .modules
            .extract_if(.., |mapped| !mapped.is_in(&maps))
            .collect::<Vec<_>>()
        {
            self.note(
                task,
                Note::Unload {
                    start: gone.range.start,
                },
            );
        }
        let mut warnings = Vec::new();
        let new = modules::discover(
            tid,
            &maps,
            &process.modules.iter().collect::<Vec<_>>(),
            self.loader,
            &mut warnings,
        );
        warnings
            .into_iter()
            .for_each(|warning| self.tally.warn(warning));
        let mut images = Vec::new();
        for mapped in &new {
            self.note(task, mapped.note());
            if self.is_system_wide() {
                self.observer.sites(&about, &mapped.module, mapped.bias);
            } else {
                images.extend(self.image_for(&about, mapped, !process.debugged));
            }
        }
        let any_new = !new.is_empty();
        process.modules.extend(new);
        if any_new || occasion != Occasion::Round {
            self.note(task, modules::mappings_note(&maps));
        }
        let has_sites = self.link(about.pid, process, images);
        if has_sites && occasion != Occasion::Attach && self.ran_ahead(process) {
            self.note(task, unarmed_gap());
        }
        any_new
    }

    pub(super) fn ran_ahead(&self, process: &Process) -> bool {
        !process.held || self.channel.shared(Shared::Stalled).load(SeqCst) != 0
    }

    /// The index of the image with the module's sites, if it has any.
    fn image_for(
        &mut self,
        about: &probe::Process,
        mapped: &Mapped,
        hooked: bool,
    ) -> Option<usize> {
        let sites = self.observer.sites(about, &mapped.module, mapped.bias);
        let loader_hook = hooked.then(|| loader_hook(about, mapped)).flatten();
        let memory = (!hooked).then(|| Memory::open(about.pid).ok()).flatten();
        let is_occupied = |addr: LinkAddr| {
            let mut byte = [0];
            memory.as_ref().is_some_and(|memory| {
                memory
                    .read(addr.loaded_at(mapped.bias).0, &mut byte)
                    .is_ok()
                    && byte == [INT3]
            })
        };
        self.image(
            Wish {
                module: mapped.module.clone(),
                sites,
                loader_hook,
            },
            &is_occupied,
        )
    }

    fn image(&mut self, wish: Wish, is_occupied: &dyn Fn(LinkAddr) -> bool) -> Option<usize> {
        if wish.sites.is_empty() && wish.loader_hook.is_none() {
            return None;
        }
        if let Some(index) = self.images.iter().position(|image| image.wish == wish) {
            return Some(index);
        }
        let audience = match self.is_system_wide() {
            true => Audience::Everyone {
                names: self.execnames.as_ref(),
            },
            false => Audience::Followed,
        };
        let (path, sites) = (wish.module.path().to_owned(), wish.sites.clone());
        let workshop = Workshop {
            channel: self.channel,
            audience,
            observer: self.observer,
            tally: &mut self.tally,
            is_occupied,
        };
        match Image::new(wish, self.images.len(), workshop) {
            Ok(image) => {
                if self.options.verbose && !sites.is_empty() {
                    let count = sites.iter().filter(|site| !site.internal).count();
                    crate::base::remark(format_args!(
                        "{count} sites in {}, at {} uprobes",
                        path.display(),
                        image.trap_count()
                    ));
                }
                self.images.push(image);
                Some(self.images.len() - 1)
            }
            Err(error) => {
                let reason = format!("{} cannot be armed: {error}", path.display());
                self.tally.skip(&sites, &reason);
                self.tally.warn(reason);
                None
            }
        }
    }

    /// Returns whether any of the images that were not linked yet has sites. A link outlasts an unloaded library,
    /// and serves it if it comes back.
    pub(super) fn link(&mut self, pid: i32, process: &mut Process, mut images: Vec<usize>) -> bool {
        images.retain(|index| !process.links.contains_key(index));
        let is_first = process.generation == 0 && !images.is_empty();
        if is_first {
            self.generations += 1;
            process.generation = self.generations;
        }
        let mut has_sites = false;
        for index in images {
            let image = &mut self.images[index];
            has_sites |= !image.wish.sites.is_empty();
            let link = image
                .link(Some(pid), process.generation, &mut self.tally)
                .unwrap_or_else(|error| {
                    if error.raw_os_error() != Some(libc::ESRCH) {
                        let reason = format!(
                            "{} cannot be armed: {error}",
                            image.wish.module.path().display()
                        );
                        self.tally.skip(&image.wish.sites, &reason);
                        self.tally.warn(reason);
                    }
                    None
                });
            process.links.insert(index, link);
        }
        // Only now, so that a running process's trace doesn't begin with half of its sites.
        if is_first
            && let Err(error) = self.channel.follow(
                pid,
                Following {
                    generation: process.generation,
                    held: process.held,
                },
            )
        {
            self.tally
                .warn(format!("process {pid} is not traced: {error}"));
        }
        if has_sites && live_thread(pid) != pid {
            self.tally
                .warn(format!("the first thread of process {pid} has ended, so uprobes miss it; use --engine rewrite"));
        }
        has_sites
    }

    pub(super) fn unlink(&mut self, process: &mut Process) {
        std::mem::take(&mut process.links)
            .into_values()
            .flatten()
            .for_each(|link| self.closer.close(link));
        process.modules.clear();
        process.generation = 0;
    }

    /// Links the libraries in every process, and says `ready`.
    pub(super) fn probe_everywhere(&mut self) -> Result<(), Error> {
        let target = &self.options.target;
        for path in &target.libraries {
            let module = self.loader.open(path).map_err(|error| {
                Error::system("open the library")(io::Error::other(error.to_string()))
            })?;
            let nobody = probe::Process {
                pid: 0,
                program: path.clone(),
                invoked_as: None,
                names: Vec::new(),
            };
            let sites = self.observer.sites(&nobody, &module, LoadBias(0));
            let known = self.images.len();
            if let Some(index) = self
                .image(
                    Wish {
                        module,
                        sites,
                        loader_hook: None,
                    },
                    &|_| false,
                )
                .filter(|&index| index == known)
            {
                self.system_links.extend(
                    self.images[index]
                        .link(None, 0, &mut self.tally)
                        .map_err(Error::system("plant uprobes"))?,
                );
            }
        }
        let paths: Vec<_> = target
            .libraries
            .iter()
            .map(|path| path.to_string_lossy())
            .collect();
        let whose = if target.execnames.is_empty() {
            String::new()
        } else {
            format!(" called {}", target.execnames.join(" or "))
        };
        crate::base::remark(format_args!(
            "ready: probing {} with uprobes, in every process{whose}",
            paths.join(", ")
        ));
        Ok(())
    }

    /// For a system-wide hit in a module that we haven't seen the process map: it is new, or the process is gone.
    pub(super) fn account_for(&mut self, pid: i32, image: usize, bias: LoadBias) {
        let is_known = |process: &Process| process.links.contains_key(&image);
        if self.processes.get(&pid).is_none_or(is_known) {
            return;
        }
        self.update_modules(pid, Occasion::Round);
        let (Some(process), Some(found)) = (self.processes.get_mut(&pid), self.images.get(image))
        else {
            return;
        };
        process.links.insert(image, None);
        let (module, task) = (
            found.wish.module.clone(),
            process.threads.values().find_map(|task| *task),
        );
        if let (Some(about), Some(task)) = (process.about.clone(), task)
            && !process
                .modules
                .iter()
                .any(|mapped| mapped.bias == bias && mapped.module.build_id() == module.build_id())
        {
            self.note(task, Mapped::at(module.clone(), bias).note());
            self.observer.sites(&about, &module, bias);
        }
    }
}

pub fn unarmed_gap() -> Note {
    Note::Gap {
        lost: 0,
        reason: "the process could not be held until its uprobes were in place".to_owned(),
    }
}

/// `/proc` shows no memory for a first thread that has ended before the others.
fn live_thread(pid: i32) -> i32 {
    if procfs::is_alive(pid) {
        pid
    } else {
        procfs::live_threads(pid).next().unwrap_or(pid)
    }
}

/// In the interpreter, or in a program that has none.
fn loader_hook(about: &probe::Process, mapped: &Mapped) -> Option<LinkAddr> {
    let is_loader = match procfs::auxiliary(live_thread(about.pid), libc::AT_BASE)? {
        0 => mapped.module.path() == about.program,
        base => mapped.range.contains(&base),
    };
    is_loader
        .then(|| mapped.module.symbol_named(LOADER_HOOK))
        .flatten()
        .map(|symbol| symbol.addr)
}

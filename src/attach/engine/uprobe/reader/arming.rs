//! Keeping each process's links in step with what it has mapped.
//!
//! A dynamic loader announces each change at its hook, where the thread waits for us. All other
//! changes are found late, by an audit, and leave a gap.

use super::events::EventSink;
use super::linker::Linker;
use super::process::{FollowedProcess, LinkKey, LoadedModule, live_thread};
use crate::attach::engine::uprobe::channel::{Channel, ControlWord, FollowEntry};
use crate::attach::engine::uprobe::holder::{is_debugged, uses_ptrace};
use crate::attach::engine::uprobe::live_code::{RunningCode, is_code};
use crate::attach::engine::uprobe::probe_set::{
    AMBIGUOUS_SEMAPHORE, LinkStage, LinkTarget, ProbeRequest,
};
use crate::attach::engine::uprobe::record::RecordKind;
use crate::attach::engine::uprobe::trap::ReaderHook;
use crate::attach::error::Error;
use crate::attach::limits;
use crate::attach::target::memory::Memory;
use crate::attach::target::modules::{Mapped, ModuleChanges, mappings_note};
use crate::base::LinkAddr;
use crate::base::procfs::{self, Map};
use crate::dwarf::Loader;
use crate::probe;
use crate::trace::note::Note;
use crate::trace::raw::TaskId;
use std::io;
use std::time::Duration;
use tracing::debug;

/// Dynamic loaders call this for debuggers, after they have mapped a library and before its
/// constructors run.
const LOADER_HOOK: &str = "_dl_debug_state";
/// The C library's functions that end a program. Its memory is audited there for the last time. The
/// holder does that at the exit of a process that it holds, however that comes.
const END_HOOKS: [&str; 3] = ["execve", "execveat", "_exit"];
const RAN_AHEAD: &str = "the process could not be held until its uprobes were in place";

/// How long a thread of somebody else's process is held for a reader that makes no progress. A
/// service has work to do. Reading a large module's debug info is allowed longer.
const HOLD_LIMIT: Duration = Duration::from_secs(2);
const HOLD_LIMIT_WHILE_ARMING: Duration = Duration::from_secs(30);

/// Why we look at a process's modules.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Occasion {
    /// Nothing is promised about what came before.
    Attach,
    /// It is a new child or runs a new program, and waits for us if it is held.
    Start,
    /// A thread waits for us at a hook of the probe set with this number.
    Hook(usize),
    /// We look of our own accord, and so too late.
    Poll,
}

pub struct Armer<'a> {
    channel: &'a Channel,
    pub loader: &'a Loader,
    pub linker: Linker<'a>,
    /// The target is a command of ours, which may wait for ever, as it would for a full pipe.
    holds_without_limit: bool,
    last_generation: u32,
}

impl<'a> Armer<'a> {
    pub fn new(
        channel: &'a Channel,
        loader: &'a Loader,
        linker: Linker<'a>,
        holds_without_limit: bool,
    ) -> Armer<'a> {
        let armer = Armer {
            channel,
            loader,
            linker,
            holds_without_limit,
            last_generation: 0,
        };
        armer.set_hold_limit(HOLD_LIMIT);
        armer
    }

    fn set_hold_limit(&self, limit: Duration) {
        let nanos = if self.holds_without_limit {
            u64::MAX
        } else {
            limit.as_nanos() as u64
        };
        self.channel.set(ControlWord::HoldLimit, nanos);
    }

    /// Reads debug info and loads our programs while a running process is still untouched.
    pub fn prepare(
        &mut self,
        about: &probe::Process,
        events: &mut EventSink<'_>,
    ) -> Result<(), Error> {
        let tid = live_thread(about.pid);
        let maps = match procfs::maps(tid) {
            Ok(maps) => maps,
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                let refusal = io::Error::from_raw_os_error(libc::EPERM);
                return Err(Error::of_seize(about.pid, refusal));
            }
            Err(error) if limits::advice(&error).is_some() => {
                return Err(Error::system("read the process's mappings")(error));
            }
            Err(_) => return Err(Error::NoSuchProcess(about.pid)),
        };
        let debugged = is_debugged(about.pid);
        for mapped in ModuleChanges::find(tid, &maps, &[], self.loader).new {
            self.set_for(about, &mapped, debugged, Occasion::Attach, events);
        }
        Ok(())
    }

    /// Tells the observer what the process has mapped and unmapped, and links what is new.
    pub fn update(
        &mut self,
        process: &mut FollowedProcess,
        occasion: Occasion,
        events: &mut EventSink<'_>,
    ) {
        let (Some(traced), Some(task)) = (process.traced.clone(), process.first_task()) else {
            return;
        };
        debug!(pid = process.pid, ?occasion, "looking at the modules");
        self.set_hold_limit(HOLD_LIMIT_WHILE_ARMING);
        // A process that runs meanwhile may load more before our hook is in place.
        let keeps_running = occasion == Occasion::Attach || !process.held;
        while self.update_once(process, &traced.about, task, occasion, events) && keeps_running {}
        self.set_hold_limit(HOLD_LIMIT);
    }

    /// Returns whether there were new modules.
    fn update_once(
        &mut self,
        process: &mut FollowedProcess,
        about: &probe::Process,
        task: TaskId,
        occasion: Occasion,
        events: &mut EventSink<'_>,
    ) -> bool {
        let tid = live_thread(process.pid);
        let maps = match procfs::maps(tid) {
            Ok(maps) if !maps.is_empty() => maps,
            Err(error) if limits::advice(&error).is_some() => {
                let reason = format!(
                    "process {} cannot be armed: {}",
                    process.pid,
                    explain(&error)
                );
                events.gap_with_warning(task, reason);
                return false;
            }
            // It has ended, perhaps after running code that we never armed.
            _ => {
                if occasion != Occasion::Poll && self.has_run_ahead(process, occasion) {
                    events.gap(task, RAN_AHEAD);
                }
                return false;
            }
        };
        let program = &mut process.program;
        program.code_starts = code_starts(&maps);
        program.has_unannounced_code = false;
        let known: Vec<&Mapped> = program
            .modules
            .iter()
            .map(|module| &module.mapped)
            .collect();
        let changes = ModuleChanges::find(tid, &maps, &known, self.loader);
        for warning in changes.warnings {
            events.tally.warn(warning);
        }
        for &start in &changes.gone {
            program
                .modules
                .retain(|module| module.mapped.range.start != start);
            events.note(task, Note::Unload { start });
        }
        let any_new = !changes.new.is_empty();
        for mapped in changes.new {
            events.note(task, mapped.note());
            program.uses_ptrace |= process.held && uses_ptrace(mapped.module.elf());
            let set = self.set_for(about, &mapped, process.debugged, occasion, events);
            program.modules.push(LoadedModule::new(mapped, set));
        }
        if any_new {
            for map in maps.iter().filter(|map| is_code_of_file(map)) {
                self.channel.add_module_inode(map.inode);
            }
        }
        if any_new || occasion != Occasion::Poll {
            events.note(task, mappings_note(&maps));
        }
        if !changes.gone.is_empty() {
            self.release_urgent_links(process);
        }
        let wanted = self.wanted_links(process, &maps, occasion, events);
        self.link(process, wanted, occasion, events);
        any_new
    }

    /// The number of the probe set for a module in this process, if it needs one.
    fn set_for(
        &mut self,
        about: &probe::Process,
        mapped: &Mapped,
        debugged: bool,
        occasion: Occasion,
        events: &mut EventSink<'_>,
    ) -> Option<usize> {
        let sites = events.observer.sites(about, &mapped.module, mapped.bias);
        if self.linker.is_system_wide() {
            return None;
        }
        let mut request = ProbeRequest {
            module: mapped.module.clone(),
            sites,
            hooks: Vec::new(),
        };
        if !debugged {
            request.hooks = hooks_in(about, mapped);
        }
        let mut running = None;
        if (debugged || matches!(occasion, Occasion::Attach | Occasion::Poll))
            && let Ok(memory) = Memory::open(live_thread(about.pid))
        {
            running = Some(RunningCode {
                memory,
                bias: mapped.bias,
                is_debugged: debugged,
            });
        }
        self.linker.set_for(request, running, events)
    }

    /// The links that the process's modules can have now.
    fn wanted_links(
        &self,
        process: &FollowedProcess,
        maps: &[Map],
        occasion: Occasion,
        events: &mut EventSink<'_>,
    ) -> Vec<LinkKey> {
        let mut wanted = Vec::new();
        for module in &process.program.modules {
            let Some(number) = module.set else {
                continue;
            };
            wanted.push(LinkKey::at_load(number));
            let late = LinkKey::after_relocation(number);
            if process.program.links.contains_key(&late) {
                continue;
            }
            let set = self.linker.set(number);
            if set.is_relocated(maps, module.mapped.bias) {
                wanted.push(late);
            } else if occasion == Occasion::Hook(number) {
                events
                    .tally
                    .skip(&set.sites_of(late.stage), AMBIGUOUS_SEMAPHORE);
            }
        }
        wanted
    }

    /// Gives a new child, whose task has begun, the links that its modules had in its parent.
    pub fn arm_child(
        &mut self,
        child: &mut FollowedProcess,
        parent: &FollowedProcess,
        events: &mut EventSink<'_>,
    ) {
        let mut wanted = Vec::new();
        for set in child.program.modules.iter().filter_map(|module| module.set) {
            wanted.push(LinkKey::at_load(set));
            if parent
                .program
                .links
                .contains_key(&LinkKey::after_relocation(set))
            {
                wanted.push(LinkKey::after_relocation(set));
            }
        }
        self.link(child, wanted, Occasion::Start, events);
    }

    /// Makes those of the links that the process does not have yet.
    fn link(
        &mut self,
        process: &mut FollowedProcess,
        mut wanted: Vec<LinkKey>,
        occasion: Occasion,
        events: &mut EventSink<'_>,
    ) {
        let pid = process.pid;
        wanted.retain(|key| !process.program.links.contains_key(key));
        let Some(task) = process.first_task() else {
            return;
        };
        if wanted.is_empty() || self.channel.is_set(ControlWord::Stopped) {
            return;
        }
        let program = &mut process.program;
        if std::mem::take(&mut program.has_closing_links) {
            self.linker.wait_for_closes();
        }
        let is_first = program.generation == 0;
        if is_first {
            self.last_generation += 1;
            program.generation = self.last_generation;
        }
        let into = LinkTarget {
            pid: Some(pid),
            generation: program.generation,
        };
        let mut has_sites = false;
        for key in wanted {
            // A module that is loaded twice has one link for both.
            if program.links.contains_key(&key) {
                continue;
            }
            let set = self.linker.set(key.set);
            has_sites |= !set.request.sites.is_empty() && set.traps_of(key.stage).next().is_some();
            match self.linker.link(key, into, &mut events.tally) {
                Ok(link) => program.links.insert(key, link),
                Err(error) => {
                    self.report_failed_link(pid, task, key, &error, events);
                    program.links.insert(key, None)
                }
            };
        }
        if program.memory.is_none() && program.links.values().any(Option::is_some) {
            // Without it there are no audits.
            program.memory = Memory::open(live_thread(pid)).ok();
        }
        // Only now, so that a running process's trace does not begin with half of its sites.
        if is_first {
            let entry = FollowEntry {
                generation: program.generation,
                held: process.held,
            };
            if let Err(error) = self.channel.follow(pid, entry) {
                events.gap_with_warning(task, format!("process {pid} is not traced: {error}"));
            }
        }
        if has_sites && live_thread(pid) != pid {
            events.tally.warn(format!(
                "the first thread of process {pid} has ended, so uprobes miss it; use --engine rewrite"
            ));
        }
        if has_sites && self.has_run_ahead(process, occasion) {
            events.gap(task, RAN_AHEAD);
        }
    }

    fn report_failed_link(
        &self,
        pid: i32,
        task: TaskId,
        key: LinkKey,
        error: &io::Error,
        events: &mut EventSink<'_>,
    ) {
        let has_ended = error.raw_os_error() == Some(libc::ESRCH) || !procfs::is_alive(pid);
        if has_ended && limits::advice(error).is_none() {
            return;
        }
        let set = self.linker.set(key.set);
        let path = set.module().path().display();
        let reason = format!("{path} cannot be armed: {}", explain(error));
        events.tally.skip(&set.sites_of(key.stage), &reason);
        events.gap_with_warning(task, reason);
    }

    /// Whether the process may have run code between the occasion and now.
    fn has_run_ahead(&self, process: &FollowedProcess, occasion: Occasion) -> bool {
        if self.linker.is_system_wide() {
            return false;
        }
        let wait_timed_out = self.channel.is_set(ControlWord::Stalled);
        match occasion {
            Occasion::Attach => false,
            Occasion::Start => wait_timed_out || !process.held,
            // A thread that is not held spins at the hook.
            Occasion::Hook(_) => wait_timed_out,
            Occasion::Poll => true,
        }
    }

    /// Closes all links of a process that ends, runs an exec or is no longer traced.
    pub fn release_all_links(&mut self, process: &mut FollowedProcess) {
        let links = std::mem::take(&mut process.program.links);
        if self.linker.release(links) && process.held {
            self.linker.wait_for_closes();
        }
    }

    /// After an unload, closes the links that must be gone before the thread runs on: those that
    /// could be in the way of an unmount, and those that must not see the library's next load. The
    /// others stay for a while, since many programs load one library again and again.
    fn release_urgent_links(&mut self, process: &mut FollowedProcess) {
        let mut urgent = unused_links(process);
        let is_held = process.held;
        urgent.retain(|key| {
            key.stage == LinkStage::AfterRelocation
                || (is_held && self.linker.may_be_unmounted(key.set))
        });
        if self.release_links(process, urgent) && is_held {
            process.program.has_closing_links = false;
            self.linker.wait_for_closes();
        }
    }

    /// Closes the links of the libraries that have been unloaded. A process that is not held keeps
    /// them, since it could not wait for the close if a library came back.
    pub fn release_unused_links(&mut self, process: &mut FollowedProcess) {
        if process.held {
            self.release_links(process, unused_links(process));
        }
    }

    /// Returns whether any of them was open.
    fn release_links(&mut self, process: &mut FollowedProcess, keys: Vec<LinkKey>) -> bool {
        let program = &mut process.program;
        let mut any_open = false;
        for key in keys {
            let link = program.links.remove(&key).flatten();
            any_open |= link.is_some();
            self.linker.release([(key, link)]);
        }
        program.has_closing_links |= any_open;
        any_open
    }

    /// Looks for modules that no hook has announced. A loader may be on its way to the hook, so
    /// unless this is the last chance, they count only if the last look saw them too.
    pub fn find_unannounced_modules(
        &mut self,
        process: &mut FollowedProcess,
        is_last_chance: bool,
        events: &mut EventSink<'_>,
    ) {
        let Ok(maps) = procfs::maps(live_thread(process.pid)) else {
            return;
        };
        let program = &mut process.program;
        let is_new = |start: &u64| program.code_starts.binary_search(start).is_err();
        let has_new_code = code_starts(&maps).iter().any(is_new);
        let had_new_code = std::mem::replace(&mut program.has_unannounced_code, has_new_code);
        if has_new_code && (had_new_code || is_last_chance) {
            self.update(process, Occasion::Poll, events);
        }
    }
}

fn explain(error: &io::Error) -> String {
    match limits::advice(error) {
        Some(advice) => advice.to_owned(),
        None => error.to_string(),
    }
}

/// The links whose modules are no longer loaded.
fn unused_links(process: &FollowedProcess) -> Vec<LinkKey> {
    let program = &process.program;
    let is_loaded = |set| program.modules.iter().any(|module| module.set == Some(set));
    let keys = program.links.keys().copied();
    keys.filter(|key| !is_loaded(key.set)).collect()
}

fn is_code_of_file(map: &Map) -> bool {
    map.executable && !map.shared && map.inode != 0
}

/// In rising order.
fn code_starts(maps: &[Map]) -> Vec<u64> {
    let code = maps.iter().filter(|map| is_code_of_file(map));
    code.map(|map| map.range.start).collect()
}

fn hooks_in(about: &probe::Process, mapped: &Mapped) -> Vec<ReaderHook> {
    let mut hooks = Vec::new();
    if let Some(addr) = loader_hook(about, mapped) {
        let kind = RecordKind::ModulesHook;
        hooks.push(ReaderHook { addr, kind });
    }
    for name in END_HOOKS {
        if let Some(symbol) = mapped.module.symbol_named(name)
            && is_code(&mapped.module, symbol.addr)
        {
            hooks.push(ReaderHook {
                addr: symbol.addr,
                kind: RecordKind::EndHook,
            });
        }
    }
    hooks
}

/// The hook is in the interpreter, or in a program that has none.
fn loader_hook(about: &probe::Process, mapped: &Mapped) -> Option<LinkAddr> {
    let is_loader = match procfs::auxiliary(live_thread(about.pid), libc::AT_BASE)? {
        0 => mapped.module.path() == about.program,
        base => mapped.range.contains(&base),
    };
    if !is_loader {
        return None;
    }
    Some(mapped.module.symbol_named(LOADER_HOOK)?.addr)
}

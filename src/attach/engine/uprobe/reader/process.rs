//! What the reader knows of one process.

use crate::attach::engine::uprobe::probe_set::LinkStage;
use crate::attach::target::catching::Described;
use crate::attach::target::memory::Memory;
use crate::attach::target::modules::Mapped;
use crate::base::procfs;
use crate::trace::raw::TaskId;
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;

/// A process in the kernel's map of followed ones.
#[derive(Default)]
pub struct FollowedProcess {
    pub pid: i32,
    /// `None` for one that we follow only to see what it starts.
    pub traced: Option<Described>,
    /// By tid. Those of a traced process have tasks.
    pub threads: BTreeMap<i32, Option<TaskId>>,
    /// The holder has seized it.
    pub held: bool,
    /// Another tracer has it, whose own breakpoint is where our hook in the dynamic loader would go.
    pub debugged: bool,
    pub program: RunningProgram,
}

/// What lasts from one exec to the next.
#[derive(Default)]
pub struct RunningProgram {
    pub modules: Vec<LoadedModule>,
    /// Where each executable mapping of a file started when `modules` was last brought up to date.
    pub code_starts: Vec<u64>,
    /// The last audit found other mappings than those.
    pub has_unannounced_code: bool,
    /// It was forked from a process with several threads, one of which may have been on its way to
    /// the loader's hook.
    pub may_inherit_a_load: bool,
    /// One of its modules may call ptrace.
    pub uses_ptrace: bool,
    /// What the cookies of its links carry, or 0 before the first link.
    pub generation: u32,
    /// `None` where there was nothing to link, or linking failed.
    pub links: BTreeMap<LinkKey, Option<OwnedFd>>,
    /// A link of this generation may still be closing, and would fire along with a new one.
    pub has_closing_links: bool,
    /// Opened with the first link. It stays with this program, and shows nothing after an exec.
    pub memory: Option<Memory>,
    /// For system-wide probes: the probe sets that it has hit.
    pub sets_hit: BTreeSet<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkKey {
    /// The number of a probe set.
    pub set: usize,
    pub stage: LinkStage,
}

impl LinkKey {
    pub fn at_load(set: usize) -> LinkKey {
        LinkKey {
            set,
            stage: LinkStage::AtLoad,
        }
    }

    pub fn after_relocation(set: usize) -> LinkKey {
        LinkKey {
            set,
            stage: LinkStage::AfterRelocation,
        }
    }
}

pub struct LoadedModule {
    pub mapped: Mapped,
    /// The number of its probe set, if it has sites or a hook.
    pub set: Option<usize>,
    /// The numbers of the pages in which uprobes cannot be kept. The user has been told of them.
    pub unreachable_pages: BTreeSet<u64>,
    /// The user has been told that the process runs a copy of its code.
    pub is_copied: bool,
}

impl LoadedModule {
    pub fn new(mapped: Mapped, set: Option<usize>) -> LoadedModule {
        LoadedModule {
            mapped,
            set,
            unreachable_pages: BTreeSet::new(),
            is_copied: false,
        }
    }
}

impl FollowedProcess {
    /// One that is not traced, not held, and has these threads.
    pub fn new(pid: i32, tids: impl IntoIterator<Item = i32>) -> FollowedProcess {
        FollowedProcess {
            pid,
            threads: tids.into_iter().map(|tid| (tid, None)).collect(),
            ..FollowedProcess::default()
        }
    }

    /// Its child, which has its modules and none of its links.
    pub fn forked(&self, pid: i32) -> FollowedProcess {
        let mut child = FollowedProcess::new(pid, [pid]);
        child.traced = self.traced.as_ref().map(|traced| traced.forked(pid));
        child.held = self.held;
        child.debugged = self.debugged;
        child.program.may_inherit_a_load = self.may_be_loading();
        child.program.code_starts = self.program.code_starts.clone();
        for module in &self.program.modules {
            let inherited = LoadedModule::new(module.mapped.clone(), module.set);
            child.program.modules.push(inherited);
        }
        child
    }

    /// Whether a module that no hook has announced may only be one that a loader is still at work on.
    pub fn may_be_loading(&self) -> bool {
        self.threads.len() > 1 || self.program.may_inherit_a_load
    }

    /// Whether it has sites in Go, whose functions cannot be copied.
    pub fn runs_go(&self) -> bool {
        let mut modules = self.program.modules.iter();
        modules.any(|loaded| loaded.set.is_some() && loaded.mapped.module.is_go())
    }

    /// The task that takes the notes about the whole process. `None` if it is not traced.
    pub fn first_task(&self) -> Option<TaskId> {
        self.threads.values().find_map(|task| *task)
    }
}

/// A thread through which `/proc` shows the process's memory. It shows none for a first thread that
/// has ended before the others.
pub fn live_thread(pid: i32) -> i32 {
    if procfs::is_alive(pid) {
        return pid;
    }
    procfs::live_threads(pid).next().unwrap_or(pid)
}

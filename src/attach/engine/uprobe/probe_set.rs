//! One module's sites, placed and compiled, ready to be linked into any process that maps it.
//!
//! The kernel raises a mark's semaphore in the first writable mapping that has the semaphore's
//! offset in the file. lld puts the end of the segment that becomes read-only after relocation and
//! the start of the data segment in one page of the file. Until relocation is over both are
//! writable, and the kernel would count in the wrong one. So such traps are linked in a second
//! stage, for which the set has a hook at the module's initialisation code.

use super::bytecode::{Bytecode, BytecodeBuilder};
use super::live_code::RunningCode;
use super::placement;
use super::programs::cookie;
use super::record::RecordKind;
use super::trap::{PlannedSite, ReaderHook, TrapAction, UprobeTrap};
use super::trial;
use crate::arch::PAGE_BYTES;
use crate::attach::engine::bpf::{BpfProgram, Uprobe};
use crate::attach::tally::Tally;
use crate::attach::target::modules::frame_rule;
use crate::base::procfs::Map;
use crate::base::{LinkAddr, LoadBias};
use crate::dwarf::Module;
use crate::probe::{Armed, Observer};
use object::{Object, ObjectSection};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// Why a site of the second stage is skipped.
pub const AMBIGUOUS_SEMAPHORE: &str =
    "the kernel would raise the mark's semaphore in the wrong mapping; use --engine rewrite";

/// What is to be armed in a module.
pub struct ProbeRequest {
    pub module: Arc<Module>,
    pub sites: Arc<[Armed]>,
    pub hooks: Vec<ReaderHook>,
}

impl PartialEq for ProbeRequest {
    fn eq(&self, other: &ProbeRequest) -> bool {
        let id = |armed: &Armed| armed.site;
        Arc::ptr_eq(&self.module, &other.module)
            && self.hooks == other.hooks
            && self.sites.iter().map(id).eq(other.sites.iter().map(id))
    }
}

/// When a trap is linked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkStage {
    AtLoad,
    AfterRelocation,
}

pub struct PlacedTrap {
    pub addr: LinkAddr,
    pub stage: LinkStage,
    semaphore: Option<LinkAddr>,
    sites: Vec<Armed>,
    /// Its cookie is only the offset of the trap's code.
    uprobe: Uprobe,
}

pub struct ProbeSet {
    pub request: ProbeRequest,
    pub bytecode: Bytecode,
    /// In rising order.
    traps: Vec<PlacedTrap>,
}

impl ProbeSet {
    /// `running` is the process for which it is made, if that may have changed its code. Sites that
    /// get no trap are put on the tally.
    pub fn new(
        request: ProbeRequest,
        observer: &mut dyn Observer,
        tally: &mut Tally,
        running: Option<RunningCode>,
    ) -> ProbeSet {
        let module = &*request.module;
        let mut actions = Vec::new();
        for &armed in request.sites.iter() {
            actions.push(TrapAction::Capture(PlannedSite {
                armed,
                plan: observer.plan(armed.site),
                frame: frame_rule(module, armed.addr),
            }));
        }
        actions.extend(request.hooks.iter().copied().map(TrapAction::Hook));
        let is_late = |site: &Armed| stage_for(module, site.semaphore) != LinkStage::AtLoad;
        let mut relocation_hook = None;
        if request.sites.iter().any(is_late) {
            relocation_hook = first_code_after_relocation(module);
        }
        if let Some(addr) = relocation_hook {
            let kind = RecordKind::ModulesHook;
            actions.push(TrapAction::Hook(ReaderHook { addr, kind }));
        }

        let placement = placement::place(module, actions, running);
        for &(site, reason) in &placement.skipped {
            tally.skip(&[site], reason);
        }
        let has_relocation_hook = |trap: &UprobeTrap| Some(trap.addr) == relocation_hook;
        let can_link_late = placement.traps.iter().any(has_relocation_hook);

        let mut bytecode = BytecodeBuilder::default();
        let mut traps = Vec::new();
        for trap in &placement.traps {
            let semaphore = trap.semaphore();
            let stage = stage_for(module, semaphore);
            if stage == LinkStage::AfterRelocation && !can_link_late {
                tally.skip(&trap.sites(), AMBIGUOUS_SEMAPHORE);
                continue;
            }
            let Some(mut uprobe) = uprobe_for(module, trap) else {
                let reason = "the kernel cannot count on a semaphore that isn't in the file";
                tally.skip(&trap.sites(), reason);
                continue;
            };
            uprobe.cookie = bytecode.add(trap).into();
            traps.push(PlacedTrap {
                addr: trap.addr,
                stage,
                semaphore,
                sites: trap.sites(),
                uprobe,
            });
        }
        ProbeSet {
            bytecode: bytecode.build(),
            request,
            traps,
        }
    }

    pub fn module(&self) -> &Arc<Module> {
        &self.request.module
    }

    /// In rising order.
    pub fn traps(&self) -> &[PlacedTrap] {
        &self.traps
    }

    pub fn traps_of(&self, stage: LinkStage) -> impl Iterator<Item = &PlacedTrap> {
        self.traps.iter().filter(move |trap| trap.stage == stage)
    }

    pub fn sites_of(&self, stage: LinkStage) -> Vec<Armed> {
        let sites = self.traps_of(stage).flat_map(|trap| &trap.sites);
        sites.copied().collect()
    }

    /// Whether the kernel would now find each semaphore of the second stage where it belongs, in a
    /// process with these mappings.
    pub fn is_relocated(&self, maps: &[Map], bias: LoadBias) -> bool {
        let path = self.module().path().as_os_str();
        self.traps_of(LinkStage::AfterRelocation).all(|trap| {
            let (Some(addr), Some(offset)) = (trap.semaphore, trap.uprobe.semaphore) else {
                return true;
            };
            let first = maps.iter().find(|map| {
                let in_file = map.offset..map.offset + (map.range.end - map.range.start);
                map.writable && !map.shared && map.name == path && in_file.contains(&offset.0)
            });
            first.is_some_and(|map| map.range.contains(&addr.loaded_at(bias).0))
        })
    }

    /// Plants the traps of one stage in one process, or in all. `None` if there are none. A trap
    /// that the kernel refuses is taken out of the set, and its sites are put on the tally.
    pub fn link(
        &mut self,
        program: &BpfProgram,
        file: &File,
        stage: LinkStage,
        into: LinkTarget,
        tally: &mut Tally,
    ) -> io::Result<Option<OwnedFd>> {
        // If nobody has the file mapped yet, a refusal would come later, and in silence.
        let _mapping = match into.pid {
            None => Some(trial::private_mapping(file, file.metadata()?.len())?),
            Some(_) => None,
        };
        loop {
            let mut uprobes: Vec<Uprobe> = self.traps_of(stage).map(|trap| trap.uprobe).collect();
            if uprobes.is_empty() {
                return Ok(None);
            }
            for uprobe in &mut uprobes {
                uprobe.cookie = cookie(into.generation, uprobe.cookie as u32);
            }
            let error = match program.link(file, &uprobes, into.pid) {
                Err(error) if trial::is_refusal(&error) => error,
                result => return result.map(Some),
            };
            let refused = trial::refused(file, &uprobes)?;
            if refused.is_empty() {
                return Err(error);
            }
            let is_refused = |trap: &mut PlacedTrap| refused.contains(&trap.uprobe.offset);
            for trap in self.traps.extract_if(.., is_refused) {
                tally.skip(&trap.sites, "this kernel's uprobes refuse the instruction");
            }
        }
    }
}

#[derive(Clone, Copy)]
pub struct LinkTarget {
    /// `None` for every process.
    pub pid: Option<i32>,
    /// What the process's `FollowEntry` must say for the link to fire.
    pub generation: u32,
}

/// `None` if the trap or its semaphore is not in the file.
fn uprobe_for(module: &Module, trap: &UprobeTrap) -> Option<Uprobe> {
    let semaphore = match trap.semaphore() {
        Some(addr) => Some(module.file_offset(addr)?),
        None => None,
    };
    Some(Uprobe {
        offset: module.file_offset(trap.addr)?,
        semaphore,
        cookie: 0,
    })
}

fn stage_for(module: &Module, semaphore: Option<LinkAddr>) -> LinkStage {
    let Some(addr) = semaphore else {
        return LinkStage::AtLoad;
    };
    let Some(offset) = module.file_offset(addr) else {
        return LinkStage::AtLoad;
    };
    for segment in module.segments() {
        let is_earlier = segment.addr.0.saturating_add(segment.memory_size) <= addr.0;
        let first_page = segment.offset.0 / PAGE_BYTES;
        let end = segment.offset.0.saturating_add(segment.file_size);
        let pages = first_page..end.div_ceil(PAGE_BYTES);
        if segment.writable && is_earlier && pages.contains(&(offset.0 / PAGE_BYTES)) {
            return LinkStage::AfterRelocation;
        }
    }
    LinkStage::AtLoad
}

/// `_init` runs before the module's constructors. A program that has none is entered after the
/// dynamic loader is done.
fn first_code_after_relocation(module: &Module) -> Option<LinkAddr> {
    if let Some(init) = module.elf().section_by_name(".init") {
        return Some(LinkAddr(init.address()));
    }
    if module.is_library() {
        return None;
    }
    Some(LinkAddr(module.elf().entry()))
}

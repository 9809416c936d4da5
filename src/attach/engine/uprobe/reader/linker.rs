//! The probe sets of a run, and their links.
//!
//! A link keeps its file, and that file's mount, in use until it is closed. A target may well run a
//! program and then unmount its file system, or delete it to make room. So when the last process is
//! done with a file, it is held until the links are gone. That costs tens of milliseconds, and is
//! left out for the root file system, which is never unmounted and has most programs.

use super::closer::LinkCloser;
use super::events::EventSink;
use super::process::LinkKey;
use crate::attach::engine::bpf::{BpfMap, BpfProgram};
use crate::attach::engine::uprobe::channel::Channel;
use crate::attach::engine::uprobe::live_code::RunningCode;
use crate::attach::engine::uprobe::probe_set::{LinkTarget, ProbeRequest, ProbeSet};
use crate::attach::engine::uprobe::programs::{Audience, HitProgram};
use crate::attach::limits;
use crate::attach::tally::Tally;
use crate::base::remark;
use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use tracing::debug;

/// Each loaded program takes a descriptor, and a target may run any number of different files. A
/// link keeps its own program alive, and one that is needed again is loaded again in milliseconds.
const MAX_LOADED_PROGRAMS: usize = 16;
/// No process ever has this generation.
const NEVER_FIRES: u32 = u32::MAX;

/// Whose hits the run's programs let through.
pub enum HitFilter {
    Followed,
    /// With a map, only the processes whose names are its keys.
    Everyone(Option<BpfMap>),
}

struct SetInUse {
    set: ProbeSet,
    open_links: usize,
    /// Its file is on another file system than our root.
    may_be_unmounted: bool,
}

pub struct Linker<'a> {
    channel: &'a Channel,
    filter: HitFilter,
    verbose: bool,
    /// By number.
    sets: Vec<SetInUse>,
    /// With the numbers of their sets. The last was used most recently.
    programs: VecDeque<(usize, BpfProgram)>,
    closer: LinkCloser,
}

impl<'a> Linker<'a> {
    pub fn new(channel: &'a Channel, filter: HitFilter, verbose: bool) -> Linker<'a> {
        Linker {
            channel,
            filter,
            verbose,
            sets: Vec::new(),
            programs: VecDeque::new(),
            closer: LinkCloser::default(),
        }
    }

    pub fn is_system_wide(&self) -> bool {
        matches!(self.filter, HitFilter::Everyone(_))
    }

    pub fn set(&self, number: usize) -> &ProbeSet {
        &self.sets[number].set
    }

    /// The number of the probe set for a request, which is made if it is new. `None` if nothing is
    /// requested. `running` is as for `ProbeSet::new`.
    pub fn set_for(
        &mut self,
        request: ProbeRequest,
        running: Option<RunningCode>,
        events: &mut EventSink<'_>,
    ) -> Option<usize> {
        if request.sites.is_empty() && request.hooks.is_empty() {
            return None;
        }
        if let Some(number) = self
            .sets
            .iter()
            .position(|known| known.set.request == request)
        {
            return Some(number);
        }
        let set = ProbeSet::new(request, events.observer, &mut events.tally, running);
        let path = set.module().path().display();
        let sites = &set.request.sites;
        let uprobes = set.traps().len();
        debug!(%path, sites = sites.len(), uprobes, "placed the traps");
        if self.verbose && !sites.is_empty() {
            let count = sites.iter().filter(|site| !site.internal).count();
            remark(format_args!(
                "{count} sites in {path}, at {uprobes} uprobes"
            ));
        }
        let number = self.sets.len();
        self.sets.push(SetInUse {
            set,
            open_links: 0,
            may_be_unmounted: false,
        });
        if uprobes > 0 {
            // This takes a while, so it is done before any thread waits. Linking reports a failure.
            let _ = self.load_program(number);
        }
        Some(number)
    }

    /// Makes the set's program the last of `programs`.
    fn load_program(&mut self, number: usize) -> io::Result<()> {
        if let Some(index) = self.programs.iter().position(|(set, _)| *set == number) {
            let loaded = self.programs.remove(index);
            self.programs.extend(loaded);
            return Ok(());
        }
        if self.programs.len() >= MAX_LOADED_PROGRAMS {
            self.programs.pop_front();
        }
        let audience = match &self.filter {
            HitFilter::Followed => Audience::Followed,
            HitFilter::Everyone(names) => Audience::Everyone {
                names: names.as_ref(),
            },
        };
        let program = HitProgram {
            channel: self.channel,
            audience,
            probe_set: number as u32,
            bytecode: &self.set(number).bytecode,
        };
        self.programs.push_back((number, program.load()?));
        Ok(())
    }

    /// Plants some of a set's traps. `None` if it has none of that stage. The result must be given
    /// to `release`.
    pub fn link(
        &mut self,
        key: LinkKey,
        into: LinkTarget,
        tally: &mut Tally,
    ) -> io::Result<Option<OwnedFd>> {
        if self.set(key.set).traps_of(key.stage).next().is_none() {
            return Ok(None);
        }
        self.load_program(key.set)?;
        let file = self.set(key.set).module().reopen(into.pid)?;
        // The reader still needs descriptors to look at the processes that it has.
        if limits::is_near_limit(file.as_fd()) {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        let about = file.metadata()?;
        self.channel.add_module_inode(about.ino());
        let (_, program) = self.programs.back().expect("it has just been loaded");
        let used = &mut self.sets[key.set];
        let link = used.set.link(program, &file, key.stage, into, tally)?;
        debug!(pid = into.pid, ?key, path = %used.set.module().path().display(), "linked");
        used.open_links += usize::from(link.is_some());
        used.may_be_unmounted = !is_on_root_file_system(&file);
        Ok(link)
    }

    /// Has the kernel write a linked set's traps into the process again. It does so for any new
    /// link, and leaves them when that is closed, since the first link still wants them.
    pub fn replant(&mut self, set: usize, pid: i32, tally: &mut Tally) -> io::Result<()> {
        let key = LinkKey::at_load(set);
        let into = LinkTarget {
            pid: Some(pid),
            generation: NEVER_FIRES,
        };
        let link = self.link(key, into, tally)?;
        self.release([(key, link)]);
        Ok(())
    }

    /// Whether a link to the set's file could be in the way of an unmount.
    pub fn may_be_unmounted(&self, set: usize) -> bool {
        self.sets[set].may_be_unmounted
    }

    /// Starts closing links. Returns whether their process should be held until `wait_for_closes`.
    pub fn release(&mut self, links: impl IntoIterator<Item = (LinkKey, Option<OwnedFd>)>) -> bool {
        let mut frees_a_mount = false;
        for (key, link) in links {
            let Some(link) = link else {
                continue;
            };
            let used = &mut self.sets[key.set];
            used.open_links -= 1;
            frees_a_mount |= used.may_be_unmounted && used.open_links == 0;
            self.closer.close(link);
        }
        frees_a_mount
    }

    /// Starts closing a link that belongs to no probe set.
    pub fn close(&mut self, link: OwnedFd) {
        self.closer.close(link);
    }

    /// A close waits for every thread that is in one of our programs. So a thread that spins there
    /// for the reader makes this last until that spin times out.
    pub fn wait_for_closes(&mut self) {
        self.closer.wait();
    }
}

fn is_on_root_file_system(file: &File) -> bool {
    match (file.metadata(), std::fs::metadata("/")) {
        (Ok(file), Ok(root)) => file.dev() == root.dev(),
        _ => false,
    }
}

//! Probing a library in every process.
//!
//! One link serves them all, so nothing is armed for each process and none ever waits. We learn of
//! a process from its first hit, when it may already have ended.

use super::arming::{Armer, Occasion};
use super::events::EventSink;
use super::process::{FollowedProcess, LinkKey};
use crate::attach::engine::bpf::{BpfMap, MapKind};
use crate::attach::engine::uprobe::probe_set::{
    AMBIGUOUS_SEMAPHORE, LinkStage, LinkTarget, ProbeRequest,
};
use crate::attach::engine::uprobe::record::NAME_BYTES;
use crate::attach::error::Error;
use crate::attach::target::modules::Mapped;
use crate::base::{LoadBias, remark};
use crate::probe::{self, Target};
use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;

/// A map whose keys are the names that pass. `None` if all do.
pub fn name_filter(names: &[String]) -> io::Result<Option<BpfMap>> {
    const KEY_BYTES: usize = NAME_BYTES as usize;
    if names.is_empty() {
        return Ok(None);
    }
    let map = BpfMap::new(MapKind::Hash, KEY_BYTES, 8, names.len())?;
    // The kernel's name for a thread is never longer, so no thread could pass under such a name.
    for name in names.iter().filter(|name| name.len() < KEY_BYTES) {
        let mut key = [0; KEY_BYTES];
        key[..name.len()].copy_from_slice(name.as_bytes());
        map.insert(&key, &[0; 8])?;
    }
    Ok(Some(map))
}

/// Links the target's libraries in every process, and says `ready`. Returns the links.
pub fn probe_everywhere(
    target: &Target,
    armer: &mut Armer<'_>,
    events: &mut EventSink<'_>,
) -> Result<Vec<OwnedFd>, Error> {
    // Two paths may lead to one library.
    let mut sets = BTreeSet::new();
    for path in &target.libraries {
        let module = armer.loader.open(path).map_err(|error| {
            Error::system("open the library")(io::Error::other(error.to_string()))
        })?;
        let nobody = probe::Process {
            pid: 0,
            program: path.clone(),
            invoked_as: None,
            names: Vec::new(),
        };
        let request = ProbeRequest {
            sites: events.observer.sites(&nobody, &module, LoadBias(0)),
            module,
            hooks: Vec::new(),
        };
        sets.extend(armer.linker.set_for(request, None, events));
    }
    let everyone = LinkTarget {
        pid: None,
        generation: 0,
    };
    let mut links = Vec::new();
    for set in sets {
        let late = armer.linker.set(set).sites_of(LinkStage::AfterRelocation);
        events.tally.skip(&late, AMBIGUOUS_SEMAPHORE);
        let link = armer
            .linker
            .link(LinkKey::at_load(set), everyone, &mut events.tally);
        links.extend(link.map_err(Error::system("plant uprobes"))?);
    }

    let paths: Vec<_> = target
        .libraries
        .iter()
        .map(|path| path.to_string_lossy())
        .collect();
    let mut ready = format!(
        "probing {} with uprobes, in every process",
        paths.join(", ")
    );
    if !target.execnames.is_empty() {
        ready += &format!(" called {}", target.execnames.join(" or "));
    }
    remark(format_args!("ready: {ready}"));
    Ok(links)
}

/// Before a hit is handed over, makes sure that the observer knows of its module in this process.
pub fn announce_module(
    process: &mut FollowedProcess,
    set: usize,
    bias: LoadBias,
    armer: &mut Armer<'_>,
    events: &mut EventSink<'_>,
) {
    if !process.program.sets_hit.insert(set) {
        return;
    }
    armer.update(process, Occasion::Poll, events);
    let (Some(traced), Some(task)) = (&process.traced, process.first_task()) else {
        return;
    };
    let module = armer.linker.set(set).module();
    let is_found = process.program.modules.iter().any(|loaded| {
        loaded.mapped.bias == bias && loaded.mapped.module.build_id() == module.build_id()
    });
    // The process has unloaded it or has ended, so the record is all that we have.
    if !is_found {
        events.note(task, Mapped::at(module.clone(), bias).note());
        events.observer.sites(&traced.about, module, bias);
    }
}

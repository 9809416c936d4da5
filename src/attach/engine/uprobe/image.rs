//! One module's sites, ready to be linked into any process that maps it.

use super::bpf::{Hook, Map, MapKind, Program, Uprobe};
use super::bytecode::Bytecode;
use super::channel::Channel;
use super::hit::{self, Audience, Hit};
use super::placement::{self, Site, Stop};
use super::trial;
use crate::attach::tally::Tally;
use crate::attach::target::modules::frame_rule;
use crate::base::LinkAddr;
use crate::dwarf::Module;
use crate::probe::{Armed, Observer};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::JoinHandle;

/// What is to be armed in a module.
pub struct Wish {
    pub module: Arc<Module>,
    pub sites: Arc<[Armed]>,
    pub loader_hook: Option<LinkAddr>,
}

impl PartialEq for Wish {
    fn eq(&self, other: &Wish) -> bool {
        let same_sites = || {
            self.sites
                .iter()
                .map(|armed| armed.site)
                .eq(other.sites.iter().map(|armed| armed.site))
        };
        Arc::ptr_eq(&self.module, &other.module)
            && self.loader_hook == other.loader_hook
            && same_sites()
    }
}

pub struct Image {
    pub wish: Wish,
    program: Option<Program>,
    /// Each cookie is only the offset of the trap's code.
    traps: Vec<(Uprobe, Vec<Armed>)>,
}

pub struct Workshop<'a> {
    pub channel: &'a Channel,
    pub audience: Audience<'a>,
    pub observer: &'a mut dyn Observer,
    pub tally: &'a mut Tally,
    pub is_occupied: &'a dyn Fn(LinkAddr) -> bool,
}

impl Image {
    /// `number` is what its records will carry. Sites that get no trap are put on the tally.
    pub fn new(wish: Wish, number: usize, workshop: Workshop<'_>) -> io::Result<Image> {
        let Workshop {
            channel,
            audience,
            observer,
            tally,
            is_occupied,
        } = workshop;
        let module = &*wish.module;
        let site = |&armed: &Armed| {
            Stop::Site(Site {
                armed,
                plan: observer.plan(armed.site),
                frame: frame_rule(module, armed.addr),
            })
        };
        let stops = wish
            .sites
            .iter()
            .map(site)
            .chain(wish.loader_hook.map(Stop::LoaderHook))
            .collect();
        let placed = placement::place(module, stops, is_occupied);
        placed
            .skipped
            .iter()
            .for_each(|&(armed, reason)| tally.skip(&[armed], reason));

        let (mut bytecode, mut traps) = (Bytecode::default(), Vec::new());
        for trap in &placed.traps {
            let sites: Vec<Armed> = trap.stops.iter().filter_map(Stop::armed).collect();
            let semaphore = trap.semaphore().map(|addr| module.file_offset(addr));
            match (module.file_offset(trap.addr), semaphore) {
                (Some(offset), None | Some(Some(_))) => {
                    traps.push((
                        Uprobe {
                            offset,
                            semaphore: semaphore.flatten(),
                            cookie: bytecode.add(trap).into(),
                        },
                        sites,
                    ));
                }
                _ => tally.skip(
                    &sites,
                    "the kernel cannot count on a semaphore that isn't in the file",
                ),
            }
        }
        let load = || {
            let bytes = bytecode.encode();
            let code = Map::new(MapKind::Array, 4, bytes.len(), 1)?;
            code.insert(&[0; 4], &bytes)?;
            let hit = Hit {
                channel,
                audience,
                image: number as u32,
                code: &code,
                code_bytes: bytes.len(),
            };
            Program::load(Hook::Uprobe, &hit.assemble())
        };
        let program = (!traps.is_empty()).then(load).transpose()?;
        Ok(Image {
            wish,
            program,
            traps,
        })
    }

    pub fn trap_count(&self) -> usize {
        self.traps.len()
    }

    /// Plants the traps in one process, or in all. `None` if there are none.
    pub fn link(
        &mut self,
        pid: Option<i32>,
        generation: u32,
        tally: &mut Tally,
    ) -> io::Result<Option<OwnedFd>> {
        let Some(program) = self.program.as_ref().filter(|_| !self.traps.is_empty()) else {
            return Ok(None);
        };
        let file = &self.wish.module.reopen(pid)?;
        let stamped = |(uprobe, _): &(Uprobe, _)| Uprobe {
            cookie: hit::cookie(generation, uprobe.cookie as u32),
            ..*uprobe
        };
        let uprobes: Vec<Uprobe> = self.traps.iter().map(stamped).collect();
        // If nobody has the file mapped yet, a refusal would come later, and in silence.
        let _witness = pid
            .is_none()
            .then(|| trial::private_mapping(file))
            .transpose()?;
        match program.link(file, &uprobes, pid) {
            Err(error) if trial::is_refusal(&error) => {
                let refused = trial::refused(file, &uprobes)?;
                for (_, sites) in self
                    .traps
                    .extract_if(.., |(uprobe, _)| refused.contains(&uprobe.offset))
                {
                    tally.skip(&sites, "this kernel's uprobes refuse the instruction");
                }
                if refused.is_empty() {
                    Err(error)
                } else {
                    self.link(pid, generation, tally)
                }
            }
            result => result.map(Some),
        }
    }
}

/// Closes links on threads of their own. Each close waits for the kernel's grace periods, and those can be shared.
#[derive(Default)]
pub struct Closer(Vec<JoinHandle<()>>);

impl Closer {
    const MAX_THREADS: usize = 128;

    pub fn close(&mut self, link: OwnedFd) {
        self.0.retain(|thread| !thread.is_finished());
        if self.0.len() >= Closer::MAX_THREADS {
            let _ = self.0.remove(0).join();
        }
        // If no thread can be had, the link is dropped here.
        self.0.extend(
            std::thread::Builder::new()
                .stack_size(64 << 10)
                .spawn(move || drop(link)),
        );
    }

    pub fn wait(&mut self) {
        self.0.drain(..).for_each(|thread| drop(thread.join()));
    }
}

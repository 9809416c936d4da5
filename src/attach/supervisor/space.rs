//! One address space: what we have changed in it, and what is to be done with it next.

use crate::attach::engine::agent::Mailbox;
use crate::attach::engine::patcher::Patcher;
use crate::attach::target::memory::Memory;
use crate::attach::target::modules::overlap;
use crate::base::procfs::Map;
use crate::language::Interpreter;
use crate::probe::ScriptRequest;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Instant;
use std::{io, ops::Range, rc::Rc};

/// A handler that leaves by `longjmp` never returns its frame, so the oldest are forgotten.
const MOST_SIGNAL_FRAMES: usize = 1024;

/// Linkers make four or five segments.
const MOST_SEGMENTS: usize = 16;

pub type SharedSpace = Rc<RefCell<Space>>;

/// Why all tasks of a space are being brought to a stop. A later variant overrides an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    /// To go back from copies to traps, and to plant those afresh where the code has changed.
    Refresh,
    Leave,
}

#[derive(Clone, Copy)]
pub struct Gathering {
    pub purpose: Purpose,
    /// When the tasks were asked to stop. `None` until the current stop has been handled.
    pub asked_at: Option<Instant>,
}

/// The agent of an interpreter whose script is traced.
#[derive(Clone)]
pub struct SpaceAgent {
    pub interpreter: &'static dyn Interpreter,
    pub request: ScriptRequest,
    /// `None` until the module that holds the interpreter is mapped.
    pub version: Option<u32>,
    /// `None` until the agent is loaded.
    pub mailbox: Option<Mailbox>,
}

pub struct Space {
    pub agent: Option<SpaceAgent>,
    pub patcher: Patcher,
    pub gathering: Option<Gathering>,
    pub fired_frames: FiredFrames,
    pub mapped_files: MappedFiles,
}

impl Space {
    /// The space of the thread `tid`, with nothing of ours in it.
    pub fn open(tid: i32) -> io::Result<SharedSpace> {
        let memory = Memory::open(tid)?;
        // It is looked for now, because the process may hide its mappings from us later.
        memory.syscall_instruction(tid)?;
        Ok(Rc::new(RefCell::new(Space {
            agent: None,
            patcher: Patcher::new(memory),
            gathering: None,
            fired_frames: FiredFrames::default(),
            mapped_files: MappedFiles::default(),
        })))
    }

    /// The space of a forked child. `patcher` is what the parent's was when its memory was copied.
    pub fn forked(&self, patcher: &Patcher, child: i32) -> io::Result<SharedSpace> {
        let mut space = Space {
            agent: self.agent.clone(),
            patcher: patcher.forked(child)?,
            gathering: None,
            fired_frames: self.fired_frames.clone(),
            mapped_files: self.mapped_files.clone(),
        };
        // What the parent's memory was waiting for, the child's needs too.
        if let Some(gathering) = self.gathering {
            space.request(gathering.purpose);
        }
        Ok(Rc::new(RefCell::new(space)))
    }

    /// Has all tasks brought to a stop, once the current stop has been handled.
    pub fn request(&mut self, purpose: Purpose) {
        let gathering = self.gathering.get_or_insert(Gathering {
            purpose,
            asked_at: None,
        });
        gathering.purpose = gathering.purpose.max(purpose);
    }

    pub fn is_being_left(&self) -> bool {
        self.gathering
            .is_some_and(|gathering| gathering.purpose == Purpose::Leave)
    }

    /// Has the whole space go back to traps, and stay with them.
    pub fn fall_back_to_traps(&mut self, reason: &str) {
        tracing::debug!(reason, "falling back to traps");
        let traps_only = &mut self.patcher.copies.traps_only;
        traps_only.get_or_insert_with(|| reason.to_owned());
        self.request(Purpose::Refresh);
    }
}

/// The signal frames whose site had fired when the signal came, and must not fire again when the
/// handler returns.
#[derive(Clone, Default)]
pub struct FiredFrames(Vec<SignalFrame>);

#[derive(Clone, Copy)]
struct SignalFrame {
    sp: u64,
    pc: u64,
}

impl FiredFrames {
    /// A handler interrupts code whose stack pointer is `sp`. `fired_at` is where that code will go
    /// on, if the site there has fired.
    pub fn enter(&mut self, sp: u64, fired_at: Option<u64>) {
        self.0.retain(|frame| frame.sp != sp);
        if let Some(pc) = fired_at {
            self.0.push(SignalFrame { sp, pc });
        }
        if self.0.len() > MOST_SIGNAL_FRAMES {
            self.0.remove(0);
        }
    }

    /// A handler has returned to `sp` and `pc`. Returns whether the site there has fired.
    pub fn leave(&mut self, sp: u64, pc: u64) -> bool {
        match self.0.iter().rposition(|frame| frame.sp == sp) {
            Some(index) => self.0.remove(index).pc == pc,
            None => false,
        }
    }
}

/// Where files are mapped, as far as we have seen. Memory that is made executable there may be a new
/// module. Elsewhere it is generated code, which some programs protect anew thousands of times a
/// second, so that reading the list of mappings each time would be expensive.
#[derive(Clone, Default)]
pub struct MappedFiles {
    /// The end of each range by its start. Ranges that were unmapped may still be here.
    ends: BTreeMap<u64, u64>,
}

impl MappedFiles {
    pub fn of(maps: &[Map]) -> MappedFiles {
        let mut files = MappedFiles::default();
        for map in maps {
            if map.inode != 0 && !map.shared && !map.executable {
                files.add(map.range.clone());
            }
        }
        files
    }

    pub fn add(&mut self, range: Range<u64>) {
        let end = self.ends.entry(range.start).or_default();
        *end = range.end.max(*end);
    }

    pub fn remove(&mut self, range: &Range<u64>) {
        if self
            .ends
            .get(&range.start)
            .is_some_and(|&end| end <= range.end)
        {
            self.ends.remove(&range.start);
        }
    }

    /// The widest range that has this address. A loader's first mapping of a file spans the whole module.
    pub fn around(&self, addr: u64) -> Option<Range<u64>> {
        let nearest = self.ends.range(..=addr).rev().take(MOST_SEGMENTS);
        let (&start, &end) = nearest.filter(|(_, end)| addr < **end).last()?;
        Some(start..end)
    }

    pub fn has_any_of(&self, range: &Range<u64>) -> bool {
        let mut earlier = self.ends.range(..range.end);
        earlier.any(|(&start, &end)| overlap(&(start..end), range))
    }
}

//! What our programs in the kernel share with us: one ring for all records, and the maps that steer
//! the programs.
//!
//! One ring keeps hits, forks, execs and exits in the order in which they happened. Hits stop short
//! of filling it, so that there is room for the rest. What does not fit is counted for its thread,
//! and the count goes into that thread's next record.

use super::scratch;
use crate::attach::engine::bpf::KernelLayout;
use crate::attach::engine::bpf::{BpfMap, MapKind, MappedWords, PidNamespace, Ring};
use std::io;
use std::sync::atomic::Ordering::SeqCst;

pub const RING_BYTES: i32 = 32 << 20;
/// Room for requests from 10,000 threads at once.
const HOLD_REQUESTS_BYTES: usize = 256 << 10;
/// The most processes that are followed at once. It also bounds the threads with lost hits, and the
/// files that are known to be modules.
const MAX_ENTRIES: usize = 32 << 10;
/// A thread keeps its scratch area while it is preempted or waits for a page, so there are several
/// for each processor.
const SCRATCH_AREAS_PER_PROCESSOR: usize = 4;

/// Words that the kernel's programs, the reader and the holder all see.
#[derive(Clone, Copy)]
pub enum ControlWord {
    /// Set once, at the end. The links take a while to close, and nothing may be recorded or wait
    /// meanwhile.
    Stopped,
    /// A wait for the reader has timed out. No thread waits again until the reader clears this.
    Stalled,
    /// How long, in nanoseconds, the holder keeps a thread for a reader that makes no progress.
    HoldLimit,
    /// The holder has died, so no process is held whatever its entry says.
    HolderIsGone,
    /// Some hit has been lost. Until then no record needs to look for a count.
    AnyLost,
    /// Lost hits that could not be counted for their thread.
    LostElsewhere,
}

impl ControlWord {
    const BYTES: usize = 8 * (ControlWord::LostElsewhere as usize + 1);
}

/// What the kernel's programs know of a process that we follow.
#[derive(Clone, Copy, Default)]
pub struct FollowEntry {
    /// Only links whose cookies carry this number may fire. An exec or a fork makes it 0, which no
    /// link has.
    pub generation: u32,
    /// The holder has seized it.
    pub held: bool,
}

impl FollowEntry {
    pub const GENERATION_OFFSET: i32 = 0;
    pub const HELD_OFFSET: i32 = 4;
}

pub struct Channel {
    pub ring: Ring,
    /// Each asks the holder to stop a thread. It has the thread's ids, and the position in `ring`
    /// that the reader must reach before the thread runs on.
    pub hold_requests: Ring,
    /// A `FollowEntry` by pid.
    pub followed: BpfMap,
    /// A count of lost hits by tid.
    pub lost: BpfMap,
    /// Its keys are the inode numbers of the files that followed processes run code from.
    pub module_inodes: BpfMap,
    pub scratch: BpfMap,
    /// A power of two.
    pub scratch_areas: i32,
    pub control: BpfMap,
    control_words: MappedWords,
    pub layout: KernelLayout,
    pub namespace: PidNamespace,
}

impl Channel {
    /// Makes the maps. `programs::open_channel` also fills in our pid namespace.
    pub fn new(layout: KernelLayout) -> io::Result<Channel> {
        let control = BpfMap::new(MapKind::Array, 4, ControlWord::BYTES, 1)?;
        let processors = std::thread::available_parallelism().map_or(1, usize::from);
        let areas = (SCRATCH_AREAS_PER_PROCESSOR * processors)
            .next_power_of_two()
            .clamp(32, 1024);
        Ok(Channel {
            namespace: PidNamespace::find(layout)?,
            ring: Ring::new(RING_BYTES as usize)?,
            hold_requests: Ring::new(HOLD_REQUESTS_BYTES)?,
            followed: BpfMap::new(MapKind::Hash, 4, 8, MAX_ENTRIES)?,
            lost: BpfMap::new(MapKind::Hash, 4, 8, MAX_ENTRIES)?,
            module_inodes: BpfMap::new(MapKind::SparseHash, 8, 8, MAX_ENTRIES)?,
            scratch: BpfMap::new(MapKind::Array, 4, scratch::END as usize, areas)?,
            scratch_areas: areas as i32,
            control_words: MappedWords::writable(&control, ControlWord::BYTES)?,
            control,
            layout,
        })
    }

    pub fn get(&self, word: ControlWord) -> u64 {
        self.control_words[word as usize].load(SeqCst)
    }

    pub fn is_set(&self, word: ControlWord) -> bool {
        self.get(word) != 0
    }

    pub fn set(&self, word: ControlWord, value: u64) {
        self.control_words[word as usize].store(value, SeqCst);
    }

    /// Adds a process to those that the kernel's programs report on, or changes its entry.
    pub fn follow(&self, pid: i32, entry: FollowEntry) -> io::Result<()> {
        let value = u64::from(entry.generation) | u64::from(entry.held) << 32;
        self.followed
            .insert(&pid.to_le_bytes(), &value.to_le_bytes())
    }

    /// `None` if the process is not followed.
    pub fn entry(&self, pid: i32) -> Option<FollowEntry> {
        let value = self.followed.get(&pid.to_le_bytes())?;
        Some(FollowEntry {
            generation: value as u32,
            held: value >> 32 != 0,
        })
    }

    pub fn unfollow(&self, pid: i32) {
        self.followed.remove(&pid.to_le_bytes());
    }

    /// Lets plans fault in pages of this file, whatever kind of file system it is on.
    pub fn add_module_inode(&self, inode: u64) {
        // If the map is full, values in the file's untouched pages show as unreadable.
        let _ = self.module_inodes.insert(&inode.to_le_bytes(), &[0; 8]);
    }

    /// The hits that a thread has lost, and that no record has told of.
    pub fn take_lost(&self, tid: i32) -> u64 {
        let lost = self.lost.get(&tid.to_le_bytes());
        self.lost.remove(&tid.to_le_bytes());
        lost.unwrap_or(0)
    }
}

//! What the kernel's programs share with us.

use crate::attach::engine::bpf::{BpfMap, KernelLayout, MapKind, MappedWords, PidNamespace, Ring};
use std::io;
use std::sync::atomic::Ordering::SeqCst;

/// About 300,000 system calls, or a tenth of a second of a thread that does nothing else.
const RING_BYTES: usize = 32 << 20;

/// The kernel's `PID_MAX_LIMIT`.
pub const PID_LIMIT: usize = 4 << 20;

/// What is known of a process, when only the target is traced.
#[derive(Clone, Copy)]
pub enum Following {
    No = 0,
    /// It is our own child until it has run its command.
    AfterExec = 1,
    Yes = 2,
}

/// An array of one value, which both sides read and write in place.
pub struct SharedWords {
    pub map: BpfMap,
    pub words: MappedWords,
}

impl SharedWords {
    pub fn new(count: usize) -> io::Result<SharedWords> {
        let bytes = count * size_of::<u64>();
        let map = BpfMap::new(MapKind::Array, 4, bytes, 1)?;
        Ok(SharedWords {
            words: MappedWords::writable(&map, bytes)?,
            map,
        })
    }
}

pub struct KernelMaps {
    pub ring: Ring,
    /// One word: the number of events for which the ring had no room.
    pub lost: SharedWords,
    /// A word for each probe. For one that only counts, it has the events that were not yet handed over.
    pub counts: SharedWords,
    /// A `Following` for each pid, one byte each. `None` if every process is traced.
    ///
    /// A fork copies the parent's byte to the child's, so a pid that is used again starts afresh.
    pub followed: Option<SharedWords>,
    pub namespace: PidNamespace,
}

impl KernelMaps {
    pub fn new(probes: usize, only_followed: bool) -> io::Result<KernelMaps> {
        let lost = SharedWords::new(1)?;
        let mut followed = None;
        if only_followed {
            followed = Some(SharedWords::new(PID_LIMIT / size_of::<u64>())?);
        }
        let namespace = PidNamespace::find(KernelLayout::of_this_kernel()?)?;
        Ok(KernelMaps {
            ring: Ring::new(RING_BYTES)?,
            lost,
            counts: SharedWords::new(probes.max(1))?,
            followed,
            namespace,
        })
    }

    pub fn follow(&self, pid: i32, state: Following) {
        let pid = pid as usize;
        if let Some(followed) = &self.followed
            && let Some(word) = followed.words.get(pid / 8)
        {
            let shift = 8 * (pid % 8);
            let with_state = |old: u64| Some(old & !(0xff << shift) | (state as u64) << shift);
            // It fails only if the closure gives `None`.
            let _ = word.fetch_update(SeqCst, SeqCst, with_state);
        }
    }
}

//! The records that our programs in the kernel write to the ring, and that the reader reads.

/// The offsets of the words with which every record starts.
pub mod header {
    /// A `RecordKind`, and in the high half the number of the probe set that was hit.
    pub const KIND: i32 = 0;
    /// The `ThreadIds` of the thread that the record is about.
    pub const IDS: i32 = 8;
    pub const NANOS: i32 = 16;
    /// Hits that the thread has lost since its last record.
    pub const LOST: i32 = 24;
    /// A word whose meaning depends on the kind.
    pub const DETAIL: i32 = 32;
    pub const END: i32 = 40;
}

/// The size of a thread's name in the kernel, with its NUL.
pub const NAME_BYTES: i32 = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RecordKind {
    /// The detail is the load bias. The body has hits as in `trace::raw`.
    Hits = 0,
    /// As `Hits`, at a hook: the process's modules may have changed, and the thread waits for us.
    ModulesHook,
    /// As `Hits`, at a hook: the thread is about to call exec or to exit, and waits for us.
    EndHook,
    /// A process that we did not know has come to a system-wide site. The body is its name.
    Found,
    /// The detail is the new task's ids. The body is its name.
    Spawn,
    /// The body is the new name.
    Exec,
    /// The detail is the wait status.
    Exit,
    /// A signal that has no handler. The detail is its number, and the body has the pc, the
    /// signal's code and its address.
    Signal,
    /// From the holder: a process's first thread is about to end, and its memory is still there.
    /// The detail is 1 if the other threads end with it.
    Exiting,
    /// From the holder: the thread has run a trap that is no uprobe. The detail is its address.
    StrayTrap,
}

impl RecordKind {
    /// In the order of their numbers.
    const ALL: [RecordKind; 10] = [
        RecordKind::Hits,
        RecordKind::ModulesHook,
        RecordKind::EndHook,
        RecordKind::Found,
        RecordKind::Spawn,
        RecordKind::Exec,
        RecordKind::Exit,
        RecordKind::Signal,
        RecordKind::Exiting,
        RecordKind::StrayTrap,
    ];
}

/// A thread and its process, as our pid namespace numbers them. In a word, the process has the high
/// half.
#[derive(Clone, Copy, Debug)]
pub struct ThreadIds {
    pub pid: i32,
    pub tid: i32,
}

impl ThreadIds {
    /// Where the process's id lies within the word.
    pub const PID_OFFSET: i32 = 4;

    pub fn from_word(word: u64) -> ThreadIds {
        ThreadIds {
            pid: (word >> 32) as i32,
            tid: word as i32,
        }
    }

    pub fn to_word(self) -> u64 {
        u64::from(self.pid as u32) << 32 | u64::from(self.tid as u32)
    }
}

pub struct RingRecord<'a> {
    pub kind: RecordKind,
    pub probe_set: usize,
    pub ids: ThreadIds,
    pub nanos: u64,
    pub lost: u64,
    pub detail: u64,
    pub body: &'a [u64],
}

impl RingRecord<'_> {
    /// Only our own programs can write to the ring, so the words are trusted.
    pub fn decode(words: &[u64]) -> RingRecord<'_> {
        let (head, body) = words.split_at(header::END as usize / 8);
        let field = |offset: i32| head[offset as usize / 8];
        RingRecord {
            kind: RecordKind::ALL[field(header::KIND) as u32 as usize],
            probe_set: (field(header::KIND) >> 32) as usize,
            ids: ThreadIds::from_word(field(header::IDS)),
            nanos: field(header::NANOS),
            lost: field(header::LOST),
            detail: field(header::DETAIL),
            body,
        }
    }

    /// The body, for the kinds that have a name there.
    pub fn name(&self) -> String {
        let bytes = self.body.iter().flat_map(|word| word.to_le_bytes());
        let name: Vec<u8> = bytes.take_while(|&byte| byte != 0).collect();
        String::from_utf8_lossy(&name).into_owned()
    }
}

//! An agent's mailbox, as the tracer sees it. `struct mailbox` in `agents/agent.h` has its layout.
//!
//! The agent appends messages, and starts again from the beginning only after it has rung the
//! doorbell. So at any other stop we only read.

use crate::attach::target::memory::Memory;
use crate::trace::raw::TaskId;
use crate::vars::Depth;
use std::io;

const WORD_BYTES: u64 = 8;
/// The offsets of its fields.
const WRITTEN: u64 = 0;
const REPLY: u64 = 8;
const VERSION: u64 = 16;
const VALUE_DEPTH: u64 = 24;
const MESSAGES: u64 = 32;
/// `MAILBOX_WORDS` in the agent.
const CAPACITY: u64 = 32 << 10;

#[derive(Clone)]
pub struct Mailbox {
    addr: u64,
    /// How many words have been taken since the doorbell last rang.
    taken: u64,
    /// The task whose messages it holds. In a forked child, that may be a thread that was left behind.
    pub writer: Option<TaskId>,
}

impl Mailbox {
    pub fn new(addr: u64, writer: TaskId) -> Mailbox {
        Mailbox {
            addr,
            taken: 0,
            writer: Some(writer),
        }
    }

    /// Tells a new agent the interpreter's version, and how much of each value is wanted.
    pub fn configure(
        memory: &Memory,
        addr: u64,
        version: u32,
        values: Option<Depth>,
    ) -> io::Result<()> {
        let depth: u64 = match values {
            None => 0,
            Some(Depth::Deep) => 2,
            Some(_) => 1,
        };
        memory.write(addr + VERSION, &u64::from(version).to_ne_bytes())?;
        memory.write(addr + VALUE_DEPTH, &depth.to_ne_bytes())
    }

    /// The messages that are new since the last call.
    pub fn take(&mut self, memory: &Memory) -> io::Result<Vec<u64>> {
        let mut written = [0; WORD_BYTES as usize];
        memory.read(self.addr + WRITTEN, &mut written)?;
        let written = u64::from_ne_bytes(written);
        // A count beyond the capacity was not written by the agent.
        if written <= self.taken || written > CAPACITY {
            return Ok(Vec::new());
        }
        let addr_of = |word: u64| self.addr + MESSAGES + word * WORD_BYTES;
        let bytes = memory.bytes(addr_of(self.taken)..addr_of(written))?;
        self.taken = written;
        let words = bytes.as_chunks().0.iter();
        Ok(words.map(|word| u64::from_ne_bytes(*word)).collect())
    }

    /// Answers the doorbell that `task` has rung, once all messages have been taken.
    pub fn answer(&mut self, memory: &Memory, task: TaskId, reply: u32) -> io::Result<()> {
        self.taken = 0;
        self.writer = Some(task);
        // The thread may stop again before it has cleared the count itself.
        const _: () = assert!(REPLY == WRITTEN + WORD_BYTES);
        let words = [0, u64::from(reply)].map(u64::to_ne_bytes);
        memory.write(self.addr + WRITTEN, words.as_flattened())
    }
}

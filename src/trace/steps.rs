//! The steps of one run: every instruction that ran, with the registers that it read.
//!
//! Only `why` records steps, to follow a symptom back to its origin. The file passes from its
//! recorder to it and is then deleted, so unlike a trace it has no version. It is a line of JSON,
//! followed by each task's `instructions` and `words`.

use super::context::Input;
use super::note::Ending;
use crate::base::{Bytes, LinkAddr, LoadBias};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::ops::Range;
use std::path::Path;

/// Arrays are read in pieces of this size, which fit in the processor's cache.
const PIECE_BYTES: usize = 256 << 10;

#[derive(Default, Serialize, Deserialize)]
pub struct StepLog {
    pub modules: Vec<SteppedModule>,
    /// Each instruction that ran, once.
    pub instructions: Vec<SteppedInstruction>,
    pub lines: Vec<SteppedLine>,
    pub files: Vec<SteppedFile>,
    /// In the order in which they began.
    pub tasks: Vec<TaskSteps>,
    /// How many steps the run took, with those outside the window.
    pub total: u64,
}

#[derive(Serialize, Deserialize)]
pub struct SteppedModule {
    pub path: String,
    /// A hash of what it loads. Equal modules have equal instructions at equal addresses.
    pub identity: u64,
    /// It is no runtime library, and has a line table.
    pub has_own_lines: bool,
    /// Its global variables, if it has own lines.
    pub globals: Vec<(String, Range<u64>)>,
}

#[derive(Serialize, Deserialize)]
pub struct SteppedInstruction {
    #[serde(rename = "m")]
    pub module: u32,
    #[serde(rename = "a")]
    pub addr: LinkAddr,
    /// Its encoding and what follows that, as a little-endian number.
    #[serde(rename = "b")]
    pub bytes: u128,
    /// An index into `StepLog::lines`.
    #[serde(rename = "l")]
    pub line: u32,
}

/// A line of a function, in one chain of inlined calls.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SteppedLine {
    /// Empty if not even a symbol names it.
    pub function: String,
    /// An index into `StepLog::files`. There is none without a line table.
    pub file: Option<u32>,
    pub number: u32,
    /// The line of the call, if the function is inlined.
    pub caller: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct SteppedFile {
    pub path: String,
    /// It belongs to the language's standard library.
    pub is_standard: bool,
    /// It was changed after its module was built, so it may not be the text that was compiled.
    pub is_newer: bool,
    /// `None` if it was not found.
    pub text: Option<String>,
}

/// What one task did in one program. An exec starts a new one.
#[derive(Default, Serialize, Deserialize)]
pub struct TaskSteps {
    /// How many began before it, with those that took no step.
    pub number: u32,
    pub pid: i32,
    /// What the kernel calls the process.
    pub name: String,
    pub start: TaskStart,
    pub thread_pointer: u64,
    /// By module.
    pub biases: Vec<(u32, LoadBias)>,
    pub calls: Vec<SteppedCall>,
    /// `None` if it went on in another program.
    pub ending: Option<Ending>,
    /// The last signal that it was given.
    pub signal: Option<i32>,
    /// Steps before the first, or after the last, lay outside the window.
    pub lacks_start: bool,
    pub lacks_end: bool,
    /// For each step, an index into `StepLog::instructions`.
    #[serde(skip)]
    pub instructions: Vec<u32>,
    /// The recorded words of all its steps, one after another.
    #[serde(skip)]
    pub words: Vec<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum TaskStart {
    #[default]
    Exec,
    Fork,
    Thread,
}

/// A system call. A task that starts with an exec has that as its first, with its arguments and its
/// environment as what was received.
#[derive(Default, Serialize, Deserialize)]
pub struct SteppedCall {
    /// How many steps came before it. The last of those made the call, or called the code that did.
    pub position: u32,
    /// Those of its modern form.
    pub number: i64,
    pub arguments: [u64; 6],
    pub result: Option<i64>,
    /// What the kernel wrote into the process.
    pub received: Vec<MemoryRegion>,
    /// What the process wrote to a descriptor.
    pub sent: Vec<MemoryRegion>,
    /// Memory that no longer holds what was written there, as in a new mapping.
    pub cleared: Option<Range<u64>>,
    pub input: Option<Input>,
}

#[derive(Serialize, Deserialize)]
pub struct MemoryRegion {
    pub range: Range<u64>,
    /// Its first bytes, as far as they were kept.
    pub bytes: Bytes,
}

/// One step of the bad run, which a re-run is to take as the good run took it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ForcedStep {
    /// The `number` of its task.
    pub task: u32,
    /// The `identity` of its module.
    pub module: u64,
    pub addr: LinkAddr,
    /// How often its task has run the instruction before.
    pub earlier_runs: u32,
    /// The control has none, and only stops there.
    pub change: Option<ForcedChange>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ForcedChange {
    /// The branch goes to this address of its module.
    GoTo(LinkAddr),
    /// The instruction finds this value in the register with this DWARF number.
    Register { number: u16, value: u64 },
}

impl StepLog {
    pub fn write(&self, path: &Path) -> io::Result<()> {
        let mut file = BufWriter::with_capacity(PIECE_BYTES, File::create(path)?);
        serde_json::to_writer(&mut file, self)?;
        file.write_all(b"\n")?;
        for task in &self.tasks {
            write_array(&mut file, &task.instructions, u32::to_le_bytes)?;
            write_array(&mut file, &task.words, u64::to_le_bytes)?;
        }
        file.flush()
    }

    pub fn read(path: &Path) -> io::Result<StepLog> {
        let mut file = BufReader::with_capacity(PIECE_BYTES, File::open(path)?);
        let mut head = Vec::new();
        file.read_until(b'\n', &mut head)?;
        let mut log: StepLog = serde_json::from_slice(&head)?;
        for task in &mut log.tasks {
            task.instructions = read_array(&mut file, u32::from_le_bytes)?;
            task.words = read_array(&mut file, u64::from_le_bytes)?;
        }
        Ok(log)
    }
}

fn write_array<T: Copy, const BYTES: usize>(
    file: &mut impl Write,
    items: &[T],
    encode: fn(T) -> [u8; BYTES],
) -> io::Result<()> {
    file.write_all(&(items.len() as u64).to_le_bytes())?;
    for piece in items.chunks(PIECE_BYTES / BYTES) {
        let encoded: Vec<[u8; BYTES]> = piece.iter().copied().map(encode).collect();
        file.write_all(encoded.as_flattened())?;
    }
    Ok(())
}

fn read_array<T, const BYTES: usize>(
    file: &mut impl Read,
    decode: fn([u8; BYTES]) -> T,
) -> io::Result<Vec<T>> {
    let mut len = [0; 8];
    file.read_exact(&mut len)?;
    let len = u64::from_le_bytes(len) as usize;
    let mut items = Vec::new();
    items.try_reserve_exact(len)?;
    let mut buffer = vec![[0; BYTES]; PIECE_BYTES / BYTES];
    while items.len() < len {
        let count = buffer.len().min(len - items.len());
        file.read_exact(buffer[..count].as_flattened_mut())?;
        items.extend(buffer[..count].iter().copied().map(decode));
    }
    Ok(items)
}

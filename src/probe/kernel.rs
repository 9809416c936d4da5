//! Probes in the kernel: what an observer asks for, and what it gets.
//!
//! A thread cannot be kept waiting at a tracepoint, so all that a handler will look at is copied
//! when the probe fires. The observer lists those reads as expressions over the probe's arguments.
//! The copies come back with their addresses, and are looked up by address. So a list that is too
//! long costs only time, and one that is too short gives an error, and never a wrong value.

use crate::arch::Reg;
use crate::vars::{Machine, plan::Arithmetic};
use std::rc::Rc;

/// The most that one probe may copy. BPF reaches into a record with offsets of 15 bits.
pub const MAX_KERNEL_COPY_BYTES: usize = 28 << 10;

/// The most reads that one probe may have, which keeps its program within the verifier's patience.
pub const MAX_KERNEL_READS: usize = 96;

/// How deep a `KernelValue` may be. Each level takes a word of a BPF program's 512 bytes of stack.
pub const MAX_KERNEL_VALUE_DEPTH: usize = 32;

/// The most frames that the kernel unwinds, unless `perf_event_max_stack` was changed.
pub const MAX_KERNEL_STACK_FRAMES: usize = 127;

/// The kernel keeps a thread's name in so many bytes, with a NUL at the end.
pub const THREAD_NAME_BYTES: usize = 16;

/// Among the arguments of a system call's return, this one is the result.
pub const SYSCALL_RESULT: usize = 6;

#[derive(Clone, Debug)]
pub struct KernelProbe {
    pub hook: KernelHook,
    pub capture: KernelCapture,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KernelHook {
    Tracepoint {
        name: &'static str,
        arguments: usize,
    },
    Syscall {
        number: u32,
        returns: bool,
    },
}

/// In which threads a probe fires, and what it copies there.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KernelCapture {
    /// It fires only in threads that pass one of these. With `None` it fires in all.
    pub only_in: Option<Vec<ThreadTest>>,
    pub reads: Vec<KernelRead>,
    /// `KernelEvent::credentials` is wanted.
    pub credentials: bool,
    /// How many frames `KernelEvent::stack` may have.
    pub stack_frames: usize,
    /// Nothing is copied, not even the time. The observer is only told how often the probe has fired.
    pub only_counts: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ThreadTest {
    Pid(i32),
    Name(Vec<u8>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressSpace {
    Kernel,
    /// That of the process in which the probe fires.
    User,
}

/// A number that can be worked out when the probe fires.
#[derive(Clone, Debug, PartialEq)]
pub enum KernelValue {
    Const(u64),
    Argument(usize),
    /// The address of the thread's `task_struct`.
    CurrentTask,
    Compute(Arithmetic, Rc<KernelValue>, Rc<KernelValue>),
    /// From 1 to 8 bytes, with zeros above them. What cannot be read is 0.
    Load(AddressSpace, Rc<KernelValue>, u8),
}

#[derive(Clone, Debug, PartialEq)]
pub struct KernelRead {
    pub space: AddressSpace,
    pub address: Rc<KernelValue>,
    /// `None` reads a C string.
    pub len: Option<Rc<KernelValue>>,
    /// The most bytes that are read.
    pub max: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ThreadCredentials {
    pub parent: i32,
    pub uid: u32,
    pub euid: u32,
    pub gid: u32,
    pub egid: u32,
}

pub struct KernelEvent<'a> {
    /// The index of its probe.
    pub probe: usize,
    /// Since tracing began.
    pub nanos: u64,
    /// Both are 0 for the idle task, and for a thread outside our pid namespace.
    pub pid: i32,
    pub tid: i32,
    pub cpu: u32,
    pub name: &'a [u8],
    /// The address of the thread's `task_struct`.
    pub task: u64,
    pub credentials: Option<ThreadCredentials>,
    /// Those of a tracepoint. A system call has six, and at its return also its result.
    pub arguments: &'a [u64],
    /// The return addresses on the kernel's stack, innermost first. The first few are the probe's own.
    pub stack: &'a [u64],
    pub copies: &'a [MemoryCopy],
}

/// What one `KernelRead` gave.
#[derive(Clone, Default)]
pub struct MemoryCopy {
    pub address: u64,
    /// A string has its NUL, unless it was cut. There are none if the read failed.
    pub bytes: Vec<u8>,
    pub has_failed: bool,
}

impl KernelEvent<'_> {
    /// The copies that hold `addr`, each from there to its end.
    fn copies_from(&self, addr: u64) -> impl Iterator<Item = &[u8]> {
        self.copies.iter().filter_map(move |copy| {
            let offset = usize::try_from(addr.checked_sub(copy.address)?).ok()?;
            copy.bytes.get(offset..)
        })
    }

    /// Whether the kernel tried to read at this address, and could not.
    pub fn has_failed_at(&self, addr: u64) -> bool {
        self.copies
            .iter()
            .any(|copy| copy.has_failed && copy.address == addr)
    }
}

/// The memory that was copied. No register was, and an observer must not ask for one.
impl Machine for KernelEvent<'_> {
    fn register(&self, _: Reg) -> u64 {
        0
    }

    fn vector(&self, _: u8) -> Option<[u8; 16]> {
        None
    }

    fn thread_pointer(&self) -> u64 {
        0
    }

    fn read(&self, addr: u64, into: &mut [u8]) -> Option<()> {
        let bytes = self
            .copies_from(addr)
            .find_map(|bytes| bytes.get(..into.len()))?;
        into.copy_from_slice(bytes);
        Some(())
    }

    fn read_string(&self, addr: u64, max: usize) -> Option<Vec<u8>> {
        for bytes in self.copies_from(addr) {
            let bytes = &bytes[..bytes.len().min(max)];
            match memchr::memchr(0, bytes) {
                Some(len) => return Some(bytes[..len].to_vec()),
                None if bytes.len() == max => return Some(bytes.to_vec()),
                None => {}
            }
        }
        (max == 0).then(Vec::new)
    }
}

//! The `bpf` system call. Each structure here is the part of `union bpf_attr` that one command
//! reads.

#![allow(unsafe_code)]

use super::asm::Code;
use super::own_types;
use crate::base::FileOffset;
use memmap2::{MmapOptions, MmapRaw};
use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;

#[derive(Clone, Copy)]
enum BpfCommand {
    MapCreate = 0,
    MapLookup = 1,
    MapUpdate = 2,
    MapDelete = 3,
    ProgramLoad = 5,
    ProgramRun = 10,
    TracepointOpen = 17,
    BtfLoad = 18,
    LinkCreate = 28,
}

const ATTACH_UPROBE_MULTI: u32 = 48;
/// Reading a process's memory is only for programs under a licence that the kernel knows to agree
/// with its own.
const LICENCE: &CStr = c"Dual MIT/GPL";
const NAME: [u8; 16] = *b"stepdiff\0\0\0\0\0\0\0\0";

/// # Safety
/// `attributes` must be what `command` expects, without padding, and its addresses must be valid
/// for that use.
unsafe fn bpf<T>(command: BpfCommand, attributes: &mut T) -> io::Result<i32> {
    // SAFETY: the caller's promise.
    let result = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command as i32,
            std::ptr::from_mut(attributes),
            size_of::<T>(),
        )
    };
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result as i32)
    }
}

/// # Safety
/// As for `bpf`, and `command` must return a descriptor.
unsafe fn create<T>(command: BpfCommand, attributes: &mut T) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise. The descriptor is new, so nothing else owns it.
    unsafe { bpf(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

#[derive(Clone, Copy)]
pub enum MapKind {
    /// The memory for all its entries is set aside at once, so adding one cannot fail for memory.
    Hash,
    /// It takes memory as it fills.
    SparseHash,
    Array,
    Ring,
}

pub struct BpfMap {
    fd: OwnedFd,
    key_bytes: usize,
    value_bytes: usize,
}

impl BpfMap {
    /// A ring has neither keys nor values, and `entries` is its size in bytes.
    pub fn new(
        kind: MapKind,
        key_bytes: usize,
        value_bytes: usize,
        entries: usize,
    ) -> io::Result<BpfMap> {
        const TYPE_HASH: u32 = 1;
        const TYPE_ARRAY: u32 = 2;
        const TYPE_RING: u32 = 27;
        const NO_PREALLOCATION: u32 = 1;
        const MAPPABLE: u32 = 1 << 10;
        #[repr(C)]
        struct Attributes {
            kind: u32,
            sizes: [u32; 3],
            flags: u32,
            unused: [u32; 2],
            name: [u8; 16],
        }
        let (kind, flags) = match kind {
            MapKind::Hash => (TYPE_HASH, 0),
            MapKind::SparseHash => (TYPE_HASH, NO_PREALLOCATION),
            MapKind::Array => (TYPE_ARRAY, MAPPABLE),
            MapKind::Ring => (TYPE_RING, 0),
        };
        let sizes =
            [key_bytes, value_bytes, entries].map(|size| u32::try_from(size).unwrap_or(u32::MAX));
        let mut attributes = Attributes {
            kind,
            sizes,
            flags,
            unused: [0; 2],
            name: NAME,
        };
        // SAFETY: there are no addresses.
        let fd = unsafe { create(BpfCommand::MapCreate, &mut attributes) }?;
        Ok(BpfMap {
            fd,
            key_bytes,
            value_bytes,
        })
    }

    pub fn insert(&self, key: &[u8], value: &[u8]) -> io::Result<()> {
        assert_eq!((key.len(), value.len()), (self.key_bytes, self.value_bytes));
        // SAFETY: both have the sizes that the kernel reads.
        unsafe { self.element(BpfCommand::MapUpdate, key, value.as_ptr() as u64) }
    }

    /// For a map whose values are single words.
    pub fn get(&self, key: &[u8]) -> Option<u64> {
        assert_eq!((key.len(), 8), (self.key_bytes, self.value_bytes));
        let mut value = 0u64;
        // SAFETY: both have the sizes that the kernel reads and writes.
        unsafe { self.element(BpfCommand::MapLookup, key, &raw mut value as u64) }
            .ok()
            .map(|()| value)
    }

    pub fn remove(&self, key: &[u8]) {
        assert_eq!(key.len(), self.key_bytes);
        // SAFETY: the key has the size that the kernel reads. It fails only if the key isn't there.
        let _ = unsafe { self.element(BpfCommand::MapDelete, key, 0) };
    }

    /// # Safety
    /// `key` and `value` must have the map's sizes.
    unsafe fn element(&self, command: BpfCommand, key: &[u8], value: u64) -> io::Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            bpf(
                command,
                &mut [self.fd.as_raw_fd() as u64, key.as_ptr() as u64, value],
            )
        }
        .map(drop)
    }
}

impl AsFd for BpfMap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// A map's memory, shared with the kernel and with the processes that we fork.
pub struct MappedWords(MmapRaw);

impl MappedWords {
    pub fn writable(map: &BpfMap, bytes: usize) -> io::Result<MappedWords> {
        MmapOptions::new()
            .len(bytes)
            .map_raw(&map.fd)
            .map(MappedWords)
    }

    /// The mapping is read-only, so a store to one of these words is a segmentation fault.
    pub fn read_only(map: &BpfMap, offset: usize, bytes: usize) -> io::Result<MappedWords> {
        MmapOptions::new()
            .offset(offset as u64)
            .len(bytes)
            .map_raw_read_only(&map.fd)
            .map(MappedWords)
    }
}

impl std::ops::Deref for MappedWords {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, lives as long as `self`, and a map never shrinks.
        // Atomics may be shared.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / 8) }
    }
}

/// Where a program will run.
#[derive(Clone, Copy)]
pub enum Hook {
    /// Such a program may sleep, and so can wait for a page that is not resident.
    Uprobe,
    Tracepoint,
}

pub struct BpfProgram(OwnedFd);

#[derive(Clone, Copy)]
pub struct Uprobe {
    pub offset: FileOffset,
    pub semaphore: Option<FileOffset>,
    pub cookie: u64,
}

#[repr(C)]
#[derive(Default)]
struct LoadAttributes {
    kind: u32,
    count: u32,
    instructions: u64,
    licence: u64,
    log_level: u32,
    log_bytes: u32,
    log: u64,
    kernel_version: u32,
    flags: u32,
    name: [u8; 16],
    interface: u32,
    attach_kind: u32,
    btf: u32,
    function_bytes: u32,
    functions: u64,
    function_count: u32,
    line_bytes: u32,
}

#[repr(C)]
#[derive(Default)]
struct LinkAttributes {
    program: u32,
    target: u32,
    attach_kind: u32,
    link_flags: u32,
    path: u64,
    offsets: u64,
    semaphores: u64,
    cookies: u64,
    count: u32,
    flags: u32,
    pid: i32,
    unused: u32,
}

impl BpfProgram {
    /// An error from the verifier carries the end of its log.
    pub fn load(hook: Hook, code: &Code) -> io::Result<BpfProgram> {
        const TYPE_KPROBE: u32 = 2;
        const TYPE_RAW_TRACEPOINT: u32 = 17;
        const SLEEPABLE: u32 = 16;
        let types = own_types::own_types();
        // SAFETY: the kernel reads `types`. The words are the data, no log, and the data's length.
        let btf = unsafe {
            create(
                BpfCommand::BtfLoad,
                &mut [types.as_ptr() as u64, 0, types.len() as u64],
            )
        }?;
        let functions: Vec<[u32; 2]> = code
            .functions
            .iter()
            .map(|&start| [start, own_types::FUNCTION_TYPE])
            .collect();
        let (kind, attach_kind, flags) = match hook {
            Hook::Uprobe => (TYPE_KPROBE, ATTACH_UPROBE_MULTI, SLEEPABLE),
            Hook::Tracepoint => (TYPE_RAW_TRACEPOINT, 0, 0),
        };
        let mut attributes = LoadAttributes {
            kind,
            count: code.instructions.len() as u32,
            instructions: code.instructions.as_ptr() as u64,
            licence: LICENCE.as_ptr() as u64,
            flags,
            name: NAME,
            attach_kind,
            btf: btf.as_raw_fd() as u32,
            function_bytes: 8,
            functions: functions.as_ptr() as u64,
            function_count: functions.len() as u32,
            ..Default::default()
        };
        let load = |attributes: &mut LoadAttributes| loop {
            // SAFETY: the addresses are those of values that outlive the call, with their true lengths.
            match unsafe { create(BpfCommand::ProgramLoad, attributes) } {
                // A signal came while it was being verified.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => break result.map(BpfProgram),
            }
        };
        load(&mut attributes).map_err(|error| {
            // The program has passed the verifier by the time it needs a descriptor.
            if error.raw_os_error() == Some(libc::EMFILE) {
                return error;
            }
            let mut log = vec![0u8; 1 << 16];
            attributes.log_level = 1;
            attributes.log_bytes = log.len() as u32;
            attributes.log = log.as_mut_ptr() as u64;
            let _ = load(&mut attributes);
            let log = CStr::from_bytes_until_nul(&log)
                .unwrap_or_default()
                .to_string_lossy();
            match log.lines().rfind(|line| !line.starts_with("processed ")) {
                Some(last) => io::Error::other(format!("the kernel's verifier says: {last}")),
                None => error,
            }
        })
    }

    /// Runs a tracepoint's program once, in the calling thread.
    pub fn run(&self, arguments: &[u64]) -> io::Result<()> {
        let mut attributes = [0u64; 10];
        attributes[0] = self.0.as_raw_fd() as u64;
        if !arguments.is_empty() {
            attributes[5] = size_of_val(arguments) as u64;
            attributes[6] = arguments.as_ptr() as u64;
        }
        // SAFETY: the kernel reads the arguments, whose size and address are `ctx_size_in` and
        // `ctx_in`. There is room for the results.
        unsafe { bpf(BpfCommand::ProgramRun, &mut attributes) }.map(drop)
    }

    /// The program runs until the result is closed.
    pub fn attach(&self, tracepoint: &CStr) -> io::Result<OwnedFd> {
        // SAFETY: the kernel reads the name.
        unsafe {
            create(
                BpfCommand::TracepointOpen,
                &mut [tracepoint.as_ptr() as u64, self.0.as_raw_fd() as u64],
            )
        }
    }

    /// Plants uprobes in one process, or in all, until the result is closed. Closing it takes tens
    /// of milliseconds.
    pub fn link(&self, file: &File, uprobes: &[Uprobe], pid: Option<i32>) -> io::Result<OwnedFd> {
        let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        let column = |field: fn(&Uprobe) -> u64| uprobes.iter().map(field).collect::<Vec<u64>>();
        let offsets = column(|uprobe| uprobe.offset.0);
        let cookies = column(|uprobe| uprobe.cookie);
        let semaphores = column(|uprobe| uprobe.semaphore.map_or(0, |offset| offset.0));
        let mut attributes = LinkAttributes {
            program: self.0.as_raw_fd() as u32,
            attach_kind: ATTACH_UPROBE_MULTI,
            path: path.as_ptr() as u64,
            offsets: offsets.as_ptr() as u64,
            semaphores: semaphores.as_ptr() as u64,
            cookies: cookies.as_ptr() as u64,
            count: uprobes.len() as u32,
            pid: pid.unwrap_or(0),
            ..Default::default()
        };
        // SAFETY: the kernel reads the path, and `count` words from each array.
        unsafe { create(BpfCommand::LinkCreate, &mut attributes) }
    }
}

impl AsFd for BpfProgram {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Whether the kernel has `uprobe_multi` links, with a pid filter that lets all of a process's
/// threads through.
///
/// A kernel that has the links objects to the folder that we give it as a file. The change that
/// fixed the filter also began to check the pid before the file.
pub fn links_filter_by_process(program: &BpfProgram) -> io::Result<bool> {
    let root = File::open("/")?;
    let uprobe = [Uprobe {
        offset: FileOffset(0),
        semaphore: None,
        cookie: 0,
    }];
    let refusal = |pid| {
        program
            .link(&root, &uprobe, pid)
            .err()
            .and_then(|error| error.raw_os_error())
    };
    Ok(refusal(None) == Some(libc::EBADF) && refusal(Some(-1)) == Some(libc::EINVAL))
}

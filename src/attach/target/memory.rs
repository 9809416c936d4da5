//! Reading and writing a target, and a stopped thread as plans see it.

use super::guarded::{GuardedMemory, PageAccess};
use crate::arch::{PAGE_BYTES, Reg, Registers, SYSCALL_INSTRUCTION};
use crate::attach::limits;
use crate::attach::sys::ptrace;
use crate::base::procfs;
use crate::vars::Machine;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use std::cell::{Cell, RefCell};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::{fs::File, io};

/// A system-call instruction is looked for in this much of each mapping. The vDSO and the start of
/// any C library have one.
const SEARCHED_BYTES: u64 = 4 << 20;
const WORD_BYTES: u64 = 8;

/// One address space. It ignores page protections, and stays valid as long as any thread uses that
/// space.
pub struct Memory {
    file: File,
    /// A thread of the space that is at a ptrace stop, if we know one.
    stopped_thread: Cell<Option<i32>>,
    syscall_instruction: Cell<Option<u64>>,
    /// Where plans may not read at will.
    pub guarded: RefCell<GuardedMemory>,
    /// Where the last mapping for code of ours ends, or 0. The next will probably fit there.
    pub end_of_our_code: Cell<u64>,
}

impl Memory {
    pub fn open(tid: i32) -> io::Result<Memory> {
        let path = procfs::path(tid, "mem");
        Ok(Memory {
            file: File::options().read(true).write(true).open(path)?,
            stopped_thread: Cell::new(None),
            syscall_instruction: Cell::new(None),
            guarded: RefCell::default(),
            end_of_our_code: Cell::new(0),
        })
    }

    /// Whether opening this has used up our spare descriptors.
    pub fn is_near_descriptor_limit(&self) -> bool {
        limits::is_near_limit(self.file.as_fd())
    }

    /// Names a stopped thread through which `write` can go if the kernel refuses the file.
    pub fn use_thread(&self, tid: i32) {
        self.stopped_thread.set(Some(tid));
    }

    pub fn read(&self, addr: u64, into: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(into, addr)
    }

    pub fn bytes(&self, range: std::ops::Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; range.end.saturating_sub(range.start) as usize];
        self.read(range.start, &mut bytes)?;
        Ok(bytes)
    }

    /// A kernel that was booted with `proc_mem.force_override` may refuse to write to read-only
    /// pages through the file: always, or once the thread that it was opened for has ended. ptrace
    /// itself can still write there, a word at a time.
    pub fn write(&self, addr: u64, bytes: &[u8]) -> io::Result<()> {
        let Err(error) = self.file.write_all_at(bytes, addr) else {
            return Ok(());
        };
        match self.stopped_thread.get() {
            Some(tid) if error.raw_os_error() == Some(libc::EIO) => self.poke(tid, addr, bytes),
            _ => Err(error),
        }
    }

    fn poke(&self, tid: i32, addr: u64, bytes: &[u8]) -> io::Result<()> {
        let start = addr - addr % WORD_BYTES;
        let end = (addr + bytes.len() as u64).next_multiple_of(WORD_BYTES);
        let old = self.bytes(start..end)?;
        let mut new = old.clone();
        new[(addr - start) as usize..][..bytes.len()].copy_from_slice(bytes);
        let words = old.as_chunks().0.iter().zip(new.as_chunks().0);
        for (index, (old, new)) in (0..).zip(words) {
            if old != new {
                ptrace::poke(tid, start + index * WORD_BYTES, u64::from_ne_bytes(*new))?;
            }
        }
        Ok(())
    }

    /// The address of a system-call instruction in the process, to which `tid` belongs. One that was
    /// found earlier is checked again, since a program can move even its vDSO.
    pub fn syscall_instruction(&self, tid: i32) -> io::Result<u64> {
        let mut found = [0; SYSCALL_INSTRUCTION.len()];
        if let Some(addr) = self.syscall_instruction.get()
            && self.read(addr, &mut found).is_ok()
            && found == SYSCALL_INSTRUCTION
        {
            return Ok(addr);
        }
        let mut maps = procfs::maps(tid)?;
        maps.retain(|map| map.executable);
        // We never patch the vDSO, so it comes first.
        maps.sort_by_key(|map| map.name != "[vdso]");
        for map in maps {
            let start = map.range.start;
            if let Ok(code) = self.bytes(start..map.range.end.min(start + SEARCHED_BYTES))
                && let Some(offset) = memchr::memmem::find(&code, &SYSCALL_INSTRUCTION)
            {
                self.syscall_instruction.set(Some(start + offset as u64));
                return Ok(start + offset as u64);
            }
        }
        Err(io::Error::other("its code has no system call to borrow"))
    }

    /// The memory of a child that was forked from this space.
    pub fn forked(&self, child: i32) -> io::Result<Memory> {
        let memory = Memory::open(child)?;
        memory
            .syscall_instruction
            .set(self.syscall_instruction.get());
        Ok(memory)
    }
}

/// Variables lie close together, and one read of this size costs little more than one of a word.
const LINE: usize = 512;

/// A thread at a ptrace stop. Its reads obey page protections, as the thread's own would, and touch
/// no absent page of guarded memory.
pub struct Stopped<'r> {
    tid: i32,
    registers: &'r Registers,
    memory: &'r Memory,
    lines: RefCell<Vec<(u64, Option<[u8; LINE]>)>>,
}

impl<'r> Stopped<'r> {
    pub fn new(tid: i32, registers: &'r Registers, memory: &'r Memory) -> Stopped<'r> {
        Stopped {
            tid,
            registers,
            memory,
            lines: RefCell::default(),
        }
    }

    fn read_directly(&self, mut addr: u64, mut into: &mut [u8]) -> Option<()> {
        let guarded = &mut self.memory.guarded.borrow_mut();
        if !guarded.overlaps(self.tid, &(addr..addr.checked_add(into.len() as u64)?)) {
            return self.read_as_thread(addr, into);
        }
        while !into.is_empty() {
            let in_page = into.len().min((PAGE_BYTES - addr % PAGE_BYTES) as usize);
            let part = into.split_off_mut(..in_page)?;
            match guarded.access(self.tid, addr) {
                PageAccess::Safe => self.read_as_thread(addr, part)?,
                // The kernel fails such a read of a missing page, and tells no userfaultfd.
                PageAccess::WithoutWaiting => self.memory.read(addr, part).ok()?,
                PageAccess::Forbidden => return None,
            }
            addr += in_page as u64;
        }
        Some(())
    }

    fn read_as_thread(&self, addr: u64, into: &mut [u8]) -> Option<()> {
        let remote = [RemoteIoVec {
            base: addr as usize,
            len: into.len(),
        }];
        let read = process_vm_readv(
            Pid::from_raw(self.tid),
            &mut [io::IoSliceMut::new(into)],
            &remote,
        )
        .ok()?;
        (read == remote[0].len).then_some(())
    }
}

impl Machine for Stopped<'_> {
    fn register(&self, reg: Reg) -> u64 {
        self.registers.get(reg)
    }

    fn vector(&self, index: u8) -> Option<[u8; 16]> {
        ptrace::vector_registers(self.tid).ok()?.get(index)
    }

    fn thread_pointer(&self) -> u64 {
        self.registers.thread_pointer()
    }

    fn read(&self, addr: u64, into: &mut [u8]) -> Option<()> {
        let offset = addr as usize % LINE;
        let start = addr - offset as u64;
        if offset + into.len() > LINE {
            return self.read_directly(addr, into);
        }
        let mut lines = self.lines.borrow_mut();
        let index = lines
            .iter()
            .position(|(known, _)| *known == start)
            .unwrap_or_else(|| {
                let mut line = [0; LINE];
                lines.push((start, self.read_directly(start, &mut line).map(|()| line)));
                lines.len() - 1
            });
        into.copy_from_slice(&lines[index].1.as_ref()?[offset..offset + into.len()]);
        Some(())
    }
}

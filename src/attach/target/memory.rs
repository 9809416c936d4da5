//! Reading and writing a target, and a stopped thread as plans see it.

use crate::arch::Reg;
use crate::attach::sys::ptrace;
use crate::attach::sys::ptrace::Registers;
use crate::base::procfs;
use crate::vars::Machine;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use std::cell::RefCell;
use std::os::unix::fs::FileExt;
use std::{fs::File, io};

/// One address space. It ignores page protections, and stays valid as long as any thread uses that space.
pub struct Memory(File);

impl Memory {
    pub fn open(tid: i32) -> io::Result<Memory> {
        File::options()
            .read(true)
            .write(true)
            .open(procfs::path(tid, "mem"))
            .map(Memory)
    }

    pub fn read(&self, addr: u64, into: &mut [u8]) -> io::Result<()> {
        self.0.read_exact_at(into, addr)
    }

    pub fn bytes(&self, range: std::ops::Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.read(range.start, &mut bytes).map(|()| bytes)
    }

    pub fn write(&self, addr: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all_at(bytes, addr)
    }
}

/// Variables lie close together, and one read of this size costs little more than one of a word.
const LINE: usize = 512;

/// A thread at a ptrace stop. Its reads obey page protections, as the thread's own would.
pub struct Stopped<'r> {
    tid: i32,
    registers: &'r Registers,
    lines: RefCell<Vec<(u64, Option<[u8; LINE]>)>>,
}

impl Stopped<'_> {
    pub fn new(tid: i32, registers: &Registers) -> Stopped<'_> {
        Stopped {
            tid,
            registers,
            lines: RefCell::default(),
        }
    }

    fn read_directly(&self, addr: u64, into: &mut [u8]) -> Option<()> {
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

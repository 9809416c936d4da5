//! A thread that is stopped at one end of a system call, and the changes that we make to that call.

use super::descriptors::OpenFiles;
use super::paths::{FileView, NamedPath, path_arguments};
use crate::arch::syscalls::modern_form;
use crate::arch::{RED_ZONE_BYTES, Registers};
use crate::attach::sys::ptrace;
use crate::attach::target::memory::{Memory, Stopped};
use crate::base::Bytes;
use crate::probe::Syscall;
use crate::vars::Machine;
use std::io;
use std::path::Path;

/// No argument of a system call needs more.
const ALIGNMENT: u64 = 16;

pub struct CallingThread<'t> {
    pub tid: i32,
    /// The file that its process runs.
    pub program: &'t Path,
    pub memory: &'t Memory,
    pub registers: &'t mut Registers,
    pub files: &'t mut OpenFiles,
}

/// What is remembered of a call from its entry to its exit.
pub struct CallInProgress {
    /// As the program made it.
    original: Syscall,
    /// The number and the arguments of its modern form.
    pub(super) number: i64,
    pub(super) arguments: [u64; 6],
    /// Empty unless paths are being watched.
    pub(super) paths: Vec<NamedPath>,
    /// The arguments with which it is really made.
    changed_arguments: Option<[u64; 6]>,
    /// It is not made at all, and this is its result.
    made_up_result: Option<i64>,
    /// What was below the stack, where we have put data for the call.
    overwritten: Vec<(u64, Vec<u8>)>,
}

impl CallInProgress {
    pub(super) fn new(call: &Syscall) -> CallInProgress {
        let (number, arguments) = modern_form(call.number as i64, call.arguments);
        CallInProgress {
            original: *call,
            number,
            arguments,
            paths: Vec::new(),
            changed_arguments: None,
            made_up_result: None,
            overwritten: Vec::new(),
        }
    }

    pub(super) fn skip(&mut self, result: i64) {
        self.made_up_result = Some(result);
    }

    pub(super) fn fail(&mut self, errno: i32) {
        self.skip(-i64::from(errno));
    }

    pub(super) fn is_skipped(&self) -> bool {
        self.made_up_result.is_some()
    }

    /// Whether an argument points at data of ours.
    pub(super) fn has_replaced(&self, index: usize) -> bool {
        self.changed_arguments
            .is_some_and(|changed| changed[index] != self.arguments[index])
    }

    /// Makes an argument point at a copy of `bytes`. The program's own data is left alone, since it
    /// may be read-only or shared.
    pub(super) fn replace_argument(
        &mut self,
        thread: &CallingThread,
        index: usize,
        bytes: &[u8],
    ) -> io::Result<()> {
        let top = match self.overwritten.last() {
            Some(&(lowest, _)) => lowest,
            None => thread.registers.sp().wrapping_sub(RED_ZONE_BYTES),
        };
        let addr = top.wrapping_sub(bytes.len() as u64) & !(ALIGNMENT - 1);
        let end = addr.saturating_add(bytes.len() as u64);
        self.overwritten
            .push((addr, thread.memory.bytes(addr..end)?));
        thread.memory.write(addr, bytes)?;
        self.changed_arguments.get_or_insert(self.arguments)[index] = addr;
        Ok(())
    }

    /// At the entry: gives the thread the changed call, if it was changed.
    pub(super) fn begin(&self, thread: &mut CallingThread) -> io::Result<()> {
        if self.is_skipped() {
            // A seccomp filter sees the call that we put in, and any filter allows this one.
            let arguments = self.original.arguments;
            thread.registers.set_syscall(libc::SYS_getpid, arguments);
        } else if let Some(arguments) = self.changed_arguments {
            thread.registers.set_syscall(self.number, arguments);
        } else {
            return Ok(());
        }
        ptrace::set_registers(thread.tid, thread.registers)
    }

    /// At the exit: makes the call look like the one that the program made.
    pub(super) fn end(&self, thread: &mut CallingThread) -> io::Result<()> {
        if !self.is_skipped() && self.changed_arguments.is_none() {
            return Ok(());
        }
        for (addr, bytes) in &self.overwritten {
            thread.memory.write(*addr, bytes)?;
        }
        let registers = &mut *thread.registers;
        registers.set_syscall(self.original.number as i64, self.original.arguments);
        if let Some(result) = self.made_up_result {
            registers.set_syscall_result(result);
        }
        ptrace::set_registers(thread.tid, registers)
    }
}

impl CallingThread<'_> {
    pub(super) fn view(&self) -> FileView {
        FileView { tid: self.tid }
    }

    pub(super) fn stopped(&self) -> Stopped<'_> {
        Stopped::new(self.tid, self.registers, self.memory)
    }

    pub(super) fn bytes(&self, addr: u64, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        if len > 0 {
            self.stopped().read(addr, &mut bytes)?;
        }
        Some(bytes)
    }

    pub(super) fn set_result(&mut self, result: i64) -> io::Result<()> {
        self.registers.set_syscall_result(result);
        ptrace::set_registers(self.tid, self.registers)
    }

    /// The path of what a descriptor refers to, if that has one.
    pub(super) fn path_of(&self, fd: i32) -> Option<Bytes> {
        if let Some(path) = self.files.path(fd) {
            return Some(path.clone());
        }
        let link = self.view().link(&format!("fd/{fd}"));
        link.filter(|path| path.starts_with(b"/"))
    }

    /// The paths that a call names. An empty one means the descriptor itself, and is left out.
    pub(super) fn named_paths(&self, call: &CallInProgress) -> Vec<NamedPath> {
        let stopped = self.stopped();
        let open_flags = match call.number {
            // The flags are the first field of its `open_how`.
            libc::SYS_openat2 => stopped.read_word(call.arguments[2]).unwrap_or(0),
            _ => call.arguments[2],
        };
        let mut paths = Vec::new();
        for argument in path_arguments(call.number, open_flags as i32) {
            let addr = call.arguments[argument.path];
            let given = stopped.read_string(addr, libc::PATH_MAX as usize);
            let Some(given) = given.map(Bytes).filter(|given| !given.is_empty()) else {
                continue;
            };
            let folder = match argument.folder.map(|index| call.arguments[index] as i32) {
                _ if given.starts_with(b"/") => Some(Bytes::from("/")),
                None | Some(libc::AT_FDCWD) => self.view().link("cwd"),
                Some(fd) => self.path_of(fd),
            };
            if let Some(folder) = folder {
                paths.push(NamedPath {
                    argument: argument.path,
                    effect: argument.effect,
                    path: self
                        .view()
                        .cleaned(&folder.as_path().join(given.as_path()))
                        .into(),
                });
            }
        }
        paths
    }
}

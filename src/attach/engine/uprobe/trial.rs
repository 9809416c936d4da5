//! Finds out what this kernel can do by trying it, since distributions move features between
//! versions.

#![allow(unsafe_code)]

use crate::arch::uprobe_state::UprobeSample;
use crate::attach::engine::bpf::KernelLayout;
use crate::attach::engine::bpf::asm::Asm;
use crate::attach::engine::bpf::{BpfProgram, Hook, Uprobe, links_filter_by_process};
use crate::base::{FileOffset, procfs};
use std::fs::File;
use std::io;
use std::sync::OnceLock;

/// Why the engine cannot serve a run.
#[derive(Debug, thiserror::Error)]
pub enum Unavailable {
    #[error("uprobes need root, or CAP_BPF and CAP_PERFMON; use sudo, or --engine rewrite")]
    Privilege,
    #[error(
        "uprobes need the bpf system call, which is denied here even to root; grant the container CAP_BPF and CAP_PERFMON"
    )]
    Confined,
    #[error(
        "uprobes need a kernel with sleepable uprobe_multi links that follow threads, such as Linux 6.10"
    )]
    OldKernel,
    #[error(
        "uprobes need the kernel's types in /sys/kernel/btf/vmlinux ({0}); mount /sys, or enable CONFIG_DEBUG_INFO_BTF"
    )]
    NoTypes(io::Error),
    #[error("stepdiff has reached its limit on open files; raise it with `ulimit -n`")]
    NoDescriptors,
    #[error("uprobes cannot {0}; that needs --engine rewrite or ptrace")]
    Cannot(&'static str),
    #[error("a library alone names no process, so give -c CMD or -x PID, or see to this: {0}")]
    SystemWide(Box<Unavailable>),
}

/// Proof that the engine can run.
pub struct CapableKernel {
    pub(super) layout: KernelLayout,
}

pub fn available() -> Result<CapableKernel, Unavailable> {
    let has_links = idle_program().and_then(|program| links_filter_by_process(&program));
    match has_links {
        Ok(true) => {}
        Ok(false) => return Err(Unavailable::OldKernel),
        Err(error) => return Err(cause_of(&error)),
    }
    let layout = KernelLayout::of_this_kernel().map_err(Unavailable::NoTypes)?;
    Ok(CapableKernel { layout })
}

fn cause_of(error: &io::Error) -> Unavailable {
    if error.raw_os_error() == Some(libc::EMFILE) {
        return Unavailable::NoDescriptors;
    }
    if error.kind() != io::ErrorKind::PermissionDenied {
        return Unavailable::OldKernel;
    }
    if nix::unistd::geteuid().is_root() {
        return Unavailable::Confined;
    }
    Unavailable::Privilege
}

/// A program for uprobes that does nothing.
pub fn idle_program() -> io::Result<BpfProgram> {
    BpfProgram::load(Hook::Uprobe, &Asm::program(|_| {}))
}

fn own_pid() -> i32 {
    std::process::id() as i32
}

/// Which of the uprobes the kernel refuses. It looks at an instruction only where the file is
/// mapped, and then fails a whole link for it. So we map the file ourselves, and bisect.
pub fn refused(file: &File, uprobes: &[Uprobe]) -> io::Result<Vec<FileOffset>> {
    let _mapping = private_mapping(file, file.metadata()?.len())?;
    let program = idle_program()?;
    let mut untried = vec![uprobes];
    let mut refused = Vec::new();
    let mut links = Vec::new();
    while let Some(part) = untried.pop() {
        match program.link(file, part, Some(own_pid())) {
            Ok(link) => links.push(link),
            Err(error) if !is_refusal(&error) => return Err(error),
            Err(_) if part.len() == 1 => refused.push(part[0].offset),
            Err(_) => untried.extend(part.chunks(part.len().div_ceil(2).max(1))),
        }
    }
    Ok(refused)
}

/// Whether a link has failed because of one of its instructions.
pub fn is_refusal(error: &io::Error) -> bool {
    /// An errno of the kernel's own, which it was never meant to show.
    const ENOTSUPP: i32 = 524;
    matches!(
        error.raw_os_error(),
        Some(ENOTSUPP | libc::EOPNOTSUPP | libc::ENOEXEC)
    )
}

/// While this lives, the kernel examines each instruction in the file that is to get a uprobe in
/// our process.
pub fn private_mapping(file: &File, bytes: u64) -> io::Result<memmap2::MmapRaw> {
    let mut options = memmap2::MmapOptions::new();
    // SAFETY: the result gives out only a raw pointer, so a change to the file changes nothing
    // that a reference of ours points at.
    let mapping = unsafe { options.len(bytes as usize).map_copy_read_only(file) }?;
    Ok(mapping.into())
}

/// Whether the instructions that some kernels get wrong under a uprobe work on this one.
pub fn runs_sample_correctly() -> bool {
    static ANSWER: OnceLock<bool> = OnceLock::new();
    *ANSWER.get_or_init(|| try_sample() == Some(true))
}

/// `None` if the sample could not be probed.
fn try_sample() -> Option<bool> {
    let sample = UprobeSample::new()?;
    let mut uprobes = Vec::new();
    for addr in sample.instructions() {
        uprobes.push(Uprobe {
            offset: own_offset(addr)?,
            semaphore: None,
            cookie: 0,
        });
    }
    let ourselves = File::open("/proc/self/exe").ok()?;
    let program = idle_program().ok()?;
    let _link = program.link(&ourselves, &uprobes, Some(own_pid())).ok()?;
    Some(sample.computes_correctly())
}

/// Where an address of our own code lies in our file.
pub fn own_offset(addr: u64) -> Option<FileOffset> {
    let maps = procfs::maps(own_pid()).ok()?;
    let map = maps.iter().find(|map| map.range.contains(&addr))?;
    Some(FileOffset(addr - map.range.start + map.offset))
}

//! Finds out what this kernel can do by trying it, since distributions move features between versions.

#![allow(unsafe_code)]

use super::bpf::{Hook, Program, Uprobe, asm::Asm, btf::Layout, links_filter_by_process};
use crate::base::FileOffset;
use crate::base::procfs;
use std::{fs::File, io};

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
    #[error("uprobes cannot {0}; that needs --engine rewrite or ptrace")]
    Cannot(&'static str),
    #[error("a library alone names no process, so give -c CMD or -x PID, or see to this: {0}")]
    SystemWide(Box<Unavailable>),
}

/// Proof that the engine can run.
pub struct Kernel {
    pub(super) layout: Layout,
}

pub fn available() -> Result<Kernel, Unavailable> {
    let refusal = |error: io::Error| match error.kind() {
        io::ErrorKind::PermissionDenied if nix::unistd::geteuid().is_root() => {
            Unavailable::Confined
        }
        io::ErrorKind::PermissionDenied => Unavailable::Privilege,
        _ => Unavailable::OldKernel,
    };
    if !idle_program()
        .and_then(|program| links_filter_by_process(&program))
        .map_err(refusal)?
    {
        return Err(Unavailable::OldKernel);
    }
    Layout::of_this_kernel()
        .map(|layout| Kernel { layout })
        .map_err(Unavailable::NoTypes)
}

fn idle_program() -> io::Result<Program> {
    Program::load(Hook::Uprobe, &Asm::program(|_| {}))
}

/// Which of the uprobes the kernel refuses. It looks at an instruction only where the file is mapped, and then fails
/// a whole link for it, so we map the file ourselves and halve what fails.
pub fn refused(file: &File, uprobes: &[Uprobe]) -> io::Result<Vec<FileOffset>> {
    let (_mapping, program) = (private_mapping(file)?, idle_program()?);
    let (mut parts, mut refused, mut links) = (vec![uprobes], Vec::new(), Vec::new());
    while let Some(part) = parts.pop() {
        match (
            program.link(file, part, Some(std::process::id() as i32)),
            part,
        ) {
            (Ok(link), _) => links.push(link),
            (Err(error), _) if !is_refusal(&error) => return Err(error),
            (Err(_), [one]) => refused.push(one.offset),
            (Err(_), _) => parts.extend(part.chunks(part.len().div_ceil(2).max(1))),
        }
    }
    Ok(refused)
}

pub fn is_refusal(error: &io::Error) -> bool {
    /// The kernel's own, which it was never meant to show.
    const ENOTSUPP: i32 = 524;
    matches!(
        error.raw_os_error(),
        Some(ENOTSUPP | libc::EOPNOTSUPP | libc::ENOEXEC)
    )
}

/// While this lives, the kernel examines each instruction in the file that is to get a uprobe in our process.
pub fn private_mapping(file: &File) -> io::Result<memmap2::Mmap> {
    // SAFETY: nothing reads the mapping, so a change to the file cannot matter.
    unsafe { memmap2::MmapOptions::new().map_copy_read_only(file) }
}

/// Whether AVX instructions that look like jumps or port accesses still work under a uprobe.
pub fn understands_vex() -> bool {
    static ANSWER: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
    let attempt = || {
        let start = own_offset(vex_sample as *const ())?.0;
        let uprobes = [0, 1, 2, 3].map(|index| Uprobe {
            offset: FileOffset(start + 4 * index),
            semaphore: None,
            cookie: 0,
        });
        let ourselves = File::open("/proc/self/exe").ok()?;
        let _link = idle_program()
            .ok()?
            .link(&ourselves, &uprobes, Some(std::process::id() as i32))
            .ok()?;
        // SAFETY: the processor has AVX. If the kernel takes one for a jump, that goes to the next instruction.
        Some(unsafe { vex_sample(f64::from_bits(1), f64::from_bits(2), f64::from_bits(7)) } == 4)
    };
    *ANSWER.get_or_init(|| is_x86_feature_detected!("avx") && attempt() == Some(true))
}

/// Where a function of ours lies in our own file.
pub fn own_offset(function: *const ()) -> Option<FileOffset> {
    let addr = function as u64;
    let map = procfs::maps(std::process::id() as i32)
        .ok()?
        .into_iter()
        .find(|map| map.range.contains(&addr))?;
    Some(FileOffset(addr - map.range.start + map.offset))
}

/// `(a | b) ^ c`, in four instructions of four bytes each.
#[unsafe(naked)]
unsafe extern "C" fn vex_sample(a: f64, b: f64, c: f64) -> u32 {
    std::arch::naked_asm!(
        "vpor xmm0, xmm0, xmm1",
        "vpxor xmm1, xmm0, xmm2",
        "vmovdqa xmm0, xmm1",
        "vmovd eax, xmm0",
        "ret"
    )
}

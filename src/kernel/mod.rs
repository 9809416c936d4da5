//! What the running kernel says of itself: its types and its tracepoints. Also the parameters of
//! the system calls, which it does not describe.

mod btf;
pub mod symbols;
pub mod syscalls;
mod tracepoints;

#[cfg(fuzzing)]
pub use btf::fuzz;
pub use btf::{Btf, BtfId, BtfTag, BtfType};
pub use tracepoints::{Tracepoint, tracepoints, tracepoints_matching};

/// Whether our pids are the ones that the kernel keeps in its own structures.
pub fn is_in_first_pid_namespace() -> bool {
    use std::os::unix::fs::MetadataExt;
    /// `PROC_PID_INIT_INO`, which is part of the kernel's interface.
    const FIRST_NAMESPACE_INODE: u64 = 0xefff_fffc;
    std::fs::metadata("/proc/self/ns/pid").is_ok_and(|file| file.ino() == FIRST_NAMESPACE_INODE)
}

//! As much of BPF as we need, with no compiler, headers or library on the user's machine.

pub mod asm;
mod layout;
mod own_types;
mod ring;
mod sys;
mod task;

pub use layout::{KernelLayout, field_offset};
pub use ring::{NO_WAKE_UP, Ring, WAKE_UP};
pub use sys::{BpfMap, BpfProgram, Hook, MapKind, MappedWords, Uprobe, links_filter_by_process};
pub use task::{PidNamespace, read_kernel};

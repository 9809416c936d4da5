//! As much of BPF as the engine needs, with no compiler, headers or library on the user's machine.

pub mod asm;
pub mod btf;
mod ring;
mod sys;

pub use ring::Ring;
pub use sys::{BpfMap, BpfProgram, Hook, MapKind, MappedWords, Uprobe, links_filter_by_process};

//! x86-64. The parent module lists what each file provides.

pub mod abi;
pub mod data_uses;
pub mod decode;
pub mod detour;
pub mod footprint;
pub mod go;
pub mod layout;
pub mod linking;
pub mod machine;
pub mod operations;
pub mod prefetch;
pub mod regs;
pub mod results;
pub mod sdt_operands;
pub mod signal_context;
pub mod static_chain;
pub mod syscalls;
pub mod tables;
pub mod thread_state;
pub mod thunks;
pub mod ticks;
pub mod tls;
pub mod trap;
pub mod uprobe_hazards;
pub mod uprobe_state;

pub use data_uses::data_uses;
pub use decode::{LONGEST_INSTRUCTION, direct_branches, is_padding, sweep};
pub use detour::{MOVED_CODE_BYTES, detour};
pub use go::GOROUTINE_REGISTER;
pub use layout::*;
pub use linking::*;
pub use machine::*;
pub use operations::{
    ARGUMENT_STORAGES, PRESERVED_STORAGES, RESULT_STORAGES, STACK_POINTER_STORAGE, operation_of,
    register_of,
};
pub use prefetch::prefetch_after;
pub use regs::Reg;
pub use tables::addresses_taken;
pub use thread_state::*;
pub use thunks::*;
pub use ticks::ticks_now;
pub use trap::*;

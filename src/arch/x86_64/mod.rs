//! x86-64. The parent module lists what each file provides.

pub mod decode;
pub mod machine;
pub mod regs;
pub mod tables;

pub use decode::{LONGEST_INSTRUCTION, direct_branches, is_padding, sweep};
pub use machine::*;
pub use regs::Reg;
pub use tables::{addresses_taken, transfers_through_slots};

//! x86-64.

pub mod regs;
pub mod tables;

pub use regs::Reg;
pub use tables::{addresses_taken, transfers_through_slots};

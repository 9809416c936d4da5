//! What is specific to x86-64: addresses, registers and control flow.

mod addr;
mod graph;
mod loops;
mod regs;
mod tables;

pub use addr::{FileOffset, LinkAddr, LoadBias, RuntimeAddr};
pub use graph::{Effect, Graph, Handler, Image, Instruction, sweep};
pub use loops::Position;
pub use regs::Reg;
pub use tables::{addresses_taken, transfers_through_slots};

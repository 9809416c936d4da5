//! What is specific to x86-64: addresses, registers and control flow.

mod addr;
mod regs;

pub use addr::{FileOffset, LinkAddr, LoadBias, RuntimeAddr};
pub use regs::Reg;

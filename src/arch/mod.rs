//! Everything that depends on the processor. The rest of the program sees it only through this module.

mod flow;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(not(target_arch = "x86_64"))]
compile_error!("stepdiff supports only x86-64; ARCHITECTURE.md says how to add a processor");

pub use flow::graph::{Effect, Graph, Handler, Image, Instruction, sweep};
pub use flow::loops::Position;
#[cfg(target_arch = "x86_64")]
pub use x86_64::*;

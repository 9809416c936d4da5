//! The code generator for x86-64. Stubs find their area through `%gs`, which the ABI leaves unused.
//!
//! From the bottom up: `landmark` and `asm` make code whose every address has a meaning; `relocate`
//! moves one instruction; `borrow`, `stamp`, `guard`, `plan` and `stub` make the code in front of
//! a site, `step` that in front of every instruction, and `system_call` that around a call; `function`
//! and `callee` decode a function, `copy` copies it, and `overlay` covers the original.

mod asm;
mod borrow;
mod callee;
mod copy;
mod function;
mod guard;
mod landmark;
mod overlay;
mod plan;
mod relocate;
mod stamp;
mod step;
mod stub;
mod system_call;
#[cfg(test)]
mod tests;

pub use copy::FunctionCopy;
pub use function::MovableFunction;
pub use landmark::CodeMap;
pub use relocate::{SLOT_BYTES, slot};

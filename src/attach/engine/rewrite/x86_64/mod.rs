//! The code generator for x86-64. Stubs find their area through `%gs`, which the ABI leaves unused.
//!
//! From the bottom up: `landmark` and `asm` make code whose every address has a meaning; `relocate`
//! moves one instruction; `borrow`, `stamp`, `plan` and `stub` make the code in front of a site;
//! `function` decodes a function, `copy` copies it, and `overlay` covers the original.

mod asm;
mod borrow;
mod copy;
mod function;
mod landmark;
mod overlay;
mod plan;
mod relocate;
mod stamp;
mod stub;

pub use copy::FunctionCopy;
pub use function::MovableFunction;
pub use landmark::CodeMap;
pub use overlay::INT3;
pub use relocate::{SLOT_BYTES, slot};

//! The code generator for x86-64.

pub mod asm;
pub mod copy;
pub mod function;
pub mod landmark;
pub mod overlay;
pub mod plan;
pub mod relocate;
pub mod stub;
pub mod survey;

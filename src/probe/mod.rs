//! Between those who want events and the engines that get them: what to arm, and how hits are handed over.

mod observer;
mod target;

pub use observer::*;
pub use target::*;

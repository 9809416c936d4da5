//! ELF files and their debug info: answers a probe point with places in a module.

mod api;
mod die;
mod unit;

pub use api::*;
pub use die::Die;
pub use unit::{Reader, Unit};

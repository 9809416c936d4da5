//! ELF files and their debug info: answers a probe point with places in a module.

mod api;
mod die;
mod term;
mod unit;

pub use api::*;
pub use die::Die;
pub use term::{Class, Dimension, Extent, Leaf, Operator, Part, Term};
pub use unit::{Reader, Unit};

//! Reading what a process was given and what it asks for, and changing what it is given.

mod capture;
mod changes;
mod input;
mod seed;
mod stack;

pub use capture::capture;
pub use changes::apply;
pub use changes::{ChangeError, Changes, Reopen};
pub use input::{input, wanted};
pub use seed::Seeder;

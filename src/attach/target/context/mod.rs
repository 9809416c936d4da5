//! Reading what a process was given and what it asks for, and changing what it is given.

mod apply;
mod capture;
mod changes;
mod confinement;
mod input;
mod seed;
mod stack;

pub use apply::{ChangeError, apply};
pub use capture::capture;
pub use changes::{Changes, Reopen, ReplacedArguments};
pub use input::{input, wanted};
pub use seed::Seeder;

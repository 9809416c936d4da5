//! Reading what a process was given and what it asks for, and changing what it is given.

mod apply;
mod capture;
mod changes;
mod confinement;
mod input;
mod seed;
mod stack;
mod swaps;
mod vdso;

pub use apply::{ChangeError, apply, cannot_change};
pub use capture::{capture, descriptor};
pub use changes::{Changes, Reopen, ReplacedArguments};
pub use input::{gather, hash_of_data, input, show_answers};
pub use seed::Seeder;
pub use stack::write_below_stack;
pub use swaps::{
    AnswerSwap, ClockSwap, FailureSubject, FailureSwap, FileSwap, GuardRules, StandIn, Swaps,
};
pub use vdso::hide_in_vdso;

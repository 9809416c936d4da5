//! Recording every instruction of a re-run, for `why` to follow a symptom back.
//!
//! `observer` has every function copied and collects the steps. `calls` reads what each system call
//! moved in or out, and `code` describes the instructions that ran. `forcer` is for a later
//! re-run, which tests a line by taking one step as the good run took it.

mod calls;
mod code;
mod forcer;
mod observer;

pub use code::identity_of;
pub use forcer::StepForcer;
pub use observer::{StepRecorder, StepRequest};

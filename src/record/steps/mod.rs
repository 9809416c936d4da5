//! Recording every instruction of a re-run, for `why` to follow a symptom back.
//!
//! `observer` has every function copied and collects the steps. `calls` reads what each system call
//! moved in or out, and `code` describes the instructions that ran.

mod calls;
mod code;
mod observer;

pub use observer::{StepRecorder, StepRequest};

//! The BPF programs, which are assembled at run time for this kernel and this run.
//!
//! `hit` runs at each trap. It has `interpreter` run the plans, which reads the target's memory by
//! the rules of `paging`. `lifecycle` runs at the kernel's tracepoints. `common` has the pieces
//! that they share.

mod common;
mod hit;
mod interpreter;
mod lifecycle;
mod paging;

pub use hit::{Audience, HitProgram, cookie};
pub use lifecycle::{Reporter, attach_tracepoints};

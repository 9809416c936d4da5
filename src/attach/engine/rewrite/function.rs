//! What a code generator is told about a function, and what it hands back.
//!
//! All addresses here are those of the running process.

use crate::base::LoadBias;
use crate::dwarf::CfaRule;
use crate::trace::raw::SiteId;
use crate::trace::shadow::Cell;
use crate::vars::plan::Plan;
use std::ops::Range;
use std::sync::Arc;

/// One contiguous part of a function, with the bytes that it had before we changed any.
#[derive(Clone, Debug)]
pub struct FunctionText {
    pub start: u64,
    pub original: Vec<u8>,
}

impl FunctionText {
    pub fn range(&self) -> Range<u64> {
        self.start..self.start + self.original.len() as u64
    }

    /// The bytes from `pc`, which lies in this part, to its end.
    pub fn bytes_from(&self, pc: u64) -> &[u8] {
        &self.original[(pc - self.start) as usize..]
    }
}

/// A site, as its stub needs it.
pub struct CopySite {
    pub pc: u64,
    pub site: SiteId,
    pub plan: Arc<Plan>,
    /// One for each slot of the plan.
    pub cells: Vec<Cell>,
    pub cfa: CfaRule,
}

/// What all the stubs of a function have in common.
#[derive(Clone, Copy)]
pub struct CopyOptions {
    /// That of the function's module.
    pub bias: LoadBias,
    /// The address of the `SharedClock`.
    pub clock: u64,
    /// Every stub looks at the clock, rather than only the first in each straight run of code.
    pub exact_time: bool,
    /// Every instruction records a step. There are then no sites.
    pub steps: bool,
    /// Each system call gets the stubs that `call_log` describes.
    pub logs_calls: bool,
}

/// What is to be written into the target.
pub struct CopyPatch {
    pub copy: Vec<u8>,
    /// The new bytes for each part of the function, in order.
    pub overlays: Vec<Vec<u8>>,
}

/// Where a thread is, in the program's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProgramPoint {
    /// The original instruction that runs next.
    pub pc: u64,
    /// Its site, if it has one, has been recorded, and must not be again.
    pub fired: bool,
}

impl ProgramPoint {
    /// On arrival at `pc`, before its site is recorded.
    pub fn before_site(pc: u64) -> ProgramPoint {
        ProgramPoint { pc, fired: false }
    }

    /// When only the instruction at `pc` itself is left to do.
    pub fn after_site(pc: u64) -> ProgramPoint {
        ProgramPoint { pc, fired: true }
    }
}

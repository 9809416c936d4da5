//! Everything that enters the process trees of two runs and differs between them.
//!
//! `difference` has the type, whose payload is both values. `files` and `calls` find the differences
//! in the surveys of runs, and `named` those to which a path in the context leads. `edits` cuts one into
//! the lines or elements that differ. `describe` and `reason` put one into words.

mod calls;
pub mod describe;
mod difference;
pub mod edits;
mod files;
pub mod named;
mod reason;

pub use difference::{Difference, FileAspect, FileDifference, FileRole, Layer, RunsOfSides};

use crate::base::{Bytes, Pair};
use crate::trace::context::{Context, ContextDifference, compare_contexts};

/// All the differences between two sides. `contexts` are those of their targets, and `ignored` are
/// paths of ours, which differ for no reason of the program's.
pub fn find(runs: &RunsOfSides, contexts: &Pair<Context>, ignored: &[Bytes]) -> Vec<Difference> {
    let mut found = Vec::new();
    for difference in compare_contexts(&contexts.good, &contexts.bad) {
        // A program is swapped as the file that it is.
        if !matches!(difference, ContextDifference::Program(_)) {
            found.push(Difference::Context(difference));
        }
    }
    let programs = contexts.each_ref().map(Context::program_inside_root);
    let files = files::compare(runs, &programs, ignored);
    found.extend(files.into_iter().map(Box::new).map(Difference::File));
    found.extend(calls::compare_stdin(runs));
    found.extend(calls::compare_failures(runs, contexts));
    found.extend(calls::compare_answers(runs));
    found.extend(calls::compare_clocks(runs));
    found
}

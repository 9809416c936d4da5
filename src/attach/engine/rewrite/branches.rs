//! Finds the addresses at which other code can enter a function, by one pass over a module's code.
//!
//! Hand-written assembly jumps into the middle of its neighbours, and so does a `.cold` part where
//! no debug info ties it to its function. Data among the code yields targets that are not real,
//! which only make us more careful.

use crate::arch::{DirectBranch, LONGEST_INSTRUCTION, direct_branches};
use crate::base::{LinkAddr, parallel};
use crate::dwarf::Module;
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// The pass is split into pieces of this size, which are decoded in parallel.
const PIECE_BYTES: u64 = 256 << 10;
/// A module of a single piece is not worth starting threads for.
const PIECES_WORTH_THREADS: usize = 2;
/// To decode this many takes about 10 ms, and to get their branches from the cache takes one.
const PIECES_WORTH_CACHING: usize = 4;
/// Decoding from a wrong boundary falls into step within a few instructions, so each piece starts
/// this much early.
const OVERLAP_BYTES: u64 = 256;

/// All the direct jumps and calls of a module, in rising order of their targets.
#[derive(Serialize, Deserialize)]
pub struct BranchIndex(Vec<DirectBranch>);

impl BranchIndex {
    pub fn of(module: &Module) -> BranchIndex {
        let pieces = pieces(module);
        if pieces.len() < PIECES_WORTH_CACHING {
            return BranchIndex::read(module, &pieces);
        }
        module.cached("branches", || BranchIndex::read(module, &pieces))
    }

    fn read(module: &Module, pieces: &[Range<LinkAddr>]) -> BranchIndex {
        let sorted_branches = |piece: &Range<LinkAddr>| {
            let code = module.bytes(piece.clone()).unwrap_or_default();
            let mut branches = direct_branches(code, piece.start);
            branches.sort_unstable();
            branches
        };
        let mut branches = parallel::map(pieces, PIECES_WORTH_THREADS, sorted_branches).concat();
        // The stable sort finds the sorted runs, and has only to merge them.
        branches.sort();
        BranchIndex(branches)
    }

    /// The targets within `ranges` of branches from outside them.
    pub fn ways_into<'s>(
        &'s self,
        ranges: &'s [Range<LinkAddr>],
    ) -> impl Iterator<Item = LinkAddr> + 's {
        ranges
            .iter()
            .flat_map(|range| self.branches_to(range))
            .filter(|branch| !ranges.iter().any(|range| range.contains(&branch.from)))
            .map(|branch| branch.to)
    }

    fn branches_to(&self, range: &Range<LinkAddr>) -> &[DirectBranch] {
        let first = self.0.partition_point(|branch| branch.to < range.start);
        let end = self.0.partition_point(|branch| branch.to < range.end);
        &self.0[first..end.max(first)]
    }
}

/// Overlapping ranges that cover the module's code.
fn pieces(module: &Module) -> Vec<Range<LinkAddr>> {
    let mut pieces = Vec::new();
    for segment in module.segments() {
        if !segment.executable {
            continue;
        }
        let first = segment.addr.0;
        let end = first.saturating_add(segment.file_size);
        for start in (first..end).step_by(PIECE_BYTES as usize) {
            let from = start.saturating_sub(OVERLAP_BYTES).max(first);
            let to = start.saturating_add(PIECE_BYTES + LONGEST_INSTRUCTION);
            pieces.push(LinkAddr(from)..LinkAddr(to.min(end)));
        }
    }
    pieces
}

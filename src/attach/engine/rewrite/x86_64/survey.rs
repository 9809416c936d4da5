//! Finds the addresses at which other code can enter a function, by one pass over all of a module's code.
//!
//! Hand-written assembly jumps into the middle of its neighbours, and so does a `.cold` part where no debug info
//! ties it to its function. Data among the code yields targets that aren't real, which only make us more careful.

use crate::base::LinkAddr;
use crate::dwarf::Module;
use iced_x86::{Decoder, DecoderOptions, Instruction, OpKind};
use rayon::prelude::*;
use std::ops::Range;

/// The pass is split into pieces of this size.
const PIECE_BYTES: u64 = 256 << 10;
/// Decoding from a wrong boundary falls into step within a few instructions, so each piece starts this much early.
const RUN_UP_BYTES: u64 = 256;

/// Each direct branch of a module, as its target and its own address, in rising order.
pub struct Survey(Vec<(u64, u64)>);

impl Survey {
    pub fn of(module: &Module) -> Survey {
        let mut pieces = Vec::new();
        for segment in module
            .segments()
            .iter()
            .filter(|segment| segment.executable)
        {
            let (first, end) = (
                segment.addr.0,
                segment.addr.0.saturating_add(segment.file_size),
            );
            let piece = |start: u64| {
                start.saturating_sub(RUN_UP_BYTES).max(first)..end.min(start + PIECE_BYTES + 16)
            };
            pieces.extend((first..end).step_by(PIECE_BYTES as usize).map(piece));
        }
        let mut branches: Vec<_> = pieces
            .into_par_iter()
            .flat_map_iter(|piece| branches_in(module, piece))
            .collect();
        branches.par_sort_unstable();
        Survey(branches)
    }

    /// The targets within `ranges` of branches from outside them.
    pub fn ways_into<'s>(
        &'s self,
        ranges: &'s [Range<LinkAddr>],
    ) -> impl Iterator<Item = LinkAddr> + 's {
        let into = |range: &Range<LinkAddr>| {
            let [first, end] =
                [range.start, range.end].map(|addr| self.0.partition_point(|&(to, _)| to < addr.0));
            &self.0[first..end.max(first)]
        };
        let from_outside =
            |&&(_, from): &&(u64, u64)| !ranges.iter().any(|range| range.contains(&LinkAddr(from)));
        ranges
            .iter()
            .flat_map(into)
            .filter(from_outside)
            .map(|&(to, _)| LinkAddr(to))
    }
}

fn branches_in(module: &Module, piece: Range<u64>) -> Vec<(u64, u64)> {
    let bytes = module
        .bytes(LinkAddr(piece.start)..LinkAddr(piece.end))
        .unwrap_or_default();
    let mut decoder = Decoder::with_ip(64, bytes, piece.start, DecoderOptions::NO_INVALID_CHECK);
    let (mut instruction, mut branches) = (Instruction::default(), Vec::new());
    while decoder.can_decode() {
        decoder.decode_out(&mut instruction);
        if instruction.op0_kind() == OpKind::NearBranch64 {
            branches.push((instruction.near_branch64(), instruction.ip()));
        }
    }
    branches
}

//! The control-flow graph of one function, with single instructions as its nodes.
//!
//! Each part of the function is decoded in one sweep from its start, which is exact for compiled
//! code. Falling through to the next instruction is implied; only jumps, and exceptions on their way
//! to a landing pad, are stored as edges. Where the truth is not known the graph errs towards too
//! many edges: a call is taken to return, and an indirect jump to reach every target that
//! `jump_tables` can find for it.

use super::instruction::{Effect, Image, Instruction};
use super::jump_tables::TableSearch;
use crate::arch::native::decode::sweep;
use crate::base::LinkAddr;
use rustc_hash::FxHashSet;
use std::{ops::Range, sync::OnceLock};

/// In a function with more edges, an indirect jump to a lower address is taken to close a loop. An
/// interpreter has hundreds of these, and a search for each would cover the whole function.
const SEARCHED_EDGES: usize = 2000;

/// CPython's interpreter loop needs about 100,000. Past this, the targets of further indirect jumps
/// count as reached from unknown places.
const MAX_COMPUTED_EDGES: usize = 1 << 21;

/// An exception raised in `covers` arrives at `pad`.
#[derive(Clone, Debug)]
pub struct Handler {
    pub covers: Range<LinkAddr>,
    pub pad: LinkAddr,
}

/// A jump between two instructions. Edges sort by their targets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Edge {
    pub to: usize,
    pub from: usize,
}

pub struct Graph {
    /// In rising order. The other methods speak of instructions by their index here.
    pub instructions: Vec<Instruction>,
    pub parts: Vec<Range<LinkAddr>>,
    /// Sorted.
    pub edges: Vec<Edge>,
    pub entry: Option<usize>,
    /// For each edge, what `is_backward` found. That is a search, which would otherwise be repeated
    /// for every line of an interpreter's loop.
    backward: Vec<OnceLock<bool>>,
}

/// The marked instructions that can be the last one passed before control comes to an instruction.
#[derive(Debug, Default)]
pub struct Arrivals {
    /// Those from which there is a way with no backward jump.
    pub forwards: Vec<usize>,
    /// Those from which every way has one.
    pub backwards: Vec<usize>,
    /// Control can come from the function's entry without passing any.
    pub from_entry: bool,
    /// Control can come from code to which no way is known.
    pub from_unknown: bool,
}

impl Graph {
    /// `parts` must be in rising order.
    pub fn new(
        image: &dyn Image,
        parts: &[Range<LinkAddr>],
        entry: LinkAddr,
        handlers: &[Handler],
    ) -> Graph {
        let instructions = parts.iter().flat_map(|part| sweep(image, part)).collect();
        let mut graph = Graph {
            instructions,
            parts: parts.to_vec(),
            edges: Vec::new(),
            entry: None,
            backward: Vec::new(),
        };
        graph.entry = graph.index_of(entry);
        graph.link_jumps();
        for handler in handlers {
            graph.link_handler(handler);
        }
        graph.link_neighbours();
        if graph.has_computed_jumps() {
            graph.link_computed_jumps(image);
            // No-ops that looked like padding may have turned out to be targets.
            graph.link_neighbours();
        }
        graph.edges.sort_unstable();
        graph.edges.dedup();
        graph.backward.resize_with(graph.edges.len(), OnceLock::new);
        graph
    }

    /// `None` unless an instruction starts exactly there.
    pub fn index_of(&self, addr: LinkAddr) -> Option<usize> {
        self.instructions
            .binary_search_by_key(&addr, |instruction| instruction.addr)
            .ok()
    }

    pub fn contains(&self, addr: LinkAddr) -> bool {
        self.part_of(addr).is_some()
    }

    /// The instructions that jump to this one.
    pub fn jumps_to(&self, to: usize) -> impl Iterator<Item = usize> {
        self.edges_to(to).map(|(edge, _)| edge.from)
    }

    fn edges_to(&self, to: usize) -> impl Iterator<Item = (&Edge, &OnceLock<bool>)> {
        let first = self.edges.partition_point(|edge| edge.to < to);
        self.edges[first..]
            .iter()
            .zip(&self.backward[first..])
            .take_while(move |(edge, _)| edge.to == to)
    }

    /// Walks backwards from `at` until each path meets a marked instruction, or `at` itself.
    pub fn arrivals(&self, at: usize, is_marked: impl Fn(usize) -> bool) -> Arrivals {
        let mut arrivals = Arrivals::default();
        let mut seen = FxHashSet::default();
        // Each instruction to go back from, and whether the way from it has a backward jump.
        let mut pending = vec![(at, false)];
        while let Some((index, backward)) = pending.pop() {
            let instruction = &self.instructions[index];
            let mut go_back = |from: usize, backward: bool| {
                if from != at && !is_marked(from) {
                    pending.push((from, backward));
                } else if backward {
                    arrivals.backwards.push(from);
                } else {
                    arrivals.forwards.push(from);
                }
            };
            // Only a jump's target can be met twice.
            if !instruction.is_target || seen.insert((index, backward)) {
                if instruction.follows {
                    go_back(index - 1, backward);
                }
                if instruction.is_target {
                    for (edge, cached) in self.edges_to(index) {
                        let search = || self.is_backward(edge.from, index);
                        go_back(edge.from, backward || *cached.get_or_init(search));
                    }
                }
            }
            arrivals.from_entry |= self.entry == Some(index);
            arrivals.from_unknown |= self.is_orphan(index);
        }
        for list in [&mut arrivals.forwards, &mut arrivals.backwards] {
            list.sort_unstable();
            list.dedup();
        }
        arrivals
            .backwards
            .retain(|index| arrivals.forwards.binary_search(index).is_err());
        arrivals
    }

    /// Whether a jump leads back to the top of a loop. Compilers also jump backwards out of blocks
    /// that they have moved out of line, and that starts no new iteration. Every cycle has exactly
    /// one jump to its lowest instruction.
    fn is_backward(&self, from: usize, to: usize) -> bool {
        let (source, target) = (&self.instructions[from], &self.instructions[to]);
        if to > from || self.part_of(source.addr) != self.part_of(target.addr) {
            return false;
        }
        if matches!(source.effect, Effect::Computed { .. }) && self.edges.len() > SEARCHED_EDGES {
            return true;
        }
        let mut pending = vec![from];
        let mut seen = FxHashSet::default();
        while let Some(index) = pending.pop() {
            if index == to {
                return true;
            }
            if !self.instructions[index].is_target || seen.insert(index) {
                pending.extend(self.predecessors(index).filter(|&before| before >= to));
            }
        }
        false
    }

    /// The instructions that jump or fall through to this one.
    pub fn predecessors(&self, index: usize) -> impl Iterator<Item = usize> {
        let instruction = &self.instructions[index];
        // Most instructions are no jump's target, and need no search among the edges.
        let jumps = if instruction.is_target {
            Some(self.jumps_to(index))
        } else {
            None
        };
        let neighbour = if instruction.follows {
            Some(index - 1)
        } else {
            None
        };
        jumps.into_iter().flatten().chain(neighbour)
    }

    fn part_of(&self, addr: LinkAddr) -> Option<usize> {
        let index = self.parts.partition_point(|part| part.end <= addr);
        if self.parts.get(index)?.contains(&addr) {
            Some(index)
        } else {
            None
        }
    }

    /// Whether no way to the instruction is known.
    pub fn is_orphan(&self, index: usize) -> bool {
        let instruction = &self.instructions[index];
        !instruction.follows && !instruction.is_target && self.entry != Some(index)
    }

    fn link(&mut self, from: usize, to: usize) {
        self.edges.push(Edge { to, from });
        self.instructions[to].is_target = true;
    }

    fn link_jumps(&mut self) {
        for from in 0..self.instructions.len() {
            if let Effect::Jump(target) | Effect::Branch(target) = self.instructions[from].effect
                && let Some(to) = self.index_of(target)
            {
                self.link(from, to);
            }
        }
    }

    fn has_computed_jumps(&self) -> bool {
        self.instructions
            .iter()
            .any(|instruction| matches!(instruction.effect, Effect::Computed { .. }))
    }

    fn link_computed_jumps(&mut self, image: &dyn Image) {
        let search = TableSearch {
            image,
            parts: &self.parts,
            instructions: &self.instructions,
            entry: self.entry,
        };
        let orphans = (0..self.instructions.len()).filter(|&index| self.is_orphan(index));
        for jump in search.resolve(orphans) {
            self.instructions[jump.from].effect = Effect::Computed {
                dispatch: jump.dispatch,
            };
            if self.edges.len() < MAX_COMPUTED_EDGES {
                for &to in jump.targets.iter() {
                    self.link(jump.from, to);
                }
            }
        }
    }

    fn link_handler(&mut self, handler: &Handler) {
        let Some(pad) = self.index_of(handler.pad) else {
            return;
        };
        let index = |addr| {
            self.instructions
                .partition_point(|instruction| instruction.end() <= addr)
        };
        for from in index(handler.covers.start)..index(handler.covers.end) {
            if matches!(self.instructions[from].effect, Effect::Call(_)) {
                self.link(from, pad);
            }
        }
    }

    /// Works out which instructions are fallen through to.
    fn link_neighbours(&mut self) {
        for index in 1..self.instructions.len() {
            let before = self.instructions[index - 1];
            let goes_on = match before.effect {
                Effect::Next | Effect::Call(_) | Effect::Branch(_) => true,
                Effect::Nothing => !self.is_orphan(index - 1),
                Effect::Jump(_) | Effect::Computed { .. } | Effect::Return | Effect::Stop => false,
            };
            let is_adjacent =
                before.end() == self.instructions[index].addr && self.entry != Some(index);
            self.instructions[index].follows = goes_on && is_adjacent;
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Code at address 0.
    impl Image for Vec<u8> {
        fn bytes_from(&self, addr: LinkAddr) -> &[u8] {
            self.get(addr.0 as usize..).unwrap_or_default()
        }
    }

    pub fn graph(code: &[u8], len: u64) -> Graph {
        Graph::new(
            &code.to_vec(),
            &[LinkAddr(0)..LinkAddr(len)],
            LinkAddr(0),
            &[],
        )
    }

    /// `xor eax,eax; jmp test; nop; body: inc eax; test: cmp eax,edi; jl body; ret`
    pub const ROTATED_LOOP: &[u8] = &[
        0x31, 0xc0, 0xeb, 3, 0x90, 0xff, 0xc0, 0x39, 0xf8, 0x7c, 0xfa, 0xc3,
    ];

    #[test]
    fn arrivals_tell_backward_jumps_from_forward_ones_and_ignore_padding() {
        let graph = graph(ROTATED_LOOP, 12);
        let is_marked = |index| [0, 3, 4].contains(&index);
        let body = graph.arrivals(3, is_marked);
        assert_eq!(
            (body.forwards, body.backwards, body.from_unknown),
            (vec![], vec![4], false)
        );
        let test = graph.arrivals(4, is_marked);
        assert_eq!(
            (test.forwards, test.backwards, test.from_entry),
            (vec![0, 3], vec![], false)
        );
    }

    #[test]
    fn a_switch_is_told_from_a_tail_call_through_a_pointer() {
        let code = [
            &[0x48, 0x8d, 0x15, 13, 0, 0, 0][..], // lea rdx,[table]
            &[0x48, 0x63, 0x04, 0xba],            // movsxd rax,[rdx+rdi*4]
            &[0x48, 0x01, 0xd0],                  // add rax,rdx
            &[0xff, 0xe0],                        // jmp rax
            &[0xff, 0xc7],                        // first: inc edi
            &[0xff, 0xe6],                        // second: jmp rsi
            &(-4i32).to_le_bytes(),
            &(-2i32).to_le_bytes(),
        ];
        let graph = graph(&code.concat(), 20);
        assert_eq!(
            graph.instructions[3].effect,
            Effect::Computed { dispatch: true }
        );
        assert_eq!(
            graph.instructions[5].effect,
            Effect::Computed { dispatch: false }
        );
        assert_eq!(graph.jumps_to(5).collect::<Vec<_>>(), [3]);
    }
}

//! The control-flow graph of one function, with single instructions as its nodes.
//!
//! Each part of the function is decoded in one sweep from its start, which is exact for compiled code. Falling through
//! to the next instruction is implied; only jumps, and exceptions on their way to a landing pad, are stored as edges.
//! Where the truth is not known the graph errs towards too many edges: a call is taken to return, and an indirect
//! jump to reach every target that `tables` can find for it.

use crate::base::LinkAddr;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic};
use rustc_hash::FxHashSet;
use std::{ops::Range, sync::OnceLock};

/// In a function with more edges, an indirect jump to a lower address is taken to close a loop.
const SEARCHED_EDGES: usize = 2000;

/// The bytes of a module, by address.
pub trait Image {
    /// All that the file holds from `addr` to the end of its segment; empty if nothing.
    fn bytes_from(&self, addr: LinkAddr) -> &[u8];
}

/// An exception raised in `covers` arrives at `pad`.
#[derive(Clone, Debug)]
pub struct Handler {
    pub covers: Range<LinkAddr>,
    pub pad: LinkAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Next,
    /// A no-op, which may be padding that never runs.
    Nothing,
    Call(Option<LinkAddr>),
    Jump(LinkAddr),
    /// A conditional jump.
    Branch(LinkAddr),
    /// An indirect jump. `dispatch` is set if it picks a place in this function, as a `switch` does.
    Computed {
        dispatch: bool,
    },
    Return,
    /// It traps, or is no instruction.
    Stop,
}

#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub addr: LinkAddr,
    pub effect: Effect,
    len: u8,
    /// The instruction before it falls through to it.
    pub follows: bool,
    pub is_target: bool,
}

impl Instruction {
    pub fn end(&self) -> LinkAddr {
        LinkAddr(self.addr.0.wrapping_add(self.len.into()))
    }
}

/// Decodes `range` from its start, as far as the image has it.
pub fn decode<'i>(image: &'i dyn Image, range: &Range<LinkAddr>) -> Decoder<'i> {
    let bytes = image.bytes_from(range.start);
    let len = bytes
        .len()
        .min(range.end.0.saturating_sub(range.start.0) as usize);
    Decoder::with_ip(64, &bytes[..len], range.start.0, DecoderOptions::NONE)
}

/// The instructions of `range`, without building a graph.
pub fn sweep<'i>(
    image: &'i dyn Image,
    range: &Range<LinkAddr>,
) -> impl Iterator<Item = Instruction> + use<'i> {
    decode(image, range).into_iter().map(|decoded| Instruction {
        addr: LinkAddr(decoded.ip()),
        effect: effect(&decoded),
        len: decoded.len() as u8,
        follows: false,
        is_target: false,
    })
}

fn effect(decoded: &iced_x86::Instruction) -> Effect {
    let target = || LinkAddr(decoded.near_branch_target());
    match decoded.flow_control() {
        FlowControl::Next if decoded.mnemonic() == Mnemonic::Nop => Effect::Nothing,
        FlowControl::Next if decoded.mnemonic() == Mnemonic::Hlt => Effect::Stop,
        FlowControl::Call if decoded.is_call_near() => Effect::Call(Some(target())),
        FlowControl::IndirectCall => Effect::Call(None),
        FlowControl::UnconditionalBranch => Effect::Jump(target()),
        FlowControl::ConditionalBranch => Effect::Branch(target()),
        FlowControl::XbeginXabortXend if decoded.mnemonic() == Mnemonic::Xbegin => {
            Effect::Branch(target())
        }
        FlowControl::IndirectBranch => Effect::Computed { dispatch: false },
        FlowControl::Return => Effect::Return,
        FlowControl::Exception => Effect::Stop,
        _ => Effect::Next,
    }
}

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
    /// For each edge, what `is_backward` found: a search, which an interpreter's loop would repeat for every line.
    backward: Vec<OnceLock<bool>>,
}

/// The marked instructions that can be the last one passed before control comes to some instruction.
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
        handlers
            .iter()
            .for_each(|handler| graph.link_handler(handler));
        graph.link_neighbours();
        if graph.link_computed_jumps(image) {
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
        let mut pending = Vec::new();
        let mut next = Some((at, false));
        while let Some((index, backward)) = next {
            let Instruction {
                follows, is_target, ..
            } = self.instructions[index];
            let mut step =
                |from: usize, backward: bool| match (from == at || is_marked(from), backward) {
                    (true, false) => arrivals.forwards.push(from),
                    (true, true) => arrivals.backwards.push(from),
                    (false, _) => pending.push((from, backward)),
                };
            if !is_target || seen.insert((index, backward)) {
                if follows {
                    step(index - 1, backward);
                }
                if is_target {
                    for (&Edge { from, .. }, known) in self.edges_to(index) {
                        step(
                            from,
                            backward || *known.get_or_init(|| self.is_backward(from, index)),
                        );
                    }
                }
            }
            arrivals.from_entry |= self.entry == Some(index);
            arrivals.from_unknown |= self.is_orphan(index);
            next = pending.pop();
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

    /// Whether a jump leads back to the top of a loop. Compilers also jump backwards out of blocks that they have moved
    /// out of line, and that is no new turn. Every cycle has exactly one jump to its lowest instruction.
    fn is_backward(&self, from: usize, to: usize) -> bool {
        let (source, target) = (&self.instructions[from], &self.instructions[to]);
        if to > from || self.part_of(source.addr) != self.part_of(target.addr) {
            return false;
        }
        // An interpreter has hundreds of these, and a search for each would cover the whole function.
        if matches!(source.effect, Effect::Computed { .. }) && self.edges.len() > SEARCHED_EDGES {
            return true;
        }
        let (mut pending, mut seen) = (vec![from], FxHashSet::default());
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

    pub fn predecessors(&self, index: usize) -> impl Iterator<Item = usize> {
        let Instruction {
            follows, is_target, ..
        } = self.instructions[index];
        is_target
            .then(|| self.jumps_to(index))
            .into_iter()
            .flatten()
            .chain(follows.then(|| index - 1))
    }

    fn part_of(&self, addr: LinkAddr) -> Option<usize> {
        let index = self.parts.partition_point(|part| part.end <= addr);
        self.parts.get(index)?.contains(&addr).then_some(index)
    }

    pub fn is_orphan(&self, index: usize) -> bool {
        let instruction = &self.instructions[index];
        !instruction.follows && !instruction.is_target && self.entry != Some(index)
    }

    pub fn link(&mut self, from: usize, to: usize) {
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
}

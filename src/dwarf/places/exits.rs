//! Where a function is left.
//!
//! Returns are seen at return instructions and at the jumps of tail calls. A return address is never
//! changed, so exceptions, `longjmp` and stack walks are not disturbed.
//!
//! Not every return instruction is a return. The one that ends a retpoline stands for an indirect
//! call, an indirect jump or a return, and runs with a word of the thunk's own on the stack. So a
//! thunk is judged as a whole, and where it does leave the function, the exit is at its start.

use super::outline::Outline;
use super::place::{Place, PlaceKind};
use super::scope_tree::OUTERMOST;
use crate::arch::{Effect, Graph, RETURN_THUNK_SYMBOL, Thunk, ThunkKind, sweep, thunk_at};
use crate::base::LinkAddr;
use crate::dwarf::elf::binary::ElfBinary;

/// With `-fsplit-stack`, these run the function's body on a new stack. The return instruction after
/// their call passes on a return that the body has made already.
const STACK_SPLITTERS: &str = "__morestack";

pub struct FunctionExit {
    pub addr: LinkAddr,
    pub tail_call: bool,
}

/// Where a call can go once it has left its function by a tail call. All of it runs in one frame.
#[derive(Default)]
pub struct TailCallRoute {
    /// A `Call` at the target of each jump, and a `Return` at each further jump.
    pub waypoints: Vec<Place>,
    /// The returns, and the tail calls that cannot be followed. There are none if it never returns.
    pub ends: Vec<Place>,
}

/// A place at each exit of the function.
pub fn return_places(outline: &Outline) -> Vec<Place> {
    let graph = outline.graph();
    for instruction in &graph.instructions {
        if matches!(instruction.effect, Effect::Branch(target) if !graph.contains(target)) {
            outline.warn("returns by a conditional jump are not seen in");
        }
    }
    let place = |FunctionExit { addr, tail_call }| {
        outline.place_within(addr, PlaceKind::Return { tail_call }, OUTERMOST)
    };
    exits(outline).into_iter().map(place).collect()
}

/// In rising order.
pub fn exits(outline: &Outline) -> Vec<FunctionExit> {
    let (binary, graph) = (outline.binary, outline.graph());
    let thunks = inline_thunks(binary, graph);
    let mut exits = Vec::new();
    for (index, instruction) in graph.instructions.iter().enumerate() {
        let addr = instruction.addr;
        let way_out = match thunk_around(&thunks, addr) {
            Some(thunk) if addr == thunk.code.start && !is_called(graph, thunk) => {
                Some(WayOut::through(thunk.kind))
            }
            Some(_) => None,
            None => way_out(binary, graph, index),
        };
        match way_out {
            None => {}
            Some(WayOut::Return) => exits.push(FunctionExit {
                addr,
                tail_call: false,
            }),
            // With a frame on the stack, it goes to another part of the function.
            Some(_) if binary.has_frame_at(addr) => {}
            Some(WayOut::JumpThroughThunk) if has_computed_targets(graph, &thunks) => {
                outline.warn(
                    "a retpoline may be a goto or a tail call, and is taken for no return, in",
                );
            }
            Some(_) => exits.push(FunctionExit {
                addr,
                tail_call: true,
            }),
        }
    }
    exits
}

/// How an instruction may leave its function.
enum WayOut {
    Return,
    Jump,
    /// An indirect jump whose targets the graph has not looked for.
    JumpThroughThunk,
}

impl WayOut {
    fn through(thunk: ThunkKind) -> WayOut {
        match thunk {
            ThunkKind::Return => WayOut::Return,
            ThunkKind::IndirectJump => WayOut::JumpThroughThunk,
        }
    }
}

fn way_out(binary: &ElfBinary, graph: &Graph, index: usize) -> Option<WayOut> {
    match graph.instructions[index].effect {
        Effect::Return if follows_stack_split(binary, graph, index) => None,
        Effect::Return => Some(WayOut::Return),
        Effect::Jump(target) if graph.contains(target) => None,
        Effect::Jump(target) => {
            Some(thunk_kind(binary, target).map_or(WayOut::Jump, WayOut::through))
        }
        Effect::Computed { dispatch: false } => Some(WayOut::Jump),
        _ => None,
    }
}

/// The function that a tail call at `addr` jumps to, unless that is indirect or in another module.
pub fn tail_callee(binary: &ElfBinary, addr: LinkAddr) -> Option<LinkAddr> {
    let text = binary.layout().text_at(addr)?;
    let Effect::Jump(target) = sweep(binary.layout(), &(addr..text.end)).next()?.effect else {
        return None;
    };
    if binary.is_in_plt(target) || thunk_kind(binary, target).is_some() {
        return None;
    }
    Some(target)
}

/// What the function at `entry` does, if it is a thunk.
fn thunk_kind(binary: &ElfBinary, entry: LinkAddr) -> Option<ThunkKind> {
    if has_symbol(binary, entry, |name| name == RETURN_THUNK_SYMBOL) {
        return Some(ThunkKind::Return);
    }
    Some(thunk_at(binary.layout(), entry)?.kind)
}

fn has_symbol(binary: &ElfBinary, addr: LinkAddr, is_wanted: impl Fn(&str) -> bool) -> bool {
    binary.symbols_if_read().is_some_and(|symbols| {
        symbols
            .aliases(addr)
            .iter()
            .any(|symbol| is_wanted(symbol.name))
    })
}

fn follows_stack_split(binary: &ElfBinary, graph: &Graph, index: usize) -> bool {
    let Some(before) = graph.instructions[..index].last() else {
        return false;
    };
    let Effect::Call(Some(callee)) = before.effect else {
        return false;
    };
    has_symbol(binary, callee, |name| name.starts_with(STACK_SPLITTERS))
}

/// The thunks within the function, in rising order.
fn inline_thunks(binary: &ElfBinary, graph: &Graph) -> Vec<Thunk> {
    let mut thunks = Vec::new();
    for instruction in &graph.instructions {
        if matches!(instruction.effect, Effect::Call(Some(target)) if graph.contains(target)) {
            thunks.extend(thunk_at(binary.layout(), instruction.addr));
        }
    }
    thunks
}

fn thunk_around(thunks: &[Thunk], addr: LinkAddr) -> Option<&Thunk> {
    let index = thunks.partition_point(|thunk| thunk.code.end <= addr);
    thunks.get(index).filter(|thunk| thunk.code.contains(&addr))
}

/// A thunk that stands for an indirect call is itself called, by the instruction after it.
fn is_called(graph: &Graph, thunk: &Thunk) -> bool {
    let next = graph
        .index_of(thunk.code.end)
        .map(|index| graph.instructions[index].effect);
    next == Some(Effect::Call(Some(thunk.code.start)))
}

/// Whether the function has code that only a computed `goto` can lead to.
fn has_computed_targets(graph: &Graph, thunks: &[Thunk]) -> bool {
    graph
        .instructions
        .iter()
        .enumerate()
        .any(|(index, instruction)| {
            graph.is_orphan(index)
                && !matches!(instruction.effect, Effect::Nothing | Effect::Stop)
                && thunk_around(thunks, instruction.addr).is_none()
        })
}

//! The places of `.plt`: calls of other modules' functions, and the returns from those.

use super::flow::body_at;
use super::place::{Function, Guard, Place, PlaceKind};
use crate::arch::{Effect, Instruction};
use crate::base::LinkAddr;
use crate::dwarf::elf::binary::ElfBinary;
use crate::dwarf::elf::demangle::{demangle, symbol_matches};
use crate::dwarf::elf::extents::{Transfer, transfers_to};
use crate::dwarf::read::info::LazyDebugInfo;
use crate::matcher::Glob;
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// The start of each stub whose name matches.
pub fn plt_calls(binary: &ElfBinary, name: &Glob) -> Vec<Place> {
    let place = |stub: Arc<Function>| Place::bare(stub.entry, PlaceKind::Call, Some(stub));
    named_stubs(binary, name).map(place).collect()
}

/// The instruction after each call of such a stub. A function that ends by jumping to one has the
/// return at that jump.
pub fn plt_returns(binary: &ElfBinary, debug: &LazyDebugInfo, name: &Glob) -> Vec<Place> {
    let stubs: FxHashMap<LinkAddr, Arc<Function>> = named_stubs(binary, name)
        .map(|stub| (stub.entry, stub))
        .collect();
    let mut places = Vec::new();
    for Transfer {
        instruction,
        target,
    } in transfers_to(binary, |target| stubs.contains_key(&target))
    {
        let stub = stubs[&target].clone();
        if let Effect::Jump(_) = instruction.effect {
            places.push(Place::bare(
                instruction.addr,
                PlaceKind::Return { tail_call: true },
                Some(stub),
            ));
        } else {
            places.extend(place_after(binary, debug, instruction, stub));
        }
    }
    places
}

/// A place that fires only as `call` returns. `None` if the call ends its function.
fn place_after(
    binary: &ElfBinary,
    debug: &LazyDebugInfo,
    call: Instruction,
    stub: Arc<Function>,
) -> Option<Place> {
    let body = body_at(binary, debug, call.addr)?;
    let graph = binary.graph(&body.ranges, body.entry);
    let jumps = graph.jumps_to(graph.index_of(call.end())?);
    let quiet_after: Vec<LinkAddr> = jumps.map(|index| graph.instructions[index].addr).collect();
    let mut place = Place::bare(
        call.end(),
        PlaceKind::Return { tail_call: false },
        Some(stub),
    );
    if !quiet_after.is_empty() {
        place.guard = Some(Arc::new(Guard {
            quiet_after,
            fires_after: vec![call.addr],
        }));
    }
    Some(place)
}

fn named_stubs(binary: &ElfBinary, name: &Glob) -> impl Iterator<Item = Arc<Function>> {
    let named = binary
        .stubs()
        .iter()
        .filter(|stub| symbol_matches(stub.symbol, name));
    named.map(|stub| Function::named(demangle(stub.symbol), stub.code.start))
}

//! The machine code of the function around an address, and the way control moves through it.

use crate::arch::{Graph, LoopPosition};
use crate::base::LinkAddr;
use crate::dwarf::elf::binary::ElfBinary;
use crate::dwarf::elf::extents;
use crate::dwarf::read::info::LazyDebugInfo;
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

/// Each site of a trace lists the loops around it, so deeper ones count as part of the one outside.
const MAX_LOOP_DEPTH: usize = 64;

/// The machine code of one function.
#[derive(Clone, Debug)]
pub struct Body {
    pub entry: LinkAddr,
    /// In rising order, `.cold` parts included.
    pub ranges: Vec<Range<LinkAddr>>,
    /// Where exceptions enter it; `None` if its exception table could not be read.
    pub landing_pads: Option<Vec<LinkAddr>>,
    /// False for assembly, and where no debug info tells.
    pub compiled: bool,
}

/// Where an instruction stands in the flow of its function.
#[derive(Clone, Debug, Default)]
pub struct FlowPosition {
    /// It is the function's first instruction, and no branch within the function leads back to it.
    pub entry: bool,
    /// Its position in reverse postorder within the function.
    pub order: u32,
    /// The heads of the loops around it, outermost first.
    pub loops: Vec<LinkAddr>,
}

struct FunctionExtent {
    entry: LinkAddr,
    parts: Vec<Range<LinkAddr>>,
    compiled: bool,
}

/// The function around an address.
pub fn body_at(binary: &ElfBinary, debug: &LazyDebugInfo, addr: LinkAddr) -> Option<Body> {
    let FunctionExtent {
        entry,
        parts,
        compiled,
    } = extent_at(binary, debug, addr)?;
    let landing_pads = binary.handlers(&parts).map(|handlers| {
        let mut pads: Vec<LinkAddr> = handlers.iter().map(|handler| handler.pad).collect();
        pads.sort_unstable();
        pads.dedup();
        pads
    });
    Some(Body {
        entry,
        ranges: parts,
        landing_pads,
        compiled,
    })
}

/// From DWARF if that has been read, or else from `.eh_frame` and the symbols.
fn extent_at(binary: &ElfBinary, debug: &LazyDebugInfo, addr: LinkAddr) -> Option<FunctionExtent> {
    if let Some(debug) = debug.if_read()
        && let Some((code, routine)) = debug.routine_at(addr)
    {
        // Only a compiler splits its DWARF, whether or not the other half was found.
        let is_described = routine.die().is_some() || code.unit.raw.dwo_id.is_some();
        return Some(FunctionExtent {
            entry: routine.entry,
            parts: routine.parts.clone(),
            compiled: is_described && code.unit.language() != Some(gimli::DW_LANG_Mips_Assembler),
        });
    }
    if let Some(stub) = binary.stub_at(addr) {
        return Some(FunctionExtent {
            entry: stub.code.start,
            parts: vec![stub.code.clone()],
            compiled: false,
        });
    }
    let main = extents::main_part_at(binary, addr)?;
    Some(FunctionExtent {
        entry: main.start,
        parts: extents::parts_from(binary, main),
        compiled: false,
    })
}

/// The flow of each function that has been asked about, by its entry.
#[derive(Default)]
pub struct FlowCache(Mutex<FxHashMap<LinkAddr, FunctionFlow>>);

impl FlowCache {
    /// The default position, if no instruction of a known function starts at the address.
    pub fn position(
        &self,
        binary: &ElfBinary,
        debug: &LazyDebugInfo,
        addr: LinkAddr,
    ) -> FlowPosition {
        let Some(FunctionExtent { entry, parts, .. }) = extent_at(binary, debug, addr) else {
            return FlowPosition::default();
        };
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let flow = known
            .entry(entry)
            .or_insert_with(|| FunctionFlow::new(&binary.graph(&parts, entry), entry));
        flow.position(addr).unwrap_or_default()
    }
}

struct FunctionFlow {
    /// Those of the instructions, in rising order.
    addresses: Vec<LinkAddr>,
    positions: Vec<LoopPosition>,
    /// `None` if a branch leads back to it.
    entry: Option<LinkAddr>,
}

impl FunctionFlow {
    fn new(graph: &Graph, entry: LinkAddr) -> FunctionFlow {
        let is_passed_once = graph
            .index_of(entry)
            .is_some_and(|index| graph.jumps_to(index).next().is_none());
        FunctionFlow {
            addresses: graph
                .instructions
                .iter()
                .map(|instruction| instruction.addr)
                .collect(),
            positions: graph.positions(),
            entry: if is_passed_once { Some(entry) } else { None },
        }
    }

    fn position(&self, addr: LinkAddr) -> Option<FlowPosition> {
        let own = self.addresses.binary_search(&addr).ok()?;
        let mut loops = Vec::new();
        let mut next = Some(own);
        while let Some(index) = next {
            let position = self.positions.get(index)?;
            if position.is_head {
                loops.push(self.addresses[index]);
            }
            next = position.within.map(|head| head as usize);
        }
        loops.reverse();
        loops.truncate(MAX_LOOP_DEPTH);
        Some(FlowPosition {
            entry: self.entry == Some(addr),
            order: self.positions[own].order,
            loops,
        })
    }
}

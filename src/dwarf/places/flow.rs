//! The machine code of the function around an address, and the way control moves through it.

use crate::arch::{Effect, Graph, Position, sweep};
use crate::base::LinkAddr;
use crate::dwarf::Module;
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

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

#[derive(Clone, Debug, Default)]
pub struct Flow {
    /// The function's first instruction, and no branch within the function leads back to it.
    pub entry: bool,
    /// Position in reverse postorder within the function.
    pub order: u32,
    /// The heads of the loops around the address, outermost first.
    pub loops: Vec<LinkAddr>,
}

/// Loops that lie deeper count as part of the one around them.
const MAX_LOOP_DEPTH: usize = 64;

/// Each function asked about, by its entry.
#[derive(Default)]
pub struct Cache(Mutex<FxHashMap<LinkAddr, Flows>>);

struct Flows {
    instructions: Vec<(LinkAddr, Position)>,
    /// Unless a branch leads back to it.
    entry: Option<LinkAddr>,
}

/// A function's entry and parts, and whether a compiler is known to have made it.
type Extent = (LinkAddr, Vec<Range<LinkAddr>>, bool);

impl Module {
    /// The function around an address: from DWARF if that has been read, or else from `.eh_frame` and the symbols.
    pub fn body_at(&self, addr: LinkAddr) -> Option<Body> {
        let (entry, ranges, compiled) = self.extent_at(addr)?;
        let landing_pads = self.handlers(&ranges).map(|handlers| {
            let mut pads: Vec<LinkAddr> = handlers.iter().map(|handler| handler.pad).collect();
            pads.sort_unstable();
            pads.dedup();
            pads
        });
        Some(Body {
            entry,
            ranges,
            landing_pads,
            compiled,
        })
    }

    /// What must be known of an address to follow control through it.
    pub fn flow_at(&self, addr: LinkAddr) -> Flow {
        let Some((entry, parts, _)) = self.extent_at(addr) else {
            return Flow::default();
        };
        let mut known = self.flows.0.lock().unwrap_or_else(PoisonError::into_inner);
        known
            .entry(entry)
            .or_insert_with(|| Flows::new(&self.graph(&parts, entry), entry))
            .at(addr)
            .unwrap_or_default()
    }

    pub fn graph(&self, parts: &[Range<LinkAddr>], entry: LinkAddr) -> Graph {
        Graph::new(
            self,
            parts,
            entry,
            &self.handlers(parts).unwrap_or_default(),
        )
    }

    fn extent_at(&self, addr: LinkAddr) -> Option<Extent> {
        if let Some(Ok(debug)) = self.debug_info.get()
            && let Some((code, routine)) = debug.routine_at(self, addr)
        {
            let is_described = routine.instances[0].die.is_some() || code.unit.raw.dwo_id.is_some();
            let compiled =
                is_described && code.unit.language() != Some(gimli::DW_LANG_Mips_Assembler);
            return Some((routine.entry, routine.parts.clone(), compiled));
        }
        if let Some(stub) = self.stub_at(addr) {
            return Some((stub.code.start, vec![stub.code.clone()], false));
        }
        let own = self.part_at(addr)?;
        let main = self.owner_of_cold(&own).unwrap_or(own);
        Some((main.start, self.parts_from(main), false))
    }

    /// The symbols can cost a search for the debug file, which `.eh_frame` nearly always spares.
    pub fn part_at(&self, addr: LinkAddr) -> Option<Range<LinkAddr>> {
        let by_symbol = || {
            self.function_symbol_at(addr)
                .map(|symbol| symbol.addr..LinkAddr(symbol.addr.0.saturating_add(symbol.size)))
        };
        self.text_at(addr)?;
        self.symbols_are_read()
            .then(by_symbol)
            .flatten()
            .or_else(|| self.unwind_range(addr))
            .or_else(by_symbol)
    }

    fn owner_of_cold(&self, part: &Range<LinkAddr>) -> Option<Range<LinkAddr>> {
        let cold = self
            .symbols_are_read()
            .then(|| self.aliases(part.start))?
            .iter()
            .find(|symbol| symbol.is_cold())?;
        let (name, _) = cold.name.rsplit_once(".cold")?;
        let namesakes = self
            .raw_symbols()
            .iter()
            .filter(|symbol| symbol.name == name);
        namesakes
            .filter_map(|symbol| self.part_at(symbol.addr))
            .find(|main| self.parts_from(main.clone()).contains(part))
    }

    /// `main`, and the cold parts that it jumps to. Those are known by their symbols, or by starting with a frame.
    pub fn parts_from(&self, main: Range<LinkAddr>) -> Vec<Range<LinkAddr>> {
        let mut parts = vec![main.clone()];
        for instruction in sweep(self, &main) {
            if let Effect::Jump(target) | Effect::Branch(target) = instruction.effect
                && !parts.iter().any(|part| part.contains(&target))
                && let Some(part) = self.part_at(target).filter(|part| self.is_cold(part))
                && parts
                    .iter()
                    .all(|known| known.end <= part.start || part.end <= known.start)
            {
                parts.push(part);
            }
        }
        parts.sort_by_key(|part| part.start);
        parts
    }

    fn is_cold(&self, part: &Range<LinkAddr>) -> bool {
        match self.symbols_are_read().then(|| self.aliases(part.start)) {
            Some(names @ [_, ..]) => names.iter().any(|symbol| symbol.is_cold()),
            _ => !self.is_in_plt(part.start) && self.has_frame_at(part.start),
        }
    }
}

impl Flows {
    fn new(graph: &Graph, entry: LinkAddr) -> Flows {
        Flows {
            instructions: graph
                .instructions
                .iter()
                .map(|instruction| instruction.addr)
                .zip(graph.positions())
                .collect(),
            entry: graph
                .index_of(entry)
                .filter(|&index| graph.jumps_to(index).next().is_none())
                .map(|_| entry),
        }
    }

    fn at(&self, addr: LinkAddr) -> Option<Flow> {
        let own = &self.instructions[self
            .instructions
            .binary_search_by_key(&addr, |&(addr, _)| addr)
            .ok()?];
        let outwards = std::iter::successors(Some(own), |(_, position)| {
            self.instructions.get(position.within? as usize)
        });
        let mut loops: Vec<LinkAddr> = outwards
            .filter(|(_, position)| position.is_head)
            .map(|&(head, _)| head)
            .collect();
        loops.reverse();
        loops.truncate(MAX_LOOP_DEPTH);
        Some(Flow {
            entry: self.entry == Some(addr),
            order: own.1.order,
            loops,
        })
    }
}

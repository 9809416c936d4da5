//! The stubs through which a module calls functions of other modules.
//!
//! Linkers lay stubs out in many ways, but each jumps through a slot that a relocation names. So a stub is known by that
//! jump, and starts at the stub-sized boundary before it.

use crate::arch::{Effect, Instruction, sweep, transfers_through_slots};
use crate::base::LinkAddr;
use crate::dwarf::read::naming;
use crate::dwarf::{Function, Guard, Module, Place, PlaceKind};
use crate::matcher::Glob;
use object::read::elf::{Rela, SectionHeader};
use object::{LittleEndian as LE, Object, ObjectSection, SymbolIndex};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

const SECTIONS: [&str; 3] = [".plt", ".plt.sec", ".plt.got"];

/// The size of the short stubs; the others are twice as long.
const SHORT_STUB: u64 = 8;

#[derive(Default)]
pub struct Cache(OnceLock<Vec<Stub>>);

pub struct Stub {
    pub code: Range<LinkAddr>,
    pub symbol: &'static str,
}

impl Module {
    pub fn plt_calls(&self, name: &Glob) -> Vec<Place> {
        self.named_stubs(name)
            .map(|stub| Place::bare(stub.entry, PlaceKind::Call, Some(stub)))
            .collect()
    }

    /// The instruction after each call of a stub. A function that ends by jumping to one has the return at that jump.
    pub fn plt_returns(&self, name: &Glob) -> Vec<Place> {
        let stubs: FxHashMap<LinkAddr, Arc<Function>> = self
            .named_stubs(name)
            .map(|stub| (stub.entry, stub))
            .collect();
        let place = |(transfer, stub): (Instruction, LinkAddr)| {
            let function = Some(stubs[&stub].clone());
            if matches!(transfer.effect, Effect::Jump(_)) {
                return Some(Place::bare(
                    transfer.addr,
                    PlaceKind::Return { tail_call: true },
                    function,
                ));
            }
            let guard = self.only_after(transfer)?;
            Some(Place {
                guard,
                ..Place::bare(
                    transfer.end(),
                    PlaceKind::Return { tail_call: false },
                    function,
                )
            })
        };
        self.transfers_to(|target| stubs.contains_key(&target))
            .into_iter()
            .filter_map(place)
            .collect()
    }

    /// The guard, if it needs one, of a place that is to fire only as `call` returns. `None` if that ends its function.
    fn only_after(&self, call: Instruction) -> Option<Option<Arc<Guard>>> {
        let body = self.body_at(call.addr)?;
        let graph = self.graph(&body.ranges, body.entry);
        let jumps = graph.jumps_to(graph.index_of(call.end())?);
        let quiet_after: Vec<LinkAddr> =
            jumps.map(|index| graph.instructions[index].addr).collect();
        Some((!quiet_after.is_empty()).then(|| {
            Arc::new(Guard {
                quiet_after,
                fires_after: vec![call.addr],
            })
        }))
    }

    /// Every direct call and jump in the module to a wanted target, with that target.
    pub fn transfers_to(
        &self,
        is_wanted: impl Fn(LinkAddr) -> bool,
    ) -> Vec<(Instruction, LinkAddr)> {
        let mut found = Vec::new();
        for text in self
            .text()
            .iter()
            .filter(|text| !self.is_in_plt(text.start))
        {
            let mut addr = text.start;
            // Padding can throw a sweep off its step, so each function is decoded from its own start.
            while addr < text.end {
                let Some(part) = self.part_at(addr) else {
                    addr.0 += 1;
                    continue;
                };
                found.extend(
                    sweep(self, &part)
                        .filter(|instruction| instruction.addr >= addr)
                        .filter_map(|instruction| match instruction.effect {
                            Effect::Call(Some(target)) | Effect::Jump(target)
                                if is_wanted(target) =>
                            {
                                Some((instruction, target))
                            }
                            _ => None,
                        }),
                );
                addr = part.end.max(LinkAddr(addr.0 + 1));
            }
        }
        found
    }

    pub fn is_stub(&self, addr: LinkAddr) -> bool {
        self.stub_at(addr)
            .is_some_and(|stub| stub.code.start == addr)
    }

    pub fn stub_at(&self, addr: LinkAddr) -> Option<&Stub> {
        let stubs = self.is_in_plt(addr).then(|| self.stubs())?;
        stubs
            .get(stubs.partition_point(|stub| stub.code.end <= addr))
            .filter(|stub| stub.code.contains(&addr))
    }

    pub fn is_in_plt(&self, addr: LinkAddr) -> bool {
        self.plt_sections().any(|(code, _)| code.contains(&addr))
    }

    fn named_stubs(&self, name: &Glob) -> impl Iterator<Item = Arc<Function>> {
        let named = self
            .stubs()
            .iter()
            .filter(|stub| naming::symbol_matches(stub.symbol, name));
        named.map(|stub| Function::named(naming::demangle(stub.symbol), stub.code.start))
    }

    /// In rising order.
    pub fn stubs(&self) -> &[Stub] {
        self.stubs.0.get_or_init(|| {
            let slots = self.named_slots();
            let mut stubs = Vec::new();
            for (code, size) in self.plt_sections() {
                stubs.extend(transfers_through_slots(self, &code).into_iter().filter_map(
                    |(jump, slot)| {
                        let start = jump.0 - (jump.0 - code.start.0) % size;
                        Some(Stub {
                            code: LinkAddr(start)..LinkAddr(start + size),
                            symbol: slots.get(&slot)?,
                        })
                    },
                ));
            }
            stubs.sort_by_key(|stub| stub.code.start);
            stubs
        })
    }

    /// Each with the size of its stubs. Only bfd's `.plt.got` has short ones, and it says so.
    fn plt_sections(&self) -> impl Iterator<Item = (Range<LinkAddr>, u64)> {
        SECTIONS
            .iter()
            .filter_map(|name| self.elf().section_by_name(name))
            .filter_map(|section| {
                let size = if section.elf_section_header().sh_entsize(LE) == SHORT_STUB {
                    SHORT_STUB
                } else {
                    2 * SHORT_STUB
                };
                Some((self.text_at(LinkAddr(section.address()))?.clone(), size))
            })
    }

    fn named_slots(&self) -> FxHashMap<LinkAddr, &'static str> {
        let symbols = self.elf().elf_dynamic_symbol_table();
        let tables = self
            .elf()
            .elf_section_table()
            .iter()
            .filter_map(|section| section.rela(LE, self.elf.data()).ok()?);
        let relocations = tables
            .filter(|(_, link)| *link == symbols.section())
            .flat_map(|(relocations, _)| relocations);
        let named = relocations.filter_map(|relocation| {
            let symbol = symbols
                .symbol(SymbolIndex(
                    Some(relocation.r_sym(LE, false)).filter(|&index| index != 0)? as usize,
                ))
                .ok()?;
            Some((
                LinkAddr(relocation.r_offset(LE)),
                str::from_utf8(symbols.symbol_name(LE, symbol).ok()?).ok()?,
            ))
        });
        named.collect()
    }
}

//! A module's DWARF: its sections, and for each compilation unit the functions and rows, read on first use.

use super::lines::LineTable;
use super::routine::{Routine, Routines};
use super::unit::{Links, Reader, Store, Unit, reader};
use crate::base::LinkAddr;
use crate::dwarf::elf::file::Elf;
use crate::dwarf::find::split::Splits;
use crate::dwarf::{Error, Module, parallel};
use gimli::SectionId;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

/// The likeliest to be large come first, so that they are unpacked side by side. Macros and name indexes are not read.
const SECTIONS: [SectionId; 13] = [
    SectionId::DebugInfo,
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugLineStr,
    SectionId::DebugStrOffsets,
    SectionId::DebugTypes,
    SectionId::DebugLine,
    SectionId::DebugLoc,
    SectionId::DebugLocLists,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
];

/// Threads pay for themselves from about this much DWARF.
const LARGE: u64 = 100 << 10;

pub struct DebugInfo {
    pub store: &'static Store,
    pub splits: Splits,
    /// One for each of the store's units.
    units: Vec<UnitCache>,
    by_address: OnceLock<Vec<(Range<LinkAddr>, usize)>>,
    pub frames: OnceLock<Option<Mutex<addr2line::Context<Reader>>>>,
    is_large: bool,
}

#[derive(Default)]
struct UnitCache {
    entries: OnceLock<&'static Unit>,
    routines: OnceLock<Routines>,
    lines: OnceLock<LineTable>,
}

/// A unit that can have code.
#[derive(Clone, Copy)]
pub struct CodeUnit<'m> {
    pub module: &'m Module,
    /// In the module's own debug file; the skeleton, if the unit is split.
    pub unit: &'static Unit,
    debug: &'m DebugInfo,
    cache: &'m UnitCache,
}

/// `name` gives a section's name in this kind of file.
pub fn read_sections(
    elf: &Elf,
    name: fn(SectionId) -> Option<&'static str>,
) -> Result<gimli::Dwarf<Reader>, Error> {
    let is_large = name(SectionId::DebugInfo).is_some_and(|name| elf.stored_size(name) > LARGE);
    let read = |&id: &SectionId| name(id).map_or(Ok(&[][..]), |name| elf.section(name));
    let sections = parallel::map(&SECTIONS, if is_large { 0 } else { usize::MAX }, read);
    gimli::Dwarf::load(|id| {
        SECTIONS
            .iter()
            .position(|&known| known == id)
            .map_or(Ok(&[][..]), |at| sections[at].clone())
            .map(reader)
    })
}

impl DebugInfo {
    pub fn load(module: &Module) -> Result<DebugInfo, Error> {
        let elf = module.debug_elf().map_err(Error::clone)?;
        let read = |elf: &Elf| read_sections(elf, |id| Some(id.name()));
        let mut dwarf = read(elf)?;
        let mut links = Links::default();
        if let Some(alternate) = module.find_alternate(elf)? {
            let shared = Arc::new(read(&alternate)?);
            dwarf.sup = Some(shared.clone());
            links.alternate = Some(Store::new(shared, Links::default()));
        }
        let store = Store::new(Arc::new(dwarf), links);
        match store.cut_short {
            Some(error) if store.len() == 0 => {
                return Err(Error::Damaged {
                    path: elf.path.clone(),
                    reason: format!(".debug_info: {error}"),
                });
            }
            Some(error) => module.warn(format_args!(
                "cannot read the debug info past unit {}: {error}",
                store.len()
            )),
            None => {}
        }
        Ok(DebugInfo {
            store,
            splits: Splits::default(),
            units: (0..store.len()).map(|_| UnitCache::default()).collect(),
            by_address: OnceLock::new(),
            frames: OnceLock::new(),
            is_large: elf.stored_size(".debug_info") + elf.stored_size(".debug_line") > LARGE,
        })
    }

    /// Maps in order, and in parallel if the module is large.
    pub fn spread<T: Sync, U: Send>(&self, items: &[T], work: impl Fn(&T) -> U + Sync) -> Vec<U> {
        parallel::map(items, if self.is_large { 2 } else { usize::MAX }, work)
    }

    /// What `work` makes of each unit that can have code.
    pub fn map_units<'m, U: Send>(
        &'m self,
        module: &'m Module,
        work: impl Fn(CodeUnit<'m>) -> U + Sync,
    ) -> Vec<U> {
        let indexes: Vec<usize> = (0..self.store.len()).collect();
        self.spread(&indexes, |&index| self.code_unit(module, index).map(&work))
            .into_iter()
            .flatten()
            .collect()
    }

    pub fn all_units(&self, module: &Module) -> Vec<&'static Unit> {
        let splits = self.map_units(module, |code| {
            Some(code.entries().store).filter(|store| store.links.skeleton.is_some())
        });
        let stores = [Some(self.store), self.store.links.alternate]
            .into_iter()
            .chain(splits)
            .flatten();
        stores.flat_map(Store::units).collect()
    }

    /// The function around an address. Only its own unit's entries are read.
    pub fn routine_at<'m>(
        &'m self,
        module: &'m Module,
        addr: LinkAddr,
    ) -> Option<(CodeUnit<'m>, &'m Routine)> {
        let spans = self.by_address.get_or_init(|| self.spans(module));
        let before = &spans[..spans.partition_point(|(range, _)| range.start <= addr)];
        // Linkers point the units that lost a shared template at the copy that won, so ranges can repeat.
        let first = before.partition_point(|(range, _)| range.end <= addr);
        let mut units = before[first..]
            .iter()
            .filter_map(|&(_, index)| self.code_unit(module, index));
        units.find_map(|code| Some((code, code.routines().at(addr)?)))
    }

    /// Sorted by start, with each end raised to the greatest so far, so that both can be searched.
    fn spans(&self, module: &Module) -> Vec<(Range<LinkAddr>, usize)> {
        let units =
            (0..self.store.len()).filter_map(|index| Some((self.code_unit(module, index)?, index)));
        let mut spans: Vec<_> = units
            .flat_map(|(code, index)| code.ranges().into_iter().map(move |range| (range, index)))
            .collect();
        spans.sort_by_key(|(range, _)| range.start);
        let mut furthest = LinkAddr(0);
        for (range, _) in &mut spans {
            furthest = furthest.max(range.end);
            range.end = furthest;
        }
        spans
    }

    fn code_unit<'m>(&'m self, module: &'m Module, index: usize) -> Option<CodeUnit<'m>> {
        let warn = |error: &gimli::Error| {
            module.warn(format_args!(
                "cannot read unit {index} of the debug info: {error}"
            ))
        };
        let unit = self.store.unit(index).inspect_err(warn).ok()?;
        let root = unit.root();
        let has_code = root
            .attr(gimli::DW_AT_low_pc)
            .or(root.attr(gimli::DW_AT_ranges))
            .is_some();
        has_code.then_some(CodeUnit {
            module,
            unit,
            debug: self,
            cache: &self.units[index],
        })
    }
}

impl<'m> CodeUnit<'m> {
    /// The unit that has the entries: the split one, if there is one and it can be found.
    pub fn entries(self) -> &'static Unit {
        self.cache.entries.get_or_init(|| {
            self.debug
                .splits
                .find(self.module, self.unit)
                .unwrap_or(self.unit)
        })
    }

    pub fn routines(self) -> &'m Routines {
        self.cache.routines.get_or_init(|| Routines::read(self))
    }

    pub fn lines(self) -> &'m LineTable {
        self.cache
            .lines
            .get_or_init(|| LineTable::read(self.module, self.unit))
    }

    pub fn ranges(self) -> Vec<Range<LinkAddr>> {
        self.module.code_ranges(self.unit.root())
    }
}

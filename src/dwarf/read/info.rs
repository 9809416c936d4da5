//! A module's DWARF, with the functions and rows of each compilation unit, read on first use.

use super::inline_chain::{InlineChains, SourceFrame};
use super::lines::{LineTable, SequenceIndex};
use super::routine::{Routine, Routines};
use super::sections::{BYTES_WORTH_THREADS, LoadedDwarf, read_sections};
use super::split::SplitUnits;
use super::stored::ModuleCache;
use super::unit::{DwarfFile, ExternalLinks, Unit};
use crate::base::{LinkAddr, parallel};
use crate::dwarf::cache::{decoded, release_pages};
use crate::dwarf::elf::binary::ElfBinary;
use crate::dwarf::elf::copy::address_space;
use crate::dwarf::error::Error;
use crate::dwarf::find::debug_files::find_alternate;
use crate::dwarf::find::locator::Locator;
use crate::dwarf::find::source_file::SourceFile;
use gimli::Section;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

/// The memory that the indexes of all units take, for each byte of `.debug_info` and `.debug_line`.
/// Finding one function in Debian's libpython3.11d needs under 2; a row takes more than an entry.
const INDEX_BYTES_PER_BYTE: usize = 3;

/// The debug info of a module, which is found and read when it is first asked for.
pub struct LazyDebugInfo {
    binary: Arc<ElfBinary>,
    locator: Arc<Locator>,
    loaded: OnceLock<Result<DebugInfo, Error>>,
}

impl LazyDebugInfo {
    pub fn new(binary: Arc<ElfBinary>, locator: Arc<Locator>) -> LazyDebugInfo {
        LazyDebugInfo {
            binary,
            locator,
            loaded: OnceLock::new(),
        }
    }

    pub fn get(&self) -> Result<&DebugInfo, &Error> {
        let load = || {
            DebugInfo::load(self.binary.clone(), self.locator.clone()).inspect_err(|_| {
                tracing::debug!(module = ?self.binary.path(), "no debug info can be read");
            })
        };
        self.loaded.get_or_init(load).as_ref()
    }

    /// For callers that would rather do without it than search for it.
    pub fn if_read(&self) -> Option<&DebugInfo> {
        self.loaded.get()?.as_ref().ok()
    }
}

pub struct DebugInfo {
    binary: Arc<ElfBinary>,
    locator: Arc<Locator>,
    main: &'static DwarfFile,
    splits: SplitUnits,
    /// `None` if the module is too small for the cache, or one of its files has only just changed.
    cache: Option<ModuleCache>,
    /// The encoded `SequenceIndex` of each unit, if the cache has those.
    stored_sequences: Vec<&'static [u8]>,
    /// One for each unit of the main file.
    indexes: Vec<UnitIndexes>,
    directory: OnceLock<UnitDirectory>,
    by_file: OnceLock<Vec<FileUsers>>,
    inline_chains: InlineChains,
    is_worth_threads: bool,
}

#[derive(Default)]
struct UnitIndexes {
    entries: OnceLock<&'static Unit>,
    routines: OnceLock<Routines>,
    lines: OnceLock<LineTable>,
}

/// What spares parsing all units to find one.
#[derive(Serialize, Deserialize)]
struct UnitDirectory {
    spans: Vec<UnitSpan>,
    is_split: bool,
}

/// A source file, and the positions of the units that name it.
#[derive(Serialize, Deserialize)]
struct FileUsers {
    file: SourceFile,
    units: Vec<usize>,
}

/// One range of a unit's code. Spans are sorted by their starts.
#[derive(Serialize, Deserialize)]
struct UnitSpan {
    start: LinkAddr,
    /// The greatest end of this span and of those before it, so that ends can be searched too.
    furthest_end: LinkAddr,
    unit: usize,
}

/// A unit that can have code.
#[derive(Clone, Copy)]
pub struct CodeUnit<'m> {
    /// In the module's own debug file; the skeleton, if the unit is split.
    pub unit: &'static Unit,
    debug: &'m DebugInfo,
    indexes: &'m UnitIndexes,
}

impl DebugInfo {
    fn load(binary: Arc<ElfBinary>, locator: Arc<Locator>) -> Result<DebugInfo, Error> {
        let elf = binary.dwarf_file().map_err(Error::clone)?;
        let LoadedDwarf { mut dwarf, stamp } = read_sections(&locator, elf)?;
        let mut stamps = vec![stamp];
        let mut links = ExternalLinks::default();
        if let Some(alternate) = find_alternate(&locator, binary.path(), elf)? {
            let shared = Arc::new(read_sections(&locator, &alternate)?.dwarf);
            stamps.push(alternate.copy().stamp());
            dwarf.sup = Some(shared.clone());
            links.alternate = Some(DwarfFile::new(shared, ExternalLinks::default()));
        }
        let indexed = dwarf.debug_info.reader().len() + dwarf.debug_line.reader().len();
        require_memory(&binary, indexed.saturating_mul(INDEX_BYTES_PER_BYTE))?;
        let main = DwarfFile::new(Arc::new(dwarf), links);
        let units = main.unit_count();
        if let Some(error) = main.cut_short {
            if units == 0 {
                return Err(Error::damaged(
                    elf.path(),
                    format_args!(".debug_info: {error}"),
                ));
            }
            binary.warnings().add(format_args!(
                "cannot read the debug info past unit {units}: {error}"
            ));
        }
        tracing::debug!(module = ?binary.path(), from = ?elf.path(), units, "read debug info");
        let stored = elf
            .stored_size(".debug_info")
            .saturating_add(elf.stored_size(".debug_line"));
        if stamp.is_some() && !std::ptr::eq(elf, binary.elf()) {
            stamps.push(binary.elf().copy().stamp());
        }
        let cache = Option::from_iter(stamps).map(|stamps| ModuleCache {
            binary: binary.clone(),
            locator: locator.clone(),
            stamps,
        });
        let mut stored_sequences = None;
        if let Some(cache) = &cache {
            cache.provide_entry_indexes("entries", main);
            if let Some(alternate) = links.alternate {
                cache.provide_entry_indexes("shared-entries", alternate);
            }
            stored_sequences = cache.sequence_indexes(main);
        }
        Ok(DebugInfo {
            cache,
            stored_sequences: stored_sequences.unwrap_or_default(),
            binary,
            locator,
            main,
            splits: SplitUnits::default(),
            indexes: (0..units).map(|_| UnitIndexes::default()).collect(),
            directory: OnceLock::new(),
            by_file: OnceLock::new(),
            inline_chains: InlineChains::default(),
            is_worth_threads: stored > BYTES_WORTH_THREADS,
        })
    }

    /// Applies `work` to each item, in parallel if the module is large. The results keep the order.
    pub fn spread<T: Sync, U: Send>(&self, items: &[T], work: impl Fn(&T) -> U + Sync) -> Vec<U> {
        let worth = if self.is_worth_threads { 2 } else { usize::MAX };
        parallel::map(items, worth, |item| {
            release_pages();
            work(item)
        })
    }

    /// What `compute` gives, or gave in an earlier run. It may depend only on the module and its
    /// debug info, and is only kept if `may_keep` holds afterwards.
    pub fn cached<T: Serialize + DeserializeOwned>(
        &self,
        kind: &str,
        compute: impl Fn() -> T,
        may_keep: impl FnOnce(&T) -> bool,
    ) -> T {
        match &self.cache {
            Some(cache) => cache.value(kind, compute, may_keep),
            None => compute(),
        }
    }

    /// Whether some of the entries are in files of their own, of which the cache knows nothing.
    pub fn is_split(&self) -> bool {
        self.directory().is_split
    }

    /// The positions of the units with code whose file tables have a wanted file, in rising order.
    pub fn units_with_file(&self, is_wanted: impl Fn(&SourceFile) -> bool) -> Vec<usize> {
        let read = || self.cached("files", || self.read_file_users(), |_| true);
        let mut positions = Vec::new();
        for users in self.by_file.get_or_init(read) {
            if is_wanted(&users.file) {
                positions.extend(&users.units);
            }
        }
        positions.sort_unstable();
        positions.dedup();
        positions
    }

    fn read_file_users(&self) -> Vec<FileUsers> {
        let mut by_path = FxHashMap::default();
        let read = |code: CodeUnit| (code.unit.position, Vec::from_iter(code.unit.files()));
        for (position, files) in self.map_units(read) {
            for file in files {
                let users = by_path
                    .entry((file.key, &file.path))
                    .or_insert_with(|| FileUsers {
                        file: SourceFile::clone(file),
                        units: Vec::new(),
                    });
                users.units.push(position);
            }
        }
        by_path.into_values().collect()
    }

    /// What `work` makes of each unit that can have code.
    pub fn map_units<'m, U: Send>(&'m self, work: impl Fn(CodeUnit<'m>) -> U + Sync) -> Vec<U> {
        self.map_units_at(&Vec::from_iter(0..self.main.unit_count()), work)
    }

    /// The same for the units at some positions.
    pub fn map_units_at<'m, U: Send>(
        &'m self,
        positions: &[usize],
        work: impl Fn(CodeUnit<'m>) -> U + Sync,
    ) -> Vec<U> {
        let results = self.spread(positions, |&index| self.code_unit(index).map(&work));
        results.into_iter().flatten().collect()
    }

    /// The module's own file, dwz's alternate file, and the split ones.
    pub fn all_files(&self) -> Vec<&'static DwarfFile> {
        let mut files = vec![self.main];
        files.extend(self.main.links.alternate);
        if self.is_split() {
            files.extend(self.map_units(CodeUnit::split_file).into_iter().flatten());
        }
        files
    }

    /// Each source file that a unit names, once for each such unit.
    pub fn source_files(&self) -> impl Iterator<Item = &'static Arc<SourceFile>> + use<> {
        self.main.units().flat_map(Unit::files)
    }

    /// The function around an address. Only its own unit's entries are read.
    pub fn routine_at(&self, addr: LinkAddr) -> Option<(CodeUnit<'_>, &Routine)> {
        let spans = &self.directory().spans;
        let before = &spans[..spans.partition_point(|span| span.start <= addr)];
        // Linkers point the units that lost a shared template at the copy that won, so several
        // units can claim one address.
        let first = before.partition_point(|span| span.furthest_end <= addr);
        for span in &before[first..] {
            if let Some(code) = self.code_unit(span.unit)
                && let Some(routine) = code.routines().at(addr)
            {
                return Some((code, routine));
            }
        }
        None
    }

    /// The functions at an address, innermost first: those inlined there, and last the real one.
    pub fn inline_chain(&self, addr: LinkAddr) -> Vec<SourceFrame> {
        match self.routine_at(addr) {
            Some((code, _)) => self.inline_chains.at(addr, self.main, code.split_file()),
            None => Vec::new(),
        }
    }

    /// Makes `routine_at` ready for several threads. The warnings that they give meanwhile would
    /// otherwise be cached as its own.
    pub fn prepare_lookups(&self) {
        self.directory();
    }

    fn directory(&self) -> &UnitDirectory {
        let read = || UnitDirectory {
            spans: self.read_spans(),
            is_split: self.main.units().any(|unit| unit.raw.dwo_id.is_some()),
        };
        self.directory
            .get_or_init(|| self.cached("units", read, |_| true))
    }

    fn read_spans(&self) -> Vec<UnitSpan> {
        let mut spans = Vec::new();
        for unit in 0..self.main.unit_count() {
            for range in self
                .code_unit(unit)
                .map(CodeUnit::ranges)
                .unwrap_or_default()
            {
                spans.push(UnitSpan {
                    start: range.start,
                    furthest_end: range.end,
                    unit,
                });
            }
        }
        spans.sort_by_key(|span| span.start);
        let mut furthest = LinkAddr(0);
        for span in &mut spans {
            furthest = furthest.max(span.furthest_end);
            span.furthest_end = furthest;
        }
        spans
    }

    /// `None` if there is no such unit, or it cannot be read or has no code.
    pub fn code_unit(&self, index: usize) -> Option<CodeUnit<'_>> {
        let indexes = self.indexes.get(index)?;
        let unit = match self.main.unit(index) {
            Ok(unit) => unit,
            Err(error) => {
                let warnings = self.binary.warnings();
                warnings.add(format_args!(
                    "cannot read unit {index} of the debug info: {error}"
                ));
                return None;
            }
        };
        let root = unit.root();
        if root.attr(gimli::DW_AT_low_pc).is_none() && root.attr(gimli::DW_AT_ranges).is_none() {
            return None;
        }
        Some(CodeUnit {
            unit,
            debug: self,
            indexes,
        })
    }
}

/// Refuses work that is estimated to need more memory than can be had. It consists of a great many
/// small allocations, and the failure of any of those would end the tracer.
pub fn require_memory(binary: &ElfBinary, bytes: usize) -> Result<(), Error> {
    match address_space(bytes) {
        Ok(_) => Ok(()),
        Err(_) => Err(Error::OutOfMemory {
            path: binary.path().into(),
        }),
    }
}

impl<'m> CodeUnit<'m> {
    /// The unit that has the entries: the split one, if there is one and it can be found.
    fn entries(self) -> &'static Unit {
        let debug = self.debug;
        debug.indexes[self.unit.position].entries.get_or_init(|| {
            debug
                .splits
                .find(&debug.binary, &debug.locator, self.unit)
                .unwrap_or(self.unit)
        })
    }

    /// The split object that has the entries, if one does.
    fn split_file(self) -> Option<&'static DwarfFile> {
        Some(self.entries().dwarf_file).filter(|file| file.links.skeleton.is_some())
    }

    pub fn routines(self) -> &'m Routines {
        let read = || Routines::read(&self.debug.binary, self.entries(), &self.ranges());
        self.indexes.routines.get_or_init(read)
    }

    pub fn lines(self) -> &'m LineTable {
        self.indexes.lines.get_or_init(|| {
            let binary = &self.debug.binary;
            let stored = self.debug.stored_sequences.get(self.unit.position).copied();
            let read = || SequenceIndex::read(binary.layout(), self.unit);
            let index = stored.and_then(decoded).unwrap_or_else(read);
            LineTable::new(binary.clone(), self.unit, index)
        })
    }

    /// Does some work on the unit, and then frees the functions and rows that it has read. For all
    /// units of a large program together, those would take gigabytes.
    pub fn without_keeping<T>(self, work: impl FnOnce(CodeUnit) -> T) -> T {
        let indexes = &UnitIndexes::default();
        work(CodeUnit { indexes, ..self })
    }

    fn ranges(self) -> Vec<Range<LinkAddr>> {
        self.unit.root().live_ranges(self.debug.binary.layout())
    }
}

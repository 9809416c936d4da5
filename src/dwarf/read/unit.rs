//! The units of one file of DWARF, each parsed when it is first needed.
//!
//! A module's debug info can span many files: its own or its debug file, the alternate file that
//! dwz shares between programs, and the split objects of `-gsplit-dwarf`. Each is one `DwarfFile`.
//! References between them are resolved here and in `Die`, so nothing else needs to know which file
//! an entry came from.
//!
//! A `DwarfFile` lives until the process ends, as the loader's cache does. That makes a `Die` a
//! plain pair of words that can be copied, hashed and shared between threads, and keeps reference
//! counts out of the readers.

use crate::dwarf::elf::file::Reader;
use crate::dwarf::find::source_file::SourceFile;
use gimli::{AttributeValue, DebugInfoOffset, DebugTypeSignature, DwLang, UnitOffset, UnitType};
use rustc_hash::FxHashMap;
use std::sync::{Arc, Mutex, OnceLock};

/// A `.dwp` file.
pub type Package = gimli::DwarfPackage<Reader>;

/// What a file refers to outside its own sections.
#[derive(Clone, Copy, Default)]
pub struct ExternalLinks {
    pub alternate: Option<&'static DwarfFile>,
    /// For a split object: the unit in the main file that has its addresses and its line table.
    pub skeleton: Option<&'static Unit>,
    /// For a part of a `.dwp` file: where its type units are.
    pub package: Option<&'static Package>,
}

pub struct DwarfFile {
    pub dwarf: Arc<gimli::Dwarf<Reader>>,
    pub links: ExternalLinks,
    /// Why the list of units ends before its section does.
    pub cut_short: Option<gimli::Error>,
    /// The units of `.debug_info` in rising order, and then those of `.debug_types`.
    units: Vec<LazyUnit>,
    /// How many of the units are in `.debug_info`.
    in_debug_info: usize,
    /// For each type unit, its index and the offset of the type in it.
    signatures: FxHashMap<DebugTypeSignature, (usize, UnitOffset)>,
    /// The type units that have been taken from packages, for all of this file's split units.
    packaged_types: Mutex<FxHashMap<DebugTypeSignature, &'static DwarfFile>>,
}

struct LazyUnit {
    header: gimli::UnitHeader<Reader>,
    unit: OnceLock<gimli::Result<Box<Unit>>>,
}

impl DwarfFile {
    /// Reads only the headers of the units.
    pub fn new(dwarf: Arc<gimli::Dwarf<Reader>>, links: ExternalLinks) -> &'static DwarfFile {
        let mut units = Vec::new();
        let info_error = add_units(&mut units, dwarf.units()).err();
        let in_debug_info = units.len();
        let types_error = add_units(&mut units, dwarf.type_units()).err();
        let mut signatures = FxHashMap::default();
        for (index, unit) in units.iter().enumerate() {
            if let UnitType::Type {
                type_signature,
                type_offset,
            }
            | UnitType::SplitType {
                type_signature,
                type_offset,
            } = unit.header.type_()
            {
                signatures.insert(type_signature, (index, type_offset));
            }
        }
        Box::leak(Box::new(DwarfFile {
            dwarf,
            links,
            cut_short: types_error.or(info_error),
            units,
            in_debug_info,
            signatures,
            packaged_types: Mutex::default(),
        }))
    }

    pub fn unit_count(&self) -> usize {
        self.units.len()
    }

    pub fn unit(&'static self, index: usize) -> gimli::Result<&'static Unit> {
        let lazy = &self.units[index];
        let parsed = lazy
            .unit
            .get_or_init(|| Unit::parse(self, lazy.header).map(Box::new));
        parsed.as_deref().map_err(|error| *error)
    }

    /// The units that can be read.
    pub fn units(&'static self) -> impl Iterator<Item = &'static Unit> {
        (0..self.unit_count()).filter_map(|index| self.unit(index).ok())
    }

    /// The unit that holds an offset into `.debug_info`, and the offset within that unit.
    pub fn unit_at(&'static self, offset: DebugInfoOffset) -> Option<(&'static Unit, UnitOffset)> {
        let units = &self.units[..self.in_debug_info];
        let after = units.partition_point(|unit| unit.header.offset().0 <= offset.0);
        let unit = self.unit(after.checked_sub(1)?).ok()?;
        Some((unit, offset.to_unit_offset(&unit.raw.header)?))
    }

    /// The type unit with this signature, and the offset of its type.
    pub fn type_unit(
        &'static self,
        signature: DebugTypeSignature,
    ) -> Option<(&'static Unit, UnitOffset)> {
        let file = if self.signatures.contains_key(&signature) {
            self
        } else {
            self.packaged_type(signature)?
        };
        let &(index, offset) = file.signatures.get(&signature)?;
        Some((file.unit(index).ok()?, offset))
    }

    fn packaged_type(&self, signature: DebugTypeSignature) -> Option<&'static DwarfFile> {
        let package = self.links.package?;
        let main = self.links.skeleton?.dwarf_file;
        let mut known = main.packaged_types.lock().ok()?;
        if let Some(file) = known.get(&signature) {
            return Some(file);
        }
        let dwarf = package.find_tu(signature, &main.dwarf).ok()??;
        let file = DwarfFile::new(Arc::new(dwarf), self.links);
        known.insert(signature, file);
        Some(file)
    }
}

fn add_units(
    units: &mut Vec<LazyUnit>,
    headers: impl Iterator<Item = gimli::Result<gimli::UnitHeader<Reader>>>,
) -> gimli::Result<()> {
    for header in headers {
        units.push(LazyUnit {
            header: header?,
            unit: OnceLock::new(),
        });
    }
    Ok(())
}

/// A compilation, partial or type unit.
pub struct Unit {
    pub dwarf_file: &'static DwarfFile,
    pub raw: gimli::Unit<Reader>,
    language: Option<DwLang>,
    /// In rising order.
    parents: OnceLock<Vec<ParentEntry>>,
    /// The file table of its line program.
    files: OnceLock<Box<[LazySourceFile]>>,
}

type LazySourceFile = OnceLock<Option<Arc<SourceFile>>>;

/// An entry that has children, which lie between `start` and `end`.
struct ParentEntry {
    start: UnitOffset,
    end: UnitOffset,
    /// The index of its own parent.
    parent: Option<u32>,
}

impl Unit {
    fn parse(
        dwarf_file: &'static DwarfFile,
        header: gimli::UnitHeader<Reader>,
    ) -> gimli::Result<Unit> {
        let mut raw = dwarf_file.dwarf.unit(header)?;
        if let Some(skeleton) = dwarf_file.links.skeleton {
            raw.copy_relocated_attributes(&skeleton.raw);
        }
        let root = raw.entry(raw.header.root_offset())?;
        let language = match root.attr_value(gimli::DW_AT_language) {
            Some(AttributeValue::Language(language)) => Some(language),
            _ => None,
        };
        Ok(Unit {
            dwarf_file,
            raw,
            language,
            parents: OnceLock::new(),
            files: OnceLock::new(),
        })
    }

    /// For all that gimli reads through a unit: strings, addresses, range and location lists.
    pub fn gimli(&self) -> gimli::UnitRef<'_, Reader> {
        self.raw.unit_ref(&self.dwarf_file.dwarf)
    }

    /// `None` in most of dwz's partial units.
    pub fn language(&self) -> Option<DwLang> {
        self.language
    }

    /// The source file that `DW_AT_decl_file` or a line-table row means by `index`.
    pub fn file(&'static self, index: u64) -> Option<&'static Arc<SourceFile>> {
        let unit = self.with_line_program();
        let lazy = unit.file_table().get(index as usize)?;
        lazy.get_or_init(|| SourceFile::read(unit.gimli(), index).map(Arc::new))
            .as_ref()
    }

    /// Each source file that the unit names.
    pub fn files(&'static self) -> impl Iterator<Item = &'static Arc<SourceFile>> {
        let count = self.with_line_program().file_table().len();
        (0..count as u64).filter_map(|index| self.file(index))
    }

    fn with_line_program(&'static self) -> &'static Unit {
        self.dwarf_file.links.skeleton.unwrap_or(self)
    }

    fn file_table(&self) -> &[LazySourceFile] {
        self.files.get_or_init(|| {
            let Some(program) = &self.raw.line_program else {
                return Box::default();
            };
            // Before DWARF 5, files are counted from 1.
            (0..=program.header().file_names().len())
                .map(|_| OnceLock::new())
                .collect()
        })
    }

    /// The parent of the entry at an offset. The first call scans the whole unit.
    pub fn parent_of(&self, offset: UnitOffset) -> Option<UnitOffset> {
        let parents = self.parents.get_or_init(|| {
            let mut parents = Vec::new();
            // What was read before an error is still right.
            let _ = self.read_parents(&mut parents);
            parents
        });
        let before = &parents[..parents.partition_point(|parent| parent.start < offset)];
        let mut candidate = before.last()?;
        while candidate.end <= offset {
            candidate = &parents[candidate.parent? as usize];
        }
        Some(candidate.start)
    }

    fn read_parents(&self, parents: &mut Vec<ParentEntry>) -> gimli::Result<()> {
        let mut entries = self.raw.entries_raw(None)?;
        let mut open = None;
        while !entries.is_empty() {
            let start = entries.next_offset();
            if let Some(abbreviation) = entries.read_abbreviation()? {
                entries.skip_attributes(abbreviation.attributes())?;
                if abbreviation.has_children() {
                    parents.push(ParentEntry {
                        start,
                        end: UnitOffset(usize::MAX),
                        parent: open,
                    });
                    open = Some(parents.len() as u32 - 1);
                }
            } else if let Some(index) = open {
                parents[index as usize].end = start;
                open = parents[index as usize].parent;
            }
        }
        Ok(())
    }
}

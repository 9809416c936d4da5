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

use super::entry_index::EntryIndex;
use super::walk::{EntryShapes, EntryWalk};
use crate::dwarf::elf::file::Reader;
use crate::dwarf::find::source_file::SourceFile;
use gimli::{
    AttributeValue, DebugInfoOffset, DebugTypeSignature, DwLang, Section, UnitOffset, UnitType,
};
use rustc_hash::FxHashMap;
use std::borrow::Cow;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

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
    /// By the offset of a table of abbreviations, which units can share.
    shapes: Mutex<FxHashMap<(usize, gimli::Encoding), &'static EntryShapes>>,
    /// The encoded `EntryIndex` of each unit, if the cache has those.
    pub stored_indexes: OnceLock<Vec<&'static [u8]>>,
}

struct LazyUnit {
    header: gimli::UnitHeader<Reader>,
    unit: OnceLock<gimli::Result<Box<Unit>>>,
    index: OnceLock<EntryIndex<'static>>,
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
            shapes: Mutex::default(),
            stored_indexes: OnceLock::new(),
        }))
    }

    pub fn unit_count(&self) -> usize {
        self.units.len()
    }

    pub fn unit(&'static self, index: usize) -> gimli::Result<&'static Unit> {
        let lazy = &self.units[index];
        let parsed = lazy
            .unit
            .get_or_init(|| Unit::parse(self, index, lazy.header).map(Box::new));
        parsed.as_deref().map_err(|error| *error)
    }

    /// Where `scan` keeps the index of a unit.
    pub(super) fn index_cell(&self, position: usize) -> &OnceLock<EntryIndex<'static>> {
        &self.units[position].index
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
            index: OnceLock::new(),
        });
    }
    Ok(())
}

/// A compilation, partial or type unit.
pub struct Unit {
    pub dwarf_file: &'static DwarfFile,
    pub raw: gimli::Unit<Reader>,
    language: Option<DwLang>,
    /// Which of its file's units it is.
    pub position: usize,
    shapes: OnceLock<&'static EntryShapes>,
    /// The file table of its line program.
    files: OnceLock<Box<[LazySourceFile]>>,
}

type LazySourceFile = OnceLock<Option<Arc<SourceFile>>>;

impl Unit {
    fn parse(
        dwarf_file: &'static DwarfFile,
        position: usize,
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
            position,
            shapes: OnceLock::new(),
            files: OnceLock::new(),
        })
    }

    /// For all that gimli reads through a unit: strings, addresses, range and location lists.
    pub fn gimli(&self) -> gimli::UnitRef<'_, Reader> {
        self.raw.unit_ref(&self.dwarf_file.dwarf)
    }

    /// The text of an attribute that is a string.
    pub fn string(&self, value: AttributeValue<Reader>) -> Option<Cow<'static, str>> {
        let bytes = match value {
            // gimli looks for the end one byte at a time, and C++ names run to thousands.
            AttributeValue::DebugStrRef(offset) => {
                let all = self.dwarf_file.dwarf.debug_str.reader().slice();
                let rest = all.get(offset.0..)?;
                &rest[..memchr::memchr(0, rest)?]
            }
            _ => self.gimli().attr_string(value).ok()?.slice(),
        };
        // The strict check is several times faster.
        Some(str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed))
    }

    pub fn walk_from(&'static self, offset: UnitOffset) -> EntryWalk {
        let shapes = self.shapes.get_or_init(|| {
            let table = (self.raw.header.debug_abbrev_offset().0, self.raw.encoding());
            let mut known = self
                .dwarf_file
                .shapes
                .lock()
                .unwrap_or_else(PoisonError::into_inner);
            let make = || &*Box::leak(Box::new(EntryShapes::new(&self.raw)));
            *known.entry(table).or_insert_with(make)
        });
        EntryWalk::new(&self.raw, shapes, offset)
    }

    /// Has the processor fetch the text of an attribute, which will soon be read.
    #[inline]
    pub fn prefetch_string(&self, value: &AttributeValue<Reader>) {
        if let AttributeValue::DebugStrRef(offset) = value {
            let all = self.dwarf_file.dwarf.debug_str.reader().slice();
            std::hint::black_box(all.get(offset.0).copied());
        }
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
}

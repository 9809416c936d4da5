//! The units of one file of DWARF, each parsed when it is first needed.
//!
//! A module's debug info can span many files: its own or its debug file, the alternate file that dwz shares between
//! programs, and the split objects of `-gsplit-dwarf`. Each is one `Store`. References between them are resolved
//! here and in `Die`, so nothing else needs to know which file an entry came from.
//!
//! Stores live until the process ends, as the loader's cache does. That makes a `Die` a plain pair of words that can
//! be copied, hashed and shared between threads, and keeps reference counts out of the readers.

use super::die::Die;
use gimli::{AttributeValue, DebugInfoOffset, DebugTypeSignature, DwLang, UnitOffset, UnitType};
use rustc_hash::FxHashMap;
use std::sync::{Arc, Mutex, OnceLock};

pub type Reader = gimli::EndianSlice<'static, gimli::LittleEndian>;
pub type Package = gimli::DwarfPackage<Reader>;

pub fn reader(bytes: &'static [u8]) -> Reader {
    Reader::new(bytes, gimli::LittleEndian)
}

/// What a store refers to outside its own sections.
#[derive(Clone, Copy, Default)]
pub struct Links {
    pub alternate: Option<&'static Store>,
    /// For a split object: the unit in the main file that has its addresses and its line table.
    pub skeleton: Option<&'static Unit>,
    /// For a part of a `.dwp` file: where its type units are.
    pub package: Option<&'static Package>,
}

pub struct Store {
    pub dwarf: Arc<gimli::Dwarf<Reader>>,
    pub links: Links,
    /// The units of `.debug_info` in rising order, and then those of `.debug_types`.
    slots: Vec<Slot>,
    in_debug_info: usize,
    signatures: FxHashMap<DebugTypeSignature, (usize, UnitOffset)>,
    packaged_types: Mutex<FxHashMap<DebugTypeSignature, &'static Store>>,
    /// Why the list of units ends before its section does.
    pub cut_short: Option<gimli::Error>,
}

struct Slot {
    header: gimli::UnitHeader<Reader>,
    unit: OnceLock<gimli::Result<Box<Unit>>>,
}

impl Store {
    pub fn new(dwarf: Arc<gimli::Dwarf<Reader>>, links: Links) -> &'static Store {
        let mut cut_short = None;
        let mut slot = |header: gimli::Result<_>| match header {
            Ok(header) => Some(Slot {
                header,
                unit: OnceLock::new(),
            }),
            Err(error) => {
                cut_short = Some(error);
                None
            }
        };
        let mut slots: Vec<Slot> = dwarf.units().map_while(&mut slot).collect();
        let in_debug_info = slots.len();
        slots.extend(dwarf.type_units().map_while(&mut slot));
        let signatures =
            slots
                .iter()
                .enumerate()
                .filter_map(|(index, slot)| match slot.header.type_() {
                    UnitType::Type {
                        type_signature,
                        type_offset,
                    }
                    | UnitType::SplitType {
                        type_signature,
                        type_offset,
                    } => Some((type_signature, (index, type_offset))),
                    _ => None,
                });
        let signatures = signatures.collect();
        let packaged_types = Mutex::default();
        Box::leak(Box::new(Store {
            dwarf,
            links,
            slots,
            in_debug_info,
            signatures,
            packaged_types,
            cut_short,
        }))
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn unit(&'static self, index: usize) -> gimli::Result<&'static Unit> {
        let slot = &self.slots[index];
        slot.unit
            .get_or_init(|| Unit::parse(self, slot.header).map(Box::new))
            .as_deref()
            .map_err(|error| *error)
    }

    /// The units that can be read.
    pub fn units(&'static self) -> impl Iterator<Item = &'static Unit> {
        (0..self.len()).filter_map(|index| self.unit(index).ok())
    }

    pub fn index_of(&self, offset: DebugInfoOffset) -> Option<usize> {
        self.slots[..self.in_debug_info]
            .partition_point(|slot| slot.header.offset().0 <= offset.0)
            .checked_sub(1)
    }

    pub fn die_at(&'static self, offset: DebugInfoOffset) -> Option<Die> {
        let unit = self.unit(self.index_of(offset)?).ok()?;
        Some(unit.die(offset.to_unit_offset(&unit.raw.header)?))
    }

    pub fn type_with(&'static self, signature: DebugTypeSignature) -> Option<Die> {
        let store = if self.signatures.contains_key(&signature) {
            self
        } else {
            self.packaged_type(signature)?
        };
        let &(index, offset) = store.signatures.get(&signature)?;
        Some(store.unit(index).ok()?.die(offset))
    }

    fn packaged_type(&self, signature: DebugTypeSignature) -> Option<&'static Store> {
        let (package, main) = (self.links.package?, self.links.skeleton?.store);
        let mut known = main.packaged_types.lock().ok()?;
        if let Some(store) = known.get(&signature) {
            return Some(store);
        }
        let store = Store::new(
            Arc::new(package.find_tu(signature, &main.dwarf).ok()??),
            self.links,
        );
        known.insert(signature, store);
        Some(store)
    }
}

/// A compilation, partial or type unit.
pub struct Unit {
    pub store: &'static Store,
    pub raw: gimli::Unit<Reader>,
    language: Option<DwLang>,
    parents: OnceLock<Vec<Parent>>,
    pub files: crate::dwarf::find::source::Files,
}

/// An entry that has children.
struct Parent {
    start: UnitOffset,
    end: UnitOffset,
    parent: Option<u32>,
}

impl Unit {
    fn parse(store: &'static Store, header: gimli::UnitHeader<Reader>) -> gimli::Result<Unit> {
        let mut raw = store.dwarf.unit(header)?;
        if let Some(skeleton) = store.links.skeleton {
            raw.copy_relocated_attributes(&skeleton.raw);
        }
        let language = match raw
            .entry(raw.header.root_offset())?
            .attr_value(gimli::DW_AT_language)
        {
            Some(AttributeValue::Language(language)) => Some(language),
            _ => None,
        };
        Ok(Unit {
            store,
            raw,
            language,
            parents: OnceLock::new(),
            files: OnceLock::new(),
        })
    }

    /// For all that gimli reads through a unit: strings, addresses, range and location lists.
    pub fn gimli(&self) -> gimli::UnitRef<'_, Reader> {
        self.raw.unit_ref(&self.store.dwarf)
    }

    /// `None` in most of dwz's partial units.
    pub fn language(&self) -> Option<DwLang> {
        self.language
    }

    pub fn root(&'static self) -> Die {
        self.die(self.raw.header.root_offset())
    }

    pub fn die(&'static self, offset: UnitOffset) -> Die {
        Die { unit: self, offset }
    }

    /// The entry at an offset into the `.debug_info` that this unit is in.
    pub fn die_in_section(&self, offset: DebugInfoOffset) -> Option<Die> {
        self.store.die_at(offset)
    }

    pub fn parent_of(&self, offset: UnitOffset) -> Option<UnitOffset> {
        let parents = self.parents.get_or_init(|| {
            let mut parents = Vec::new();
            // What was read before an error is still right.
            let _ = self.read_parents(&mut parents);
            parents
        });
        let mut candidate = &parents[parents
            .partition_point(|parent| parent.start < offset)
            .checked_sub(1)?];
        while candidate.end <= offset {
            candidate = &parents[candidate.parent? as usize];
        }
        Some(candidate.start)
    }

    fn read_parents(&self, parents: &mut Vec<Parent>) -> gimli::Result<()> {
        let mut entries = self.raw.entries_raw(None)?;
        let mut open = None;
        while !entries.is_empty() {
            let start = entries.next_offset();
            if let Some(abbreviation) = entries.read_abbreviation()? {
                entries.skip_attributes(abbreviation.attributes())?;
                if abbreviation.has_children() {
                    parents.push(Parent {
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

//! Steps through the entries of a unit without reading their attributes.
//!
//! A large C++ program has tens of millions of entries, and indexing passes over each. gimli works
//! out the size of every attribute of every entry. Here that is done once for each abbreviation,
//! which is several times faster. Rare forms are left to gimli.

use crate::dwarf::elf::file::{Reader, reader};
use gimli::{Abbreviation, DwAt, DwForm, DwTag, Reader as _, UnitOffset};
use rustc_hash::FxHashMap;
use std::sync::Mutex;

/// What all entries with one abbreviation have in common.
pub struct EntryShape {
    pub tag: DwTag,
    pub has_children: bool,
    pub is_declaration: bool,
    abbreviation: &'static Abbreviation,
    /// The attributes whose sizes vary, each with the bytes between it and the one before.
    varying: Box<[(usize, gimli::AttributeSpecification)]>,
    /// The bytes after the last of those.
    tail: usize,
}

impl EntryShape {
    fn new(abbreviation: &'static Abbreviation, unit: &gimli::Unit<Reader>) -> EntryShape {
        let specs = abbreviation.attributes();
        let mut varying = Vec::new();
        let mut fixed = 0;
        for spec in specs {
            match spec.size(&unit.header) {
                Some(size) => fixed += size,
                None => varying.push((std::mem::take(&mut fixed), *spec)),
            }
        }
        EntryShape {
            tag: abbreviation.tag(),
            has_children: abbreviation.has_children(),
            is_declaration: specs
                .iter()
                .any(|spec| spec.name() == gimli::DW_AT_declaration),
            abbreviation,
            varying: varying.into(),
            tail: fixed,
        }
    }

    pub fn has(&self, name: DwAt) -> bool {
        self.form_of(name).is_some()
    }

    pub fn form_of(&self, name: DwAt) -> Option<DwForm> {
        let mut specs = self.abbreviation.attributes().iter();
        Some(specs.find(|spec| spec.name() == name)?.form())
    }
}

/// The shapes of a table of abbreviations.
pub struct EntryShapes {
    /// For the codes from 1 up to the first that is missing. Compilers leave none out.
    in_order: Vec<EntryShape>,
    others: Mutex<FxHashMap<u64, &'static EntryShape>>,
}

impl EntryShapes {
    pub fn new(unit: &'static gimli::Unit<Reader>) -> EntryShapes {
        let abbreviations = (1..).map_while(|code| unit.abbreviations.get(code));
        EntryShapes {
            in_order: abbreviations.map(|it| EntryShape::new(it, unit)).collect(),
            others: Mutex::default(),
        }
    }

    #[cold]
    fn other(&self, code: u64, unit: &'static gimli::Unit<Reader>) -> Option<&'static EntryShape> {
        let abbreviation = unit.abbreviations.get(code)?;
        let make = || &*Box::leak(Box::new(EntryShape::new(abbreviation, unit)));
        Some(self.others.lock().ok()?.entry(code).or_insert_with(make))
    }
}

/// A position among the entries of a unit.
pub struct EntryWalk {
    unit: &'static gimli::Unit<Reader>,
    shapes: &'static EntryShapes,
    rest: Reader,
    /// The offset of the unit's end.
    end: usize,
}

impl EntryWalk {
    /// If there is no such offset in the unit, the walk is at its end.
    pub fn new(
        unit: &'static gimli::Unit<Reader>,
        shapes: &'static EntryShapes,
        start: UnitOffset,
    ) -> EntryWalk {
        let rest = unit.header.range_from(start..).unwrap_or(reader(&[]));
        EntryWalk {
            unit,
            shapes,
            rest,
            end: start.0 + rest.len(),
        }
    }

    pub fn is_at_end(&self) -> bool {
        self.rest.is_empty()
    }

    /// That of the entry that `step` will pass next.
    pub fn offset(&self) -> UnitOffset {
        UnitOffset(self.end - self.rest.len())
    }

    /// Passes one entry, but not its children. `None` is the entry that ends a list of children.
    #[inline]
    pub fn step(&mut self) -> gimli::Result<Option<&'static EntryShape>> {
        let code = read_number(&mut self.rest)?;
        if code == 0 {
            return Ok(None);
        }
        let shape = match self.shapes.in_order.get(code as usize - 1) {
            Some(shape) => shape,
            None => self
                .shapes
                .other(code, self.unit)
                .ok_or(gimli::Error::InvalidAbbreviationCode(code))?,
        };
        for &(before, spec) in &shape.varying {
            self.rest.skip(before)?;
            self.skip_attribute(spec)?;
        }
        self.rest.skip(shape.tail)?;
        Ok(Some(shape))
    }

    /// Passes the children of the entry that `step` has just passed.
    pub fn skip_children(&mut self) -> gimli::Result<()> {
        let mut depth = 1usize;
        while depth > 0 {
            match self.step()? {
                Some(shape) => depth += usize::from(shape.has_children),
                None => depth -= 1,
            }
        }
        Ok(())
    }

    #[inline]
    fn skip_attribute(&mut self, spec: gimli::AttributeSpecification) -> gimli::Result<()> {
        match spec.form() {
            gimli::DW_FORM_exprloc => {
                let len = read_number(&mut self.rest)?;
                self.rest.skip(len as usize)
            }
            gimli::DW_FORM_string => self.rest.read_null_terminated_slice().map(drop),
            gimli::DW_FORM_udata | gimli::DW_FORM_sdata | gimli::DW_FORM_ref_udata => {
                self.rest.skip_leb128()
            }
            _ => self.skip_rare_attribute(spec),
        }
    }

    #[inline(never)]
    fn skip_rare_attribute(&mut self, spec: gimli::AttributeSpecification) -> gimli::Result<()> {
        let (unit, start) = (self.unit, UnitOffset(0));
        let mut entries =
            gimli::EntriesRaw::new(self.rest, unit.encoding(), &unit.abbreviations, start);
        entries.skip_attributes(&[spec])?;
        self.rest.skip(entries.next_offset().0)
    }
}

/// Reads an unsigned LEB128 number. Nearly all have one byte or two.
#[inline]
pub fn read_number(input: &mut Reader) -> gimli::Result<u64> {
    match *input.slice() {
        [low @ ..0x80, ..] => input.skip(1).map(|()| low.into()),
        [low, high @ ..0x80, ..] => input
            .skip(2)
            .map(|()| u64::from(high) << 7 | u64::from(low & 0x7f)),
        _ => input.read_uleb128(),
    }
}

//! A reference to one debugging information entry, in whichever unit and file it lies.
//!
//! An entry that cannot be read has no tag, attributes or children, so callers treat damage as absence.

use super::unit::Unit;
use crate::base::LinkAddr;
use crate::dwarf::elf::file::Reader;
use crate::dwarf::elf::layout::LoadLayout;
use crate::dwarf::find::source_file::SourceFile;
use gimli::{Attribute, AttributeValue, DebugInfoOffset, DwAt, DwTag, UnitOffset};
use std::borrow::Cow;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

/// Real chains have at most four links (clone, abstract instance, definition, declaration); damaged ones can loop.
const MAX_ORIGINS: usize = 16;

#[derive(Clone, Copy)]
pub struct Die {
    pub unit: &'static Unit,
    pub offset: UnitOffset,
}

/// The ways from a unit to its entries.
impl Unit {
    pub fn root(&'static self) -> Die {
        self.die(self.raw.header.root_offset())
    }

    pub fn die(&'static self, offset: UnitOffset) -> Die {
        Die { unit: self, offset }
    }

    /// The entry at an offset into the `.debug_info` that this unit is in.
    pub fn die_in_section(&self, offset: DebugInfoOffset) -> Option<Die> {
        let (unit, offset) = self.dwarf_file.unit_at(offset)?;
        Some(unit.die(offset))
    }
}

impl Die {
    /// `DW_TAG_null` if it cannot be read.
    pub fn tag(self) -> DwTag {
        let abbreviation = self
            .entries()
            .and_then(|mut entries| entries.read_abbreviation().ok()?);
        abbreviation.map_or(gimli::DW_TAG_null, gimli::Abbreviation::tag)
    }

    /// An attribute of this very entry.
    pub fn attr(self, name: DwAt) -> Option<Attribute<Reader>> {
        let mut entries = self.entries()?;
        let specs = entries.read_abbreviation().ok()??.attributes();
        let position = specs.iter().position(|spec| spec.name() == name)?;
        entries.skip_attributes(&specs[..position]).ok()?;
        entries.read_attribute(specs[position]).ok()
    }

    /// Several attributes of this very entry, for little more than the cost of one.
    pub fn attrs<const N: usize>(self, names: [DwAt; N]) -> [Option<Attribute<Reader>>; N] {
        let mut found = [None; N];
        let mut read = || {
            let mut entries = self.entries()?;
            let specs = entries.read_abbreviation().ok()??.attributes();
            let mut passed = 0;
            for (position, spec) in specs.iter().enumerate() {
                if let Some(index) = names.iter().position(|&name| name == spec.name()) {
                    if passed < position {
                        entries.skip_attributes(&specs[passed..position]).ok()?;
                    }
                    found[index] = Some(entries.read_attribute_inline(*spec).ok()?);
                    passed = position + 1;
                }
            }
            Some(())
        };
        read();
        found
    }

    pub fn value(self, name: DwAt) -> Option<AttributeValue<Reader>> {
        Some(self.attr(name)?.value())
    }

    pub fn number(self, name: DwAt) -> Option<u64> {
        self.attr(name)?.udata_value()
    }

    pub fn flag(self, name: DwAt) -> bool {
        self.value(name) == Some(AttributeValue::Flag(true))
    }

    pub fn string(self, name: DwAt) -> Option<Cow<'static, str>> {
        self.unit.string(self.value(name)?)
    }

    pub fn address(self, name: DwAt) -> Option<LinkAddr> {
        self.address_in(self.attr(name)?)
    }

    /// The address that one of its attributes gives.
    pub fn address_in(self, attribute: Attribute<Reader>) -> Option<LinkAddr> {
        let addr = self.unit.gimli().attr_address(attribute.value());
        addr.ok()?.map(LinkAddr)
    }

    /// The file that an attribute such as `DW_AT_decl_file` names.
    pub fn source_file(self, name: DwAt) -> Option<&'static Arc<SourceFile>> {
        let AttributeValue::FileIndex(index) = self.value(name)? else {
            return None;
        };
        self.unit.file(index)
    }

    /// The entry that an attribute of this very entry refers to.
    pub fn follow(self, name: DwAt) -> Option<Die> {
        self.resolve(self.value(name)?)
    }

    /// The entry that a reference means, if it was read in this entry's unit.
    pub fn resolve(self, reference: AttributeValue<Reader>) -> Option<Die> {
        let file = self.unit.dwarf_file;
        let (unit, offset) = match reference {
            AttributeValue::UnitRef(offset) => (self.unit, offset),
            AttributeValue::DebugInfoRef(offset) => file.unit_at(offset)?,
            AttributeValue::DebugInfoRefSup(offset) => file.links.alternate?.unit_at(offset)?,
            AttributeValue::DebugTypesRef(signature) => file.type_unit(signature)?,
            _ => return None,
        };
        Some(unit.die(offset))
    }

    /// This entry, and then those that it completes, through `DW_AT_abstract_origin` and `DW_AT_specification`.
    pub fn origins(self) -> impl Iterator<Item = Die> {
        let next = |die: &Die| {
            die.follow(gimli::DW_AT_abstract_origin)
                .or_else(|| die.follow(gimli::DW_AT_specification))
        };
        std::iter::successors(Some(self), next).take(MAX_ORIGINS)
    }

    /// The first of `origins` that has the attribute.
    pub fn holder(self, name: DwAt) -> Option<Die> {
        self.origins().find(|die| die.attr(name).is_some())
    }

    /// Its name, or its origin's.
    pub fn name(self) -> Option<Cow<'static, str>> {
        self.origins().find_map(|die| die.string(gimli::DW_AT_name))
    }

    pub fn children(self) -> impl Iterator<Item = Die> {
        let mut walk = self.unit.walk_from(self.offset);
        let mut is_done = !matches!(walk.step(), Ok(Some(shape)) if shape.has_children);
        // The child before, if its own children are still to be passed.
        let mut unpassed: Option<Die> = None;
        std::iter::from_fn(move || {
            if let Some(previous) = unpassed.take() {
                match previous.value(gimli::DW_AT_sibling) {
                    Some(AttributeValue::UnitRef(sibling)) if sibling > walk.offset() => {
                        walk = self.unit.walk_from(sibling);
                    }
                    _ => is_done = walk.skip_children().is_err(),
                }
            }
            if is_done {
                return None;
            }
            let child = self.unit.die(walk.offset());
            let Ok(Some(shape)) = walk.step() else {
                is_done = true;
                return None;
            };
            if shape.has_children {
                unpassed = Some(child);
            }
            Some(child)
        })
    }

    /// The code that it covers, as far as that can be read.
    pub fn ranges(self) -> impl Iterator<Item = Range<u64>> {
        let [low, high, list] = self.attrs([
            gimli::DW_AT_low_pc,
            gimli::DW_AT_high_pc,
            gimli::DW_AT_ranges,
        ]);
        let unit = self.unit.gimli();
        let mut list = list.and_then(|list| unit.attr_ranges(list.value()).ok()?);
        let read_single = || {
            let start = self.address_in(low?)?.0;
            let end = match high?.value() {
                AttributeValue::Udata(size) => start.checked_add(size)?,
                _ => self.address_in(high?)?.0,
            };
            Some(start..end)
        };
        let mut single = if list.is_none() { read_single() } else { None };
        std::iter::from_fn(move || match &mut list {
            Some(list) => list.next().ok()?.map(|range| range.begin..range.end),
            None => single.take(),
        })
    }

    /// Its ranges in the order given, less those of code that the linker discarded.
    pub fn live_ranges(self, layout: &LoadLayout) -> Vec<Range<LinkAddr>> {
        self.ranges()
            .filter_map(|range| layout.live_part(&range))
            .collect()
    }

    fn entries(self) -> Option<gimli::EntriesRaw<'static, Reader>> {
        self.unit.raw.entries_raw(Some(self.offset)).ok()
    }
}

impl PartialEq for Die {
    fn eq(&self, other: &Die) -> bool {
        std::ptr::eq(self.unit, other.unit) && self.offset == other.offset
    }
}

impl Eq for Die {}

impl Hash for Die {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self.unit, state);
        self.offset.hash(state);
    }
}

impl std::fmt::Debug for Die {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "<{:#x}>",
            self.unit.raw.header.offset().0.wrapping_add(self.offset.0)
        )
    }
}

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
        Some(
            self.unit
                .gimli()
                .attr_string(self.value(name)?)
                .ok()?
                .to_string_lossy(),
        )
    }

    pub fn address(self, name: DwAt) -> Option<LinkAddr> {
        self.unit
            .gimli()
            .attr_address(self.value(name)?)
            .ok()?
            .map(LinkAddr)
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
        let mut cursor = self.unit.raw.entries_at_offset(self.offset).ok();
        let first = cursor.as_mut().and_then(|cursor| {
            let has_children = cursor.next_dfs().ok()??.has_children();
            if !has_children || !cursor.next_entry().ok()? {
                return None;
            }
            Some(cursor.current()?.offset())
        });
        let sibling = move |_: &UnitOffset| Some(cursor.as_mut()?.next_sibling().ok()??.offset());
        std::iter::successors(first, sibling).map(move |offset| self.unit.die(offset))
    }

    /// The first call in a unit scans all of that unit.
    pub fn parent(self) -> Option<Die> {
        Some(self.unit.die(self.unit.parent_of(self.offset)?))
    }

    /// The code that it covers, as far as that can be read.
    pub fn ranges(self) -> impl Iterator<Item = gimli::Range> {
        let entry = self.unit.raw.entry(self.offset);
        entry
            .and_then(|entry| self.unit.gimli().die_ranges(&entry))
            .unwrap_or_default()
            .map_while(Result::ok)
    }

    /// Its ranges in the order given, less those of code that the linker discarded.
    pub fn live_ranges(self, layout: &LoadLayout) -> Vec<Range<LinkAddr>> {
        let mut live = Vec::new();
        for range in self.ranges() {
            if range.begin < range.end
                && let Some(text) = layout.text_at(LinkAddr(range.begin))
            {
                live.push(LinkAddr(range.begin)..text.end.min(LinkAddr(range.end)));
            }
        }
        live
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

//! What the debug info says about where one variable is, before any of it is evaluated.
//!
//! At one address an optimiser can have finished several statements that needed no code. gcc numbers
//! them as *views*, and a location list then runs from one address and view to another, often with
//! no instruction in between. Honouring that gives each line the values that it would have seen
//! unoptimised, where a debugger sees only the last view.

use super::location::Location;
use super::types::{TypeDie, TypeShape};
use crate::base::LinkAddr;
use crate::dwarf::{Die, Reader};
use gimli::{AttributeValue, DwAt, Expression, RawLocListEntry, Reader as _};
use std::ops::Range;

/// An address, and one of the views at that address.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CodeView {
    pub addr: LinkAddr,
    pub view: u32,
}

/// All the locations of one variable. The `Die` is the entry that holds the expressions.
pub enum LocationDescription {
    /// A constant, or nothing at all.
    Fixed(Location),
    /// One expression for its whole scope, which says nothing of when the prologue gets it there.
    Single(Die, Expression<Reader>),
    List(Die, Vec<ListedLocation>),
}

pub struct ListedLocation {
    pub span: Range<CodeView>,
    pub expression: Expression<Reader>,
}

impl LocationDescription {
    pub fn of(variable: Die) -> LocationDescription {
        for die in variable.origins() {
            if die.attr(gimli::DW_AT_location).is_some() {
                return LocationDescription::in_attribute(die, gimli::DW_AT_location);
            }
            if let Some(value) = die.value(gimli::DW_AT_const_value) {
                return LocationDescription::Fixed(constant_location(die, value));
            }
        }
        LocationDescription::Fixed(Location::Absent)
    }

    pub fn in_attribute(die: Die, name: DwAt) -> LocationDescription {
        match die.value(name) {
            Some(AttributeValue::Exprloc(expression)) => {
                LocationDescription::Single(die, expression)
            }
            Some(list) => {
                let mut entries = Vec::new();
                // The entries before any damage are still right.
                if let Err(error) = read_list(die, list, &mut entries) {
                    tracing::debug!(?die, %error, "a location list is damaged");
                }
                LocationDescription::List(die, entries)
            }
            None => LocationDescription::Fixed(Location::Absent),
        }
    }

    pub fn is_single(&self) -> bool {
        matches!(self, LocationDescription::Single(..))
    }

    /// All its expressions, wherever they hold.
    pub fn expressions(&self) -> Vec<Expression<Reader>> {
        match self {
            LocationDescription::Fixed(_) => Vec::new(),
            LocationDescription::Single(_, expression) => vec![*expression],
            LocationDescription::List(_, entries) => {
                entries.iter().map(|entry| entry.expression).collect()
            }
        }
    }
}

fn constant_location(die: Die, value: AttributeValue<Reader>) -> Location {
    match value {
        AttributeValue::Block(bytes) => return Location::constant(bytes.slice()),
        AttributeValue::Data16(number) => return Location::constant(&number.to_le_bytes()),
        AttributeValue::Sdata(number) => {
            return Location::constant(&i128::from(number).to_le_bytes());
        }
        _ => {}
    }
    if let Some(number) = value.udata_value() {
        return Location::constant(&u128::from(number).to_le_bytes());
    }
    // A string here is the contents of an array, never the value of a pointer.
    let is_array = TypeDie::of(die).is_some_and(|ty| matches!(ty.shape(), TypeShape::Array { .. }));
    match die.unit.gimli().attr_string(value) {
        Ok(text) if is_array => Location::constant(&[text.slice(), &[0]].concat()),
        _ => Location::Absent,
    }
}

/// Reads the raw entries, because gimli's own iterator drops the empty ranges that views need.
fn read_list(
    die: Die,
    list: AttributeValue<Reader>,
    entries: &mut Vec<ListedLocation>,
) -> gimli::Result<()> {
    let unit = die.unit.gimli();
    let Some(offset) = unit.attr_locations_offset(list)? else {
        return Ok(());
    };
    let mut raw = unit.raw_locations(offset)?;
    let mut base = unit.low_pc;
    let mut default = None;
    let mut views = view_pairs(die);
    let mut with_next_view = |addr| {
        let view = views
            .as_mut()
            .and_then(|views| views.read_uleb128_u32().ok());
        CodeView {
            addr: LinkAddr(addr),
            view: view.unwrap_or(0),
        }
    };
    while let Some(entry) = raw.next()? {
        let (start, end, expression) = match entry {
            RawLocListEntry::BaseAddress { addr } => {
                base = addr;
                continue;
            }
            RawLocListEntry::BaseAddressx { addr } => {
                base = unit.address(addr)?;
                continue;
            }
            RawLocListEntry::DefaultLocation { data } => {
                default = Some(data);
                continue;
            }
            RawLocListEntry::AddressOrOffsetPair { begin, end, data }
            | RawLocListEntry::OffsetPair { begin, end, data } => {
                (base.wrapping_add(begin), base.wrapping_add(end), data)
            }
            RawLocListEntry::StartEnd { begin, end, data } => (begin, end, data),
            RawLocListEntry::StartLength {
                begin,
                length,
                data,
            } => (begin, begin.wrapping_add(length), data),
            RawLocListEntry::StartxEndx { begin, end, data } => {
                (unit.address(begin)?, unit.address(end)?, data)
            }
            RawLocListEntry::StartxLength {
                begin,
                length,
                data,
            } => {
                let begin = unit.address(begin)?;
                (begin, begin.wrapping_add(length), data)
            }
        };
        entries.push(ListedLocation {
            span: with_next_view(start)..with_next_view(end),
            expression,
        });
    }
    // It comes last, since the first entry that holds an address is the one that counts.
    if let Some(expression) = default {
        let end = CodeView {
            addr: LinkAddr(u64::MAX),
            view: 0,
        };
        entries.push(ListedLocation {
            span: CodeView::default()..end,
            expression,
        });
    }
    Ok(())
}

/// Two numbers for each range of the entry's location list.
fn view_pairs(die: Die) -> Option<Reader> {
    let offset = die.attr(gimli::DW_AT_GNU_locviews)?.offset_value()?;
    let unit = die.unit.gimli();
    // gimli lends `.debug_loc` and then `.debug_loclists`, and has no other way to get at them.
    let mut sections = Vec::new();
    unit.dwarf.locations.borrow(|section| {
        sections.push(*section);
        *section
    });
    let mut pairs = *sections.get(usize::from(unit.encoding().version >= 5))?;
    // In a split object gcc counts from the end of the section's header, as it does for the lists themselves.
    let base = if unit.dwarf.file_type == gimli::DwarfFileType::Dwo {
        unit.loclists_base.0
    } else {
        0
    };
    pairs.skip(offset.checked_add(base)?).ok()?;
    Some(pairs)
}

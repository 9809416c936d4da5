//! Where a variable is at one place.
//!
//! At one address an optimiser can have finished several statements that needed no code. gcc numbers them as *views*,
//! and a location list then runs from an address and view to another, often with no instruction in between. Honouring
//! that gives each line the values that it would have seen unoptimised, where a debugger sees only the last view.

use super::evaluate::Evaluation;
use super::term::{Leaf, Operator, Part, Term};
use super::types::{Scalar, Shape, TypeDie, constant};
use crate::arch::Reg;
use crate::base::LinkAddr;
use crate::dwarf::{Class, Die, Module, Place, PlaceKind, Reader};
use gimli::{AttributeValue, DwAt, Expression, RawLocListEntry, Reader as _};
use std::{cell::Cell, ops::Range};

/// How far below the stack pointer memory stays intact.
const RED_ZONE: i64 = 128;
/// Locations can be given in terms of other variables, and damaged ones in terms of themselves.
const MAX_REFERENCES: u32 = 256;
const MAX_REFERENCE_DEPTH: u32 = 4;
/// A longer constant is cut.
const MAX_CONSTANT_BYTES: usize = 512;

#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    Absent,
    Memory(Term),
    /// In registers, constants and computed pieces, from the lowest bit up.
    Parts(Vec<Part>),
    /// A pointer that was optimised away, though what it pointed at is here.
    Pointee(Box<Location>),
}

impl Location {
    pub fn value(term: Term, bytes: u8) -> Location {
        Location::Parts(vec![Part(u32::from(bytes) * 8, Some(term))])
    }

    pub fn register(reg: Reg) -> Location {
        Location::value(Term::reg(reg), if reg.is_general() { 8 } else { 16 })
    }

    pub fn constant(bytes: &[u8]) -> Location {
        let word = |bytes: &[u8]| {
            Term::Const(
                bytes
                    .iter()
                    .rfold(0, |sum, &byte| sum << 8 | u64::from(byte)),
            )
        };
        let words = bytes[..bytes.len().min(MAX_CONSTANT_BYTES)].chunks(8);
        Location::Parts(
            words
                .map(|bytes| Part(bytes.len() as u32 * 8, Some(word(bytes))))
                .collect(),
        )
    }

    /// Whether it is in a module's data or in thread-local storage.
    pub fn is_static(&self) -> bool {
        let varies = |term: &Term| matches!(term, Term::Leaf(Leaf::Reg(_) | Leaf::Entry(_)));
        matches!(self, Location::Memory(addr) if !addr.any(&varies))
    }

    pub fn is_constant(&self) -> bool {
        matches!(self, Location::Parts(parts) if parts.iter().all(|part| matches!(part.1, Some(Term::Const(_)))))
    }

    /// The location of what lies so many bytes further on.
    pub fn plus(&self, bytes: u64) -> Location {
        match self {
            Location::Memory(addr) => Location::Memory(addr.clone().plus(bytes)),
            _ if bytes == 0 => self.clone(),
            Location::Parts(parts) => {
                Location::Parts(slice(parts, bytes.saturating_mul(8)..u64::MAX))
            }
            _ => Location::Absent,
        }
    }

    /// So many of its bits, as parts.
    pub fn parts(&self, bits: Range<u64>) -> Vec<Part> {
        let mut parts = match self {
            Location::Parts(parts) => slice(parts, bits.clone()),
            Location::Memory(addr) => {
                let bytes = bits.end.div_ceil(8).min(MAX_CONSTANT_BYTES as u64);
                let load = |at: u64| {
                    let size = (bytes - at).min(8) as u8;
                    Part(u32::from(size) * 8, Some(addr.clone().plus(at).load(size)))
                };
                slice(
                    &(0..bytes).step_by(8).map(load).collect::<Vec<_>>(),
                    bits.clone(),
                )
            }
            Location::Absent | Location::Pointee(_) => Vec::new(),
        };
        let missing = (bits.end - bits.start)
            .saturating_sub(parts.iter().map(|part| u64::from(part.0)).sum());
        parts.extend((missing > 0).then(|| Part(u32::try_from(missing).unwrap_or(u32::MAX), None)));
        parts
    }

    /// The unsigned number in `width` bits, at most 64, that start `skip` bits in.
    pub fn read(&self, skip: u8, width: u8) -> Option<Term> {
        if let (Location::Memory(addr), 0, 8 | 16 | 32 | 64) = (self, skip, width) {
            return Some(addr.clone().load(width / 8));
        }
        let (mut sum, mut filled) = (None, 0);
        for Part(bits, term) in self.parts(skip.into()..u64::from(skip) + u64::from(width.min(64)))
        {
            let term = match term? {
                term @ Term::Leaf(Leaf::Reg(reg) | Leaf::Entry(reg))
                    if bits == 64 && Reg(reg).is_general() =>
                {
                    term
                }
                term => term.word(
                    Operator::And,
                    Term::Const(u64::MAX >> (64 - bits.clamp(1, 64))),
                ),
            };
            let term = term.word(Operator::Shl, Term::Const(filled));
            sum = Some(sum.map_or(term.clone(), |sum: Term| sum.word(Operator::Or, term)));
            filled += u64::from(bits);
        }
        sum
    }

    /// The integer or pointer of this type that lies here, widened to 64 bits. A float gives the bits of a `double`.
    pub fn number(&self, ty: TypeDie, bits: Option<(u8, u8)>) -> Option<Term> {
        let size = u8::try_from(ty.size()?)
            .ok()
            .filter(|size| (1..=8).contains(size))?;
        let (skip, width) = bits.unwrap_or((0, size * 8));
        let term = self.read(skip, width)?;
        let signed = match ty.shape() {
            Shape::Scalar(Scalar::Float) => {
                return Some(term.convert(Class::Float(size), Class::Float(8)));
            }
            Shape::Scalar(Scalar::Integer { signed } | Scalar::Char { signed }) => signed,
            Shape::Scalar(Scalar::Bool | Scalar::Rune) | Shape::Pointer { .. } => false,
            Shape::Enum => ty.peeled()?.enumerators().0,
            _ => return None,
        };
        let spare = || Term::Const(64u64.saturating_sub(width.into()));
        let extend = |term: Term| {
            term.word(Operator::Shl, spare())
                .binary(Operator::Shr, Class::SIGNED_WORD, spare())
        };
        Some(if signed && width < 64 {
            extend(term)
        } else {
            term
        })
    }
}

fn slice(parts: &[Part], wanted: Range<u64>) -> Vec<Part> {
    let mut start = 0;
    let overlap = |Part(bits, term): &Part| {
        let range = start..start + u64::from(*bits);
        start = range.end;
        let (from, to) = (range.start.max(wanted.start), range.end.min(wanted.end));
        let class = if *bits > 64 {
            Class::Unsigned(16)
        } else {
            Class::WORD
        };
        let shifted = |term: &Term| match from - range.start {
            0 => term.clone(),
            skipped => term
                .clone()
                .binary(Operator::Shr, class, Term::Const(skipped)),
        };
        (from < to).then(|| Part((to - from) as u32, term.as_ref().map(shifted)))
    };
    parts.iter().filter_map(overlap).collect()
}

/// All the locations of one variable, read once.
pub enum Locations {
    Fixed(Location),
    /// One expression for its whole scope, which says nothing of when the prologue gets it there.
    Single(Die, Expression<Reader>),
    List(Die, Vec<Entry>),
}

pub struct Entry {
    /// From an address and view to another.
    span: Range<(u64, u32)>,
    expression: Expression<Reader>,
}

impl Locations {
    pub fn of(variable: Die) -> Locations {
        let described = variable.origins().find_map(|die| {
            if die.attr(gimli::DW_AT_location).is_some() {
                return Some(Locations::in_attribute(die, gimli::DW_AT_location));
            }
            Some(Locations::Fixed(constant_location(
                die,
                die.value(gimli::DW_AT_const_value)?,
            )))
        });
        described.unwrap_or(Locations::Fixed(Location::Absent))
    }

    pub fn in_attribute(die: Die, name: DwAt) -> Locations {
        match die.value(name) {
            Some(AttributeValue::Exprloc(expression)) => Locations::Single(die, expression),
            Some(value) => {
                let mut entries: Vec<Entry> = Vec::new();
                // The entries before any damage are still right.
                let _ = read_list(die, value, &mut entries);
                Locations::List(die, entries)
            }
            None => Locations::Fixed(Location::Absent),
        }
    }

    pub fn expressions(&self) -> Vec<(Die, Expression<Reader>)> {
        match self {
            Locations::Fixed(_) => Vec::new(),
            Locations::Single(die, expression) => vec![(*die, *expression)],
            Locations::List(die, entries) => entries
                .iter()
                .map(|entry| (*die, entry.expression))
                .collect(),
        }
    }

    /// Where the debug info says that it is, whatever the state of the frame.
    pub fn stated(&self, frame: &Frame) -> Location {
        match self {
            Locations::Fixed(location) => location.clone(),
            Locations::Single(die, expression) => {
                Evaluation::new(*die, Some(frame)).location(*expression)
            }
            Locations::List(die, entries) => match entries
                .iter()
                .find(|entry| entry.span.contains(&frame.position))
            {
                Some(entry) => Evaluation::new(*die, Some(frame)).location(entry.expression),
                None => Location::Absent,
            },
        }
    }

    pub fn at(&self, frame: &Frame) -> Location {
        let location = self.stated(frame);
        let is_early =
            frame.at_entry && matches!(self, Locations::Single(..)) && needs_prologue(&location);
        let is_popped = matches!(&location, Location::Memory(addr) if stack_offset(addr).is_some_and(|at| at < -RED_ZONE));
        if is_early || is_popped {
            Location::Absent
        } else {
            location
        }
    }
}

fn stack_offset(addr: &Term) -> Option<i64> {
    let (base, offset) = addr.split_offset();
    (*base == Term::reg(Reg::RSP)).then_some(offset as i64)
}

/// Whether a function's first instruction is too soon to look here: in its own frame, or in a register
/// that carries no argument.
fn needs_prologue(location: &Location) -> bool {
    let is_spare = |reg: Reg| {
        !Reg::ARGUMENTS.contains(&reg) && reg.vector_index().is_none_or(|index| index >= 8)
    };
    match location {
        Location::Memory(addr) if stack_offset(addr).is_some_and(|offset| offset > 0) => false,
        Location::Memory(addr) => uses_register(addr),
        Location::Parts(parts) => {
            parts
                .iter()
                .filter_map(|part| part.1.as_ref())
                .any(|term| match term {
                    Term::Leaf(Leaf::Reg(reg)) => is_spare(Reg(*reg)),
                    _ => reads_frame(term),
                })
        }
        Location::Absent | Location::Pointee(_) => false,
    }
}

fn uses_register(term: &Term) -> bool {
    term.any(&|term| matches!(term, Term::Leaf(Leaf::Reg(_))))
}

fn reads_frame(term: &Term) -> bool {
    term.any(&|term| matches!(term, Term::Load(addr, _) if uses_register(addr)))
}

fn constant_location(die: Die, value: AttributeValue<Reader>) -> Location {
    match value {
        AttributeValue::Block(bytes) => Location::constant(bytes.slice()),
        AttributeValue::Data16(number) => Location::constant(&number.to_le_bytes()),
        AttributeValue::Sdata(number) => Location::constant(&i128::from(number).to_le_bytes()),
        _ => match (value.udata_value(), die.unit.gimli().attr_string(value)) {
            (Some(number), _) => Location::constant(&u128::from(number).to_le_bytes()),
            // A string here is the contents of an array, never the value of a pointer.
            (_, Ok(text))
                if TypeDie::of(die).is_some_and(|ty| matches!(ty.shape(), Shape::Array { .. })) =>
            {
                Location::constant(&[text.slice(), &[0]].concat())
            }
            _ => Location::Absent,
        },
    }
}

/// gimli's own iterator drops the empty ranges, which views need.
fn read_list(
    die: Die,
    list: AttributeValue<Reader>,
    entries: &mut Vec<Entry>,
) -> gimli::Result<()> {
    let unit = die.unit.gimli();
    let Some(offset) = unit.attr_locations_offset(list)? else {
        return Ok(());
    };
    let mut raw = unit.raw_locations(offset)?;
    let (mut base, mut views, mut default) = (unit.low_pc, view_pairs(die), None);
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
                default = Some(Entry {
                    span: (0, 0)..(u64::MAX, 0),
                    expression: data,
                });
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
        let mut view = || {
            views
                .as_mut()
                .and_then(|views| views.read_uleb128_u32().ok())
                .unwrap_or(0)
        };
        entries.push(Entry {
            span: (start, view())..(end, view()),
            expression,
        });
    }
    entries.extend(default);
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

/// A thread at one place, as far as that is known before it runs.
pub struct Frame<'m> {
    pub module: &'m Module,
    /// An address and a view.
    position: (u64, u32),
    /// No instruction of the function has run.
    pub at_entry: bool,
    pub cfa: Option<Term>,
    pub base: Option<Term>,
    references: Cell<(u32, u32)>,
}

impl<'m> Frame<'m> {
    /// For what does not depend on a place.
    pub fn global(module: &'m Module) -> Frame<'m> {
        Frame {
            module,
            position: (0, 0),
            at_entry: false,
            cfa: None,
            base: None,
            references: Cell::default(),
        }
    }

    pub fn new(module: &'m Module, place: &Place) -> Frame<'m> {
        let function = place
            .function
            .as_deref()
            .map(|function| function.outermost());
        let rule = module.cfa_rule(place.addr);
        let mut frame = Frame {
            position: (place.addr.0, place.view),
            at_entry: function.is_some_and(|function| function.entry == place.addr),
            cfa: rule.map(|rule| Term::reg(rule.reg).plus(rule.offset as u64)),
            ..Frame::global(module)
        };
        let Some(die) = function.and_then(|function| function.die) else {
            return frame;
        };
        let is_outside = frame.at_entry || matches!(place.kind, PlaceKind::Return { .. });
        frame.base = match Locations::in_attribute(die, gimli::DW_AT_frame_base).stated(&frame) {
            Location::Memory(addr) => Some(addr),
            // LLVM names a register, which is only right between the prologue and the epilogue.
            base if base == Location::register(Reg::RBP)
                && rule.is_some_and(|rule| rule.reg == Reg::RSP) =>
            {
                frame.cfa.clone().map(|cfa| cfa.plus(16u64.wrapping_neg()))
            }
            base => base.read(0, 64).filter(|_| !is_outside),
        };
        frame
    }

    pub fn addr(&self) -> LinkAddr {
        LinkAddr(self.position.0)
    }

    /// The location of a variable that another's location or type refers to.
    pub fn locate(&self, variable: Die) -> Location {
        let (count, depth) = self.references.get();
        if count == MAX_REFERENCES || depth == MAX_REFERENCE_DEPTH {
            return Location::Absent;
        }
        self.references.set((count + 1, depth + 1));
        let location = Locations::of(variable).at(self);
        self.references.set((self.references.get().0, depth));
        location
    }

    pub fn value_of(&self, variable: Die) -> Option<Term> {
        self.locate(variable).number(TypeDie::of(variable)?, None)
    }

    /// A bound or the like, which is a constant, an expression or a variable.
    pub fn property(frame: Option<&Frame>, die: Die, name: DwAt) -> Option<Term> {
        if let Some(number) = constant(die, name) {
            return Some(Term::Const(number));
        }
        let term = match die.value(name)? {
            AttributeValue::Exprloc(expression) => {
                Evaluation::new(die, frame).number(expression, None)?
            }
            reference => frame?.value_of(die.resolve(reference)?)?,
        };
        (!frame.is_some_and(|frame| frame.at_entry && reads_frame(&term))).then_some(term)
    }

    pub fn string_length(frame: Option<&Frame>, string: Die) -> Option<Term> {
        if let Some(variable) = string.follow(gimli::DW_AT_string_length) {
            return frame?.value_of(variable);
        }
        let size = string
            .number(gimli::DW_AT_string_length_byte_size)
            .unwrap_or(8)
            .min(8) as u8;
        Locations::in_attribute(string, gimli::DW_AT_string_length)
            .at(frame?)
            .read(0, size * 8)
    }

    /// `None` if it is not a constant, as for a virtual base.
    pub fn member_offset(member: Die) -> Option<u64> {
        let name = gimli::DW_AT_data_member_location;
        constant(member, name).or_else(|| {
            match Evaluation::new(member, None)
                .number(member.attr(name)?.exprloc_value()?, Some(Term::Const(0)))?
            {
                Term::Const(offset) => Some(offset),
                _ => None,
            }
        })
    }
}

//! Plans the reads for one variable.
//!
//! First come the bytes of the object itself that are shown, in as few reads as is cheap. Then comes
//! whatever its type says to follow: strings, pointers and containers, each of which is planned in the
//! same way. Whatever does not fit is left out, and the decoder shows it as cut short.

use super::builder::{ObjectLocation, SlotBuilder};
use super::ops::{Address, Arithmetic, Comparison, Label, Op, Operand};
use super::walks::{WalkRequest, add_walk};
use crate::dwarf::{ArrayExtent, Dimension, Location, Term, TermLeaf, ValuePart};
use crate::vars::value::capture::MAX_CHUNK_BYTES;
use crate::vars::value::snapshot::FIRST_PAGE_END;
use crate::vars::value::types::{
    MAX_LISTED_BITS, MAX_LISTED_BYTES, Member, TypeId, TypeKind, Types, Variant,
};
use crate::vars::value::variable::{Recipe, ValueSource};
use std::{cell::Cell, ops::Range};

/// Two reads that are this close cost less as one.
const MAX_GAP: u64 = 32;
/// Items up to this size are read in one piece, whatever of them is shown.
const SMALL_ITEM: u64 = 64;
/// Past this many ops the rest of a variable is cut short, which bounds the code that an engine makes.
const MAX_OPS: usize = 600;
/// The same for the types that are visited, which bounds the time to plan.
const MAX_VISITS: u32 = 10_000;
/// An array of characters is read this far whatever the limits, since it costs only one read.
const CHARS_ALWAYS_READ: u32 = 256;
/// A complex number of two `__float128`s.
const LARGEST_SCALAR: u64 = 32;

/// How much of a string or a container is read.
#[derive(Clone, Copy)]
pub struct FetchLimits {
    /// Bytes of a string; 0 if nothing at all is followed.
    pub text: u32,
    /// Items of an array or a container. Of plain numbers there are twice as many.
    pub items: u16,
}

impl FetchLimits {
    /// However deep a container lies, this much of it and of its strings is read.
    pub const FEWEST_ITEMS: u16 = 2;
    const SHORTEST_TEXT: u32 = 64;
    /// The last resort for a variable that does not fit: its own bytes, and the start of its arrays.
    const NO_FOLLOWING: FetchLimits = FetchLimits { text: 0, items: 8 };

    /// For what lies within a container.
    fn halved(self) -> FetchLimits {
        FetchLimits {
            text: (self.text / 2).max(self.text.min(FetchLimits::SHORTEST_TEXT)),
            items: (self.items / 2).max(FetchLimits::FEWEST_ITEMS),
        }
    }

    /// The limits to try for a variable, in order, until it fits in its plan.
    pub fn and_lower_ones(self) -> [FetchLimits; 5] {
        let fewer_items = FetchLimits {
            text: self.text,
            ..self.halved()
        };
        [
            self,
            fewer_items,
            fewer_items.halved(),
            fewer_items.halved().halved(),
            FetchLimits::NO_FOLLOWING,
        ]
    }
}

/// The ops that fetch the object, and how to find it in what they emit. The caller fills in the slot.
pub fn plan_object(
    types: &Types,
    ty: TypeId,
    location: &Location,
    limits: FetchLimits,
) -> (Vec<Op>, Recipe) {
    let fetcher = Fetcher {
        types,
        visits: Cell::new(0),
    };
    let mut builder = SlotBuilder::default();
    let source = match location {
        Location::Absent | Location::Pointee(_) => ValueSource::OptimisedOut,
        // Nothing of it is read, so any constant will do.
        _ if types.get(ty).kind == TypeKind::Opaque => {
            ValueSource::Parts(vec![ValuePart::new(8, Term::Const(0))])
        }
        Location::Memory(addr) => fetcher.in_memory(&mut builder, ty, addr, limits),
        Location::Parts(parts) => {
            let parts = fetcher.needed_parts(ty, parts, limits);
            for term in parts.iter().filter_map(|part| part.term.as_ref()) {
                builder.prefetch(term, ObjectLocation::NOWHERE);
            }
            fetcher.follow(
                &mut builder,
                ty,
                ObjectLocation::Within(location, 0),
                limits,
            );
            ValueSource::Parts(parts)
        }
    };
    let (ops, leaves) = builder.finish();
    if is_one_register(&source, &leaves, types.size(ty)) {
        return (ops, ValueSource::Register.into());
    }
    (
        ops,
        Recipe {
            source,
            slot: None,
            leaves,
        },
    )
}

/// Whether all of the value is the slot's only leaf. That is the usual case, and has a short recipe.
fn is_one_register(source: &ValueSource, leaves: &[TermLeaf], size: u64) -> bool {
    let ValueSource::Parts(parts) = source else {
        return false;
    };
    let ([part], &[leaf]) = (&parts[..], leaves) else {
        return false;
    };
    part.term == Some(Term::Leaf(leaf))
        && size > 0
        && u64::from(part.bits) >= size.saturating_mul(8)
}

struct Fetcher<'a> {
    types: &'a Types,
    visits: Cell<u32>,
}

/// The items of an array that is sized at run time, or of one row of it.
#[derive(Clone, Copy)]
struct Rows<'a> {
    item: TypeId,
    /// The address of the first item.
    data: Operand,
    /// Those that are left, outermost first.
    dimensions: &'a [Dimension],
    /// The object that the terms of the dimensions speak of.
    array: ObjectLocation<'a>,
}

impl Fetcher<'_> {
    fn in_memory(
        &self,
        builder: &mut SlotBuilder,
        ty: TypeId,
        addr: &Term,
        limits: FetchLimits,
    ) -> ValueSource {
        // A load that faults yields 0 in a plan, so only the decoder can tell whether such an address is real.
        let is_indirect = addr.any(&|term| matches!(term, Term::Load(..)));
        if is_indirect {
            builder.prefetch(addr, ObjectLocation::NOWHERE);
        }
        let mut source = ValueSource::OptimisedOut;
        builder.attempt(|builder, _| {
            let address = builder.address(addr, ObjectLocation::NOWHERE)?;
            self.object(builder, ty, address, limits);
            source = if is_indirect {
                ValueSource::At(addr.clone())
            } else {
                ValueSource::Memory
            };
            Some(())
        });
        source
    }

    /// Drops the parts that hold nothing that is shown.
    fn needed_parts(&self, ty: TypeId, parts: &[ValuePart], limits: FetchLimits) -> Vec<ValuePart> {
        let ranges = self.ranges(ty, limits);
        let needed_bits = ranges
            .last()
            .map_or(1, |range| range.end.max(1))
            .saturating_mul(8);
        let mut needed = Vec::new();
        let mut start = 0;
        for part in parts {
            if start >= needed_bits {
                break;
            }
            needed.push(part.clone());
            start += u64::from(part.bits);
        }
        needed
    }

    /// Counts a visit to a type, and returns whether it is still within the bound.
    fn may_visit(&self) -> bool {
        self.visits.set(self.visits.get() + 1);
        self.visits.get() < MAX_VISITS
    }

    /// Fetches an object in memory. Its first chunk always has the object's address.
    fn object(&self, builder: &mut SlotBuilder, ty: TypeId, address: Address, limits: FetchLimits) {
        let mut ranges = self.ranges(ty, limits);
        let is_string = matches!(self.types.get(ty).kind, TypeKind::Chars { open: true, .. })
            && limits.text > 0;
        match ranges.first_mut() {
            Some(first) if first.start <= MAX_GAP => first.start = 0,
            _ if is_string => {}
            _ => ranges.insert(0, 0..self.types.get(ty).size.min(1)),
        }
        for range in ranges {
            let len = (range.end - range.start).min(MAX_CHUNK_BYTES.into());
            if let Some(from) = address.plus(range.start) {
                builder.push(Op::EmitBytes {
                    from,
                    len: len.into(),
                    max: len as u16,
                });
            }
        }
        self.follow(builder, ty, ObjectLocation::Memory(address), limits);
    }

    /// The bytes of an object that the decoder reads, in rising order.
    fn ranges(&self, ty: TypeId, limits: FetchLimits) -> Vec<Range<u64>> {
        let mut ranges = Vec::new();
        self.add_ranges(ty, 0, limits, &mut ranges);
        ranges.retain(|range| !range.is_empty());
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let end = kept.end.max(next.end);
            let joins = next.start <= kept.end.saturating_add(MAX_GAP)
                && end - kept.start <= MAX_CHUNK_BYTES.into();
            if joins {
                kept.end = end;
            }
            joins
        });
        ranges
    }

    fn add_ranges(
        &self,
        id: TypeId,
        start: u64,
        limits: FetchLimits,
        ranges: &mut Vec<Range<u64>>,
    ) {
        if !self.may_visit() {
            return;
        }
        let ty = self.types.get(id);
        let span = |at: u64, size: u64| {
            start.saturating_add(at)..start.saturating_add(at).saturating_add(size)
        };
        let mut add_fields = |term: &Term| {
            term.each(&mut |term| {
                if let &Term::Field(at, size) = term {
                    ranges.push(span(at, size.into()));
                }
            });
        };
        match &ty.kind {
            TypeKind::Opaque
            | TypeKind::Chars { open: true, .. }
            | TypeKind::Array { len: None, .. } => {}
            TypeKind::Chars { .. } => ranges.push(span(
                0,
                ty.size.min(limits.text.max(CHARS_ALWAYS_READ).into()),
            )),
            TypeKind::Pointer { at, .. } => ranges.push(span(*at, 8)),
            TypeKind::Wrapper { of, at } => {
                self.add_ranges(*of, span(*at, 0).start, limits, ranges)
            }
            TypeKind::Run { of, .. } => self.add_ranges(*of, start, limits, ranges),
            TypeKind::Array { of, len: Some(len) } => {
                let count = (*len).min(self.item_limit(*of, limits).into());
                let size = self.types.get(*of).size;
                if self.is_read_whole(*of) {
                    return ranges.push(span(0, count * size));
                }
                for index in 0..count {
                    self.add_ranges(
                        *of,
                        span(index.saturating_mul(size), 0).start,
                        limits.halved(),
                        ranges,
                    );
                }
            }
            TypeKind::Sequence { extent, .. } => {
                for term in extent.terms() {
                    add_fields(term);
                }
            }
            TypeKind::Bits { data, len, .. } => {
                add_fields(data);
                add_fields(len);
            }
            TypeKind::Collection(collection) => add_fields(&collection.len),
            TypeKind::Struct { members, .. } => {
                self.add_member_ranges(members, start, limits, ranges)
            }
            TypeKind::Variants { tag, variants } => {
                add_fields(tag);
                for variant in variants {
                    self.add_member_ranges(&variant.members, start, limits, ranges);
                }
            }
            _ => ranges.push(span(0, ty.size.min(LARGEST_SCALAR))),
        }
    }

    fn add_member_ranges(
        &self,
        members: &[Member],
        start: u64,
        limits: FetchLimits,
        ranges: &mut Vec<Range<u64>>,
    ) {
        for member in members {
            let start = start.saturating_add(member.at);
            match member.bits {
                Some(bits) => ranges.push(start..start.saturating_add(bits.bytes())),
                None => self.add_ranges(member.ty, start, limits, ranges),
            }
        }
    }

    fn is_read_whole(&self, item: TypeId) -> bool {
        let item = self.types.get(item);
        item.size <= SMALL_ITEM && item.kind != TypeKind::Opaque
    }

    fn item_limit(&self, item: TypeId, limits: FetchLimits) -> u16 {
        match self.types.get(item).kind {
            TypeKind::Opaque => 0,
            TypeKind::Signed
            | TypeKind::Unsigned
            | TypeKind::Bool
            | TypeKind::Char
            | TypeKind::Rune
            | TypeKind::Float(_)
            | TypeKind::Enum { .. }
            | TypeKind::Address
            | TypeKind::Function => limits.items * 2,
            _ => limits.items,
        }
    }

    /// Fetches what lies outside the object's own bytes.
    fn follow(
        &self,
        builder: &mut SlotBuilder,
        id: TypeId,
        object: ObjectLocation,
        limits: FetchLimits,
    ) {
        let kind = &self.types.get(id).kind;
        let is_plain = matches!(
            kind,
            TypeKind::Signed | TypeKind::Unsigned | TypeKind::Address | TypeKind::Opaque
        );
        if is_plain || limits.text == 0 {
            return;
        }
        // An open array of characters has no other read, and its object's first chunk must be there.
        let is_required = builder.len() == 0 || matches!(kind, TypeKind::Chars { .. });
        let has_room = || builder.len() < MAX_OPS && self.may_visit();
        if is_required || has_room() {
            builder.attempt(|builder, end| {
                let before = builder.len();
                self.follow_kind(builder, kind, object, limits, end)?;
                builder.require_emitted_since(before)
            });
        }
    }

    fn follow_kind(
        &self,
        builder: &mut SlotBuilder,
        kind: &TypeKind,
        object: ObjectLocation,
        limits: FetchLimits,
        end: Label,
    ) -> Option<()> {
        match kind {
            TypeKind::CString => {
                let text = load_pointer(builder, 0, object, end)?;
                emit_string(builder, text, limits);
            }
            TypeKind::Chars { open: true, .. } => {
                if let ObjectLocation::Memory(text) = object {
                    emit_string(builder, text, limits);
                }
            }
            TypeKind::Pointer { to, at, skip } => {
                let target = load_pointer(builder, *at, object, end)?.plus(*skip)?;
                self.object(builder, *to, target, limits);
            }
            TypeKind::Wrapper { of, at } => self.follow(builder, *of, object.plus(*at)?, limits),
            TypeKind::Run {
                of,
                terminated: false,
            } => self.follow(builder, *of, object, limits),
            TypeKind::Run {
                of,
                terminated: true,
            } => self.terminated(builder, *of, object, limits, end)?,
            TypeKind::Array { of, len: Some(len) } => {
                self.follow_array(builder, *of, *len, object, limits)?
            }
            TypeKind::Sequence { of, extent } => {
                self.sequence(builder, *of, extent, object, limits, end)?
            }
            TypeKind::Bits { data, .. } => {
                // They are stored in whole words, so the first word can always be read.
                let bytes = MAX_LISTED_BITS / 8;
                let data = builder.operand(data, object)?;
                builder.jump_if(data, Comparison::Below, FIRST_PAGE_END, end);
                builder.push(Op::EmitBytes {
                    from: Address::at(data),
                    len: bytes.into(),
                    max: bytes as u16,
                });
            }
            TypeKind::Collection(collection) => {
                let request = WalkRequest {
                    types: self.types,
                    collection,
                    container: object,
                    max_items: limits.items,
                    fetch: &|builder, ty, address| {
                        self.object(builder, ty, address, limits.halved())
                    },
                    end,
                };
                add_walk(builder, request)?;
            }
            TypeKind::Struct { members, .. } => {
                self.follow_members(builder, members, object, limits)
            }
            TypeKind::Variants { tag, variants } => {
                self.follow_variants(builder, tag, variants, object, limits, end)?
            }
            _ => {}
        }
        Some(())
    }

    fn follow_members(
        &self,
        builder: &mut SlotBuilder,
        members: &[Member],
        object: ObjectLocation,
        limits: FetchLimits,
    ) {
        for member in members.iter().filter(|member| member.bits.is_none()) {
            if let Some(object) = object.plus(member.at) {
                self.follow(builder, member.ty, object, limits);
            }
        }
    }

    fn follow_variants(
        &self,
        builder: &mut SlotBuilder,
        tag: &Term,
        variants: &[Variant],
        object: ObjectLocation,
        limits: FetchLimits,
        end: Label,
    ) -> Option<()> {
        let tag = builder.operand(tag, object)?;
        for variant in variants {
            builder.attempt(|builder, next| {
                match variant.tag {
                    Some(own) => builder.jump_if(tag, Comparison::NotEqual, own, next),
                    None => {
                        for other in variants.iter().filter_map(|other| other.tag) {
                            builder.jump_if(tag, Comparison::Equal, other, next);
                        }
                    }
                }
                let before = builder.len();
                self.follow_members(builder, &variant.members, object, limits);
                builder.jump(end);
                builder.require_emitted_since(before)
            });
        }
        Some(())
    }

    fn follow_array(
        &self,
        builder: &mut SlotBuilder,
        of: TypeId,
        len: u64,
        object: ObjectLocation,
        limits: FetchLimits,
    ) -> Option<()> {
        let count = len.min(self.item_limit(of, limits).into());
        let size = self.types.get(of).size;
        if matches!(object, ObjectLocation::Within(..)) || count == 1 {
            for index in 0..count {
                self.follow(
                    builder,
                    of,
                    object.plus(index.checked_mul(size)?)?,
                    limits.halved(),
                );
            }
            return Some(());
        }
        let item = builder.variable(&Term::Object, object)?;
        builder.repeat(count as u16, |builder| {
            self.follow(
                builder,
                of,
                ObjectLocation::Memory(Address::at(item)),
                limits.halved(),
            );
            builder.add(item, size);
            Some(())
        })
    }

    /// Pointers up to a null one. They are read singly, since the array may end just before an unmapped page.
    fn terminated(
        &self,
        builder: &mut SlotBuilder,
        of: TypeId,
        object: ObjectLocation,
        limits: FetchLimits,
        end: Label,
    ) -> Option<()> {
        let item = builder.variable(&Term::Object, object)?;
        let pointer = builder.temp()?;
        let limits = FetchLimits {
            items: limits.items * 2,
            ..limits
        };
        builder.repeat(limits.items, |builder| {
            builder.load(pointer, item, 0, 8)?;
            builder.jump_if(pointer, Comparison::Equal, 0, end);
            self.follow(
                builder,
                of,
                ObjectLocation::Memory(Address::at(item)),
                limits,
            );
            builder.add(item, 8);
            builder.push(Op::EmitBytes {
                from: Address::at(item),
                len: 8.into(),
                max: 8,
            });
            Some(())
        })
    }

    fn sequence(
        &self,
        builder: &mut SlotBuilder,
        of: Option<TypeId>,
        extent: &ArrayExtent,
        object: ObjectLocation,
        limits: FetchLimits,
        end: Label,
    ) -> Option<()> {
        for term in extent.terms() {
            builder.prefetch(term, object);
        }
        if let Some(present) = &extent.present {
            let present = builder.operand(present, object)?;
            builder.jump_if(present, Comparison::Equal, 0, end);
        }
        let data = builder.operand(&extent.data, object)?;
        builder.jump_if(data, Comparison::Below, FIRST_PAGE_END, end);
        match (of, &extent.dimensions[..]) {
            (None, [only]) => {
                let len = builder.operand(&only.len, object)?;
                emit_text(builder, data, len, limits.text, end)
            }
            (Some(of), [only]) if only.stride == Term::Const(1) && self.types.is_byte(of) => {
                let len = builder.operand(&only.len, object)?;
                emit_text(
                    builder,
                    data,
                    len,
                    limits.text.max(MAX_LISTED_BYTES as u32),
                    end,
                )
            }
            (Some(item), dimensions) => self.rows(
                builder,
                Rows {
                    item,
                    data,
                    dimensions,
                    array: object,
                },
                limits,
                end,
            ),
            (None, _) => None,
        }
    }

    fn rows(
        &self,
        builder: &mut SlotBuilder,
        rows: Rows,
        limits: FetchLimits,
        end: Label,
    ) -> Option<()> {
        let (Dimension { len, stride }, inner) = rows.dimensions.split_first()?;
        let count = if inner.is_empty() {
            self.item_limit(rows.item, limits)
        } else {
            limits.items
        };
        let size = self.types.size(rows.item);
        let items_left = builder.variable(len, rows.array)?;
        let item = builder.temp()?;
        // Small items with no gaps between them are read together, and then only followed one by one.
        let is_packed =
            inner.is_empty() && *stride == Term::Const(size) && self.is_read_whole(rows.item);
        if is_packed {
            let max = (u64::from(count) * size).min(MAX_CHUNK_BYTES.into()) as u16;
            builder.compute(item, items_left, Arithmetic::Mul, size);
            builder.push(Op::EmitBytes {
                from: Address::at(rows.data),
                len: item.into(),
                max,
            });
        }
        builder.attempt(|builder, _| {
            let stride = builder.operand(stride, rows.array)?;
            let before = builder.len();
            builder.set(item, rows.data);
            builder.repeat(count, |builder| {
                builder.jump_if(items_left, Comparison::Equal, 0, end);
                let address = Address::at(item);
                if is_packed {
                    self.follow(
                        builder,
                        rows.item,
                        ObjectLocation::Memory(address),
                        limits.halved(),
                    );
                } else if inner.is_empty() {
                    self.object(builder, rows.item, address, limits.halved());
                } else {
                    let row = Rows {
                        data: item.into(),
                        dimensions: inner,
                        ..rows
                    };
                    builder.attempt(|builder, end| self.rows(builder, row, limits.halved(), end));
                }
                builder.add(item, stride);
                builder.count_down(items_left);
                Some(())
            })?;
            builder.require_emitted_since(before)
        });
        Some(())
    }
}

/// Loads the pointer at this offset, and goes to `end` if it is null or nearly so.
fn load_pointer(
    builder: &mut SlotBuilder,
    at: u64,
    object: ObjectLocation,
    end: Label,
) -> Option<Address> {
    let pointer = builder.operand(&Term::Field(at, 8), object)?;
    match pointer {
        Operand::Const(..FIRST_PAGE_END) => return None,
        Operand::Module(_) => {}
        _ => builder.jump_if(pointer, Comparison::Below, FIRST_PAGE_END, end),
    }
    Some(Address::at(pointer))
}

fn emit_string(builder: &mut SlotBuilder, from: Address, limits: FetchLimits) {
    builder.push(Op::EmitString {
        from,
        max: limits.text.next_multiple_of(8).min(MAX_CHUNK_BYTES.into()) as u16,
    });
}

/// Up to `limit` bytes, and a digest if there are more.
fn emit_text(
    builder: &mut SlotBuilder,
    data: Operand,
    mut len: Operand,
    limit: u32,
    end: Label,
) -> Option<()> {
    let whole = len;
    let left = builder.temp()?;
    for start in (0..limit).step_by(MAX_CHUNK_BYTES.into()) {
        let max = (limit - start).min(MAX_CHUNK_BYTES.into()) as u16;
        if start > 0 {
            builder.compute(left, whole, Arithmetic::Sub, u64::from(start));
            len = left.into();
        }
        builder.push(Op::EmitBytes {
            from: Address::at(data).plus(start.into())?,
            len,
            max,
        });
        builder.jump_if(len, Comparison::Below, u64::from(max) + 1, end);
    }
    builder.push(Op::EmitDigest {
        from: Address::at(data),
        len: whole,
    });
    Some(())
}

//! Plans the reads for one variable: the bytes of it that are shown, and then whatever its type says to follow.

use super::builder::{Builder, Spot};
use super::{Address, Arithmetic, Comparison, Label, Op, Operand};
use crate::dwarf::{Dimension, Extent, Leaf, Location, Part, Term};
use crate::vars::capture::MAX_CHUNK_BYTES;
use crate::vars::value::snapshot::FIRST_PAGE_END;
use crate::vars::value::types::{
    Kind, MAX_LISTED_BITS, MAX_LISTED_BYTES, Member, TypeId, Types, Variant,
};
use crate::vars::value::variable::{Recipe, Source};
use std::{cell::Cell, ops::Range};

/// Two reads that are this close cost less as one.
const MAX_GAP: u64 = 32;
/// Items up to this size are read in one piece, whatever of them is shown.
const SMALL_ITEM: u64 = 64;
/// Past these, the rest of a variable is cut short. They bound the code that an engine makes, and the time to plan.
const MAX_OPS: usize = 600;
const MAX_STEPS: u32 = 10_000;

/// How much of a string or container is read.
#[derive(Clone, Copy)]
pub struct Limits {
    /// 0 if nothing is followed.
    pub text: u32,
    /// For items that are plain numbers there are twice as many.
    pub items: u16,
}

impl Limits {
    pub const NO_FOLLOWING: Limits = Limits { text: 0, items: 8 };

    /// For what lies within a container.
    pub fn halved(self) -> Limits {
        Limits {
            text: (self.text / 2).max(self.text.min(64)),
            items: (self.items / 2).max(2),
        }
    }
}

/// The ops that fetch the object, and how to find it in what they emit. The caller fills in the slot.
pub fn plan(types: &Types, ty: TypeId, location: &Location, limits: Limits) -> (Vec<Op>, Recipe) {
    let fetch = Fetch {
        types,
        steps: Cell::new(0),
    };
    let mut builder = Builder::default();
    let source = match location {
        Location::Absent | Location::Pointee(_) => Source::OptimisedOut,
        _ if types.get(ty).kind == Kind::Opaque => {
            Source::Parts(vec![Part(8, Some(Term::Const(0)))])
        }
        Location::Memory(addr) => fetch.in_memory(&mut builder, ty, addr, limits),
        Location::Parts(parts) => {
            let parts = fetch.needed_parts(ty, parts, limits);
            parts
                .iter()
                .filter_map(|part| part.1.as_ref())
                .for_each(|term| builder.prefetch(term, Spot::NOWHERE));
            fetch.follow(&mut builder, ty, Spot::Within(location, 0), limits);
            Source::Parts(parts)
        }
    };
    let (ops, leaves) = builder.finish();
    let recipe = match (&source, &leaves[..]) {
        (Source::Parts(parts), [leaf]) if is_whole(parts, *leaf, types.get(ty).size) => {
            Source::Register.into()
        }
        _ => Recipe {
            source,
            slot: None,
            leaves,
        },
    };
    (ops, recipe)
}

fn is_whole(parts: &[Part], leaf: Leaf, size: u64) -> bool {
    matches!(parts, [Part(bits, Some(term))] if *term == Term::Leaf(leaf) && u64::from(*bits) >= size.saturating_mul(8) && size > 0)
}

pub struct Fetch<'a> {
    pub types: &'a Types,
    steps: Cell<u32>,
}

impl Fetch<'_> {
    fn in_memory(&self, builder: &mut Builder, ty: TypeId, addr: &Term, limits: Limits) -> Source {
        // A load that faults yields 0 in a plan, so only the decoder can tell whether such an address is real.
        let is_indirect = addr.any(&|term| matches!(term, Term::Load(..)));
        if is_indirect {
            builder.prefetch(addr, Spot::NOWHERE);
        }
        let mut source = Source::OptimisedOut;
        builder.attempt(|builder, _| {
            let address = builder.address(addr, Spot::NOWHERE)?;
            self.object(builder, ty, address, limits);
            source = if is_indirect {
                Source::At(addr.clone())
            } else {
                Source::Memory
            };
            Some(())
        });
        source
    }

    /// Drops the parts that hold nothing that is shown.
    fn needed_parts(&self, ty: TypeId, parts: &[Part], limits: Limits) -> Vec<Part> {
        let end = self
            .ranges(ty, limits)
            .last()
            .map_or(1, |range| range.end.max(1))
            .saturating_mul(8);
        let mut start = 0;
        let is_needed = |part: &&Part| {
            start += u64::from(part.0);
            start - u64::from(part.0) < end
        };
        parts.iter().take_while(is_needed).cloned().collect()
    }

    fn step(&self) -> bool {
        self.steps.set(self.steps.get() + 1);
        self.steps.get() < MAX_STEPS
    }

    /// Its first chunk always has the object's address.
    pub fn object(&self, builder: &mut Builder, ty: TypeId, address: Address, limits: Limits) {
        let mut ranges = self.ranges(ty, limits);
        let is_string =
            matches!(self.types.get(ty).kind, Kind::Chars { open: true, .. }) && limits.text > 0;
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
        self.follow(builder, ty, Spot::Memory(address), limits);
    }

    /// The bytes of an object that the decoder reads, in rising order.
    fn ranges(&self, ty: TypeId, limits: Limits) -> Vec<Range<u64>> {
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

    fn add_ranges(&self, id: TypeId, start: u64, limits: Limits, ranges: &mut Vec<Range<u64>>) {
        if !self.step() {
            return;
        }
        let ty = self.types.get(id);
        let span = |at: u64, size: u64| {
            start.saturating_add(at)..start.saturating_add(at).saturating_add(size)
        };
        let mut add_fields = |term: &Term| {
            term.each(&mut |term| {
                ranges.extend(if let &Term::Field(at, size) = term {
                    Some(span(at, size.into()))
                } else {
                    None
                })
            });
        };
        match &ty.kind {
            Kind::Opaque | Kind::Chars { open: true, .. } | Kind::Array { len: None, .. } => {}
            Kind::Chars { .. } => ranges.push(span(0, ty.size.min(limits.text.max(256).into()))),
            Kind::Pointer { at, .. } => ranges.push(span(*at, 8)),
            Kind::Wrapper { of, at } => self.add_ranges(*of, span(*at, 0).start, limits, ranges),
            Kind::Run { of, .. } => self.add_ranges(*of, start, limits, ranges),
            Kind::Array { of, len: Some(len) } => {
                let (count, size) = (
                    (*len).min(self.item_limit(*of, limits).into()),
                    self.types.get(*of).size,
                );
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
            Kind::Sequence { extent, .. } => extent.terms().for_each(add_fields),
            Kind::Bits { data, len, .. } => [data, len].into_iter().for_each(add_fields),
            Kind::Collection(collection) => add_fields(&collection.len),
            Kind::Struct { members, .. } => self.add_member_ranges(members, start, limits, ranges),
            Kind::Variants { tag, variants } => {
                add_fields(tag);
                variants.iter().for_each(|variant| {
                    self.add_member_ranges(&variant.members, start, limits, ranges)
                });
            }
            _ => ranges.push(span(0, ty.size.min(32))),
        }
    }

    fn add_member_ranges(
        &self,
        members: &[Member],
        start: u64,
        limits: Limits,
        ranges: &mut Vec<Range<u64>>,
    ) {
        for member in members {
            let start = start.saturating_add(member.at);
            match member.bits {
                Some((skip, width)) => ranges.push(
                    start..start.saturating_add((u64::from(skip) + u64::from(width)).div_ceil(8)),
                ),
                None => self.add_ranges(member.ty, start, limits, ranges),
            }
        }
    }

    fn is_read_whole(&self, item: TypeId) -> bool {
        let item = self.types.get(item);
        item.size <= SMALL_ITEM && item.kind != Kind::Opaque
    }

    fn item_limit(&self, item: TypeId, limits: Limits) -> u16 {
        match self.types.get(item).kind {
            Kind::Opaque => 0,
            Kind::Signed | Kind::Unsigned | Kind::Bool | Kind::Char | Kind::Rune => {
                limits.items * 2
            }
            Kind::Float(_) | Kind::Enum { .. } | Kind::Address | Kind::Function => limits.items * 2,
            _ => limits.items,
        }
    }

    /// Fetches what lies outside the object's own bytes.
    fn follow(&self, builder: &mut Builder, id: TypeId, spot: Spot, limits: Limits) {
        let ty = self.types.get(id);
        let is_leaf = matches!(
            ty.kind,
            Kind::Signed | Kind::Unsigned | Kind::Address | Kind::Opaque
        );
        let is_first = builder.len() == 0 || matches!(ty.kind, Kind::Chars { .. });
        if is_leaf || limits.text == 0 || !(is_first || (builder.len() < MAX_OPS && self.step())) {
            return;
        }
        builder.attempt(|builder, end| {
            let before = builder.len();
            match (&ty.kind, spot) {
                (Kind::CString, _) => {
                    let text = pointer(builder, 0, spot, end)?;
                    emit_string(builder, text, limits);
                }
                (Kind::Chars { open: true, .. }, Spot::Memory(text)) => {
                    emit_string(builder, text, limits)
                }
                (Kind::Pointer { to, at, skip }, _) => {
                    let target = pointer(builder, *at, spot, end)?.plus(*skip)?;
                    self.object(builder, *to, target, limits);
                }
                (Kind::Wrapper { of, at }, _) => self.follow(builder, *of, spot.plus(*at)?, limits),
                (
                    Kind::Run {
                        of,
                        terminated: false,
                    },
                    _,
                ) => self.follow(builder, *of, spot, limits),
                (
                    Kind::Run {
                        of,
                        terminated: true,
                    },
                    _,
                ) => self.terminated(builder, *of, spot, limits, end)?,
                (Kind::Array { of, len: Some(len) }, _) => {
                    self.follow_array(builder, *of, *len, spot, limits)?
                }
                (Kind::Sequence { of, extent }, _) => {
                    self.sequence(builder, *of, extent, spot, limits, end)?
                }
                // They are stored in whole words.
                (Kind::Bits { data, .. }, _) => {
                    let (data, max) = (builder.operand(data, spot)?, MAX_LISTED_BITS / 8);
                    builder.jump_if(data, Comparison::Below, FIRST_PAGE_END, end);
                    builder.push(Op::EmitBytes {
                        from: Address::at(data),
                        len: max.into(),
                        max: max as u16,
                    });
                }
                (Kind::Collection(collection), _) => {
                    self.collection(builder, collection, spot, limits, end)?
                }
                (Kind::Struct { members, .. }, _) => {
                    self.follow_members(builder, members, spot, limits)
                }
                (Kind::Variants { tag, variants }, _) => {
                    self.follow_variants(builder, tag, variants, spot, limits, end)?
                }
                _ => {}
            }
            builder.has_emitted_since(before).then_some(())
        });
    }

    fn follow_members(
        &self,
        builder: &mut Builder,
        members: &[Member],
        spot: Spot,
        limits: Limits,
    ) {
        for member in members.iter().filter(|member| member.bits.is_none()) {
            if let Some(spot) = spot.plus(member.at) {
                self.follow(builder, member.ty, spot, limits);
            }
        }
    }

    fn follow_variants(
        &self,
        builder: &mut Builder,
        tag: &Term,
        variants: &[Variant],
        spot: Spot,
        limits: Limits,
        end: Label,
    ) -> Option<()> {
        let tag = builder.operand(tag, spot)?;
        for variant in variants {
            builder.attempt(|builder, next| {
                match variant.tag {
                    Some(own) => builder.jump_if(tag, Comparison::NotEqual, own, next),
                    None => variants
                        .iter()
                        .filter_map(|other| other.tag)
                        .for_each(|other| builder.jump_if(tag, Comparison::Equal, other, next)),
                }
                let before = builder.len();
                self.follow_members(builder, &variant.members, spot, limits);
                builder.has_emitted_since(before).then(|| builder.jump(end))
            });
        }
        Some(())
    }

    fn follow_array(
        &self,
        builder: &mut Builder,
        of: TypeId,
        len: u64,
        spot: Spot,
        limits: Limits,
    ) -> Option<()> {
        let (count, size) = (
            len.min(self.item_limit(of, limits).into()),
            self.types.get(of).size,
        );
        if matches!(spot, Spot::Within(..)) || count == 1 {
            for index in 0..count {
                self.follow(
                    builder,
                    of,
                    spot.plus(index.checked_mul(size)?)?,
                    limits.halved(),
                );
            }
            return Some(());
        }
        let item = builder.variable(&Term::Object, spot)?;
        builder.repeat(count as u16, |builder| {
            self.follow(
                builder,
                of,
                Spot::Memory(Address::at(item)),
                limits.halved(),
            );
            builder.add(item, size);
            Some(())
        })
    }

    /// Pointers up to a null one. They are read singly, since the array may end just before an unmapped page.
    fn terminated(
        &self,
        builder: &mut Builder,
        of: TypeId,
        spot: Spot,
        limits: Limits,
        end: Label,
    ) -> Option<()> {
        let (item, pointer) = (builder.variable(&Term::Object, spot)?, builder.temp()?);
        let limits = Limits {
            items: limits.items * 2,
            ..limits
        };
        builder.repeat(limits.items, |builder| {
            builder.load(pointer, item, 0, 8)?;
            builder.jump_if(pointer, Comparison::Equal, 0, end);
            self.follow(builder, of, Spot::Memory(Address::at(item)), limits);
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
        builder: &mut Builder,
        of: Option<TypeId>,
        extent: &Extent,
        spot: Spot,
        limits: Limits,
        end: Label,
    ) -> Option<()> {
        extent.terms().for_each(|term| builder.prefetch(term, spot));
        if let Some(present) = &extent.present {
            let present = builder.operand(present, spot)?;
            builder.jump_if(present, Comparison::Equal, 0, end);
        }
        let data = builder.operand(&extent.data, spot)?;
        builder.jump_if(data, Comparison::Below, FIRST_PAGE_END, end);
        match (of, &extent.dimensions[..]) {
            (None, [only]) => {
                let len = builder.operand(&only.len, spot)?;
                emit_text(builder, data, len, limits.text, end)
            }
            (
                Some(of),
                [
                    Dimension {
                        len,
                        stride: Term::Const(1),
                    },
                ],
            ) if self.types.is_byte(of) => {
                let len = builder.operand(len, spot)?;
                emit_text(
                    builder,
                    data,
                    len,
                    limits.text.max(MAX_LISTED_BYTES as u32),
                    end,
                )
            }
            (Some(of), dimensions) => self.rows(builder, of, data, dimensions, spot, limits, end),
            (None, _) => None,
        }
    }

    #[expect(
        clippy::too_many_arguments,
        reason = "the state of a recursion over the dimensions"
    )]
    fn rows(
        &self,
        builder: &mut Builder,
        of: TypeId,
        data: Operand,
        dimensions: &[Dimension],
        spot: Spot,
        limits: Limits,
        end: Label,
    ) -> Option<()> {
        let (Dimension { len, stride }, inner) = dimensions.split_first()?;
        let count = if inner.is_empty() {
            self.item_limit(of, limits)
        } else {
            limits.items
        };
        let (left, size) = (builder.variable(len, spot)?, self.types.get(of).size);
        let is_packed = inner.is_empty() && *stride == Term::Const(size) && self.is_read_whole(of);
        let item = builder.temp()?;
        if is_packed {
            builder.compute(item, left, Arithmetic::Mul, size);
            let max = (u64::from(count) * size).min(MAX_CHUNK_BYTES.into()) as u16;
            builder.push(Op::EmitBytes {
                from: Address::at(data),
                len: item.into(),
                max,
            });
        }
        builder.attempt(|builder, _| {
            let (stride, before) = (builder.operand(stride, spot)?, builder.len());
            builder.set(item, data);
            builder.repeat(count, |builder| {
                builder.jump_if(left, Comparison::Equal, 0, end);
                match inner {
                    [] if is_packed => self.follow(
                        builder,
                        of,
                        Spot::Memory(Address::at(item)),
                        limits.halved(),
                    ),
                    [] => self.object(builder, of, Address::at(item), limits.halved()),
                    _ => builder.attempt(|builder, end| {
                        self.rows(builder, of, item.into(), inner, spot, limits.halved(), end)
                    }),
                }
                builder.add(item, stride);
                builder.count_down(left);
                Some(())
            })?;
            builder.has_emitted_since(before).then_some(())
        });
        Some(())
    }
}

/// Loads the pointer at this offset, and goes to `end` if it is null or nearly so.
fn pointer(builder: &mut Builder, at: u64, spot: Spot, end: Label) -> Option<Address> {
    let pointer = builder.operand(&Term::Field(at, 8), spot)?;
    match pointer {
        Operand::Const(..FIRST_PAGE_END) => return None,
        Operand::Module(_) => {}
        _ => builder.jump_if(pointer, Comparison::Below, FIRST_PAGE_END, end),
    }
    Some(Address::at(pointer))
}

fn emit_string(builder: &mut Builder, from: Address, limits: Limits) {
    builder.push(Op::EmitString {
        from,
        max: limits.text.next_multiple_of(8).min(MAX_CHUNK_BYTES.into()) as u16,
    });
}

/// Up to `limit` bytes, and a digest if there are more.
fn emit_text(
    builder: &mut Builder,
    data: Operand,
    mut len: Operand,
    limit: u32,
    end: Label,
) -> Option<()> {
    let (whole, left) = (len, builder.temp()?);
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

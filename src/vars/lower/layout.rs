//! What the recognisers of containers share.
//!
//! They find a container's parts by searching its members for a name, however deeply the library has wrapped it, and
//! so hold across versions. If a part is missing the type is shown as the plain struct that it is.

use super::{Lowering, Reach};
use crate::dwarf::{Extent, Shape, Term, TypeDie};
use crate::vars::value::types::{Collection, Kind, Member, Variant, Walk};

/// Members visited in one search.
const MAX_VISITS: usize = 400;

/// A member, at any depth.
#[derive(Clone, Copy)]
pub(super) struct Found {
    pub at: u64,
    pub ty: TypeDie,
}

impl Found {
    pub fn whole(ty: TypeDie) -> Found {
        Found { at: 0, ty }
    }

    /// The members within that have this name, the shallowest first.
    pub fn all(self, name: &str) -> impl Iterator<Item = Found> {
        let mut queue = std::collections::VecDeque::from([(false, self)]);
        let visit = std::iter::from_fn(move || {
            let (matches, found) = queue.pop_front()?;
            if !matches && matches!(found.ty.shape(), Shape::Record { .. }) {
                let variants = found
                    .ty
                    .peeled()?
                    .variants()
                    .into_iter()
                    .flat_map(|variants| variants.alternatives);
                for field in found
                    .ty
                    .fields()
                    .into_iter()
                    .chain(variants.map(|(_, field)| field))
                {
                    queue.push_back((
                        field.name == name,
                        Found {
                            at: found.at.wrapping_add(field.offset),
                            ty: field.ty,
                        },
                    ));
                }
            }
            Some(matches.then_some(found))
        });
        visit.take(MAX_VISITS).flatten()
    }

    pub fn find(self, name: &str) -> Option<Found> {
        self.all(name).next()
    }

    pub fn word(self) -> Term {
        Term::Field(self.at, 8)
    }

    /// An integer of its own size.
    pub fn number(self) -> Option<Term> {
        Some(Term::Field(self.at, self.ty.size()?.min(8) as u8))
    }

    pub fn pointee(self) -> Option<TypeDie> {
        match self.ty.shape() {
            Shape::Pointer { to, .. } => to,
            _ => None,
        }
    }
}

pub(super) fn text(data: Term, len: Term) -> Kind {
    Kind::Sequence {
        of: None,
        extent: Extent::contiguous(data, len, 1),
    }
}

/// A value that is shown with a name in front: `Meters(5)`.
pub(super) fn named(name: String, members: Vec<Member>) -> Kind {
    Kind::Variants {
        tag: Term::Const(0),
        variants: vec![Variant {
            tag: None,
            name: Some(name),
            members,
        }],
    }
}

/// The name of a generic type without its arguments.
pub(super) fn stem(name: &str) -> &str {
    name.split('<').next().unwrap_or(name)
}

impl Lowering<'_> {
    pub(super) fn wrapper(&mut self, inner: Found, reach: Reach) -> Kind {
        Kind::Wrapper {
            of: self.lower(inner.ty, reach),
            at: inner.at,
        }
    }

    /// `len` is given the size of an item.
    pub(super) fn sequence(
        &mut self,
        item: TypeDie,
        data: Term,
        len: impl FnOnce(u64) -> Term,
        reach: Reach,
    ) -> Kind {
        let Some(reach) = reach.contents() else {
            return Kind::Opaque;
        };
        let of = self.lower(item, reach);
        let size = self.get(of).size;
        if size == 0 && item.size() != Some(0) {
            return Kind::Opaque;
        }
        Kind::Sequence {
            of: Some(of),
            extent: Extent::contiguous(data, len(size), size),
        }
    }

    pub(super) fn collection(
        &mut self,
        (key, value): (TypeDie, Option<TypeDie>),
        len: Term,
        ordered: bool,
        walk: Walk,
        reach: Reach,
    ) -> Kind {
        let Some(reach) = reach.contents() else {
            return Kind::Opaque;
        };
        let (key, value) = (
            self.lower(key, reach),
            value.map(|value| self.lower(value, reach)),
        );
        Kind::Collection(Collection {
            len,
            key,
            value,
            ordered,
            walk: Some(walk),
        })
    }

    /// A struct whose members are numbered.
    pub(super) fn numbered(
        &mut self,
        items: impl IntoIterator<Item = Found>,
        reach: Reach,
    ) -> Vec<Member> {
        let member = |(index, item): (usize, Found)| Member {
            name: index.to_string(),
            ty: self.lower(item.ty, reach.part()),
            at: item.at,
            bits: None,
        };
        items
            .into_iter()
            .take(super::MAX_MEMBERS)
            .enumerate()
            .map(member)
            .collect()
    }
}

//! What a library's type stands for, in terms of its members.
//!
//! A recogniser finds a container's parts by searching its members for a name, however deeply the
//! library has wrapped it, and so holds across versions. If a part is missing it returns `None`, and
//! the type is shown as the plain struct that it is.

use crate::dwarf::{DataMember, Term, TypeDie, TypeShape};
use crate::vars::value::walk::Walk;
use std::collections::VecDeque;

/// The most members that are shown of a struct, a tuple or a variant.
pub const MAX_MEMBERS: usize = 64;
/// Members visited in one search. A damaged type can contain itself.
const MAX_VISITS: usize = 400;

/// Terms and offsets are relative to the start of the object.
pub enum LibraryLayout {
    Text {
        data: Term,
        len: Term,
    },
    /// The pointer at this offset leads to a C string.
    CString {
        at: u64,
    },
    /// Items that lie in a row.
    Sequence {
        item: TypeDie,
        data: Term,
        len: SequenceLength,
    },
    /// Booleans packed eight to a byte.
    Bits {
        data: Term,
        len: Term,
    },
    Collection(CollectionLayout),
    /// It is shown as this one member.
    Wrapper(NestedMember),
    /// The pointer at offset `at` owns a value, which lies `skip` bytes beyond where it points.
    Owner {
        of: TypeDie,
        at: u64,
        skip: u64,
    },
    /// The pointer at this offset is shown, but not followed.
    Address {
        at: u64,
    },
    /// A struct that is so simple that opening it costs no level.
    OpenStruct,
    /// Tuples and variants cost no level either, so that `Some(point)` shows as much as `point`.
    Tuple(Vec<NamedMember>),
    Variants {
        tag: Term,
        variants: Vec<VariantLayout>,
    },
}

pub enum SequenceLength {
    Items(Term),
    Bytes(Term),
}

pub struct CollectionLayout {
    /// The type of an item, or in a map that of a key.
    pub key: TypeDie,
    pub value: Option<TypeDie>,
    /// `None` if it keeps no count of its items.
    pub len: Option<Term>,
    /// Whether the order in which the items are found means anything.
    pub ordered: bool,
    pub walk: Walk,
}

pub struct VariantLayout {
    /// `None` for the variant that holds when no other's tag matches.
    pub tag: Option<u64>,
    /// Without a name, it is shown as its one member.
    pub name: Option<String>,
    pub members: Vec<NamedMember>,
}

pub struct NamedMember {
    pub name: String,
    pub member: NestedMember,
}

/// A member at any depth, with its offset in the outermost object.
#[derive(Clone, Copy)]
pub struct NestedMember {
    pub at: u64,
    pub ty: TypeDie,
}

impl NestedMember {
    /// The object itself.
    pub fn whole(ty: TypeDie) -> NestedMember {
        NestedMember { at: 0, ty }
    }

    /// One of its own members.
    pub fn child(self, member: &DataMember) -> NestedMember {
        NestedMember {
            at: self.at.wrapping_add(member.offset),
            ty: member.ty,
        }
    }

    /// The members within it that have this name, the shallowest first.
    pub fn all(self, name: &str) -> impl Iterator<Item = NestedMember> {
        let mut unvisited = VecDeque::from([(false, self)]);
        let mut visits = 0;
        std::iter::from_fn(move || {
            while visits < MAX_VISITS {
                visits += 1;
                let (has_the_name, visited) = unvisited.pop_front()?;
                if has_the_name {
                    return Some(visited);
                }
                for member in members_and_alternatives(visited.ty) {
                    unvisited.push_back((member.name == name, visited.child(&member)));
                }
            }
            None
        })
    }

    pub fn find(self, name: &str) -> Option<NestedMember> {
        self.all(name).next()
    }

    /// The member that has the first of these names that is there, as libraries name it differently.
    pub fn find_any(self, names: &[&str]) -> Option<NestedMember> {
        names.iter().find_map(|name| self.find(name))
    }

    /// Its first eight bytes, as a pointer or a count.
    pub fn word(self) -> Term {
        Term::Field(self.at, 8)
    }

    /// It as an integer of its own size.
    pub fn number(self) -> Option<Term> {
        Some(Term::Field(self.at, self.ty.size()?.min(8) as u8))
    }

    pub fn pointee(self) -> Option<TypeDie> {
        match self.ty.shape() {
            TypeShape::Pointer { to, .. } => to,
            _ => None,
        }
    }
}

fn members_and_alternatives(ty: TypeDie) -> Vec<DataMember> {
    if !matches!(ty.shape(), TypeShape::Record { .. }) {
        return Vec::new();
    }
    let mut members = ty.fields();
    if let Some(part) = ty.peeled().and_then(TypeDie::variants) {
        members.extend(
            part.alternatives
                .into_iter()
                .map(|alternative| alternative.member),
        );
    }
    members
}

/// Names the members 0, 1, 2 and so on.
pub fn numbered(members: impl IntoIterator<Item = NestedMember>) -> Vec<NamedMember> {
    let indexed = members.into_iter().take(MAX_MEMBERS).enumerate();
    indexed
        .map(|(index, member)| NamedMember {
            name: index.to_string(),
            member,
        })
        .collect()
}

/// The name of a generic type without its arguments.
pub fn stem(name: &str) -> &str {
    name.split('<').next().unwrap_or(name)
}

//! The types that a trace stores. Their JSON is part of its format.
//!
//! A `Type` is a source type as seen to a given depth: it says what is shown of an object and nothing
//! more. A struct that lies too deep is `Opaque`, a pointer that is not followed has no target, and a
//! known container has lost its private members. So the planner and the decoder hold no policy, a type
//! refers only to types with lower ids, and the copies of one type in many units become one entry.

use super::float::FloatFormat;
use super::walk::Walk;
use crate::dwarf::{ArrayExtent, BitField, Term};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// A sequence of more bytes than this is text, so that it keeps a digest of the whole.
pub const MAX_LISTED_BYTES: u64 = 32;
/// One word of a vector of bits is read.
pub const MAX_LISTED_BITS: u64 = 64;
/// The length of a list whose end is not known.
pub const UNKNOWN_LEN: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TypeId(pub u32);

/// One type, free of gimli, so that a trace can store it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Type {
    pub name: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<String>,
    pub size: u64,
    #[serde(flatten)]
    pub kind: TypeKind,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum TypeKind {
    Signed,
    Unsigned,
    Bool,
    Char,
    /// A code point.
    Rune,
    Float(FloatFormat),
    Complex(FloatFormat),
    /// The numbers in `names` are cut to the type's size.
    Enum {
        signed: bool,
        flags: bool,
        names: Vec<(String, u64)>,
    },
    /// A pointer that is not followed.
    Address,
    Function,
    CString,
    /// The pointer at offset `at`. What is shown lies `skip` bytes beyond where it points.
    Pointer {
        to: TypeId,
        #[serde(default, skip_serializing_if = "is_default")]
        at: u64,
        #[serde(default, skip_serializing_if = "is_default")]
        skip: u64,
    },
    /// An array of characters. If it is `open` it is read as a C string, and a size of 0 sets no bound.
    /// `binary` ones are shown whole unless they look like text.
    Chars {
        open: bool,
        binary: bool,
    },
    Array {
        of: TypeId,
        len: Option<u64>,
    },
    /// Items of unknown number: the pointers up to a null one if it is `terminated`, and otherwise just the first.
    Run {
        of: TypeId,
        terminated: bool,
    },
    /// Items that lie in a row; text, if there is no `of`.
    Sequence {
        of: Option<TypeId>,
        extent: ArrayExtent,
    },
    /// Booleans packed eight to a byte.
    Bits {
        of: TypeId,
        data: Term,
        len: Term,
    },
    Collection(Collection),
    /// `cut` is set if it has more members than these.
    Struct {
        members: Vec<Member>,
        #[serde(default, skip_serializing_if = "is_default")]
        is_union: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        cut: bool,
    },
    Variants {
        tag: Term,
        variants: Vec<Variant>,
    },
    /// Shown as the one value that it holds.
    Wrapper {
        of: TypeId,
        at: u64,
    },
    /// `{...}`. So is any kind that a later version adds.
    #[serde(other)]
    Opaque,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Member {
    pub name: Arc<str>,
    pub ty: TypeId,
    pub at: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bits: Option<BitField>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Variant {
    /// `None` for the variant that holds when no other's tag matches.
    pub tag: Option<u64>,
    /// Without a name, it is shown as its one member.
    pub name: Option<String>,
    pub members: Vec<Member>,
}

/// A container whose items are scattered. The plan walks it, and emits the container's address in front of each key
/// and each value, so that reading a capture takes no knowledge of trees or hash tables.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Collection {
    /// `UNKNOWN_LEN` if it keeps no count. Its last item is then followed by one at address 0.
    pub len: Term,
    pub key: TypeId,
    pub value: Option<TypeId>,
    pub ordered: bool,
    #[serde(skip)]
    pub walk: Option<Walk>,
}

impl TypeKind {
    /// A value that has no contents, and is shown as this name.
    pub fn named(name: String) -> TypeKind {
        let only = Variant {
            tag: None,
            name: Some(name),
            members: Vec::new(),
        };
        TypeKind::Variants {
            tag: Term::Const(0),
            variants: vec![only],
        }
    }
}

/// All the bits of an integer of this many bytes, or of the low eight bytes of a wider one.
pub fn size_mask(size: u64) -> u64 {
    u64::MAX >> (64 - size.clamp(1, 8) * 8)
}

impl Type {
    /// Whether it makes sense only once it has been constructed.
    pub fn is_container(&self) -> bool {
        matches!(
            self.kind,
            TypeKind::Sequence { .. }
                | TypeKind::Bits { .. }
                | TypeKind::Collection(_)
                | TypeKind::Variants { .. }
        )
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A table that only grows, and whose entries never change.
#[derive(Default)]
pub struct Types(Vec<Type>);

impl Types {
    /// All types, by id. A trace stores the ones added since it last looked.
    pub fn all(&self) -> &[Type] {
        &self.0
    }

    pub fn push(&mut self, ty: Type) -> TypeId {
        self.0.push(ty);
        TypeId(self.0.len() as u32 - 1)
    }

    /// As `stap -L` writes it: `char const*`.
    pub fn name(&self, id: TypeId) -> String {
        self.get(id).name.clone()
    }

    pub fn size(&self, id: TypeId) -> u64 {
        self.get(id).size
    }

    /// The typedefs through which the type is reached, outermost first: `pid_t`, `__pid_t`.
    pub fn aliases(&self, id: TypeId) -> Vec<&str> {
        self.get(id).aliases.iter().map(String::as_str).collect()
    }

    /// An id from a damaged trace gives an opaque type.
    pub fn get(&self, id: TypeId) -> &Type {
        static UNKNOWN: Type = Type {
            name: String::new(),
            aliases: Vec::new(),
            size: 0,
            kind: TypeKind::Opaque,
        };
        self.0.get(id.0 as usize).unwrap_or(&UNKNOWN)
    }

    /// Whether a long sequence of this type is shown as text.
    pub fn is_byte(&self, id: TypeId) -> bool {
        matches!(
            self.get(id),
            Type {
                size: 1,
                kind: TypeKind::Char | TypeKind::Unsigned,
                ..
            }
        )
    }
}

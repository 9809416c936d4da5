//! The types that a trace stores. Their JSON is part of its format.
//!
//! A `Type` is a source type as seen to a given depth: it says what is shown of an object and nothing more. A struct
//! that lies too deep is `Opaque`, a pointer that is not followed has no target, and a known container has lost its
//! private members. So the planner and the decoder hold no policy, a type refers only to types with lower ids, and
//! the copies of one type in many units become one entry.

use crate::dwarf::{Extent, Term};
use serde::{Deserialize, Serialize};

/// A sequence of more bytes than this is text, so that it keeps a digest of the whole.
pub const MAX_LISTED_BYTES: u64 = 32;
pub const MAX_LISTED_BITS: u64 = 64;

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
    pub kind: Kind,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Kind {
    Signed,
    Unsigned,
    Bool,
    Char,
    /// A code point.
    Rune,
    Float(Floating),
    Complex(Floating),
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
        extent: Extent,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Floating {
    /// Bits of exponent, and of fraction: 11 and 52 in a `double`. The x87's format has 15 and 64.
    pub exponent: u8,
    pub fraction: u8,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub ty: TypeId,
    pub at: u64,
    /// For a bit-field: its first bit, counted from `at`, and its width.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bits: Option<(u8, u8)>,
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
    pub len: Term,
    pub key: TypeId,
    pub value: Option<TypeId>,
    pub ordered: bool,
    #[serde(skip)]
    pub walk: Option<Walk>,
}

/// How a plan finds the items of a collection. All numbers are offsets or sizes in bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Walk {
    /// Nodes that each point to the next.
    Chain {
        first: Term,
        next: u64,
        key: u64,
        value: u64,
    },
    /// A binary tree whose nodes know their parents.
    Tree {
        first: Term,
        parent: u64,
        left: u64,
        right: u64,
        key: u64,
        value: u64,
    },
    /// Control bytes, with the buckets below them in falling order.
    Swiss {
        control: Term,
        mask: Term,
        bucket: u64,
        key: u64,
        value: u64,
    },
    Ring {
        data: Term,
        head: Term,
        capacity: Term,
    },
    /// Blocks of `per_block` items, found through an array of pointers; the first `skip` items are unused.
    Blocks {
        blocks: Term,
        skip: Term,
        per_block: u64,
    },
    BTree(BTree),
    Buckets(Buckets),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BTree {
    pub root: Term,
    pub height: Term,
    pub parent: u64,
    pub index_in_parent: u64,
    pub len: u64,
    pub keys: u64,
    pub values: u64,
    pub edges: u64,
}

/// Go's table: buckets of eight entries, each with a byte that tells whether it is used.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Buckets {
    pub first: Term,
    pub log_count: Term,
    pub size: u64,
    pub keys: u64,
    pub values: u64,
    pub overflow: u64,
}

impl Type {
    /// Whether it makes sense only once it has been constructed.
    pub fn is_container(&self) -> bool {
        matches!(
            self.kind,
            Kind::Sequence { .. } | Kind::Bits { .. } | Kind::Collection(_) | Kind::Variants { .. }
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
            kind: Kind::Opaque,
        };
        self.0.get(id.0 as usize).unwrap_or(&UNKNOWN)
    }

    /// Whether a long sequence of this type is shown as text.
    pub fn is_byte(&self, id: TypeId) -> bool {
        matches!(
            self.get(id),
            Type {
                size: 1,
                kind: Kind::Char | Kind::Unsigned,
                ..
            }
        )
    }
}

//! Values, as structures that can be compared.

use super::types::TypeId;
use std::sync::Arc;

/// A member of a struct. Its name is shared with the type, since a struct may be decoded millions of times.
pub type Field = (Arc<str>, Value);

/// `Display` writes it in SystemTap's syntax, with the target's text escaped.
#[derive(Clone, Debug, PartialEq)]
pub struct Value {
    pub ty: TypeId,
    pub data: Data,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Data {
    Absent(Absence),
    Signed(i128),
    Unsigned(u128),
    Bool(bool),
    Char(u32),
    Float(f64),
    /// A scalar that is compared by its text: a `long double`, a complex number, `nullopt`.
    Literal(String),
    /// `name` is an enumerator, or flags joined by `|`.
    Enum {
        number: i128,
        name: Option<String>,
    },
    /// `target` is what it points at, where that was followed. At `Depth::Raw` every number is one of these.
    Pointer {
        addr: u64,
        target: Option<Box<Value>>,
    },
    Function {
        addr: u64,
        name: Option<String>,
    },
    /// `addr` is where the text lies if it was reached through a pointer; `rest` is set if `bytes` is not all of it.
    Text {
        addr: Option<u64>,
        bytes: Vec<u8>,
        rest: Option<Rest>,
    },
    /// Also a tuple, whose fields are numbered, or one variant of a Rust enum, which `name` then names. A field with
    /// no name is an anonymous union or, if it is `CutShort`, stands for all the fields that were left out.
    Struct {
        name: Option<String>,
        is_union: bool,
        fields: Vec<Field>,
    },
    /// `len` may exceed the items that were captured, and may be `UNKNOWN_LEN`.
    List {
        items: Vec<Value>,
        len: u64,
    },
    /// In a set, every value is a struct with no fields.
    Map {
        entries: Vec<(Value, Value)>,
        len: u64,
        ordered: bool,
    },
}

/// Why there is no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Absence {
    OptimisedOut,
    Unreadable {
        addr: u64,
    },
    /// Beyond the bounds of the capture: deeper or longer than was asked for.
    CutShort,
    /// In a register that the engine cannot read.
    NotCaptured,
}

/// What is known of a text that is longer than what was captured of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    Digest { len: u64, hash: u64 },
    Unknown,
}

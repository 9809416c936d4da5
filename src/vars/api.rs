//! What the rest of the program asks about variables.

use super::plan::{Arithmetic, Plan};
use crate::code::Reg;
use crate::dwarf::{Module, Place};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TypeId(pub u32);

/// One type, free of gimli, so that a trace can store it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Type {}

/// A table that only grows, and whose entries never change once a `Planner` call has returned.
#[derive(Default)]
pub struct Types {}

impl Types {
    /// All types, by id. A trace stores the ones added since it last looked.
    pub fn all(&self) -> &[Type] {
        todo!()
    }
    pub fn push(&mut self, _ty: Type) -> TypeId {
        todo!()
    }
    /// As `stap -L` writes it: `char const*`.
    pub fn name(&self, _id: TypeId) -> String {
        todo!()
    }
    /// The typedefs through which the type is reached, outermost first: `pid_t`, `__pid_t`.
    pub fn aliases(&self, _id: TypeId) -> Vec<&str> {
        todo!()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Depth {
    /// `$$vars`: numbers in hex, and nothing followed.
    Raw,
    /// `$$vars$`
    Flat,
    /// `$$vars$$`
    Deep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Group {
    /// Parameters and locals; at a mark, its arguments.
    Vars,
    Parms,
    Locals,
    Return,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Parameter,
    Local,
    Static,
    Return,
}

/// A variable at one place, with all that is needed to turn a capture into its value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Variable {
    pub name: String,
    pub ty: TypeId,
    pub role: Role,
    /// The line that declares it; 0 if unknown.
    pub line: u32,
}

/// The capture of one hit, and what else is known when it is read.
pub trait Captured {
    /// The chunks of the slot with this index in the site's plan.
    fn slot(&self, index: usize) -> &[u64];
    /// The slot that `Planner::entry_slot` added at the entry of this frame, if that was seen.
    fn entry_slot(&self) -> Option<&[u64]>;
    /// The symbol around an address of the process, and the offset into it.
    fn symbol(&self, addr: u64) -> Option<(&str, u64)>;
}

impl Variable {
    pub fn value(&self, _types: &Types, _captured: &dyn Captured) -> Value {
        todo!()
    }
    /// The slots of the site's plan on which its value depends.
    pub fn slots(&self) -> Vec<usize> {
        todo!()
    }
}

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
    /// `name` is an enumerator, or flags joined by `|`.
    Enum {
        number: i128,
        name: Option<String>,
    },
    /// `target` is what it points at, where that was followed.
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
    /// Also a tuple, or one variant of a Rust enum, which `name` then names.
    Struct {
        name: Option<String>,
        is_union: bool,
        fields: Vec<(String, Value)>,
    },
    /// `len` may exceed the items that were captured.
    List {
        items: Vec<Value>,
        len: u64,
    },
    Map {
        entries: Vec<(Value, Value)>,
        len: u64,
        ordered: bool,
    },
}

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    Digest { len: u64, hash: u64 },
    Unknown,
}

impl std::fmt::Display for Value {
    fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        todo!()
    }
}

/// What a script reads from the target.
#[derive(Clone, Debug, PartialEq)]
pub enum Expr {
    /// `$name`, `$return`, `$arg1`
    Variable(String),
    /// `@var("name@file.c")`
    Global {
        name: String,
        file: Option<String>,
    },
    /// `@cast(value, "type")`: a pointer to that type.
    Cast {
        value: Box<Expr>,
        ty: String,
    },
    Member(Box<Expr>, String),
    Index(Box<Expr>, Box<Expr>),
    AddressOf(Box<Expr>),
    Const(i64),
    /// `plan::Operand::Input`
    Input(u8),
    Register(Reg),
    Compute(Arithmetic, Box<Expr>, Box<Expr>),
    /// `user_int32(addr)` and its kin.
    Load {
        addr: Box<Expr>,
        size: u8,
        signed: bool,
    },
}

/// The form in which an `Expr` is wanted.
#[derive(Clone, Debug, PartialEq)]
pub enum Want {
    /// A 64-bit number: an integer, or a pointer's address.
    Number,
    /// `$x$` and `$x$$`
    Value(Depth),
    /// The C string at that address, as `Data::Text`.
    String { max: u16 },
    /// That many bytes at that address, as `Data::Text`.
    Bytes { len: Expr, max: u32 },
}

#[derive(Debug, thiserror::Error)]
pub enum ExprError {}

/// Turns DWARF into plans, and collects the types that it meets.
#[derive(Default)]
pub struct Planner {}

impl Planner {
    pub fn types(&self) -> &Types {
        todo!()
    }

    /// The variables at a place, in SystemTap's order. Their reads are added to `plan`, which all places at one
    /// address share.
    pub fn variables(
        &mut self,
        _module: &Module,
        _place: &Place,
        _group: Group,
        _depth: Depth,
        _plan: &mut Plan,
    ) -> Vec<Variable> {
        todo!()
    }

    /// `types_from` is the module in which `@cast` and `@var` look.
    pub fn expression(
        &mut self,
        _module: &Module,
        _place: &Place,
        _types_from: &Module,
        _expr: &Expr,
        _want: &Want,
        _plan: &mut Plan,
    ) -> Result<Variable, ExprError> {
        todo!()
    }

    /// For the plan at a function's entry: if later places may ask for entry values, adds the slot that has them
    /// and returns its index.
    pub fn entry_slot(&mut self, _module: &Module, _entry: crate::code::LinkAddr, _plan: &mut Plan) -> Option<usize> {
        todo!()
    }

    /// For `-L`: the names and type names of the variables that have a location at the place.
    pub fn listing(&mut self, _module: &Module, _place: &Place) -> Vec<(String, String)> {
        todo!()
    }
}

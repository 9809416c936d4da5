//! What scripts read from the target: `$p->next->name[2]`, `@cast`, `@var` and `user_*`.

use super::ops::Arithmetic;
use crate::arch::Reg;
use crate::vars::lower::Depth;

/// Steps in one expression. Each load is planned with all those before it, so the ops grow with the
/// square of this.
pub(super) const MAX_STEPS: u32 = 64;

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
    /// A 64-bit number, as `Data::Signed`: an integer, a pointer's address, or the bits of a `double`.
    Number,
    /// `$x$` and `$x$$`
    Value(Depth),
    /// The C string at that address, as `Data::Text`.
    String { max: u16 },
    /// That many bytes at that address, as `Data::Text`.
    Bytes { len: Expr, max: u32 },
}

#[derive(Debug, thiserror::Error)]
pub enum ExprError {
    #[error(
        "there is no variable ${name} here; {}",
        alternatives("those in scope are", known)
    )]
    NoVariable { name: String, known: Vec<String> },
    #[error(
        "${name} has been optimised out here; probe another line, guard it with @defined, or build with -O0"
    )]
    OptimisedOut { name: String },
    #[error(
        "$return has a value only in a .return probe on a function that has a result and debug info"
    )]
    NoResult,
    #[error("the debug info of {module} has no variable {name}; check its name and its file")]
    NoGlobal { name: String, module: String },
    #[error("{name} is in {module}, and can only be read from a probe in that file")]
    Elsewhere { name: String, module: String },
    #[error(
        "the debug info of {module} defines no type {name}; name a file that does as the third argument of @cast"
    )]
    NoType { name: String, module: String },
    #[error("{ty} has no member {name}; {}", alternatives("it has", known))]
    NoMember {
        ty: String,
        name: String,
        known: Vec<String>,
    },
    #[error(
        "{ty} is not a struct or a pointer to one, so it has no member {name}; use @cast to give it a type"
    )]
    NotStruct { ty: String, name: String },
    #[error("{ty} cannot be indexed; use @cast to give it a type")]
    NotArray { ty: String },
    #[error(
        "{ty} is not a number; pick a member with ->, take its address with &, or print it with a $ after it"
    )]
    NotNumber { ty: String },
    #[error("it is not in memory here, so it has no address")]
    NoAddress,
    #[error("it has more than {MAX_STEPS} steps; keep a part of it in a variable")]
    TooLong,
}

fn alternatives(introduction: &str, known: &[String]) -> String {
    if known.is_empty() {
        "none is known".into()
    } else {
        format!("{introduction} {}", known.join(", "))
    }
}

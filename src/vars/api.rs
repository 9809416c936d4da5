//! What the rest of the program asks about variables.

use super::plan::{Arithmetic, Plan};
use super::{Types, Variable};
use crate::code::Reg;
use crate::dwarf::{Module, Place};
use serde::{Deserialize, Serialize};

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

    pub fn free_expression(
        &mut self,
        _types_from: &Module,
        _expr: &Expr,
        _want: &Want,
        _plan: &mut Plan,
    ) -> Result<Variable, ExprError> {
        todo!()
    }

    pub fn use_loader(&mut self, _loader: crate::dwarf::Loader) {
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

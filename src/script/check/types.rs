//! Type inference by unification.
//!
//! Each variable and expression has a `TypeVar`. Those that must have the same type are joined into
//! a set, as in the union-find algorithm. A set that has a type also remembers where it got it, so
//! that a mismatch can point at both places.

use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::value::{ScriptType, ScriptValue};

#[derive(Clone, Copy, PartialEq)]
pub struct TypeVar(usize);

enum Inferred {
    SameAs(TypeVar),
    /// `rank` is the length of the longest chain of `SameAs` that leads here.
    Unknown {
        rank: u8,
    },
    Known(TypeOrigin),
}

/// A type, and the code that gave it to a set.
#[derive(Clone, Copy)]
struct TypeOrigin {
    ty: ScriptType,
    span: Span,
}

#[derive(Default)]
pub struct TypeInference(Vec<Inferred>);

impl TypeInference {
    fn add(&mut self, entry: Inferred) -> TypeVar {
        self.0.push(entry);
        TypeVar(self.0.len() - 1)
    }

    pub fn unknown(&mut self) -> TypeVar {
        self.add(Inferred::Unknown { rank: 0 })
    }

    pub fn known(&mut self, ty: ScriptType, span: Span) -> TypeVar {
        self.add(Inferred::Known(TypeOrigin { ty, span }))
    }

    fn root(&self, mut var: TypeVar) -> TypeVar {
        while let Inferred::SameAs(other) = self.0[var.0] {
            var = other;
        }
        var
    }

    fn origin(&self, var: TypeVar) -> Option<TypeOrigin> {
        match self.0[self.root(var).0] {
            Inferred::Known(origin) => Some(origin),
            _ => None,
        }
    }

    /// The type, if it is known by now.
    pub fn of(&self, var: TypeVar) -> Option<ScriptType> {
        Some(self.origin(var)?.ty)
    }

    /// The first value of a variable of this type. One whose type is still unknown is a number.
    pub fn zero(&self, var: TypeVar) -> ScriptValue {
        self.of(var).unwrap_or(ScriptType::Long).zero()
    }

    /// Makes the expression at `span` have this type, or fails.
    pub fn require(&mut self, found: TypeVar, wanted: ScriptType, span: Span) -> Result<()> {
        let wanted = self.known(wanted, span);
        self.unify(found, wanted, span)
    }

    fn rank(&self, root: TypeVar) -> u8 {
        match self.0[root.0] {
            Inferred::Unknown { rank } => rank,
            _ => 0,
        }
    }

    /// Joins two sets of unknown type. The one of lower rank goes under the other, which keeps all
    /// chains short.
    fn join(&mut self, one: TypeVar, other: TypeVar) {
        let (lower, higher) = if self.rank(one) < self.rank(other) {
            (one, other)
        } else {
            (other, one)
        };
        let rank = self.rank(higher).max(self.rank(lower) + 1);
        self.0[lower.0] = Inferred::SameAs(higher);
        self.0[higher.0] = Inferred::Unknown { rank };
    }

    /// Makes two types the same, or fails. `found` is the type of the expression at `span`.
    pub fn unify(&mut self, found: TypeVar, wanted: TypeVar, span: Span) -> Result<()> {
        let found = self.root(found);
        let wanted = self.root(wanted);
        match (self.origin(found), self.origin(wanted)) {
            _ if found == wanted => {}
            (None, None) => self.join(found, wanted),
            (None, _) => self.0[found.0] = Inferred::SameAs(wanted),
            (_, None) => self.0[wanted.0] = Inferred::SameAs(found),
            (Some(found), Some(wanted)) if found.ty != wanted.ty => {
                return Err(mismatch(found, wanted, span));
            }
            _ => {}
        }
        Ok(())
    }
}

fn mismatch(found: TypeOrigin, wanted: TypeOrigin, span: Span) -> Diagnostic {
    let message = format!(
        "type mismatch: expected {}, found {}",
        wanted.ty.noun(),
        found.ty.noun()
    );
    let help = match (found.ty, wanted.ty) {
        (ScriptType::Long, ScriptType::Text) => {
            "`sprint(n)` writes a number out; `user_string(p)` reads the string at an address"
        }
        (ScriptType::Text, ScriptType::Long) => {
            "`strtol(s, 10)` reads a number from a string; `.` joins strings"
        }
        _ => "a function that returns nothing can only be a statement",
    };
    let error = Diagnostic::semantic(span, message).help(help);
    for origin in [wanted, found] {
        if !origin.span.overlaps(span) {
            return error.related(origin.span, format!("this made it {}", origin.ty.noun()));
        }
    }
    error
}

//! Type inference: sets of things that must have one type, each remembering where it got it.

use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::value::{Type, Value};

#[derive(Clone, Copy, PartialEq)]
pub struct TypeVar(usize);

enum Entry {
    SameAs(TypeVar),
    /// With the length of the longest chain that leads here.
    Unknown(u8),
    Known(Type, Span),
}

#[derive(Default)]
pub struct Types(Vec<Entry>);

impl Types {
    fn add(&mut self, entry: Entry) -> TypeVar {
        self.0.push(entry);
        TypeVar(self.0.len() - 1)
    }

    pub fn unknown(&mut self) -> TypeVar {
        self.add(Entry::Unknown(0))
    }

    pub fn known(&mut self, ty: Type, span: Span) -> TypeVar {
        self.add(Entry::Known(ty, span))
    }

    pub fn of_value(&mut self, value: &Value, span: Span) -> TypeVar {
        self.known(
            if matches!(value, Value::Long(_)) {
                Type::Long
            } else {
                Type::Text
            },
            span,
        )
    }

    fn root(&self, mut var: TypeVar) -> TypeVar {
        while let Entry::SameAs(other) = self.0[var.0] {
            var = other;
        }
        var
    }

    fn origin(&self, var: TypeVar) -> Option<(Type, Span)> {
        if let Entry::Known(ty, span) = self.0[self.root(var).0] {
            Some((ty, span))
        } else {
            None
        }
    }

    pub fn of(&self, var: TypeVar) -> Option<Type> {
        self.origin(var).map(|(ty, _)| ty)
    }

    /// What nothing constrains is a number.
    pub fn zero(&self, var: TypeVar) -> Value {
        self.of(var).unwrap_or(Type::Long).zero()
    }

    pub fn require(&mut self, found: TypeVar, wanted: Type, span: Span) -> Result<()> {
        let wanted = self.known(wanted, span);
        self.unify(found, wanted, span)
    }

    /// The shorter chains are made longer, which keeps all of them short.
    fn join(&mut self, one: TypeVar, other: TypeVar) {
        let mut both = [one, other].map(|var| {
            (
                if let Entry::Unknown(len) = self.0[var.0] {
                    len
                } else {
                    0
                },
                var.0,
            )
        });
        both.sort_unstable();
        let [(short, joining), (long, root)] = both;
        self.0[joining] = Entry::SameAs(TypeVar(root));
        self.0[root] = Entry::Unknown(long.max(short + 1));
    }

    /// `found` is the type of the expression at `span`.
    pub fn unify(&mut self, found: TypeVar, wanted: TypeVar, span: Span) -> Result<()> {
        let (found, wanted) = (self.root(found), self.root(wanted));
        match (self.origin(found), self.origin(wanted)) {
            _ if found == wanted => {}
            (None, None) => self.join(found, wanted),
            (None, _) => self.0[found.0] = Entry::SameAs(wanted),
            (_, None) => self.0[wanted.0] = Entry::SameAs(found),
            (Some(found), Some(wanted)) if found.0 != wanted.0 => {
                return Err(mismatch(found, wanted, span));
            }
            _ => {}
        }
        Ok(())
    }
}

fn mismatch(found: (Type, Span), wanted: (Type, Span), span: Span) -> Diagnostic {
    let message = format!(
        "type mismatch: expected {}, found {}",
        wanted.0.noun(),
        found.0.noun()
    );
    let error = Diagnostic::semantic(span, message).help(match (found.0, wanted.0) {
        (Type::Long, Type::Text) => {
            "`sprint(n)` writes a number out; `user_string(p)` reads the string at an address"
        }
        (Type::Text, Type::Long) => {
            "`strtol(s, 10)` reads a number from a string; `.` joins strings"
        }
        _ => "a function that returns nothing can only be a statement",
    });
    let elsewhere = |(_, at): &(Type, Span)| {
        at.source != span.source || at.end <= span.start || at.start >= span.end
    };
    match [wanted, found].into_iter().find(elsewhere) {
        Some((ty, at)) => error.related(at, format!("this made it {}", ty.noun())),
        None => error,
    }
}

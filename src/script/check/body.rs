//! The checking of one function or handler: what the names in it mean.
//!
//! `statement`, `expression`, `call` and `target` add the methods that check each kind of code.

use super::checker::{Checker, GlobalUse, KeyTypes};
use super::declarations::declared_twice;
use super::types::TypeVar;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::front::ast::Identifier;
use crate::script::program::Storage;
use indexmap::IndexMap;
use std::rc::Rc;

/// By name, in the order of their slots.
pub type Locals = IndexMap<Rc<str>, Local>;

pub struct Local {
    pub ty: TypeVar,
    /// Its first mention.
    pub span: Span,
    pub is_assigned: bool,
}

/// What a mention of a variable does with it.
#[derive(Clone, Copy, PartialEq)]
pub enum Usage {
    Read,
    Write,
    Both,
}

pub struct BodyChecker<'c, 'a> {
    pub checker: &'c mut Checker<'a>,
    /// The file whose private names are in sight.
    pub file: usize,
    pub locals: Locals,
    /// What a function returns; `None` in a handler.
    pub result: Option<TypeVar>,
    /// How many loops are around the statement that is being checked.
    pub open_loops: usize,
}

impl<'c, 'a> BodyChecker<'c, 'a> {
    pub fn new(
        checker: &'c mut Checker<'a>,
        file: usize,
        result: Option<TypeVar>,
    ) -> BodyChecker<'c, 'a> {
        BodyChecker {
            checker,
            file,
            locals: Locals::new(),
            result,
            open_loops: 0,
        }
    }

    pub fn declare_parameter(&mut self, name: &Identifier, ty: TypeVar) -> Result<()> {
        if self.locals.contains_key(&name.text) {
            return Err(declared_twice(name));
        }
        self.locals.insert(
            name.text.clone(),
            Local {
                ty,
                span: name.span,
                is_assigned: true,
            },
        );
        Ok(())
    }

    /// A local, unless there is a global of that name and no parameter.
    pub fn scalar(
        &mut self,
        name: &Rc<str>,
        span: Span,
        usage: Usage,
    ) -> Result<(Storage, TypeVar)> {
        if let Some(global) = self.visible_global(name, usage) {
            self.key_types(global, 0, span)?;
            return Ok((Storage::Global(global), self.value_type(global, span)?));
        }
        let entry = self.locals.entry(name.clone());
        let index = entry.index();
        let local = entry.or_insert_with(|| Local {
            ty: self.checker.types.unknown(),
            span,
            is_assigned: false,
        });
        local.is_assigned |= usage != Usage::Read;
        Ok((Storage::Local(index), local.ty))
    }

    /// The global that a name means here, unless it means a local or nothing.
    pub fn visible_global(&mut self, name: &str, usage: Usage) -> Option<usize> {
        if self.locals.contains_key(name) {
            return None;
        }
        let index = self.checker.use_global(self.file, name)?;
        let global = &mut self.checker.globals[index];
        global.is_read |= usage != Usage::Write;
        global.is_written |= usage != Usage::Read;
        Some(index)
    }

    /// The name of an array or an aggregate, which only a global can be.
    pub fn global(&mut self, name: &str, span: Span, usage: Usage) -> Result<usize> {
        if let Some(index) = self.visible_global(name, usage) {
            return Ok(index);
        }
        let message = format!("`{name}` is not a global, as arrays and aggregates must be");
        Err(Diagnostic::semantic(span, message)
            .help(format!("declare it outside any probe: `global {name}`"))
            .suggest(name, self.checker.declarations.globals.keys().copied()))
    }

    /// The types of the keys of a global that is used with `count` of them.
    pub fn key_types(&mut self, global: usize, count: usize, span: Span) -> Result<Vec<TypeVar>> {
        let Checker { globals, types, .. } = &mut *self.checker;
        let GlobalUse { declared, keys, .. } = &mut globals[global];
        let shape = |count| match count {
            0 => "a scalar".to_owned(),
            1 => "an array with 1 key".to_owned(),
            _ => format!("an array with {count} keys"),
        };
        let conflict = |other: Span, label: String| {
            Diagnostic::semantic(
                span,
                format!("`{}` is used as {} here", declared.name.text, shape(count)),
            )
            .related(other, label)
            .help("a global has the same number of keys everywhere")
        };
        if count == 0 && (declared.wraps || declared.capacity.is_some()) {
            return Err(conflict(
                declared.name.span,
                "but it is declared as an array".into(),
            ));
        }
        let keys = keys.get_or_insert_with(|| KeyTypes {
            types: (0..count).map(|_| types.unknown()).collect(),
            first_use: span,
        });
        if keys.types.len() != count {
            let label = format!("but as {} here", shape(keys.types.len()));
            return Err(conflict(keys.first_use, label));
        }
        Ok(keys.types.clone())
    }

    /// The type of a global that is used as a plain number or string.
    pub fn value_type(&mut self, global: usize, span: Span) -> Result<TypeVar> {
        let global = &mut self.checker.globals[global];
        global.as_value.get_or_insert(span);
        global.check_kind()?;
        Ok(global.value)
    }

    pub fn use_as_aggregate(&mut self, global: usize, span: Span) -> Result<()> {
        let global = &mut self.checker.globals[global];
        global.as_aggregate.get_or_insert(span);
        global.check_kind()
    }
}

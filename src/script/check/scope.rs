//! What names mean: locals, globals and functions, and what has been learnt of each.

use super::Checker;
use super::types::TypeVar;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::program::{Shape, Slot};
use crate::script::syntax::ast;
use crate::script::value::Value;
use indexmap::IndexMap;
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// Every global and function of every file, with the index of its file.
pub struct Declarations<'a> {
    globals: FxHashMap<&'a str, Vec<(usize, &'a ast::Global)>>,
    pub functions: FxHashMap<&'a str, Vec<(usize, &'a ast::Function)>>,
}

impl<'a> Declarations<'a> {
    pub fn of(files: &'a [ast::File]) -> Result<Declarations<'a>> {
        let mut all = Declarations {
            globals: FxHashMap::default(),
            functions: FxHashMap::default(),
        };
        for (index, file) in files.iter().enumerate() {
            for global in &file.globals {
                let namesakes = all.globals.entry(&global.name.text).or_default();
                if let Some((_, first)) = namesakes.iter().find(|(file, _)| *file == index) {
                    return Err(declared_twice(&global.name)
                        .related(first.name.span, "first declared here"));
                }
                namesakes.push((index, global));
            }
            for function in &file.functions {
                all.functions
                    .entry(&function.name.text)
                    .or_default()
                    .push((index, function));
            }
        }
        Ok(all)
    }
}

fn declared_twice(name: &ast::Name) -> Diagnostic {
    Diagnostic::semantic(name.span, format!("`{}` is declared twice", name.text))
        .help("rename or remove one")
}

pub struct GlobalUse<'a> {
    pub file: usize,
    pub declared: &'a ast::Global,
    pub initial: Option<Value>,
    pub value: TypeVar,
    /// The types of its keys, of which a scalar has none, and the use that fixed their number.
    pub keys: Option<(Vec<TypeVar>, Span)>,
    pub as_value: Option<Span>,
    pub as_aggregate: Option<Span>,
    pub histogram: Option<(Shape, Span)>,
    pub is_read: bool,
    pub is_written: bool,
}

pub struct Signature<'a> {
    pub file: usize,
    pub declared: &'a ast::Function,
    pub parameters: Vec<TypeVar>,
    pub result: TypeVar,
    pub successor: Option<usize>,
}

/// By name, in the order of their slots.
pub type Locals = IndexMap<Rc<str>, Local>;

pub struct Local {
    pub ty: TypeVar,
    /// Its first mention.
    pub span: Span,
    pub is_assigned: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Usage {
    Read,
    Write,
    Both,
}

impl<'a> Checker<'a> {
    pub fn use_file(&mut self, file: usize) {
        if !self.used_files.contains(&file) {
            self.used_files.push(file);
        }
    }

    /// The global that `name` means in `file`.
    fn global(&mut self, file: usize, name: &str) -> Option<usize> {
        let namesakes = self.declarations.globals.get(name)?;
        let own = namesakes.iter().find(|(owner, _)| *owner == file);
        // A library's locals must not turn into globals because a script happens to use their names.
        let shared = || {
            namesakes
                .iter()
                .find(|(owner, global)| !global.private && *owner != 0)
        };
        let &(owner, declared) = own.or_else(shared)?;
        let index = *self
            .global_indices
            .entry(declared)
            .or_insert(self.globals.len());
        if index < self.globals.len() {
            return Some(index);
        }
        self.use_file(owner);
        let (span, initial) = (declared.name.span, declared.initial.clone());
        self.globals.push(GlobalUse {
            file: owner,
            declared,
            value: match &initial {
                Some(initial) => self.types.of_value(initial, span),
                None => self.types.unknown(),
            },
            keys: initial.as_ref().map(|_| (Vec::new(), span)),
            as_value: initial.as_ref().map(|_| span),
            initial,
            as_aggregate: None,
            histogram: None,
            is_read: false,
            is_written: false,
        });
        Some(index)
    }

    /// The first of the overloads that a call in `file` runs. They share their types.
    pub fn overloads(
        &mut self,
        file: usize,
        name: &ast::Name,
        arity: usize,
    ) -> Result<Option<usize>> {
        let mut found = self
            .declarations
            .functions
            .get(&*name.text)
            .cloned()
            .unwrap_or_default();
        self.budget.spend(found.len(), name.span)?;
        found.retain(|(owner, function)| {
            function.parameters.len() == arity && (!function.private || *owner == file)
        });
        found.sort_by_key(|(owner, function)| {
            (
                !function.private,
                function.priority.unwrap_or(i64::from(*owner != 0)),
            )
        });
        let Some(&(_, first)) = found.first() else {
            return Ok(None);
        };
        let start = *self
            .signature_indices
            .entry(first)
            .or_insert(self.signatures.len());
        if start < self.signatures.len() {
            return Ok(Some(start));
        }
        let parameters: Vec<_> = (0..arity).map(|_| self.types.unknown()).collect();
        let result = self.types.unknown();
        for (index, &(owner, declared)) in found.iter().enumerate() {
            self.use_file(owner);
            let annotations = declared.parameters.iter().map(|(name, ty)| (name, *ty));
            let annotations = annotations.chain([(&declared.name, declared.returns)]);
            for ((name, annotation), &var) in annotations.zip(parameters.iter().chain([&result])) {
                annotation
                    .map(|ty| self.types.require(var, ty, name.span))
                    .transpose()?;
            }
            let successor = (index + 1 < found.len()).then_some(start + index + 1);
            self.signatures.push(Signature {
                file: owner,
                declared,
                parameters: parameters.clone(),
                result,
                successor,
            });
        }
        Ok(Some(start))
    }
}

/// The checking of one function or handler.
pub struct Body<'c, 'a> {
    pub checker: &'c mut Checker<'a>,
    /// The file whose private names are in sight.
    pub file: usize,
    pub locals: Locals,
    /// What a function returns; `None` in a handler.
    pub result: Option<TypeVar>,
    pub open_loops: usize,
}

impl<'c, 'a> Body<'c, 'a> {
    pub fn new(checker: &'c mut Checker<'a>, file: usize, result: Option<TypeVar>) -> Body<'c, 'a> {
        Body {
            checker,
            file,
            locals: Locals::new(),
            result,
            open_loops: 0,
        }
    }

    pub fn declare_parameter(&mut self, name: &ast::Name, ty: TypeVar) -> Result<()> {
        let earlier = self.locals.insert(
            name.text.clone(),
            Local {
                ty,
                span: name.span,
                is_assigned: true,
            },
        );
        earlier.map_or(Ok(()), |_| Err(declared_twice(name)))
    }

    /// A local, unless there is a global of that name and no parameter.
    pub fn scalar(&mut self, name: &Rc<str>, span: Span, usage: Usage) -> Result<(Slot, TypeVar)> {
        if let Some(global) = self.visible_global(name, usage) {
            self.key_types(global, 0, span)?;
            return Ok((Slot::Global(global), self.value_type(global, span)?));
        }
        let entry = self.locals.entry(name.clone());
        let index = entry.index();
        let local = entry.or_insert_with(|| Local {
            ty: self.checker.types.unknown(),
            span,
            is_assigned: false,
        });
        local.is_assigned |= usage != Usage::Read;
        Ok((Slot::Local(index), local.ty))
    }

    pub fn visible_global(&mut self, name: &str, usage: Usage) -> Option<usize> {
        let index = if self.locals.contains_key(name) {
            None
        } else {
            self.checker.global(self.file, name)
        }?;
        let global = &mut self.checker.globals[index];
        global.is_read |= usage != Usage::Write;
        global.is_written |= usage != Usage::Read;
        Some(index)
    }

    /// The name of an array or an aggregate, which only a global can be.
    pub fn global(&mut self, name: &str, span: Span, usage: Usage) -> Result<usize> {
        self.visible_global(name, usage).ok_or_else(|| {
            Diagnostic::semantic(
                span,
                format!("`{name}` is not a global, as arrays and aggregates must be"),
            )
            .help(format!("declare it outside any probe: `global {name}`"))
            .suggest(name, self.checker.declarations.globals.keys().copied())
        })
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
        let (keys, first) =
            keys.get_or_insert_with(|| ((0..count).map(|_| types.unknown()).collect(), span));
        if keys.len() != count {
            return Err(conflict(
                *first,
                format!("but as {} here", shape(keys.len())),
            ));
        }
        Ok(keys.clone())
    }

    /// The type of a global that is used as a plain number or string.
    pub fn value_type(&mut self, global: usize, span: Span) -> Result<TypeVar> {
        let global = &mut self.checker.globals[global];
        global.as_value.get_or_insert(span);
        global.check_kind().map(|()| global.value)
    }

    pub fn use_as_aggregate(&mut self, global: usize, span: Span) -> Result<()> {
        let global = &mut self.checker.globals[global];
        global.as_aggregate.get_or_insert(span);
        global.check_kind()
    }
}

impl GlobalUse<'_> {
    fn check_kind(&self) -> Result<()> {
        let (Some(plain), Some(aggregate)) = (self.as_value, self.as_aggregate) else {
            return Ok(());
        };
        let name = &self.declared.name.text;
        Err(Diagnostic::semantic(plain, format!("type mismatch: `{name}` is used as a plain value here"))
            .related(aggregate, "but as an aggregate here")
            .help("add to an aggregate with `<<<`, and read it with `@count`, `@sum`, `@min`, `@max` or `@avg`"))
    }
}

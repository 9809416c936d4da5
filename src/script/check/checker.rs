//! What has been learnt of the whole script so far: which files, globals and functions are in use,
//! and with what types.

use super::budget::Budget;
use super::declarations::{Declarations, InFile, SCRIPT_FILE};
use super::pattern::PatternCache;
use super::types::{TypeInference, TypeVar};
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::dialect::Dialect;
use crate::script::front::ast::{FunctionDeclaration, GlobalDeclaration, Identifier, ScriptFile};
use crate::script::limits::ScriptLimits;
use crate::script::program::HistogramShape;
use crate::script::value::ScriptValue;
use rustc_hash::{FxHashMap, FxHashSet};

pub struct Checker<'a> {
    pub files: &'a [ScriptFile],
    pub declarations: Declarations<'a>,
    /// The files whose probes are part of the script, in the order of their first use.
    pub used_files: Vec<usize>,
    pub budget: Budget,
    pub limits: ScriptLimits,
    pub dialect: &'a Dialect,
    pub types: TypeInference,
    /// The calls of functions whose results are used, each with the type of its result.
    pub used_results: Vec<(TypeVar, Span)>,
    /// The globals that are used, in the order of their first use.
    pub globals: Vec<GlobalUse<'a>>,
    global_indices: FxHashMap<*const GlobalDeclaration, usize>,
    /// The functions that are called. The overloads of one name follow each other.
    pub signatures: Vec<Signature<'a>>,
    /// By the first of the overloads.
    signature_indices: FxHashMap<*const FunctionDeclaration, usize>,
    pub patterns: PatternCache,
    /// The unassigned locals that were warned of. A handler is checked once for each of its points,
    /// and would say the same again.
    pub unassigned: FxHashSet<Span>,
    pub warnings: &'a mut Vec<Diagnostic>,
}

/// How a global is used. Each span is the first such use, for the message if another conflicts.
pub struct GlobalUse<'a> {
    pub file: usize,
    pub declared: &'a GlobalDeclaration,
    pub initial: Option<ScriptValue>,
    pub value: TypeVar,
    pub keys: Option<KeyTypes>,
    pub as_value: Option<Span>,
    pub as_aggregate: Option<Span>,
    pub histogram: Option<(HistogramShape, Span)>,
    pub is_read: bool,
    pub is_written: bool,
}

pub struct KeyTypes {
    /// A scalar has none.
    pub types: Vec<TypeVar>,
    /// The use that fixed their number.
    pub first_use: Span,
}

/// A function that is called.
#[derive(Clone)]
pub struct Signature<'a> {
    pub file: usize,
    pub declared: &'a FunctionDeclaration,
    pub parameters: Vec<TypeVar>,
    pub result: TypeVar,
    /// The overload to which `next` passes on.
    pub successor: Option<usize>,
}

impl<'a> Checker<'a> {
    pub fn new(
        files: &'a [ScriptFile],
        limits: ScriptLimits,
        dialect: &'a Dialect,
        warnings: &'a mut Vec<Diagnostic>,
    ) -> Result<Checker<'a>> {
        Ok(Checker {
            files,
            declarations: Declarations::of(files)?,
            used_files: vec![SCRIPT_FILE],
            budget: Budget::default(),
            limits,
            dialect,
            used_results: Vec::new(),
            types: TypeInference::default(),
            globals: Vec::new(),
            global_indices: FxHashMap::default(),
            signatures: Vec::new(),
            signature_indices: FxHashMap::default(),
            patterns: PatternCache::default(),
            unassigned: FxHashSet::default(),
            warnings,
        })
    }

    /// Makes a file's probes part of the script.
    pub fn use_file(&mut self, file: usize) {
        if !self.used_files.contains(&file) {
            self.used_files.push(file);
        }
    }

    pub fn is_used(&self, global: &GlobalDeclaration) -> bool {
        self.global_indices
            .contains_key(&std::ptr::from_ref(global))
    }

    /// The index of the global that `name` means in `file`, if it means one.
    pub fn use_global(&mut self, file: usize, name: &str) -> Option<usize> {
        let InFile {
            file: owner,
            item: declared,
        } = self.declarations.global(file, name)?;
        if let Some(&index) = self.global_indices.get(&std::ptr::from_ref(declared)) {
            return Some(index);
        }
        self.use_file(owner);
        let mut global = GlobalUse {
            file: owner,
            declared,
            initial: declared.initial.clone(),
            value: self.types.unknown(),
            keys: None,
            as_value: None,
            as_aggregate: None,
            histogram: None,
            is_read: false,
            is_written: false,
        };
        // An initial value makes it a scalar of that type.
        if let Some(initial) = &declared.initial {
            let span = declared.name.span;
            global.value = self.types.known(initial.ty(), span);
            global.keys = Some(KeyTypes {
                types: Vec::new(),
                first_use: span,
            });
            global.as_value = Some(span);
        }
        let index = self.globals.len();
        self.globals.push(global);
        self.global_indices.insert(declared, index);
        Some(index)
    }

    /// The index of the first of the overloads that a call in `file` runs, or `None` if no file
    /// declares such a function.
    pub fn use_function(
        &mut self,
        file: usize,
        name: &Identifier,
        arity: usize,
    ) -> Result<Option<usize>> {
        let mut overloads = self.declarations.functions_named(&name.text).to_vec();
        self.budget.spend(overloads.len(), name.span)?;
        overloads.retain(|function| {
            function.item.parameters.len() == arity && function.is_visible_from(file)
        });
        // Private functions come first, and the rest by priority. Without one, the script's own
        // come before a library's.
        overloads.sort_by_key(|function| {
            let default_priority = if function.file == SCRIPT_FILE { 0 } else { 1 };
            (
                !function.item.private,
                function.item.priority.unwrap_or(default_priority),
            )
        });
        let Some(first) = overloads.first() else {
            return Ok(None);
        };
        if let Some(&index) = self.signature_indices.get(&std::ptr::from_ref(first.item)) {
            return Ok(Some(index));
        }
        let index = self.signatures.len();
        self.signature_indices.insert(first.item, index);
        self.add_signatures(&overloads, arity)?;
        Ok(Some(index))
    }

    /// The overloads of one name share their types.
    fn add_signatures(
        &mut self,
        overloads: &[InFile<&'a FunctionDeclaration>],
        arity: usize,
    ) -> Result<()> {
        let parameters: Vec<TypeVar> = (0..arity).map(|_| self.types.unknown()).collect();
        let result = self.types.unknown();
        for (
            position,
            &InFile {
                file,
                item: declared,
            },
        ) in overloads.iter().enumerate()
        {
            self.use_file(file);
            for (parameter, &inferred) in declared.parameters.iter().zip(&parameters) {
                if let Some(annotated) = parameter.ty {
                    self.types
                        .require(inferred, annotated, parameter.name.span)?;
                }
            }
            if let Some(annotated) = declared.returns {
                self.types.require(result, annotated, declared.name.span)?;
            }
            let is_last = position + 1 == overloads.len();
            let successor = if is_last {
                None
            } else {
                Some(self.signatures.len() + 1)
            };
            self.signatures.push(Signature {
                file,
                declared,
                parameters: parameters.clone(),
                result,
                successor,
            });
        }
        Ok(())
    }
}

impl GlobalUse<'_> {
    /// The number of its keys.
    pub fn arity(&self) -> usize {
        self.keys.as_ref().map_or(0, |keys| keys.types.len())
    }

    /// Fails if it is used both as a plain value and as an aggregate.
    pub fn check_kind(&self) -> Result<()> {
        let (Some(plain), Some(aggregate)) = (self.as_value, self.as_aggregate) else {
            return Ok(());
        };
        let name = &self.declared.name.text;
        let message = format!("type mismatch: `{name}` is used as a plain value here");
        let help = "add to an aggregate with `<<<`, and read it with `@count`, `@sum`, `@min`, \
                    `@max` or `@avg`";
        Err(Diagnostic::semantic(plain, message)
            .related(aggregate, "but as an aggregate here")
            .help(help))
    }
}

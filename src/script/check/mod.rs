//! From syntax trees to a `Program`.
//!
//! Checking starts at the script's probes and follows what they name, so a function that is never called is never
//! looked at, and a library file joins in, probes and all, only once something in it is used. One pass resolves names
//! and infers types by unification. Then `split` goes over each handler and takes its reads of the target apart.

mod budget;
mod call;
mod expression;
mod points;
mod scope;
mod split;
mod statement;
mod target;
mod types;

use super::diagnostic::{Diagnostic, Result, Span};
use super::find::Finder;
use super::limits::Limits;
use super::program::{Function, Global, Handler, Node, Op, Program, When};
use super::syntax::{ast, parse_number};
use super::value::{Type, Value};
use crate::matcher::{CodePoint, Suffix};
use budget::Budget;
use points::Leaf;
use rustc_hash::{FxHashMap, FxHashSet};
use scope::{Body, Declarations, GlobalUse, Signature};
use std::rc::Rc;
use types::{TypeVar, Types};

/// Each of these warnings looks through all the names for a likely one.
const MAX_UNASSIGNED: usize = 20;

/// `files[0]` is the script. `overrides` are the `NAME=VALUE` of `-G`.
pub fn check(
    files: &[ast::File],
    overrides: &[Vec<u8>],
    limits: Limits,
    finder: &mut Finder,
    warnings: &mut Vec<Diagnostic>,
) -> Result<Program> {
    let mut checker = Checker::new(files, limits, warnings)?;
    let (mut probes, mut functions) = (Vec::new(), Vec::new());
    let mut checked_files = 0;
    while checked_files < checker.used_files.len() {
        checker.probes_of(checker.used_files[checked_files], finder, &mut probes)?;
        checked_files += 1;
        checker.called_functions(&mut functions)?;
    }
    if probes.is_empty() {
        let error = Diagnostic::semantic(
            files[0].probes.first().map(|probe| probe.points[0].span),
            "no probes found",
        );
        return Err(error
            .help("a script needs a probe that matches something, such as `probe begin { ... }`"));
    }
    let globals = checker.finish_globals(overrides)?;
    let functions = functions
        .into_iter()
        .map(|draft| checker.finish(draft))
        .collect::<Result<Vec<_>>>()?;
    let mut handlers = Vec::new();
    for (leaf, draft) in probes {
        let root = checker.finish(draft)?;
        for when in leaf.whens {
            let [body, entry] = split::split(
                &root,
                leaf.prologues.len() + 1,
                &when,
                &functions,
                &globals,
                &mut checker.budget,
            )?;
            let (point, alias) = (leaf.point.clone(), leaf.alias.clone());
            handlers.push(Handler {
                when,
                point,
                alias,
                span: leaf.span,
                body,
                entry,
            });
        }
    }
    Ok(Program { globals, handlers })
}

/// For `-l` and `-L`: the name of each point of the script's own probes, and the locals that its aliases set.
pub fn list(
    files: &[ast::File],
    finder: &mut Finder,
    warnings: &mut Vec<Diagnostic>,
) -> Result<Vec<Listed>> {
    let (mut checker, mut probes) = (
        Checker::new(files, Limits::default(), warnings)?,
        Vec::new(),
    );
    checker.probes_of(0, finder, &mut probes)?;
    checker.called_functions(&mut Vec::new())?;
    let typed = |(name, local): (Rc<str>, scope::Local)| {
        format!(
            "{name}:{}",
            if checker.types.of(local.ty) == Some(Type::Text) {
                "string"
            } else {
                "long"
            }
        )
    };
    let listed = |(leaf, draft): (Leaf, Draft)| Listed {
        name: leaf.alias.unwrap_or(leaf.point),
        locals: draft
            .locals
            .into_iter()
            .filter(|(_, local)| local.is_assigned)
            .map(typed)
            .collect(),
    };
    Ok(probes.into_iter().map(listed).collect())
}

pub struct Listed {
    pub name: String,
    /// Each as `name:type`.
    pub locals: Vec<String>,
}

struct Checker<'a> {
    files: &'a [ast::File],
    declarations: Declarations<'a>,
    aliases: points::Aliases<'a>,
    used_files: Vec<usize>,
    budget: Budget,
    limits: Limits,
    types: Types,
    /// Those that are used, in the order of their first use.
    globals: Vec<GlobalUse<'a>>,
    global_indices: FxHashMap<*const ast::Global, usize>,
    signatures: Vec<Signature<'a>>,
    /// By the first of the overloads.
    signature_indices: FxHashMap<*const ast::Function, usize>,
    regexes: FxHashMap<Vec<u8>, Rc<regex::bytes::Regex>>,
    /// The locals that were warned of. A handler is checked once for each of its points, and would say the same again.
    unassigned: FxHashSet<Span>,
    warnings: &'a mut Vec<Diagnostic>,
}

fn is_plt_return(when: &When) -> bool {
    matches!(when, When::Process(found) if matches!(found.code(), Some(CodePoint::Plt { suffix: Suffix::Return, .. })))
}

/// A function or a handler whose types may not all be known yet.
struct Draft {
    locals: scope::Locals,
    body: Node,
    result: Option<TypeVar>,
    successor: Option<usize>,
}

impl<'a> Checker<'a> {
    fn new(
        files: &'a [ast::File],
        limits: Limits,
        warnings: &'a mut Vec<Diagnostic>,
    ) -> Result<Checker<'a>> {
        Ok(Checker {
            files,
            declarations: Declarations::of(files)?,
            aliases: points::aliases_of(files),
            used_files: vec![0],
            budget: Budget::default(),
            limits,
            types: Types::default(),
            globals: Vec::new(),
            global_indices: FxHashMap::default(),
            signatures: Vec::new(),
            signature_indices: FxHashMap::default(),
            regexes: FxHashMap::default(),
            unassigned: FxHashSet::default(),
            warnings,
        })
    }

    /// Checks those that are not in `checked` yet, and all that they call.
    fn called_functions(&mut self, checked: &mut Vec<Draft>) -> Result<()> {
        while checked.len() < self.signatures.len() {
            checked.push(self.function(checked.len())?);
        }
        Ok(())
    }

    fn probes_of(
        &mut self,
        file: usize,
        finder: &mut Finder,
        into: &mut Vec<(Leaf<'a>, Draft)>,
    ) -> Result<()> {
        for probe in &self.files[file].probes {
            for leaf in self.expand(file, &probe.points, finder)? {
                let draft = self.handler(&leaf, file, &probe.body)?;
                into.push((leaf, draft));
            }
        }
        Ok(())
    }

    /// A block of the gates, each prologue, the probe's own statements, and each epilogue.
    fn handler(
        &mut self,
        leaf: &Leaf<'a>,
        file: usize,
        statement: &ast::Statement,
    ) -> Result<Draft> {
        let mut body = Body::new(self, file, None);
        let gates = leaf
            .gates
            .iter()
            .map(|(file, gate)| body.gate(*file, gate))
            .collect::<Result<_>>()?;
        let mut parts = vec![Node::new(Op::Block, gates, leaf.span)];
        for &(file, statement) in leaf
            .prologues
            .iter()
            .chain([&(file, statement)])
            .chain(&leaf.epilogues)
        {
            body.file = file;
            parts.push(body.statement(statement)?);
        }
        if leaf.whens.iter().all(is_plt_return) {
            parts[0].operands.extend(body.implicit_retval()?);
        }
        Ok(Draft {
            locals: body.locals,
            body: Node::new(Op::Block, parts, leaf.span),
            result: None,
            successor: None,
        })
    }

    fn function(&mut self, index: usize) -> Result<Draft> {
        let Signature {
            file,
            declared,
            ref parameters,
            result,
            successor,
        } = self.signatures[index];
        let parameters = parameters.clone();
        let mut body = Body::new(self, file, Some(result));
        for ((name, _), ty) in declared.parameters.iter().zip(parameters) {
            body.declare_parameter(name, ty)?;
        }
        let node = body.statement(&declared.body)?;
        Ok(Draft {
            locals: body.locals,
            body: node,
            result: Some(result),
            successor,
        })
    }

    fn finish(&mut self, draft: Draft) -> Result<Function> {
        for (name, local) in draft.locals.iter().filter(|(_, local)| !local.is_assigned) {
            if self.types.of(local.ty).is_none() {
                return Err(self.never_assigned(name, &draft.locals));
            }
            if self.unassigned.len() <= MAX_UNASSIGNED && self.unassigned.insert(local.span) {
                self.warnings.push(match self.unassigned.len() {
                    ..=MAX_UNASSIGNED => self.never_assigned(name, &draft.locals).into_warning(),
                    _ => Diagnostic::warning(
                        local.span,
                        "from here on, more variables are never assigned",
                    ),
                });
            }
        }
        Ok(Function {
            locals: draft
                .locals
                .values()
                .map(|local| self.types.zero(local.ty))
                .collect(),
            body: draft.body,
            fallthrough: draft
                .result
                .map_or(Value::NOTHING, |result| self.types.zero(result)),
            successor: draft.successor,
        })
    }

    fn never_assigned(&self, name: &str, locals: &scope::Locals) -> Diagnostic {
        let assigned = locals
            .iter()
            .filter(|(_, other)| other.is_assigned)
            .map(|(other, _)| &**other);
        let known = assigned.chain(
            self.files[0]
                .globals
                .iter()
                .map(|global| &*global.name.text),
        );
        Diagnostic::semantic(
            locals[name].span,
            format!("the variable `{name}` is never assigned"),
        )
        .help(format!(
            "a variable of the target is `${name}`; one that probes share needs `global {name}`"
        ))
        .suggest(name, known)
    }

    fn finish_globals(&mut self, overrides: &[Vec<u8>]) -> Result<Vec<Global>> {
        for text in overrides {
            self.override_global(text)?;
        }
        let finish = |global: &GlobalUse| Global {
            name: global.declared.name.text.clone(),
            initial: global
                .initial
                .clone()
                .unwrap_or_else(|| self.types.zero(global.value)),
            arity: global.keys.as_ref().map_or(0, |(keys, _)| keys.len()),
            capacity: global.declared.capacity.unwrap_or(self.limits.map_entries),
            wraps: global.declared.wraps,
            is_aggregate: global.as_aggregate.is_some(),
            histogram: global.histogram.map(|(shape, _)| shape),
            is_written: global.is_written,
            is_reported: global.file == 0 && global.is_written && !global.is_read,
        };
        Ok(self.globals.iter().map(finish).collect())
    }

    fn override_global(&mut self, bytes: &[u8]) -> Result<()> {
        let text = String::from_utf8_lossy(bytes);
        let refuse =
            |span: Option<Span>, why: &str| Diagnostic::semantic(span, format!("-G {text}: {why}"));
        let (name, value) = text
            .split_once('=')
            .ok_or_else(|| refuse(None, "write it as NAME=VALUE"))?;
        let Some(global) = self
            .globals
            .iter_mut()
            .find(|global| *global.declared.name.text == *name)
        else {
            let declared = self
                .files
                .iter()
                .flat_map(|file| &file.globals)
                .map(|global| &*global.name.text);
            if declared.clone().any(|known| known == name) {
                return Ok(());
            }
            return Err(refuse(None, "the script has no such global").suggest(name, declared));
        };
        let span = global.declared.name.span;
        if global.as_aggregate.is_some()
            || global
                .keys
                .as_ref()
                .is_some_and(|(keys, _)| !keys.is_empty())
        {
            return Err(refuse(Some(span), "only a number or a string can be set"));
        }
        let (initial, ty) = match (self.types.of(global.value), parse_number(value)) {
            (Some(Type::Long), None) => return Err(refuse(Some(span), "this global is a number")),
            (Some(Type::Long) | None, Some(number)) => (number.into(), Type::Long),
            _ => (bytes[name.len() + 1..].into(), Type::Text),
        };
        global.initial = Some(initial);
        self.types.require(global.value, ty, span)
    }
}

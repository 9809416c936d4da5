//! What is known of a D program so far. As in C, a name means something from its declaration on.

use super::nodes::DValue;
use super::probe::{DerivedProbe, ProbeArguments};
use super::types::{CTypeId, CTypes};
use crate::script::check::budget::Budget;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::dtrace::DProgram;
use crate::script::find::Finder;
use crate::script::front::d::ast::{InlineDefinition, TranslatorDefinition, VariableScope};
use crate::script::program::{GlobalVariable, Node, Operation, ProbeHandler, Storage};
use rustc_hash::{FxHashMap, FxHashSet};
use std::rc::Rc;

/// How deep an expression may be with its inlines and translators written out.
const MAX_DEPTH: usize = 300;

pub struct DChecker<'a> {
    pub finder: &'a mut Finder,
    pub budget: Budget,
    pub types: CTypes,
    pub program: DProgram,
    pub globals: Vec<GlobalVariable>,
    pub handlers: Vec<ProbeHandler>,
    pub variables: FxHashMap<(VariableScope, Rc<str>), DVariable>,
    pub enumerators: FxHashMap<Rc<str>, i64>,
    pub inlines: FxHashMap<Rc<str>, Rc<InlineDefinition>>,
    pub translators: Vec<Translator>,
    pub aggregations: FxHashMap<Rc<str>, KnownAggregation>,
    /// The typedefs, enumerators and inlines of the program itself, which it cannot declare again.
    pub own_names: FxHashSet<Rc<str>>,
    pub is_in_prelude: bool,
    /// `$0` and the rest, and the highest that has been used.
    pub arguments: Vec<Vec<u8>>,
    pub last_used_argument: usize,
    /// The periods of the timers, whose positions are their ids.
    pub timers: Vec<String>,
    pub clause: ClauseScope,
    /// The last error was for a variable that may yet be declared.
    pub has_met_unknown_variable: bool,
    pub depth: usize,
}

#[derive(Clone)]
pub struct DVariable {
    pub ty: CTypeId,
    /// `None` unless it is an associative array.
    pub keys: Option<Rc<[CTypeId]>>,
    pub home: VariableHome,
    pub declared_at: Span,
}

#[derive(Clone, Copy)]
pub enum VariableHome {
    /// Among the interpreter's globals.
    Global(usize),
    /// At this address of the program's own memory, so that it can be pointed to.
    Static(u64),
}

#[derive(Clone)]
pub struct Translator {
    pub definition: Rc<TranslatorDefinition>,
    pub output: CTypeId,
}

#[derive(Clone)]
pub struct KnownAggregation {
    /// In `DProgram::aggregations`.
    pub index: usize,
    pub keys: Rc<[CTypeId]>,
    pub first_use: Span,
}

/// What is known within the clause that is being checked.
#[derive(Default)]
pub struct ClauseScope {
    pub arguments: ProbeArguments,
    pub derived: Option<DerivedProbe>,
    /// How many locals the handler has.
    pub locals: usize,
    /// The parameters of the inline or the translator that is being written out.
    pub bindings: Vec<(Rc<str>, DValue)>,
    /// For a `this->` variable that is certain to have been assigned in this clause, by its global:
    /// a local that has the same value. Reads of the target are planned through locals.
    pub copies: FxHashMap<usize, usize>,
    /// How many conditions lie around the code that is being checked.
    pub open_conditions: usize,
    /// What its statements have done so far, each with the first that did.
    pub records: Option<Span>,
    pub aggregates: Option<Span>,
    pub speculates: Option<Span>,
    pub commits: Option<Span>,
}

impl DChecker<'_> {
    /// Checks something one level deeper.
    pub fn nested<T>(
        &mut self,
        span: Span,
        check: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.budget.spend(1, span)?;
        if self.depth >= MAX_DEPTH {
            let message =
                format!("with its inlines written out, this nests more than {MAX_DEPTH} deep");
            return Err(Diagnostic::semantic(span, message)
                .help("keep a part of it in a `this->` variable"));
        }
        self.depth += 1;
        let checked = check(self);
        self.depth -= 1;
        checked
    }

    /// Checks code that may not run.
    pub fn conditionally<T>(&mut self, check: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.clause.open_conditions += 1;
        let checked = check(self);
        self.clause.open_conditions -= 1;
        checked
    }

    pub fn new_local(&mut self) -> usize {
        self.clause.locals += 1;
        self.clause.locals - 1
    }

    /// Makes `node` one that can be run again and again with the same value. What must run first is
    /// added to `setup`.
    pub fn evaluate_once(&mut self, node: &mut Node, setup: &mut Vec<Node>) {
        if matches!(node.op, Operation::Const(_)) {
            return;
        }
        let local = Storage::Local(self.new_local());
        let span = node.span;
        let value = std::mem::replace(node, Node::new(Operation::Load(local), Vec::new(), span));
        setup.push(Node::new(Operation::Store(local, None), vec![value], span));
    }

    /// The error for a value whose type is not what `wanted` describes.
    pub fn mismatch(&self, value: &DValue, wanted: &str) -> Diagnostic {
        let found = self.types.spell(value.ty);
        Diagnostic::semantic(
            value.span(),
            format!("type mismatch: expected {wanted}, found `{found}`"),
        )
    }
}

//! Binds a routine's reads to one place.
//!
//! The checker lists what a handler reads, as expressions such as `$p->name`. What those mean
//! differs from place to place. Binding looks them up in the debug info there, adds what must be
//! captured to the site's plan, and gives a `BoundRead` for each. A read that has no meaning at the
//! place is bound too, as an error, since the handler may never come to it.

use super::bound::{BoundRead, LiveRead};
use super::diagnostic::Diagnostic;
use super::dialect::Dialect;
use super::event::BoundProbe;
use super::find::Finder;
use super::limits::ScriptLimits;
use super::program::{FiresAt, ProbeHandler, ReadForm, RoutineKind, TargetRead};
use crate::arch::Reg;
use crate::base::LinkAddr;
use crate::dwarf::{Module, Place, PlaceKind};
use crate::matcher::{ProcessSpec, Trigger};
use crate::vars::capture::MAX_CHUNK_BYTES;
use crate::vars::plan::Plan;
use crate::vars::{Depth, Expr, Planner, ValueTexts, Variable, Want};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

const NO_RESULT: &str = "the function leaves by a jump that cannot be followed, so its result is \
    not known; test `@defined($return)`, or build with -fno-optimize-sibling-calls";
const NO_MODULE: &str =
    "this probe is in no module; name one, as in `@cast(p, \"type\", \"/path/to/program\")`";
const ONLY_IN_MARKS: &str = "only a `.mark` probe has this";

/// The error is the reason why the read has no meaning at the place.
type BindResult<T = BoundRead> = Result<T, String>;

#[derive(Clone, Copy)]
pub struct PlaceInModule<'a> {
    pub module: &'a Arc<Module>,
    pub place: &'a Place,
}

/// Where the names in a read are looked up.
#[derive(Clone, Copy)]
struct NameScope<'a> {
    /// `None` for a handler that fires at no site.
    at: Option<PlaceInModule<'a>>,
    /// The module that has the types and the globals.
    types_from: &'a Arc<Module>,
}

pub struct Binder {
    pub planner: Planner,
    /// All sites share these, as they share the planner's types.
    texts: Rc<RefCell<ValueTexts>>,
    finder: Finder,
    limits: ScriptLimits,
    skips_bad_variables: bool,
}

impl Binder {
    pub fn new(finder: Finder, limits: ScriptLimits, dialect: &Dialect) -> Binder {
        let mut planner = Planner::default();
        planner.use_loader(finder.loader.clone());
        Binder {
            planner,
            texts: Rc::default(),
            finder,
            limits,
            skips_bad_variables: dialect.skips_bad_variables,
        }
    }

    /// Binds a handler that fires at no site.
    pub fn bind_siteless(&mut self, handler: &ProbeHandler, kind: RoutineKind) -> BoundProbe {
        let mut point = point_with_full_path(handler);
        let mut function = String::new();
        let mut is_return = handler.trigger() == Some(&Trigger::SyscallReturn);
        match &handler.when {
            FiresAt::Tracepoint(tracepoint) => {
                point = format!("kernel.trace({:?})", tracepoint.full_name())
            }
            FiresAt::Syscalls(set) => {
                is_return = set.returns;
                point = handler.alias.clone().unwrap_or(point);
                if let [number] = set.numbers[..] {
                    function = format!("sys_{}", crate::arch::syscalls::name(number.into()));
                }
            }
            _ => {}
        }
        BoundProbe {
            pp: point.as_bytes().into(),
            pn: handler.alias.as_ref().unwrap_or(&point).as_bytes().into(),
            function: function.as_bytes().into(),
            is_return,
            mark: None,
            reads: self.bind(handler, kind, None, &mut Plan::default()),
        }
    }

    /// Binds each read of one of the handler's routines. What is to be captured as the thread
    /// passes is added to `plan`.
    pub fn bind(
        &mut self,
        handler: &ProbeHandler,
        kind: RoutineKind,
        at: Option<PlaceInModule>,
        plan: &mut Plan,
    ) -> Vec<BoundRead> {
        let mut bound = self.bind_or_fail(handler, kind, at, plan);
        if self.skips_bad_variables {
            for (read, bound) in handler.routine(kind).reads.iter().zip(&mut bound) {
                match (&read.form, &bound) {
                    (ReadForm::Number(_), BoundRead::Failed(_)) => {
                        *bound = BoundRead::Const(0.into())
                    }
                    (ReadForm::Pretty(..), BoundRead::Failed(_)) => {
                        *bound = BoundRead::Const("?".into())
                    }
                    _ => {}
                }
            }
        }
        bound
    }

    /// The same, whatever `--skip-badvars` says.
    fn bind_or_fail(
        &mut self,
        handler: &ProbeHandler,
        kind: RoutineKind,
        at: Option<PlaceInModule>,
        plan: &mut Plan,
    ) -> Vec<BoundRead> {
        let mut bound: Vec<BoundRead> = Vec::new();
        for read in &handler.routine(kind).reads {
            // The `@defined` that guards a read comes before it, and so is bound already.
            let is_defined = |index: usize, routine: RoutineKind| match bound.get(index) {
                Some(BoundRead::Const(answer)) if routine == kind => Some(answer.long() != 0),
                _ => None,
            };
            let mut conditions = read.conditions.iter();
            if conditions.any(|condition| condition.decide(&is_defined) == Some(false)) {
                bound.push(BoundRead::Unreached);
            } else {
                bound.push(
                    self.bind_read(read, at, plan)
                        .unwrap_or_else(BoundRead::Failed),
                );
            }
        }
        bound
    }

    /// Fails if a read that the routine can reach has no meaning at the place.
    pub fn check(
        &mut self,
        handler: &ProbeHandler,
        kind: RoutineKind,
        at: Option<PlaceInModule>,
    ) -> Result<(), Diagnostic> {
        let reads = &handler.routine(kind).reads;
        // These have a meaning everywhere, and planning `$$vars` at every place would take long.
        let cannot_fail =
            |read: &TargetRead| matches!(read.form, ReadForm::Group(..) | ReadForm::Direct(_));
        if reads.iter().all(cannot_fail) {
            return Ok(());
        }
        let bound = self.bind_or_fail(handler, kind, at, &mut Plan::default());
        for (read, bound) in reads.iter().zip(bound) {
            if let BoundRead::Failed(why) = bound {
                return Err(Diagnostic::semantic(read.span, why));
            }
        }
        Ok(())
    }

    fn bind_read(
        &mut self,
        read: &TargetRead,
        at: Option<PlaceInModule>,
        plan: &mut Plan,
    ) -> BindResult {
        let is_tail_call =
            at.is_some_and(|at| matches!(at.place.kind, PlaceKind::Return { tail_call: true }));
        let reads_result = read.form.origin().is_some_and(is_function_result);
        let lacks_result = reads_result && is_tail_call;
        match &read.form {
            ReadForm::Direct(capture) => Ok(BoundRead::Direct(*capture, self.limits)),
            ReadForm::Group(group, depth) => {
                let at = at.ok_or(ONLY_IN_MARKS)?;
                let variables = self
                    .planner
                    .variables(at.module, at.place, *group, *depth, plan);
                Ok(BoundRead::Group(variables, self.texts.clone()))
            }
            ReadForm::MarkName => {
                let place = at.ok_or(ONLY_IN_MARKS)?.place;
                match (&place.kind, &place.function) {
                    (PlaceKind::Mark(mark), _) => Ok(BoundRead::Const(mark.name.as_str().into())),
                    (_, Some(function)) => Ok(BoundRead::Const(function.name.as_str().into())),
                    (_, None) => Err(ONLY_IN_MARKS.into()),
                }
            }
            ReadForm::MarkProvider => match &at.ok_or(ONLY_IN_MARKS)?.place.kind {
                PlaceKind::Mark(mark) => Ok(BoundRead::Const(mark.provider.as_str().into())),
                _ => Err(ONLY_IN_MARKS.into()),
            },
            ReadForm::Defined(_) if lacks_result => Ok(BoundRead::Const(false.into())),
            // Reading a result that the optimiser dropped is an error only when the handler runs,
            // so that a wildcard which matches such a function still compiles.
            ReadForm::Defined(_) if reads_result && self.result_is_unknown(at) => {
                Ok(BoundRead::Const(false.into()))
            }
            ReadForm::Number(_) if lacks_result => Err(NO_RESULT.into()),
            ReadForm::Defined(expr) => {
                let mut can_be_read_as = |form| {
                    self.bind_in_any_module(read, &form, at, &mut Plan::default())
                        .is_ok()
                };
                let exists = can_be_read_as(ReadForm::Number(expr.clone()))
                    || can_be_read_as(ReadForm::Pretty(expr.clone(), Depth::Flat));
                Ok(BoundRead::Const(exists.into()))
            }
            form => self.bind_in_any_module(read, form, at, plan),
        }
    }

    fn result_is_unknown(&mut self, at: Option<PlaceInModule>) -> bool {
        at.is_some_and(|at| self.planner.result_is_unknown(at.module, at.place))
    }

    /// Tries each module that the read names. If none will do, it reports the first failure.
    fn bind_in_any_module(
        &mut self,
        read: &TargetRead,
        form: &ReadForm,
        at: Option<PlaceInModule>,
        plan: &mut Plan,
    ) -> BindResult {
        let modules = match (&read.module, at) {
            (Some(names), _) => self.finder.named_modules(names)?,
            (None, Some(at)) => vec![at.module.clone()],
            (None, None) => vec![self.finder.target_program().map_err(|_| NO_MODULE)?],
        };
        let mut first_failure = None;
        for types_from in &modules {
            match self.bind_in_scope(read, form, NameScope { at, types_from }, plan) {
                Ok(bound) => return Ok(bound),
                Err(why) => {
                    first_failure.get_or_insert(why);
                }
            }
        }
        Err(first_failure.unwrap_or_else(|| NO_MODULE.into()))
    }

    fn bind_in_scope(
        &mut self,
        read: &TargetRead,
        form: &ReadForm,
        scope: NameScope,
        plan: &mut Plan,
    ) -> BindResult {
        let mut form = form.clone();
        if let Some(pointer) = &read.typed_like
            && let Some(Expr::Cast { ty, .. }) = form.origin_mut()
        {
            *ty = self.pointee_type_name(pointer, scope)?;
        }
        if read.live {
            self.plan_live(&form, scope)
        } else {
            self.plan_form(&form, scope, plan)
        }
    }

    /// The name of the type that `pointer` points to, as `@cast` would take it.
    fn pointee_type_name(&mut self, pointer: &Expr, scope: NameScope) -> BindResult<String> {
        // `&pointer[0]` has the same type, without any typedef of the pointer itself.
        let pointee = Expr::Index(Box::new(pointer.clone()), Box::new(Expr::Const(0)));
        let pointer = Expr::AddressOf(Box::new(pointee));
        let want = Want::Value(Depth::Flat);
        let variable = self.plan_variable(&pointer, want, scope, &mut Plan::default())?;
        let name = self.planner.types().name(variable.ty).replace(" const", "");
        Ok(name.trim_end_matches('*').into())
    }

    /// Gives the read a plan of its own, to be run on the stopped thread.
    fn plan_live(&mut self, form: &ReadForm, scope: NameScope) -> BindResult {
        let is_global = matches!(form.origin(), Some(Expr::Global { .. }));
        let is_in_own_module = scope
            .at
            .is_some_and(|at| Arc::ptr_eq(at.module, scope.types_from));
        // A global is planned from within its own module, though at no particular place there.
        let anywhere = Place::bare(LinkAddr(0), PlaceKind::Statement, None);
        let mut scope = scope;
        if is_global && !is_in_own_module {
            scope.at = Some(PlaceInModule {
                module: scope.types_from,
                place: &anywhere,
            });
        }
        let mut plan = Plan::default();
        let read = self.plan_form(form, scope, &mut plan)?;
        let module = scope.at.map_or(scope.types_from, |at| at.module).clone();
        Ok(BoundRead::Live(Box::new(LiveRead { plan, module, read })))
    }

    fn plan_form(&mut self, form: &ReadForm, scope: NameScope, plan: &mut Plan) -> BindResult {
        match form {
            ReadForm::Number(expr) => Ok(BoundRead::Number(self.plan_variable(
                expr,
                Want::Number,
                scope,
                plan,
            )?)),
            ReadForm::Pretty(expr, depth) => {
                let want = Want::Value(*depth);
                Ok(BoundRead::Pretty(
                    self.plan_variable(expr, want, scope, plan)?,
                ))
            }
            ReadForm::Text {
                address,
                bounded,
                limit,
            } => {
                let mut most = self.limits.string_len.min(usize::from(MAX_CHUNK_BYTES));
                let mut up_to_limit = None;
                if let Some(limit) = limit {
                    most = largest_length(limit, most);
                    let want = Want::Bytes {
                        len: limit.clone(),
                        max: most as u32,
                    };
                    up_to_limit = Some(self.plan_variable(address, want, scope, plan)?);
                }
                // Strings are captured in whole words.
                let max = most.max(1).next_multiple_of(size_of::<u64>()) as u16;
                let string = self.plan_variable(address, Want::String { max }, scope, plan)?;
                Ok(BoundRead::Text {
                    string,
                    up_to_limit,
                    bounded: *bounded,
                })
            }
            ReadForm::Bytes { address, len } => {
                let max = largest_length(len, self.limits.dump) as u32;
                let want = Want::Bytes {
                    len: len.clone(),
                    max,
                };
                Ok(BoundRead::Bytes(
                    self.plan_variable(address, want, scope, plan)?,
                ))
            }
            _ => unreachable!("`bind_read` binds the forms that name no types"),
        }
    }

    fn plan_variable(
        &mut self,
        expr: &Expr,
        want: Want,
        scope: NameScope,
        plan: &mut Plan,
    ) -> BindResult<Variable> {
        let NameScope { at, types_from } = scope;
        let planned = match at {
            Some(at) => self
                .planner
                .expression(at.module, at.place, types_from, expr, &want, plan),
            None => self.planner.free_expression(types_from, expr, &want, plan),
        };
        planned.map_err(|error| error.to_string())
    }
}

/// The handler's probe point, with the path of its program in place of the name that was written.
fn point_with_full_path(handler: &ProbeHandler) -> String {
    if let Some(matched) = handler.matched_point()
        && let ProcessSpec::Name(_) = matched.point.process
        && let [program] = &matched.programs[..]
    {
        let suffix = handler
            .point
            .rsplit_once(')')
            .map_or("", |(_, suffix)| suffix);
        return format!("process(\"{}\"){suffix}", program.path().display());
    }
    handler.point.clone()
}

/// The most that `len` can come to, given that no more than `limit` bytes are read.
fn largest_length(len: &Expr, limit: usize) -> usize {
    match len {
        Expr::Const(len) => limit.min((*len).max(0) as usize),
        _ => limit,
    }
}

/// Whether it is `$return`, or the register that `returnval()` reads.
fn is_function_result(expr: &Expr) -> bool {
    match expr {
        Expr::Register(reg) => *reg == Reg::RESULT,
        Expr::Variable(name) => name == "return",
        _ => false,
    }
}

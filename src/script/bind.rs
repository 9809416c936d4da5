//! Binds a routine's reads to one place, and later turns what was captured there into values.

use super::builtins::Capture;
use super::diagnostic::{Diagnostic, Result};
use super::event::{Probe, Space};
use super::find::Finder;
use super::limits::Limits;
use super::program::{Form, Handler, Read, Routine};
use super::value::Value;
use crate::arch::Reg;
use crate::base::LinkAddr;
use crate::dwarf::{Module, Place, PlaceKind};
use crate::matcher::{ProcessSpec, Trigger};
use crate::vars;
use crate::vars::capture;
use crate::vars::capture::MAX_CHUNK_BYTES;
use crate::vars::plan::Plan;
use crate::vars::{Absence, Captured, Data, Depth, Expr, Machine, Planner, Types, Variable, Want};
use std::sync::Arc;

type Outcome<T> = std::result::Result<T, String>;

pub enum Bound {
    Const(Value),
    /// It has no meaning at the place, for this reason.
    Failed(String),
    /// Control never comes to it at the place.
    Unreached,
    Number(Variable),
    Pretty(Variable),
    Group(Vec<Variable>),
    /// `whole` is all the bytes up to the limit, and serves where `string` ran into unreadable memory beyond that.
    Text {
        string: Variable,
        whole: Option<Variable>,
        bounded: bool,
    },
    Bytes(Variable),
    Direct(Capture, Limits),
    /// A plan of its own, which is run on the waiting thread. Its addresses are those of `module`.
    Live {
        inner: Box<Bound>,
        plan: Plan,
        module: Arc<Module>,
    },
}

pub struct Binder {
    pub planner: Planner,
    pub finder: Finder,
    pub limits: Limits,
}

/// A place, in its module.
pub type At<'a> = Option<(&'a Arc<Module>, &'a Place)>;

impl Binder {
    pub fn new(finder: Finder, limits: Limits) -> Binder {
        let mut planner = Planner::default();
        planner.use_loader(finder.loader.clone());
        Binder {
            planner,
            finder,
            limits,
        }
    }

    /// A handler that fires at no site.
    pub fn placeless(&mut self, handler: &Handler) -> Probe {
        let mut point = handler.point.clone();
        if let Some((found, [program])) = handler.found().map(|found| (found, &found.programs[..]))
        {
            let suffix = point.rsplit_once(')').map_or("", |(_, suffix)| suffix);
            let is_named = matches!(found.point.process, ProcessSpec::Name(_));
            point = if is_named {
                format!("process(\"{}\"){suffix}", program.path().display())
            } else {
                point
            };
        }
        Probe {
            pp: point.as_bytes().into(),
            pn: handler.alias.as_ref().unwrap_or(&point).as_bytes().into(),
            function: Default::default(),
            is_return: handler.trigger() == Some(&Trigger::SyscallReturn),
            reads: self.bind(&handler.body, false, None, &mut Plan::default()),
        }
    }

    /// `at_entry` says which of its handler's routines this is. What is captured as the thread passes joins `plan`.
    pub fn bind(
        &mut self,
        routine: &Routine,
        at_entry: bool,
        at: At,
        plan: &mut Plan,
    ) -> Vec<Bound> {
        let mut bound: Vec<Bound> = Vec::new();
        for read in &routine.reads {
            let defined = |index: usize, of_entry: bool| match bound.get(index) {
                Some(Bound::Const(answer)) if of_entry == at_entry => Some(answer.long() != 0),
                _ => None,
            };
            let is_reached = read
                .reached
                .iter()
                .all(|condition| condition.decide(&defined) != Some(false));
            bound.push(if is_reached {
                self.read(read, at, plan).unwrap_or_else(Bound::Failed)
            } else {
                Bound::Unreached
            });
        }
        bound
    }

    /// Fails if a read that the routine can reach has no meaning at the place.
    pub fn check(&mut self, routine: &Routine, at_entry: bool, at: At) -> Result<()> {
        if routine
            .reads
            .iter()
            .all(|read| matches!(read.form, Form::Group(..) | Form::Direct(_)))
        {
            return Ok(());
        }
        let bound = self.bind(routine, at_entry, at, &mut Plan::default());
        for (read, bound) in routine.reads.iter().zip(bound) {
            if let Bound::Failed(why) = bound {
                return Err(Diagnostic::semantic(read.span, why));
            }
        }
        Ok(())
    }

    fn read(&mut self, read: &Read, at: At, plan: &mut Plan) -> Outcome<Bound> {
        let kind = at.map(|(_, place)| &place.kind);
        let is_tail_call = matches!(kind, Some(PlaceKind::Return { tail_call: true }));
        let lacks_result = is_tail_call && origin(&mut read.form.clone()).is_some_and(is_result);
        match (&read.form, at, kind) {
            (Form::Direct(capture), ..) => Ok(Bound::Direct(*capture, self.limits)),
            (Form::Group(group, depth), Some((module, place)), _) => Ok(Bound::Group(
                self.planner.variables(module, place, *group, *depth, plan),
            )),
            (Form::MarkName, _, Some(PlaceKind::Mark(mark))) => {
                Ok(Bound::Const(mark.name.as_str().into()))
            }
            (
                Form::MarkName,
                Some((
                    _,
                    Place {
                        function: Some(function),
                        ..
                    },
                )),
                _,
            ) => Ok(Bound::Const(function.name.as_str().into())),
            (Form::MarkProvider, _, Some(PlaceKind::Mark(mark))) => {
                Ok(Bound::Const(mark.provider.as_str().into()))
            }
            (Form::Group(..) | Form::MarkName | Form::MarkProvider, ..) => {
                Err("only a `.mark` probe has this".into())
            }
            (Form::Defined(_), ..) if lacks_result => Ok(Bound::Const(false.into())),
            (Form::Number(_), ..) if lacks_result => Err(NO_RESULT.into()),
            (Form::Defined(expr), ..) => {
                let mut try_as = |form| {
                    self.in_any_module(read, &form, at, &mut Plan::default())
                        .is_ok()
                };
                let exists = try_as(Form::Number(expr.clone()))
                    || try_as(Form::Pretty(expr.clone(), Depth::Flat));
                Ok(Bound::Const(exists.into()))
            }
            (form, ..) => self.in_any_module(read, form, at, plan),
        }
    }

    /// Tries each module that the read names, and reports the first failure.
    fn in_any_module(
        &mut self,
        read: &Read,
        form: &Form,
        at: At,
        plan: &mut Plan,
    ) -> Outcome<Bound> {
        let modules = match (&read.module, at) {
            (Some(names), _) => self.finder.named_modules(names)?,
            (None, Some((module, _))) => vec![module.clone()],
            (None, None) => vec![self.finder.target_program().map_err(|_| NO_MODULE)?],
        };
        let mut failure = None;
        for types_from in modules {
            let bound = self
                .with_type(form, read.like.as_ref(), at, &types_from)
                .and_then(|form| {
                    if read.live {
                        self.live(&form, at, types_from)
                    } else {
                        self.form(&form, at, &types_from, plan)
                    }
                });
            match bound {
                Ok(bound) => return Ok(bound),
                Err(why) => failure = failure.or(Some(why)),
            }
        }
        Err(failure.unwrap_or_else(|| NO_MODULE.into()))
    }

    /// Fills in the type of a pointer that was kept in a local, which is that of `like`.
    fn with_type(
        &mut self,
        form: &Form,
        like: Option<&Expr>,
        at: At,
        types_from: &Module,
    ) -> Outcome<Form> {
        let mut form = form.clone();
        if let (Some(like), Some(Expr::Cast { ty, .. })) = (like, origin(&mut form)) {
            // Going through the pointee sees past a typedef of the pointer.
            let pointee = Expr::Index(Box::new(like.clone()), Box::new(Expr::Const(0)));
            let pointer = Form::Pretty(Expr::AddressOf(Box::new(pointee)), Depth::Flat);
            if let Bound::Pretty(pointer) =
                self.form(&pointer, at, types_from, &mut Plan::default())?
            {
                *ty = self
                    .planner
                    .types()
                    .name(pointer.ty)
                    .replace(" const", "")
                    .trim_end_matches('*')
                    .into();
            }
        }
        Ok(form)
    }

    fn live(&mut self, form: &Form, at: At, types_from: Arc<Module>) -> Outcome<Bound> {
        // A global is planned from within its own module, though at no place there.
        let is_global = matches!(origin(&mut form.clone()), Some(Expr::Global { .. }));
        let is_foreign =
            is_global && at.is_none_or(|(module, _)| !Arc::ptr_eq(module, &types_from));
        let nowhere = Place::bare(LinkAddr(0), PlaceKind::Statement, None);
        let at = if is_foreign {
            Some((&types_from, &nowhere))
        } else {
            at
        };
        let mut plan = Plan::default();
        let inner = Box::new(self.form(form, at, &types_from, &mut plan)?);
        Ok(Bound::Live {
            inner,
            plan,
            module: at.map_or(&types_from, |(module, _)| module).clone(),
        })
    }

    fn form(
        &mut self,
        form: &Form,
        at: At,
        types_from: &Module,
        plan: &mut Plan,
    ) -> Outcome<Bound> {
        let Binder {
            planner, limits, ..
        } = self;
        let mut variable = |expr: &Expr, want: Want| {
            let planned = match at {
                Some((module, place)) => {
                    planner.expression(module, place, types_from, expr, &want, plan)
                }
                None => planner.free_expression(types_from, expr, &want, plan),
            };
            planned.map_err(|error| error.to_string())
        };
        let at_most = |len: &Expr, most: usize| match len {
            Expr::Const(len) => most.min((*len).max(0) as usize),
            _ => most,
        };
        Ok(match form {
            Form::Number(expr) => Bound::Number(variable(expr, Want::Number)?),
            Form::Pretty(expr, depth) => Bound::Pretty(variable(expr, Want::Value(*depth))?),
            Form::Text {
                address,
                bounded,
                limit,
            } => {
                let most = limits.string_len.min(usize::from(MAX_CHUNK_BYTES));
                let most = limit.as_ref().map_or(most, |limit| at_most(limit, most));
                let whole = limit
                    .clone()
                    .map(|len| {
                        variable(
                            address,
                            Want::Bytes {
                                len,
                                max: most as u32,
                            },
                        )
                    })
                    .transpose()?;
                let string = variable(
                    address,
                    Want::String {
                        max: most.max(1).next_multiple_of(8) as u16,
                    },
                )?;
                Bound::Text {
                    string,
                    whole,
                    bounded: *bounded,
                }
            }
            Form::Bytes { address, len } => Bound::Bytes(variable(
                address,
                Want::Bytes {
                    len: len.clone(),
                    max: at_most(len, limits.dump) as u32,
                },
            )?),
            _ => unreachable!("the other forms name no types"),
        })
    }
}

const NO_RESULT: &str = "the function leaves by a jump that cannot be followed, so its result is not known; \
    test `@defined($return)`, or build with -fno-optimize-sibling-calls";
const NO_MODULE: &str =
    "this probe is in no module; name one, as in `@cast(p, \"type\", \"/path/to/program\")`";

/// What the chain of members and indices in a form starts at.
fn origin(form: &mut Form) -> Option<&mut Expr> {
    let (Form::Number(expr) | Form::Pretty(expr, _) | Form::Defined(expr)) = form else {
        return None;
    };
    let mut expr = expr;
    while let Expr::Member(inner, _) | Expr::Index(inner, _) | Expr::AddressOf(inner) = expr {
        expr = inner;
    }
    Some(expr)
}

fn is_result(expr: &mut Expr) -> bool {
    *expr == Expr::Register(Reg::RAX) || matches!(expr, Expr::Variable(name) if name == "return")
}

/// What a bound read is answered from.
#[derive(Clone, Copy)]
pub struct Scene<'a> {
    pub captured: &'a dyn Captured,
    pub types: &'a Types,
    pub thread: Option<&'a dyn Machine>,
    pub space: &'a Space,
}

impl Bound {
    pub fn read(&self, scene: &Scene, inputs: &[Value]) -> Outcome<Value> {
        let data = |variable: &Variable| variable.value(scene.types, scene.captured).data;
        match self {
            Bound::Const(value) => Ok(value.clone()),
            Bound::Failed(why) => Err(why.clone()),
            Bound::Unreached => {
                Err("this was taken to be unreachable, and so was not captured".into())
            }
            Bound::Number(variable) => match data(variable) {
                Data::Signed(number) => Ok(Value::Long(number as i64)),
                other => Err(absence(&other)),
            },
            Bound::Pretty(variable) => Ok(variable
                .value(scene.types, scene.captured)
                .to_string()
                .into()),
            Bound::Group(variables) => {
                Ok(vars::join(variables, scene.types, scene.captured).into())
            }
            Bound::Text {
                string,
                whole,
                bounded,
            } => {
                let limit = text_limit(*bounded, inputs);
                let text = match (bytes(data(string)), whole) {
                    (Err(_), _) if limit == 0 => Vec::new(),
                    (Err(_), Some(whole)) => bytes(data(whole))?,
                    (text, _) => text?,
                };
                Ok(text[..memchr::memchr(0, &text).unwrap_or(text.len()).min(limit)].into())
            }
            Bound::Bytes(variable) => bytes(data(variable)).map(Value::from),
            Bound::Direct(capture, limits) => {
                direct(*capture, limits, scene.thread.ok_or(NO_THREAD)?, inputs)
            }
            Bound::Live {
                inner,
                plan,
                module,
            } => {
                let inputs: Vec<u64> = inputs.iter().map(|input| input.long() as u64).collect();
                let mut words = Vec::new();
                plan.run(
                    scene.thread.unwrap_or(&NoThread),
                    scene.space.bias(module).unwrap_or_default(),
                    &inputs,
                    &mut words,
                );
                let captured = Fresh {
                    words: &words,
                    outer: scene.captured,
                };
                let result = inner.read(
                    &Scene {
                        captured: &captured,
                        ..*scene
                    },
                    &[],
                );
                result.map_err(|why| {
                    if scene.thread.is_some() {
                        why
                    } else {
                        NO_THREAD.into()
                    }
                })
            }
        }
    }
}

pub const NO_THREAD: &str =
    "no thread of the target is at hand in this probe, so nothing can be read from it";

fn text_limit(bounded: bool, arguments: &[Value]) -> usize {
    if bounded {
        arguments[1].long().max(0) as usize
    } else {
        usize::MAX
    }
}

fn fault(addr: u64) -> String {
    format!("read fault at {addr:#x}")
}

fn absence(data: &Data) -> String {
    match data {
        Data::Absent(Absence::Unreadable { addr }) => fault(*addr),
        Data::Absent(Absence::NotCaptured) => {
            "this is in a register that the engine cannot read; try another --engine".into()
        }
        Data::Absent(Absence::CutShort) => "this probe reads more than one hit can capture".into(),
        _ => "this value is optimised out here; `$x$` prints `?` in its place".into(),
    }
}

fn bytes(data: Data) -> Outcome<Vec<u8>> {
    if let Data::Text { bytes, .. } = data {
        Ok(bytes)
    } else {
        Err(absence(&data))
    }
}

fn direct(
    capture: Capture,
    limits: &Limits,
    thread: &dyn Machine,
    arguments: &[Value],
) -> Outcome<Value> {
    let addr = || arguments[0].long() as u64;
    let read = |len: usize| {
        let mut bytes = vec![0; len];
        if len == 0 || thread.read(addr(), &mut bytes).is_some() {
            Ok(bytes)
        } else {
            Err(fault(addr()))
        }
    };
    match capture {
        Capture::Number { size, signed } => {
            let word = capture::words_of(&read(size.into())?).next().unwrap_or(0);
            Ok(super::builtins::narrow(word as i64, size, signed).into())
        }
        Capture::Text { bounded } => {
            let text = thread.read_string(
                addr(),
                text_limit(bounded, arguments).min(limits.string_len),
            );
            text.map(Value::from).ok_or_else(|| fault(addr()))
        }
        Capture::Bytes => read(text_limit(true, arguments).min(limits.dump)).map(Value::from),
        Capture::Register(choose) => Ok(thread.register(choose(arguments)?.0).into()),
    }
}

/// The capture of a live plan.
struct Fresh<'a> {
    words: &'a [u64],
    outer: &'a dyn Captured,
}

impl Captured for Fresh<'_> {
    fn slot(&self, index: usize) -> &[u64] {
        capture::slots(self.words).nth(index).unwrap_or_default()
    }

    fn entry_slot(&self) -> Option<&[u64]> {
        self.outer.entry_slot()
    }

    fn symbol(&self, addr: u64) -> Option<(&str, u64)> {
        self.outer.symbol(addr)
    }
}

/// Lets a plan that only computes an address, as for a size or an offset, run where there is no thread.
struct NoThread;

impl Machine for NoThread {
    fn register(&self, _: Reg) -> u64 {
        0
    }

    fn vector(&self, _: u8) -> Option<[u8; 16]> {
        None
    }

    fn thread_pointer(&self) -> u64 {
        0
    }

    fn read(&self, _: u64, _: &mut [u8]) -> Option<()> {
        None
    }
}

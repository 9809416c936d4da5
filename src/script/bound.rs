//! A read that has been bound to one place: it turns what was captured there into a value.

use super::capture::{BuiltinCapture, length_limit, read_fault};
use super::limits::ScriptLimits;
use super::process::ModuleMap;
use super::value::ScriptValue;
use crate::arch::Reg;
use crate::dwarf::Module;
use crate::vars::plan::Plan;
use crate::vars::{Absence, Captured, Data, Machine, Types, ValueTexts, Variable, capture};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

pub const NO_THREAD: &str =
    "no thread of the target is at hand in this probe, so nothing can be read from it";

pub enum BoundRead {
    Const(ScriptValue),
    /// It has no meaning at the place, for this reason.
    Failed(String),
    /// Control never comes to it at the place.
    Unreached,
    Number(Variable),
    /// A value as `$x$` prints it.
    Pretty(Variable),
    /// Several of those, as in `$$vars`.
    Group(Vec<Variable>, Rc<RefCell<ValueTexts>>),
    Text {
        string: Variable,
        /// All the bytes up to the call's limit. They serve where `string` ran into unreadable
        /// memory beyond that limit.
        up_to_limit: Option<Variable>,
        bounded: bool,
    },
    Bytes(Variable),
    /// What a built-in takes straight from the stopped thread.
    Direct(BuiltinCapture, ScriptLimits),
    Live(Box<LiveRead>),
}

/// A read that depends on the script's state. It has a plan of its own, which is run on the stopped
/// thread when the handler comes to it.
pub struct LiveRead {
    pub plan: Plan,
    /// The module whose addresses the plan uses.
    pub module: Arc<Module>,
    /// What the capture of that plan means.
    pub read: BoundRead,
}

/// What a bound read is answered from.
#[derive(Clone, Copy)]
pub struct ReadContext<'a> {
    pub captured: &'a dyn Captured,
    pub types: &'a Types,
    pub thread: Option<&'a dyn Machine>,
    pub modules: &'a ModuleMap,
}

impl ReadContext<'_> {
    fn data(&self, variable: &Variable) -> Data {
        variable.value(self.types, self.captured).data
    }

    fn bytes(&self, variable: &Variable) -> Result<Vec<u8>, String> {
        match self.data(variable) {
            Data::Text { bytes, .. } => Ok(bytes),
            other => Err(why_absent(&other)),
        }
    }
}

impl BoundRead {
    /// The value at one event, or the message of the error that the handler gets in its place.
    pub fn read(
        &self,
        context: &ReadContext,
        inputs: &[ScriptValue],
    ) -> Result<ScriptValue, String> {
        match self {
            BoundRead::Const(value) => Ok(value.clone()),
            BoundRead::Failed(why) => Err(why.clone()),
            BoundRead::Unreached => {
                Err("this was taken to be unreachable, and so was not captured".into())
            }
            BoundRead::Number(variable) => match context.data(variable) {
                Data::Signed(number) => Ok(ScriptValue::Long(number as i64)),
                other => Err(why_absent(&other)),
            },
            BoundRead::Pretty(variable) => {
                let value = variable.value(context.types, context.captured);
                Ok(value.to_string().into())
            }
            BoundRead::Group(variables, texts) => {
                let mut texts = texts.borrow_mut();
                Ok(texts
                    .join(variables, context.types, context.captured)
                    .into())
            }
            BoundRead::Text {
                string,
                up_to_limit,
                bounded,
            } => {
                let limit = length_limit(*bounded, inputs);
                let text = match (context.bytes(string), up_to_limit) {
                    (Ok(text), _) => text,
                    (Err(_), _) if limit == 0 => Vec::new(),
                    (Err(_), Some(up_to_limit)) => context.bytes(up_to_limit)?,
                    (Err(why), None) => return Err(why),
                };
                let len = memchr::memchr(0, &text).unwrap_or(text.len());
                Ok(text[..len.min(limit)].into())
            }
            BoundRead::Bytes(variable) => Ok(context.bytes(variable)?.into()),
            BoundRead::Direct(capture, limits) => {
                let thread = context.thread.ok_or(NO_THREAD)?;
                capture.read_from(thread, inputs, limits)
            }
            BoundRead::Live(live) => live.run(context, inputs),
        }
    }
}

impl LiveRead {
    fn run(&self, context: &ReadContext, inputs: &[ScriptValue]) -> Result<ScriptValue, String> {
        let inputs: Vec<u64> = inputs.iter().map(|input| input.long() as u64).collect();
        let thread = context.thread.unwrap_or(&NoThread);
        let bias = context.modules.bias(&self.module).unwrap_or_default();
        let mut words = Vec::new();
        self.plan.run(thread, bias, &inputs, &mut words);
        let captured = LiveCapture {
            words: &words,
            of_site: context.captured,
        };
        let live_context = ReadContext {
            captured: &captured,
            ..*context
        };
        match self.read.read(&live_context, &[]) {
            Err(_) if context.thread.is_none() => Err(NO_THREAD.into()),
            result => result,
        }
    }
}

fn why_absent(data: &Data) -> String {
    match data {
        Data::Absent(Absence::Unreadable { addr }) => read_fault(*addr),
        Data::Absent(Absence::NotCaptured) => {
            "this is in a register that the engine cannot read; try another --engine".into()
        }
        Data::Absent(Absence::CutShort) => "this probe reads more than one hit can capture".into(),
        _ => "this value is optimised out here; `$x$` prints `?` in its place".into(),
    }
}

/// The capture of a live plan. Whatever is not a slot comes from the capture of the site.
struct LiveCapture<'a> {
    words: &'a [u64],
    of_site: &'a dyn Captured,
}

impl Captured for LiveCapture<'_> {
    fn slot(&self, index: usize) -> &[u64] {
        capture::slots(self.words).nth(index).unwrap_or_default()
    }

    fn entry_slot(&self) -> Option<&[u64]> {
        self.of_site.entry_slot()
    }

    fn symbol(&self, addr: u64) -> Option<(&str, u64)> {
        self.of_site.symbol(addr)
    }
}

/// Lets a plan that only computes an address, as for a size or an offset, run without a thread.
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

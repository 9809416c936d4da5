//! One entry of a table of built-ins, and one call of it.

use super::state::BuiltinState;
use crate::script::capture::BuiltinCapture;
use crate::script::diagnostic::{Diagnostic, Span};
use crate::script::event::ProbeEvent;
use crate::script::value::{ScriptType, ScriptValue};

/// A failure is the message that `catch` gets.
pub type BuiltinResult<T = ScriptValue> = Result<T, String>;

pub type BuiltinFunction = fn(&mut BuiltinCall) -> BuiltinResult;

pub struct Builtin {
    /// As a script function is declared: `name:result(parameter:type, ...)`. Entries may share a
    /// name if they differ in the number of parameters.
    pub signature: &'static str,
    /// Its line of the reference page, which a test generates.
    #[cfg(test)]
    pub doc: &'static str,
    pub needs: BuiltinNeeds,
    pub run: BuiltinFunction,
}

/// What a call asks of the engine.
#[derive(Clone, Copy)]
pub enum BuiltinNeeds {
    Nothing,
    /// Each hit must have its own time.
    Clock,
    /// It keeps state between events, so they must come in their true order.
    Order,
    /// It reads the target, and gets the result from `BuiltinCall::captured`.
    Capture(BuiltinCapture),
    /// The thread must be stopped while it runs, for this reason.
    Stop(&'static str),
    /// It needs nothing, and does nothing but give its value. A call whose value is not used can go.
    NoEffect,
    /// Its value is its first argument, unless it fails.
    SameAsFirstArgument,
    /// It reads the ids of the process's user or of its parent, which a probe in the kernel must copy.
    Credentials,
    /// It reads the process's arguments, likewise.
    CommandLine,
    /// It tells the processor, for which a thread at a site must be stopped.
    Processor,
    Kernel(KernelUse),
}

/// What a call reads of the kernel, at the address that is its first argument.
#[derive(Clone, Copy)]
pub enum KernelUse {
    /// Nothing: it gives the address of the thread's `task_struct`.
    Task,
    /// The kernel's stack, and nothing at an address.
    Stack,
    Number {
        size: u8,
        signed: bool,
    },
    /// A C string. If `bounded`, it is at most as long as the second argument.
    Text {
        bounded: bool,
    },
    Object {
        size: usize,
    },
    Bytes {
        len_argument: usize,
    },
}

/// An entry that needs nothing from the engine.
pub const fn builtin(signature: &'static str, _doc: &'static str, run: BuiltinFunction) -> Builtin {
    Builtin {
        signature,
        #[cfg(test)]
        doc: _doc,
        needs: BuiltinNeeds::Nothing,
        run,
    }
}

impl Builtin {
    pub(super) const fn needs(self, needs: BuiltinNeeds) -> Builtin {
        Builtin { needs, ..self }
    }

    pub(super) const fn captures(self, capture: BuiltinCapture) -> Builtin {
        self.needs(BuiltinNeeds::Capture(capture))
    }

    pub(super) const fn uses(self, what: KernelUse) -> Builtin {
        self.needs(BuiltinNeeds::Kernel(what))
    }

    pub(super) const fn has_no_effect(self) -> Builtin {
        self.needs(BuiltinNeeds::NoEffect)
    }

    /// The type of its result, as its signature writes it.
    pub fn result_name(&self) -> &'static str {
        let head = self.signature.split('(').next().unwrap_or_default();
        head.split_once(':').map_or("void", |(_, ty)| ty)
    }

    /// The name and the type of each parameter, as its signature writes them.
    pub fn parameter_names(&self) -> impl Iterator<Item = (&'static str, &'static str)> + use<> {
        let list = self.signature.split(['(', ')']).nth(1).unwrap_or_default();
        list.split_terminator(", ")
            .filter_map(|parameter| parameter.split_once(':'))
    }

    /// Whether it does nothing but give its value, or fail.
    pub fn only_reads(&self) -> bool {
        match self.needs {
            BuiltinNeeds::NoEffect => true,
            // The others that need the clock change a stopwatch or an indentation.
            BuiltinNeeds::Clock => self.result() == ScriptType::Long,
            BuiltinNeeds::Capture(_) | BuiltinNeeds::Kernel(_) => self.result_name() != "void",
            _ => false,
        }
    }

    pub fn name(&self) -> &'static str {
        self.signature.split([':', '(']).next().unwrap_or_default()
    }

    /// The type of its result.
    pub fn result(&self) -> ScriptType {
        script_type(self.result_name())
    }

    /// The types of its parameters.
    pub fn parameters(&self) -> impl Iterator<Item = ScriptType> {
        self.parameter_names().map(|(_, ty)| script_type(ty))
    }
}

fn script_type(name: &str) -> ScriptType {
    match name {
        "long" => ScriptType::Long,
        "string" => ScriptType::Text,
        _ => ScriptType::Void,
    }
}

/// One call. The arguments have the number and the types that the signature gives.
pub struct BuiltinCall<'a> {
    pub arguments: &'a [ScriptValue],
    pub event: &'a ProbeEvent<'a>,
    pub state: &'a mut BuiltinState,
    /// Which of the routine's reads is this call's capture.
    pub read: Option<usize>,
    pub span: Span,
}

impl<'a> BuiltinCall<'a> {
    /// An argument that is a number.
    pub(super) fn long(&self, index: usize) -> i64 {
        self.arguments[index].long()
    }

    /// An argument that is a string.
    pub(super) fn text(&self, index: usize) -> &'a [u8] {
        self.arguments[index].text()
    }

    /// What the entry's `BuiltinCapture` describes.
    pub(super) fn captured(&self) -> BuiltinResult {
        let read = self.read.expect("the entry declares a capture");
        self.event.read(read, self.arguments)
    }

    /// Makes a result of a string that could be longer than `MAXSTRINGLEN` allows.
    pub(super) fn string(&mut self, text: impl AsRef<[u8]>) -> BuiltinResult {
        Ok(self.state.string(text.as_ref(), self.span))
    }

    pub(super) fn print(&mut self, text: impl AsRef<[u8]>) -> BuiltinResult {
        self.state.out.extend_from_slice(text.as_ref());
        Ok(ScriptValue::NOTHING)
    }

    pub(super) fn warn(&mut self, message: String) {
        self.state.warnings.push(Diagnostic::warning(None, message));
    }
}

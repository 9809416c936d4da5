//! The built-in functions. Each is one entry of a table: its signature, its documentation, what it needs from the
//! engine, and what it does. The checker, the interpreter and the reference page all go by these entries.

mod context;
mod memory;
mod numbers;
mod output;
#[cfg(test)]
mod reference;
mod registers;
mod strings;
mod symbols;
mod time;
mod world;

use super::diagnostic::Span;
use super::event::Event;
use super::value::{Type, Value};
use crate::arch::Reg;
pub use memory::MEMORY;
pub use registers::narrow;
pub use world::World;

/// The tables, under the headings of the reference page.
static TABLES: [(&str, &[Builtin]); 9] = [
    ("The probe and the process", context::TABLE),
    ("Output and control", output::TABLE),
    ("Strings", strings::TABLE),
    ("Numbers", numbers::TABLE),
    ("Time", time::TABLE),
    ("Strings and buffers in the target", memory::TABLE),
    ("Numbers in the target", memory::NUMBERS),
    ("Registers", registers::TABLE),
    ("Symbols and backtraces", symbols::TABLE),
];

/// A failure is the message that `catch` gets.
type Outcome<T = Value> = Result<T, String>;

pub struct Builtin {
    /// As a script function is declared: `name:result(parameter:type, ...)`. Entries may share a name if they differ
    /// in the number of parameters.
    pub signature: &'static str,
    #[cfg(test)]
    doc: &'static str,
    pub needs: Needs,
    pub run: fn(&mut Call) -> Outcome,
}

#[derive(Clone, Copy)]
pub enum Needs {
    Nothing,
    /// Each hit must have its own time.
    Clock,
    /// It keeps state between events, so they must come in their true order.
    Order,
    /// It reads the target, and gets the result from `Call::captured`.
    Capture(Capture),
    /// The thread must wait while it runs, for this reason.
    Stop(&'static str),
}

/// Picks a register by a call's arguments, and says how many of its bytes are meant.
pub type ChooseRegister = fn(&[Value]) -> Outcome<(Reg, u8)>;

/// A read that is described by a call's arguments, and so can be planned where those are known ahead.
#[derive(Clone, Copy)]
pub enum Capture {
    /// At the first argument.
    Number {
        size: u8,
        signed: bool,
    },
    /// The C string at the first argument; if `bounded`, at most as long as the second.
    Text {
        bounded: bool,
    },
    /// At the first argument, as many as the second, up to `MAXDUMP`.
    Bytes,
    Register(ChooseRegister),
}

const fn builtin(
    signature: &'static str,
    _doc: &'static str,
    run: fn(&mut Call) -> Outcome,
) -> Builtin {
    Builtin {
        signature,
        #[cfg(test)]
        doc: _doc,
        needs: Needs::Nothing,
        run,
    }
}

impl Builtin {
    const fn needs(self, needs: Needs) -> Builtin {
        Builtin { needs, ..self }
    }

    const fn captures(self, capture: Capture) -> Builtin {
        self.needs(Needs::Capture(capture))
    }

    pub fn name(&self) -> &'static str {
        self.signature.split([':', '(']).next().unwrap_or_default()
    }

    pub fn result(&self) -> Type {
        annotated(self.signature.split('(').next().unwrap_or_default())
    }

    pub fn parameters(&self) -> impl Iterator<Item = Type> {
        let list = self.signature.split(['(', ')']).nth(1).unwrap_or_default();
        list.split_terminator(", ").map(annotated)
    }
}

fn annotated(name: &str) -> Type {
    match name.split_once(':') {
        Some((_, "long")) => Type::Long,
        Some((_, "string")) => Type::Text,
        _ => Type::Void,
    }
}

pub fn all() -> impl Iterator<Item = &'static Builtin> {
    TABLES.iter().flat_map(|(_, table)| *table)
}

pub fn named(name: &str) -> impl Iterator<Item = &'static Builtin> {
    all().filter(move |builtin| builtin.signature.starts_with(name) && builtin.name() == name)
}

/// One call. The arguments have the number and the types of the signature.
pub struct Call<'a> {
    pub arguments: &'a [Value],
    pub event: &'a Event<'a>,
    pub world: &'a mut World,
    /// Which of the routine's reads is this call's capture.
    pub read: Option<usize>,
    pub span: Span,
}

impl<'a> Call<'a> {
    fn long(&self, index: usize) -> i64 {
        self.arguments[index].long()
    }

    fn text(&self, index: usize) -> &'a [u8] {
        self.arguments[index].text()
    }

    /// What the entry's `Capture` describes.
    fn captured(&self) -> Outcome {
        self.event.read(
            self.read.expect("the entry declares a capture"),
            self.arguments,
        )
    }

    /// A result that could be longer than `MAXSTRINGLEN` allows.
    fn string(&mut self, text: impl AsRef<[u8]>) -> Outcome {
        Ok(self.world.string(text.as_ref(), self.span))
    }

    fn print(&mut self, text: impl AsRef<[u8]>) -> Outcome {
        self.world.out.extend_from_slice(text.as_ref());
        Ok(Value::NOTHING)
    }
}

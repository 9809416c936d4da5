//! What the tracer must know of each language.

use crate::dwarf::Module;
use crate::vars::{ScriptLanguage, Value};

/// Whose code a file is, from the likeliest to hold a fault to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CodeOrigin {
    User,
    /// An installed package.
    Package,
    /// The language's own library, or code that has no file.
    Standard,
}

pub trait Interpreter: Sync {
    fn language(&self) -> ScriptLanguage;

    /// What the name of its program always contains.
    fn program_name(&self) -> &'static str;

    /// Its program defines or imports one of these.
    fn entry_symbols(&self) -> &'static [&'static str];

    /// `None` unless the module holds the interpreter. Then it is the version, as the major number
    /// times 100 plus the minor number, or the name of a version that the agent cannot read.
    fn version(&self, module: &Module) -> Option<Result<u32, String>>;

    /// The versions that the agent can read, in words.
    fn known_versions(&self) -> &'static str;

    /// The agent, as an ELF file.
    fn agent(&self) -> &'static [u8];

    /// Whether the interpreter has made this name up, for code that is in no file.
    fn is_made_up(&self, file: &str) -> bool;

    /// `path` is absolute.
    fn origin(&self, path: &str) -> CodeOrigin;

    /// Whether a loop begins on this line of source, which has lost its indentation.
    fn starts_loop(&self, line: &str) -> bool;

    /// Whether control can go back to an earlier line with no loop. If so, each iteration of a loop must
    /// start on the loop's first line.
    fn goes_back_without_loop(&self) -> bool;

    /// Words for an error that ends a script, given its value.
    fn describe_error(&self, error: &Value) -> String {
        error.to_string()
    }

    /// The name of a function for which the agent has none, from the line that defines it.
    fn function_name(&self, _definition: &str) -> Option<String> {
        None
    }
}

/// The bytes of a constant that the module exports.
pub fn constant<'m>(module: &'m Module, name: &str) -> Option<&'m [u8]> {
    let symbol = module.symbol_named(name)?;
    let end = crate::base::LinkAddr(symbol.addr.0.checked_add(symbol.size)?);
    module.bytes(symbol.addr..end)
}

/// Whether the line's first word is one of these.
pub fn starts_with_keyword(line: &str, keywords: &[&str]) -> bool {
    let mut words = line.split(|c: char| !c.is_alphanumeric() && c != '_');
    words.next().is_some_and(|word| keywords.contains(&word))
}

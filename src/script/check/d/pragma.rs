//! The lines of a D program that start with `#`.

use crate::script::diagnostic::{Diagnostic, Result};
use crate::script::dtrace::DOptions;
use crate::script::front::d::ast::ControlLine;

const STABILITIES: [&str; 8] = [
    "internal", "private", "obsolete", "external", "unstable", "evolving", "stable", "standard",
];

/// Sets the option that the line names. Any other line is only checked.
pub fn apply(line: &ControlLine, options: &mut DOptions) -> Result<()> {
    let refuse = |message: &str| Diagnostic::parse(line.span, message);
    let words: Vec<&str> = line.text.split_whitespace().collect();
    let has_stability = |attributes: &str| {
        let first = attributes.split('/').next().unwrap_or_default();
        STABILITIES.contains(&&*first.to_ascii_lowercase())
    };
    match words[..] {
        ["pragma", "D", "option", setting] => options
            .apply(setting)
            .map_err(|why| Diagnostic::semantic(line.span, why)),
        ["pragma", "D", "option", ..] => Err(refuse(
            "write `#pragma D option name=value`, with no spaces in the value",
        )),
        ["pragma", "D", "error", ..] | ["error", ..] => Err(Diagnostic::semantic(
            line.span,
            "the program reports an error",
        )),
        ["pragma", "D", "attributes", attributes, _, ..] if has_stability(attributes) => Ok(()),
        ["pragma", "D", "attributes", ..] => Err(refuse(
            "write `#pragma D attributes Stable/Stable/Common name`",
        )),
        ["pragma", "D", "depends_on", "library", ..] => {
            Err(refuse("there are no libraries of D to depend on").help("include the file with -C"))
        }
        ["pragma", ..] | ["ident" | "line", ..] => Ok(()),
        // What a preprocessor leaves to say where a line came from.
        [number, ..] if number.parse::<u32>().is_ok() => Ok(()),
        _ => Err(refuse("this line is for the C preprocessor").help("run the program with -C")),
    }
}

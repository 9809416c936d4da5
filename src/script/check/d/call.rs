//! Checking calls against the signatures of D's built-ins.

use super::checker::DChecker;
use super::nodes::DValue;
use super::types::CTypeId;
use crate::script::builtins::{self, Builtin};
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::front::ast::Identifier;
use crate::script::front::d::ast::DExpr;
use crate::script::program::Node;

/// The most that one call may copy out of a process or the kernel. A capture gives its length in 16
/// bits.
const MAX_COPY_BYTES: i64 = 32 << 10;

const DESTRUCTIVE: [&str; 9] = [
    "system",
    "stop",
    "raise",
    "copyout",
    "copyoutstr",
    "breakpoint",
    "panic",
    "chill",
    "freopen",
];

/// What needs DTrace's own code in the kernel, or in a Java machine.
const OF_THE_KERNEL: [&str; 12] = [
    "jstack",
    "pcap",
    "d_path",
    "getmajor",
    "getminor",
    "link_ntop",
    "mutex_owned",
    "mutex_owner",
    "mutex_type_adaptive",
    "rw_read_held",
    "rw_write_held",
    "rw_iswriter",
];

pub const AGGREGATING: [&str; 9] = [
    "count",
    "sum",
    "min",
    "max",
    "avg",
    "stddev",
    "quantize",
    "lquantize",
    "llquantize",
];

pub fn is_in(table: &[Builtin], name: &str) -> bool {
    table.iter().any(|entry| entry.name() == name)
}

/// The error for a call that does not have this form.
pub fn usage(name: &Identifier, form: &str) -> Diagnostic {
    Diagnostic::semantic(name.span, format!("wrong arguments for `{}`", name.text))
        .help(format!("it is `{form}`"))
}

fn unknown_function(name: &Identifier) -> Diagnostic {
    let text = &*name.text;
    let error = |message: String| Diagnostic::semantic(name.span, message);
    if DESTRUCTIVE.contains(&text) {
        return error(format!(
            "`{text}` is a destructive action, and a D program may only watch"
        ))
        .help("print what you need, and act on the output");
    }
    if OF_THE_KERNEL.contains(&text) {
        return error(format!("`{text}` is not provided"))
            .help("in a probe of the kernel, follow the members of `args[]` or `curthread`");
    }
    if AGGREGATING.contains(&text) {
        return error(format!("`{text}` can only be assigned to an aggregation"))
            .help(format!("write `@name[key] = {text}(..);`"));
    }
    let known = builtins::d::functions().map(|entry| entry.name());
    error(format!("unknown function `{text}`")).suggest(text, known.chain(AGGREGATING))
}

/// The entry that takes so many arguments.
pub fn entry_for(name: &Identifier, given: usize) -> Result<&'static Builtin> {
    let mut forms = Vec::new();
    for entry in builtins::d::functions().filter(|entry| entry.name() == &*name.text) {
        let optional = entry
            .parameter_names()
            .filter(|(_, ty)| ty.ends_with('?'))
            .count();
        let most = entry.parameter_names().count();
        if entry.signature.ends_with("...)") || (most - optional..=most).contains(&given) {
            return Ok(entry);
        }
        forms.push(entry.signature);
    }
    Err(if forms.is_empty() {
        unknown_function(name)
    } else {
        usage(name, &forms.join("` or `"))
    })
}

impl DChecker<'_> {
    /// A call within an expression.
    pub fn subroutine(
        &mut self,
        name: &Identifier,
        arguments: &[DExpr],
        span: Span,
    ) -> Result<DValue> {
        if is_in(builtins::d::ACTIONS, &name.text) || is_in(builtins::d::SPECULATIONS, &name.text) {
            let message = format!(
                "`{}` is an action, and can only be a statement of its own",
                name.text
            );
            return Err(Diagnostic::semantic(span, message)
                .help("put it in an `if`, or in a clause with a predicate"));
        }
        self.call(name, arguments, span)
    }

    /// A call of a built-in whose signature lists its parameters.
    pub fn call(&mut self, name: &Identifier, arguments: &[DExpr], span: Span) -> Result<DValue> {
        let entry = entry_for(name, arguments.len())?;
        let mut operands = Vec::new();
        for (argument, (parameter, ty)) in arguments.iter().zip(entry.parameter_names()) {
            let ty = ty.trim_end_matches('?');
            let node = match ty {
                "aggregation" => {
                    Node::constant(self.aggregation_named(argument)?.index, argument.span)
                }
                _ => self.argument(argument, parameter, ty)?,
            };
            if let Some(number) = node.number() {
                self.check_constant_argument(entry, parameter, number, argument.span)?;
            }
            operands.push(node);
        }
        Ok(DValue::new(
            Node::call(entry, operands, span),
            self.types.of_signature(entry.result_name()),
        ))
    }

    fn argument(&mut self, argument: &DExpr, parameter: &str, ty: &str) -> Result<Node> {
        let value = self.value(argument)?;
        if parameter == "to" && self.types.is_string(value.ty) {
            return Err(self
                .mismatch(&value, "a pointer")
                .help("a string cannot be written to; `alloca` gives memory that can"));
        }
        // An address may be given as a pointer too.
        if ty == "uintptr_t" && self.types.pointee(value.ty).is_some() {
            return Ok(self
                .cast(value, CTypeId::UNSIGNED_LONG, argument.span)?
                .node);
        }
        let ty = self.types.of_signature(ty);
        self.convert(value, ty)
    }

    /// Refuses a size or a count that could only fail when the clause runs.
    fn check_constant_argument(
        &mut self,
        entry: &Builtin,
        parameter: &str,
        number: i64,
        span: Span,
    ) -> Result<()> {
        let options = &mut self.program.options;
        let scratch = options.scratch_size as i64;
        let allowed = match (entry.name(), parameter) {
            ("alloca", "size") => 0..=scratch,
            ("copyin" | "copyinto", "size") => 0..=scratch.min(MAX_COPY_BYTES),
            ("tracemem", "size") => 1..=MAX_COPY_BYTES,
            (_, "frames") => 1..=i64::MAX,
            (_, "unused") => 0..=i64::MAX,
            _ => return Ok(()),
        };
        if !allowed.contains(&number) {
            let (least, most) = allowed.into_inner();
            let limit = if most == i64::MAX {
                "or more".to_owned()
            } else {
                format!("to {most}")
            };
            return Err(Diagnostic::semantic(
                span,
                format!("this must be {least} {limit}"),
            ));
        }
        if parameter == "size" && entry.name() != "alloca" {
            options.copy_size = options.copy_size.max(number as usize);
        }
        Ok(())
    }
}

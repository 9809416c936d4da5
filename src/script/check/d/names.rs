//! Names that are no variables of the program: built-in ones, the probe's arguments, inlines,
//! enumerators and macros.

use super::checker::DChecker;
use super::constants::constant_named;
use super::nodes::{DValue, call_shared};
use super::probe::ProbeArguments;
use super::types::{CTypeId, POINTER_BYTES};
use crate::arch::Reg;
use crate::probe::Root;
use crate::script::builtins::{self, Builtin, d::support};
use crate::script::check::budget;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::event::SyscallField;
use crate::script::front::d::ast::{DExpr, InlineDefinition, IntegerLiteral, VariableScope};
use crate::script::operator::BinaryOperator;
use crate::script::program::{Access, AccessRoot, Node, Operation, Unplanned};
use nix::unistd;
use std::rc::Rc;

/// DTrace's variables that stand for things which only its kernel module knows.
const OF_THE_KERNEL: [&str; 5] = ["ipl", "curcpu", "root", "chip", "lgrp"];

fn built_in_variable(name: &str) -> Option<&'static Builtin> {
    builtins::d::VARIABLES
        .iter()
        .find(|variable| variable.name() == name)
}

/// The number of `arg0` to `arg9`.
fn argument_number(name: &str) -> Option<usize> {
    match name.strip_prefix("arg")?.as_bytes() {
        [digit @ b'0'..=b'9'] => Some(usize::from(digit - b'0')),
        _ => None,
    }
}

impl DChecker<'_> {
    pub fn is_read_only_name(&self, name: &str) -> bool {
        self.enumerators.contains_key(name)
            || self.inlines.contains_key(name)
            || built_in_variable(name).is_some()
            || argument_number(name).is_some()
            || name == "args"
            || name == "uregs"
    }

    /// What a name stands for that is no variable of the program.
    pub fn named_value(&mut self, scope: VariableScope, name: &str, span: Span) -> Result<DValue> {
        if scope != VariableScope::Global {
            return Err(self.unknown_variable(scope, name, span));
        }
        if let Some((_, value)) = self
            .clause
            .bindings
            .iter()
            .find(|(bound, _)| **bound == *name)
        {
            return Ok(DValue {
                node: Node {
                    span,
                    ..value.node.clone()
                },
                ..*value
            });
        }
        if let Some(&value) = self.enumerators.get(name) {
            return Ok(DValue::number(value, CTypeId::INT, span));
        }
        if let Some(inline) = self.inlines.get(name).cloned() {
            return self.expand_inline(&inline, Vec::new(), span);
        }
        if let Some(variable) = built_in_variable(name) {
            let ty = self.types.of_signature(variable.result_name());
            return Ok(DValue::new(Node::call(variable, Vec::new(), span), ty));
        }
        if let Some(number) = argument_number(name) {
            return self.numbered_argument(number, span);
        }
        if name == "args" || name == "uregs" {
            return Err(Diagnostic::semantic(
                span,
                format!("`{name}` needs an index, as in `{name}[0]`"),
            ));
        }
        match constant_named(name) {
            Some(value) if i32::try_from(value).is_ok() => {
                Ok(DValue::number(value, CTypeId::INT, span))
            }
            Some(value) => Ok(DValue::number(value, CTypeId::LONG, span)),
            None => Err(self.unknown_variable(scope, name, span)),
        }
    }

    fn unknown_variable(&mut self, scope: VariableScope, name: &str, span: Span) -> Diagnostic {
        if name.contains('`') {
            let error = Diagnostic::semantic(
                span,
                format!("`{name}` is a symbol, and symbols cannot be named here"),
            );
            return error
                .help("reach the kernel's data from a tracepoint's arguments or from `curthread`");
        }
        self.has_met_unknown_variable = true;
        let prefix = match scope {
            VariableScope::Global if OF_THE_KERNEL.contains(&name) => {
                let error = Diagnostic::semantic(
                    span,
                    format!("DTrace's variable `{name}` is not provided"),
                );
                return error
                    .help("`curthread` leads to much of the same in a probe of the kernel");
            }
            VariableScope::Global => "",
            VariableScope::Thread => "self->",
            VariableScope::Clause => "this->",
        };
        let mut known: Vec<&str> = Vec::new();
        known.extend(
            self.variables
                .keys()
                .filter(|(other, _)| *other == scope)
                .map(|(_, name)| &**name),
        );
        if scope == VariableScope::Global {
            known.extend(
                builtins::d::VARIABLES
                    .iter()
                    .map(|variable| variable.name()),
            );
        }
        known.sort_unstable();
        Diagnostic::semantic(span, format!("unknown variable `{prefix}{name}`"))
            .help("assign to it in an earlier clause, or declare it")
            .suggest(name, known)
    }

    /// `name[keys]`, if that is `args`, `uregs` or an inline that has parameters.
    pub fn indexed_name(
        &mut self,
        name: &str,
        keys: &[DExpr],
        span: Span,
    ) -> Result<Option<DValue>> {
        if let Some(inline) = self
            .inlines
            .get(name)
            .filter(|inline| !inline.parameters.is_empty())
            .cloned()
        {
            let mut arguments = Vec::new();
            for key in keys {
                arguments.push(self.value(key)?);
            }
            return self.expand_inline(&inline, arguments, span).map(Some);
        }
        let ("args" | "uregs", [index]) = (name, keys) else {
            return Ok(None);
        };
        let index = self.constant(index, &format!("the index of `{name}`"))? as usize;
        if name == "args" {
            return self.typed_argument(index, span).map(Some);
        }
        if index > usize::from(Reg::PC.0) {
            return Err(Diagnostic::semantic(span, "this is no register")
                .help("write `uregs[R_PC]`, `R_SP`, `R_FP` or `R_R0`"));
        }
        let node = call_shared("dwarf_register", vec![Node::constant(index, span)], span);
        Ok(Some(DValue::new(node, CTypeId::UNSIGNED_LONG)))
    }

    pub fn expand_inline(
        &mut self,
        inline: &InlineDefinition,
        arguments: Vec<DValue>,
        span: Span,
    ) -> Result<DValue> {
        if arguments.len() != inline.parameters.len() {
            let message = format!(
                "the inline `{}` takes {} key(s)",
                inline.name.text,
                inline.parameters.len()
            );
            return Err(Diagnostic::semantic(span, message));
        }
        self.budget.spend(budget::INLINE, span)?;
        let mut bindings = Vec::new();
        for (parameter, argument) in inline.parameters.iter().zip(arguments) {
            let ty = self.type_named(parameter)?;
            let name: Rc<str> = parameter
                .declarator
                .name
                .as_ref()
                .map_or("".into(), |it| it.text.clone());
            bindings.push((name, DValue::new(self.convert(argument, ty)?, ty)));
        }
        let ty = self.type_named(&inline.ty)?;
        let mut value = self.with_bindings(bindings, &inline.value)?;
        if value.translator.is_none() || !self.types.are_same(value.ty, ty) {
            value = DValue::new(self.convert(value, ty)?, ty);
        }
        value.node.span = span;
        Ok(value)
    }

    /// One of the prelude's inlines that make a derived probe out of the one that serves it.
    pub fn derived_value(&mut self, inline: &str, span: Span) -> Result<DValue> {
        let derived = self.clause.derived.take();
        let value = self.named_value(VariableScope::Global, inline, span);
        self.clause.derived = derived;
        value
    }

    /// `arg0` to `arg9`. One that the probe does not have is 0.
    fn numbered_argument(&mut self, number: usize, span: Span) -> Result<DValue> {
        let Some(derived) = self.clause.derived else {
            return Ok(DValue::new(self.raw_argument(number, span), CTypeId::LONG));
        };
        if number >= derived.arguments.len() {
            return Ok(DValue::number(0, CTypeId::LONG, span));
        }
        let value = self.typed_argument(number, span)?;
        if value.translator.is_some() {
            return Err(Diagnostic::semantic(
                span,
                format!("this probe has `args[{number}]`, which is no number"),
            ));
        }
        self.cast(value, CTypeId::LONG, span)
    }

    fn raw_argument(&self, number: usize, span: Span) -> Node {
        let leaf = |op| Node::new(op, Vec::new(), span);
        let register = |reg: Reg| {
            call_shared(
                "dwarf_register",
                vec![Node::constant(u32::from(reg.0), span)],
                span,
            )
        };
        match (self.clause.arguments, number) {
            (ProbeArguments::OfEvent(count), _) if number < count => {
                leaf(Operation::Argument(number))
            }
            (ProbeArguments::Tracepoint(tracepoint), _) if number < tracepoint.arguments.len() => {
                // The kernel has widened each argument without its sign.
                let signed_size = tracepoint.signed_size(number).unwrap_or(POINTER_BYTES);
                leaf(Operation::Argument(number)).narrowed(signed_size, true)
            }
            (ProbeArguments::Profile, 1) => call_shared("uaddr", Vec::new(), span),
            (ProbeArguments::Syscall { returns: false }, 0..6) => {
                leaf(Operation::Syscall(SyscallField::Argument(number)))
            }
            (ProbeArguments::Syscall { returns: true }, 0 | 1) => {
                leaf(Operation::Syscall(SyscallField::Result))
            }
            (ProbeArguments::FunctionEntry, _) => match Reg::ARGUMENTS.get(number) {
                Some(&reg) => register(reg),
                None => {
                    let offset = crate::arch::stack_argument_offset(number - Reg::ARGUMENTS.len());
                    let address = register(Reg::STACK_POINTER)
                        .binary(BinaryOperator::Add, Node::constant(offset, span));
                    call_shared("user_long_error", vec![address], span)
                }
            },
            (ProbeArguments::FunctionReturn, 0) => {
                Node::call(&support::RETURN_OFFSET, Vec::new(), span)
            }
            (ProbeArguments::FunctionReturn, 1) => register(Reg::RESULT),
            (ProbeArguments::Mark { fewest, most }, _) if number < most => {
                let root = AccessRoot::Variable(format!("arg{}", number + 1));
                let access = Access {
                    root,
                    steps: Vec::new(),
                    address_of: false,
                    pretty: None,
                };
                let read = leaf(Operation::Unplanned(Rc::new(Unplanned::Access(access))));
                if number < fewest {
                    return read;
                }
                let exists = Node::new(
                    Operation::Unplanned(Rc::new(Unplanned::Defined)),
                    vec![read.clone()],
                    span,
                );
                Node::new(
                    Operation::If,
                    vec![exists, read, Node::constant(0, span)],
                    span,
                )
            }
            _ => Node::constant(0, span),
        }
    }

    /// `args[index]`. Only tracepoints and the proc provider know types.
    fn typed_argument(&mut self, index: usize, span: Span) -> Result<DValue> {
        let count = match (self.clause.derived, self.clause.arguments) {
            (Some(derived), _) => derived.arguments.len(),
            (_, ProbeArguments::Tracepoint(tracepoint)) => tracepoint.arguments.len(),
            (_, ProbeArguments::OfEvent(count) | ProbeArguments::Mark { most: count, .. }) => count,
            (_, ProbeArguments::Syscall { returns: false }) => 6,
            (
                _,
                ProbeArguments::Syscall { returns: true }
                | ProbeArguments::FunctionReturn
                | ProbeArguments::Profile,
            ) => 2,
            (_, ProbeArguments::FunctionEntry) => 32,
            (_, ProbeArguments::None) => 0,
        };
        if index >= count {
            let error = Diagnostic::semantic(span, format!("this probe has {count} argument(s)"));
            return Err(error.help("`dtrace -lvn DESCRIPTION` lists them"));
        }
        if let Some(derived) = self.clause.derived {
            return self.derived_value(derived.arguments[index], span);
        }
        let raw = DValue::new(self.raw_argument(index, span), CTypeId::LONG);
        let ProbeArguments::Tracepoint(tracepoint) = self.clause.arguments else {
            return Ok(raw);
        };
        let ty = self.types.take_in(tracepoint.arguments[index].1);
        // A small structure that is passed by value stays a number.
        Ok(if self.types.scalar(ty).is_some() {
            DValue::new(raw.node, ty)
        } else {
            raw
        })
    }

    /// The text of `$1`, `$pid` and the like. `name` has no `$`. `None` is the pid of a command,
    /// which is not known yet.
    pub fn macro_text(&mut self, name: &str, span: Span) -> Result<Option<Vec<u8>>> {
        if let Ok(position) = name.parse::<usize>() {
            self.last_used_argument = self.last_used_argument.max(position);
            if position >= self.arguments.len() && !self.program.options.allows_missing_arguments {
                let message = format!(
                    "the program uses `${name}`, and was given {} argument(s)",
                    self.arguments.len() - 1
                );
                return Err(Diagnostic::semantic(span, message)
                    .help("add it to the command line, or set `defaultargs`"));
            }
            return Ok(Some(
                self.arguments.get(position).cloned().unwrap_or_default(),
            ));
        }
        let number: i64 = match (name, &self.finder.target.root) {
            ("target", Some(Root::Command(_))) => return Ok(None),
            ("target", Some(Root::Pids(pids))) => pids[0].into(),
            ("target", None) => {
                return Err(Diagnostic::semantic(
                    span,
                    "`$target` is the process of -c or -p; give one of those",
                ));
            }
            ("pid", _) => unistd::getpid().as_raw().into(),
            ("ppid", _) => unistd::getppid().as_raw().into(),
            ("pgid", _) => unistd::getpgrp().as_raw().into(),
            ("sid", _) => unistd::getsid(None).map_or(0, |sid| sid.as_raw().into()),
            ("uid", _) => unistd::getuid().as_raw().into(),
            ("euid", _) => unistd::geteuid().as_raw().into(),
            ("gid", _) => unistd::getgid().as_raw().into(),
            ("egid", _) => unistd::getegid().as_raw().into(),
            _ => {
                let help = "there are $0, $1 and so on, $target, $pid, $ppid, $pgid, $sid, $uid, $euid, $gid and $egid";
                return Err(
                    Diagnostic::semantic(span, format!("unknown macro `${name}`")).help(help),
                );
            }
        };
        Ok(Some(number.to_string().into_bytes()))
    }

    /// `$$1` is a string. `$1` is a number or a name if it can be, and otherwise a string too.
    pub fn macro_value(&mut self, word: &str, span: Span) -> Result<DValue> {
        let is_quoted = word.starts_with("$$");
        let Some(bytes) = self.macro_text(&word[1 + usize::from(is_quoted)..], span)? else {
            return Ok(DValue::new(
                call_shared("target", Vec::new(), span),
                CTypeId::INT,
            ));
        };
        let text = String::from_utf8_lossy(&bytes);
        if is_quoted {
            return Ok(self.string_literal(&bytes, span));
        }
        if text.is_empty() {
            return Ok(DValue::number(0, CTypeId::INT, span));
        }
        if let Some(literal) = IntegerLiteral::parse(text.strip_prefix(['-', '+']).unwrap_or(&text))
        {
            let value = self.integer_literal(literal, span);
            return if text.starts_with('-') {
                self.unary("-", value, span)
            } else {
                Ok(value)
            };
        }
        if let Some(variable) = self.variable(VariableScope::Global, &text) {
            let located = self.locate_variable(VariableScope::Global, &variable, None, span)?;
            return self.load(located);
        }
        if self.is_read_only_name(&text) {
            return self.named_value(VariableScope::Global, &text, span);
        }
        Ok(self.string_literal(&bytes, span))
    }
}

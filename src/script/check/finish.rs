//! The second step of checking. All code has been seen, so each variable gets its type and its
//! first value.

use super::body::{Local, Locals};
use super::checker::Checker;
use super::declarations::SCRIPT_FILE;
use super::draft::DraftFunction;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::program::{CheckedFunction, GlobalVariable};
use crate::script::value::{ScriptType, ScriptValue, parse_number};

/// Making a warning takes time that grows with the script's size, so the time for all of them would
/// grow with its square.
pub const MAX_WARNINGS_OF_A_KIND: usize = 20;

impl Checker<'_> {
    /// A local that is never assigned is an error if nothing gives it a type, and else a warning.
    pub fn finish_function(&mut self, draft: DraftFunction) -> Result<CheckedFunction> {
        let mut locals = Vec::new();
        for (name, local) in &draft.locals {
            if !local.is_assigned {
                if self.types.of(local.ty).is_none() {
                    return Err(self.never_assigned(name, &draft.locals));
                }
                self.warn_unassigned(name, local, &draft.locals);
            }
            locals.push(self.types.zero(local.ty));
        }
        let fallthrough = match draft.result {
            Some(result) => self.types.zero(result),
            None => ScriptValue::NOTHING,
        };
        Ok(CheckedFunction {
            locals,
            body: draft.body,
            fallthrough,
            successor: draft.successor,
        })
    }

    fn warn_unassigned(&mut self, name: &str, local: &Local, locals: &Locals) {
        let earlier = self.unassigned.len();
        if earlier > MAX_WARNINGS_OF_A_KIND || !self.unassigned.insert(local.span) {
            return;
        }
        let warning = if earlier < MAX_WARNINGS_OF_A_KIND {
            self.never_assigned(name, locals).into_warning()
        } else {
            Diagnostic::warning(
                local.span,
                "from here on, more variables are never assigned",
            )
        };
        self.warnings.push(warning);
    }

    fn never_assigned(&self, name: &str, locals: &Locals) -> Diagnostic {
        let mut known: Vec<&str> = Vec::new();
        for (other, local) in locals {
            if local.is_assigned {
                known.push(other);
            }
        }
        for global in &self.files[SCRIPT_FILE].globals {
            known.push(&global.name.text);
        }
        let message = format!("the variable `{name}` is never assigned");
        let help = format!(
            "a variable of the target is `${name}`; one that probes share needs `global {name}`"
        );
        Diagnostic::semantic(locals[name].span, message)
            .help(help)
            .suggest(name, known)
    }

    /// The globals that are used. `overrides` are the `NAME=VALUE` of `-G`.
    pub fn finish_globals(&mut self, overrides: &[Vec<u8>]) -> Result<Vec<GlobalVariable>> {
        for assignment in overrides {
            self.override_global(assignment)?;
        }
        let mut globals = Vec::new();
        for global in &self.globals {
            let initial = match &global.initial {
                Some(initial) => initial.clone(),
                None => self.types.zero(global.value),
            };
            globals.push(GlobalVariable {
                name: global.declared.name.text.clone(),
                initial,
                arity: global.arity(),
                capacity: global.declared.capacity.unwrap_or(self.limits.map_entries),
                wraps: global.declared.wraps,
                drops_zeros: false,
                is_aggregate: global.as_aggregate.is_some(),
                histogram: global.histogram.map(|(shape, _)| shape),
                is_written: global.is_written,
                is_reported: global.file == SCRIPT_FILE && global.is_written && !global.is_read,
            });
        }
        Ok(globals)
    }

    /// Applies one `-G NAME=VALUE`.
    fn override_global(&mut self, assignment: &[u8]) -> Result<()> {
        let text = String::from_utf8_lossy(assignment);
        let refuse =
            |span: Option<Span>, why: &str| Diagnostic::semantic(span, format!("-G {text}: {why}"));
        let Some((name, value)) = text.split_once('=') else {
            return Err(refuse(None, "write it as NAME=VALUE"));
        };
        let mut used = self.globals.iter_mut();
        let Some(global) = used.find(|global| *global.declared.name.text == *name) else {
            // A global that the script declares and never uses may be set too.
            if self.declarations.globals.contains_key(name) {
                return Ok(());
            }
            let declared = self.files.iter().flat_map(|file| &file.globals);
            let names = declared.map(|global| &*global.name.text);
            let error = refuse(None, "the script has no such global").suggest(name, names);
            if !self.dialect.is_stap {
                return Err(error);
            }
            self.warnings.push(error.into_warning());
            return Ok(());
        };
        let span = global.declared.name.span;
        if global.as_aggregate.is_some() || global.arity() > 0 {
            return Err(refuse(Some(span), "only a number or a string can be set"));
        }
        let initial: ScriptValue = match (self.types.of(global.value), parse_number(value)) {
            (Some(ScriptType::Long), None) => {
                return Err(refuse(Some(span), "this global is a number"));
            }
            (Some(ScriptType::Long) | None, Some(number)) => number.into(),
            // The bytes as they were given, which need not be UTF-8.
            _ => assignment[name.len() + 1..].into(),
        };
        let ty = initial.ty();
        global.initial = Some(initial);
        self.types.require(global.value, ty, span)
    }
}

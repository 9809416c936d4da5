//! From syntax trees to a `CheckedScript`.
//!
//! Checking starts at the script's probes and follows what they name. So a function that is never
//! called is never looked at, and a library file joins in, with its probes, only once something in
//! it is used. It has three steps:
//!
//! 1. `points` expands each probe's points, and `draft` checks its handler once for each of them.
//!    That resolves names, and infers types by unification.
//! 2. Once all code has been seen, every type is known, and `finish` fills them in.
//! 3. `split/` goes over each handler and takes its reads of the target apart.
//!
//! Under the name `stap`, `unused_code` comes before them, and `portability` refuses more.
//! `d/` does the first two steps for D.

mod body;
mod budget;
mod call;
mod checker;
pub mod d;
mod declarations;
mod draft;
mod expression;
mod finish;
mod pattern;
mod points;
mod portability;
mod split;
mod statement;
mod syntax;
mod target;
mod types;
mod unused_code;

use super::diagnostic::{Diagnostic, Result};
use super::dialect::Dialect;
use super::find::Finder;
use super::front::ast::ScriptFile;
use super::limits::ScriptLimits;
use super::program::{CheckedScript, FiresAt, ProbeHandler};
use super::value::ScriptType;
use checker::Checker;
use declarations::SCRIPT_FILE;
use draft::DraftHandler;
use split::{SplitHandler, WholeScript};
pub use syntax::check as syntax;

/// Checks the script, which is the first of `files`. `overrides` are the `NAME=VALUE` of `-G`.
pub fn check(
    files: &mut [ScriptFile],
    overrides: &[Vec<u8>],
    limits: ScriptLimits,
    dialect: &Dialect,
    finder: &mut Finder,
    warnings: &mut Vec<Diagnostic>,
) -> Result<CheckedScript> {
    if dialect.is_stap {
        syntax::check(&files[SCRIPT_FILE], true)?;
        if !dialect.keeps_unused_code {
            unused_code::remove(files, warnings);
        }
    }
    let mut checker = Checker::new(files, limits, dialect, warnings)?;
    let mut draft_handlers = Vec::new();
    let mut draft_functions = Vec::new();
    // Checking one file can bring further files into use.
    let mut checked_files = 0;
    while let Some(&file) = checker.used_files.get(checked_files) {
        draft_handlers.extend(checker.draft_handlers(file, finder)?);
        checker.draft_called_functions(&mut draft_functions)?;
        checked_files += 1;
    }
    if draft_handlers.is_empty() {
        let span = files[SCRIPT_FILE]
            .probes
            .first()
            .map(|probe| probe.points[0].span);
        return Err(Diagnostic::semantic(span, "no probes found")
            .help("a script needs a probe that matches something, such as `probe begin { ... }`"));
    }

    let globals = checker.finish_globals(overrides)?;
    if dialect.is_stap {
        portability::check_declarations(&mut checker)?;
    }
    let mut functions = Vec::new();
    for draft in draft_functions {
        functions.push(checker.finish_function(draft)?);
    }
    let script = WholeScript {
        functions: &functions,
        globals: &globals,
        dialect,
    };
    let mut first_skipped = None;
    let mut handlers = Vec::new();
    for DraftHandler { point, draft } in draft_handlers {
        let root = checker.finish_function(draft)?;
        if dialect.is_stap {
            portability::check_code(&root, &functions, &mut checker.budget)?;
        }
        // The block of conditions, and then the prologues.
        let preamble = 1 + point.prologues.len();
        for when in point.events {
            let SplitHandler {
                body,
                entry,
                skipped,
            } = split::split(&root, preamble, &when, script, &mut checker.budget)?;
            first_skipped = first_skipped.or(skipped);
            handlers.push(ProbeHandler {
                when,
                point: point.text.clone(),
                alias: point.alias.clone(),
                span: point.span,
                body,
                entry,
            });
        }
    }
    checker
        .warnings
        .extend(first_skipped.map(Diagnostic::skipped));
    Ok(CheckedScript { globals, handlers })
}

/// A probe point, as `-l` and `-L` list it.
pub struct Listed {
    pub name: String,
    /// The locals that its aliases set, each as `name:type`.
    pub locals: Vec<String>,
}

/// Lists the points of the script's own probes.
pub fn list(
    files: &[ScriptFile],
    finder: &mut Finder,
    warnings: &mut Vec<Diagnostic>,
) -> Result<Vec<Listed>> {
    let dialect = Dialect::default();
    let mut checker = Checker::new(files, ScriptLimits::default(), &dialect, warnings)?;
    let handlers = checker.draft_handlers(SCRIPT_FILE, finder)?;
    // A local may get its type from a function.
    checker.draft_called_functions(&mut Vec::new())?;
    let mut listed = Vec::new();
    for DraftHandler { point, draft } in handlers {
        let mut locals = Vec::new();
        for (name, local) in draft.locals {
            if local.is_assigned {
                let is_text = checker.types.of(local.ty) == Some(ScriptType::Text);
                let ty = if is_text { "string" } else { "long" };
                locals.push(format!("{name}:{ty}"));
            }
        }
        match (&point.alias, point.events.first()) {
            (None, Some(FiresAt::Tracepoint(_))) => {
                listed.extend(point.events.iter().filter_map(listed_tracepoint))
            }
            _ => listed.push(Listed {
                name: point.alias.unwrap_or(point.text),
                locals,
            }),
        }
    }
    Ok(listed)
}

fn listed_tracepoint(when: &FiresAt) -> Option<Listed> {
    let FiresAt::Tracepoint(tracepoint) = when else {
        return None;
    };
    let types = crate::kernel::Btf::of_this_kernel().ok()?;
    let arguments = tracepoint
        .arguments
        .iter()
        .map(|(name, ty)| format!("${name}:{}", types.spell(*ty)));
    Some(Listed {
        name: format!("kernel.trace({:?})", tracepoint.full_name()),
        locals: arguments.collect(),
    })
}

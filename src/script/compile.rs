//! From a script's text to a `Script`, which has passed every check that needs no running process.

use super::bind::{Binder, PlaceInModule};
use super::builtins::BuiltinState;
use super::check::d::{CheckedD, DRequest, ListedProbe};
use super::check::{self, Listed};
use super::diagnostic::{Diagnostic, Result, SourceMap};
use super::dialect::Dialect;
use super::dtrace::{DProgram, DState};
use super::find::Finder;
use super::front::ast::ScriptFile;
use super::front::stap::{self, StapInput};
use super::kernel_plan::{self, KernelPlan, SyscallChoice};
use super::limits::{ScriptLimits, UNLIMITED_ACTIONS};
use super::program::{CheckedScript, FiresAt, ProbeHandler, RoutineKind, StopReason};
use super::target::processes_to_trace;
use crate::dwarf::{Loader, Module, Place, PlaceKind};
use crate::matcher::ProbePoint;
use crate::probe::{Engine, Target};
use std::{path::PathBuf, rc::Rc, sync::Arc};

/// A script, and all that the command line says about it.
#[derive(Default)]
pub struct CompileRequest {
    /// What messages call the script.
    pub name: String,
    pub text: Vec<u8>,
    pub arguments: Vec<Vec<u8>>,
    /// `-I`
    pub folders: Vec<PathBuf>,
    /// `-E`
    pub additions: Vec<Vec<u8>>,
    pub dialect: Dialect,
    /// `-G`
    pub globals: Vec<Vec<u8>>,
    /// `-D`
    pub limits: Vec<String>,
    pub target: ScriptTarget,
}

/// What the command line says of the processes, in either language.
pub struct ScriptTarget {
    /// `-c`, `-x`, and where to watch for names.
    pub target: Target,
    pub engine: Engine,
    /// It is asked only where the answer decides something.
    pub can_probe_kernel: fn() -> bool,
}

impl Default for ScriptTarget {
    fn default() -> ScriptTarget {
        ScriptTarget {
            target: Target::default(),
            engine: Engine::default(),
            can_probe_kernel: || false,
        }
    }
}

/// A script that has passed every check.
pub struct Script {
    pub(super) program: CheckedScript,
    pub(super) limits: ScriptLimits,
    pub(super) dialect: Dialect,
    pub(super) kernel: KernelPlan,
    /// `None` unless it is a D program.
    pub(super) d: Option<Rc<DProgram>>,
    /// The target as the command line gave it, before the probe points added to it.
    pub(super) given_target: Target,
    /// The processes to trace, or `None` if the script needs none.
    pub target: Option<Target>,
}

impl Script {
    /// The trees of a script and of its libraries.
    fn parse(
        request: &CompileRequest,
        sources: &SourceMap,
        warnings: &mut Vec<Diagnostic>,
    ) -> Result<Vec<ScriptFile>> {
        let script = sources.add(request.name.clone(), &request.text);
        let additions = request
            .additions
            .iter()
            .map(|text| sources.add("<-E>", text));
        let input = StapInput {
            script,
            additions: additions.collect(),
            arguments: &request.arguments,
            folders: &request.folders,
            dialect: &request.dialect,
        };
        stap::parse_with_libraries(sources, &input, warnings)
    }

    /// For `-p1`: checks what can be told from the text alone.
    pub fn check_syntax(
        request: &CompileRequest,
        sources: &SourceMap,
        warnings: &mut Vec<Diagnostic>,
    ) -> Result<()> {
        let files = Script::parse(request, sources, warnings)?;
        check::syntax(&files[0], request.dialect.is_stap)
    }

    /// Parses and checks a script. Its text is added to `sources`, into which the messages point.
    pub fn compile(
        request: CompileRequest,
        loader: &Loader,
        sources: &SourceMap,
        warnings: &mut Vec<Diagnostic>,
    ) -> Result<Script> {
        let mut limits = ScriptLimits::default();
        for definition in &request.limits {
            limits.define(definition, &request.dialect)?;
        }
        let mut files = Script::parse(&request, sources, warnings)?;
        let mut finder = Finder {
            loader: loader.clone(),
            target: request.target.target.clone(),
        };
        let program = check::check(
            &mut files,
            &request.globals,
            limits,
            &request.dialect,
            &mut finder,
            warnings,
        )?;
        Script::finish(
            program,
            limits,
            request.dialect,
            finder,
            request.target,
            warnings,
        )
    }

    /// The same for a D program. It also gives the probes that each of its sources has matched.
    pub fn compile_d(
        request: &DRequest,
        target: ScriptTarget,
        loader: &Loader,
        sources: &SourceMap,
        warnings: &mut Vec<Diagnostic>,
    ) -> Result<(Script, Vec<Vec<ListedProbe>>)> {
        let mut finder = Finder {
            loader: loader.clone(),
            target: target.target.clone(),
        };
        let CheckedD {
            script,
            program,
            matched,
        } = check::d::check(request, &mut finder, sources)?;
        let limits = ScriptLimits {
            // D has no loops, so every clause ends.
            actions: UNLIMITED_ACTIONS,
            string_len: program.options.string_size + 1,
            backtrace: program.options.stack_frames,
            dump: program.options.copy_size,
            ..ScriptLimits::default()
        };
        let script = Script::finish(script, limits, Dialect::default(), finder, target, warnings)?;
        Ok((
            Script {
                d: Some(Rc::new(program)),
                ..script
            },
            matched,
        ))
    }

    /// The checks and the planning that do not depend on the language.
    fn finish(
        mut program: CheckedScript,
        limits: ScriptLimits,
        dialect: Dialect,
        finder: Finder,
        given: ScriptTarget,
        warnings: &mut Vec<Diagnostic>,
    ) -> Result<Script> {
        let mut binder = Binder::new(finder, limits, &dialect);
        let mut first_skipped = None;
        for handler in &program.handlers {
            match check_reads(handler, &mut binder) {
                Err(error) if dialect.skips_bad_variables => _ = first_skipped.get_or_insert(error),
                checked => checked?,
            }
            check_engine(handler, given.engine)?;
            take_module_warnings(handler, warnings);
        }
        warnings.extend(first_skipped.map(Diagnostic::skipped));
        let mut target = processes_to_trace(&mut program, given.target.clone(), warnings)?;
        let choice = SyscallChoice {
            has_target: target.as_ref().is_some_and(|target| target.root.is_some()),
            engine: given.engine,
            can_probe_kernel: given.can_probe_kernel,
        };
        let kernel = kernel_plan::plan(&program, limits, &choice)?;
        if !kernel.probes.is_empty() {
            target.get_or_insert_default();
        }
        tracing::debug!(
            handlers = program.handlers.len(),
            globals = program.globals.len(),
            kernel_probes = kernel.probes.len(),
            traces = target.is_some(),
            "compiled the script"
        );
        Ok(Script {
            program,
            limits,
            dialect,
            kernel,
            d: None,
            given_target: given.target,
            target,
        })
    }

    /// What the built-ins start with.
    pub(super) fn first_state(&self) -> BuiltinState {
        let mut state = BuiltinState::new(self.limits, self.dialect.clone());
        if let Some(program) = &self.d {
            state.d = DState::new(program.clone());
        }
        state
    }

    /// Whether it is a D program that has the option `quiet`.
    pub fn is_quiet(&self) -> bool {
        self.d.as_ref().is_some_and(|d| d.options.quiet)
    }

    /// For `-v`: a line for each probe of the target's code, which says how it is served.
    pub fn explain(&self, sources: &SourceMap) -> Vec<String> {
        let mut lines = Vec::new();
        if self
            .program
            .handlers
            .iter()
            .any(|handler| matches!(handler.when, FiresAt::Syscalls(_)))
        {
            let server = if self.kernel.serves_syscalls {
                "the kernel's tracepoints"
            } else {
                "ptrace"
            };
            lines.push(format!("system calls are served by {server}"));
        }
        if self
            .kernel
            .probes
            .iter()
            .any(|planned| planned.probe.capture.only_counts)
        {
            lines.push(format!(
                "{} probes in the kernel, which only count there",
                self.kernel.probes.len()
            ));
        } else if !self.kernel.probes.is_empty() {
            let filtered = self
                .kernel
                .probes
                .iter()
                .filter(|planned| planned.probe.capture.only_in.is_some())
                .count();
            lines.push(format!(
                "{} probes in the kernel, of which {filtered} test the pid or the name there",
                self.kernel.probes.len()
            ));
        }
        for handler in &self.program.handlers {
            let Some(matched) = handler.matched_point() else {
                continue;
            };
            if matched.code().is_none() {
                continue;
            }
            let count: usize = matched.known.iter().map(|known| known.places.len()).sum();
            let plural = if count == 1 { "" } else { "s" };
            let how = match handler.stops() {
                Some(StopReason { span, why }) => {
                    format!("stops the target: {why} ({})", sources.locate(span))
                }
                None => "is planned, and runs without stopping the target".into(),
            };
            lines.push(format!(
                "{}: {count} place{plural}; the handler {how}",
                handler.point
            ));
        }
        lines
    }
}

/// For `-l` and `-L`: what points other than a process's stand for, such as timers and the aliases
/// under `folders`.
pub fn list(
    points: &str,
    folders: &[PathBuf],
    finder: &mut Finder,
    sources: &SourceMap,
    warnings: &mut Vec<Diagnostic>,
) -> Result<Vec<Listed>> {
    let request = CompileRequest {
        name: "<input>".into(),
        text: format!("probe {points} {{}}").into(),
        folders: folders.to_vec(),
        ..CompileRequest::default()
    };
    let files = Script::parse(&request, sources, warnings)?;
    check::list(&files, finder, warnings)
}

/// Fails unless the variables that a handler names exist at every place that is known ahead.
fn check_reads(handler: &ProbeHandler, binder: &mut Binder) -> Result<()> {
    let matched = match &handler.when {
        FiresAt::Never => return Ok(()),
        FiresAt::Process(matched) if matched.code().is_some() => matched,
        _ => return binder.check(handler, RoutineKind::Body, None),
    };
    for known in &matched.known {
        if known.places.is_empty() {
            continue;
        }
        let module = &known.module;
        let entries = handler.entry_places(module)?;
        for place in &known.places {
            check_reads_at(
                handler,
                RoutineKind::Body,
                &matched.point,
                module,
                place,
                binder,
            )?;
        }
        for place in &entries {
            check_reads_at(
                handler,
                RoutineKind::Entry,
                &matched.point,
                module,
                place,
                binder,
            )?;
        }
    }
    Ok(())
}

fn check_reads_at(
    handler: &ProbeHandler,
    kind: RoutineKind,
    point: &ProbePoint,
    module: &Arc<Module>,
    place: &Place,
    binder: &mut Binder,
) -> Result<()> {
    let mut place = place.clone();
    // Whether a tail call's result can be had is known only when the call is made.
    if let PlaceKind::Return { tail_call } = &mut place.kind {
        *tail_call = false;
    }
    let at = PlaceInModule {
        module,
        place: &place,
    };
    let checked = binder.check(handler, kind, Some(at));
    checked.map_err(|error| error.help(format!("at {}", place.pp(module, point))))
}

/// Fails if the handler must stop the target, and the engine that was asked for cannot do that.
fn check_engine(handler: &ProbeHandler, engine: Engine) -> Result<()> {
    if engine != Engine::Uprobe {
        return Ok(());
    }
    let StopReason { span, why } = match handler.stops() {
        Some(reason) => reason,
        None if handler.stops_at_no_site() => StopReason {
            span: handler.span,
            why: "this kind of probe is served by ptrace",
        },
        None => return Ok(()),
    };
    let message = format!("this must stop the target, which `--engine uprobe` cannot do: {why}");
    Err(Diagnostic::semantic(span, message).help(
        "leave out --engine; or read only through `$variables` and constants, with `@entry(..)` \
         in a `.return`",
    ))
}

/// Passes on what went wrong in reading the debug info of the handler's modules.
fn take_module_warnings(handler: &ProbeHandler, warnings: &mut Vec<Diagnostic>) {
    let Some(matched) = handler.matched_point() else {
        return;
    };
    for known in &matched.known {
        for text in known.module.take_warnings() {
            warnings.push(Diagnostic::warning(None, text));
        }
    }
}

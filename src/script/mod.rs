//! SystemTap's language, for user space.
//!
//! ```text
//! text -> syntax (tokens, macros, tree) -> check (names, types, probe points, reads) -> Program
//! Program + places -> bind (plans) -> session (an Observer) -> run (the interpreter) -> builtins
//! ```
//!
//! No code of a script runs in the target. The checker splits each handler into what it reads from the target and the
//! rest. The reads become part of the site's plan, which any engine can run; the rest is interpreted here, later and
//! in order, on what was captured. Everything that can be known to be wrong is refused before a process is touched.

mod bind;
mod builtins;
mod check;
pub mod command;
mod diagnostic;
mod event;
mod find;
mod format;
mod library;
mod limits;
mod operator;
mod program;
mod run;
mod scope;
mod session;
mod syntax;
mod value;

pub use check::Listed;
pub use diagnostic::{Diagnostic, Sources};
pub use find::Finder;
pub use library::read;
pub use session::{Output, Session, Settings};

use crate::dwarf::{Loader, Module, Place, PlaceKind};
use crate::probe::{Engine, Target};
use bind::Binder;
use diagnostic::Result;
use find::Found;
use limits::Limits;
use program::{Handler, Program, When};
use std::path::PathBuf;

/// A script, and all that the command line says about it.
#[derive(Default)]
pub struct Request {
    /// What messages call the script.
    pub name: String,
    pub text: Vec<u8>,
    pub arguments: Vec<Vec<u8>>,
    /// `-I`
    pub folders: Vec<PathBuf>,
    /// `-G`
    pub globals: Vec<Vec<u8>>,
    /// `-D`
    pub limits: Vec<String>,
    /// `-c`, `-x`, and where to watch for names.
    pub target: Target,
    pub engine: Engine,
}

/// A script that has passed every check.
pub struct Script {
    program: Program,
    limits: Limits,
    /// As the command line gave it.
    given: Target,
    /// The processes to trace; `None` if the script needs none.
    pub target: Option<Target>,
}

impl Script {
    /// The messages point into `sources`.
    pub fn compile(
        request: Request,
        loader: &Loader,
        sources: &Sources,
        warnings: &mut Vec<Diagnostic>,
    ) -> Result<Script> {
        let mut limits = Limits::default();
        request
            .limits
            .iter()
            .try_for_each(|definition| limits.define(definition))?;
        let source = sources.add(request.name, &request.text);
        let files = library::parse_all(
            sources,
            source,
            &request.arguments,
            &request.folders,
            warnings,
        )?;
        let mut finder = Finder {
            loader: loader.clone(),
            target: request.target.clone(),
        };
        let program = check::check(&files, &request.globals, limits, &mut finder, warnings)?;
        let mut binder = Binder::new(finder, limits);
        for handler in &program.handlers {
            check_reads(handler, &mut binder)?;
            check_engine(handler, request.engine)?;
            let modules = handler.found().into_iter().flat_map(|found| &found.matches);
            warnings.extend(
                modules
                    .flat_map(|(module, _)| module.take_warnings())
                    .map(|text| Diagnostic::warning(None, text)),
            );
        }
        let target = scope::target(&program, request.target.clone(), warnings)?;
        Ok(Script {
            program,
            limits,
            given: request.target,
            target,
        })
    }

    /// For `-v`: a line for each probe of the target's code, with how it is served.
    pub fn explain(&self, sources: &Sources) -> Vec<String> {
        let line = |handler: &Handler| {
            let found = handler.found().filter(|found| found.code().is_some())?;
            let places: usize = found.matches.iter().map(|(_, places)| places.len()).sum();
            let how = match handler.stops() {
                Some((span, why)) => format!("stops the target: {why} ({})", sources.locate(span)),
                None => "is planned, and runs without stopping the target".into(),
            };
            Some(format!(
                "{}: {places} place{}; the handler {how}",
                handler.point,
                if places == 1 { "" } else { "s" }
            ))
        };
        self.program.handlers.iter().filter_map(line).collect()
    }
}

/// For `-l` and `-L`: what points other than a process's stand for, such as timers and the aliases under `folders`.
pub fn list(
    points: &str,
    folders: &[PathBuf],
    finder: &mut Finder,
    sources: &Sources,
    warnings: &mut Vec<Diagnostic>,
) -> Result<Vec<Listed>> {
    let source = sources.add("<input>", format!("probe {points} {{}}").as_bytes());
    check::list(
        &library::parse_all(sources, source, &[], folders, warnings)?,
        finder,
        warnings,
    )
}

/// Whether the variables that a handler names exist at every place that is known ahead.
fn check_reads(handler: &Handler, binder: &mut Binder) -> Result<()> {
    let Some(found) = handler.found().filter(|found| found.code().is_some()) else {
        return if matches!(handler.when, When::Never) {
            Ok(())
        } else {
            binder.check(&handler.body, false, None)
        };
    };
    for (module, places) in &found.matches {
        let entries = if places.is_empty() {
            Vec::new()
        } else {
            entry_places(handler, found, module)?
        };
        for (routine, at_entry, places) in [
            (&handler.body, false, places),
            (&handler.entry, true, &entries),
        ] {
            for place in places {
                // Whether a tail call's result can be had is known only when it is made.
                let is_return = matches!(place.kind, PlaceKind::Return { .. });
                let kind = if is_return {
                    PlaceKind::Return { tail_call: false }
                } else {
                    place.kind.clone()
                };
                let place = &Place {
                    kind,
                    ..place.clone()
                };
                let at = || format!("at {}", place.pp(module, &found.point));
                binder
                    .check(routine, at_entry, Some((module, place)))
                    .map_err(|error| error.help(at()))?;
            }
        }
    }
    Ok(())
}

/// Where a `.return` handler saves what it needs from the call.
fn entry_places(handler: &Handler, found: &Found, module: &Module) -> Result<Vec<Place>> {
    let Some(entry) = found
        .entry_point()
        .filter(|_| !handler.entry.roots.is_empty())
    else {
        return Ok(Vec::new());
    };
    module
        .places(&entry)
        .map_err(|error| Diagnostic::semantic(handler.span, error.to_string()))
}

fn check_engine(handler: &Handler, engine: Engine) -> Result<()> {
    let waits = handler
        .waits_everywhere()
        .then_some((handler.span, "this kind of probe is served by ptrace"));
    match handler.stops().or(waits) {
        Some((span, why)) if engine == Engine::Uprobe => Err(Diagnostic::semantic(
            span,
            format!("this must stop the target, which `--engine uprobe` cannot do: {why}"),
        )
        .help("leave out --engine; or read only through `$variables` and constants, with `@entry(..)` in a `.return`")),
        _ => Ok(()),
    }
}

/// Compiles the bytes as a script, and runs its `begin` and `end` probes if that is all that it does.
#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let (sources, loader) = (
        Sources::default(),
        Loader::new(crate::dwarf::Search::default()),
    );
    let arguments = vec![b"7".into(), b"begin".into()];
    let request = Request {
        text: data.into(),
        arguments,
        ..Request::default()
    };
    let script = match Script::compile(request, &loader, &sources, &mut Vec::new()) {
        Ok(script) => script,
        Err(error) => return drop(sources.render(&error)),
    };
    // The commands of `system()` are carried out by a session, so none is run here.
    let mut runtime =
        run::Runtime::new(&script.program.globals, builtins::World::new(script.limits));
    let mut binder = Binder::new(
        Finder {
            loader,
            target: Target::default(),
        },
        script.limits,
    );
    let (process, execname) = (event::Process::default(), value::Text::default());
    for handler in script
        .program
        .handlers
        .iter()
        .filter(|handler| handler.found().is_none())
    {
        let probe = binder.placeless(handler);
        let event = event::Event::new(0, (0, &execname), &process, &probe, binder.planner.types());
        if let Err(error) = runtime.run(
            &handler.body,
            handler.body.roots[0],
            &event,
            script.limits.actions,
        ) {
            sources.render(&error);
        }
    }
    runtime.report_globals();
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::{sample::Index, test_runner::RngSeed};
    use std::sync::LazyLock;

    /// The test scripts that need no process, in pieces that are about a token each.
    static SAMPLES: LazyLock<Vec<Vec<String>>> = LazyLock::new(|| {
        let folder = glob::Pattern::escape(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scripts"));
        let texts = glob::glob(&format!("{folder}/*/*.stp"))
            .unwrap()
            .map(|path| std::fs::read_to_string(path.unwrap()).unwrap());
        let pieces = |text: String| {
            text.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_')
                .map(String::from)
                .collect()
        };
        texts
            .filter(|text| !text.contains("process"))
            .map(pieces)
            .collect()
    });

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn mutated_scripts_never_panic(sample: Index, edits in prop::collection::vec(any::<(Index, Index, Option<u8>)>(), 0..3)) {
            let mut pieces: Vec<Vec<u8>> = sample.get(&SAMPLES).iter().map(|piece| piece.clone().into()).collect();
            for (to, from, byte) in edits {
                *to.get_mut(&mut pieces) = byte.filter(|byte| byte % 4 == 0).map_or(from.get(&pieces).clone(), |byte| vec![byte]);
            }
            super::fuzz(&pieces.concat());
        }
    }
}

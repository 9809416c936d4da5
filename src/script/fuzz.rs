//! Arbitrary bytes as a script, for the fuzzer and for a quick test of the same kind.

use super::bind::Binder;
use super::check::d::{DRequest, DSource, DescriptionEnd, read_providers};
use super::compile::{CompileRequest, Script, ScriptTarget};
use super::diagnostic::SourceMap;
use super::dialect::Dialect;
use super::event::ProbeEvent;
use super::find::Finder;
use super::process::ScriptProcess;
use super::program::{FiresAt, RoutineKind};
use super::run::Runtime;
use super::value::Text;
use crate::dwarf::{Loader, Search};
use crate::probe::Target;

/// Compiles the bytes as a script, and runs once each handler that needs no process.
pub fn fuzz(data: &[u8]) {
    let sources = SourceMap::default();
    let loader = Loader::new(Search::default());
    // Inputs of odd length are read as `stap` would read them.
    let dialect = Dialect {
        is_stap: data.len() % 2 == 1,
        ..Dialect::default()
    };
    let request = CompileRequest {
        text: data.into(),
        arguments: arguments(),
        dialect,
        ..CompileRequest::default()
    };
    match Script::compile(request, &loader, &sources, &mut Vec::new()) {
        Ok(script) => run_handlers(&script, loader, &sources),
        Err(error) => _ = sources.render(&error),
    }
}

/// The same for a D program. It also reads the bytes as the definitions of `dtrace -h`.
pub fn fuzz_d(data: &[u8]) {
    let sources = SourceMap::default();
    let loader = Loader::new(Search::default());
    // A pragma comes too late to have the preprocessor run over the only source.
    let source = DSource {
        name: String::new(),
        text: data.into(),
        descriptions_end: DescriptionEnd::Name,
    };
    let request = DRequest {
        sources: vec![source],
        arguments: arguments(),
        options: vec!["argref".into()],
        ..DRequest::default()
    };
    let _ = read_providers(&request, &sources);
    match Script::compile_d(
        &request,
        ScriptTarget::default(),
        &loader,
        &sources,
        &mut Vec::new(),
    ) {
        Ok((script, _)) => run_handlers(&script, loader, &sources),
        Err(error) => _ = sources.render(&error),
    }
}

fn arguments() -> Vec<Vec<u8>> {
    vec![b"7".into(), b"begin".into()]
}

/// The commands of `system()` are carried out by a session, so none is run here.
fn run_handlers(script: &Script, loader: Loader, sources: &SourceMap) {
    let mut runtime = Runtime::new(&script.program.globals, script.first_state());
    let finder = Finder {
        loader,
        target: Target::default(),
    };
    let mut binder = Binder::new(finder, script.limits, &script.dialect);
    let process = ScriptProcess::default();
    let execname = Text::default();
    for handler in &script.program.handlers {
        if matches!(handler.when, FiresAt::Process(_) | FiresAt::Syscalls(_)) {
            continue;
        }
        let probe = binder.bind_siteless(handler, RoutineKind::Body);
        let event = ProbeEvent::new(0, 0, &execname, &process, &probe, binder.planner.types());
        let root = handler.body.roots[0];
        if let Err(error) = runtime.run(&handler.body, root, &event, script.limits.actions) {
            sources.render(&error);
        }
    }
    runtime.report_globals();
    runtime
        .state
        .d
        .write_remaining_aggregations(&mut Vec::new());
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::{sample::Index, test_runner::RngSeed};
    use std::sync::LazyLock;

    /// A script in pieces that are about a token each.
    type Sample = Vec<Vec<u8>>;

    /// Which piece is replaced, and by which other piece or by which byte.
    type Edit = (Index, Index, Option<u8>);

    static SCRIPTS: LazyLock<Vec<Sample>> = LazyLock::new(|| samples("stp"));
    static D_PROGRAMS: LazyLock<Vec<Sample>> = LazyLock::new(|| samples("d"));

    /// The test scripts that need no process.
    fn samples(extension: &str) -> Vec<Sample> {
        let folder = glob::Pattern::escape(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scripts"));
        let mut samples = Vec::new();
        for path in glob::glob(&format!("{folder}/*/*.{extension}")).unwrap() {
            let text = std::fs::read_to_string(path.unwrap()).unwrap();
            if !text.contains("process") && !text.contains("$target") {
                let pieces = text.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_');
                samples.push(pieces.map(Vec::from).collect());
            }
        }
        samples
    }

    fn mutated(sample: &Sample, edits: Vec<Edit>) -> Vec<u8> {
        let mut pieces = sample.clone();
        for (to, from, byte) in edits {
            // Mostly one piece replaces another, since a stray byte seldom gets past the lexer.
            *to.get_mut(&mut pieces) = match byte {
                Some(byte) if byte % 4 == 0 => vec![byte],
                _ => from.get(&pieces).clone(),
            };
        }
        pieces.concat()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 1000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn mutated_scripts_never_panic(sample: Index, edits in prop::collection::vec(any::<Edit>(), 0..3)) {
            super::fuzz(&mutated(sample.get(&SCRIPTS), edits));
        }

        #[test]
        fn mutated_d_programs_never_panic(sample: Index, edits in prop::collection::vec(any::<Edit>(), 0..3)) {
            super::fuzz_d(&mutated(sample.get(&D_PROGRAMS), edits));
        }
    }
}

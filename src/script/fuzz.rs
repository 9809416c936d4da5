//! Arbitrary bytes as a script, for the fuzzer and for a quick test of the same kind.

use super::bind::Binder;
use super::builtins::BuiltinState;
use super::compile::{CompileRequest, Script};
use super::diagnostic::SourceMap;
use super::event::ProbeEvent;
use super::find::Finder;
use super::process::ScriptProcess;
use super::run::Runtime;
use super::value::Text;
use crate::dwarf::{Loader, Search};
use crate::probe::Target;

/// Compiles the bytes as a script, and runs once each handler that needs no process.
pub fn fuzz(data: &[u8]) {
    let sources = SourceMap::default();
    let loader = Loader::new(Search::default());
    let request = CompileRequest {
        text: data.into(),
        arguments: vec![b"7".into(), b"begin".into()],
        ..CompileRequest::default()
    };
    let script = match Script::compile(request, &loader, &sources, &mut Vec::new()) {
        Ok(script) => script,
        Err(error) => {
            sources.render(&error);
            return;
        }
    };
    // The commands of `system()` are carried out by a session, so none is run here.
    let mut runtime = Runtime::new(&script.program.globals, BuiltinState::new(script.limits));
    let finder = Finder {
        loader,
        target: Target::default(),
    };
    let mut binder = Binder::new(finder, script.limits);
    let process = ScriptProcess::default();
    let execname = Text::default();
    for handler in &script.program.handlers {
        if handler.matched_point().is_some()
            || matches!(handler.when, super::program::FiresAt::Syscalls(_))
        {
            continue;
        }
        let probe = binder.bind_siteless(handler, super::program::RoutineKind::Body);
        let event = ProbeEvent::new(0, 0, &execname, &process, &probe, binder.planner.types());
        let root = handler.body.roots[0];
        if let Err(error) = runtime.run(&handler.body, root, &event, script.limits.actions) {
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
    static SAMPLES: LazyLock<Vec<Vec<Vec<u8>>>> = LazyLock::new(|| {
        let folder = glob::Pattern::escape(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scripts"));
        let mut samples = Vec::new();
        for path in glob::glob(&format!("{folder}/*/*.stp")).unwrap() {
            let text = std::fs::read_to_string(path.unwrap()).unwrap();
            if !text.contains("process") {
                let pieces = text.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_');
                samples.push(pieces.map(Vec::from).collect());
            }
        }
        samples
    });

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 1000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn mutated_scripts_never_panic(
            sample: Index,
            edits in prop::collection::vec(any::<(Index, Index, Option<u8>)>(), 0..3),
        ) {
            let mut pieces = sample.get(&SAMPLES).clone();
            for (to, from, byte) in edits {
                // Mostly one piece replaces another, since a stray byte seldom gets past the lexer.
                *to.get_mut(&mut pieces) = match byte {
                    Some(byte) if byte % 4 == 0 => vec![byte],
                    _ => from.get(&pieces).clone(),
                };
            }
            super::fuzz(&pieces.concat());
        }
    }
}

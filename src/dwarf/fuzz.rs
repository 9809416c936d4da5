//! Asks every question of a module made from arbitrary bytes.

use super::Module;
use super::elf::file::Elf;
use super::find::search::Root;
use crate::matcher::{ProbePoint, Trigger};
use std::{fs::File, path::Path, sync::Arc};

const POINTS: &str = r#"process.{statement("*@*:*"), statement("m*@*.c*:9").nearest, function("*").*, function("nothing"),
    function("*").label("*"), function("main").callees(3), mark("*"), plt, plt.return, statement(0x1100)}"#;

/// Modules are never freed, so a fuzzer must be told not to look for leaks.
pub fn fuzz(data: &[u8]) {
    let Ok((elf, file)) = Elf::parse(data.to_vec().leak(), Path::new("/nonexistent/fuzz"))
        .map(|elf| (elf, File::open("/dev/null")))
    else {
        return;
    };
    let Some(module) = file
        .ok()
        .and_then(|file| Module::new(file, elf, Root::hold(Path::new("/")), Arc::default()).ok())
    else {
        return;
    };
    for point in ProbePoint::parse(POINTS).expect("the points are well formed") {
        let Trigger::Code(code) = &point.trigger else {
            continue;
        };
        let places = module.places(code).unwrap_or_default();
        if places.is_empty() {
            module.explain_no_match(code);
        }
        for place in places.iter().step_by(8) {
            assert!(
                module.text_at(place.addr).is_some(),
                "a place lies outside the code"
            );
            place.pn(&module, &module, &point);
            module.tail_callee_returns(place);
            let addr = place.addr;
            drop((
                module.cfa_rule(addr),
                module.body_at(addr),
                module.flow_at(addr),
                module.symbol_at(addr),
                super::inline_chain(&module, addr),
            ));
        }
    }
    drop((
        module.statements(&[], &[]),
        module.is_runtime(),
        module.units(),
    ));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::{Config, RngSeed, TestRunner};

    fn compiled(compiler: &str, fixture: &str) -> Vec<u8> {
        let folder = tempfile::tempdir().unwrap();
        let output = folder.path().join("prog");
        let mut command = std::process::Command::new(compiler);
        // Without padding between segments, nearly every byte is one that is parsed.
        command
            .args([
                "-g",
                "-O2",
                "-fexceptions",
                "-Wl,-z,noseparate-code,-z,norelro",
                "-o",
            ])
            .arg(&output);
        assert!(
            command
                .arg(format!(
                    "{}/tests/fixtures/{fixture}",
                    env!("CARGO_MANIFEST_DIR")
                ))
                .status()
                .unwrap()
                .success()
        );
        std::fs::read(output).unwrap()
    }

    #[test]
    fn damaged_modules_never_panic() {
        for sample in [
            compiled("gcc", "places/calls.c"),
            compiled("g++", "places/names.cpp"),
        ] {
            let config = Config {
                cases: 24,
                rng_seed: RngSeed::Fixed(1),
                failure_persistence: None,
                max_shrink_iters: 0,
                ..Config::default()
            };
            let edits = prop::collection::vec(
                (
                    any::<Index>(),
                    prop_oneof![Just(0), Just(0xff), any::<u8>()],
                    1..9usize,
                ),
                1..24,
            );
            let outcome = TestRunner::new(config).run(&edits, |edits| {
                let mut bytes = sample.clone();
                for (at, byte, len) in edits {
                    bytes
                        .iter_mut()
                        .skip(at.index(sample.len()))
                        .take(len)
                        .for_each(|old| *old = byte);
                }
                super::fuzz(&bytes);
                Ok(())
            });
            outcome.unwrap();
        }
    }
}

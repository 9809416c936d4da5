//! Asks every question of a module made from arbitrary bytes.

use super::cache::{self, decoded};
use super::data::mark_arguments::split_arguments;
use super::elf::marks::read_note;
use super::read::entry_index::{EntryIndex, NameHash};
use super::read::lines::SequenceIndex;
use super::warnings::WarningList;
use super::{Loader, Search, StatementSurvey};
use crate::arch::sdt_operands::parse_sdt_operands;
use crate::matcher::{ProbePoint, Trigger};
use std::io::Write;

const POINTS: &str = r#"process.{statement("*@*:*"), statement("m*@*.c*:9").nearest, function("*").*, function("nothing"),
    function("*").label("*"), function("main").callees(3), mark("*"), plt, plt.return, statement(0x1100)}"#;

/// Modules are never freed, so a fuzzer must be told not to look for leaks.
pub fn fuzz(data: &[u8]) {
    let mut file = tempfile::NamedTempFile::new().expect("a temporary file can be made");
    file.write_all(data).expect("it can be written");
    let loader = Loader::new(Search::default());
    loader.go_offline();
    let Ok(module) = loader.open(file.path()) else {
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
                module.layout().text_at(place.addr).is_some(),
                "a place lies outside the code"
            );
            place.pn(&module, &module, &point);
            module.tail_call_route(place);
            let addr = place.addr;
            drop((
                module.cfa_rule(addr),
                module.body_at(addr),
                module.flow_at(addr),
                module.symbol_at(addr),
                module.inline_chain(addr),
            ));
        }
    }
    drop((module.is_runtime(), module.dwarf_files()));
    if let (Ok(survey), Ok(places)) = (module.survey(), module.statements(&[], &[])) {
        let mut count = 0;
        for function in &survey.functions {
            let own = module.surveyed_places(&survey, function);
            let mut addresses: Vec<_> = own.iter().map(|place| place.addr).collect();
            addresses.dedup();
            assert_eq!(addresses, function.statements);
            count += own.len();
        }
        assert_eq!(count, places.len(), "the survey has other statements");
    }
}

/// Reads an entry of the cache, and each kind of part that one can have.
pub fn fuzz_cache(data: &[u8]) {
    cache::fuzz(data);
    if let Some(index) = EntryIndex::from_bytes(data) {
        index.functions();
        index.checkpoint_before(gimli::UnitOffset(data.len()));
        index.with_hash(NameHash::of("")).count();
    }
    decoded::<SequenceIndex>(data);
    decoded::<(Option<StatementSurvey>, WarningList)>(data);
}

/// Reads the body of one SDT note, and its arguments.
pub fn fuzz_mark(note: &[u8]) {
    let Some(mark) = read_note(note, Some(0x2000)) else {
        return;
    };
    let arguments = split_arguments(&mark.arguments);
    let operands: Vec<&str> = arguments.iter().map(|(_, text)| text.as_str()).collect();
    assert_eq!(parse_sdt_operands(&operands).len(), operands.len());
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
                    let start = at.index(sample.len());
                    bytes[start..sample.len().min(start + len)].fill(byte);
                }
                super::fuzz(&bytes);
                Ok(())
            });
            outcome.unwrap();
        }
    }

    const NOTE: &[u8] =
        b"address.base....counter.provider\0name\0-1@%sil 8f@%xmm1 -4@$-0x5 4@8+table(%rip) 2@-8(%rbp,%r9,4)\0";

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn a_damaged_note_never_panics(edits in prop::collection::vec(any::<(Index, Index)>(), 0..12), len in 0..2 * NOTE.len()) {
            let mut note = NOTE.to_vec();
            for (to, from) in edits {
                note.insert(to.index(NOTE.len()), *from.get(NOTE));
            }
            note.truncate(len);
            super::fuzz_mark(&note);
        }

        #[test]
        fn a_damaged_entry_of_the_cache_never_panics(bytes in prop::collection::vec(prop_oneof![0..4u8, any::<u8>()], 0..64)) {
            super::fuzz_cache(&bytes);
        }
    }
}

//! A script can write anything into its mailbox, and neither the recorder nor a reader may fail on it.

use super::recorder::{ScriptEventSink, ScriptRecorder};
use crate::language::interpreter_named;
use crate::probe::{ScriptBatch, ScriptFiles};
use crate::record::selection::Selection;
use crate::trace::raw::{SiteId, Timebase};
use crate::trace::{SizeLimit, Synthetic};
use crate::vars::capture::{ChunkKind, Header, SCRIPT_VALUE_ADDRESS, words_of};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::path::{Path, PathBuf};

const FUNCTION_MESSAGE: u32 = 6;

struct OneText;

impl ScriptFiles for OneText {
    fn absolute(&self, path: &Path) -> PathBuf {
        Path::new("/job").join(path)
    }

    fn read(&mut self, _: &Path) -> Option<Vec<u8>> {
        Some(b"for x in y:\n    f(x)\nwhile true; do\n g\ndone\n".to_vec())
    }
}

/// `numbers` are its function, line, frame and part.
fn message(kind: u32, numbers: [u32; 4], capture: &[u64], strings: &[u8]) -> Vec<u64> {
    let [function, line, frame, part] = numbers.map(u64::from);
    let length = (5 + capture.len() + strings.len().div_ceil(8)) as u64;
    let mut words = vec![
        length << 32 | u64::from(kind),
        line << 32 | function,
        frame,
        frame << 32,
        (strings.len() as u64) << 32 | part,
    ];
    words.extend(capture);
    words.extend(words_of(strings));
    words
}

fn any_message() -> impl Strategy<Value = Vec<u64>> {
    let number = || prop_oneof![6 => 0..4u32, 1 => Just(u32::MAX), 1 => any::<u32>()];
    let header =
        (0..40u16).prop_map(|len| Header::new(ChunkKind::Value, SCRIPT_VALUE_ADDRESS, len, true).0);
    let word = prop_oneof![header, 0..1000u64, any::<u64>()];
    let byte = prop_oneof![Just(0), b'a'..=b's', any::<u8>()];
    (
        1..9u32,
        [number(), number(), number(), number()],
        prop::collection::vec(word, 0..12),
        prop::collection::vec(byte, 0..20),
    )
        .prop_map(|(kind, numbers, capture, strings)| message(kind, numbers, &capture, &strings))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_messages_give_a_trace_that_can_be_read(
        program in prop::sample::select(&["python3", "bash", "perl", "lua"][..]),
        messages in prop::collection::vec(any_message(), 1..60),
    ) {
        let selection = Selection::default();
        let mut recorder = ScriptRecorder::new(&selection);
        recorder.begin_script(Synthetic::MAIN, interpreter_named(Path::new(program)).unwrap());
        let mut trace = Synthetic::new();
        let mut sites = 0;
        let opening = message(FUNCTION_MESSAGE, [0, 1, 0, 1], &[], b"job\0main\0");
        for words in [opening].iter().chain(&messages) {
            let timebase = Timebase { origin: 0, nanos_per_tick: 1 << 32 };
            let output = ScriptEventSink {
                writer: &mut trace.writer,
                types: &trace.types,
                new_site_id: &mut || {
                    sites += 1;
                    SiteId(sites - 1)
                },
            };
            recorder.messages(Synthetic::MAIN, ScriptBatch { words, timebase }, &mut OneText, output);
        }
        prop_assert!(recorder.finish(false).has_traced_function);
        prop_assert!(crate::trace::fuzz::read(&trace.into_bytes(SizeLimit::First(u64::MAX))));
    }
}

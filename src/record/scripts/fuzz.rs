//! Records arbitrary words as the messages of an agent. A script can write anything into its mailbox, and neither the
//! recorder nor a reader may fail on it.

use super::recorder::{ScriptEventSink, ScriptRecorder};
use crate::language::interpreter_named;
use crate::probe::{ScriptBatch, ScriptFiles};
use crate::record::selection::Selection;
use crate::trace::raw::{SiteId, Timebase};
use crate::trace::{SizeLimit, Synthetic};
use crate::vars::capture::words_of;
use std::path::{Path, PathBuf};

const INTERPRETERS: [&str; 4] = ["python3", "bash", "perl", "lua"];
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
pub(super) fn message(kind: u32, numbers: [u32; 4], capture: &[u64], strings: &[u8]) -> Vec<u64> {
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

/// The trace of a script whose main function is known, and whose mailbox has then held each of `batches`.
/// `choice` picks the interpreter.
pub fn trace_of_messages(choice: u8, batches: &[Vec<u64>]) -> Vec<u8> {
    let program = INTERPRETERS[usize::from(choice) % INTERPRETERS.len()];
    let selection = Selection::default();
    let mut recorder = ScriptRecorder::new(&selection);
    recorder.begin_script(
        Synthetic::MAIN,
        interpreter_named(Path::new(program)).unwrap(),
    );
    let mut trace = Synthetic::new();
    let mut sites = 0;
    let opening = message(FUNCTION_MESSAGE, [0, 1, 0, 1], &[], b"job\0main\0");
    for words in [opening].iter().chain(batches) {
        let timebase = Timebase {
            origin: 0,
            nanos_per_tick: 1 << 32,
        };
        let output = ScriptEventSink {
            writer: &mut trace.writer,
            types: &trace.types,
            new_site_id: &mut || {
                sites += 1;
                SiteId(sites - 1)
            },
        };
        let batch = ScriptBatch { words, timebase };
        recorder.messages(Synthetic::MAIN, batch, &mut OneText, output);
    }
    assert!(recorder.finish(false).has_traced_function);
    trace.into_bytes(SizeLimit::First(u64::MAX))
}

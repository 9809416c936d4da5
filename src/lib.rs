//! The way in for the fuzz targets. In any other build this library is empty: the crate exports no Rust API.
#![cfg(fuzzing)]
// The targets reach only the parsers. Leaving the rest unreachable halves the time that they take to build.
#![allow(dead_code, unused_imports)]

mod arch;
mod attach;
mod base;
mod diff;
mod dwarf;
mod kernel;
mod language;
mod logs;
mod matcher;
mod probe;
mod record;
mod script;
mod show;
mod trace;
mod vars;
mod why;

pub use dwarf::fuzz as module;
pub use dwarf::fuzz_cache as cache;
pub use dwarf::fuzz_mark as mark;
pub use kernel::fuzz as btf;
pub use logs::view::fuzz as log;
pub use logs::words::fuzz as words;
pub use matcher::fuzz as probe_point;
pub use script::fuzz as script;
pub use script::fuzz_d as d_program;
pub use trace::fuzz::unpacked;
pub use vars::fuzz as values;
pub use why::fuzz::fuzz as kept_files;

pub const SAMPLE_TRACE: &[u8] = include_bytes!("../tests/fixtures/record/format-1.trace");
const INDEXED_TRACE: &[u8] = include_bytes!("../tests/fixtures/record/format-1-indexed.trace");

/// Reads the bytes as a trace, prints it, and compares it with the sample.
pub fn trace(data: &[u8]) {
    trace::fuzz::fuzz(data);
    print_and_compare(&trace::fuzz::packed(data), SAMPLE_TRACE);
}

/// The checkpoints of the indexed sample, as lines of JSON.
pub fn sample_index() -> Vec<u8> {
    trace::fuzz::swap_index(INDEXED_TRACE, b"").0
}

/// Takes the bytes for the checkpoints of the indexed sample, and asks the questions that start from one.
pub fn index(data: &[u8]) {
    use show::{EventName, Extent, Question};
    let (_, file) = trace::fuzz::swap_index(INDEXED_TRACE, data);
    let Ok(opened) = trace::Trace::read(&file[..], "fuzz".as_ref()) else {
        return;
    };
    let middle = EventName::Number(opened.event_count() / 2);
    let questions = [
        (Question::Events, Extent::Tail(3)),
        (Question::Events, Extent::Around(middle, 3)),
        (Question::Stack(middle), Extent::All),
        (Question::Stack(EventName::Last), Extent::All),
    ];
    let options = questions.map(|(question, extent)| show::ShowOptions {
        question,
        extent,
        ..Default::default()
    });
    print(&file, &options);
}

/// The first byte picks an interpreter, and the rest is what its agent has left in the mailbox.
pub fn script_events(data: &[u8]) {
    let Some((&choice, words)) = data.split_first() else {
        return;
    };
    let words: Vec<u64> = vars::capture::words_of(words).collect();
    let first_half = words[..words.len() / 2].to_vec();
    let [whole, part] = [words, first_half].map(|it| record::trace_of_messages(choice, &[it]));
    assert!(trace::fuzz::read(&whole));
    print_and_compare(&whole, &part);
}

fn print(file: &[u8], options: &[show::ShowOptions]) {
    let saved = tempfile::NamedTempFile::with_suffix(".trace").unwrap();
    std::fs::write(saved.path(), file).unwrap();
    for options in options {
        let input = show::ShowInput::open(saved.path()).unwrap();
        let _ = show::show(input, options, &mut std::io::sink());
    }
}

/// `other` is a whole trace.
fn print_and_compare(file: &[u8], other: &[u8]) {
    let Ok(damaged) = trace::Trace::read(file, "fuzz".as_ref()) else {
        return;
    };
    let formats = [
        show::OutputFormat::Text,
        show::OutputFormat::Json,
        show::OutputFormat::Summary { json: false },
    ];
    let options = formats.map(|format| {
        let mut options = show::ShowOptions {
            format,
            ..Default::default()
        };
        options.highlighter.colour = true;
        options
    });
    print(file, &options);
    let other = trace::Trace::read(other, "other".as_ref()).unwrap();
    for (good, bad) in [(&other, &damaged), (&damaged, &other)] {
        let report = diff::compare(good, bad, &[], &[], &diff::Options::default());
        diff::render(&report, &mut std::io::sink()).unwrap();
    }
}

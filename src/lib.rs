//! The way in for the fuzz targets. In any other build this library is empty: the crate exports no Rust API.
#![cfg(fuzzing)]
// The targets reach only the parsers. Leaving the rest unreachable halves the time that they take to build.
#![allow(dead_code, unused_imports)]

mod arch;
mod attach;
mod base;
mod diff;
mod dwarf;
mod logs;
mod matcher;
mod probe;
mod script;
mod show;
mod trace;
mod vars;

pub use attach::fuzz as btf;
pub use dwarf::fuzz as module;
pub use dwarf::fuzz_mark as mark;
pub use logs::view::fuzz as log;
pub use logs::words::fuzz as words;
pub use matcher::fuzz as probe_point;
pub use script::fuzz as script;
pub use trace::fuzz::unpacked;
pub use vars::fuzz as values;

pub const SAMPLE_TRACE: &[u8] = include_bytes!("../tests/fixtures/record/format-1.trace");

/// Reads the bytes as a trace, prints it, and compares it with the sample.
pub fn trace(data: &[u8]) {
    use std::io::{self, Write};
    trace::fuzz::fuzz(data);
    let mut file = tempfile::NamedTempFile::with_suffix(".trace").unwrap();
    file.write_all(&trace::fuzz::packed(data)).unwrap();
    let Ok(damaged) = trace::Trace::open(file.path()) else {
        return;
    };
    for form in [
        show::Form::Text,
        show::Form::Json,
        show::Form::Summary { json: false },
    ] {
        let (filter, painter) = (
            show::Filter::default(),
            show::Painter {
                rules: Vec::new(),
                colour: true,
            },
        );
        let options = show::Options {
            form,
            filter,
            painter,
            headers_only: false,
            changes: false,
            sort: false,
            stamp: None,
        };
        let _ = show::show(
            show::Source::open(file.path()).unwrap(),
            &options,
            &mut io::sink(),
        );
    }
    let sample = trace::Trace::read(SAMPLE_TRACE, file.path()).unwrap();
    for (good, bad) in [(&sample, &damaged), (&damaged, &sample)] {
        diff::render(
            &diff::compare(good, bad, &[], &[], &diff::Options::default()),
            &mut io::sink(),
        )
        .unwrap();
    }
}

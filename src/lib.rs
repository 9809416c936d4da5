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

/// Reads the bytes as a trace, prints it, and compares it with the sample.
pub fn trace(data: &[u8]) {
    use std::io::{self, Write};
    trace::fuzz::fuzz(data);
    let mut file = tempfile::NamedTempFile::with_suffix(".trace").unwrap();
    file.write_all(&trace::fuzz::packed(data)).unwrap();
    let Ok(damaged) = trace::Trace::open(file.path()) else {
        return;
    };
    for format in [
        show::OutputFormat::Text,
        show::OutputFormat::Json,
        show::OutputFormat::Summary { json: false },
    ] {
        let mut options = show::ShowOptions {
            format,
            ..Default::default()
        };
        options.highlighter.colour = true;
        let _ = show::show(
            show::ShowInput::open(file.path()).unwrap(),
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

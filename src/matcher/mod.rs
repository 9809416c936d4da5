//! Probe points, globs and function names: parsing and matching, with no I/O.

mod component;
mod error;
mod glob;
mod near;
mod point;
mod scope;
mod spec;
mod spelling;
mod text;

pub use component::{Argument, Component, dotted};
pub use error::PointError;
pub use glob::{Glob, without_arguments};
pub use near::nearest_names;
pub use point::{CodePoint, ProbePoint, ProcessSpec, Suffix, Trigger};
pub use scope::{CodeScope, names_function};
pub use spec::{Lines, SourceSpec, Spec};
pub use spelling::{MarkName, MatchedPlace, SourceLine};
pub use text::{MAX_COMPONENTS, MAX_POINTS};

/// Parses the bytes as probe points, and uses each pattern that they hold.
#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    for point in ProbePoint::parse(&text).unwrap_or_default() {
        if let Trigger::Code(code) = point.trigger
            && let Some(Spec::Source(spec)) = code.spec()
        {
            spec.function.matches_function(&text);
            if let Some(file) = &spec.file {
                file.matches_path(&text);
            }
            if let Some(lines) = &spec.lines {
                lines.contains(u32::MAX, 1);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const SAMPLE: &str = r#"process("a\"b").{library("l*"),}.statement("n::f<[a-c]>@x.c:1,3-4").nearest?, process(7).function(0x10).*"#;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn mutated_points_never_panic(edits in prop::collection::vec((0..SAMPLE.len(), 0..SAMPLE.len()), 0..4)) {
            let mut bytes = SAMPLE.replace(",}", r#",library("m")}"#).into_bytes();
            for (to, from) in edits {
                bytes[to] = bytes[from];
            }
            super::fuzz(&bytes);
        }
    }
}

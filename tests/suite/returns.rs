//! Returns and frames in code that hardening or alignment has made unusual.

use crate::support::*;
use crate::{test_each, test_each_engine};

const RETPOLINE: &str = "places/retpoline.c";
const INLINE_THUNKS: &str =
    "gcc -O2 -fcf-protection=none -mindirect-branch=thunk-inline -mfunction-return=thunk-inline";

/// The words that a script prints about `./prog`.
fn printed(scratch: &Scratch, engine: &str, script: &str) -> String {
    let ran = scratch
        .stepdiff(&["--engine", engine, "-c", "./prog", "-e", script])
        .success();
    assert!(!ran.stderr.contains("exited"), "{}", ran.stderr);
    ran.stdout.split_whitespace().collect::<Vec<_>>().join(" ")
}

test_each!(a_retpoline_is_no_return {
    inline("gcc -O2 -fcf-protection=none -mindirect-branch=thunk-inline"),
    inline_with_returns(INLINE_THUNKS),
    unoptimised("gcc -fcf-protection=none -mindirect-branch=thunk-inline"),
    outlined("gcc -O2 -fcf-protection=none -mindirect-branch=thunk -mfunction-return=thunk"),
    clang("clang -O2 -mretpoline"),
});
fn a_retpoline_is_no_return(compiler: &str) {
    let scratch = Scratch::new();
    scratch.build(compiler, RETPOLINE, "prog");
    let script = r#"
        probe process.function("twice").return, process.function("pick").return {
            println(@entry($value), ":", $return)
        }
        probe process.function("pass_on").return { println("passed") }"#;
    let mut words: Vec<String> = printed(&scratch, "auto", script)
        .split(' ')
        .map(str::to_owned)
        .collect();
    words.sort();
    assert_eq!(
        words,
        ["1:12", "1:200", "2:102", "2:14", "passed", "passed"]
    );
}

test_each_engine!(locals_are_right_after_an_inline_retpoline);
fn locals_are_right_after_an_inline_retpoline(engine: &str) {
    let scratch = Scratch::new();
    scratch.build(INLINE_THUNKS, RETPOLINE, "prog");
    let line = marked_line(RETPOLINE, "after");
    let script = format!(r#"probe process.statement("twice@*:{line}") {{ println($kept[0]) }}"#);
    assert_eq!(printed(&scratch, engine, &script), "1 2");
}

test_each_engine!(a_realigned_frame_is_one_frame);
fn a_realigned_frame_is_one_frame(engine: &str) {
    let source = "places/realigned.c";
    let line = marked_line(source, "after");
    let script = format!(
        r#"probe process.statement("realigned@*:{line}") {{ println($depth) }}
           probe process.function("realigned").return {{ println(@entry($depth), ":", $return) }}"#
    );
    for compiler in ["gcc -O0", "gcc -O2"] {
        let scratch = Scratch::new();
        scratch.build(compiler, source, "prog");
        let frames = scratch.shell("readelf --debug-dump=frames prog").stdout;
        assert!(
            frames.contains("DW_OP_deref"),
            "{compiler} did not realign the frame"
        );
        assert_eq!(
            printed(&scratch, engine, &script),
            "0 0:72 1 1:144 2 2:216",
            "{compiler}"
        );
    }
}

//! Arguments at a function's first instruction, and results, which debug info does not locate.

use super::{compiler, file_name, fits, not_installed, output_of};
use crate::support::{Scratch, fixture, installed};
use crate::{require, test_each};

/// The comments of a fixture that start with `//>`.
fn answers(source: &str) -> Vec<String> {
    let text = std::fs::read_to_string(fixture(source)).unwrap();
    let answers = text.lines().filter_map(|line| line.strip_prefix("//> "));
    answers.map(str::to_owned).collect()
}

/// `entry` is `statement` for the very first instruction, before the prologue has stored anything.
fn follow_the_convention(source: &str, build: &str, entry: &str) {
    require!(installed(compiler(build)), &not_installed(build));
    let scratch = Scratch::new();
    scratch.build(&format!("{build} -w"), source, "program");
    let file = file_name(source);
    let script = format!(
        r#"probe process.{entry}("*@{file}") {{ if (ppfunc() != "main") print($$parms$) }}
           probe process.function("*@{file}").return {{ if (ppfunc() != "main") println(" -> ", $return$) }}"#
    );
    let output = output_of(&scratch, &script);
    let answers = answers(source);
    assert_eq!(output.lines().count(), answers.len(), "{output}");
    for (line, answer) in output.lines().zip(answers) {
        assert!(fits(&answer, line), "{line} is not {answer}");
    }
}

const USUAL: &str = "values/calls.c";
const UNUSUAL: &str = "values/unusual_calls.c";
const GCC_OPTIMISED: &str = "gcc -O2 -fno-ipa-cp -fno-ipa-sra";

test_each!(follow_the_convention {
    gcc_first_instruction(USUAL, "gcc -O0", "statement"),
    gcc(USUAL, "gcc -O0", "function"),
    clang_first_instruction(USUAL, "clang -O0", "statement"),
    gcc_optimised(USUAL, GCC_OPTIMISED, "function"),
    gcc_structs_in_memory(USUAL, "gcc -O0 -fpcc-struct-return", "statement"),
    unusual_gcc(UNUSUAL, "gcc -O0", "statement"),
    unusual_clang(UNUSUAL, "clang -O0", "statement"),
    unusual_gcc_optimised(UNUSUAL, GCC_OPTIMISED, "function"),
});

fn a_result_is_right_or_unknown(source: &str, build: &str, may_be_dropped: bool) {
    require!(installed(compiler(build)), &not_installed(build));
    let scratch = Scratch::new();
    scratch.build(build, source, "program");
    let script = format!(
        r#"probe process.function("*@{}").return {{
               if (!isinstr(ppfunc(), "main") && ppfunc() != "passes_it_on")
                   println($return$)
           }}"#,
        file_name(source)
    );
    let output = output_of(&scratch, &script);
    let answers = answers(source);
    assert_eq!(output.lines().count(), answers.len(), "{output}");
    for (line, answer) in output.lines().zip(answers) {
        let optional = answer.strip_prefix("maybe ");
        let is_right = line == optional.unwrap_or(&answer);
        let is_excused = may_be_dropped && optional.is_some() && line == "?";
        assert!(is_right || is_excused, "{line} is not {answer}:\n{output}");
    }
}

const PRIVATE_C: &str = "values/private_results.c";
const PRIVATE_RUST: &str = "values/private_results.rs";

test_each!(a_result_is_right_or_unknown {
    gcc(PRIVATE_C, "gcc -O0", false),
    gcc_optimised(PRIVATE_C, "gcc -O2", true),
    gcc_lto(PRIVATE_C, "gcc -O3 -flto", true),
    clang(PRIVATE_C, "clang -O0", false),
    clang_optimised(PRIVATE_C, "clang -O2", true),
    clang_lto(PRIVATE_C, "clang -O3 -flto -fuse-ld=lld", true),
    rust(PRIVATE_RUST, "rustc", false),
    rust_optimised(PRIVATE_RUST, "rustc -O", true),
});

//! A script whose probes could never have fired must not look like one whose probes were not hit.

use super::{shop, waiting};
use crate::support::{Scratch, unique_name};
use crate::test_each_engine;
use nix::sys::signal::Signal;

const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";

/// `./doubler` calls `twice(21)` in `libtwice.so`.
fn doubler() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("lib.c", "int twice(int n) { return n + n; }\n");
    scratch.write(
        "main.c",
        "int twice(int);\nint main(void) { return twice(21) != 42; }\n",
    );
    scratch
        .shell("gcc -g -shared -fPIC -o libtwice.so lib.c; gcc -g -o doubler main.c ./libtwice.so");
    scratch
}

test_each_engine!(a_program_that_is_started_through_the_loader_is_probed);
fn a_program_that_is_started_through_the_loader_is_probed(engine: &str) {
    let script = r#"
        probe process("./doubler").begin { println("begin") }
        probe process("./doubler").function("main") { println("main") }
        probe process("./doubler").library("libtwice.so").function("twice") { println($n) }
        probe process("./doubler").end { println("end") }"#;
    let command = format!("{LOADER} ./doubler");
    let ran = doubler().stepdiff(&["--engine", engine, "-c", &command, "-e", script]);
    assert_eq!(ran.success().stdout, "begin\nmain\n21\nend\n");
}

#[test]
fn a_process_that_is_started_through_the_loader_begins_once() {
    let script = r#"probe process.begin { println("begin") }"#;
    let ran = doubler().stepdiff(&["-c", &format!("{LOADER} ./doubler"), "-e", script]);
    assert_eq!(ran.success().stdout, "begin\n");
}

test_each_engine!(a_command_that_never_runs_the_probed_code_is_a_failure);
fn a_command_that_never_runs_the_probed_code_is_a_failure(engine: &str) {
    let scratch = doubler();
    for point in [
        r#"process("./doubler").function("main")"#,
        r#"process("./libtwice.so").function("twice")"#,
        r#"process("./doubler").begin"#,
    ] {
        let script =
            format!(r#"probe {point} {{ println("hit") }} probe end {{ println("end") }}"#);
        let ran = scratch.stepdiff(&["-w", "--engine", engine, "-c", "true", "-e", &script]);
        let ran = ran.exits(1).says("nothing was traced").says(point);
        assert_eq!(ran.stdout, "end\n");
    }
}

#[test]
fn a_probe_that_is_armed_and_never_hit_is_no_failure() {
    let script = r#"probe process.function("spin"), process("/bin/true").begin { println("hit") }"#;
    let ran = shop("gcc -O0")
        .stepdiff(&["-c", "./shop", "-e", script])
        .success();
    assert_eq!((&*ran.stdout, &*ran.stderr), ("", ""));
}

#[test]
fn a_program_that_turns_out_to_have_no_such_function_is_a_failure() {
    let scratch = doubler();
    let name = unique_name("late");
    let script = format!(r#"probe process("{name}").function("absent") {{}}"#);
    let command = format!("cp doubler {name} && ./{name}");
    let ran = scratch.stepdiff(&["-w", "--watch", ".", "-c", &command, "-e", &script]);
    ran.exits(1).says("nothing was traced").says("absent");
}

#[test]
fn waiting_in_vain_is_only_a_warning() {
    let scratch = doubler();
    let name = unique_name("idle");
    scratch.shell(&format!("cp doubler {name}"));
    let script = waiting(
        &scratch,
        &format!(r#"probe process("{name}").function("main") {{}}"#),
    );
    script.signal(Signal::SIGINT);
    script
        .finish()
        .success()
        .says("nothing was traced: no process had matched");
}

//! Programs that drop, move, change or copy the code that we have patched.

use crate::support::{Ran, Running, Scratch, marked_line};
use crate::test_each;
use std::process::Stdio;

/// What `changes.c` prints if `work` stays as it is.
const SUM: &str = "48\n";

fn build_changes() -> Scratch {
    let scratch = Scratch::new();
    scratch.build("gcc -O0 -shared -fPIC", "patches/work.c", "libwork.so");
    scratch.build("gcc -O0 -pthread", "patches/changes.c", "changes");
    scratch
}

fn record(scratch: &Scratch, engine: &str, function: &str, command: &[&str]) -> Ran {
    let flags = [
        "record",
        "-o",
        "trace",
        "--engine",
        engine,
        "--function",
        function,
        "--",
    ];
    scratch.stepdiff(&[&flags, command].concat()).success()
}

fn hits_of(scratch: &Scratch, source: &str, marker: &str) -> usize {
    let line = marked_line(source, marker);
    let events = scratch.events("trace");
    let hits = events
        .iter()
        .filter(|event| event["kind"] == "statement" && event["line"] == line);
    hits.count()
}

fn gaps(scratch: &Scratch) -> usize {
    let events = scratch.events("trace");
    events.iter().filter(|event| event["kind"] == "gap").count()
}

test_each!(code_that_is_dropped_or_moved_is_armed_again { ptrace("ptrace"), rewrite("rewrite") });

fn code_that_is_dropped_or_moved_is_armed_again(engine: &str) {
    let scratch = build_changes();
    for how in ["drop", "move", "replace", "load-by-hand"] {
        let ran = record(&scratch, engine, "work", &["./changes", how]);
        assert_eq!(ran.stdout, SUM, "{how}");
        assert_eq!(hits_of(&scratch, "patches/work.c", "body"), 6, "{how}");
        assert_eq!(gaps(&scratch), 0, "{how}");
    }
}

test_each!(code_can_be_dropped_while_another_thread_runs_it { ptrace("ptrace"), rewrite("rewrite") });

fn code_can_be_dropped_while_another_thread_runs_it(engine: &str) {
    let scratch = build_changes();
    let ran = record(
        &scratch,
        engine,
        "work",
        &["./changes", "drop-while-running"],
    );
    assert_eq!(ran.stdout, SUM);
    assert_eq!(gaps(&scratch), 0);
}

test_each!(code_that_cannot_be_traced_runs_unharmed_and_leaves_a_gap { ptrace("ptrace"), rewrite("rewrite") });

fn code_that_cannot_be_traced_runs_unharmed_and_leaves_a_gap(engine: &str) {
    let scratch = build_changes();
    let cases = [
        ("patch", "36\n", "has changed code of"),
        ("leave-writable", SUM, "writable"),
        ("copy", SUM, "runs a copy that it made of its own code"),
        ("map-one-page", SUM, "a second time"),
    ];
    for (how, sum, warning) in cases {
        let ran = record(&scratch, engine, "work", &["./changes", how]).says(warning);
        assert_eq!(ran.stdout, sum, "{how}");
        assert_eq!(hits_of(&scratch, "patches/work.c", "body"), 3, "{how}");
        assert!(gaps(&scratch) > 0, "{how}");
    }
}

test_each!(code_that_was_moved_before_we_came_is_found { ptrace("ptrace"), rewrite("rewrite") });

fn code_that_was_moved_before_we_came_is_found(engine: &str) {
    let scratch = build_changes();
    let mut command = scratch.command("./changes", &["move-and-wait"]);
    let program = Running::start(command.stdin(Stdio::piped())).until_ready();
    let pid = program.pid().to_string();
    let tracer = scratch.stepdiff_ready(&[
        "record",
        "-o",
        "trace",
        "--engine",
        engine,
        "--function",
        "work",
        "--pid",
        &pid,
    ]);
    assert_eq!(program.finish().success().stdout, SUM);
    tracer.finish().success();
    assert_eq!(hits_of(&scratch, "patches/work.c", "body"), 3);
}

test_each!(relocations_in_code_are_kept { ptrace("ptrace"), rewrite("rewrite") });

fn relocations_in_code_are_kept(engine: &str) {
    let scratch = Scratch::new();
    let compiler = "gcc -O1 -fno-pic -mcmodel=large -shared -Wl,-z,notext";
    scratch.build(compiler, "patches/relocated.c", "librelocated.so");
    scratch.build("gcc -O0", "patches/uses_relocated.c", "program");
    assert_eq!(
        record(&scratch, engine, "add", &["./program"]).stdout,
        "8\n"
    );
    assert_eq!(hits_of(&scratch, "patches/relocated.c", "body"), 2);
    assert_eq!(gaps(&scratch), 0);
}

test_each!(a_site_on_an_unknown_instruction_is_skipped_and_counted { ptrace("ptrace"), rewrite("rewrite") });

fn a_site_on_an_unknown_instruction_is_skipped_and_counted(engine: &str) {
    let scratch = Scratch::new();
    // GNU as starts no line at a `.byte`.
    scratch.build("clang -O0", "patches/unknown.c", "program");
    assert_eq!(
        record(&scratch, engine, "main", &["./program"]).stdout,
        "went on\n"
    );
    assert_eq!(hits_of(&scratch, "patches/unknown.c", "after"), 1);
    let summary = scratch.summary("trace");
    let skipped: Vec<_> = summary["skipped"].as_object().unwrap().values().collect();
    assert_eq!(skipped, [1]);
}

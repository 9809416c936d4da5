//! Frames keep their identity: on several stacks, on a stack that moves, and when they are unwound.

use crate::support::{NO_UPROBES, Scratch, has_uprobes, installed, marked_line};
use crate::{require, test_each, test_each_engine};
use serde_json::Value;

/// The lines that a script prints for `command`. It must have no warning.
#[track_caller]
fn script(scratch: &Scratch, engine: &str, command: &str, text: &str) -> Vec<String> {
    let args = ["--engine", engine, "-o", "out", "-c", command, "-e", text];
    let ran = scratch.stepdiff(&args).success();
    assert!(!ran.stderr.contains("passed over"), "{}", ran.stderr);
    let printed = std::fs::read_to_string(scratch.path("out")).unwrap();
    printed.lines().map(str::to_owned).collect()
}

fn record(scratch: &Scratch, engine: &str, trace: &str, command: &[&str]) -> Vec<Value> {
    let flags = ["record", "--engine", engine, "-o", trace, "--"];
    scratch.stepdiff(&[&flags, command].concat()).success();
    scratch.events(trace)
}

/// The events at a marked line of a fixture.
fn at<'e>(events: &'e [Value], source: &str, marker: &str) -> Vec<&'e Value> {
    let line = marked_line(source, marker);
    events
        .iter()
        .filter(|event| event["line"] == line)
        .collect()
}

fn depths(events: &[Value], source: &str, marker: &str) -> Vec<u64> {
    let depth = |event: &Value| event["depth"].as_u64().unwrap();
    at(events, source, marker).into_iter().map(depth).collect()
}

const FIBERS: &str = "frames/fibers.c";
const STACK_PLACES: [&str; 4] = ["rising", "falling", "mapped", "own"];

test_each_engine!(each_fiber_returns_with_its_own_entry_values);
fn each_fiber_returns_with_its_own_entry_values(engine: &str) {
    let scratch = Scratch::new();
    scratch.build("gcc -O2", FIBERS, "fibers");
    let text = r#"probe process.function("serve").return, process.function("forward").return {
        printf("%s(%d)=%d\n", ppfunc(), @entry($id), $return)
    }"#;
    let expected = [
        "serve(1)=11",
        "forward(0)=11",
        "serve(2)=21",
        "forward(1)=21",
        "serve(3)=31",
        "forward(2)=31",
    ];
    for place in STACK_PLACES {
        let command = format!("./fibers {place}");
        assert_eq!(
            script(&scratch, engine, &command, text),
            expected,
            "{place}"
        );
    }
}

test_each_engine!(a_resumed_fiber_has_its_callers);
fn a_resumed_fiber_has_its_callers(engine: &str) {
    let scratch = Scratch::new();
    scratch.build("gcc -O0", FIBERS, "fibers");
    for place in STACK_PLACES {
        let events = record(&scratch, engine, place, &["./fibers", place]);
        assert_eq!(depths(&events, FIBERS, "schedule"), [1; 9], "{place}");
        assert_eq!(depths(&events, FIBERS, "resumed"), [5; 6], "{place}");
        assert_eq!(depths(&events, FIBERS, "served"), [4; 3], "{place}");
    }
}

#[test]
fn where_the_stacks_of_fibers_lie_is_no_difference_in_their_flow() {
    let scratch = Scratch::new();
    scratch.build("gcc -O2", FIBERS, "fibers");
    for place in STACK_PLACES {
        record(&scratch, "auto", place, &["./fibers", place]);
    }
    for place in &STACK_PLACES[1..] {
        let compared = scratch.stepdiff(&["diff", "--json", STACK_PLACES[0], place]);
        let report = compared.exits(1).json();
        for finding in report["findings"].as_array().unwrap() {
            let is_in_setup = finding["function"] == "main"
                && finding["line"].as_u64() < Some(marked_line(FIBERS, "schedule") - 2);
            assert!(finding["kind"] != "flow" || is_in_setup, "{finding:#}");
        }
    }
}

test_each_engine!(a_call_that_was_unwound_has_no_return);
fn a_call_that_was_unwound_has_no_return(engine: &str) {
    let scratch = Scratch::new();
    scratch.build("g++ -O2", "frames/unwinds.cc", "unwinds");
    let truth = scratch.shell("./unwinds").stdout;
    let text = r#"probe process.function("outer").return {
        printf("outer(%d)=%s\n", @entry($n), $return$)
    }"#;
    let returns = script(&scratch, engine, "./unwinds", text);
    assert_eq!(returns, truth.lines().collect::<Vec<_>>());
    assert_eq!(returns.len(), 9);
    let counter = r#"probe process.function("outer").return { println($return$) }"#;
    assert_eq!(script(&scratch, engine, "./unwinds", counter).len(), 9);
}

test_each_engine!(a_library_call_pairs_with_its_own_return_and_spares_its_caller);
fn a_library_call_pairs_with_its_own_return_and_spares_its_caller(engine: &str) {
    let scratch = Scratch::new();
    scratch.build("gcc -O1", "frames/library_calls.c", "calls");
    let text = r#"
        probe process.plt("qsort").return { println("qsort ", @entry(long_arg(2))) }
        probe process.function("sort").return { println("sort ", @entry($tag)) }"#;
    assert_eq!(
        script(&scratch, engine, "./calls", text),
        ["qsort 2", "sort 7"]
    );
}

test_each_engine!(a_handler_on_its_own_stack_leaves_the_interrupted_frames_alone);
fn a_handler_on_its_own_stack_leaves_the_interrupted_frames_alone(engine: &str) {
    let (scratch, source) = (Scratch::new(), "frames/handlers.c");
    scratch.build("gcc -O0", source, "handlers");
    let text = r#"probe process.function("work").return { println(@entry($n)) }"#;
    let returns = script(&scratch, engine, "./handlers", text);
    assert_eq!(returns, ["10", "1", "11", "12", "3"]);
    let events = record(&scratch, engine, "t", &["./handlers"]);
    assert_eq!(depths(&events, source, "worked"), [4, 2, 4, 4, 2]);
}

test_each_engine!(a_realigned_frame_is_one_frame);
fn a_realigned_frame_is_one_frame(engine: &str) {
    let (scratch, source) = (Scratch::new(), "frames/realigned.c");
    let text =
        r#"probe process.function("realigned").return { println(@entry($n), " ", $return) }"#;
    for compiler in ["gcc -O0", "gcc -O2"] {
        scratch.build(compiler, source, "realigned");
        let returns = script(&scratch, engine, "./realigned", text);
        assert_eq!(returns, ["3 106", "5 208"], "{compiler}");
        let events = record(&scratch, engine, "t", &["./realigned"]);
        assert_eq!(depths(&events, source, "touched"), [3; 6], "{compiler}");
        let own = events.iter().filter(|it| it["function"] == "realigned");
        for event in own {
            assert_eq!(event["depth"], 2, "{compiler}: {event}");
        }
    }
}

const GOROUTINES: &str = "frames/goroutines.go";

test_each!(a_go_stack_that_grows_keeps_its_frames { ptrace("ptrace"), uprobe("uprobe") });
fn a_go_stack_that_grows_keeps_its_frames(engine: &str) {
    require!(installed("go"), "go is not installed");
    require!(engine != "uprobe" || has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    scratch.build_go(&[], GOROUTINES, "goroutines");
    for trace in ["one", "two"] {
        let events = record(&scratch, engine, trace, &["./goroutines"]);
        assert_eq!(depths(&events, GOROUTINES, "bottom"), [42]);
    }
    let report = scratch.stepdiff(&["diff", "--json", "one", "two"]).json();
    for finding in report["findings"].as_array().unwrap() {
        assert_ne!(finding["function"], "main.descend", "{finding:#}");
    }
}

test_each!(each_goroutine_has_its_own_frames { ptrace("ptrace"), uprobe("uprobe") });
fn each_goroutine_has_its_own_frames(engine: &str) {
    require!(installed("go"), "go is not installed");
    require!(engine != "uprobe" || has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    scratch.build_go(&[], GOROUTINES, "goroutines");
    let events = record(&scratch, engine, "t", &["./goroutines", "all"]);
    // Above the recursion are `work`, and perhaps a wrapper that the compiler made to start it.
    let bottoms = depths(&events, GOROUTINES, "bottom");
    assert!(bottoms == [42; 4] || bottoms == [43; 4], "{bottoms:?}");

    let text = r#"probe process.function("main.descend").return {
        println(@entry($id) * (@entry($n) + 1) == $return)
    }"#;
    let returns = script(&scratch, engine, "./goroutines all", text);
    assert_eq!(returns, ["1"; 4 * 41]);
}

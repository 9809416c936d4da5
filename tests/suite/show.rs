//! `stepdiff show`, on traces and on text logs.

use crate::require;
use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

/// Records a fixture into `t`.
fn recorded(source: &str, flags: &[&str]) -> Scratch {
    let scratch = Scratch::new();
    scratch.build("gcc -O0", &format!("record/{source}.c"), "prog");
    scratch
        .stepdiff(&[&["record", "-o", "t"], flags, &["--", "./prog"]].concat())
        .success();
    scratch
}

fn show(scratch: &Scratch, line: &str) -> String {
    scratch
        .stepdiff(
            &["show"]
                .into_iter()
                .chain(line.split(' '))
                .collect::<Vec<_>>(),
        )
        .success()
        .stdout
}

fn events(scratch: &Scratch, line: &str) -> Vec<Value> {
    show(scratch, &format!("--json {line}"))
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

const DTRACE_LOG: &str = "\
CPU     ID                    FUNCTION:NAME
  1  71234                   send:pkt-out 8812345678902 tid 12
             0  1  2  3  4  5  6  7  8  9  a  b  c  d  e  f  0123456789abcdef
         0: 50 4f 4e 47                                      PONG

  0  71233                    recv:pkt-in 8812345678901 tid 11
         0: 50 49 4e 47                                      PING
";

crate::test_each!(a_sample_trace_still_reads {
    of_format_1("format-1"),
    with_checkpoints_and_source("format-1-indexed"),
});

fn a_sample_trace_still_reads(name: &str) {
    let scratch = Scratch::new();
    let expected = std::fs::read_to_string(fixture(&format!("record/{name}.jsonl"))).unwrap();
    let events = scratch.events(fixture(&format!("record/{name}.trace")).to_str().unwrap());
    assert_eq!(events.len(), expected.lines().count());
    for (event, line) in events.iter().zip(expected.lines()) {
        // Keys may be added, but none may go or change.
        for (key, value) in serde_json::from_str::<Value>(line)
            .unwrap()
            .as_object()
            .unwrap()
        {
            assert_eq!(&event[key], value, "{key} of {line}");
        }
    }
}

#[test]
fn what_changed_stands_out() {
    let scratch = recorded("steps", &[]);
    let coloured = show(&scratch, "t --color always");
    let printed = coloured
        .lines()
        .skip_while(|line| !line.contains("@print"))
        .nth(1)
        .unwrap();
    assert!(
        printed.contains(" count=3 ") && printed.contains(" sum=5"),
        "{printed:?}"
    );
    assert_eq!(coloured.matches("\x1b[33;1msum=5\x1b[0m").count(), 1);
    assert!(!show(&scratch, "t").contains('\x1b'));
    assert_eq!(show(&scratch, "t --changes").matches("count=3").count(), 1);
    let headers = show(&scratch, "t --headers-only --sort");
    assert!(headers.contains("@print") && !headers.contains("count=3"));
    assert!(
        show(&scratch, "t --color always --highlight squ.re=#010203")
            .contains("\x1b[38;2;1;2;3msquare\x1b[0m")
    );
}

#[test]
fn filters_pick_threads_functions_files_and_times() {
    let scratch = recorded("family", &["--time", "exact", "--inputs", "off"]);
    let all = events(&scratch, "t");
    let check = |flags: String, keep: &dyn Fn(&Value) -> bool| {
        let expected: Vec<Value> = all.iter().filter(|event| keep(event)).cloned().collect();
        assert_eq!(events(&scratch, &format!("t {flags}")), expected, "{flags}");
        assert_eq!(
            events(&scratch, &format!("t --summary {flags}"))[0]["events"],
            expected.len(),
            "{flags}"
        );
    };
    let worker = &all
        .iter()
        .find(|event| event["function"] == "worker")
        .unwrap()["tid"];
    check(format!("--thread {worker}"), &|event| {
        &event["tid"] == worker
    });
    check(format!("--pid {}", all[0]["pid"]), &|event| {
        event["pid"] == all[0]["pid"]
    });
    check("--function le*f --file family.c".into(), &|event| {
        event["function"] == "leaf"
    });
    check("--file other.c".into(), &|_| false);
    let [since, until] = [5, 20].map(|index| all[index]["time_ns"].as_u64().unwrap());
    check(format!("--since {since}ns --until {until}ns"), &|it| {
        (since..=until).contains(&it["time_ns"].as_u64().unwrap())
    });
}

#[test]
fn a_trace_that_was_cut_short_opens_and_says_so() {
    let scratch = recorded("steps", &[]);
    let whole = scratch.events("t");
    scratch.shell("head -c -20 t > cut");
    scratch
        .stepdiff(&["show", "cut"])
        .success()
        .says("cut short");
    assert_eq!(scratch.summary("cut")["complete"], false);
    assert_eq!(scratch.events("cut"), whole);
    assert_eq!(
        scratch
            .shell(&format!("cat t | {STEPDIFF} show --json -"))
            .stdout,
        show(&scratch, "--json t")
    );
}

#[test]
fn threads_that_were_let_go_are_not_said_to_have_ended() {
    let scratch = Scratch::new();
    scratch.write(
        "idle.c",
        "#include <pthread.h>\n#include <unistd.h>\n\
         static void *idle(void *unused) { for (;;) pause(); }\n\
         int main(void) {\n\
             pthread_t thread;\n\
             pthread_create(&thread, 0, idle, 0);\n\
             write(2, \"ready\\n\", 6);\n\
             idle(0);\n\
         }\n",
    );
    scratch.shell("gcc -g -pthread -o idle idle.c");
    let target = Running::start(&mut scratch.command("./idle", &[])).until_ready();
    let recorder =
        scratch.stepdiff_ready(&["record", "-o", "t", "--pid", &target.pid().to_string()]);
    recorder.signal(Signal::SIGTERM);
    recorder.finish();
    let shown = scratch.stepdiff(&["show", "t"]).success().stdout;
    assert!(!shown.contains("ended"), "{shown}");
    assert_eq!(shown.matches("detached").count(), 2, "{shown}");
}

#[test]
fn what_is_no_trace_is_refused() {
    let scratch = Scratch::new();
    scratch.write("notes", "some text\n");
    scratch.write("empty.trace", "");
    scratch.write("future", b"\x89stepdiff\r\n\0\x09\0\0\0");
    scratch
        .stepdiff(&["show", "/bin/sh"])
        .exits(2)
        .says("not a stepdiff trace");
    scratch
        .stepdiff(&["show", "--json", "notes"])
        .exits(2)
        .says("stepdiff record");
    scratch
        .stepdiff(&["show", "empty.trace"])
        .exits(2)
        .says("not a stepdiff trace");
    scratch
        .stepdiff(&["show", "future"])
        .exits(2)
        .says("format 9");
    scratch
        .stepdiff(&["show", "missing"])
        .exits(2)
        .says("missing");
    scratch
        .stepdiff(&["show", "--sort", "notes"])
        .exits(2)
        .says("--stamp");
}

#[test]
fn a_timeline_has_a_slice_for_each_call() {
    let scratch = recorded(
        "steps",
        &[
            "--time",
            "exact",
            "--probe",
            r#"process.function("square").*"#,
        ],
    );
    show(&scratch, "t --perfetto line.json");
    let timeline: Value =
        serde_json::from_slice(&std::fs::read(scratch.path("line.json")).unwrap()).unwrap();
    let slices = timeline["traceEvents"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|event| event["ph"] != "M");
    let slices: Vec<Value> = slices
        .map(|event| json!([event["ph"], event["args"]]))
        .collect();
    assert_eq!(
        (slices.len(), &slices[4..]),
        (
            6,
            &[json!(["B", {"side": "2"}]), json!(["E", {"return": "4"}])][..]
        )
    );

    show(&scratch, "t --perfetto line.pftrace");
    let bytes = std::fs::read(scratch.path("line.pftrace")).unwrap();
    // `TrackEvent.name` is field 23, and `TrackEvent.type` is field 9.
    let count = |field: &[u8]| {
        bytes
            .windows(field.len())
            .filter(|window| *window == field)
            .count()
    };
    assert_eq!(
        [
            count(b"\xba\x01\x06square"),
            count(b"\x48\x01\x58"),
            count(b"\x48\x02\x58")
        ],
        [3; 3]
    );
}

#[test]
fn a_log_is_sorted_with_each_dump_under_its_header() {
    let scratch = Scratch::new();
    scratch.write(
        "log",
        format!("\u{feff}{}", DTRACE_LOG.replace('\n', "\r\n").trim_end()),
    );
    let lines: Vec<&str> = DTRACE_LOG.split_inclusive('\n').collect();
    let picked = |indices: &[usize]| {
        indices
            .iter()
            .map(|&index| lines[index])
            .collect::<String>()
    };
    assert_eq!(show(&scratch, "log"), DTRACE_LOG);
    assert_eq!(show(&scratch, "log --sort"), picked(&[0, 5, 6, 1, 2, 3, 4]));
    assert_eq!(
        show(&scratch, "log --sort --headers-only"),
        picked(&[0, 5, 1])
    );
    for filter in ["--thread 11", "--function re*", "--until 8812345678901"] {
        assert_eq!(
            show(&scratch, &format!("log {filter}")),
            picked(&[0, 5, 6]),
            "{filter}"
        );
    }
    assert_eq!(
        show(&scratch, r"log --sort --headers-only --stamp tid\s(\d+)"),
        picked(&[0, 5, 1])
    );
}

#[test]
fn rules_come_from_flags_and_files() {
    let scratch = Scratch::new();
    scratch.write("log", b"lock a\nunlock \x1b]0;x\x07 caf\xe9\n");
    scratch.write(
        "rules",
        "\u{feff}# locks\r\n\r\n^lock=red\r\nun\\w+=bold+on-blue\r\n",
    );
    let shown = show(
        &scratch,
        "log --color always --highlight-file rules --highlight a$=0f0",
    )
    .replace('\x1b', "^");
    assert_eq!(
        shown,
        "^[31mlock^[0m ^[38;2;0;255;0ma^[0m\n^[44;1munlock^[0m \\x1b]0;x\\x07 caf\\xe9\n"
    );
    scratch.write("rules", "a=red\nb=reed\n");
    scratch
        .stepdiff(&["show", "log", "--highlight-file", "rules"])
        .exits(2)
        .says("rules:2");
}

#[test]
fn a_closed_pipe_is_a_normal_end() {
    let scratch = Scratch::new();
    scratch.write("log", "a line\n".repeat(100_000));
    let ran = scratch.shell(&format!("set -o pipefail; {STEPDIFF} show log | head -1"));
    assert_eq!((&*ran.stdout, &*ran.stderr), ("a line\n", ""));
}

#[test]
fn a_terminal_gets_a_pager_and_colour() {
    require!(installed("script"), "script(1) makes the terminal");
    let scratch = Scratch::new();
    scratch.write("log", "lock\n");
    let line = format!("PAGER='cat >paged' {STEPDIFF} show log --highlight lock=red");
    run(scratch
        .command("script", &["-qec", &line, "/dev/null"])
        .env("TERM", "xterm")
        .env_remove("NO_COLOR"))
    .success();
    assert_eq!(
        std::fs::read_to_string(scratch.path("paged")).unwrap(),
        "\x1b[31mlock\x1b[0m\n"
    );
}

#[test]
fn changes_has_each_value_of_a_loop_on_one_line_and_none_from_before_its_declaration() {
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "record/one_line_loop.c", "loop");
    scratch
        .stepdiff(&["record", "-o", "trace", "--", "./loop"])
        .success();
    let shown = scratch
        .stepdiff(&["show", "--changes", "trace"])
        .success()
        .stdout;
    let values_of = |name: &str| -> Vec<&str> {
        shown
            .split_whitespace()
            .filter_map(|word| word.strip_prefix(name))
            .collect()
    };
    assert_eq!(values_of("i="), ["70", "71", "72"], "{shown}");
    assert_eq!(values_of("sum="), ["0", "70", "141", "213"], "{shown}");
}
